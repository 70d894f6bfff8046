"""An environment on top: a virtual environment that sees the image's packages, and holds a user's additions."""

import os
import sys

from vllm_tools.image.start.system import VENV, System


def is_on_top(folder: str, venv: str = VENV) -> bool:
    """Whether it was made with --system-site-packages, from the Python that `venv` was made from."""
    lines = (line.partition("=") for line in System().read(f"{folder}/pyvenv.cfg").splitlines())
    settings = {name.strip(): value.strip() for name, _, value in lines}
    python = settings.get(
        "executable", f"{folder}/bin/python"
    )  # uv leaves that out, and always makes a link.
    sees_system = settings.get("include-system-site-packages", "").lower() == "true"
    return sees_system and os.path.realpath(python) == os.path.realpath(f"{venv}/bin/python")


def has_our_vllm(folder: str) -> bool:
    """Another virtual environment may hold another vLLM, which the start-up checks know nothing about."""
    return folder == VENV or is_on_top(folder)


def enter() -> list[str]:
    """Start the launcher again in the one that VIRTUAL_ENV names, so that it checks what the server will import.

    Gives that environment's Python as the start of a command, or nothing for the image's own.
    """
    folder = os.path.abspath(os.environ.get("VIRTUAL_ENV") or VENV)
    if os.path.realpath(folder) == os.path.realpath(VENV):
        return []
    if not is_on_top(folder):
        print(
            f"vllm-images: warning: vLLM runs without the packages of VIRTUAL_ENV={folder}, "
            "which is not an environment that sees the image's.\n"
            "  Fix: correct the path, or make it with `python3 -m venv --system-site-packages FOLDER`.",
            file=sys.stderr,
        )
        return []
    python = f"{folder}/bin/python"
    if sys.executable != python:
        os.execv(python, [python, *sys.orig_argv[1:]])
    # Such an environment would also read ~/.local, which under Apptainer holds the host's packages.
    os.environ.update(PYTHONNOUSERSITE="1", PATH=f"{folder}/bin:{os.environ.get('PATH', os.defpath)}")
    return [python]
