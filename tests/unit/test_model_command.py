"""`--model` and `[model]` up to the build command, with the Hub's client against a Hub on loopback."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support import tiny_model
from support.command import fails, succeeds, vllm_images
from support.tiny_model import NAME
from vllm_images import model as models
from vllm_images.hub import access
from vllm_images.image_file import check, model_table, repair
from vllm_images.image_file import model as image_files
from vllm_images.network import Network
from vllm_images.paths import CONTEXT
from vllm_tools.common.model import lock, lora
from vllm_tools.plan.model import adapters_input
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.wheels import sha256


@pytest.fixture
def hub(tmp_path):
    with tiny_model.serve_hub(tiny_model.write_model(tmp_path / "tiny"), rejected="Bearer expired") as served:
        served.environment["VLLM_IMAGES_STATE"] = str(tmp_path / "state")
        yield served


def printed(hub, *options, **variables):
    """The build arguments and contexts."""
    done = vllm_images("build", "--print", *options, env=hub.environment | variables)
    succeeds(done)
    pairs = (word.split("=", 2)[1:] for word in shlex.split(done.stdout) if word.startswith("--build-"))
    return {pair[0]: pair[-1] for pair in pairs} | {"all": done.stdout + done.stderr}


def test_a_hub_model_is_locked_and_its_token_is_a_secret(hub, tmp_path):
    found = printed(hub, "--model", NAME, "--", "--chat-template", "{{ 'b' }} $c", HF_TOKEN="hf_secret")
    assert found["MODEL"] == f"{NAME}@{hub.commit}"
    assert shlex.split(found["MODEL_ARGS"]) == ["--chat-template", "{{ 'b' }} $c"]
    assert list(lock.read_lock(tmp_path / found["model"]).files) == tiny_model.FROM_HUB
    assert "id=hf_token,env=HF_TOKEN" in found["all"]
    assert "hf_secret" not in found["all"]
    assert not [path for path in hub.asked if path.endswith(".safetensors")]


def test_an_expired_token_does_not_stop_a_public_model(hub):
    assert "the Hub rejects your token" in printed(hub, "--model", NAME, HF_TOKEN="expired")["all"]


@pytest.mark.parametrize(("given", "used"), [("expired", None), ("hf_valid", "hf_valid")])
def test_the_hub_is_asked_about_a_token_once(hub, monkeypatch, capsys, given, used):
    for name, value in (hub.environment | {"HF_TOKEN": given}).items():
        monkeypatch.setenv(name, value)
    assert access(NAME, Network()) == (used, None)
    hub.asked.clear()
    assert access(NAME, Network()) == (used, None)
    assert not hub.asked
    assert capsys.readouterr().err.count("rejects your token") == (0 if used else 1)


def test_a_snapshot_in_the_hubs_cache_has_the_hubs_name_and_no_links(hub, tmp_path):
    (snapshot := tmp_path / "models--acme--tiny-llama/snapshots/abc").mkdir(parents=True)
    for name in tiny_model.LOADED:
        (snapshot / name).symlink_to(tmp_path / "tiny" / name)
    found = printed(hub, "--model", snapshot)
    assert found["MODEL"] == NAME
    assert (
        sorted(p.name for p in (tmp_path / found["model"]).iterdir() if not p.is_symlink())
        == tiny_model.LOADED
    )
    assert printed(hub, "--model", tmp_path / "tiny")["MODEL"] == "tiny"


def test_the_engine_is_sent_only_the_listed_files_of_a_folder(hub, tmp_path):
    for name in ("hf_token.txt", "train.json", "mine.jinja"):
        (tmp_path / "tiny" / name).write_text("{}")
    found = printed(hub, "--model", tmp_path / "tiny", "--", "--chat-template", tmp_path / "tiny/mine.jinja")
    assert {path.name for path in Path(found["model"]).rglob("*")} == {*tiny_model.LOADED, "mine.jinja"}
    assert found["MODEL_ARGS"] == "--chat-template /opt/model/mine.jinja"
    assert "Taking 8 files of tiny: config.json, mine.jinja, model-*-of-00003.safetensors," in found["all"]


def test_a_chat_template_outside_the_model_is_recorded_as_text(hub, tmp_path):
    (template := tmp_path / "mine.jinja").write_text(text := "{% set key = 'é' %}\n{{ key }}\n")
    found = printed(hub, "--model", NAME, "--", "--chat-template", template)
    assert shlex.split(found["MODEL_ARGS"]) == ["--chat-template", text]


@pytest.mark.parametrize("file", ["tokenizer.json", "config.json"])
def test_a_mirrors_wrong_bytes_in_a_small_file_are_not_locked(hub, file):
    status, headers, content = hub[path := f"/{NAME}/resolve/{hub.commit}/{file}"]
    hub[path] = status, headers, content.replace(b"256", b"255")
    said = fails(vllm_images("build", "--print", "--model", NAME, env=hub.environment))
    assert f"{file} of {NAME} does not have the locked hash" in said


def test_a_build_downloads_only_what_an_earlier_one_did_not_get(hub, tmp_path):
    program = (
        "import sys; from pathlib import Path; from vllm_tools.common.model import lock; "
        "from vllm_tools.steps import model as step; "
        "context, kept, out = map(Path, sys.argv[1:]); step.download(lock.read_lock(context), kept, out, None)"
    )
    command = [sys.executable, "-c", program, printed(hub, "--model", NAME)["model"], "kept", "out"]
    settings = {"cwd": tmp_path, "env": os.environ | hub.environment, "capture_output": True, "text": True}
    first, second, third = tiny_model.LOADED[1:4]
    status, headers, content = hub[path := f"/{NAME}/resolve/{hub.commit}/{third}"]
    hub[path] = status, headers, content[::-1]
    assert f"{third} of {NAME} does not have the locked hash" in subprocess.run(command, **settings).stderr
    hub[path] = status, headers, content
    (tmp_path / "kept" / sha256(tmp_path / "tiny" / second)).write_text("damaged")
    (tmp_path / "kept/of another model").touch()
    said = subprocess.run(command, check=True, **settings).stdout
    assert (first in said, second in said, third in said) == (False, True, True)
    hashes = {sha256(tmp_path / "tiny" / name) for name in tiny_model.FROM_HUB}
    assert set(os.listdir(tmp_path / "kept")) == hashes == set(map(sha256, (tmp_path / "out").iterdir()))


def test_a_web_page_that_a_mirror_lists_as_the_file_is_not_locked(hub, tmp_path):
    (tmp_path / "tiny/merges.txt").write_text("<html>Sign in</html>")
    hub.publish(tmp_path / "tiny")
    said = fails(vllm_images("build", "--print", "--model", NAME, env=hub.environment))
    assert "merges.txt is a web page" in said


@pytest.mark.parametrize(
    "options",
    [[NAME, "--", "--api-key hunter2"], [NAME, "--", "--hf-tok", "hunter2"], ["s3://me:hunter2@a/b"]],
)
def test_a_secret_is_refused_and_not_shown(hub, options):
    said = fails(vllm_images("build", "--print", "--model", *options, env=hub.environment))
    assert ("anyone who pulls" in said, "hunter2" in said) == (True, False)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--model", "acme/absent"], "does not exist"),
        (["--model", f"{NAME}@v9"], "no revision"),
        (["--model", NAME, "--model", "acme/other"], "--model is given twice"),
        (["--model", "./absent"], "neither a folder"),
        (["--model", NAME, "--target", "vllm-dev"], "Only vllm-openai"),
        (["--model", NAME, "--", "--tokenizer", "acme/other"], "not among the model's files"),
        (["--", "--max-model-len", "8"], "there is no --model"),
    ],
)
def test_a_wrong_model_is_refused_before_the_build(hub, options, said):
    assert said in fails(vllm_images("build", "--print", *options, env=hub.environment))


@pytest.fixture
def image_file(tmp_path):
    """Sets the [model] of the example's image file, whose packages are locked already."""
    folder = shutil.copytree(CONTEXT / "examples/team", tmp_path / "team")
    text = (folder / "vllm-image.toml").read_text()

    def write(table):
        (folder / "vllm-image.toml").write_text(f"{text}\n[model]\n{table}\n")
        return ["--file", folder]

    return write


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ("args = []", "must be a table with `name`"),
        (f'name = "{NAME}"\nrevision = "main"', "has no key `revision`"),
        (f'name = "{NAME}"\npackages = ["six"]', "Move `packages` above"),
        (f'name = "{NAME}"\nargs = ["--max-model-len", 8]', "quotes around numbers"),
        (f'name = "{NAME}"', "`model` changed"),
    ],
)
def test_a_wrong_or_unlocked_table_is_refused(hub, image_file, table, said):
    assert said in fails(vllm_images("build", "--print", *image_file(table), env=hub.environment))


