"""What people pass to the official image works here too."""

import pytest

from support.launcher import received, stand_in_image

HUB_CACHE = "import huggingface_hub.constants as hub; print(hub.HF_HUB_CACHE)"


@pytest.fixture
def run(containers, session_containers, image):
    stand_in = stand_in_image(session_containers, image)
    return lambda command, **options: containers.run(stand_in, command, shm_size="1g", **options)


@pytest.mark.parametrize(
    ("before", "words"),
    [
        ([], ["a/model", "--chat-template", "{{ 'a b' }} $HOME", ""]),
        ([], ["--model", "a/model"]),
        ([], []),
        (["vllm", "serve"], ["a/model"]),
        (["serve"], ["a/model"]),
    ],
)
def test_arguments_reach_vllm_unchanged(run, before, words):
    assert received(run(before + words))["arguments"] == ["serve", *words]


def test_variables_reach_vllm_and_none_that_is_added_affects_inference(run):
    own = {"HF_HOME": "/tmp/mine", "HF_TOKEN": "secret", "VLLM_PORT": "9000", "VLLM_CACHE_ROOT": "/tmp/v"}
    environ = received(run(["a/model"], environment=own))["environ"]
    assert own.items() <= environ.items()
    set_by_tests = {"VLLM_NO_USAGE_STATS", "VLLM_HOST_IP", *own}
    assert {name for name in environ if name.startswith("VLLM_")} - set_by_tests == {"VLLM_CONFIG_ROOT"}


def test_a_shell(containers, image):
    result = containers.run(image, ["bash", "-c", "command -v vllm; echo $HF_HOME; exit 3"])
    assert (result.code, result.output.split()) == (3, ["/opt/vllm-images/bin/vllm", "/cache/huggingface"])


@pytest.mark.parametrize(("home", "user"), [("/home/vllm", "2000"), ("/home/vllm", "0"), ("/root", "0")])
def test_a_mounted_model_cache_is_the_one_used(containers, run, home, user):
    folder = f"{home}/.cache/huggingface"
    volumes = {containers.volume(): {"bind": folder}}
    result = run(["a/model"], user=user, volumes=volumes, environment={"STAND_IN_CODE": HUB_CACHE})
    assert result.code == 0, result.output
    assert result.stdout.splitlines()[-1] == f"{folder}/hub"
    # A new volume belongs to root.
    assert ("is not writable by user" in result.stderr) == (user != "0")


@pytest.mark.parametrize("environment", [{}, {"HF_HOME": "/root/.cache/huggingface"}])
def test_roots_model_cache_stops_another_user(containers, run, environment):
    volumes = {containers.volume(): {"bind": "/root/.cache/huggingface"}}
    result = run(["a/model"], volumes=volumes, environment=environment)
    assert (result.code, result.stdout) == (78, "")
    assert "/home/vllm/.cache/huggingface instead, or add --user 0" in result.stderr


def test_roots_model_cache_is_a_warning_for_a_benchmark(containers, run):
    result = run(["vllm", "bench", "latency"], volumes={containers.volume(): {"bind": "/root/.cache"}})
    assert received(result)
    assert "warning: A model cache is mounted at /root/.cache/huggingface" in result.stderr
