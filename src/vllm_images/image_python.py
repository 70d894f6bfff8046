"""Runs our code on the Python of any image. The code travels on stdin, so the engine may be remote."""

from collections.abc import Callable, Sequence
from subprocess import CompletedProcess
from typing import Any, TypeVar

from vllm_images import ui
from vllm_images.engine import Engine, run_container
from vllm_tools.spec.errors import ToolError

INTERPRETERS = ("python3", "python", "/usr/bin/python3")
NO_PYTHON = "no-python"
_SANDBOX = ("--interactive", "--network=none", "--no-healthcheck", "--security-opt=no-new-privileges")
_ENGINE_FAILED, _CANNOT_RUN, _NOT_FOUND = 125, 126, 127
_ABSENT = "not on the image's PATH"
T = TypeVar("T")


def ask(
    engine: Engine,
    image: str,
    details: dict[str, Any],
    *,
    options: Sequence[str],
    arguments: Sequence[str],
    code: str,
    timeout: float,
    parse: Callable[[str], T | None],
    needs: str,
) -> T:
    """The first answer that `parse` accepts. By the image's ID, in case a build moves its tag meanwhile."""
    reasons = {}
    for python in INTERPRETERS:
        chosen = [*_SANDBOX, *options, f"--entrypoint={python}"]
        done = run_container(engine, "python", details["Id"], chosen, arguments, code, timeout)
        if (answer := parse(done.stdout)) is not None:
            return answer
        if "exec format error" in done.stderr:
            raise ToolError(
                f"{image} is built for {details['Architecture']}, which this engine cannot run.",
                "Run the command on such a machine, or install QEMU's binfmt handlers.",
            )
        reasons[python] = reason(done)
    if done.returncode == _ENGINE_FAILED or "nvidia-container" in done.stderr:
        raise ToolError(
            f"The engine could not start {image}: {reason(done)}",
            "Check `docker info`. A GPU needs NVIDIA's container toolkit.",
        )
    raise ToolError(
        "\n".join(
            [f"{image} could not be examined.", *(f"  {name}: {why}" for name, why in reasons.items())]
        ),
        f"The image needs {needs} on its PATH.",
        code=NO_PYTHON if set(reasons.values()) == {_ABSENT} else "",
    )


def reason(done: CompletedProcess[str]) -> str:
    if done.returncode == _NOT_FOUND and "shared libraries" not in done.stderr:
        return _ABSENT
    lines = [line for line in done.stderr.splitlines() if line and not line.startswith("fix: ")]
    if not lines:
        return f"ended with status {done.returncode} and no result"
    line = lines[0 if done.returncode in (_ENGINE_FAILED, _CANNOT_RUN) else -1]
    return ui.printable(line.removeprefix("error: "))