def test_a_folder_is_relative_to_the_image_file_and_needs_no_lock(hub, image_file, tmp_path):
    found = printed(hub, *image_file('name = "../tiny"\nargs = ["--seed=1"]'))
    assert (found["MODEL"], found["MODEL_ARGS"]) == ("tiny", "--seed=1")
    assert Path(found["model"], "config.json").samefile(tmp_path / "tiny/config.json")


def test_a_released_lock_keeps_its_files_until_the_arguments_name_another(hub, image_file, tmp_path):
    options = image_file(f'name = "{NAME}"\nargs = ["--tokenizer", "/opt/model"]')
    fields = {
        "format": 1,
        "name": NAME,
        "commit": hub.commit,
        "files": dict.fromkeys(tiny_model.LOADED, "0" * 64),
    }
    text = (
        json.dumps(fields | {"inputs": {"model": NAME, "load_format": "auto", "include": []}}, indent=2)
        + "\n"
    )
    (folder := tmp_path / "team/vllm-image.lock/model").mkdir()
    (folder / lock.NAME).write_text(text)
    assert Path(printed(hub, *options)["model"], lock.NAME).read_text() == text
    file = image_files.find(tmp_path / "team")
    assert list(model_table.lock_texts(file, Network(), False, print).values()) == [text]
    options = image_file(f'name = "{NAME}"\nargs = ["--spec-model", "eagle3"]')
    assert "`model` changed" in fails(vllm_images("build", "--print", *options, env=hub.environment))


