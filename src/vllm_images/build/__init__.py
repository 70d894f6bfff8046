"""`vllm-images build`: picks arguments, calls `docker buildx`, and explains the outcome."""

import os
import platform
import shlex
import shutil
import time
from contextlib import suppress
from dataclasses import replace

from vllm_images import hub, offline, state, ui
from vllm_images import model as models
from vllm_images.base import local_base
from vllm_images.build import buildx
from vllm_images.build.disk import GB, check_disk
from vllm_images.build.failures import explain_failure
from vllm_images.build.progress import follow
from vllm_images.build.recipe import Recipe, make_recipe
from vllm_images.build.request import Request
from vllm_images.build.summary import compiled_limits, driver_limits, exported_wheel, limits
from vllm_images.engine import Engine, connect, endpoint, image_size, is_remote, labels_of
from vllm_images.network import host_network
from vllm_tools.spec.devices import WHEEL_TARGET, device_named
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.platform import MACHINES
from vllm_tools.spec.secrets import hide_settings


def _refresh_stamp(renew: bool, save: bool = True) -> dict[str, str]:
    return {"REFRESH": stamp} if (stamp := state.refresh_stamp(renew, save)) else {}


def _first_recipe(request: Request, remember: bool = True) -> Recipe:
    request.check()
    if request.offline:
        request = offline.Folder(request.offline).complete(request)
    network = host_network()
    if request.model:
        request = replace(request, model=models.resolved(request.model, network))
    recipe = make_recipe(request, network, platform.machine(), remember=remember)
    if request.wheelhouse and not any(request.wheelhouse.glob("[!.]*.whl")):
        raise ToolError(
            f"--wheelhouse {request.wheelhouse} holds no wheel.",
            "Put your wheels there, or leave the option out.",
            code="bad-wheelhouse",
        )
    return recipe


def with_base(recipe: Recipe, engine: Engine, builder: buildx.Builder) -> Recipe:
    request = recipe.request
    base = None
    if request.offline:
        if not builder.in_engine:
            raise ToolError(
                "That builder cannot see the offline folder's base image.",
                "Use --builder default.",
                code="bad-builder",
            )
        folder = offline.Folder(request.offline)
        base = folder.load_base(engine)
        arguments = folder.build_arguments
    else:
        native = recipe.choices.arch == MACHINES.get(platform.machine(), platform.machine())
        if (
            recipe.choices.sources == "pypi"
            and builder.in_engine
            and native
            and "BASE_IMAGE" not in recipe.arguments
        ):
            base = local_base(recipe.network, request.refresh, engine)
        arguments = _refresh_stamp(request.refresh)
    contexts = {"base": base} if base else {}
    return replace(recipe, arguments=recipe.arguments | arguments, contexts=recipe.contexts | contexts)


def run_buildx(recipe: Recipe, arguments: list[str], engine: Engine) -> None:
    environment = engine.env | {buildx.NETRC_VARIABLE: recipe.network.netrc}
    if (model := recipe.request.model) and model.downloads:
        environment[buildx.TOKEN_VARIABLE] = (
            hub.access(model.downloads[0].served_name, recipe.network).token or ""
        )
    code, log = follow(engine.command(*arguments), environment, recipe.request.verbose)
    if code:
        raise explain_failure(log)


def run_target(recipe: Recipe, target: str, engine: Engine, builder: buildx.Builder) -> None:
    with buildx.via_archive(recipe, target, builder, engine) as archive:
        run_buildx(recipe, buildx.arguments(recipe, target, builder, archive), engine)


def _outcome(recipe: Recipe, target: str, engine: Engine) -> str:
    if target == WHEEL_TARGET:
        return f"Wrote {exported_wheel(recipe)}"
    tags = recipe.tags(target)
    size = f", {unpacked / GB:.2f} GB," if (unpacked := image_size(engine, tags[0])) else ""
    return f"{'Pushed' if recipe.request.push else 'Built'} {' and '.join(tags)}{size}"


