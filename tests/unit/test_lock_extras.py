"""The extras that go on top of the stock lock: in the lock command, an image file, the plan and the launcher."""

import importlib

import pytest

from support import fake_vllm
from support.fake_vllm import RELEASE, pointed_at, pointed_at_a_copy
from support.launcher import machine, start
from support.projects import write_image_file
from support.wheels import make_wheel
from vllm_images.image_file import model
from vllm_images.image_file.lock import lock_file
from vllm_images.lock import lock_release, store
from vllm_images.paths import CONTEXT, locked_releases
from vllm_tools.image.start.check_connectors import kv_connectors
from vllm_tools.plan.choices import choose
from vllm_tools.plan.slices import runtime_slices
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.requirements import read_lock

CONNECTORS = "lmcache >= 0.5\nnixl == 1\nmooncake-transfer-engine == 1\n"
# The stock lock has numpy 2 and codec 1. Only an lmcache that vLLM cannot import allows that numpy.
ON_THE_INDEX = {
    "numpy==1": [],
    "numpy==2": [],
    "lmcache==0.3": ["numpy"],
    "lmcache==0.5": ["numpy<2", "codec<2", "torch"],
    "lmcache==0.6": ["numpy<2", "codec<2"],
    "opentelemetry-api==1": [],
    "opentelemetry-exporter-prometheus==1": [],
    "nixl==1": ["nixl-cu12", "nixl-cu13"],
    "nixl==2": [],
    "nixl-cu12==1": [],
    "nixl-cu13==1": ["torch"],
    "mooncake-transfer-engine-cuda13==1": ["plots"],
    "mooncake-transfer-engine-cuda13==2": [],
    "accelerate==1": [],
    "gguf==1": [],
    "modelscope==1": [],
    "timm==2": [],
}


def publish(index, connectors):
    files = fake_vllm.FILES | {"requirements/kv_connectors.txt": connectors}
    files["requirements/common.txt"] += "numpy >= 2\n"
    fake_vllm.make_sdist(index, "vllm", RELEASE, files)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    root = tmp_path_factory.mktemp("extras")
    (index := root / "index").mkdir()
    fake_vllm.populate(index)
    publish(index, CONNECTORS)
    for pin, requires in ON_THE_INDEX.items():
        make_wheel(index, *pin.split("=="), requires=requires)
    with pointed_at(root) as locks:
        lock_release(RELEASE)
    return locks


@pytest.fixture
def locks(first, tmp_path):
    with pointed_at_a_copy(first, tmp_path) as locks:
        yield locks


def versions(folder, name):
    return {name: pin.version for name, pin in read_lock(folder / f"{name}.txt", "x86_64").items()}


def plan(locks, device, extras, release=RELEASE):
    arguments = {"DEVICE": device, "TARGETARCH": "amd64", "RELEASE": release, "EXTRAS": extras}
    return choose(arguments | {"SOURCES": "pypi"}, locks, {})


# The lock command


def test_connectors_have_vllms_versions_and_their_cuda_13_builds(first):
    for variant in ("cuda", "cpu-pypi", "cpu-upstream"):
        assert versions(first / variant, "extra-nixl") == {"nixl": "1", "nixl-cu13": "1"}
    assert versions(first / "cuda", "extra-mooncake") == {
        "mooncake-transfer-engine-cuda13": "1",
        "plots": "1",
    }
    assert not list(first.glob("cpu-*/extra-lmcache.txt"))


def test_lmcache_has_vllms_minimum_version_and_its_ignored_range_moves_no_stock_pin(first):
    assert versions(first / "cuda", "extra-lmcache")["lmcache"] == "0.5"
    assert "numpy" not in versions(first / "cuda", "extra-lmcache")
    assert versions(first / "cuda", "runtime")["numpy"] == "2"


def test_an_extra_gives_way_to_an_upgrade_and_a_build_that_wants_it_is_told_to_lock(locks, capsys):
    lock_release(RELEASE, ["codec"], device="cuda")
    said = capsys.readouterr().err
    assert versions(locks / "cuda", "runtime")["codec"] == "2"
    assert "The extra lmcache is not locked for cuda" in said
    assert "codec<2" in said
    with pytest.raises(ToolError, match="lacks the extra lmcache") as caught:
        plan(locks.parent, "cuda", "official")
    assert f"vllm-images lock {RELEASE} --device cuda" in caught.value.fix


def test_a_lock_from_before_these_extras_gains_them_and_nothing_else_changes(first, locks):
    (locks / "cuda/extra-nixl.txt").unlink()
    assert plan(locks.parent, "cuda", "rdma,video").debian.keys() >= {"ffmpeg", "libibverbs1"}
    lock_release(RELEASE, device="cuda")
    assert store.contents(locks) == store.contents(first)


def test_a_release_that_names_no_connector_has_no_such_extra(locks, tmp_path, capsys):
    publish(tmp_path / "index", "nixl == 1\n")
    lock_release(RELEASE, device="cuda")
    assert "kv_connectors.txt does not name mooncake-transfer-engine" in capsys.readouterr().err
    assert not (locks / "cuda/extra-mooncake.txt").exists()


def test_a_connectors_pin_that_has_a_substitute_is_replaced_by_it(locks, tmp_path):
    publish(tmp_path / "index", "lmcache == 0.5.8\n")
    make_wheel(tmp_path / "index", "lmcache", "0.5.7.post1")
    lock_release(RELEASE, device="cuda")
    assert versions(locks / "cuda", "extra-lmcache")["lmcache"] == "0.5.7.post1"


