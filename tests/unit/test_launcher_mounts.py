"""Mounts that nothing reads, full volumes and speech models. File permissions are in docker/test_mounts.py."""

import json
import os
from types import SimpleNamespace

import pytest

from support.launcher import APPTAINER, POD, SITE, assert_outcome, machine, start
from vllm_tools.image.start import caches, check_model, check_mounts, check_storage
from vllm_tools.image.start.findings import MIB

OFFICIAL = "/usr/local/lib/python3.12/dist-packages"
SYSTEM = "/usr/local/lib/python3.13/dist-packages"
OFFICIAL_CPU = "/opt/venv/lib/python3.12/site-packages"


def configured(system, words="", environ=None, uid=2000):
    environ = {"HOME": "/home/vllm", **(environ or {})}
    environ |= caches.variables(environ, uid, system)
    return start(system, words, environ, uid)._replace(site=system.root + SITE)


@pytest.mark.parametrize(
    ("mount", "uid", "environ", "expected"),
    [
        ("/root/.cache/vllm", 2000, {}, "warning: at /cache instead, or add --user 0"),
        ("/root/.cache/vllm", 2000, POD, "warning: mountPath), or set securityContext.runAsUser: 0"),
        ("/root/.cache/vllm/torch_compile_cache", 0, {}, "warning: at /cache instead."),
        ("/root/.triton/cache", 0, {}, "warning: /root/.triton/cache is not used"),
        ("/root/.triton", 0, {"TRITON_CACHE_DIR": "/root/.triton/cache"}, None),
        ("/home/vllm/.cache/flashinfer", 2000, {}, "warning: at /cache instead."),
        ("/tmp/torchinductor_root", 0, {}, "warning: at /cache instead."),
        ("/root/.aws", 2000, {}, "warning: mount it at /home/vllm/.aws instead"),
        ("/root/my\\040files", 2000, {}, "warning: /root/my files is not used"),
        ("/root/.aws", 0, {}, None),
        ("/root/.cache/huggingface", 0, {}, None),
        ("/root/.cache", 2000, {}, None),  # The check of the model cache refuses this one.
        ("/root/.cache", 2000, {"HF_HOME": "/models"}, "warning: cannot enter /root"),
        ("/cache", 2000, {}, None),
        ("/data", 2000, {}, None),
    ],
)
def test_unused_mounts(tmp_path, mount, uid, environ, expected):
    attempt = configured(machine(tmp_path, mounts=[mount]), environ=environ, uid=uid)
    assert_outcome(check_mounts.unused_mounts(attempt), expected)


@pytest.mark.parametrize(
    ("file", "mount", "expected"),
    [
        (f"{OFFICIAL}/vllm/logger.py", f"{OFFICIAL}/vllm/logger.py", f"error: {SITE}/vllm/logger.py instead"),
        (f"{OFFICIAL_CPU}/vllm/a/b.py", f"{OFFICIAL_CPU}/vllm/a", f"error: {SITE}/vllm/a instead"),
        (f"{OFFICIAL}/plugin/a.py", f"{OFFICIAL}/plugin", f"error: {SITE}/plugin instead"),
        (f"{OFFICIAL}/plugin.py", "/data", f"error: {SITE}/plugin.py instead"),
        (f"{OFFICIAL}/vllm/logger.py", "/data", f"error: {OFFICIAL}/vllm is not used"),
        (f"{OFFICIAL}/vllm/logger.py", OFFICIAL, f"error: {OFFICIAL}/vllm is not used"),
        (f"{OFFICIAL}/__pycache__/a.pyc", OFFICIAL, None),
        (f"{SYSTEM}/vllm/logger.py", "/data", f"error: {SYSTEM}/vllm is not used"),
        (f"{SYSTEM}/transformers/a.py", "/data", f"error: {SYSTEM}/transformers is not used"),
        (f"{SYSTEM}/plugin/a.py", f"{SYSTEM}/plugin", f"error: {SITE}/plugin instead"),
        (f"{SYSTEM}/awscli/a.py", "/data", None),
        (f"{SYSTEM}/yaml/__init__.py", "/data", None),
        (f"{SITE}/vllm/logger.py", f"{SITE}/vllm/logger.py", None),
    ],
)
def test_modules_at_the_official_images_path(tmp_path, monkeypatch, file, mount, expected):
    monkeypatch.setattr(check_mounts, "_SYSTEM_FOLDER", SYSTEM)
    files = {f"{SITE}/{name}/__init__.py": "" for name in ("vllm", "transformers", "yaml")}
    files[f"{SYSTEM}/pyyaml-6.dist-info/RECORD"] = "yaml/__init__.py,,\n"
    attempt = configured(machine(tmp_path, files | {file: ""}, [mount]))
    assert_outcome(check_mounts.misplaced_modules(attempt), expected)


