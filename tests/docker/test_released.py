"""The released paths and labels are still in the images, and bake still has its released targets."""

import tomllib

import pytest

from released import SNAPSHOT, interface, names, python_api
from vllm_images.paths import CONTEXT

MISSING = 'for path; do [ -e "$path" ] || [ -e "${path%.py}/__init__.py" ] || echo "$path"; done'


def missing(containers, client, image):
    labels = client.images.get(image).labels
    kind = {labels["vllm-images.device"], labels["vllm-images.target"]}
    tables = tomllib.loads((SNAPSHOT / "images.toml").read_text())
    tables = [table for name, table in tables.items() if set(name.split()) <= kind]
    modules = python_api.files((SNAPSHOT / "python.txt").read_text())
    paths = [f"/opt/vllm-images/{file}" for file in modules if file.startswith("vllm_tools/")]
    paths += [path for table in tables for path in table["paths"]]
    result = containers.run(image, ["-c", MISSING, "sh", *paths], entrypoint=["sh"])
    assert result.code == 0, result.output
    return result.stdout.split() + [
        name for table in tables for name in table.get("labels", []) if name not in labels
    ]


def test_every_path_and_label_is_still_there(containers, client, any_image):
    assert missing(containers, client, any_image) == []


@pytest.mark.cpu
def test_a_removed_path_is_missed(containers, client, image):
    derived = containers.derive(image, "USER 0\nRUN rm /opt/vllm-images/bin/vllm-health")
    assert missing(containers, client, derived) == ["/opt/vllm-images/bin/vllm-health"]


@pytest.mark.cpu
def test_bake_has_every_group_target_and_tag(engine):
    assert names("bake.txt") - interface.bake(CONTEXT, engine) == set()
