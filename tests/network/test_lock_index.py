"""The locks against the real package index."""

import json
import subprocess
import sys

import pytest

from vllm_images import paths
from vllm_images.lock import lock_release
from vllm_images.lock.model import exact_pins, versions
from vllm_images.lock.resolver import Resolver, exact
from vllm_images.network import host_network
from vllm_tools.spec import requirements
from vllm_tools.spec.devices import RELEASE, TORCH_FAMILY
from vllm_tools.spec.requirements import read_lock

ROOT = paths.CONTEXT / "requirements"
RELEASES = sorted(file.parent.name for file in ROOT.glob("*/release.json"))


def contents(folder):
    return {f.relative_to(folder): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


def stripped(file, arch):
    rules = ['--drop=triton; platform_machine == "x86_64"', '--drop=decord; platform_machine == "aarch64"']
    command = [sys.executable, paths.CONTEXT / "tools/strip_pins.py", file, *rules, f"--arch={arch}"]
    return subprocess.run(command, check=True, capture_output=True).stdout


@pytest.mark.parametrize("release", RELEASES)
def test_the_stripped_upstream_test_lock_resolves_for_aarch64(release):
    folder = ROOT / release / "cpu-upstream"
    test = stripped(folder / "test.txt", "aarch64")
    assert b"\ndecord==" not in test
    entries = requirements.read({"lock": (folder / "runtime.txt").read_bytes() + test}, "lock")
    locked = {name: pin for name, pin in exact_pins(entries, "aarch64").items() if name not in TORCH_FAMILY}
    left_out = json.loads((ROOT / release / "release.json").read_text())["left_out"]["cpu-upstream"]
    network = host_network()

    # With dependencies followed, so that one missing from the lock would show as an extra pin.
    resolved = Resolver(network, "aarch64").resolve(
        {"test": exact(versions(locked))}, excluded=[*TORCH_FAMILY, *left_out]
    )

    assert versions(resolved) == versions(locked)
    offered = Resolver(network, "aarch64", cache_first=True).hashed(resolved)
    assert [name for name, pin in offered.items() if pin.hashes.isdisjoint(locked[name].hashes)] == []


@pytest.mark.parametrize("variant", ["cpu-upstream", "cuda"])
def test_what_has_a_wheel_for_x86_has_one_for_aarch64(variant):
    """Its sdist would be compiled with no network, in a build that no test makes."""

    def without_a_wheel(arch):
        files = (ROOT / RELEASE / variant).glob("*.txt")
        pins = {
            n: pin for file in files for n, pin in read_lock(file, arch).items() if "+" not in pin.version
        }
        return {name for name, pin in Resolver(host_network(), arch).hashed(pins).items() if pin.sdist_only}

    assert without_a_wheel("aarch64") <= without_a_wheel("x86_64")


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_locking_again_changes_no_byte(release, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_IMAGES_LOCKS", str(tmp_path))
    lock_release(release)
    assert contents(tmp_path / release) == contents(ROOT / release)


@pytest.mark.slow
def test_a_release_that_ships_no_locks(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_IMAGES_LOCKS", str(tmp_path))
    lock_release("0.34.0")
    assert paths.locks_holding("0.34.0") == tmp_path
    files = contents(tmp_path / "0.34.0")
    assert files.keys() == contents(ROOT / "0.33.0").keys()
    assert json.loads((tmp_path / "0.34.0/release.json").read_text())["triton_cpu"]["required"] is True
    assert "\ntorch==2.14.0+cpu \\\n" in (tmp_path / "0.34.0/cpu-upstream/runtime.txt").read_text()