def build(request: Request) -> list[str]:
    """Build each target, and return the first tag of each image."""
    recipe = _first_recipe(request)
    request = recipe.request
    engine = connect()
    builder = buildx.inspect_builder(engine, request.builder)
    buildx.check_builder(recipe, builder)
    if not builder.remote:
        check_disk(engine, request)
    if request.offline:
        offline.Folder(request.offline).verify()

    machine = engine.info["Architecture"]
    settled = replace(request, sources=recipe.choices.sources)
    if builder.remote or (not request.platform and MACHINES.get(machine, machine) != recipe.choices.arch):
        recipe = make_recipe(settled, recipe.network, machine, remote=builder.remote)
    recipe = with_base(recipe, engine, builder)
    for target in request.targets:
        started = time.monotonic()
        ui.say(
            f"Building {target}: vLLM {recipe.arguments['RELEASE']}, {request.device}, {recipe.choices.sources} sources"
        )
        try:
            run_target(recipe, target, engine, builder)
        except ToolError as error:
            # Only the build has the release's source to compare with, and it finds out within seconds.
            if error.code != "kernels-changed":
                raise
            ui.say("Your changes touch vLLM's C++, so its kernels are compiled.")
            # The base and its stamp stay: a second --refresh would rebuild the layers just made.
            compiled = make_recipe(
                settled, recipe.network, machine, compile_kernels=True, remote=builder.remote
            )
            recipe = replace(
                recipe, choices=compiled.choices, arguments=recipe.arguments | compiled.arguments
            )
            run_target(recipe, target, engine, builder)
        ui.say(f"{_outcome(recipe, target, engine)} in {time.monotonic() - started:.0f} s.")
    for limit in (*limits(recipe), *compiled_limits(recipe, engine), *driver_limits(recipe, engine)):
        ui.say(f"  {limit}")
    return [recipe.tags(target)[0] for target in request.targets if target != WHEEL_TARGET]


def _builds_elsewhere(request: Request) -> bool:
    """Whether `docker buildx build` would run on another machine, as far as can be told with no engine running."""
    if docker := shutil.which("docker"):
        client = Engine(docker, dict(os.environ))
        with suppress(ToolError):
            return is_remote(endpoint(client)) or buildx.inspect_builder(client, request.builder).remote
    named = (request.builder, os.environ.get("BUILDX_BUILDER"), os.environ.get("DOCKER_CONTEXT"))
    return bool(set(named) - {None, "", "default"})


def print_commands(request: Request) -> None:
    """Needs no engine, so the base is BASE_IMAGE unless an offline folder names one. Later builds are not affected."""
    recipe = _first_recipe(request, remember=False)
    if {recipe.arguments.get(name, "all") for name in ("CPU_ISA", "GPU")} != {"all"} and _builds_elsewhere(
        request
    ):
        settled = replace(recipe.request, sources=recipe.choices.sources)
        recipe = make_recipe(settled, recipe.network, platform.machine(), remote=True, remember=False)
    if request.offline:
        folder = offline.Folder(request.offline)
        recipe.contexts["base"] = folder.base_context
        recipe.arguments.update(folder.build_arguments)
        ui.say(f"First run: docker load --input {shlex.quote(str(request.offline / offline.BASE))}")
    else:
        recipe.arguments.update(_refresh_stamp(request.refresh, save=False))
        if recipe.network.netrc:
            ui.say(f"First put the text of your netrc file into ${buildx.NETRC_VARIABLE}.")
    if request.model and request.model.downloads:
        ui.say(f"First set ${buildx.TOKEN_VARIABLE} to your Hub token, or to nothing for a public model.")
    for target in request.targets:
        words = buildx.arguments(recipe, target, buildx.Builder())
        # A cache's settings may hold a key. A secret in any other word has been refused.
        shown = (hide_settings(word) if word.startswith("--cache-") else word for word in words)
        print(shlex.join(["docker", *shown]))


def build_if_missing(request: Request, engine: Engine) -> str:
    """An image that is there is served as it is, with whatever extras it has, unless the request contradicts it.

    An image file's is always built, because the file may have changed. If it has not, that takes seconds.
    """
    tag = f"vllm-openai:{request.device}"
    if not request.image_file and (image := engine.inspect_image(tag)):
        labels = labels_of(image)
        release = labels.get("vllm-images.release") or labels.get("org.opencontainers.image.version")
        one_variant = len(device_named(request.device).variants) == 1
        if request.release in (None, release) and (
            one_variant or request.sources in ("auto", labels.get("vllm-images.sources"))
        ):
            return tag
    return build(request)[0]
