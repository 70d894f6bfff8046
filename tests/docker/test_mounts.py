"""No mount is ignored in silence, and the fix that each message names works. vLLM is a stand-in."""

import re
import subprocess

import pytest
from docker.types import Mount

from support.launcher import POD, SITE, received, stand_in_image

FITS = "--kv-cache-memory-bytes=256M"
OFFICIAL = "/usr/local/lib/python3.12/dist-packages"


@pytest.fixture
def run(containers, session_containers, image):
    def run(model="a/model", volumes=(), **options):
        mounts = [*options.pop("mounts", []), *(Mount(folder, None) for folder in volumes)]
        stand_in = stand_in_image(session_containers, image)
        return containers.run(stand_in, [model, FITS], shm_size="1g", mounts=mounts, **options)

    return run


def findings(result):
    """The launcher's messages, apart from the one about what the image was built without."""
    return "".join(text for text in result.stderr.split("vllm-images: ") if "has no triton-cpu" not in text)


def bind(source, target):
    return [Mount(target, str(source), "bind", read_only=True)]


def test_a_compile_cache_under_root(run):
    folder = "/root/.cache/vllm"
    ignored = run(volumes=[folder])
    assert received(ignored)
    assert re.search(f"{folder} is not used.*\n.*at /cache instead, or add --user 0", findings(ignored))
    for mount, user in [(folder, "0"), ("/cache", "2000")]:
        fixed = run(volumes=[mount], user=user)
        assert received(fixed)["environ"]["VLLM_CACHE_ROOT"].startswith(f"{mount}/")
        assert findings(fixed) == ""


def test_a_part_of_the_compile_cache(run):
    folder = "/root/.cache/vllm/torch_compile_cache"
    assert f"{folder} is not used" in findings(run(volumes=[folder], user="0"))


def test_a_patched_module_at_the_official_images_path(run, tmp_path):
    patch = tmp_path / "logger.py"
    patch.write_text("print('patched')")
    patch.chmod(0o644)
    ignored = run(mounts=bind(patch, f"{OFFICIAL}/vllm/logger.py"))
    assert (ignored.code, ignored.stdout) == (78, "")
    (advised,) = re.findall(
        rf"{OFFICIAL}/vllm/logger.py is not used.*\n.*mount it at (\S+)", findings(ignored)
    )
    assert advised == f"{SITE}/vllm/logger.py"
    fixed = run(mounts=bind(patch, advised), environment={"STAND_IN_CODE": "import vllm.logger"})
    assert (fixed.stdout.splitlines()[-1], findings(fixed)) == ("patched", "")


def test_a_patched_module_that_was_copied_to_the_official_images_path(containers, session_containers, image):
    steps = f"COPY logger.py {OFFICIAL}/vllm/"
    patched = containers.derive(stand_in_image(session_containers, image), steps, {"logger.py": ""})
    refused = containers.run(patched, ["a/model", FITS], shm_size="1g")
    assert (refused.code, refused.stdout) == (78, "")
    assert f"error: {OFFICIAL}/vllm is not used" in findings(refused)


def test_a_cache_variable_under_root(run):
    options = {"volumes": ["/cache", "/root/.triton"], "environment": {"TRITON_CACHE_DIR": "/root/.triton"}}
    refused = run(**options)
    assert refused.code == 78
    assert re.match("error: TRITON_CACHE_DIR is /root/.triton.*\n.*unset .* add --user 0", findings(refused))
    fixed = run(**options, user="0")
    assert (received(fixed)["environ"]["TRITON_CACHE_DIR"], findings(fixed)) == ("/root/.triton", "")


def test_other_cache_variables_that_cannot_be_written(run):
    chosen = {"HF_HOME": "/data", "NUMBA_CACHE_DIR": "/nowhere", "XDG_CACHE_HOME": "/data/xdg"}
    result = run(volumes=["/data"], environment=chosen | POD)
    assert received(result)
    for pattern in (
        r"\(HF_HOME\).*\n.*fsGroup",
        "NUMBA_CACHE_DIR is.*\n.*volume at /nowhere",
        "XDG.*\n.*fsGroup",
    ):
        assert re.search(pattern, findings(result)), result.stderr


