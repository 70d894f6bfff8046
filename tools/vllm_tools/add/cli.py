"""The `vllm-add` command."""

import argparse
import os
import sys
import sysconfig
from pathlib import Path

from vllm_tools.add.image import Image
from vllm_tools.add.install import add
from vllm_tools.add.request import Request
from vllm_tools.build import network
from vllm_tools.errors import ToolError
from vllm_tools.facts import IMAGE_JSON, LOCK_FOLDER, read_facts, read_pins


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="vllm-add",
        description="Install more Python packages, and refuse any that would replace a locked one.",
        epilog="Reads PYPI_INDEX or UV_DEFAULT_INDEX, SSL_CERT_FILE and NETRC, "
        "and the build secrets `ca` and `netrc`.",
    )
    parser.add_argument(
        "requirements", nargs="*", metavar="REQUIREMENT", help="such as 'timm>=1', or a wheel"
    )
    parser.add_argument(
        "-r",
        "--requirement",
        dest="files",
        metavar="FILE",
        type=Path,
        action="append",
        default=[],
        help="a requirements file; may be repeated",
    )
    build = parser.add_argument_group("for this project's Dockerfiles, before vLLM is installed")
    build.add_argument(
        "--facts", metavar="FILE", type=Path, default=IMAGE_JSON, help="the image.json to come"
    )
    build.add_argument(
        "--pins", metavar="FILE", type=Path, help="name==version lines that later steps install"
    )
    build.add_argument("--no-gate", action="store_true", help="leave the gate to a later step")
    arguments = parser.parse_intermixed_args()
    if not (arguments.requirements or arguments.files):
        parser.error("name a requirement, or a file with -r")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    if os.geteuid() != 0:
        raise ToolError(
            f"vllm-add must run as root, and this is user {os.geteuid()}",
            "in a Dockerfile, put `USER root` before it and `USER 2000:0` after it",
        )
    if not (facts := read_facts(arguments.facts)):
        raise ToolError(f"{arguments.facts} does not exist", "run vllm-add in an image built by vllm-images")
    later = read_pins(arguments.pins) if arguments.pins else []
    image = Image(Path(sys.executable), Path(sysconfig.get_path("purelib")), LOCK_FOLDER, facts, later)
    request = Request(arguments.requirements, arguments.files)
    network.configure()
    added = add(request, image)
    print(f"added {', '.join(f'{pin.name} {pin.version}' for pin in added)}" if added else "nothing to add")
    if not arguments.no_gate:
        from vllm_tools.gate.cli import enforce  # A build step that passes --no-gate does not mount it.

        enforce()
