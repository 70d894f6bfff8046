"""Reading vllm-image.toml, and what `build --print` makes of it."""

import json
import re
import shlex
import shutil
import tomllib
from pathlib import Path

import jsonschema
import pytest

from support import manual
from support.command import fails, succeeds, vllm_images
from support.projects import write_image_file
from support.self_signed import write_certificate
from vllm_images.image_file import files, init, model, schema
from vllm_images.image_file.wanted import read_wanted
from vllm_images.paths import CONTEXT
from vllm_tools.spec.debian import wanted_packages
from vllm_tools.spec.errors import ToolError


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("pakages = []", "no key `pakages`.\nFix: Did you mean `packages`"),
        ("cpu_isa = 'all'", "Did you mean `cpu-isa`"),
        ("with = ['timm']", "Did you mean `packages`"),
        ("release = 0.35", "`release` must be text in quotes"),
        ("packages = 'timm'", "`packages` must be a list"),
        ("flashinfer-kernels = 'yes'", "must be true or false"),
        ("[env]\nA = 1", "entry A of `env` must be text"),
        ("[labels]\ncom.acme.team = 'a'", "around a name that has dots"),
        ("[env]\nA = 'b'\napt = ['jq']", "Move `apt` above"),
        ("[env]\nA = 'b'\nuser = 'root'", "Move `user` above"),
        ("[labels]\ntag = 'team/image:1'", "`tag` is a key of the image file, and stands below .labels"),
        ("[model]\nname = 'a/b'\nuser = 'root'", "Move `user` above"),
        ("[model]\nname = 'a/b'\nargs = ['--seed', 1]", "`args` of .model. must be text"),
        ("[model]\nname = 'a/b'\nflags = []", "has no key `flags`"),
        ("model = 'a/b'", "must be a table with `name`"),
        ("[[model]]\nname = 'a/b'\n[model.adapters]\nc = 'a/c'", "must be a table with `name`"),
        ("[model]\nargs = []", "must be a table with `name`"),
        ("tag = 1", "`tag` must be a list"),
        ("apt = ['jq', 2]", "entry 2 of `apt` must be text"),
        ('user = "a\\u0000"', "without a NUL"),
        ("<<<<<<< HEAD\napt = []\n=======\n>>>>>>> b", "line 1, has a merge conflict"),
        ("[env]\nHF_TOKEN = 'hunter2'", "entry HF_TOKEN of `env` holds credentials"),
        ("[env]\nHEADERS = 'api-key=hunter2'", "entry HEADERS of `env` holds credentials"),
        ("[labels]\n'db.password' = 'hunter2'", "entry db.password of `labels` holds credentials"),
        ("[model]\nname = 'a/b'\nargs = ['--api-key hunter2']", "--api-key in `args` of .model. holds"),
        ("device = 'https://me:hunter2@example.com'", "`device` holds credentials"),
        ("packages = ['https://example.com/a-1.tar.gz?token=hunter2']", "entry 1 of `packages` holds"),
        ("requirements = ['secret.txt']", "secret.txt, line 1, holds credentials"),
        ("requirements = ['sha512.txt']", "has no SHA-256 hash of a"),
        pytest.param("#" * 2**21, "larger than 1 MiB", id="large"),
        pytest.param("apt = " + "[" * 5000, "nested too deeply", id="deep list"),
        pytest.param("a." * 200_000 + "a = 1", "nested too deeply", id="deep key"),
        pytest.param(f"env.A = '{'a' * 100_000}'", "at most 32768 characters", id="long value"),
        pytest.param(f"packages = ['a; {'(' * 5000}']", "is not a requirement", id="deep marker"),
        ("[env]\n'A B' = 'c'", "not a variable's name"),
        ("[env]\nPATH = '/mine:$PATH'", "would hide the image's own programs"),
        ("[labels]\n'vllm-images.device' = 'cuda'", "cannot be the name of your label"),
        ("device = 'tpu'", "unknown device 'tpu'"),
        ("packages = [", "not valid TOML"),
        ("packages = ['timm=1']", "is not a requirement"),
        ("packages = ['./absent']", "is not a wheel, an sdist, or a folder"),
        ("packages = ['a @ git+https://example.com/a']", "has no hash to lock"),
        ("packages = ['https://me:hunter2@example.com/a-1.tar.gz']", "holds credentials"),
        ("packages = ['https://example.com/a-1-cp312-cp312-win_amd64.whl']", "not a wheel for CPython 3.13"),
        ("overrides = ['transformers']", "names no version"),
        ("requirements = ['absent.txt']", "absent.txt, which is not a file"),
        ("requirements = ['editable.txt']", "(?s)editable.txt, line 1,.*goes in the image file's `packages`"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, message):
    (tmp_path / "secret.txt").write_text("a @ https://me:hunter2@example.com/a-1.tar.gz")
    (tmp_path / "sha512.txt").write_text(f"a==1 --hash=sha512:{'0' * 128}")
    (tmp_path / "editable.txt").write_text("-e .")
    (tmp_path / model.NAME).write_text(text)
    with pytest.raises(ToolError, match=message) as caught:
        read_wanted(model.read(tmp_path / model.NAME))
    assert "hunter2" not in str(caught.value)


