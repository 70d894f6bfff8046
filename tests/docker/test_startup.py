"""The start-up checks in real containers. Behind the launcher is a stand-in, unless a test takes `image`."""

import os

import pytest

from support.launcher import API_SERVER, POD, SITE, received, stand_in_image

REFUSED = 78
FITS = ["a/model", "--kv-cache-memory-bytes=256M"]


@pytest.fixture
def run(containers, session_containers, image):
    stand_in = stand_in_image(session_containers, image)
    return lambda command=FITS, **options: containers.run(stand_in, command, **{"shm_size": "1g"} | options)


def assert_refused(result, *pieces):
    assert result.code == REFUSED, result.output
    assert result.stdout == ""
    assert "Traceback" not in result.stderr
    for piece in (*pieces, "Fix:", "SKIP_STARTUP_CHECKS=1"):
        assert piece in result.stderr


def test_a_sound_start_mentions_only_what_the_image_lacks(run, client, image):
    result = run()
    assert received(result)["arguments"] == ["serve", *FITS]
    built = client.images.get(image)
    lacks = built.labels.get("vllm-images.triton-cpu") == "no" and built.labels["vllm-images.device"] == "cpu"
    if lacks and built.attrs["Architecture"] == "amd64":
        assert result.stderr.count("vllm-images:") == 1
        assert "warning: This image has no triton-cpu" in result.stderr
    else:
        assert result.stderr == ""


def test_dockers_default_shared_memory(run, device):
    workers = ["-tp", "2"] if device == "cuda" else []
    assert_refused(run([*FITS, *workers], shm_size="64m"), "/dev/shm has 64 MiB", "--shm-size 1g")


def test_a_read_only_root_reports_both_folders_at_once(run):
    assert_refused(run(read_only=True), "--tmpfs /tmp:exec", "-v vllm-cache:/cache")


def test_advice_in_a_pod_names_the_pods_settings(run):
    result = run([*FITS, "-tp", "2"], read_only=True, shm_size="64m", environment=POD)
    assert_refused(result, "emptyDir with medium: Memory", "emptyDir at /tmp", "securityContext.fsGroup")
    assert not any(flag in result.stderr for flag in ("--shm-size", "--tmpfs", "-v "))


@pytest.mark.parametrize(
    ("entrypoint", "words"),
    [
        (["python3", "-m", API_SERVER], []),
        (["vllm-entrypoint"], ["python3", "-m", API_SERVER]),
        (["sh", "-c", f'true; python3 -m {API_SERVER} "$@"; exit', "sh"], []),
        (["/opt/venv/bin/vllm", "serve"], []),
    ],
)
def test_every_way_to_start_the_server_is_checked_once(run, entrypoint, words):
    assert_refused(run([*words, *FITS], entrypoint=entrypoint, read_only=True), "--tmpfs /tmp:exec")
    result = run([*words, *FITS], entrypoint=entrypoint, tmpfs={"/tmp": "mode=1777"})
    assert received(result)["arguments"][-2:] == FITS
    assert result.stderr.count("/tmp is mounted noexec") == 1


@pytest.mark.parametrize(
    ("shell", "script", "warns"),
    [
        (["sh", "-c"], "{}; exit", True),
        (["bash", "-c"], "({}; exit); exit", True),
        (["sh", "-c"], "exec {}", False),
        (["sh", "-c"], "trap 'kill $!' TERM; {} & wait", False),
        (["bash", "-ic"], "{}; exit", False),
    ],
)
def test_a_shell_as_pid_1(run, shell, script, warns):
    result = run([script.format(f"vllm serve {' '.join(FITS)}")], entrypoint=shell)
    assert received(result)
    assert ("put `exec` before the server's command" in result.stderr) == warns


def test_the_hook_can_be_switched_off(run):
    off = {"environment": {"SKIP_SITECUSTOMIZE": "1"}}
    bare = received(run(entrypoint=["python3", "-m", API_SERVER], read_only=True, **off))
    assert "HF_HOME" not in bare["environ"]
    assert received(run(**off))["environ"]["HF_HOME"] == "/cache/huggingface"


def test_a_bad_stop_deadline_is_refused(run):
    result = run(environment={"STOP_GRACE_SECONDS": "long"})
    assert (result.code, result.stdout) == (REFUSED, "")
    assert "STOP_GRACE_SECONDS is 'long'" in result.stderr


