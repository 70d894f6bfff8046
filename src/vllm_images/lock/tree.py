"""What a vLLM source tree says about its requirements. Its Python files are parsed, never run."""

import ast
import re
import tarfile
from dataclasses import dataclass
from pathlib import Path

from packaging.version import InvalidVersion, Version

from vllm_tools.spec.devices import TORCH_FAMILY
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.requirements import Entry, read

from .model import Pins, exact_pins

_SETUP = "setup.py"
_CPU_PLATFORM = "vllm/platforms/cpu.py"
DOCKERFILE = "docker/Dockerfile"
_OTHER_FILES = (_SETUP, _CPU_PLATFORM, DOCKERFILE)


@dataclass(frozen=True)
class Tree:
    files: dict[str, bytes]

    @classmethod
    def from_sdist(cls, sdist: Path) -> "Tree":
        files = {}
        with tarfile.open(sdist) as archive:
            for member in archive:
                name = member.name.partition("/")[2]
                wanted = name.startswith("requirements/") or name in _OTHER_FILES
                if wanted and member.isfile() and (stream := archive.extractfile(member)):
                    files[name] = stream.read()
        return cls(files)

    @classmethod
    def from_folder(cls, source: Path) -> "Tree":
        if not (source / "requirements/common.txt").is_file():
            raise ToolError(
                f"{source} is not a vLLM source tree: it has no requirements/common.txt.",
                "Name the top folder of a vLLM checkout or of an unpacked sdist.",
            )
        found = [*(source / "requirements").rglob("*"), *(source / name for name in _OTHER_FILES)]
        return cls({f.relative_to(source).as_posix(): f.read_bytes() for f in found if f.is_file()})

    def entries(self, name: str) -> list[Entry]:
        return read(self.files, f"requirements/{name}")

    def _pins(self, name: str) -> Pins:
        return exact_pins(self.entries(name), "x86_64") if f"requirements/{name}" in self.files else {}

    def tested_pins(self, device: str) -> Pins:
        """The versions that vLLM's own CI uses, where the tree has a lock of them."""
        return self._pins(f"test/{device}.txt")

    def released_pins(self) -> Pins:
        """The versions in vLLM's own CUDA image, where the tree has a lock of them. It has none for CPUs."""
        return self._pins("release/cuda.txt")

    def cpu_torch(self) -> Pins:
        tested = self.tested_pins("cpu")
        return {n: tested[n] for n in TORCH_FAMILY if n in tested and tested[n].version.endswith("+cpu")}

    def extra(self, name: str) -> list[str]:
        for node in ast.walk(self._module(_SETUP)):
            if isinstance(node, ast.keyword) and node.arg == "extras_require":
                table = node.value
                pairs = zip(table.keys, table.values, strict=True) if isinstance(table, ast.Dict) else ()
                for key, value in pairs:
                    if isinstance(key, ast.Constant) and key.value == name:
                        try:
                            return list(ast.literal_eval(value))
                        except ValueError:
                            break
        raise ToolError(
            f"vLLM's {_SETUP} does not list the extra {name!r} as plain strings.",
            "Write that entry of extras_require as a list of strings.",
        )

    def docker_version(self, argument: str) -> str:
        """The default of an argument of the CUDA Dockerfile. Empty if it has none."""
        text = self.files.get(DOCKERFILE, b"").decode("utf-8-sig", "replace")
        found = re.search(rf"^[ \t]*(?i:ARG)[ \t](?:[^#\n]*[ \t])?{argument}=(\S*)", text, re.MULTILINE)
        default = found[1].strip("\"'") if found else ""
        try:
            return default and str(Version(default))
        except InvalidVersion:
            raise ToolError(
                f"vLLM's {DOCKERFILE} sets {argument} to {default}, which is not a version.",
                "Write a plain version there in a checkout, and lock that with --source.",
            ) from None

    def requires_triton_cpu(self, named: bool = True) -> bool:
        """False only where vLLM is seen to do no more than warn on an x86 CPU without Triton.

        A release whose requirements have not `named` the wheel may also not look for it at all.
        """
        reactions = [
            ast.unparse(statement)
            for node in ast.walk(self._module(_CPU_PLATFORM))
            if isinstance(node, ast.If)
            and all(word in ast.unparse(node.test) for word in ("not HAS_TRITON", "X86"))
            for statement in node.body
        ]
        return (named and not reactions) or not all(
            reaction.startswith("logger.warning") for reaction in reactions
        )

    def _module(self, name: str) -> ast.Module:
        try:
            return ast.parse(self.files.get(name, b""), name)
        except (SyntaxError, ValueError) as error:
            raise ToolError(f"vLLM's {name} cannot be parsed: {error}.", "Correct the file.") from None
