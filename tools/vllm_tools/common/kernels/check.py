"""Compiles one file, so that an error shows in seconds. The next rebuild uses the result."""

from pathlib import Path

from vllm_tools.common.kernels.cmake import Project, Unit
from vllm_tools.common.kernels.includes import files_read
from vllm_tools.spec.errors import ToolError


def unit_for(file: Path, units: list[Unit], source: Path) -> Unit | None:
    """A header is checked through the smallest source that includes it."""
    reading = [unit for unit in units if unit.file == file] or [
        unit for unit in units if file in files_read(unit, source)
    ]
    return min(reading, key=lambda unit: unit.file.stat().st_size, default=None)


def check_file(cmake: Project, extensions: list[str], file: Path, option: str) -> None:
    """`option` is the one that selects what is compiled on this device."""
    unit = unit_for(file, cmake.units(extensions), cmake.source)
    if not unit:
        raise ToolError(
            f"{file} is part of no extension that is compiled here",
            f"choose another {option} if the file is for other hardware, or add a new file to the CMake project",
            code="bad-option",
        )
    cmake.compile([unit.output])
    through = "" if unit.file == file else f", as part of {unit.file.relative_to(cmake.source)}"
    print(f"{file.relative_to(cmake.source)} compiles{through}.")
