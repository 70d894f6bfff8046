"""Which compile caches a start gets, after each way of changing the code. Behind the launcher is a stand-in."""

import re

import pytest

from support.containers import RESTRICTED
from support.launcher import API_SERVER, SITE, received, stand_in_image
from vllm_tools.image.start.code_key import RECORD

SERVE = ["a/model", "--kv-cache-memory-bytes=256M"]
FILE = f"{SITE}/torch/nn/modules/linear.py"
# Writes one byte in place, so the file keeps its size and its folder keeps its time. Then the file's time is put back.
EDIT = "touch -r {0} /tmp/time && printf X | dd of={0} conv=notrunc 2>/dev/null && touch -r /tmp/time {0}"
SCRIPT = "import os, vllm; print(os.environ['VLLM_CACHE_ROOT'])"


@pytest.fixture(scope="module")
def stand_in(session_containers, image):
    return stand_in_image(session_containers, image)


@pytest.fixture(scope="module")
def key(module_containers, stand_in):
    def of(image=stand_in, command=SERVE, **options):
        environ = received(module_containers.run(image, command, shm_size="1g", **options))["environ"]
        return re.search(r"/code-(\w+)/vllm$", environ["VLLM_CACHE_ROOT"])[1]

    return of


@pytest.fixture(scope="module")
def unchanged(key):
    return key()


def test_the_same_code_has_one_key_however_it_is_started(key, unchanged, containers, stand_in):
    assert key(**RESTRICTED) == unchanged
    assert key(command=["python3", "-m", API_SERVER, *SERVE]) == unchanged
    assert key(command=["vllm", "run-batch"]) == unchanged
    assert key(containers.derive(stand_in, f"USER 0\nRUN touch {FILE}")) == unchanged


def test_the_builds_record_spares_the_reading_and_changes_no_key(key, unchanged, containers, stand_in):
    assert key(volumes={"/dev/null": {"bind": RECORD}}) == unchanged
    # A wrong digest shows that the record is used. An edit in the container leaves the folders below older than it.
    forge = f"""sed -i 's|-packages/torch":"|&0|' {RECORD} && exec vllm serve "$@" """
    assert key(command=["sh", "-c", forge, "sh", *SERVE], user="0") != unchanged


@pytest.mark.parametrize(
    "change",
    [
        EDIT.format(FILE),
        EDIT.format(f"{SITE}/vllm/model_executor/layers/activation.py"),
        f"rm {FILE}",
        f"cp -a {SITE}/yaml /tmp && {EDIT.format('/tmp/yaml/nodes.py')} && rm -r {SITE}/yaml && cp -a /tmp/yaml {SITE}",
    ],
    ids=["a package's file", "vLLM's file", "a removed file", "a replaced folder"],
)
def test_a_later_layer_gives_another_key(key, unchanged, containers, stand_in, change):
    assert key(containers.derive(stand_in, f"USER 0\nRUN {change}")) != unchanged


def test_a_mount_pythonpath_and_an_edit_in_the_container_each_give_another_key(key, unchanged, tmp_path):
    tmp_path.chmod(0o755)
    (tmp_path / "mine.py").write_text("")
    keys = [
        key(volumes={str(tmp_path / "mine.py"): {"bind": FILE}}),
        key(volumes={str(tmp_path): {"bind": "/app"}}, environment={"PYTHONPATH": "/app"}),
        key(command=["sh", "-c", f'{EDIT.format(FILE)} && exec vllm serve "$@"', "sh", *SERVE], user="0"),
    ]
    assert len({unchanged, *keys}) == 4


def test_a_script_that_imports_vllm_is_keyed_by_its_own_code_too(containers, stand_in):
    first, again, other = (
        containers.python(stand_in, SCRIPT + end).stdout for end in ("", "", "\nimport json")
    )
    assert "/code-" in first
    assert first == again != other
