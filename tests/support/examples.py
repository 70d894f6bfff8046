"""The files under examples/official-image."""

from vllm_images.paths import CONTEXT

EXAMPLES = CONTEXT / "examples/official-image"


def build_example(containers, name, image, files=None):
    """Build NAME.Dockerfile on `image`, with `files` as the context, and return the tag."""
    _, found, steps = (EXAMPLES / f"{name}.Dockerfile").read_text().partition("FROM $IMAGE\n")
    assert found
    return containers.derive(image, steps, files)