@pytest.fixture
def model(tmp_path):
    """A model in a Hugging Face cache, which root owns in the container."""
    repository = tmp_path / "hub/models--a--model"
    files = {"refs/main": "12ab", "snapshots/12ab/config.json": "{}", "snapshots/12ab/model.safetensors": ""}
    for name, text in files.items():
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        (repository / name).write_text(text)
    for path in (tmp_path, *tmp_path.rglob("*")):
        path.chmod(0o755)
    return repository / "snapshots/12ab"


@pytest.mark.parametrize("private", ["model.safetensors", "."])
@pytest.mark.parametrize("source", ["folder", "cache"])
def test_weights_that_the_user_cannot_read(run, model, tmp_path, source, private):
    if source == "folder":
        options = {"model": "/model", "mounts": bind(model, "/model")}
    else:
        options = {"mounts": bind(tmp_path, "/hf"), "environment": {"HF_HOME": "/hf", "HF_HUB_OFFLINE": "1"}}
    (model / private).chmod(0o700)
    refused = run(**options, user="54321:54321")
    assert refused.code == 78
    (owner,) = re.findall(r"54321 cannot read the model.*mode 700.\n.*chmod.*--user (\d+)", findings(refused))
    if private == ".":
        subprocess.run(["chmod", "-R", "a+rX", model], check=True)
    fixed = run(**options, user="54321:54321" if private == "." else owner)
    assert (fixed.code, findings(fixed)) == (0, "")


def test_a_model_behind_a_link_into_a_closed_folder(run, model, tmp_path):
    (tmp_path / "latest").symlink_to(model.relative_to(tmp_path))
    (tmp_path / "hub").chmod(0o700)
    refused = run("/data/latest", mounts=bind(tmp_path, "/data"), user="54321:54321")
    assert refused.code == 78
    assert re.search("cannot read the model in /data/latest: /data/hub belongs .* 700", findings(refused))


def test_a_model_under_root(run, model):
    result = run("/root/model", mounts=bind(model, "/root/model"))
    assert result.code == 78
    assert findings(result).count("Fix:") == 1
    assert "mount the model outside /root, or add --user 0" in findings(result)


def test_a_speech_model_without_the_audio_extra(containers, run, image, model):
    (model / "config.json").write_text('{"architectures": ["WhisperForConditionalGeneration"]}')
    has_extra = containers.run(image, ["python", "-c", "import soundfile"]).code == 0
    result = run("/model", mounts=bind(model, "/model"))
    assert received(result)
    assert ("--extra audio" in findings(result)) != has_extra


@pytest.mark.parametrize("folder", ["/cache", "/tmp"])
def test_a_full_folder(run, folder):
    result = run(tmpfs={folder: "exec,mode=1777,size=4k"})
    assert received(result)
    assert findings(result).startswith(f"warning: {folder} is full")
    assert findings(result).count("Fix:") == 1


def test_a_cache_that_fills_up_is_named_after_the_crash(run):
    fill = "open('/cache/download', 'wb').write(bytes(2**27))"
    result = run(tmpfs={"/cache": "exec,mode=1777,size=80m"}, environment={"STAND_IN_CODE": fill})
    assert result.code == 1
    assert re.search("No space left.*/cache is full.*no stop signal", result.stderr, re.DOTALL)


@pytest.mark.parametrize(
    ("options", "home"),
    [
        ({"user": "0"}, "/root"),
        ({"user": "0", "read_only": True, "tmpfs": {"/tmp": "exec"}}, "/cache/user-0"),
        ({"user": "12345"}, "/cache/user-12345"),
    ],
)
def test_an_image_whose_home_is_roots(run, options, home):
    result = run(volumes=["/cache"], environment={"HOME": "/root"}, **options)
    environ = received(result)["environ"]
    assert (environ["HOME"], environ["HF_HOME"], findings(result)) == (home, "/cache/huggingface", "")
