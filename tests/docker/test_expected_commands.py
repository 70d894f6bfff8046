"""What scripts for the official image, vLLM's Docker page and its bug template expect to find."""

import pytest

from support.launcher import received, stand_in_image
from support.wheels import make_wheel

FIPS_HOST = {"OPENSSL_FORCE_FIPS_MODE": "1"}
PROGRAMS = ["curl", "wget", "git", "pip", "pip3", "uv", "python", "python3"]

# The image's own copy, on loopback, stands for the one on GitHub.
FETCH_COLLECT_ENV = """
python -m http.server --bind 127.0.0.1 --directory /opt/venv/lib/python3.13/site-packages/vllm 8080 &
wget --retry-connrefused --waitretry=1 http://127.0.0.1:8080/collect_env.py
"""
# A project whose build needs no index: its backend hands over a finished wheel.
PROJECT = {
    "pyproject.toml": '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n',
    "backend.py": "import glob, os, shutil\n"
    "def build_wheel(folder, *_, **__): return os.path.basename(shutil.copy(glob.glob('*.whl')[0], folder))\n",
}
INSTALL_FROM_GIT = """
cp -r /project /tmp/repository && cd /tmp/repository
git init --quiet && git add . && git -c user.name=test -c user.email=test@example.com commit --quiet -m start
cd / && uv pip install --system git+file:///tmp/repository && python3 -m from_git
"""


def shell(containers, image, script, **options):
    result = containers.run(image, ["-ec", script], entrypoint=["sh"], timeout=300, **options)
    assert result.code == 0, result.output
    return result.stdout


def test_the_usual_programs_run(containers, image):
    versions = shell(containers, image, "\n".join(f"{name} --version | sed -n 1p" for name in PROGRAMS))
    assert len(versions.splitlines()) == len(PROGRAMS), versions


@pytest.mark.parametrize("folder", ["examples", "/vllm-workspace/examples"])
def test_the_chat_templates_are_at_the_official_paths(containers, any_image, folder):
    template = shell(
        containers, any_image, f"cat {folder}/tool_chat_template_hermes.jinja", user="12345:12345"
    )
    assert "<tool_call>" in template


@pytest.mark.parametrize("program", ["bash", "sh"])
@pytest.mark.parametrize("user", ["0", "12345"])
def test_a_login_shell_keeps_the_containers_path(containers, client, image, program, user):
    variables = dict(entry.split("=", 1) for entry in client.images.get(image).attrs["Config"]["Env"])
    path = f"/my tools:{variables['PATH']}"
    result = containers.run(
        image, ["-lc", 'echo "$PATH"'], entrypoint=[program], user=user, environment={"PATH": path}
    )
    assert result.output == f"{path}\n"


def test_a_login_shell_with_no_environment_finds_vllm(containers, image, device):
    """`su -` and sshd start one in this way."""
    expected = {"vllm": "/opt/vllm-images/bin/vllm", "python3": "/opt/venv/bin/python3"}
    if device == "cuda":
        expected["nvcc"] = "/usr/local/cuda/bin/nvcc"
    found = shell(containers, image, f"env -i /bin/bash -lc 'command -v {' '.join(expected)}'")
    assert found.split() == list(expected.values())


def test_a_recipe_is_sourced_and_served_from_a_login_shell(containers, session_containers, image, tmp_path):
    tmp_path.chmod(0o755)
    for name, text in {"env.sh": "export FROM_RECIPE=1\n", "config.yaml": "model: a/model\n"}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o644)
    result = containers.run(
        stand_in_image(session_containers, image),
        ["-lc", "source /recipe/env.sh && exec vllm serve --config /recipe/config.yaml"],
        entrypoint=["/bin/bash"],
        shm_size="1g",
        volumes={str(tmp_path): {"bind": "/recipe", "mode": "ro"}},
    )
    started = received(result)
    assert started["arguments"] == ["serve", "--config", "/recipe/config.yaml"]
    assert started["environ"]["FROM_RECIPE"] == "1"


def test_a_package_installs_from_a_git_repository(containers, image, tmp_path):
    make_wheel(tmp_path, "from-git", "1.0", {"from_git.py": "print('installed')"})
    for name, text in PROJECT.items():
        (tmp_path / name).write_text(text)
    volumes = {str(tmp_path): {"bind": "/project", "mode": "ro"}}
    assert shell(containers, image, INSTALL_FROM_GIT, user="0", volumes=volumes) == "installed\n"


def test_the_bug_templates_script_downloads_into_the_working_directory(containers, image):
    assert "def get_pip_packages" in shell(containers, image, f"{FETCH_COLLECT_ENV}\ncat collect_env.py")


@pytest.mark.slow
def test_the_bug_templates_script_reports_the_environment(containers, image):
    report = shell(containers, image, f"{FETCH_COLLECT_ENV}\npython collect_env.py")
    assert "vLLM Version" in report
    assert "] torch==" in report


def test_opencv_imports_on_a_fips_host(containers, image):
    assert shell(containers, image, "python -c 'import cv2; print(1)'", environment=FIPS_HOST) == "1\n"


@pytest.mark.slow
def test_vllm_starts_on_a_fips_host(containers, image):
    """On CUDA the rest of a start needs a GPU. test_official_image_guide.py serves a model on the CPU."""
    program = "python -c 'import vllm.entrypoints.openai.api_server; print(1)'"
    assert shell(containers, image, program, environment=FIPS_HOST).endswith("1\n")
