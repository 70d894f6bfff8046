"""The arguments that a server gets in an image with a model."""

import shlex

import pytest

from vllm_tools.common.model import adapters, own_path
from vllm_tools.common.model.adapters import Held
from vllm_tools.image.start import image_model
from vllm_tools.spec.errors import ToolError

COMMIT = "0" * 40
RECORDED = "--max-model-len 64 --enable-prefix-caching --seed -1 -tp 2"
IMAGE = {"IMAGE_MODEL": f"a/b@{COMMIT}", "IMAGE_MODEL_ARGS": RECORDED}
NAMED = "--served-model-name a/b"


def served(given, program="vllm serve", environ=IMAGE):
    command, words = image_model.apply([*program.split(), *given.split()], given.split(), dict(environ))
    assert command == [*program.split(), *words]
    return " ".join(words)


@pytest.mark.parametrize(
    "given", ["", "a/b", "--model a/b", "--model=/opt/model", f"a/b --revision {COMMIT}"]
)
def test_the_images_model_is_served_under_its_name(given):
    assert served(given) == f"/opt/model {RECORDED} {NAMED}"
    assert served(given, "python -m api_server") == f"--model /opt/model {RECORDED} {NAMED}"


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("--port 1", f"{RECORDED} {NAMED}"),
        ("--max_model_len=8 --tensor-parallel-size 1", f"--enable-prefix-caching --seed -1 {NAMED}"),
        ("--no-enable-prefix-caching --seed 3", f"--max-model-len 64 -tp 2 {NAMED}"),
        ("--disable-prefix-caching", f"--max-model-len 64 --seed -1 -tp 2 {NAMED}"),
        ("--served-model-name x y", RECORDED),
    ],
)
def test_arguments_at_run_time_add_to_the_recorded_ones_and_win(given, kept):
    assert served(given) == f"/opt/model {kept} {given}"


def test_a_config_file_at_run_time_wins_too(tmp_path):
    (config := tmp_path / "config.yaml").write_text("max-model-len: 8\n")
    assert "--max-model-len" not in served(f"--config {config}")


@pytest.mark.parametrize(
    ("lines", "given", "added"),
    [
        ("enable-prefix-caching: false", "", "--no-enable-prefix-caching"),
        (
            "enable_prefix_caching: no\nasync-scheduling: off",
            "",
            "--no-enable-prefix-caching --no-async-scheduling",
        ),
        ("enable-prefix-caching: false\nheadless: false", "--enable-prefix-caching", ""),
    ],
)
def test_false_in_a_config_file_turns_a_switch_off(tmp_path, lines, given, added):
    (config := tmp_path / "config.yaml").write_text(lines)
    expected = f"/opt/model --max-model-len 64 --seed -1 -tp 2 {NAMED} {added} --config {config} {given}"
    assert served(f"--config {config} {given}").split() == expected.split()


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("c/d", "c/d"),
        ("--model c/d --port 1", "c/d --port 1"),
        ("--port 1 c/d", "c/d --port 1"),
        ("--enforce-eager c/d --port 1", "c/d --enforce-eager --port 1"),
        ("a/b --revision v2", "a/b --revision v2"),
        ("--revis v2", "a/b --revis v2"),
    ],
)
def test_another_model_gets_none_of_the_recorded_arguments(given, expected):
    assert served(given) == expected


def test_a_config_file_may_name_another_model(tmp_path):
    (config := tmp_path / "config.yaml").write_text("model: c/d\n")
    assert served(f"--config {config}") == f"--config {config}"


def test_the_images_model_may_follow_an_option():
    assert served("--port 1 a/b") == f"/opt/model {RECORDED} {NAMED} --port 1"


@pytest.mark.parametrize(
    ("given", "environ"),
    [("--model c/d --model a/b", IMAGE), ("a/b --model=c/d", IMAGE), ("--model a/b --model c/d", {})],
)
def test_a_second_model_is_refused(given, environ):
    with pytest.raises(ToolError, match="two models"):
        served(given, environ=environ)


def test_the_servers_module_takes_the_last_model():
    assert served("--model a/b --model c/d", "python -m api_server") == "--model c/d"


def test_an_image_with_no_model_changes_nothing():
    assert served("--port 1 a/b", environ={}) == "--port 1 a/b"


def test_each_model_has_a_path_of_its_own_with_its_name():
    assert own_path("openbmb/MiniCPM-V-4_5@abc", b"1").endswith("-openbmb-MiniCPM-V-4_5")
    assert own_path("a/b@1", b"1") == own_path("a/b@2", b"1") != own_path("a/b@1", b"2")
    assert own_path("../é x", b"").count("/") == own_path("a", b"").count("/")


