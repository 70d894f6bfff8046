"""Run the doctor in any image that holds vLLM. Its code travels on stdin, so the engine may be remote."""

import base64
import io
import zipfile
from pathlib import Path
from subprocess import CompletedProcess

import vllm_tools
from vllm_images import gpus, ui
from vllm_images.engine import Engine, container_name, require_image
from vllm_tools.image.verify.doctor.cli import TIMEOUT
from vllm_tools.image.verify.doctor.report import COULD_NOT_CHECK, Report
from vllm_tools.spec.errors import ToolError

INTERPRETERS = ("python3", "python")
ENGINE_FAILED = 125
START_ALLOWANCE = 60

# Any Python can parse this, so an old one says what is wrong.
BOOTSTRAP = """
import os, sys
# PYTHONPATH goes last, so that it cannot replace a module which the doctor itself imports.
extra = [os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep)]
sys.path[:] = sorted(filter(None, sys.path), key=lambda entry: entry in extra)
import base64, io, tempfile, zipfile
if sys.version_info < (3, 10):
    sys.exit("error: the doctor needs Python 3.10 or later, and this is " + sys.version.split()[0])
with tempfile.TemporaryDirectory() as folder:
    zipfile.ZipFile(io.BytesIO(base64.b64decode(sys.stdin.read()))).extractall(folder)
    sys.path.insert(0, folder)
    from vllm_tools.image.verify.doctor.cli import main
    sys.exit(main(sys.argv[1:]))
"""


def doctor(engine: Engine, image: str, as_json: bool, gpu: bool, timeout: float = TIMEOUT) -> int:
    """Print the report and return its exit code. When there is no report, raise a ToolError with exit code 2."""
    try:
        with ui.step(f"Examining {image}"):
            report = examine(engine, image, gpu, timeout)
    except ToolError as error:
        raise ToolError(error.cause, error.fix, COULD_NOT_CHECK) from error
    print(report.to_json() if as_json else report.to_table())
    return report.exit_code


def examine(engine: Engine, image: str, gpu: bool, timeout: float = TIMEOUT) -> Report:
    details = require_image(engine, image)
    code = packed_tools()
    attempts = []
    for interpreter in INTERPRETERS:
        done = _run(engine, details["Id"], interpreter, code, gpu, timeout)
        if report := _report(done.stdout):
            return report
        if done.returncode == ENGINE_FAILED or (gpu and "nvidia-container" in done.stderr):
            fix = "Install NVIDIA's container toolkit, or leave out --gpu." if gpu else "Check `docker info`."
            raise ToolError(f"The engine could not start {image}: {_reason(done)}", fix)
        attempts.append(f"  {interpreter}: {_reason(done)}")
    raise ToolError(
        "\n".join([f"The doctor could not run in {image}.", *attempts]),
        "The image needs vLLM in a Python 3.10 or later on its PATH, built for this machine's architecture.",
    )


def packed_tools() -> str:
    package = Path(vllm_tools.__file__).parent
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for path in sorted(package.rglob("*.py")):
            archive.write(path, path.relative_to(package.parent))
    return base64.b64encode(buffer.getvalue()).decode("ascii")


def _run(
    engine: Engine, image: str, interpreter: str, code: str, gpu: bool, timeout: float
) -> CompletedProcess[str]:
    options = ["--interactive", "--network=none", "--no-healthcheck", "--security-opt=no-new-privileges"]
    arguments = ["-c", BOOTSTRAP, "--json", f"--timeout={timeout}"]
    if gpu:
        options.append(gpus.flag(engine))
        arguments.append("--gpu")
    with container_name(engine, "doctor") as name:
        return engine.run(
            *("run", f"--name={name}", *options, f"--entrypoint={interpreter}", image, *arguments),
            check=False,
            input=code,
            timeout=timeout + START_ALLOWANCE,
        )


def _report(stdout: str) -> Report | None:
    """The report comes last; the image's own start-up code may have printed before it."""
    try:
        return Report.from_json(stdout[stdout.rfind("\n{\n") + 1 :])
    except (ValueError, KeyError, TypeError):
        return None


def _reason(done: CompletedProcess[str]) -> str:
    if "executable file not found" in done.stderr:
        return "not on the image's PATH"
    lines = [
        line for line in done.stderr.splitlines() if line and not line.startswith(("fix: ", "Run '", "See '"))
    ]
    return lines[-1].removeprefix("error: ") if lines else f"ended with status {done.returncode}"
