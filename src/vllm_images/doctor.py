"""Run the doctor in any image that holds vLLM."""

import base64
import io
import zipfile
from pathlib import Path

import vllm_tools
from vllm_images import gpus, image_python, ui
from vllm_images.engine import Engine, require_image
from vllm_tools.image.verify.doctor.cli import TIMEOUT
from vllm_tools.image.verify.doctor.report import Report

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
    """Print the report and return its exit code."""
    report = examine(engine, image, gpu, timeout)
    print(report.to_json() if as_json else report.to_table())
    return report.exit_code


def examine(engine: Engine, image: str, gpu: bool, timeout: float = TIMEOUT) -> Report:
    with ui.step(f"Examining {image}"):
        return image_python.ask(
            engine,
            image,
            require_image(engine, image),
            options=[gpus.flag(engine)] if gpu else [],
            arguments=["-c", BOOTSTRAP, "--json", f"--timeout={timeout}", *(["--gpu"] if gpu else [])],
            code=packed_tools(),
            timeout=timeout + START_ALLOWANCE,
            parse=_report,
            needs="vLLM in a Python 3.10 or later",
        )


def packed_tools() -> str:
    package = Path(vllm_tools.__file__).parent
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for path in sorted(package.rglob("*.py")):
            archive.write(path, path.relative_to(package.parent))
    return base64.b64encode(buffer.getvalue()).decode("ascii")


def _report(stdout: str) -> Report | None:
    """The report comes last; the image's own start-up code may have printed before it."""
    try:
        return Report.from_json(stdout[stdout.rfind("\n{\n") + 1 :])
    except (ValueError, KeyError, TypeError):
        return None
