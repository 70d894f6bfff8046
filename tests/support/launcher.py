"""Made-up machines for the launcher's unit tests, and stand-ins for its container tests."""

import functools
import json

from support.stand_in_driver import ANSWERING_DRIVER
from vllm_tools.image.start import arguments
from vllm_tools.image.start.findings import Start, message
from vllm_tools.image.start.system import System
from vllm_tools.spec.facts import Facts

CPU_IMAGE = Facts(
    device="cpu",
    release="0.33.0",
    sources="pypi",
    arch="x86_64",
    cpu_isa=["avx2"],
    triton_cpu=False,
    triton_cpu_required=False,
    triton_cpu_url="https://example.com/triton.whl",
    triton_kernels="none",
    wheelhouse=[],
    extras=[],
    left_out={},
)

# Takes the place of vLLM's own command, which costs ten seconds of imports, and reports what it was given.
# A server that just ends counts as crashed, so this one sends the launcher the stop signal that a user would.
STAND_IN_VLLM = """#!/opt/venv/bin/python
import json, os, signal, sys
print(json.dumps({"arguments": sys.argv[1:], "environ": dict(os.environ)}), flush=True)
exec(os.environ.get("STAND_IN_CODE", ""))
if "LAUNCHED_SERVER" in os.environ:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    os.kill(os.getppid(), signal.SIGTERM)
    signal.sigwait([signal.SIGTERM])
"""
# A value for STAND_IN_CODE.
SLOW_TO_STOP = """
import signal, time
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(5.5), sys.exit(0)))
print("serving", flush=True)
time.sleep(600)
"""
SITE = "/opt/venv/lib/python3.13/site-packages"
API_SERVER = "vllm.entrypoints.openai.api_server"
APPTAINER = dict.fromkeys(("APPTAINER_CONTAINER", "SINGULARITY_CONTAINER"), "/home/user/vllm.sif")
POD = {"KUBERNETES_SERVICE_HOST": "192.0.2.1"}


def machine(root, files=None, mounts=()):
    """A System whose /proc and /sys hold just these files."""
    mountinfo = "".join(f"1 0 0:1 / {mount} rw - tmpfs tmpfs rw\n" for mount in ["/", *mounts])
    for name, text in {"/proc/self/mountinfo": mountinfo, **(files or {})}.items():
        path = root / name.lstrip("/")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return System(str(root))


def start(system, words="", environ=None, uid=2000, **image):
    options = arguments.parse(words.split())
    model = arguments.model(words.split(), options)
    return Start(CPU_IMAGE._replace(**image), options, environ or {}, system, uid, model)


def assert_outcome(findings, expected):
    """`expected` is None for silence, or the level and a piece of the message."""
    messages = [message(finding) for finding in findings]
    if expected is None:
        assert messages == [], messages
    else:
        level, _, piece = expected.partition(": ")
        assert len(messages) == 1, messages
        assert messages[0].startswith(f"vllm-images: {level}: "), messages
        assert piece in messages[0], messages


@functools.cache
def stand_in_image(session_containers, image):
    """The image with its real launcher in front of a stand-in vLLM and a stand-in driver."""
    return session_containers.derive(
        image,
        f"""
        USER 0
        COPY driver.c /tmp/
        COPY vllm /opt/venv/bin/vllm
        COPY --chmod=644 vllm {SITE}/{API_SERVER.replace(".", "/")}.py
        COPY --chmod=644 empty {SITE}/vllm/__init__.py
        RUN chmod 755 /opt/venv/bin/vllm && mkdir -p /usr/local/nvidia/lib64 \\
            && gcc -shared -fPIC -o /usr/local/nvidia/lib64/libcuda.so.1 /tmp/driver.c && rm /tmp/driver.c
        USER 2000:0
        """,
        {"driver.c": ANSWERING_DRIVER, "vllm": STAND_IN_VLLM, "empty": ""},
    )


def received(result):
    """What the stand-in vLLM was started with."""
    assert result.code == 0, result.output
    return json.loads(result.stdout.splitlines()[0])