@pytest.mark.parametrize(
    ("file", "expected"),
    [("vllm/logger.py", "error: vllm is not used"), ("vllm/__init__.py", None), ("plugin/a.py", None)],
)
def test_pythonpath_makes_whole_packages_count_and_not_parts(tmp_path, file, expected):
    attempt = configured(machine(tmp_path, {f"{OFFICIAL}/{file}": "", f"{SITE}/vllm/__init__.py": ""}))
    attempt = attempt._replace(import_path=(f"{tmp_path}{OFFICIAL}",))
    assert_outcome(check_mounts.misplaced_modules(attempt), expected)


def test_a_link_from_the_official_path_to_the_real_one_works(tmp_path):
    attempt = configured(machine(tmp_path, {f"{SITE}/vllm/__init__.py": ""}))
    (tmp_path / OFFICIAL[1:]).parent.mkdir(parents=True)
    (tmp_path / OFFICIAL[1:]).symlink_to(attempt.site)
    assert_outcome(check_mounts.misplaced_modules(attempt), None)


@pytest.mark.parametrize(
    ("usage", "mounted", "environ", "expected"),
    [
        ({}, True, {}, None),
        ({"f_bavail": 3}, True, {}, "warning: is full: it has 3 MiB left"),
        ({"f_bavail": 0}, True, POD, "warning: resources.requests.storage"),
        ({"f_bavail": 0}, False, {}, "warning: docker system df"),
        ({"f_bavail": 0}, False, POD, "warning: ephemeral storage"),
        ({"f_favail": 0}, True, {}, "warning: no inodes"),
        ({"f_blocks": 0, "f_bavail": 0, "f_files": 0, "f_favail": 0}, True, {}, None),
    ],
)
def test_free_space(tmp_path, monkeypatch, usage, mounted, environ, expected):
    roomy = {"f_frsize": MIB, "f_blocks": 999, "f_bavail": 999, "f_files": 9, "f_favail": 9}
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(**roomy | usage))
    system = machine(tmp_path, mounts=[str(tmp_path)] if mounted else [])
    folders = {"XDG_CACHE_HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
    assert_outcome(check_storage.free_space(configured(system, environ=folders | environ)), expected)


@pytest.mark.parametrize(
    ("words", "environ", "expected"),
    [
        ("", {}, None),
        ("", {"VLLM_CACHE_ROOT": "/dev/null/a"}, "error: unset VLLM_CACHE_ROOT"),
        ("", {"TMPDIR": "/dev/null/a", **APPTAINER}, "error: add --bind FOLDER:/dev/null/a"),
        ("", {"VLLM_RPC_BASE_PATH": "/" + "a" * 70}, "error: VLLM_RPC_BASE_PATH is too long"),
        ("", {"VLLM_ASSETS_CACHE": "/dev/null/a"}, "warning: mount a writable volume at /dev/null/a"),
        ("", {"TMPDIR": "/dev/null/a"}, "error: unset TMPDIR"),
        ("", {"HUGGINGFACE_HUB_CACHE": "/dev/null/a"}, "warning: (HUGGINGFACE_HUB_CACHE)"),
        ("", {"HF_HUB_CACHE": "/dev/null/a", "HF_HUB_OFFLINE": "1"}, None),
        ("", {"MODELSCOPE_CACHE": "/dev/null/a"}, None),
        (
            "",
            {"MODELSCOPE_CACHE": "/dev/null/a", "VLLM_USE_MODELSCOPE": "True"},
            "warning: (MODELSCOPE_CACHE)",
        ),
        ("--download-dir /dev/null/a", {}, "warning: (--download-dir)"),
    ],
)
def test_a_setting_that_names_an_unwritable_folder(tmp_path, words, environ, expected):
    usable = {"XDG_CACHE_HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
    attempt = configured(machine(tmp_path), words, usable | environ)
    checks = (check_storage.temporary_folder, check_storage.socket_folder)
    checks += (check_storage.compile_caches, check_storage.model_cache)
    assert_outcome([finding for check in checks for finding in check(attempt)], expected)


WHISPER = json.dumps({"architectures": ["WhisperForConditionalGeneration"]})


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (WHISPER, "warning: --extra audio"),
        (
            '{"architectures": ["New"], "thinker_config": {"audio_config": {"layers": 2}}}',
            "warning: vllm[audio]",
        ),
        ('{"architectures": ["Gemma4ForConditionalGeneration"], "audio_config": null}', None),
        ('{"architectures": ["LlamaForCausalLM"]}', None),
        ("[]", None),
        ("{", None),
    ],
)
def test_a_speech_model_in_a_folder(tmp_path, config, expected):
    attempt = configured(machine(tmp_path, {"/model/config.json": config}), f"{tmp_path}/model")
    assert_outcome(check_model.audio_extra(attempt), expected)