def test_what_only_looks_like_a_mistake_passes(tmp_path):
    (tmp_path / "requirements.txt").write_text("google-auth==2.0\n--prefer-binary")
    keys = {"env": {"TOKENIZERS_PARALLELISM": "false"}, "labels": {"release": "blue"}, "tag": "team/auth:v1"}
    path = write_image_file(tmp_path, packages=["tiktoken==0.9"], requirements=["requirements.txt"], **keys)
    wanted = read_wanted(model.read(path))
    assert [entry.name for entry in wanted.entries] == ["google-auth", "tiktoken"]
    assert (wanted.file.table("labels"), wanted.file.listed("tag")) == (keys["labels"], [keys["tag"]])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("top", ["inner.txt", "-r inner.txt", "-c inner.txt"])
@pytest.mark.parametrize("option", ["-i", "--extra-index-url", "--pre --index", "--find-\\\nlinks"])
def test_an_index_line_is_refused_wherever_it_is(tmp_path, encoding, top, option):
    (tmp_path / "inner.txt").write_text(f"{option} https://me:hunter2@example.com\nmine", encoding)
    (tmp_path / "outer.txt").write_text(top)
    path = write_image_file(tmp_path, requirements=["outer.txt" if " " in top else top])
    with pytest.raises(ToolError, match=r"inner\.txt, line 1, names an index of its own") as caught:
        read_wanted(model.read(path))
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("line", "times", "depth", "message"),
    [
        ("#", 9_000_000, 1, "larger than 8 MiB"),
        ("a", 100_000, 1, "too long"),
        ("-r {}.txt\n", 1, 2000, "nested too deeply"),
        ("-r {}.txt\n", 2, 40, "too long"),
    ],
)
def test_an_absurd_requirements_file_is_refused(tmp_path, line, times, depth, message):
    for number in range(depth):
        (tmp_path / f"{number}.txt").write_text(line.format(number + 1) * times)
    (tmp_path / f"{depth}.txt").touch()
    with pytest.raises(ToolError, match=message):
        read_wanted(model.read(write_image_file(tmp_path, requirements=["0.txt"])))


@pytest.mark.parametrize(
    ("lower", "higher"),
    [
        ("", "3.5.4"),
        ("3.5.4", "3.10"),
        ("3.5~rc1", "3.5"),
        ("9", "1:2"),
        ("3.5-1~deb13u1", "3.5-1"),
        ("1a", "1+"),
    ],
)
def test_the_higher_minimum_of_a_debian_package_wins(lower, higher):
    words = [f"openssl>={lower}".removesuffix(">="), f"openssl>={higher}"]
    assert wanted_packages(" ".join(words)) == wanted_packages(" ".join(words[::-1])) == {"openssl": higher}


def test_the_json_schema_is_current_and_judges_a_file():
    text = Path(schema.__file__).with_name("vllm-image.schema.json").read_text()
    assert text == schema.json_schema() + "\n", "write it again: python -m vllm_images.image_file.schema"
    validator = jsonschema.Draft202012Validator(json.loads(text))
    validator.validate(tomllib.loads(manual.blocks(manual.read("image-file.md"), "toml")[0]) | {"tag": "a"})
    assert not any(map(validator.is_valid, [{"pakages": []}, {"device": "tpu"}, {"env": {"A": 1}}]))


def test_init_writes_a_file_whose_examples_are_valid_and_overwrites_none(tmp_path):
    succeeds(vllm_images("init", tmp_path / "new"))
    path = tmp_path / "new" / model.NAME
    assert model.read(path).keys == {"device": "cpu"}
    path.write_text(text := re.sub(r"^# (?=\w+ = |\[)", "", path.read_text(), flags=re.MULTILINE))
    assert {"overrides", "env", "release"} <= model.read(path).keys.keys()
    assert "exists already" in fails(vllm_images("init", path.parent))
    assert path.read_text() == text


@pytest.mark.parametrize("machine", ["arm64", "aarch64"])
def test_init_on_an_arm_machine_writes_a_file_for_it(tmp_path, monkeypatch, machine):
    monkeypatch.setattr("platform.machine", lambda: machine)
    init.init(tmp_path)
    assert model.read(tmp_path / model.NAME).arch == "aarch64"


