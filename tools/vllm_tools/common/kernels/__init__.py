"""Compiles vLLM's extensions by driving its CMake project directly."""

# On x86 vLLM imports exactly one of these, chosen by the host's CPU, and has no fallback.
EXTENSIONS = {"avx2": "_C_AVX2", "avx512": "_C_AVX512", "avx512bf16": "_C"}


def native_isa(cpuinfo: str) -> str:
    """The extension that vLLM would import on the CPU that this text of /proc/cpuinfo describes."""
    flags = set(cpuinfo.split())
    if not {"avx512f", "avx512vl", "avx512bw", "avx512dq"} <= flags:
        return "avx2"
    return "avx512bf16" if "avx512_bf16" in flags else "avx512"
