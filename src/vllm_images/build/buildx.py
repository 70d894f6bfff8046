"""Spells a recipe as a `docker buildx build` command line."""

import csv
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from vllm_images import paths, ui
from vllm_images.base import REPOSITORY
from vllm_images.build.recipe import Recipe
from vllm_images.build.request import dockerfile
from vllm_images.credentials import redact
from vllm_images.engine import (
    Engine,
    endpoint,
    fields,
    is_remote,
    push,
    shares_loopback,
    uses_containerd_store,
)
from vllm_images.network import on_loopback
from vllm_tools.spec.devices import IMAGE_TARGETS
from vllm_tools.spec.errors import ToolError

NETRC_VARIABLE = "VLLM_IMAGES_NETRC"
TOKEN_VARIABLE = "HF_TOKEN"
_CONTAINERD_STORE = 'an engine that has "features": {"containerd-snapshotter": true} in its daemon.json'
CONTAINERD_FIX = f"use a --builder made with `docker buildx create`, or {_CONTAINERD_STORE}"
ZSTD = ("compression=zstd", "force-compression=true", "oci-mediatypes=true")
REWRITE = "rewrite-timestamp=true"
# buildx's own default, mode=min, leaves out the stage that compiles the kernels.
# Unless one compression is forced, BuildKit lists every mix of the gzip and zstd layers that it has, until its
# memory runs out (moby/buildkit#6088).
CACHE_DEFAULTS = {"mode": "max", "compression": "zstd", "force-compression": "true"}


@dataclass(frozen=True)
class Builder:
    """What the builder in use can do."""

    in_engine: bool = True
    full_exporter: bool = True
    """zstd layers, cache export and rewritten timestamps, which the classic image store lacks."""
    host_network: bool = False
    remote: bool = False
    reaches_loopback: bool = True
    """Whether `--network=host` can give a build step this machine's loopback."""


def inspect_builder(engine: Engine, name: str | None) -> Builder:
    described = engine.run("buildx", "inspect", *([f"--builder={name}"] if name else []), check=False)
    if described.returncode:
        raise ToolError(
            f"The builder cannot be used: {redact(described.stderr.strip().removeprefix('ERROR: '))}",
            "Give --builder a name from `docker buildx ls`, or make one with `docker buildx create`.",
            code="bad-builder",
        )
    # A node's endpoint is an address, or the name of a Docker context.
    nodes = re.findall(r"^Endpoint: +(\S+)", described.stdout, re.MULTILINE)
    remote = any(is_remote(node if "://" in node else endpoint(engine, node)) for node in nodes)
    reaches_loopback = not remote and shares_loopback(engine)
    if not any(line.split() == ["Driver:", "docker"] for line in described.stdout.splitlines()):
        return Builder(in_engine=False, remote=remote, reaches_loopback=reaches_loopback)
    return Builder(
        full_exporter=uses_containerd_store(engine),
        host_network=engine.private,
        remote=remote,
        reaches_loopback=reaches_loopback,
    )


def _on_loopback(recipe: Recipe) -> list[str]:
    """The variables that name a proxy or a mirror on this machine's loopback."""
    declared = {name: url for name, url in recipe.arguments.items() if not name.startswith("IMAGE_ENV_")}
    mirrors = {
        name: url for name, url in declared.items() if name.endswith(("_INDEX", "_MIRROR", "_ENDPOINT"))
    }
    return [*recipe.network.loopback_proxies, *(name for name, url in mirrors.items() if on_loopback(url))]


def check_builder(recipe: Recipe, builder: Builder) -> None:
    request = recipe.request
    if not builder.reaches_loopback and not request.offline and (names := _on_loopback(recipe)):
        ui.warn(
            f"a remote, rootless or virtual-machine builder cannot reach this machine's loopback ({', '.join(names)}). "
            "Use an address that it can reach."
        )
    if any(_cache(spec)["type"] != "inline" for spec in request.cache_to):
        if not builder.full_exporter:
            raise ToolError(
                "This engine's image store cannot export a build cache.",
                f"Drop --cache-to, or {CONTAINERD_FIX}.",
                code="bad-builder",
            )
        if len(request.targets) > 1:
            ui.warn(
                f"each target overwrites the exported cache, so only {request.targets[-1]}'s remains. "
                "Build one target at a time, each with its own --cache-to."
            )
    if request.push and not builder.full_exporter:
        warn_of_gzip(CONTAINERD_FIX)


def warn_of_gzip(fix: str = f"use {_CONTAINERD_STORE}") -> None:
    ui.warn(f"this engine's image store cannot write zstd, so new layers go as gzip. For zstd, {fix}.")


