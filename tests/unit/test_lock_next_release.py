"""A release's first lock starts from the one before it, with the real uv."""

import json
from dataclasses import replace

import pytest

from support import fake_vllm
from support.fake_vllm import FILES, RELEASE, pointed_at, pointed_at_a_copy
from support.wheels import make_wheel
from vllm_images.lock import lock_release, lock_variants, store
from vllm_images.lock.model import versions
from vllm_tools.spec.devices import DEVICES

NEXT, KEY = "1.2.0", ("cuda", "x86_64")
ONE_ARCH = [replace(DEVICES["cuda"].variants["pypi"], arches=("x86_64",))]


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    root = tmp_path_factory.mktemp("next-release")
    (index := root / "index").mkdir()
    fake_vllm.populate(index)
    with pointed_at(root) as locks:
        store.write(locks, lock_variants(RELEASE, ONE_ARCH, extras=()).files)
    for name in ("nvidia-blas", "plots", "triton"):
        make_wheel(index, name, "2")
    return locks


@pytest.fixture
def publish(first, tmp_path):
    """Puts the next release on the index, with that lock of its own and that line in place of torch's pin."""

    def publish(released="", torch="torch==2.0"):
        files = {
            "requirements/cuda.txt": f"-r common.txt\n{torch}",
            "requirements/release/cuda.txt": released,
        }
        fake_vllm.make_sdist(tmp_path / "index", "vllm", NEXT, FILES | files)

    with pointed_at_a_copy(first, tmp_path):
        yield publish


def moved(locked):
    before = versions(locked.before[KEY])
    after = {n: version for pins in locked.solution[KEY].values() for n, version in versions(pins).items()}
    return {name: version for name, version in after.items() if before.get(name) != version}


def test_vllms_lock_comes_first_except_in_the_lasting_layers_and_other_pins_stay(publish):
    publish("codec==2\nnvidia-blas==2\ntriton==2\nweb==1\n")
    locked = lock_variants(NEXT, ONE_ARCH, extras=())
    assert moved(locked) == {"codec": "2", "web": "1"}
    assert locked.lowered[KEY] == {"web": "vLLM's own lock has this version"}
    assert {name.partition("/")[0] for name in locked.files} == {"cuda", "release.json"}


def test_a_layer_does_not_move_for_a_version_that_is_only_preferred(publish, tmp_path):
    make_wheel(tmp_path / "index", "grammar", "2", requires=["nvidia-blas>=2"])
    publish("grammar==2\n")
    assert moved(lock_variants(NEXT, ONE_ARCH, extras=())) == {}


def test_only_the_layer_that_the_release_demands_moves(publish):
    publish("triton==2\n", torch="torch==2.0\nnvidia-blas>=2\nweb<2")
    locked = lock_variants(NEXT, ONE_ARCH, extras=())
    assert moved(locked) == {"nvidia-blas": "2", "web": "1"}
    assert locked.lowered[KEY] == {"web": "vLLM's requirements/cuda.txt, line 4, allows web<2"}


def test_no_layer_is_held_once_torch_moves(publish, tmp_path):
    make_wheel(tmp_path / "index", "torch", "3.0", requires=["nvidia-blas", "triton"])
    publish("nvidia-blas==2\n", torch="torch==3.0")
    assert moved(lock_variants(NEXT, ONE_ARCH, extras=())) == {"torch": "3.0", "nvidia-blas": "2"}


def test_an_upgrade_by_name_survives_the_move_and_the_new_lock_is_stable(publish, tmp_path):
    locks = tmp_path / "my locks"
    store.write(locks / RELEASE, lock_variants(RELEASE, ONE_ARCH, extras=(), upgrade=["codec", "web"]).files)
    publish("codec==1\nweb==2\n")
    lock_release(NEXT, device="cuda")
    pins = store.stored(locks / NEXT).pins[KEY]
    assert (pins["codec"].version, pins["web"].version) == ("2", "3")
    assert json.loads((locks / NEXT / "release.json").read_text())["upgraded"] == ["codec", "web"]
    written = store.contents(locks / NEXT)
    lock_release(NEXT, device="cuda")
    assert store.contents(locks / NEXT) == written
