"""NVIDIA's libraries that a CUDA image has in a newer version than torch pins, and cuBLAS's faulty versions.

pip's guard imports this even when the user has removed `packaging`, so it uses only the standard library.
"""

import re

# The arguments of vLLM's Dockerfile that override torch's pin, each with a pattern for its package.
ARGUMENTS = {"CUBLAS_VERSION": r"nvidia-cublas", "NCCL_VERSION": r"nvidia-nccl-cu\d+"}
# The packages whose exact pins on those libraries are unmet on purpose.
PINNED_BY = ("torch", "cuda-toolkit")

# From the first version of each pair and before the second, cuBLAS can give wrong products on Blackwell GPUs.
# The only source is a comment in vLLM 0.36.0's Dockerfile, which names NVIDIA's bug 6854729.
FAULTY_CUBLAS = (((12, 8, 3), (13, 6, 3)), ((13, 7), (13, 8, 2)))
# The least that a lock gets, whatever its release asks for.
FIXED = {"nvidia-cublas": "13.8.2.12"}


def is_overridden(name: str) -> bool:
    return any(re.fullmatch(pattern, name) for pattern in ARGUMENTS.values())


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))


def is_raised(name: str, version: str, specifier: str, device: str | None) -> bool:
    """Whether this installed package is one of the libraries, and is newer than the specifier allows."""
    if device != "cuda" or not is_overridden(name):
        return False
    numbers = _numbers(version)
    for operator, text in re.findall(r"(==|<=|~=|<)\s*([\d.]+)", specifier):
        limit = _numbers(text)[: -1 if operator == "~=" else None]
        if limit <= numbers if operator == "<" else limit < numbers[: len(limit)]:
            return True
    return False


def faulty_range(cublas: str) -> str:
    """The faulty range that holds this version of cuBLAS, or an empty string."""
    for first, fixed in FAULTY_CUBLAS:
        if first <= _numbers(cublas) < fixed:
            return f">={'.'.join(map(str, first))},<{'.'.join(map(str, fixed))}"
    return ""