def test_a_shadowed_protected_package(run):
    script = f"""
        mkdir -p /deps/torch /early/torchvision
        touch /deps/torch/__init__.py /deps/mine.py /early/torchvision/__init__.py {SITE}/vllm/envs.abi3.so
        echo 'import sys; sys.path.insert(0, "/early")' > {SITE}/early.pth
        PYTHONPATH=/deps exec vllm serve "$@"
    """
    result = run(["sh", "-ec", script, "sh", *FITS], user="0")
    assert (result.code, result.stderr.count("error: Python will import")) == (REFUSED, 3)
    for found, own in [
        ("/deps/torch/__init__.py", "torch/__init__.py"),
        ("/early/torchvision/__init__.py", "torchvision/__init__.py"),
        (f"{SITE}/vllm/envs.abi3.so", "vllm/envs.py"),
    ]:
        assert f"from {found}, not the image's protected copy, {SITE}/{own}" in result.stderr


def test_a_noexec_cache(run):
    assert_refused(run(tmpfs={"/cache": "mode=1777"}), "is mounted noexec", "--tmpfs /cache:exec")


def test_a_variable_that_names_a_noexec_folder(run):
    result = run(tmpfs={"/jit": "mode=1777"}, environment={"TRITON_CACHE_DIR": "/jit"})
    assert_refused(result, "TRITON_CACHE_DIR is /jit, which is mounted noexec")


def test_a_noexec_temporary_folder_only_warns(run):
    result = run(tmpfs={"/tmp": "mode=1777"})
    assert received(result)
    assert "warning: /tmp is mounted noexec" in result.stderr


def test_the_checks_can_be_skipped(run):
    result = run(read_only=True, shm_size="64m", environment={"SKIP_STARTUP_CHECKS": "1"})
    assert received(result)
    assert result.stderr == ""


@pytest.mark.parametrize("words", [["--help"], ["serve", "--help=all"], ["bench", "serve"], ["chat"]])
def test_other_commands_are_not_refused(run, words):
    assert received(run(["vllm", *words], read_only=True, shm_size="64m"))["arguments"] == words


def test_the_launcher_imports_nothing_heavy(run):
    command = ["-IX", "importtime", "/opt/vllm-images/bin/vllm", "serve", *FITS]
    result = run(command, entrypoint="python")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "vllm_tools.image.start.checks" in imported
    assert not imported & {"torch", "vllm", "numpy", "yaml"}


@pytest.mark.cpu
def test_a_memory_limit(run):
    result = run(["a/model"], mem_limit="3g")
    assert received(result)
    assert "warning: vLLM will claim 92% of 3.0 GiB" in result.stderr
    assert_refused(run(["a/model", "--kv-cache-memory-bytes", "4G"], mem_limit="3g"), "--memory")


@pytest.mark.cpu
def test_a_cpu_quota(run):
    result = run(nano_cpus=500_000_000)
    assert received(result)
    assert "warning: The CPU quota is 0.5 of" in result.stderr


@pytest.mark.cpu
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="only x86 has several instruction sets")
def test_kernels_built_for_another_cpu(run):
    edit = (
        "import json; path = '/opt/vllm-images/image.json'; facts = json.load(open(path));"
        "json.dump(facts | {'cpu_isa': ['another']}, open(path, 'w'))"
    )
    result = run(["sh", "-c", 'python -c "$0" && vllm serve "$@"', edit, *FITS], user="0")
    assert_refused(result, "the image has only another", "--cpu-isa all")


def test_a_damaged_record_does_not_switch_the_checks_off(run):
    result = run(["sh", "-c", "echo { > /opt/vllm-images/image.json && vllm serve a/model"], user="0")
    assert_refused(result, "The start-up checks cannot run", "SKIP_STARTUP_CHECKS=1")


def test_a_batch_does_not_run_without_its_hotfix(run):
    hotfix = "/usr/local/lib/python3.12/dist-packages/vllm"
    assert_refused(
        run(["sh", "-c", f"mkdir -p {hotfix} && vllm run-batch"], user="0"), f"{hotfix} is not used"
    )


@pytest.mark.cuda
def test_no_gpu(containers, image):
    assert_refused(containers.run(image, ["a/model"], runtime="runc"), "No GPU is visible", "--gpus all")


@pytest.mark.cuda
def test_a_driver_that_is_too_old(run):
    assert_refused(run(environment={"STAND_IN_CUDA": "12040"}), "too old: it supports CUDA 12.4", "R580")


@pytest.mark.cuda
def test_a_driver_with_no_device(run):
    assert_refused(run(environment={"STAND_IN_ERROR": "100"}), "finds no device")