@pytest.mark.parametrize(
    ("words", "installed", "expected"),
    [
        ("a/speech", "other.py", "warning: a/speech takes audio"),
        ("--model a/speech --revision 12ab", "other.py", "warning: a/speech takes audio"),
        ("a/speech --revision v2", "other.py", None),
        ("a/speech --language-model-only", "other.py", None),
        ("a/speech", "soundfile.py", None),
        ("a/not-downloaded", "other.py", None),
    ],
)
def test_a_speech_model_in_the_cache(tmp_path, words, installed, expected):
    repository = "/hub/models--a--speech"
    files = {f"{repository}/refs/main": "12ab", f"{repository}/snapshots/12ab/config.json": WHISPER}
    system = machine(tmp_path, files | {f"{SITE}/{installed}": ""})
    assert_outcome(check_model.audio_extra(configured(system, words, {"HF_HOME": str(tmp_path)})), expected)


@pytest.mark.parametrize(("words", "level"), [("", "error"), ("--load-format dummy", "warning")])
def test_a_snapshot_that_was_mounted_without_its_blobs(tmp_path, words, level):
    system = machine(tmp_path, {"/model/config.json": "{}"})
    (tmp_path / "model/model.safetensors").symlink_to("../blobs/12ab")
    findings = check_model.readable_weights(configured(system, f"{tmp_path}/model {words}"))
    assert_outcome(findings, f"{level}: {tmp_path}/blobs/12ab, which is not in this container")


@pytest.mark.parametrize(
    ("model", "environ", "expected"),
    [
        ("models", {}, "error: add -v FOLDER:/scratch/not-mounted:ro"),
        ("./models/a", APPTAINER, "error: add --bind /scratch/not-mounted."),
        ("./absent", {}, None),
    ],
)
def test_a_model_behind_a_link_that_leaves_the_container(tmp_path, monkeypatch, model, environ, expected):
    (tmp_path / "models").symlink_to("/scratch/not-mounted")
    monkeypatch.chdir(tmp_path)
    assert_outcome(check_model.readable_weights(configured(machine(tmp_path), model, environ)), expected)


def test_a_link_that_the_kernel_protects(tmp_path, monkeypatch):
    """fs.protected_symlinks is a setting of the whole host, so the refusal is made up."""
    system = machine(tmp_path, {"/real/config.json": "{}"})
    (link := tmp_path / "link").symlink_to("real")
    attempt = configured(system, str(link))
    monkeypatch.setattr(os, "access", lambda path, _: path != str(link))
    assert_outcome(check_model.readable_weights(attempt), f"error: use {tmp_path}/real in its place")


def test_a_model_cache_behind_a_link_that_leaves_the_container(tmp_path):
    (tmp_path / "cache").symlink_to("/dev/null/scratch")
    attempt = configured(machine(tmp_path), environ={"HF_HUB_CACHE": f"{tmp_path}/cache", **APPTAINER})
    assert_outcome(check_storage.model_cache(attempt), "warning: --bind FOLDER:/dev/null/scratch ")