def test_the_manual_has_every_key_and_its_files_are_valid(tmp_path):
    page = manual.read("image-file.md")
    assert [key for key in schema.KEYS if f"`{key}`" not in page] == []
    blocks = [block for name in manual.PAGES for block in manual.blocks(manual.read(name), "toml")]
    for block in blocks:
        (tmp_path / model.NAME).write_text(block)
        assert model.read(tmp_path / model.NAME).keys


def test_a_bundle_is_split_and_its_key_stays_behind(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
    bundle = "".join(write_certificate(tmp_path / name).read_text() for name in "ab")
    assert "PRIVATE KEY" in bundle
    (tmp_path / "ca.pem").write_text(bundle, "utf-8-sig", newline="\r\n")
    file = model.read(write_image_file(tmp_path, certificates=["ca.pem"]))
    found = files.certificates(file)
    assert len(found) == 2
    assert not any(b"KEY" in block.splitlines()[0] or b"\r" in block for block in found.values())
    (tmp_path / "ca.pem").write_bytes(b"\x30\x82")
    with pytest.raises(ToolError, match="no certificate in PEM form"):
        files.certificates(file)


@pytest.fixture
def team(tmp_path, monkeypatch):
    shutil.copytree(CONTEXT / "examples/team", tmp_path / "my team")
    monkeypatch.chdir(tmp_path / "my team")
    monkeypatch.setenv("VLLM_IMAGES_STATE", str(tmp_path / "state"))
    return tmp_path / "my team" / model.NAME


def printed(*options):
    done = vllm_images("build", "--print", *options)
    assert "Using vllm-image.toml" in succeeds(done)
    return shlex.split(done.stdout)


def test_the_file_in_this_folder_is_used_and_flags_win(team):
    team.write_text('user = "root"\n' + team.read_text().replace('cpu-isa = "all"', 'cpu-isa = "avx2"'))
    words = printed()
    assert {
        "--tag=vllm-openai:my-team-cpu",
        "--label=team=ml-platform",
        "--build-arg=IMAGE_USER=root",
    } <= set(words)
    words = printed("--user", "1:1", "--label", "team=a=b", "--apt", "jq >= 1", "--tag", "mine")
    wanted = {"--build-arg=IMAGE_USER=1:1", "--label=team=a=b", "--build-arg=APT=jq>=1 zstd", "--tag=mine"}
    assert wanted | {"--build-arg=CPU_ISA=avx2"} <= set(words)
    (context,) = (word.partition("additions=")[2] for word in words if "additions=" in word)
    assert Path(context, "packages/acme/acme.py").is_file()


def test_the_example_workflows_build_works_for_a_cuda_file(team):
    """The CPU's pins stand for CUDA's, since --print installs nothing."""
    team.write_text(team.read_text().replace('device = "cpu"', 'device = "cuda"'))
    (folder,) = team.with_suffix(".lock").glob("*/cpu-pypi")
    folder.rename(folder.with_name("cuda"))
    workflow = (team.parent / ".github/workflows/image.yml").read_text()
    words = printed(*shlex.split(re.findall(r"run: vllm-images build (.*)", workflow)[0]))
    assert "--tag=candidate" in words and not any("CPU_ISA" in word for word in words)


def test_a_plugins_code_may_change_and_its_dependencies_may_not(team):
    (team.parent / "plugins/acme/acme.py").write_text("changed = True")
    project = team.parent / "plugins/acme/pyproject.toml"
    project.write_text(project.read_text(), newline="\r\n")
    succeeds(vllm_images("lock", "--check"))
    project.write_text(project.read_text().replace('"humanize"', '"six"'))
    for command in (["lock", "--check"], ["build", "--print"], ["fetch", "offline"], ["serve"]):
        assert "`packages` changed.\ncode: stale-lock" in fails(vllm_images(*command))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["build", "--print", "--extra", "audio"], "Add it to `extras`"),
        (["build", "--print", "--device", "cuda"], "Run `vllm-images lock --device cuda`"),
        (["build", "--print", "--release", "0.35.0"], "Set `release`"),
        (["build", "--print", "--sources", "upstream"], "Set `release` and `sources`"),
        (["build", "--print", "--platform", "linux/arm64"], "locked for x86_64"),
        (["build", "--print", "--with", "six"], "move the requirement to `packages`"),
        (["build", "--print", "--apt", "jq=1"], "write NAME or NAME>=VERSION"),
        (["build", "--print", "--label", "team"], "Write KEY=VALUE"),
        (["build", "--print", "--file", "absent.toml"], "No such file"),
        (["lock", "--check", "--markdown"], "changes nothing"),
        (["lock", "0.35.0", "--check"], "Leave RELEASE out"),
    ],
)
def test_what_the_lock_does_not_cover_is_refused(team, arguments, message):
    assert message in fails(vllm_images(*arguments))
