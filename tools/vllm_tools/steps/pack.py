"""Packs the wheel into /out/wheel, and installs it in two layers, so that a Python patch leaves the binaries alone."""

import json
import os
from pathlib import Path

from vllm_tools.common import LOCK_DIR
from vllm_tools.common.gpu import inventory
from vllm_tools.common.record import SITE, Record
from vllm_tools.common.wheel.assemble import assemble
from vllm_tools.spec.wheels import sha256
from vllm_tools.steps import OUT, read_slice
from vllm_tools.steps.install import precompiled, uv_install, write_lock

HEADERS = {".cu", ".cuh", ".h", ".hpp", ".inl"}


def _move_to_layer(path: Path) -> None:
    with path.open("rb") as file:
        compiled = file.read(4) == b"\x7fELF"
    layer = "binaries" if compiled or path.suffix in HEADERS else "python"
    if layer == "binaries":
        # The same modes whoever packed the wheel, or a patched wheel would not share this layer.
        path.chmod(0o755 if compiled else 0o644)
    os.renames(path, OUT / layer / path.relative_to("/"))


def _record_gpu_code() -> list[Path]:
    """Returns the files that it wrote. A CPU wheel has nothing to record."""
    code = inventory.scan(SITE / "vllm")
    if not code["extensions"]:
        return []
    inventory.RECORD.write_text(json.dumps(code, indent=1) + "\n")
    return [inventory.RECORD]


def _split_into_layers(wheel: Path) -> None:
    with precompiled():
        uv_install(wheel)
    pin = f"vllm=={wheel.name.split('-')[1]} --hash=sha256:{sha256(wheel)}"
    write_lock(
        "vllm",
        [f"# {wheel.name}, hashed during the build: only PyPI's own wheels are known beforehand.", pin],
    )

    recorded = Record(next(SITE.glob("vllm-*.dist-info"))).paths() + _record_gpu_code()
    (OUT / "binaries").mkdir(parents=True)
    for path in sorted({*recorded, *SITE.rglob("*.pyc"), LOCK_DIR / "vllm.txt"}):
        _move_to_layer(path)


def main() -> None:
    (OUT / "wheel").mkdir(parents=True)
    assemble(read_slice(), OUT / "wheel")
    _split_into_layers(next(OUT.glob("wheel/*.whl")))
