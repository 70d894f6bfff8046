"""The image against its plan, which was written before any install step ran, and against its labels."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet

from vllm_tools.image.verify.gate.environment import Environment
from vllm_tools.spec.changes import ADDED, FROM_IMAGE_FILE
from vllm_tools.spec.debian import lacking
from vllm_tools.spec.facts import PLAN_JSON, normalise
from vllm_tools.spec.findings import Finding, capped, counted
from vllm_tools.spec.requirements import applies

FIX = "a build step is missing or was reused wrongly: restore the Dockerfile, and build with --no-cache"


class Labels(NamedTuple):
    device: str
    target: str
    vllm: str


def read_plan(environment: Environment) -> dict[str, Any] | None:
    try:
        plan: dict[str, Any] = json.loads(environment.image_json.with_name(PLAN_JSON.name).read_bytes())
        return plan if plan["format"] == 1 and plan["packages"] else None
    except (OSError, ValueError, LookupError, TypeError):
        return None


def check(environment: Environment) -> Finding:
    if not (environment.facts and environment.facts.built_by):
        return Finding("plan", "skipped", "the image was built without a plan")
    if not (plan := read_plan(environment)):
        return Finding("plan", "fault", f"{PLAN_JSON} is missing or damaged", fix=FIX)
    wanted = [(name, f"=={version}" if version else "") for name, version in plan["packages"].items()]
    # What `--with` has added takes the place of a test requirement.
    added = {
        pin.name
        for pin in environment.lock or []
        if pin.file in (ADDED, FROM_IMAGE_FILE) and plan["requirements"]
    }
    wanted = [item for item in wanted if item[0] not in added]
    wanted += _additions(plan["requirements"], environment.arch)
    details = []
    # vllm-add changes packages on purpose, and the lock check compares those with its record.
    for name, versions in (item for item in wanted if item[0] not in environment.changes):
        dist = environment.installed.get(name)
        if not dist:
            details.append(f"{name}{versions} is planned and not installed")
        elif not SpecifierSet(versions).contains(dist.version, prereleases=True):
            details.append(f"{name}{versions} is planned, and {dist.version} is installed")
    if details:
        summary = f"{counted(len(details), 'package')} not as planned for {plan['target']}"
        return Finding("plan", "fault", summary, capped(details, 40), FIX)
    return Finding(
        "plan", "ok", f"the {counted(len(wanted), 'package')} planned for {plan['target']} are there"
    )


def _additions(lines: list[str], arch: str) -> list[tuple[str, str]]:
    """WITH is a requirements file, so it may also hold options and comments."""
    found = []
    for line in lines:
        try:
            requirement = Requirement(line.partition(" #")[0].partition(" --")[0].rstrip("\\"))
        except InvalidRequirement:
            continue
        if applies(requirement, arch):
            found.append((normalise(requirement.name), str(requirement.specifier)))
    return found


def check_build(environment: Environment, labels: Labels) -> list[Finding]:
    """What only our own build must meet. An image built on ours may remove Debian packages, and has its own labels."""
    plan = read_plan(environment)
    if not (plan and environment.facts):
        return []
    return [_labels(environment, labels, plan), _system(plan), _libraries(), *_cuda(environment)]


def _cuda(environment: Environment) -> list[Finding]:
    """ENV cannot read the lock. A warning, so that a lock or a wheelhouse with another CUDA still builds."""
    said, toolkit = os.environ.get("CUDA_VERSION"), environment.installed.get("cuda-toolkit")
    if not (said and toolkit) or f"{toolkit.version}.".startswith(f"{said}."):
        return []
    summary = f"CUDA_VERSION is {said}, and the image has cuda-toolkit {toolkit.version}"
    return [
        Finding("cuda", "warning", summary, fix="set CUDA_VERSION with ENV in a Dockerfile that reads it")
    ]


def _labels(environment: Environment, labels: Labels, plan: dict[str, Any]) -> Finding:
    vllm = environment.installed.get("vllm")
    found = Labels(
        environment.vllm_device or "", plan["target"], vllm.version.partition("+")[0] if vllm else ""
    )
    details = [
        f"the label says {name} {said}, and the image has {held or 'another'}"
        for name, said, held in zip(Labels._fields, labels, found, strict=True)
        if said != held
    ]
    if details:
        fix = "supply a vLLM wheel for this device, and set VLLM_VERSION to its version"
        return Finding("labels", "fault", "the labels do not describe this image", details, fix)
    return Finding("labels", "ok", f"{labels.target} holds vLLM {labels.vllm} for {labels.device}")


def _system(plan: dict[str, Any]) -> Finding:
    wanted = dict.fromkeys(plan["debian"], "") | plan["debian_added"]
    missing = [f"Debian's {name} {wanted[name]}".strip() for name in lacking(wanted)]
    missing += [path for path in plan["paths"] if not Path(path).exists()]
    if missing:
        return Finding("system", "fault", "planned packages or files are missing", missing, FIX)
    return Finding("system", "ok", f"the {counted(len(wanted), 'Debian package')} planned are there")


def _libraries() -> Finding:
    """A prebuilt vLLM may need a newer C++ library than Debian's, which would show only at the first start."""
    from vllm_tools.image.verify.doctor.probes.libraries import libraries_of, unresolved

    own = libraries_of("vllm")
    folders = {path.parent for path in (*own, *libraries_of("torch"), *libraries_of("nvidia"))}
    if problems := unresolved(own, folders):
        fix = "use a vLLM wheel built for Debian 13 or older, or on x86 CPUs compile one: --sources pypi"
        return Finding("libraries", "fault", "vLLM's libraries cannot be loaded", capped(problems, 10), fix)
    return Finding("libraries", "ok", f"vLLM's {counted(len(own), 'shared object')} can be loaded")
