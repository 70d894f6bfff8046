"""The pins that `--upgrade-package` sets free."""

import difflib
from collections.abc import Collection, Sequence

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from vllm_images.errors import UserError


def parse(arguments: Sequence[str]) -> dict[str, str]:
    """Each package's normalised name, with the version specifier asked for or an empty one."""
    wanted = {}
    for argument in arguments:
        try:
            requirement = Requirement(argument)
        except InvalidRequirement:
            requirement = None
        if requirement is None or requirement.url or requirement.marker or requirement.extras:
            raise UserError(
                f"--upgrade-package cannot read {argument!r}.",
                "Write NAME or NAME==VERSION, such as rich==14.0.0.",
            )
        wanted[str(canonicalize_name(requirement.name))] = str(requirement.specifier)
    return wanted


def require_locked(wanted: Collection[str], locked: Collection[str]) -> None:
    for name in wanted:
        if name not in locked:
            near = difflib.get_close_matches(name, sorted(locked))
            hint = f"Did you mean {' or '.join(near)}? " if near else ""
            raise UserError(
                f"{name} is not in the locks, so there is no pin to move.",
                f"{hint}To add a package to an image, use `vllm-images build --with {name}`.",
            )
