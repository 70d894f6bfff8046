"""`vllm-images fetch`: gathers all that a build downloads into one folder. A second run keeps what is intact."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from vllm_images import model as models
from vllm_images import offline, ui
from vllm_images.build import buildx, run_target, with_base
from vllm_images.build.recipe import Recipe, make_recipe
from vllm_images.build.request import Request, dockerfile_default
from vllm_images.engine import ARCH_NAMES, Engine, connect
from vllm_images.network import host_network
from vllm_images.paths import CONTEXT
from vllm_tools.common.model import lora
from vllm_tools.plan.slices import added_slices, later_slice, runtime_slices, vllm_slices
from vllm_tools.spec.debian import listed_packages
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.requirements import Pin, read_lock
from vllm_tools.spec.wheels import sha256

MARKER = ".vllm-images-fetch"
DEBIAN_LISTS = CONTEXT / "requirements/debian"


def _wanted(recipe: Recipe) -> list[Pin]:
    choices, targets = recipe.choices, set(recipe.request.targets)
    groups = (
        runtime_slices(choices, recipe.hosts) | vllm_slices(choices, recipe.hosts) | added_slices(choices)
    )
    pins = [pin for group in groups.values() for pin in group]
    pins += read_lock(CONTEXT / "requirements/uv.txt", choices.arch).values()
    for lock, users in (("test", {"vllm-test", "vllm-dev"}), ("dev", {"vllm-dev"})):
        if users & targets:
            pins += [pin for pin in later_slice(choices, lock) if pin.name not in choices.stripped]
    by_url = {name: local for name, local in choices.additions.local.items() if "://" in local.source}
    pins += [Pin(name, local.version, (local.sha256,), "url", local.source) for name, local in by_url.items()]
    return [pin for pin in dict.fromkeys(pins) if pin.origin != "wheelhouse"]


def _fetch_wheels(recipe: Recipe, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    present = {sha256(path): path for path in folder.iterdir() if path.suffix != ".part"}
    wanted = _wanted(recipe)
    locked = {digest for pin in wanted for digest in pin.hashes}
    # What is left of an earlier lock must not stand beside the new files. A file with no known hash is fetched anew.
    for digest in present.keys() - locked:
        present[digest].unlink()
    missing = [pin for pin in wanted if not present.keys() & set(pin.hashes)]
    downloader = recipe.network.downloader
    with ui.step(f"Downloading {len(missing)} of {len(wanted)} Python files"):
        pool = ThreadPoolExecutor(4)
        try:
            list(pool.map(lambda pin: downloader.get(pin, recipe.choices.arch, folder), missing))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


def _fetch_system(recipe: Recipe, engine: Engine, folder: Path) -> str:
    """Save the base and the Debian packages that go on it, and return the base's name."""
    builder = buildx.inspect_builder(engine, None)
    recipe = with_base(
        replace(recipe, request=replace(recipe.request, output=folder / "debian")), engine, builder
    )
    recipe.arguments["APT"] = " ".join(recipe.choices.debian)  # With the packages of the extras.
    base = recipe.contexts.get("base", "").removeprefix("docker-image://")
    if not base:
        base = recipe.arguments.get("BASE_IMAGE") or dockerfile_default(recipe.request.device, "BASE_IMAGE")
        if recipe.request.refresh or not engine.inspect_image(base):
            engine.run("pull", base)
        # Named by content, so that another engine does not mistake its own image of that name for this one.
        identity = engine.run("image", "inspect", "--format={{.Id}}", base).stdout.strip()
        engine.run("tag", base, base := f"vllm-images-base:{identity.partition(':')[2][:12]}")
        recipe.contexts["base"] = f"docker-image://{base}"
    with ui.step("Saving the base and Debian's packages"):
        engine.run("save", "--output", str(folder / offline.BASE), base)
        shutil.rmtree(folder / "debian", ignore_errors=True)
        run_target(recipe, "debian-packages", engine, builder)
    return base


def _fetch_model(recipe: Recipe, folder: Path) -> None:
    """What is a folder already stays where it is. The build checks the files against the lock beside them."""
    if not (model := recipe.request.model) or not model.downloads:
        return
    # Every download step mounts the offline folder, and none of those is to depend on the model.
    (folder / ".dockerignore").write_text(f"{offline.MODEL}\n{offline.ADAPTERS}\n")
    if not model.folder:
        models.fetch(model, recipe.network, folder / offline.MODEL)
    for name, adapter in model.adapters.items():
        if not adapter.folder:
            with lora.naming(name):
                models.fetch(adapter, recipe.network, folder / offline.ADAPTERS / name)


def _debian_packages(recipe: Recipe) -> list[str]:
    listed = {name for path in DEBIAN_LISTS.glob("*.txt") for name in listed_packages(path)}
    return sorted({*listed, *recipe.choices.debian, *recipe.arguments.get("APT", "").split()})


def _may_write_into(folder: Path) -> bool:
    """A copy may have lost the marker, and other programs have a manifest.json too."""
    return (
        not (folder.exists() and any(folder.iterdir()))
        or (folder / MARKER).exists()
        or all((folder / part).exists() for part in offline.PARTS)
        or offline.Folder(folder).read_manifest() is not None
    )


def fetch(request: Request, folder: Path) -> None:
    request.check()
    if not _may_write_into(folder):
        raise ToolError(f"{folder} holds other files.", "Name a new or empty folder.")
    engine = connect()
    network = host_network()
    request = replace(request, model=request.model and models.resolved(request.model, network))
    recipe = make_recipe(request, network, engine.info["Architecture"])
    choices = recipe.choices
    folder.mkdir(parents=True, exist_ok=True)
    (folder / MARKER).touch()

    # Debian moves on. A saved system that is intact and still the one asked for is kept, so the image stays the same.
    earlier = offline.Folder(folder)
    asked = {
        "platform": f"linux/{ARCH_NAMES[choices.arch]}",
        "base_image": recipe.arguments.get("BASE_IMAGE", ""),
        "debian_packages": _debian_packages(recipe),
    }
    keep_system = (
        earlier.read_manifest()
        and not request.refresh
        and all(earlier.manifest.get(key) == value for key, value in asked.items())
        and not earlier.damaged((offline.BASE, "debian"))
    )
    _fetch_model(recipe, folder)
    _fetch_wheels(recipe, folder / "wheels")
    if keep_system:
        system = {key: earlier.manifest[key] for key in ("base", "created")}
    else:
        system = {"base": _fetch_system(recipe, engine, folder), "created": int(time.time())}
    shutil.rmtree(folder / "locks", ignore_errors=True)
    shutil.copytree(choices.lock_folder.parent, folder / "locks" / choices.release["release"])
    facts = {key: choices.facts()[key] for key in ("device", "release", "sources", "extras")}
    targets = {*request.targets, "vllm-openai", *(["vllm-test"] if "vllm-dev" in request.targets else [])}
    offline.Folder(folder).seal(facts | system | asked | {"targets": sorted(targets)})
    size = sum(path.stat().st_size for path in folder.rglob("*"))
    ui.say(
        f"{folder} is complete, {size / 1e9:.1f} GB. Build from it with: --device {request.device} --offline DIR"
    )
