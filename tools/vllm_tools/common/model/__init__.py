"""The model inside an image. The launcher imports this file, so it imports little."""

import hashlib
import re

FOLDER = "/opt/model"
SUMS = "SHA256SUMS"
# The image's variables: NAME[@REVISION], and the arguments for `vllm serve`, quoted as for a shell.
VARIABLE = "IMAGE_MODEL"
ARGUMENTS_VARIABLE = "IMAGE_MODEL_ARGS"
# The Dockerfiles copy this many folders of weights, and one more with the small files.
WEIGHT_LAYERS = 8


def split_name(model: str) -> tuple[str, str]:
    """The name and the revision, which may be empty."""
    name, _, revision = model.partition("@")
    return name, revision


def own_path(model: str, sums: bytes) -> str:
    """The link to FOLDER that vLLM is given, for a model with this SUMS file.

    vLLM takes the path as the model's identity in KV stores and transfers, and picks some chat templates by it.
    The files stay in FOLDER, so that neither the name nor another file changes a layer of weights.
    """
    name = re.sub(r"[^A-Za-z0-9_.]+", "-", split_name(model)[0])[:200]
    return f"/opt/models/{hashlib.sha256(sums).hexdigest()[:16]}-{name}"
