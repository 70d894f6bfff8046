"""`vllm-images warm`: serves once, adds what was compiled to the image as one layer, and tries the result."""

import os
import tempfile
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from vllm_images import model as models
from vllm_images import serve, ui
from vllm_images.engine import Engine, image_size, labels_of, look_into, own_builder, require_image
from vllm_images.network import host_network
from vllm_images.serve import checks
from vllm_images.serve.plan import Plan
from vllm_tools.image.start import fast as fast_start
from vllm_tools.image.start import warm as in_image
from vllm_tools.image.start.system import switched_on
from vllm_tools.image.start.warm import report
from vllm_tools.spec.errors import ToolError

LABEL = "vllm-images.warmed-on"
# Podman's default format has no health check.
_PODMAN = ("--format=docker", "--pull=never", "--identity-label=false")
# The proof runs as a user that no image has, as a pod on OpenShift does.
_ANOTHER_USER = "--user=54321:0"


def _plan(engine: Engine, image: str, details: dict[str, Any], vllm_args: Sequence[str]) -> Plan:
    labels = labels_of(details)
    device = labels.get("vllm-images.device", "")
    if not device or look_into(engine, image, "test", "-f", in_image.PROGRAM).returncode:
        raise ToolError(
            f"{image} has no launcher that could use warm caches.",
            "Build it with this version of vllm-images.",
            code="bad-option",
        )
    if not (
        details.get("RepoTags") or details.get("RepoDigests")
    ):  # Removing its pinned name would delete it.
        raise ToolError(f"{image} has no name.", f"Give it one: docker tag {image} NAME", code="bad-option")
    if details["Config"].get("OnBuild"):
        raise ToolError(
            f"{image} has ONBUILD instructions, which adding a layer would run.",
            "Warm the image that it is built from, or one that is built from it.",
            code="bad-option",
        )
    checks.image_fits(engine, image, device)
    words, held = list(vllm_args), models.in_details(details)
    if words and not words[0].startswith("-"):
        model = words.pop(0)
    elif held:
        model = held.served_name
    else:
        raise ToolError(
            f"{image} holds no model.",
            "Build it with --model, or name one: vllm-images warm IMAGE --tag NAME -- MODEL",
            code="bad-option",
        )
    if device == "cuda":
        checks.engine_fits(engine, device)
    return serve.with_model(Plan(engine, host_network(), image, model, words, device))


def _network(plan: Plan) -> list[str]:
    """A GPU's first start may download kernels, and any start a model that is not at hand."""
    if plan.device == "cpu" and (plan.held or plan.offline or os.path.exists(plan.model)):
        return ["--network=none"]
    return plan.download_network()


def _serve_once(plan: Plan, result: Path, proving: bool = False) -> report.Report:
    docker, model = plan.container()
    if proving and not any(option.startswith("--user=") for option in docker):
        docker.append(_ANOTHER_USER)
    program = [in_image.PROGRAM, in_image.PROVE] if proving else [in_image.PROGRAM]
    command = [*program, *model, *plan.kv_cache(), *plan.vllm_args]
    options = [*docker, *_network(plan), "--no-healthcheck", "--entrypoint=python"]
    with plan.created("warm", [*options, "--", plan.image, *command]) as server:
        with server.start_attached() as attached:
            try:
                for line in attached.stdout or ():
                    ui.say(line.rstrip("\n"))
            except BaseException:
                attached.kill()
                raise
        if attached.returncode and proving:
            raise ToolError(
                "The warmed image did not serve under another UID, so it was not kept.",
                "Fix the error above. Every user must be able to read the model and the image's code.",
                code="warm-failed",
            )
        if attached.returncode:
            raise ToolError(
                f"{plan.image} could not be warmed, and no image was made.",
                "Fix the error above. vLLM's arguments go after `--`, as in `-- --max-model-len 2048`.",
                code="warm-failed",
            )
        plan.engine.run("cp", f"{server.name}:{in_image.RESULT}", str(result))
    return report.read(result)


