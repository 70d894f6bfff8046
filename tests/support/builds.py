"""Builds under throwaway tags, and reads what came out."""

import json
import shlex
import subprocess
import uuid

from support.command import succeeds, vllm_images
from vllm_images.base import local_base
from vllm_images.network import host_network

INSTALLED = """
import importlib.metadata, json
from packaging.utils import canonicalize_name
print(json.dumps({canonicalize_name(dist.name): dist.version for dist in importlib.metadata.distributions()}))
"""


def new_tag(containers):
    tag = f"vllm-images-test-{uuid.uuid4().hex[:12]}"
    containers.callback(containers.engine.run, "image", "rm", "--force", tag, check=False)
    return tag


def with_local_base(environment):
    """`upstream` takes its base from a registry. Where one can be made here, the tests ask no registry."""
    base = local_base(host_network())
    return environment | ({"BASE_IMAGE": base.removeprefix("docker-image://")} if base else {})


def build(containers, *options, env=None):
    tag = new_tag(containers)
    succeeds(vllm_images("build", "--tag", tag, *options, env=env))
    return tag


def printed_command(*options, env=None):
    done = vllm_images("build", "--print", *options, env=env)
    succeeds(done)
    return shlex.split(done.stdout)


def run_docker(engine, command, timeout=1800):
    """Run a `docker buildx build` line without the command's help."""
    line = engine.command(*command[1:], "--network=host", "--progress=plain")
    environment = engine.env | {"VLLM_IMAGES_NETRC": host_network().netrc}
    return subprocess.run(line, env=environment, capture_output=True, text=True, timeout=timeout)


def run_json(containers, image, source):
    result = containers.python(image, source)
    assert result.code == 0, result.output
    return json.loads(result.stdout.splitlines()[-1])


def installed(containers, image):
    return run_json(containers, image, INSTALLED)


def facts(containers, image):
    return run_json(containers, image, "print(open('/opt/vllm-images/image.json').read().replace('\\n', ''))")


def layers(client, image):
    return client.images.get(image).attrs["RootFS"]["Layers"]
