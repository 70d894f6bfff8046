"""Each fix names only the settings of what runs the container."""

import re

import pytest

from support.launcher import APPTAINER, POD
from vllm_tools.image.install import protection
from vllm_tools.spec.advice import CONTAINER, advise

VALUES = dict.fromkeys(
    ("uid", "gid", "owner", "folder", "size", "cores", "unbound", "groups", "flags", "options"), "1"
)
SETTINGS = {
    "docker": r"docker |Podman|Compose|-v |--(user|tmpfs|shm-size|memory|cpus|cpuset-cpus|group-add|gpus all)\b",
    "pod": r"\bpod\b|securityContext|resources\.|emptyDir|volumeMounts|VolumeClaim",
    "apptainer": r"Apptainer|SIF|Slurm|--(bind|nv|fakeroot)\b",
}


@pytest.mark.parametrize(
    ("host", "environ"),
    [
        ("docker", {}),
        ("pod", POD),
        ("apptainer", APPTAINER),
        ("apptainer", POD | {"SINGULARITY_CONTAINER": "vllm.sif"}),
    ],
)
def test_no_fix_names_another_hosts_setting(host, environ):
    fixes = "\n".join(advise(subject, environ, **VALUES) for subject in CONTAINER)
    assert [name for name, pattern in SETTINGS.items() if re.search(pattern, fixes)] == [host]


def test_the_installers_follow_the_host(monkeypatch):
    monkeypatch.setenv("APPTAINER_CONTAINER", "vllm.sif")
    assert "SIF" in protection.not_root("vllm-add").fix
