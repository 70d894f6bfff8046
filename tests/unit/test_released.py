"""Nothing that was released has gone. tests/docker/test_released.py checks what needs an engine."""

import itertools
import shutil

import pytest

from released import SNAPSHOT, interface, names, python_api
from vllm_images.paths import CONTEXT


def test_every_python_name_and_signature_still_works():
    assert python_api.breaks((SNAPSHOT / "python.txt").read_text(), CONTEXT) == []


def test_every_flag_target_argument_context_secret_and_label_is_still_there():
    assert names("names.txt") - interface.without_engine(CONTEXT) == set()


RELEASED = """
from dataclasses import dataclass
from typing import NamedTuple
LIMIT = 1
def run(a, *rest, b=1): ...
def _private(): ...
class Point(NamedTuple):
    x: int
@dataclass
class Pin:
    name: str
    version: str = ""
"""


@pytest.mark.parametrize(
    ("source", "broken"),
    [
        (RELEASED.replace("1", "2").replace("_private", "_other"), None),
        (RELEASED.replace("b=1", "b=1, c=2") + "    hashes: tuple = ()", None),
        ("from vllm_tools.new import LIMIT, Pin, Point, run", None),
        ("from vllm_tools import new\nLIMIT, Pin, Point, run = 1, new.Pin, new.Point, new.run", None),
        (RELEASED.replace("LIMIT", "BOUND"), "vllm_images.old.LIMIT"),
        (RELEASED.replace("LIMIT = 1", "from vllm_tools.gone import LIMIT"), "vllm_images.old.LIMIT"),
        (RELEASED.replace("x: int", "x: int\n    y: int"), "vllm_images.old.Point.__init__(y)"),
        (RELEASED.replace(", b=1", ""), "vllm_images.old.run(b)"),
        (RELEASED.replace("b=1", "b=1, c"), "vllm_images.old.run(c)"),
        (RELEASED.replace('str = ""', "str"), "vllm_images.old.Pin.__init__(version)"),
        (
            RELEASED.replace("def run(a, *rest, b=1): ...", "def go(a, *rest): ...\nrun = go"),
            "vllm_images.old.go(b)",
        ),
    ],
    ids=itertools.count(),
)
def test_a_break_is_found_and_a_move_is_not_one(tmp_path, source, broken):
    for file in ("src/vllm_images/__init__.py", "tools/vllm_tools/__init__.py", "tools/strip_pins.py"):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).touch()
    (tmp_path / "src/vllm_images/old.py").write_text(RELEASED)
    stubs = python_api.stubs(tmp_path)
    (tmp_path / "src/vllm_images/old.py").write_text(source)
    (tmp_path / "tools/vllm_tools/new.py").write_text(RELEASED)
    assert [line.partition(":")[0] for line in python_api.breaks(stubs, tmp_path)] == [broken] * bool(broken)


@pytest.mark.parametrize(
    ("file", "word", "lost"),
    [
        ("Makefile", "test-full", "make test-full"),
        ("docker/Dockerfile.cuda", "GATE_WAIVE", "Dockerfile.cuda ARG GATE_WAIVE"),
        ("docker/Dockerfile.cuda", "id=netrc", "Dockerfile.cuda secret netrc"),
        ("docker/Dockerfile.cpu", "patches", "Dockerfile.cpu context patches"),
        ("docker/Dockerfile.cpu", "AS vllm-wheel", "Dockerfile.cpu target vllm-wheel"),
        ("docker/Dockerfile.cpu", "vllm-images.cpu-isa", "Dockerfile.cpu LABEL vllm-images.cpu-isa"),
        ("docker-bake.hcl", "CA_FILE", "bake variable CA_FILE"),
    ],
)
def test_a_renamed_name_is_missed(tmp_path, file, word, lost):
    shutil.copytree(CONTEXT / "docker", tmp_path / "docker")
    for name in ("Makefile", "docker-bake.hcl"):
        shutil.copy(CONTEXT / name, tmp_path)
    (tmp_path / file).write_text((CONTEXT / file).read_text().replace(word, f"{word}x"))
    assert lost in names("names.txt") - interface.without_engine(tmp_path)
