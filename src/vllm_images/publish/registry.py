"""Puts an image into a registry. The engine does all the talking, with its own login and certificates."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from vllm_images import ui
from vllm_images.build import buildx
from vllm_images.build.request import bad_option
from vllm_images.engine import Engine, fields, own_builder, push, require_image, uses_containerd_store
from vllm_tools.spec.errors import ToolError

# Docker takes a first part for a host only if it has a dot or a port. Any other name would go to Docker Hub.
_HOST = r"(?:localhost|[\w-]+(?:\.[\w-]+)+|(?:[\w-]+|\[[\da-f:]+\])(?=:))(?::\d+)?"
_NAME = re.compile(rf"({_HOST}(?:/[a-z\d]+(?:(?:\.|__?|-+)[a-z\d]+)*)+)(?::\w[\w.-]{{0,127}})?", re.ASCII)


def repositories(tags: list[str]) -> dict[str, str]:
    """The repository of each tag."""
    if not tags:
        raise bad_option("There is no tag to publish.", "Add --tag REGISTRY/NAME:TAG.")
    found = {}
    for tag in tags:
        if not (match := _NAME.fullmatch(tag)):
            raise bad_option(
                f"{tag!r} is not a tag in a registry.",
                "Give --tag as REGISTRY/NAME:TAG, with NAME in lower case. Docker Hub's REGISTRY is docker.io.",
            )
        found[tag] = match[1]
    return found


def compress(engine: Engine, name: str) -> None:
    """Give the image zstd layers. The containerd store pushes them as they are, and derives the ID from them."""
    details = require_image(engine, name)
    if not uses_containerd_store(engine):
        buildx.warn_of_gzip()
    elif not details["Config"].get("OnBuild"):  # The build would run those instructions.
        options = [f"--builder={own_builder(engine)}", f"--platform=linux/{details['Architecture']}"]
        options += ["--provenance=false", f"--output={fields('type=image', *buildx.ZSTD)}", f"--tag={name}"]
        with ui.step("Compressing the layers"):
            engine.run("buildx", "build", *options, "-", input=f"FROM {name}")


def _holds(engine: Engine, pinned: str, image: str) -> bool:
    """An ID is the manifest's digest in the containerd store, and the configuration's in the classic one."""
    if pinned.endswith(image):
        return True
    # This downloads only the manifest, if the engine has the configuration that it names.
    engine.run("pull", "--quiet", pinned)
    return bool(require_image(engine, pinned)["Id"] == image)


@contextmanager
def uploaded(engine: Engine, image: str, repository: str) -> Iterator[str]:
    """Push the image with that ID, and yield its digest. Docker pushes only tags, so it gets one of its own."""
    name = f"{repository}:build-{image.removeprefix('sha256:')[:16]}"
    engine.run("tag", image, name)
    try:
        with ui.step(f"Pushing to {repository}"):
            digest = push(engine, name)
        if not _holds(engine, f"{repository}@{digest}", image):
            raise ToolError(
                f"{repository}@{digest} is not the image that was tested, so no tag was moved.",
                f"Make sure that nothing else sets the tag {name}, and publish again.",
                code="push-failed",
            )
        yield digest
    finally:
        engine.run("image", "rm", name, check=False)


def move_tags(engine: Engine, image: str, digests: dict[str, str]) -> None:
    """The registry has everything by now, so each push only writes a tag."""
    for tag, digest in digests.items():
        engine.run("tag", image, tag)
        if (found := push(engine, tag)) != digest:
            raise ToolError(
                f"{tag} now names {found}, and the image was published as {digest}.",
                "Make sure that nothing else sets that tag, and publish again.",
                code="push-failed",
            )
        ui.say(f"Published {tag}")
