"""Any UID, a read-only root and no capabilities, with or without the launcher."""

import json

import pytest

from support import manifests, serving
from support.launcher import received, stand_in_image

# The manifest's own user, one as OpenShift assigns it, and one with no group in common.
USERS = [None, "54321:0", "12345:12345"]

LIBRARIES = """
import getpass, importlib.util, json, os
import huggingface_hub.constants, numba, torch._inductor.runtime.cache_dir_utils, vllm.envs

folders = {
    "models": huggingface_hub.constants.HF_HUB_CACHE,
    "vllm": vllm.envs.VLLM_CACHE_ROOT,
    "vllm's settings": vllm.envs.VLLM_CONFIG_ROOT,
    "inductor": torch._inductor.runtime.cache_dir_utils.cache_dir(),
    "numba": numba.config.CACHE_DIR,
    "home": os.path.expanduser("~"),
}
if importlib.util.find_spec("triton"):
    import triton
    folders["triton"] = triton.knobs.cache.dir
if importlib.util.find_spec("flashinfer"):
    import flashinfer.jit.env
    folders["flashinfer"] = str(flashinfer.jit.env.FLASHINFER_WORKSPACE_DIR)
for folder in folders.values():
    os.makedirs(os.path.join(folder, "probe"))
assert getpass.getuser()
print(json.dumps(folders))
"""


def restricted(device, cache, user):
    return manifests.restrictions(device, cache) | ({"user": user} if user else {})


def without_entrypoint(options):
    return {name: value for name, value in options.items() if name != "entrypoint"}


def test_default_user(containers, image):
    result = containers.run(image, ["sh", "-c", "id -u; id -g; id -un"])
    assert result.stdout.split() == ["2000", "0", "vllm"]


def test_no_way_to_gain_privileges(containers, image):
    search = ["find", "/", "-xdev", "-type", "f", "(", "-perm", "/6000", "-o", "-name", "sudo", ")"]
    result = containers.run(image, search, user="0")
    assert (result.code, result.output) == (0, "")


@pytest.mark.parametrize("user", USERS)
def test_a_pods_command_goes_through_the_launcher(containers, session_containers, image, device, user):
    result = containers.run(
        stand_in_image(session_containers, image),
        ["a/model", *serving.SMALL],
        environment={"VLLM_PORT": "tcp://192.0.2.1:8000"},
        **restricted(device, containers.volume(), user),
    )
    seen = received(result)
    assert seen["arguments"] == ["serve", "a/model", *serving.SMALL]
    assert "VLLM_PORT" not in seen["environ"]
    assert "note: ignoring VLLM_PORT" in result.stderr


def test_plain_python_keeps_every_librarys_cache_under_the_cache_folder(containers, image, device):
    options = without_entrypoint(restricted(device, containers.volume(), USERS[-1]))
    result = containers.python(image, LIBRARIES, timeout=300, **options)
    assert result.code == 0, result.output
    folders = json.loads(result.stdout.splitlines()[-1])
    assert all(folder.startswith("/cache/") for folder in folders.values()), folders
    assert device == "cpu" or {"triton", "flashinfer"} <= folders.keys()


def test_users_share_downloads_but_not_compiled_code(containers, image, device, hub_options):
    cache = containers.volume()
    for user, file in zip(USERS[1:], ["config.json", "tokenizer_config.json"], strict=True):
        download = f"""
import glob, huggingface_hub, os
path = huggingface_hub.hf_hub_download({serving.MODEL!r}, {file!r})
print(os.path.islink(path), sorted(os.listdir(os.path.dirname(path))))
print([os.access(folder, os.X_OK) for folder in glob.glob("/cache/user-*")].count(True))
"""
        options = without_entrypoint(restricted(device, cache, user))
        result = containers.python(image, download, **options, **hub_options)
        assert result.code == 0, result.output
        assert "Permission denied" not in result.output
    assert result.stdout.splitlines() == ["True ['config.json', 'tokenizer_config.json']", "1"]
