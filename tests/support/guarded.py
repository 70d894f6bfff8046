"""A folder laid out like an image, with the real pip and uv behind their guard, and tiny packages."""

import json
import os
import shutil
import subprocess
import sys
import venv
import zipfile
from importlib.metadata import distribution
from pathlib import Path
from unittest.mock import patch

from uv import find_uv_bin

from support.wheels import make_wheel
from vllm_images.paths import CONTEXT
from vllm_tools.image.install.guard import Target, setup


def make_wheels(folder, packages):
    """`packages` maps name==version to requirements. Each wheel has one module, which knows its version."""
    wheels = []
    for pin, requires in packages.items():
        name, version = pin.split("==")
        files = {f"{name.replace('-', '_')}/__init__.py": f"__version__ = {version!r}\n"}
        wheels.append(make_wheel(folder, name, version, files, requires))
    return wheels


def pip_wheel(folder, version=None):
    """The pip that runs these tests, packed again."""
    dist = distribution("pip")
    files = {
        str(file): file.read_binary()
        for file in dist.files
        if file.parts[0] == "pip" and file.suffix != ".pyc"
    }
    scripts = {"console_scripts": dict.fromkeys(["pip", "pip3"], "pip._internal.cli.main:main")}
    return make_wheel(folder, "pip", version or dist.version, files, entry_points=scripts)


class GuardedRoot:
    def __init__(self, root, index):
        self.root, self.tools, self.venv = root, root / "opt/vllm-images", root / "opt/venv"
        self.lock = self.tools / "lock"
        venv.create(self.venv, symlinks=True)
        self.site = Target(root).site
        shutil.copytree(CONTEXT / "tools", self.tools)
        (root / "usr/local/bin").mkdir(parents=True)
        (root / "usr/local/bin/uv").symlink_to(find_uv_bin())
        self.environment = {
            "PATH": os.pathsep.join(
                map(str, [self.tools / "bin", self.venv / "bin", root / "usr/local/bin"])
            ),
            "HOME": str(root / "home"),
            "VIRTUAL_ENV": str(self.venv),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "PIP_INDEX_URL": index,
            "UV_NO_CONFIG": "1",
            "UV_PYTHON_DOWNLOADS": "never",
            "UV_DEFAULT_INDEX": index,
        }
        with patch.dict(os.environ, PATH=str(root / "usr/local/bin")):
            setup.install(root, pip_wheel(root / "wheels"), self.venv)
        self.fixed = {*self.site.iterdir()}

    def reset(self, packages, device="cpu", left_out=()):
        """Make it an image that holds `packages`."""
        for path in set(self.site.iterdir()) - self.fixed:
            shutil.rmtree(path)
        for wheel in make_wheels(self.root / "wheels", packages):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(self.site)
        facts = {"format": 1, "device": device, "release": "1.0", "sources": "pypi", "arch": "x86_64"}
        reasons = {name: f"{name} is left out for a reason" for name in left_out}
        (self.tools / "image.json").write_text(json.dumps(facts | {"left_out": reasons}))
        return self

    def run(self, program, *arguments, env=None, **options):
        start = {
            "pip": [self.venv / "bin/python", "-m", "pip"],
            "uv": [sys.executable, self.tools / "bin/uv"],
        }
        command = [*start.get(program, [program]), *arguments]
        options = {"cwd": self.root, "capture_output": True, "text": True, "input": ""} | options
        return subprocess.run(command, env=self.environment | (env or {}), **options)

    def versions(self):
        return Target(self.root).versions

    def files(self):
        """Each installed package's files, with what would show that one was written again."""
        folders = set(self.site.iterdir()) - self.fixed
        paths = [
            path for folder in folders for path in Path(folder).rglob("*") if "__pycache__" not in path.parts
        ]
        return {path: (path.stat().st_ino, path.stat().st_ctime_ns) for path in paths if path.is_file()}
