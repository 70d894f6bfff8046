"""Other projects' programs, which are fetched once and kept in the state folder."""

import shutil
import subprocess

import pytest

from vllm_images import debian, host_apt, paths
from vllm_images.network import host_network


def from_debian(name, suite=None):
    """The program of the package with its name. The default suite is the host's."""
    tree = paths.state_dir() / "programs" / f"{name}-debian"
    with debian.locked(tree.parent):
        if not tree.exists():
            debian.unpack(host_network(), {suite or host_apt.codename(): [name]}, tree)
    return tree / "usr/bin" / name


def from_conda_forge(package, program=None):
    """`package` is NAME=VERSION."""
    name = package.partition("=")[0]
    prefix = paths.state_dir() / "programs" / name
    path = prefix / "bin" / (program or name)
    with debian.locked(prefix.parent):
        if not path.exists():
            if not shutil.which("micromamba"):
                pytest.skip(f"needs micromamba to fetch {name}")
            fetch = ["create", "--yes", "--quiet", "--prefix", prefix, "--channel=conda-forge", package]
            subprocess.run(["micromamba", *fetch], check=True)
    return path
