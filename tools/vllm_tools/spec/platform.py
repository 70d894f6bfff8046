"""What every image is built on: Debian 13's Python and C library, on two architectures."""

SUITE = "trixie"
PYTHON = (3, 13)
PYTHON_VERSION = "{}.{}".format(*PYTHON)
PYTHON_FULL_VERSION = f"{PYTHON_VERSION}.5"
GLIBC_MINOR = 41
# Docker's name for each architecture, and Python's.
MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}
ARCHES = tuple(MACHINES.values())


def image_environment(arch: str) -> dict[str, str]:
    """Every marker value of an image, whichever machine asks. The kernel's two are the host's, so they are empty."""
    return {
        "extra": "",
        "implementation_name": "cpython",
        "implementation_version": PYTHON_FULL_VERSION,
        "os_name": "posix",
        "platform_machine": arch,
        "platform_python_implementation": "CPython",
        "platform_release": "",
        "platform_system": "Linux",
        "platform_version": "",
        "python_full_version": PYTHON_FULL_VERSION,
        "python_version": PYTHON_VERSION,
        "sys_platform": "linux",
    }
