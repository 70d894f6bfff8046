"""Spells a recipe as a `docker buildx build` command line."""

import csv
import io
from dataclasses import dataclass

from vllm_images import paths, ui
from vllm_images.build.recipe import Recipe
from vllm_images.build.request import WHEEL_TARGET, dockerfile
from vllm_images.engine import Engine
from vllm_images.errors import UserError

NETRC_VARIABLE = "VLLM_IMAGES_NETRC"
CONTAINERD_FIX = (
    'set "features": {"containerd-snapshotter": true} in the engine\'s daemon.json, '
    "or use a --builder made with `docker buildx create`"
)


@dataclass(frozen=True)
class Builder:
    """What the builder in use can do."""

    in_engine: bool = True
    full_exporter: bool = True
    """zstd layers, cache export and rewritten timestamps, which the classic image store lacks."""
    host_network: bool = False


def inspect_builder(engine: Engine, name: str | None) -> Builder:
    described = engine.run("buildx", "inspect", *([name] if name else [])).stdout
    in_engine = any(line.split() == ["Driver:", "docker"] for line in described.splitlines())
    containerd = "io.containerd.snapshotter" in str(engine.info.get("DriverStatus"))
    return Builder(in_engine, containerd or not in_engine, engine.private)


def check_builder(recipe: Recipe, builder: Builder) -> None:
    if builder.full_exporter:
        return
    if any("type=inline" not in cache for cache in recipe.request.cache_to):
        raise UserError(
            "This engine's image store cannot export a build cache.", f"Drop --cache-to, {CONTAINERD_FIX}."
        )
    if recipe.request.push:
        ui.warn(
            f"this engine's image store cannot write zstd, so the layers go as gzip. For zstd, {CONTAINERD_FIX}."
        )


def _fields(*fields: str) -> str:
    """buildx reads these options as CSV, so a comma in a path needs quotes."""
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(fields)
    return line.getvalue()


def _output(recipe: Recipe, target: str, builder: Builder) -> list[str]:
    request = recipe.request
    if not target.startswith("vllm-") or target == WHEEL_TARGET:
        return ["--output", _fields("type=local", f"dest={request.output.resolve()}")]
    fields = ["type=image" if request.push or builder.in_engine else "type=docker"]
    if request.push:
        fields.append("push=true")
    if builder.full_exporter and request.push:
        fields += ["compression=zstd", "force-compression=true", "oci-mediatypes=true"]
    if builder.full_exporter and "SOURCE_DATE_EPOCH" in recipe.arguments:
        fields.append("rewrite-timestamp=true")
    options = [f"--tag={tag}" for tag in recipe.tags(target)]
    if request.source or request.patches:
        options.append("--label=vllm-images.modified=yes")
    # Attestations would give a cached build a new image ID.
    return [*options, "--provenance=false", "--output", _fields(*fields)]


def _network(recipe: Recipe, builder: Builder) -> list[str]:
    network = recipe.network
    if recipe.request.offline:
        return ["--network=none"]
    mirrors = [value for name, value in recipe.arguments.items() if name.endswith(("_INDEX", "_MIRROR"))]
    on_loopback = any(host in url for url in mirrors for host in ("//127.", "//localhost", "//[::1]"))
    options = ["--network=host"] if builder.host_network or (on_loopback and builder.in_engine) else []
    if network.ca_file:
        options += ["--secret", _fields("id=ca", f"src={network.ca_file}")]
    if network.netrc:
        options += ["--secret", f"id=netrc,env={NETRC_VARIABLE}"]
    # By name only: buildx takes the values from its environment, and keeps them out of the history.
    return options + [f"--build-arg={name}" for name in network.proxy_variables]


def arguments(recipe: Recipe, target: str, builder: Builder) -> list[str]:
    """All that follows `docker`."""
    request = recipe.request
    options = ["buildx", "build", f"--file={dockerfile(request.device)}", f"--target={target}"]
    options += [f"--build-arg={name}={value}" for name, value in recipe.arguments.items()]
    options += [f"--build-context={name}={value}" for name, value in recipe.contexts.items()]
    options += [f"--cache-from={cache}" for cache in request.cache_from]
    options += [f"--cache-to={cache}" for cache in request.cache_to]
    switches = {
        f"--builder={request.builder}": request.builder,
        f"--platform={request.platform}": request.platform,
        "--no-cache": request.no_cache,
        "--pull": request.refresh and "base" not in recipe.contexts,
    }
    options += [option for option, wanted in switches.items() if wanted]
    return [*options, *_network(recipe, builder), *_output(recipe, target, builder), str(paths.CONTEXT)]
