"""Resolves WITH under the image's pins, and downloads what that adds. No other step of a build runs a resolver."""

import json
import re
import subprocess
import tempfile
import tomllib
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from vllm_tools.common import UV, VENV, network
from vllm_tools.spec import protected
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.extras import refuse_unusable
from vllm_tools.spec.facts import Facts
from vllm_tools.spec.requirements import Pin
from vllm_tools.spec.wheels import file_name, fit, wheel_pin
from vllm_tools.steps import FILES, OUT, STEP
from vllm_tools.steps.download import fetch, record

GROUP = OUT / "additions"
FIX = (
    "choose versions that fit the image. To move one of its packages, use an image file (`vllm-images init`)"
)


def _refusal(cause: str, fix: str = FIX) -> ToolError:
    return ToolError(cause, fix, code="addition-refused")


def _uv(*arguments: str | Path, cwd: Path) -> str:
    command = [UV, *arguments, "--python", VENV / "bin/python", "--color=never"]
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, errors="replace")
    if done.returncode:
        said = re.sub(r"(?m)^(error: )?", "  ", done.stderr.strip())
        raise _refusal(f"WITH does not fit the image's packages, or cannot be had. uv says:\n{said}")
    return done.stderr


def _resolve(plan: dict[str, Any], facts: Facts, scratch: Path) -> list[dict[str, Any]]:
    """The index has other builds of the protected packages, whose requirements are not the image's."""
    excluded = [json.dumps(name) for name in plan["excluded"]]
    excluded += [
        f'{{ package = {{ name = "{name}" }}, dependencies = {json.dumps(needs)} }}'
        for name, needs in plan["ignored_ranges"].items()
    ]
    settled = [f'{{ name = "{name}" }}' for name in plan["pins"] if protected.is_protected(name, facts)]
    files = {
        "uv.toml": [
            f"exclude-dependencies = [{', '.join(excluded)}]",
            f"dependency-metadata = [{', '.join(settled)}]",
        ],
        "with.txt": plan["requirements"],
        "image.txt": [f"{name}=={version}" for name, version in plan["pins"].items()],
    }
    for name, lines in files.items():
        (scratch / name).write_text("\n".join(lines))
    said = _uv(
        "pip",
        "compile",
        "with.txt",
        "-c",
        "image.txt",
        "--config-file=uv.toml",
        "-o",
        "pylock.toml",
        cwd=scratch,
    )
    for name, extra in re.findall(r"`([\w.-]+)\S*` does not have an extra named `(.*?)`", said):
        if name != "vllm" or extra not in facts.extras:
            raise _refusal(
                f"WITH cannot add the extra {extra} of {name}",
                "check its name. vLLM's own extras come with `--extra NAME`, or with `vllm-add` in a derived image",
            )
    packages = tomllib.loads((scratch / "pylock.toml").read_text()).get("packages", [])
    return [each for each in packages if each["name"] not in plan["pins"] or "archive" in each]


def _pin(package: dict[str, Any], arch: str) -> Pin:
    def rank(file: dict[str, Any]) -> int:
        return fit(file_name(file.get("url") or file["path"]), arch) or 0

    file = min(package.get("wheels", []), key=rank, default=package.get("sdist") or package.get("archive"))
    if not file:
        raise _refusal(
            f"{package['name']} is a folder or a checkout, which has no hash to lock",
            "build a wheel from it with `uv build --wheel`, and pass that in --wheelhouse",
        )
    hashes = [digest for kind, digest in file.get("hashes", {}).items() if kind == "sha256"]
    return Pin(package["name"], package["version"], hashes, "url", file.get("url", ""))


def main() -> None:
    plan = json.loads((STEP / "with.json").read_text())
    if not plan["requirements"]:
        return
    downloader, facts = network.configure(plan["index"]), Facts(**plan["facts"])
    named = {canonicalize_name(each.name): each for each in map(Requirement, plan["requirements"])}
    with tempfile.TemporaryDirectory() as scratch:
        pins = [_pin(package, facts.arch) for package in _resolve(plan, facts, Path(scratch))]
    exact = {name for name, each in named.items() if str(each.specifier).startswith("==")}
    refuse_unusable({pin.name: pin.version for pin in pins}, exact)
    for pin in pins:
        if pin.name in plan["pins"]:
            raise _refusal(
                f"WITH would replace {pin.name} {plan['pins'][pin.name]}", "put that wheel in --wheelhouse"
            )
        if (reason := protected.reason(pin.name, facts)) and pin.name not in named:
            raise _refusal(f"WITH would add {pin.name}: {reason}", "if you want it, name it with --with too")
        fetch(downloader, pin, facts.arch, GROUP)
    for sdist in [path for path in GROUP.glob(f"{FILES}/*") if path.suffix != ".whl"]:
        _uv(
            "build",
            "--wheel",
            "--no-config",
            "--no-create-gitignore",
            "--out-dir=.",
            sdist,
            cwd=GROUP / FILES,
        )
        sdist.unlink()
    record(GROUP, [wheel_pin(path) for path in GROUP.glob(f"{FILES}/*.whl")])
