"""What each release stored still opens. The samples are cut down, and were written by that release's code."""

import json
import shutil
from pathlib import Path

from support.command import succeeds, vllm_images
from vllm_images import offline, state
from vllm_images.build.request import Request
from vllm_tools.common.gpu import inventory
from vllm_tools.common.kernels import record
from vllm_tools.common.model import lock as model_lock
from vllm_tools.common.model.wanted import wanted
from vllm_tools.image.start import warm_caches
from vllm_tools.image.start.system import System
from vllm_tools.image.verify.gate.environment import Environment
from vllm_tools.image.verify.gate.plan import read_plan
from vllm_tools.plan.choices import choose
from vllm_tools.plan.slices import runtime_slices, vllm_slices
from vllm_tools.spec.changes import read_changes
from vllm_tools.spec.facts import read_facts
from vllm_tools.spec.requirements import read_receipts

SAMPLES = Path(__file__).parents[1] / "released/samples"
FIRST, SECOND = SAMPLES / "7fd2b00", SAMPLES / "0c01f96"


def test_a_lock_is_planned_with_its_own_pins():
    choices = choose(
        {"DEVICE": "cuda", "TARGETARCH": "amd64", "RELEASE": "0.35.0"}, FIRST / "offline/locks", {}
    )
    groups = runtime_slices(choices, {}) | vllm_slices(choices, {})
    assert {name: [pin.name for pin in pins if pin.hashes] for name, pins in groups.items() if pins} == {
        "nvidia-math": ["nvidia-cublas"],
        "torch": ["torch"],
        "dependencies": ["packaging"],
        "release": ["vllm"],
        "wheel": ["vllm"],
    }


def test_an_offline_folder_is_intact_and_completes_a_request():
    folder = offline.Folder(FIRST / "offline")
    assert folder.damaged() == []
    assert folder.complete(Request(device="cuda")).release == "0.35.0"


def test_the_state_folder_keeps_its_choices(monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_IMAGES_STATE", str(shutil.copytree(FIRST / "state", tmp_path / "state")))
    assert state.recall("sources", "upstream|pypi") == "pypi"
    assert state.refresh_stamp(renew=False) == "2026-10-01T08:00:00Z"


def test_the_records_of_an_image_without_a_plan():
    facts = read_facts(FIRST / "image/image.json")
    assert (facts.device, facts.release, facts.built_by) == ("cuda", "0.35.0", "")
    assert [(pin.name, bool(pin.hashes)) for pin in read_receipts(FIRST / "image/lock/torch.txt")] == [
        ("torch", True)
    ]


def test_the_records_of_an_image_with_a_plan():
    image = SECOND / "image"
    plan = read_plan(Environment([], image / "image.json", image / "lock"))
    assert (plan["target"], plan["packages"]["vllm"], plan["requirements"]) == (
        "vllm-openai",
        "0.35.0",
        ["six"],
    )
    assert read_changes(image / "lock")["packaging"].overrides == ("vllm 0.35.0 needs packaging>=24",)
    assert record.installed(image).gpus == ["9.0a"]
    assert inventory.has_code(inventory.parse(json.loads((image / "gpu-code.json").read_text())), (9, 0))


def test_a_warm_store_that_names_no_code_is_left_unused():
    assert list(warm_caches.use([], {}, System(), SECOND / "image/warm")) == []


def test_an_image_file_passes_its_check_and_is_planned(tmp_path):
    file = ("--file", SECOND / "team/vllm-image.toml")
    environment = {"VLLM_IMAGES_STATE": str(tmp_path)}
    succeeds(vllm_images("lock", "--check", *file, env=environment))
    done = vllm_images("build", "--print", *file, env=environment)
    assert f"locks={SECOND / 'team/vllm-image.lock'}" in done.stdout, done.stderr


def test_a_model_lock_is_still_current():
    locked = model_lock.read_lock(SECOND / "model")
    assert list(locked.files) == ["config.json", "model.safetensors"]
    assert locked.inputs == model_lock.inputs("acme/tiny", wanted("acme/tiny", [], []))
