"""Reads the GPU code that nvcc embeds in a shared library.

The library's .nv_fatbin section holds one fat binary, here called a unit, for each source file. A unit holds that
file's kernels once for each target, as machine code or as PTX. Only the headers are read, and nothing is unpacked.
"""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.gpus import Target, Version

_ELF_64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
# Where the section headers are, their size and number, and which section holds their names.
_ELF = struct.Struct("<40xQ10xHHH")
# Where its name is, its offset and its size.
_SECTION = struct.Struct("<I20xQQ")
# The magic number, the header's size and the size of what follows.
_UNIT = struct.Struct("<I2xHQ")
_MAGIC = 0xBA55ED50
# The kind, the header's size, the code's size, the minor and major version, the architecture and the flags.
_ENTRY = struct.Struct("<H2xIQ8xHHI8xQ")
_PTX, _MACHINE_CODE = 1, 2
_SUFFIX_FLAGS = {1 << 20: "a", 1 << 21: "f"}


class Code(NamedTuple):
    target: Target
    ptx: Version | None = None
    """The version of its PTX, or None for machine code."""


class Unit(NamedTuple):
    offset: int
    size: int
    code: frozenset[Code]


def units(library: Path) -> list[Unit]:
    """Empty for a file with no GPU code."""
    with library.open("rb", buffering=0) as file:
        try:
            return list(_units(file, *_section(file, b".nv_fatbin")))
        except (struct.error, ValueError, IndexError, OverflowError) as error:
            raise ToolError(
                f"the GPU code in {library} cannot be read: {error}",
                "replace the wheel, which is damaged or was built with a newer CUDA than this program knows",
                code="bad-gpu-code",
            ) from error


def _read(file: BinaryIO, offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)


def _unpack(file: BinaryIO, offset: int, layout: struct.Struct) -> tuple[int, ...]:
    return layout.unpack(_read(file, offset, layout.size))


def _section(file: BinaryIO, wanted: bytes) -> tuple[int, int]:
    """Where it starts and ends."""
    if file.read(len(_ELF_64_LITTLE_ENDIAN)) != _ELF_64_LITTLE_ENDIAN:
        return 0, 0
    table, step, count, names = _unpack(file, 0, _ELF)
    sections = [_unpack(file, table + number * step, _SECTION) for number in range(count)]
    for name, offset, size in sections:
        if _read(file, sections[names][1] + name, len(wanted) + 1) == wanted + b"\0":
            return offset, offset + size
    return 0, 0


def _units(file: BinaryIO, offset: int, end: int) -> Iterator[Unit]:
    while offset < end:
        if not any(_read(file, offset, 8)):  # The linker's padding.
            offset += 8
            continue
        magic, header, size = _unpack(file, offset, _UNIT)
        if magic != _MAGIC or header < _UNIT.size or offset + header + size > end:
            raise ValueError(f"no whole fat binary starts at byte {offset}")
        yield Unit(offset, header + size, frozenset(_code(file, offset + header, offset + header + size)))
        offset += header + size


def _code(file: BinaryIO, offset: int, end: int) -> Iterator[Code]:
    while offset < end:
        kind, header, size, minor, major, architecture, flags = _unpack(file, offset, _ENTRY)
        if header < _ENTRY.size:
            raise ValueError(f"the entry at byte {offset} has no header")
        if kind in (_PTX, _MACHINE_CODE):
            suffix = "".join(letter for flag, letter in _SUFFIX_FLAGS.items() if flags & flag)
            yield Code(Target(*divmod(architecture, 10), suffix), (major, minor) if kind == _PTX else None)
        offset += header + size
