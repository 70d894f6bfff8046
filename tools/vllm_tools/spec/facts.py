"""What an image records about itself: image.json, and where its lock is.

The launcher imports this on every start, so it stays clear of `packaging` and `dataclasses`.
"""

import json
import re
from pathlib import Path
from typing import NamedTuple

from vllm_tools.spec.errors import ToolError

IMAGE_JSON = Path("/opt/vllm-images/image.json")
PLAN_JSON = Path("/opt/vllm-images/plan.json")
LOCK_FOLDER = Path("/opt/vllm-images/lock")
FORMAT = 1


class Facts(NamedTuple):
    device: str
    release: str
    sources: str
    arch: str
    cpu_isa: list[str]
    triton_cpu: bool
    triton_cpu_required: bool
    triton_cpu_url: str
    triton_kernels: str
    wheelhouse: list[str]
    extras: list[str]
    left_out: dict[str, str]
    built_by: str = ""
    """The version of vllm-images. It is empty in images from 0.1.0, which have no plan.json."""

    @classmethod
    def of_lock(cls, device: str, left_out: dict[str, str]) -> "Facts":
        """As much as decides which packages are protected, for an image that is not built yet."""
        return cls(device, "", "", "", [], False, False, "", "", [], [], left_out)


def normalise(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def read_facts(path: Path = IMAGE_JSON) -> Facts | None:
    """None in an image that this project did not build."""
    try:
        data = json.loads(path.read_bytes())
        if data["format"] != FORMAT:
            raise ToolError(
                f"{path} has format {data['format']}, and this program reads format {FORMAT}",
                "use the version of vllm-images that built the image",
            )
        return Facts(
            device=data["device"],
            release=data["release"],
            sources=data["sources"],
            arch=data["arch"],
            cpu_isa=data.get("cpu_isa", []),
            triton_cpu=data.get("triton_cpu", False),
            triton_cpu_required=data.get("triton_cpu_required", False),
            triton_cpu_url=data.get("triton_cpu_url") or "",
            triton_kernels=data.get("triton_kernels", "none"),
            wheelhouse=[normalise(name) for name in data.get("wheelhouse", [])],
            extras=data.get("extras", []),
            left_out={normalise(name): reason for name, reason in data.get("left_out", {}).items()},
            built_by=data.get("vllm_images", ""),
        )
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"it has no {error} entry" if isinstance(error, KeyError) else error
        raise ToolError(f"cannot read {path}: {cause}", "rebuild the image") from error