def test_a_pin_of_an_extra_moves_only_when_asked_and_within_vllms_range(locks, tmp_path):
    for name in ("gguf", "accelerate"):
        make_wheel(tmp_path / "index", name, "2")
    lock_release(RELEASE, ["gguf"], device="cuda")
    assert versions(locks / "cuda", "extra-official").items() >= {"gguf": "2", "accelerate": "1"}.items()
    with pytest.raises(ToolError, match=r"kv_connectors.txt, line 2, allows nixl==1"):
        lock_release(RELEASE, ["nixl==2"], device="cuda")


def test_upgrading_everything_leaves_a_connector_at_vllms_minimum(locks, tmp_path):
    make_wheel(tmp_path / "index", "lmcache", "0.7")
    make_wheel(tmp_path / "index", "gguf", "2")
    (tmp_path / "index/codec-2-py3-none-any.whl").unlink()
    lock_release(RELEASE, device="cuda", upgrade_all=True)
    assert versions(locks / "cuda", "extra-official")["gguf"] == "2"
    assert versions(locks / "cuda", "extra-lmcache")["lmcache"] == "0.5"


# An image file


def lock_image_file(folder, **keys):
    write_image_file(folder, **{"release": RELEASE, "device": "cuda"} | keys)
    lock_file(file := model.read(folder / model.NAME))
    return file.lock


def test_an_image_file_gets_the_stock_pins_of_official_and_of_all_that_it_includes(locks, tmp_path):
    lock = lock_image_file(tmp_path / "team", extras=["official"], packages=["sound"])
    own, stock = (plan(root, "cuda", "official") for root in (lock, locks.parent))
    assert runtime_slices(own, {}) == runtime_slices(stock, {})
    assert own.additions.versions == {"sound": "1"}


def test_an_image_file_does_not_fall_back_to_an_lmcache_that_cannot_be_imported(locks, tmp_path):
    with pytest.raises(ToolError, match=r"(?s)lmcache 0.3 .*--extra lmcache.*lmcache==0.3"):
        lock_image_file(tmp_path / "team", packages=["lmcache"])
    lock = lock_image_file(tmp_path / "team", packages=["lmcache"], extras=["lmcache"])
    assert versions(lock / RELEASE / "cuda", "extra-lmcache")["lmcache"] == "0.5"
    lock = lock_image_file(tmp_path / "team", packages=["lmcache==0.3"])
    assert versions(lock / RELEASE / "cuda", "additions") == {"lmcache": "0.3"}


def test_an_image_file_is_told_that_an_extra_is_for_another_device(locks, tmp_path):
    with pytest.raises(ToolError, match="mooncake exists only for cuda"):
        lock_image_file(tmp_path / "team", device="cpu", extras=["mooncake"])


# The plan, on the committed locks


@pytest.mark.parametrize("release", locked_releases())
def test_official_brings_the_whole_set_and_touches_no_stock_layer(release):
    stock, official = (plan(CONTEXT / "requirements", "cuda", name, release) for name in ("", "official"))
    plain, more = runtime_slices(stock, {}), runtime_slices(official, {})
    assert [name for name in plain if plain[name] != more[name]] == ["extras"]
    wanted = "accelerate gguf lmcache modelscope mooncake-transfer-engine-cuda13 nixl-cu13 runai-model-streamer timm"
    assert {pin.name for pin in more["extras"]} >= set(wanted.split())
    assert official.debian.keys() >= {"ffmpeg", "ibverbs-providers"}
    assert official.facts()["left_out"].keys() - stock.facts()["left_out"].keys() == {"nixl-cu12"}
    assert stock.debian == {}


@pytest.mark.parametrize("extra", ["lmcache", "mooncake", "official"])
def test_a_cuda_extra_is_refused_on_the_cpu_with_those_that_exist(extra):
    with pytest.raises(ToolError, match=f"{extra} exists only for cuda") as caught:
        plan(CONTEXT / "requirements", "cpu", extra, "0.33.0")
    offered = caught.value.fix.partition("choose from: ")[2]
    assert "nixl" in plan(CONTEXT / "requirements", "cpu", offered, "0.33.0").extras


# The launcher


@pytest.mark.parametrize(
    ("arguments", "device", "build"),
    [
        ('--kv-transfer-config={"kv_connector":"NixlConnector"}', "cpu", "build --extra nixl"),
        ("--kv-transfer-config.kv_connector NixlPushConnector", "cuda", "--device cuda --extra nixl"),
        ('--kv_transfer_config {"kv_connector":"LMCacheConnectorV1"}', "cpu", "cuda --extra lmcache"),
    ],
)
def test_a_connector_without_its_package_is_named_at_start(tmp_path, arguments, device, build):
    attempt = start(machine(tmp_path), arguments, device=device)._replace(site=str(tmp_path))
    (finding,) = kv_connectors(attempt)
    assert build in finding.fix
    (tmp_path / f"{build.split()[-1]}.py").touch()
    importlib.invalidate_caches()
    assert list(kv_connectors(attempt)) == []


@pytest.mark.parametrize(("version", "warnings"), [("1.35.0", 1), ("1.45.2", 0)])
def test_an_opentelemetry_that_breaks_lmcache_is_named_until_the_variable_is_set(tmp_path, version, warnings):
    for folder in ("lmcache", f"opentelemetry_sdk-{version}.dist-info"):
        (tmp_path / folder).mkdir()
    attempt = start(machine(tmp_path), "--kv-transfer-config.kv_connector=LMCacheMPConnector")
    attempt = attempt._replace(site=str(tmp_path))
    findings = list(kv_connectors(attempt))
    assert len(findings) == warnings
    environ = dict(each.fix.removeprefix("set ").removesuffix(".").split("=") for each in findings)
    assert list(kv_connectors(attempt._replace(environ=environ))) == []