def test_recorded_parts_of_the_model_get_their_full_paths(tmp_path, monkeypatch):
    monkeypatch.setattr(image_model, "FOLDER", str(tmp_path))
    (tmp_path / "eagle3").mkdir()
    recorded = (
        """--tokenizer {} --lora-modules x={} -sc '{{"model": "{}", "method": "eagle3"}}' --chat-template t"""
    )
    environ = IMAGE | {"IMAGE_MODEL_ARGS": recorded.format("a/b", "./eagle3", "/opt/model/eagle3")}
    expected = recorded.format(tmp_path, tmp_path / "eagle3", tmp_path / "eagle3")
    assert served("", environ=environ) == " ".join(shlex.split(f"{tmp_path} {expected} {NAMED}"))


@pytest.mark.parametrize(
    ("given", "variables", "offline"),
    [
        ("--port 1", {}, "1"),
        ("", {"HF_HUB_OFFLINE": "0"}, "0"),
        ("--lora-modules x=c/d", {}, None),
        ("-sc.model c/d", {}, None),
        ("c/d", {}, None),
    ],
)
def test_the_hub_is_off_unless_the_start_asks_for_more(given, variables, offline):
    image_model.apply(["serve", *given.split()], given.split(), environ := IMAGE | variables)
    assert environ.get("HF_HUB_OFFLINE") == offline


@pytest.fixture
def with_adapters(tmp_path, monkeypatch):
    """Gives the arguments that follow the model's path, in an image with the adapters a and b."""
    held = {"a": Held("", "", "/a", 4, [], False), "b": Held("", "", "/b", 24, ["--enable-x"], False)}
    (record := tmp_path / "adapters.json").write_text(adapters.record_text(held))
    monkeypatch.setattr(adapters, "RECORD", str(record))
    monkeypatch.setattr(image_model, "FOLDER", str(tmp_path))
    monkeypatch.setattr(image_model, "own_path", lambda *_: "/")
    (tmp_path / "SHA256SUMS").touch()

    def words(given, recorded=""):
        found = served(given, environ=IMAGE | {"IMAGE_MODEL_ARGS": recorded})
        return found.removeprefix("/ ").replace(f" {NAMED}", "").removeprefix(f"{NAMED} ")

    return words


OURS, ON = "--lora-modules a=/a b=/b", "--enable-lora --max-lora-rank=32 --enable-x"


@pytest.mark.parametrize(
    ("given", "recorded", "expected"),
    [
        ("", "", f"{OURS} {ON} --max-loras=2"),
        ("--lora-modules c=/c a=/new", "", f"--lora-modules a=/new b=/b c=/c {ON} --max-loras=3"),
        ("", "--lora-modules=c=/c", f"{OURS} c=/c {ON} --max-loras=3"),
        ('--lora-modules {"name":"b"}', "", f'--lora-modules a=/a {{"name":"b"}} {ON} --max-loras=2'),
        ("--max-cpu-loras 1", "", f"{OURS} {ON} --max-cpu-loras 1"),
        (
            "--max_lora_rank 64 --no-enable-x",
            "--max-loras 8",
            f"{OURS} --enable-lora --max-loras 8 --max_lora_rank 64 --no-enable-x",
        ),
        ("--no-enable-lora", "", "--no-enable-lora"),
        ("c/d", "", "c/d"),
    ],
)
def test_the_images_adapters_join_the_users_whose_options_win(with_adapters, given, recorded, expected):
    assert with_adapters(given, recorded) == expected


def test_a_model_mounted_over_the_images_gets_none_of_its_adapters(with_adapters, tmp_path):
    (tmp_path / "SHA256SUMS").unlink()
    assert with_adapters("") == str(tmp_path)


def test_a_config_files_adapters_are_served_too(with_adapters, tmp_path):
    (config := tmp_path / "config.yaml").write_text("lora-modules: [c=/c, d=/d]\nmax-loras: 1\n")
    assert with_adapters(f"--config {config}") == f"{OURS} c=/c d=/d {ON} --config {config}"


def test_the_images_adapters_leave_the_hub_off_and_need_their_record(with_adapters, tmp_path):
    image_model.apply(["serve"], [], environ := dict(IMAGE))
    assert environ["HF_HUB_OFFLINE"] == "1"
    (tmp_path / "adapters.json").write_text("{")
    with pytest.raises(ToolError, match="is damaged"):
        with_adapters("")
