# What `make bench` measures our images against. It gets the same base, mirrors and secrets as Dockerfile.cpu.

ARG BASE_IMAGE=debian:trixie-slim
FROM ${BASE_IMAGE} AS base
FROM scratch AS ours
FROM scratch AS wheels
FROM scratch AS plain

# The dev image, with the whole source of the oneDNN that it links prebuilt.
FROM ours AS onednn-from-source
ARG DEBIAN_MIRROR DEBIAN_SECURITY_MIRROR
RUN --mount=target=/project --mount=type=secret,id=ca --mount=type=secret,id=netrc <<EOF
set -e
bash /project/tools/apt/apt.sh install /project/requirements/debian/build.txt
bash /project/tools/apt/apt.sh source /tmp/onednn libdnnl-dev
mkdir /opt/onednn-source
tar -xf /tmp/onednn/*.orig.tar.* -C /opt/onednn-source --strip-components=1
EOF

# One stage and uv's defaults: no bytecode, no preloads, nothing removed. `wheels` has our vLLM wheel and our lock.
FROM base AS baseline
ARG DEBIAN_MIRROR DEBIAN_SECURITY_MIRROR PYPI_INDEX
RUN --mount=source=tools/apt,target=/step --mount=source=requirements/debian/runtime.txt,target=/packages.txt \
    --mount=type=secret,id=ca --mount=type=secret,id=netrc bash /step/apt.sh install /packages.txt
RUN --mount=source=tools,target=/tools --mount=source=requirements/uv.txt,target=/uv.txt --mount=from=wheels,target=/wheels \
    --mount=type=secret,id=ca --mount=type=secret,id=netrc <<EOF
set -e
export PYTHONPATH=/tools
python3 -B -c "
import subprocess
from pathlib import Path
from vllm_tools.common import network
from vllm_tools.spec.requirements import read_lock
from vllm_tools.steps import environment
downloader = network.configure('$PYPI_INDEX')
downloader.get(read_lock(Path('/uv.txt'), 'x86_64')['uv'], 'x86_64', Path('/step/files'))
environment.main()
install = ['uv', 'pip', 'install', '--python', '/opt/venv/bin/python', '--no-deps']
subprocess.run([*install, '-r', '/wheels/lock.txt', *Path('/wheels').glob('*.whl')], check=True)"
rm -r /step
EOF
ENV PATH=/opt/venv/bin:$PATH
ENTRYPOINT ["vllm", "serve"]

FROM plain AS baseline-with-model
COPY --from=ours /opt/model/ /opt/model/
