"""The released paths and labels are still in the images, and bake still has its released targets."""

import tomllib

import pytest

from released import SNAPSHOT, interface, names
from vllm_images.paths import CONTEXT

MISSING = 'for path; do [ -e "$path" ] || echo "$path"; done'


def missing(containers, client, image):
    labels = client.images.get(image).labels
    kind = {labels["vllm-images.device"], labels["vllm-images.target"]}
    tables = tomllib.loads((SNAPSHOT / "images.toml").read_text())
    tables = [table for name, table in tables.items() if set(name.split()) <= kind]
    paths = [path for table in tables for path in table["paths"]]
    result = containers.run(image, ["-c", MISSING, "sh", *paths], entrypoint=["sh"])
    assert result.code == 0, result.output
    return result.stdout.split() + [
        name for table in tables for name in table.get("labels", []) if name not in labels
    ]


def test_every_path_and_label_is_still_there(containers, client, any_image):
    assert missing(containers, client, any_image) == []


@pytest.mark.cpu
def test_bake_has_every_group_target_and_tag(engine):
    """A tag with no release in it moves to the targets of the default release."""
    released, today = (
        {name for line in lines for name in line.split(" tag ")}
        for lines in (names("bake.txt"), interface.bake(CONTEXT, engine))
    )
    assert released - today == set()
