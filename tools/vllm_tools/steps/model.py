"""The build step that gets the model, and sorts its files into one folder for each layer.

The `model` context holds the model's files, or its lock, or both, or nothing. What it lacks comes from the Hub.
"""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from vllm_tools.common import network
from vllm_tools.common.model import FOLDER, SUMS, WEIGHT_LAYERS, hub, lock, own_path, split_name, whole
from vllm_tools.common.model.contents import WEIGHTS, verify
from vllm_tools.common.model.folder import chosen_files
from vllm_tools.common.model.selection import listing
from vllm_tools.common.model.wanted import Wanted
from vllm_tools.spec import errors
from vllm_tools.spec.wheels import sha256
from vllm_tools.steps import OUT, read_slice

CONTEXT = Path("/model")
# A cache mount with the latest model's files, by hash. After a failure or a moved pin, only the rest is downloaded.
DOWNLOADS = Path("/downloads")


def layers(sizes: Mapping[str, int]) -> dict[str, int]:
    """Layer 0 has the small files. Each weight file goes to the emptiest of the others, the largest first."""
    placed = dict.fromkeys(sizes, 0)
    filled = dict.fromkeys(range(1, WEIGHT_LAYERS + 1), 0)
    for name in sorted(
        (name for name in sizes if name.endswith(WEIGHTS)), key=lambda name: (-sizes[name], name)
    ):
        placed[name] = min(filled, key=filled.__getitem__)
        filled[placed[name]] += sizes[name]
    return placed


def download(locked: lock.ModelLock, kept: Path, folder: Path, token: str | None) -> None:
    """Copies the model into `folder`, and leaves in `kept` its files and no others."""
    kept.mkdir(exist_ok=True)
    for path in kept.iterdir():
        if path.is_file() and (path.name not in locked.files.values() or sha256(path) != path.name):
            path.unlink()
    for name, digest in locked.files.items():
        if not (kept / digest).exists():
            print(f"Downloading {name} of {locked.name}@{locked.commit}", flush=True)
            hub.download(locked, name, kept / "partial", token).rename(kept / digest)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(kept / digest, folder / name)
    shutil.rmtree(kept / "partial", ignore_errors=True)


def _from_hub(
    model: str, want: Wanted, locked: lock.ModelLock | None, kept: Path, folder: Path
) -> lock.ModelLock:
    network.configure()
    os.environ.update(
        HF_HOME=os.environ["TMPDIR"], HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_PROGRESS_BARS="1"
    )
    secret = network.SECRETS / "hf_token"
    token = secret.read_text().strip() if secret.is_file() else None
    locked = locked or hub.resolve(model, want, token)
    download(locked, kept, folder, token)
    return locked


def _from_context(context: Path, want: Wanted, locked: lock.ModelLock | None, folder: Path) -> dict[str, str]:
    hashes = {}
    for name in locked.files if locked else chosen_files(context, want):
        hashes[name] = sha256(context / name) if (context / name).is_file() else ""
        if locked and hashes[name] != locked.files[name]:
            raise errors.ToolError(
                f"the model's {name} is missing, or does not have the locked hash",
                "copy the folder again, or run `vllm-images fetch` on it",
                code="hash-mismatch",
            )
        if locked:
            verify(name, context / name)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(context / name, folder / name)
    return hashes


def take(model: str, want: Wanted, context: Path, kept: Path, folder: Path) -> lock.ModelLock | None:
    """Puts the files of a model or an adapter into `folder`, with their SUMS. A folder's files have no lock."""
    locked = lock.read_lock(context)
    if model and locked and split_name(model) not in ((locked.name, ""), (locked.name, locked.commit)):
        raise errors.ToolError(
            f"the build argument names {model}, and its context is locked to {locked.name}@{locked.commit}",
            "name that in the argument, or leave the context out",
            code="conflicting-options",
        )
    folder.mkdir(parents=True)
    if any(path.name != lock.NAME for path in context.glob("*")):
        hashes = _from_context(context, want, locked, folder)
    else:
        locked = _from_hub(model, want, locked, kept, folder)
        hashes = locked.files
    if (
        locked and not want.is_adapter
    ):  # A lock fixes the files, but not the arguments that they must suffice for.
        whole.check(hashes, folder.joinpath, want)
    print(f"Took {len(hashes)} files: {listing(hashes)}")
    (folder / SUMS).write_text("".join(f"{digest}  {name}\n" for name, digest in sorted(hashes.items())))
    return locked


def make_reproducible(folder: Path) -> None:
    """The same files then give the same layers, on any machine and at any time."""
    for path in folder.rglob("*"):
        path.chmod(0o755 if path.is_dir() else 0o644)
        os.utime(path, (0, 0), follow_symlinks=False)


def main() -> None:
    asked = read_slice()
    take(model := asked["model"], Wanted(*asked["wanted"]), CONTEXT, DOWNLOADS, files := OUT / "files")
    link = Path(f"{OUT}/0{own_path(model, (files / SUMS).read_bytes())}")
    for number in range(WEIGHT_LAYERS + 1):
        (OUT / str(number)).mkdir()
    sizes = {str(path.relative_to(files)): path.stat().st_size for path in files.rglob("*") if path.is_file()}
    for name, number in layers(sizes).items():
        (target := Path(f"{OUT}/{number}{FOLDER}", name)).parent.mkdir(parents=True, exist_ok=True)
        (files / name).rename(target)
    shutil.rmtree(files)
    link.parent.mkdir()
    link.symlink_to(os.path.relpath(f"{OUT}/0{FOLDER}", link.parent))
    make_reproducible(OUT)
