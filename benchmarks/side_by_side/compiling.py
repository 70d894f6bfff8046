"""CPU time of our AVX2 compile, against vLLM's own way: oneDNN from source and all three extensions."""

from dataclasses import replace

from side_by_side.images import CPU, build_reference, scratch_tag
from side_by_side.results import Figure
from vllm_images import ui
from vllm_images.build import build
from vllm_images.engine import Engine

OURS = """
python -B -m vllm_tools.common.kernels /workspace/vllm --build /tmp/build --prefix /tmp/out --isa avx2
"""
# The settings of vLLM's setup.py. Our Torch config only finds torch here: its precompiled header is off.
FROM_SOURCE = """
cmake -S /workspace/vllm -B /tmp/build -G Ninja -DCMAKE_BUILD_TYPE=RelWithDebInfo -DVLLM_TARGET_DEVICE=cpu \\
    -DVLLM_PYTHON_EXECUTABLE=/opt/venv/bin/python -DFETCHCONTENT_SOURCE_DIR_ONEDNN=/opt/onednn-source \\
    -DTorch_DIR=/opt/vllm-images/vllm_tools/common/kernels -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON \\
    -DTORCH_INSTALL_PREFIX="$(echo /opt/venv/lib/python3.*/site-packages/torch)"
cmake --build /tmp/build --parallel "$(nproc)" --target spinloop fs_io_C _C _C_AVX2 _C_AVX512
"""


def cpu_seconds(engine: Engine, image: str, script: str) -> float:
    """User and system time of the script and all that it starts. A new container has an empty ccache."""
    timed = f"set -e; TIMEFORMAT='%U %S'; time {{ {script} }}"
    options = [
        "--rm",
        "--pull=never",
        "--network=none",
        "--env=PYTHONPATH=/opt/vllm-images",
        "--env=LD_PRELOAD=",
    ]
    done = engine.run("run", *options, image, "bash", "-c", timed)
    return sum(map(float, done.stderr.splitlines()[-1].split()))


def measure(engine: Engine, from_source: bool) -> list[Figure]:
    figure = Figure("Compile, CPU time", "s", target=0.06)
    with scratch_tag(engine) as dev, scratch_tag(engine) as reference:
        build(replace(CPU, targets=["vllm-dev"], tags=[dev]))
        if from_source:
            build_reference(engine, "onednn-from-source", reference, {"ours": f"docker-image://{dev}"})
            ui.say("Compiling oneDNN and all three extensions. On two cores this takes an hour.")
            figure.baseline.append(cpu_seconds(engine, reference, FROM_SOURCE))
        figure.ours.append(cpu_seconds(engine, dev, OURS))
    return [figure]
