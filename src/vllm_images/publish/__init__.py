"""`vllm-images publish`: builds, warms, tests, pushes and signs one image, and moves its tags last."""

import os
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass, replace

from vllm_images import state, ui
from vllm_images.acceptance import accept
from vllm_images.build import build
from vllm_images.build.request import Request
from vllm_images.engine import Engine, connect, labels_of, require_image
from vllm_images.publish import registry
from vllm_images.publish.cosign import Cosign
from vllm_images.warm import warm
from vllm_tools.image.start import fast
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.version import VERSION

# These errors find fault with the image or its lock. Any other only keeps it from being published.
FAILED_CHECKS = ("stale-lock", "bad-lock", "gate-failed", "warm-failed", "test-failed")


@dataclass(frozen=True)
class Trial:
    """What an image goes through before it is pushed."""

    warm: bool
    server_test: bool
    model: str | None
    timeout: float


def _test(engine: Engine, image: str, name: str, trial: Trial) -> None:
    with redirect_stdout(sys.stderr):
        status = accept(engine, image, trial.model, None, trial.timeout, trial.server_test)
    if status:
        raise ToolError(
            f"The image {'failed its test' if status == 1 else 'could not be tested'}, so nothing was pushed.",
            f"Fix the error above, and publish again. The engine keeps the image as {name}.",
            code="test-failed" if status == 1 else "",
        )


def _tested(engine: Engine, source: str, name: str, trial: Trial) -> str:
    """The ID of the final image, which has passed and is tagged `name`. An earlier run's result counts."""
    details = require_image(engine, source)
    if (isa := labels_of(details).get("vllm-images.cpu-isa") or "all") != "all":
        ui.warn(f"the image runs only on {isa} CPUs.")
    # `warm` passes these variables to its server.
    passed = ("VLLM_", fast.VARIABLE)
    variables = sorted(each for each in os.environ.items() if trial.warm and each[0].startswith(passed))
    record = f"published/{state.key(details['Id'], replace(trial, timeout=0), variables, VERSION)}"
    if (image := state.recall(record, r"sha256:\w+")) and engine.inspect_image(image):
        ui.say("This image has passed its test in an earlier run.")
        engine.run("tag", image, name)
        return image
    if trial.warm:
        warm(engine, source, name)
    else:
        engine.run("tag", details["Id"], name)
    registry.compress(engine, name)
    image = str(require_image(engine, name)["Id"])
    _test(engine, image, name, trial)
    state.remember(record, image)
    return image


def publish(source: Request | str, tags: list[str], trial: Trial, cosign: Cosign | None) -> str:
    """`source` is an image, or says how to build one. Returns the first tag with its digest."""
    repositories = registry.repositories(tags)
    engine = connect(create=isinstance(source, Request))
    # After a failure these two names keep the images, for a second run or for the user to look at.
    candidate = f"vllm-images-publish:{state.key(tags)[:12]}"
    built = f"{candidate}-built"
    if isinstance(source, Request):
        (source,) = build(replace(source, tags=[built], published=True))
    image = _tested(engine, source, candidate, trial)
    digests = {}
    for repository in dict.fromkeys(repositories.values()):
        with registry.uploaded(engine, image, repository) as digests[repository]:
            if cosign:
                cosign.sign(engine, f"{repository}@{digests[repository]}")
    registry.move_tags(engine, image, {tag: digests[repositories[tag]] for tag in tags})
    engine.run("image", "rm", candidate, built, check=False)
    return f"{tags[0]}@{digests[repositories[tags[0]]]}"
