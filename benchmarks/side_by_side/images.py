"""Builds the images that are compared."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from uuid import uuid4

from vllm_images.build import build, buildx, run_buildx, with_base
from vllm_images.build.recipe import make_recipe
from vllm_images.build.request import Request
from vllm_images.engine import Engine
from vllm_images.network import host_network
from vllm_tools.spec.devices import WHEEL_TARGET

DOCKERFILE = Path(__file__).with_name("Dockerfile")
# The baseline installs the same wheels. Only the pypi variant gets all of them from PyPI or from our compile.
CPU = Request(sources="pypi")


@contextmanager
def scratch_tag(engine: Engine) -> Iterator[str]:
    tag = f"vllm-images-bench-{uuid4().hex[:12]}"
    try:
        yield tag
    finally:
        engine.run("image", "rm", "--force", tag, check=False)


def build_reference(engine: Engine, stage: str, tag: str, contexts: dict[str, str]) -> None:
    """Build a stage of the benchmark's own Dockerfile, with the base, mirrors and secrets of ours."""
    builder = buildx.inspect_builder(engine, None)
    recipe = make_recipe(replace(CPU, tags=[tag]), host_network(), engine.info["Architecture"])
    recipe = with_base(recipe, engine, builder)
    recipe.contexts.update(contexts)
    options = [*buildx.arguments(recipe, "vllm-openai", builder), f"--file={DOCKERFILE}", f"--target={stage}"]
    run_buildx(recipe, options, engine)


def build_baseline(engine: Engine, ours: str, tag: str, request: Request = CPU) -> None:
    lock = "cd /opt/vllm-images/lock && cat $(ls | grep -vx vllm.txt) | cut -d ' ' -f 1"
    pins = engine.run("run", "--rm", "--pull=never", "--network=none", ours, "sh", "-c", lock).stdout
    with tempfile.TemporaryDirectory() as folder:
        for wheel in request.wheelhouse.glob("*.whl") if request.wheelhouse else ():
            shutil.copy(wheel, folder)
        Path(folder, "lock.txt").write_text(pins)
        build(replace(request, targets=[WHEEL_TARGET], output=Path(folder)))
        build_reference(engine, "baseline", tag, {"wheels": folder})
