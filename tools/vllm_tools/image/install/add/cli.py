"""The `vllm-add` command."""

import argparse
import os
import sys
import sysconfig
from pathlib import Path

from vllm_tools.common import network
from vllm_tools.image.install.add.image import Image
from vllm_tools.image.install.add.install import add
from vllm_tools.image.install.add.protection import not_root, note, require_writable
from vllm_tools.image.install.add.record import record_installed
from vllm_tools.image.install.add.request import STDIN, Request, spool
from vllm_tools.image.verify.gate.cli import enforce
from vllm_tools.spec import changes, secrets
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.facts import IMAGE_JSON, LOCK_FOLDER, read_facts
from vllm_tools.spec.requirements import Pin


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="vllm-add",
        description="Install Python packages with their hashes recorded, and check the image afterwards. "
        "Without --upgrade or --override, no installed package changes.",
        epilog="Reads PYPI_INDEX or UV_DEFAULT_INDEX, SSL_CERT_FILE and NETRC, "
        "and the build secrets `ca` and `netrc`. UNPROTECT=NAME,... lifts the protection of those packages.",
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
        help="a requirements file or a pylock.toml, or - for stdin; may be repeated",
    )
    parser.add_argument(
        "-c",
        "--constraint",
        dest="constraints",
        metavar="FILE",
        type=Path,
        action="append",
        default=[],
        help="a file that limits versions and asks for no package; may be repeated",
    )
    parser.add_argument(
        "-U",
        "--upgrade",
        action="store_true",
        help="let installed packages change, within what vLLM and the other packages allow",
    )
    parser.add_argument(
        "--override",
        action="store_true",
        help="like --upgrade, but the request wins over those ranges; the image records the override",
    )
    parser.add_argument(
        "--record", action="store_true", help="first add to the lock what pip or uv has changed"
    )
    parser.add_argument("--no-gate", action="store_true", help="leave the gate to a later step")
    arguments = parser.parse_intermixed_args()
    if "-" in arguments.requirements:
        arguments.requirements.remove("-")
        arguments.files.append(STDIN)
    if not (arguments.requirements or arguments.files or arguments.record):
        parser.error("name a requirement or a file with -r, or pass --record")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    if os.geteuid() != 0:
        raise not_root("vllm-add")
    if not (facts := read_facts()):
        raise ToolError(f"{IMAGE_JSON} does not exist", "run vllm-add in an image built by vllm-images")
    image = Image(Path(sys.executable), Path(sysconfig.get_path("purelib")), LOCK_FOLDER, facts)
    require_writable(image.site, "vllm-add")
    os.umask(0o022)  # Root installs the files, and another user imports them.
    if arguments.record:
        pins, removed = record_installed(image, arguments.override)
        listed = [*map(_label, pins), *(f"the removal of {name}" for name in removed)]
        print(f"recorded {', '.join(listed)}" if listed else "the lock already has every installed version")
    if arguments.requirements or arguments.files:
        # A constraint goes to uv by its URL, and stdin has one only under this name.
        constraints = [Path("/dev/stdin") if path == STDIN else path for path in arguments.constraints]
        spool([*arguments.files, *constraints])
        if secrets.is_secret("PYPI_INDEX", os.environ.get("PYPI_INDEX", "")):
            raise secrets.refusal("PYPI_INDEX", "pass them as a netrc file: --secret id=netrc,src=FILE")
        network.configure(os.environ.get("PYPI_INDEX", ""))
        request = Request(
            arguments.requirements, arguments.files, constraints, arguments.upgrade, arguments.override
        )
        _report(add(request, image), image)
    if arguments.override:
        _suggest_label(image)
    if not arguments.no_gate:
        enforce()


def _label(pin: Pin) -> str:
    return f"{pin.name} {pin.version}"


def _report(pins: list[Pin], image: Image) -> None:
    if added := [_label(pin) for pin in pins if pin.name not in image.installed]:
        print(f"added {', '.join(added)}")
    for pin in pins:
        if pin.name in image.installed:
            print(f"changed {pin.name} from {image.protection.installed[pin.name]} to {pin.version}")
    if not pins:
        print("nothing to add")


def _suggest_label(image: Image) -> None:
    if value := changes.label(changes.read_changes(image.lock_folder)):
        note(f'a RUN step cannot set a label, so add this line after it: LABEL {changes.LABEL}="{value}"')
