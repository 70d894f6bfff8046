"""`vllm-images report`: what is in an image and what takes the room."""

import json
import re
from pathlib import Path
from typing import Any

from vllm_images import ui
from vllm_images.engine import Engine
from vllm_images.report import page, provenance, sbom, terminal
from vllm_images.report.inventory import take_inventory
from vllm_tools.spec.errors import ToolError


def attestations(engine: Engine, image: str) -> dict[str, dict[str, Any]]:
    """The predicate for each of cosign's types, made from the image alone."""
    inventory = take_inventory(engine, image, sizes=False)
    return {
        "cyclonedx": json.loads(sbom.render(inventory)),
        "slsaprovenance1": provenance.predicate(inventory),
    }


def report(engine: Engine, image: str, output_dir: Path) -> None:
    """Print the size tables, and write the page, the SBOM and the provenance into `output_dir`."""
    with ui.step(f"Reading {image}"):
        inventory = take_inventory(engine, image)
    stem = re.sub(r"[^\w.-]+", "-", image)[:200]
    texts = {
        "html": page.render(inventory),
        "cdx.json": sbom.render(inventory),
        "provenance.json": json.dumps(provenance.predicate(inventory), indent=2) + "\n",
    }
    files = {output_dir / f"{stem}.{ending}": text for ending, text in texts.items()}
    for path, text in files.items():
        try:
            output_dir.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        except OSError as error:
            raise ToolError(
                f"Cannot write {path}: {error.strerror}.", "Give --output a folder that you can write to."
            ) from error
    terminal.show(inventory)
    for gap in inventory.gaps:
        ui.warn(gap)
    for path in files:
        ui.say(f"Wrote {path}")