def _cache(spec: str) -> dict[str, str]:
    """The settings of a --cache-to, read as buildx does: a bare name is an image in a registry."""
    if spec and "=" not in spec:
        return {"type": "registry", "ref": spec}
    pairs = [field.partition("=") for line in csv.reader(spec.splitlines()) for field in line]
    settings = {key.lower(): value for key, _, value in pairs}
    if "type" not in settings or not all(equals for _, equals, _ in pairs):
        raise ToolError(
            "--cache-to is neither an image's name nor a list of KEY=VALUE with a type.",
            "Write it as REGISTRY/NAME:TAG, or as in type=local,dest=DIR.",
            code="bad-option",
        )
    return settings


def _cache_to(spec: str) -> str:
    settings = _cache(spec)
    if settings["type"] != "inline":
        settings |= {key: value for key, value in CACHE_DEFAULTS.items() if key not in settings}
    return fields(*(f"{key}={value}" for key, value in settings.items()))


@contextmanager
def via_archive(recipe: Recipe, target: str, builder: Builder, engine: Engine) -> Iterator[Path | None]:
    """Where a build is to write its image, which is then loaded and pushed. None if it needs no such detour.

    Docker 26 unpacks every image that it builds and stores, which BuildKit refuses when it rewrites timestamps.
    """
    if target not in IMAGE_TARGETS or not (builder.full_exporter and "SOURCE_DATE_EPOCH" in recipe.arguments):
        yield None
        return
    paths.state_dir().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="export-", dir=paths.state_dir()) as folder:
        archive = Path(folder, "image.tar")
        yield archive
        engine.run("load", "--input", str(archive))
        for tag in recipe.tags(target) if recipe.request.push else ():
            ui.say(f"{tag}@{push(engine, tag)}")


def _output(recipe: Recipe, target: str, builder: Builder, archive: Path | None) -> list[str]:
    request = recipe.request
    if target not in IMAGE_TARGETS:
        return ["--output", fields("type=local", f"dest={request.output.resolve()}")]
    if archive:
        settings = ["type=oci", f"dest={archive}", *ZSTD, REWRITE]
    elif request.push or (request.published and builder.in_engine):
        settings = ["type=image", *(["push=true"] * request.push), *(ZSTD if builder.full_exporter else ())]
    else:
        settings = ["type=image" if builder.in_engine else "type=docker"]
    options = [f"--tag={tag}" for tag in recipe.tags(target)]
    options += [f"--label={name}={value}" for name, value in recipe.labels.items()]
    # Attestations would give a cached build a new image ID.
    return [*options, "--provenance=false", "--output", fields(*settings)]


def _network(recipe: Recipe, builder: Builder) -> list[str]:
    network = recipe.network
    if recipe.request.offline:
        return ["--network=none"]
    options = ["--network=host"] if builder.host_network or _on_loopback(recipe) else []
    if network.ca_file:
        options += ["--secret", fields("id=ca", f"src={network.ca_file}")]
    if network.netrc:
        options += ["--secret", f"id=netrc,env={NETRC_VARIABLE}"]
    if recipe.request.model and recipe.request.model.downloads:
        options += ["--secret", f"id=hf_token,env={TOKEN_VARIABLE}"]
    # By name only: buildx takes the values from its environment, and keeps them out of the history.
    return options + [f"--build-arg={name}" for name in network.proxy_variables]


def arguments(recipe: Recipe, target: str, builder: Builder, archive: Path | None = None) -> list[str]:
    """All that follows `docker`."""
    request = recipe.request
    options = [
        "buildx",
        "build",
        f"--file={request.dockerfile or dockerfile(request.device)}",
        f"--target={target}",
    ]
    values, contexts = dict(recipe.arguments), dict(recipe.contexts)
    if contexts.get("base", "").startswith("docker-image://"):
        # The containerd store looks such a context up in a registry first, even when the engine has the image.
        values["BASE_IMAGE"] = contexts.pop("base").removeprefix("docker-image://")
    local_base = "base" in recipe.contexts or values.get("BASE_IMAGE", "").startswith(f"{REPOSITORY}:")
    options += [f"--build-arg={name}={value}" for name, value in values.items()]
    options += [f"--build-context={name}={value}" for name, value in contexts.items()]
    options += [f"--cache-from={cache}" for cache in request.cache_from]
    options += [f"--cache-to={_cache_to(cache)}" for cache in request.cache_to]
    switches = {
        f"--builder={request.builder}": request.builder,
        f"--platform={request.platform}": request.platform,
        "--no-cache": request.no_cache,
        "--pull": request.refresh and not local_base,
    }
    options += [option for option, wanted in switches.items() if wanted]
    return [
        *options,
        *_network(recipe, builder),
        *_output(recipe, target, builder, archive),
        str(paths.CONTEXT),
    ]
