"""`vllm-images init`: writes a commented image file."""

import platform
from pathlib import Path

from vllm_images import ui
from vllm_images.image_file.model import NAME
from vllm_tools.spec.devices import RELEASE
from vllm_tools.spec.errors import ToolError


def init(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    template = Path(__file__).with_name("template.toml").read_text("utf-8")
    if platform.machine() in ("aarch64", "arm64"):  # So that the image runs where the file was written.
        template = template.replace("# platform = ", "platform = ")
    try:
        with (folder / NAME).open("x", encoding="utf-8") as file:
            file.write(template.replace("RELEASE", RELEASE))
    except FileExistsError:
        raise ToolError(f"{folder / NAME} exists already.", "Edit it, or name another folder.") from None
    ui.say(f"Wrote {folder / NAME}. Edit it, and run `vllm-images lock` beside it.")
