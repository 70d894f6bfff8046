"""The names that users give to our programs, to make and to Docker. Each is one line of text."""

import json
import shlex
import subprocess

import hcl2
from dockerfile_parse import DockerfileParser

from support.programs import PROGRAMS, flags_of

# Stages that users name with --target or --build-context. The other stages are internal.
TARGETS = {"vllm-openai", "vllm-test", "vllm-dev", "vllm-wheel", "vllm-test-deps", "debian-packages"}
CONTEXTS = {"base", "locks", "offline", "onednn-source", "patches", "source", "wheelhouse"}
INTERNAL_ARGUMENTS = {"BUILDARCH", "DEVICE", "TARGETARCH"}


def programs():
    for program in PROGRAMS:
        yield program
        yield from (f"{program} {flag}" for flag in flags_of(program))


def make_targets(root):
    command = ["make", "--silent", "--no-print-directory", "help"]
    listing = subprocess.run(command, cwd=root, capture_output=True, text=True, check=True).stdout
    return (" ".join(line.split()[:2]) for line in listing.splitlines())


def dockerfile(path):
    with path.open("rb") as file:
        instructions = DockerfileParser(fileobj=file).structure
    for each in instructions:
        kind, value = each["instruction"], each["value"]
        if kind == "FROM" and (stage := value.split()[-1]) in TARGETS | CONTEXTS:
            yield f"{'target' if stage in TARGETS else 'context'} {stage}"
        elif kind in ("ARG", "LABEL"):
            names = {word.partition("=")[0] for word in shlex.split(value)} - INTERNAL_ARGUMENTS
            yield from (f"{kind} {name}" for name in names)
        elif kind == "RUN":
            mounts = (word.removeprefix("--mount=").split(",") for word in value.split())
            secrets = (option for mount in mounts if "type=secret" in mount for option in mount)
            yield from (f"secret {option[3:]}" for option in secrets if option.startswith("id="))


def bake_variables(root):
    """Each variable's name and default."""
    blocks = hcl2.loads((root / "docker-bake.hcl").read_text())["variable"]
    return {name.strip('"'): body.get("default") for block in blocks for name, body in block.items()}


def without_engine(root):
    in_dockerfiles = (
        f"{path.name} {name}" for path in root.glob("docker/Dockerfile.*") for name in dockerfile(path)
    )
    in_bake = (f"bake variable {name}" for name in bake_variables(root))
    return {*programs(), *make_targets(root), *in_dockerfiles, *in_bake}


def bake(root, engine):
    """Bake's groups, targets and tags, which only buildx can work out."""
    command = engine.command("buildx", "bake", "--print", "all", "default")
    environment = {name: value for name, value in engine.env.items() if name != "REGISTRY"}
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, check=True)
    resolved = json.loads(done.stdout)
    tags = (
        f"target {name} tag {tag}" for name, target in resolved["target"].items() for tag in target["tags"]
    )
    return {*tags, *(f"group {name}" for name in resolved["group"])}
