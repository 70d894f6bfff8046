"""The `vllm-add` command."""

import argparse
import os
from pathlib import Path

from strip_pins import STDIN
from vllm_tools.common import network
from vllm_tools.image.install.add.install import Request, add
from vllm_tools.image.install.add.record import record_installed
from vllm_tools.image.install.guard import Target, make_files_readable
from vllm_tools.image.install.protection import not_root, note, require_writable
from vllm_tools.image.verify.gate.cli import enforce
from vllm_tools.spec import changes, secrets


def _file(name: str) -> Path:
    return STDIN if name == "-" else Path(name)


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
    for flags, name, content in (
        (("-r", "--requirement"), "files", "a requirements file or a pylock.toml, or - for stdin"),
        (("-c", "--constraint"), "constraints", "a file that limits versions and asks for no package"),
    ):
        text = f"{content}; may be repeated"
        parser.add_argument(
            *flags, dest=name, metavar="FILE", type=_file, action="append", default=[], help=text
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
    target = Target(Path("/"))
    before = target.protection().installed
    require_writable(target.site, "vllm-add")
    make_files_readable()
    if arguments.record:
        pins, removed = record_installed(target, arguments.override)
        listed = [
            *(f"{pin.name} {pin.version}" for pin in pins),
            *(f"the removal of {name}" for name in removed),
        ]
        print(f"recorded {', '.join(listed)}" if listed else "the lock already has every installed version")
    if arguments.requirements or arguments.files:
        if secrets.is_secret("PYPI_INDEX", os.environ.get("PYPI_INDEX", "")):
            raise secrets.refusal("PYPI_INDEX", "pass them as a netrc file: --secret id=netrc,src=FILE")
        network.configure(os.environ.get("PYPI_INDEX", ""))
        request = Request(*(getattr(arguments, field) for field in Request._fields))
        _report({pin.name: pin.version for pin in add(request, target)}, before)
    if arguments.override and (value := changes.label(changes.read_changes(target.lock))):
        note(f'a RUN step cannot set a label, so add this line after it: LABEL {changes.LABEL}="{value}"')
    if not arguments.no_gate:
        enforce()


def _report(new: dict[str, str], before: dict[str, str]) -> None:
    if added := [f"{name} {version}" for name, version in new.items() if name not in before]:
        print(f"added {', '.join(added)}")
    for name in sorted(new.keys() & before):
        print(f"changed {name} from {before[name]} to {new[name]}")
    if not new:
        print("nothing to add")