LEGAL = "acme/legal-lora"


def files_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file())


def test_adapters_come_from_a_folder_or_locked_from_the_hub(hub, image_file, tmp_path):
    commit = hub.add(LEGAL, tiny_model.write_lora(tmp_path / "legal"))
    (tiny_model.write_lora(tmp_path / "team/my run") / "optimizer.pt").write_text("private")
    options = image_file('name = "../tiny"\n[model.adapters]\nauth = "my run"\nlegal = "my run"')
    found = printed(hub, *options, "--adapter", f"legal={LEGAL}")
    assert found["ADAPTERS"] == f"auth legal={LEGAL}@{commit}"
    assert files_in(found["adapters"]) == [
        "auth/adapter_config.json",
        "auth/adapter_model.safetensors",
        f"legal/{lock.NAME}",
    ]
    assert (found["HF_ENDPOINT"], "id=hf_token" in found["all"]) == (hub.server.url, True)


@pytest.mark.parametrize(
    ("entries", "said"),
    [
        (["./lora"], "cannot be the name of an adapter"),
        (["mine"], "has no source"),
        (["a=x/y", "a=x/z"], "is the name of two adapters"),
        (["tiny=x/y"], "both the model and an adapter"),
        (["mine=https://me:hunter2@a/b"], "anyone who pulls"),
        (["mine=./absent"], "the adapter mine: './absent' is neither a folder"),
        (["mine=acme/absent"], "the adapter mine: The model acme/absent does not exist"),
    ],
)
def test_a_wrong_adapter_is_refused_before_the_build(hub, tmp_path, monkeypatch, entries, said):
    for name, value in hub.environment.items():
        monkeypatch.setenv(name, value)
    model = models.named(str(tmp_path / "tiny"), [], [])
    with pytest.raises(ToolError, match=re.escape(said)) as raised:
        models.resolved(models.with_adapters(model, lora.sources(entries)), Network())
    assert "hunter2" not in str(raised.value)


def test_an_adapter_needs_a_model(hub, tmp_path):
    assert "this build has none" in fails(
        vllm_images("build", "--print", "--adapter=a=b/c", env=hub.environment)
    )
    (tmp_path / "a").touch()
    for arguments, said in (({"ADAPTERS": "a"}, "no MODEL"), ({"ADAPTERS": ""}, "names no adapter")):
        with pytest.raises(ToolError, match=said):
            adapters_input(arguments | {"MODEL": "", "MODEL_ARGS": ""}, tmp_path)


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        ('user = "root"', "stands below [model.adapters]"),
        ("v1.2 = 'a/b'", "`v1` of [model.adapters] must be text"),
    ],
)
def test_a_wrong_table_of_adapters_is_refused(image_file, lines, said):
    with pytest.raises(ToolError, match=re.escape(said)):
        image_files.find(image_file(f'name = "{NAME}"\n[model.adapters]\n{lines}')[1])


def test_an_adapters_lock_stays_until_an_upgrade_and_leaves_the_models_alone(
    hub, image_file, tmp_path, monkeypatch
):
    for name, value in hub.environment.items():
        monkeypatch.setenv(name, value)

    def relock(upgrade=False):
        earlier = repair.salvaged(file, Path(tempfile.mkdtemp(dir=tmp_path)))
        for name, text in (texts := model_table.lock_texts(earlier, Network(), upgrade, print)).items():
            (file.lock / name).parent.mkdir(parents=True, exist_ok=True)
            (file.lock / name).write_text(text)
            (file.lock / name).with_name(check.MODEL_DIGEST).write_text(check.model_digest(text))
        return texts

    file = image_files.find(image_file(f'name = "{NAME}"')[1])
    alone = relock()
    first = hub.add(LEGAL, tiny_model.write_lora(tmp_path / "legal"))
    file = image_files.find(image_file(f'name = "{NAME}"\n[model.adapters]\nlegal = "{LEGAL}"')[1])
    with pytest.raises(ToolError, match=r"`model\.adapters\.legal` changed"):
        check.check(file, None)
    assert alone.items() < (both := relock()).items()
    check.check(file, None)
    second = hub.add(LEGAL, tiny_model.write_lora(tmp_path / "legal", r=4))
    path = file.lock / "model/adapters/legal" / lock.NAME
    path.write_text(path.read_text().replace("adapter_model", "other"))
    with pytest.raises(ToolError, match="was edited"):
        check.check(file, None)
    assert relock() == both
    assert model_table.read(file).adapters["legal"].locked.commit == first
    relock(upgrade=True)
    assert model_table.read(file).adapters["legal"].locked.commit == second
