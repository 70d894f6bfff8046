"""What each target must hold. The gate compares the image with this list, not with what the steps say they did."""

from collections.abc import Iterable, Mapping
from typing import Any

from vllm_tools.plan.choices import Choices
from vllm_tools.plan.gpus import flashinfer_paths
from vllm_tools.plan.slices import later_slice
from vllm_tools.spec.devices import device_named
from vllm_tools.spec.requirements import Pin

ANY_VERSION = ""


def _later(choices: Choices, lock: str) -> dict[str, str]:
    return {pin.name: pin.version for pin in later_slice(choices, lock) if pin.name not in choices.stripped}


def expected_contents(
    choices: Choices, runtime: Iterable[Pin], debian: Mapping[str, list[str]]
) -> dict[str, dict[str, Any]]:
    """The content of each target's plan.json. `debian` has the packages of each list in requirements/debian."""
    packages = {pin.name: pin.version for pin in runtime} | {"vllm": choices.vllm_version}
    test = packages | _later(choices, "test") | {"vllm-test-utils": ANY_VERSION}
    added = choices.additions.versions  # These are installed last, and so win over a test requirement.
    paths = [*device_named(choices.device).paths, *flashinfer_paths(choices)]
    targets = {
        "vllm-openai": (packages, debian["runtime"], paths),
        "vllm-test": (test, debian["runtime"] + debian["test"], [*paths, "/workspace/vllm/tests"]),
        "vllm-dev": (
            test | _later(choices, "dev"),
            debian["runtime"] + debian["test"] + debian["dev"],
            [*paths, "/workspace/vllm/vllm/__init__.py"],
        ),
    }
    return {
        target: {
            "format": 1,
            "target": target,
            "packages": dict(sorted((wanted | added).items())),
            "requirements": choices.requirements,
            "debian": sorted(set(debian_packages)),
            "debian_added": choices.debian,
            "paths": wanted_paths,
        }
        for target, (wanted, debian_packages, wanted_paths) in targets.items()
    }
