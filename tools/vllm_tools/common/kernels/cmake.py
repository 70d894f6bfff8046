"""Drives vLLM's CMake project for either device: it configures, compiles through ccache, and installs."""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from vllm_tools.common.gpu import jobs
from vllm_tools.image.start.system import System
from vllm_tools.spec.errors import ToolError

# The build step's folder. It is a fixed path, because it is part of ccache's keys.
STEP_BUILD = Path("/tmp/build")
CCACHE = {
    "CCACHE_DEPEND": "1",
    "CCACHE_SLOPPINESS": "pch_defines,time_macros,include_file_ctime,include_file_mtime",
}
# vLLM's own optimisation level, without the debug data.
OPTIMISED = "-O2 -DNDEBUG"


class Unit(NamedTuple):
    """One run of the compiler."""

    file: Path
    output: str
    command: list[str]


@dataclass(frozen=True)
class Project:
    source: Path
    build: Path
    settings: Mapping[str, str | Path]
    bytes_per_job: int
    variables: Mapping[str, str] = field(default_factory=dict)

    def _cmake(self, *arguments: str | Path, **variables: str) -> None:
        environment = {**CCACHE, **os.environ, **self.variables, **variables}
        if subprocess.run(["cmake", *map(str, arguments)], env=environment).returncode:
            raise ToolError(
                "vLLM's kernels did not compile", "see the first error above", code="compile-failed"
            )

    def _ask_ninja(self, *tool: str) -> str:
        return subprocess.check_output(["ninja", "-C", self.build, "-t", *tool], text=True)

    def configure(self) -> None:
        """CMake remembers much that follows from the settings and the generators, so a change starts it afresh."""
        settings = {
            "VLLM_PYTHON_EXECUTABLE": sys.executable,
            "FETCHCONTENT_BASE_DIR": self.build / "deps",
            "CMAKE_BUILD_TYPE": "RelWithDebInfo",
            "CMAKE_CXX_COMPILER_LAUNCHER": "ccache",
            "CMAKE_CXX_FLAGS_RELWITHDEBINFO": OPTIMISED,
            "CMAKE_EXPORT_COMPILE_COMMANDS": "ON",
            **self.settings,
        }
        options = [f"-D{key}={value}" for key, value in settings.items()]
        stamp = self.build / "vllm-images-settings.json"
        generators = [zlib.crc32(path.read_bytes()) for path in sorted(self.source.glob("csrc/**/*.py"))]
        wanted = json.dumps([str(self.source), options, dict(self.variables), generators])
        if stamp.is_file() and stamp.read_text() == wanted:
            self._cmake("--build", self.build, "--target", "build.ninja")
            return
        stamp.unlink(missing_ok=True)
        self._cmake(
            "--fresh", "--no-warn-unused-cli", "-GNinja", "-S", self.source, "-B", self.build, *options
        )
        stamp.write_text(wanted)

    def extensions(self) -> list[str]:
        rules = self._ask_ninja("targets", "all")
        return sorted(re.findall(r": \w+_MODULE_LIBRARY_LINKER__(\w+)_RelWithDebInfo$", rules, re.MULTILINE))

    @cached_property
    def _all_units(self) -> list[Unit]:
        entries = json.loads((self.build / "compile_commands.json").read_text())
        return [Unit(Path(each["file"]), each["output"], shlex.split(each["command"])) for each in entries]

    def units(self, extensions: Iterable[str]) -> list[Unit]:
        """All that is linked into the extensions, which includes the static libraries of the project."""
        inputs = set(shlex.split(self._ask_ninja("inputs", *extensions)))
        return [unit for unit in self._all_units if unit.output in inputs]

    def commands(self, extension: str) -> str:
        """How the extension is compiled and linked, in words that do not depend on where the project lies."""
        commands = self._ask_ninja("commands", extension)
        return commands.replace(str(self.build), "BUILD").replace(str(self.source), "SOURCE")

    def compile(self, targets: Collection[str]) -> None:
        parallel = os.environ.get(jobs.VARIABLE) or str(jobs.fitting(System(), self.bytes_per_job, 0))
        with tempfile.NamedTemporaryFile("r") as log:
            arguments = ["--build", str(self.build), "--parallel", parallel, "--target", *targets]
            self._cmake(*arguments, CCACHE_STATSLOG=log.name)
            outcomes = log.read().splitlines()
        asked = sum(line.startswith("#") for line in outcomes)
        compiled = asked - outcomes.count("direct_cache_hit")
        print(f"Compiled {compiled} of {asked} files; ccache had the rest.", flush=True)

    def install(self, extensions: Iterable[str], prefix: Path) -> None:
        for extension in extensions:
            self._cmake("--install", self.build, "--prefix", prefix, "--component", extension)
