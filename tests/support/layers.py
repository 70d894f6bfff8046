"""An image's layers, each with the step that made it."""

import json
from typing import NamedTuple


class Layer(NamedTuple):
    digest: str
    size: int
    step: str


def layers(engine, image):
    """From the base up. History also has a row for each ENV or LABEL, which makes no layer."""
    history = engine.run("history", "--no-trunc", "--human=false", "--format={{json .}}", image).stdout
    rows = [(int(row["Size"]), row["CreatedBy"]) for row in map(json.loads, reversed(history.splitlines()))]
    rows = [(size, step) for size, step in rows if size or step.startswith(("RUN", "COPY", "WORKDIR"))]
    digests = engine.inspect_image(image)["RootFS"]["Layers"]
    return [Layer(digest, *row) for digest, row in zip(digests, rows, strict=True)]


def digests_through(engine, image, name):
    """Those of the layers up to the one that installs the group `name`."""
    found = layers(engine, image)
    (count,) = (number for number, layer in enumerate(found, 1) if f"/step/install {name} " in layer.step)
    return [layer.digest for layer in found[:count]]