@contextmanager
def _temporary(engine: Engine, tag: str) -> Iterator[str]:
    """A name like `tag`, so that the engine says at once if that is not valid."""
    name = f"{tag}-{uuid.uuid4().hex[:6]}"
    try:
        yield name
    finally:
        engine.run("image", "rm", "--", name, check=False)


def _add_layer(plan: Plan, base: str, arch: str, context: Path, tag: str, label: str) -> None:
    """By a build that runs nothing. A commit would keep a container's settings, such as the client's proxy."""
    # The image starts in the way that was warmed and proved.
    fast = switched_on((plan.image_variables() | os.environ).get(fast_start.VARIABLE, "1"))
    lines = [
        f"FROM {base}",
        f"COPY {in_image.LAYER}/ {in_image.STORE}/",
        f"ENV {fast_start.VARIABLE}={fast:d}",
    ]
    (context / "Dockerfile").write_text("\n".join(lines))
    options = [f"--platform=linux/{arch}", f"--label={LABEL}={label}", f"--tag={tag}"]
    variables = {"BUILDX_BUILDER": own_builder(plan.engine), "BUILDX_NO_DEFAULT_ATTESTATIONS": "1"}
    if "Podman" in plan.engine.info:
        options += _PODMAN
    elif (
        "Podman Engine" in plan.engine.run("version").stdout
    ):  # Docker's client would pull a BuildKit for it.
        variables = {"DOCKER_BUILDKIT": "0"}
    replace(plan.engine, env=plan.engine.env | variables).run("build", *options, str(context))


def _judge(cold: report.Report, warmed: report.Report) -> None:
    if not report.agree(cold, warmed):
        raise ToolError(
            "The warmed image gave other answers than the server that compiled its code, so it was not kept.",
            "Check that two starts of the unwarmed image answer alike, and set FAST_START=0 to rule that out.",
            code="warm-failed",
        )
    if not cold.answers:
        ui.warn(
            "No answers were compared, since the model gave no log-probabilities, vectors, scores or words."
        )
    else:
        ui.say(
            f"Its answers are the same{'' if cold.answers == warmed.answers else ', apart from rounding'}."
        )
    if warmed.compiled:
        ui.warn(
            f"Each replica will still compile {', '.join(warmed.compiled[:3])} ({len(warmed.compiled)} in all)."
        )
    else:
        ui.say("It compiled nothing.")


def warm(engine: Engine, image: str, tag: str, vllm_args: Sequence[str] = ()) -> None:
    started = time.monotonic()
    details = require_image(engine, image)
    plan = _plan(engine, image, details, vllm_args)
    size = image_size(engine, image)
    with (
        _temporary(engine, tag) as base,
        _temporary(engine, tag) as candidate,
        tempfile.TemporaryDirectory() as scratch,
    ):
        engine.run("tag", "--", image, base)
        ui.say(f"Serving {image}, to see what it compiles. This can take some minutes.")
        cold = _serve_once(plan, context := Path(scratch, "cold"))
        ui.say(f"It answered these requests: {', '.join(cold.kinds) or 'none'}.")
        for path in context.rglob("*"):  # The copy has this user's umask, and any UID must read it.
            path.chmod(0o755 if path.is_dir() else 0o644)
        earlier = labels_of(details).get(LABEL, "")
        hardware = "; ".join(dict.fromkeys(filter(None, [*earlier.split("; "), cold.hardware])))
        _add_layer(plan, base, details["Architecture"], context, candidate, hardware)
        ui.say("Serving the warmed image, to check it.")
        warmed = _serve_once(replace(plan, image=candidate), Path(scratch, "warmed"), proving=True)
        _judge(cold, warmed)
        engine.run("tag", "--", candidate, tag)
    added = f", {((image_size(engine, tag) or 0) - size) / 1e6:.0f} MB more," if size else ""
    ui.say(f"Warmed {tag}{added} for {cold.hardware} in {time.monotonic() - started:.0f} s.")
    ui.say(f"It was ready after {warmed.seconds:.0f} s, and {image} after {cold.seconds:.0f} s.")
