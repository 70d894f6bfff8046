"""Downloads locked files: wheels to install into /out/wheels, and sdists and build tools into /out/sources."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from vllm_tools import errors
from vllm_tools.advice import network_error
from vllm_tools.build import OUT, index, network, read_slice
from vllm_tools.plan.wheelhouse import usable_files


def _download(pin: dict[str, Any], arch: str, folder: Path) -> None:
    files = index.list_files(index.pypi_index(), pin["name"])
    names = usable_files(files, pin["version"], arch)
    for name in names:
        path = index.download(files[name], folder, None)
        if index.sha256(path) in pin["hashes"]:
            return
        path.unlink()
    cause = f"the index has no file of {pin['name']} {pin['version']} with a hash that the lock names"
    raise network_error(cause, "hash-mismatch" if names else "file-missing")


def main() -> None:
    plan = read_slice()
    network.configure()
    for name in ("wheels", "sources"):
        (OUT / name).mkdir(parents=True)
    jobs = [(pin, OUT / folder) for folder, pins in plan["folders"].items() for pin in pins]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda job: _download(job[0], plan["arch"], job[1]), jobs))


if __name__ == "__main__":
    errors.run(main)
