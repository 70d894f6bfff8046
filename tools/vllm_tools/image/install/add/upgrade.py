"""Chooses the versions for --upgrade and --override.

uv resolves the request together with all that is installed, and so keeps every requirement met and changes
little. Those versions are then settled, and are fetched and locked like any addition.
"""

import json

from vllm_tools.image.install.add import refusals
from vllm_tools.image.install.add.image import mistagged
from vllm_tools.image.install.add.resolver import Resolver, explanation
from vllm_tools.spec.changes import read_changes
from vllm_tools.spec.errors import ToolError


def choose_versions(resolver: Resolver) -> None:
    request, image, protection = resolver.request, resolver.image, resolver.image.protection
    wanted = [each for each in request.wanted() if each.name and not each.constraint]
    for each in wanted:
        protection.check_named(each.name, each.exact_version)
        if each.is_located and protection.guards(each.name):
            raise protection.refusal([each.name])
    named = {each.name for each in wanted}
    earlier = {
        name: image.present.get(name)
        for name, change in read_changes(image.lock_folder).items()
        if change.overrides and name not in named
    }
    resolver.overrides = [f"{name}=={version}" for name, version in earlier.items() if version]
    resolver.overrides += [each.text for each in wanted if request.override]
    resolver.excluded = [name for name, version in earlier.items() if not version]
    resolver.excluded += _skipped(resolver)
    resolver.excluded += [name for name in mistagged(image.site) if name not in named]

    versions = _dry_run(resolver, sorted(name for name in named if not protection.guards(name)))
    if guarded := [name for name in versions if protection.guards(name) and name in image.present]:
        raise protection.refusal(guarded)
    versions = {name: version for name, version in versions.items() if not protection.guards(name)}
    image.expect(versions)
    resolver.request = request._replace(requirements=[*request.requirements, *versions])


def _skipped(resolver: Resolver) -> list[str]:
    """The packages that the image does without, although installed ones require them."""
    image = resolver.image
    names = {"triton", *image.facts.left_out, *(each.name for each in image.unmet())}
    return sorted([*filter(image.protection.skips, names), *image.protection.raised])


def _dry_run(resolver: Resolver, upgrades: list[str]) -> dict[str, str]:
    image = resolver.image
    held = image.protection.held
    provided = image.installed["vllm"].metadata.get_all("Provides-Extra") or []
    extras = [extra for extra in image.facts.extras if extra in provided]
    installed = resolver.write("installed.txt", [*image.installed, f"vllm[{','.join(extras)}]"])
    result = resolver.uv(
        "install",
        *("--dry-run", "--output-format=json"),
        *(f"--upgrade-package={name}" for name in upgrades),
        *resolver.settings(f"{name}=={version}" for name, version in held.items()),
        # The request comes first, because uv gives the newest versions to what it meets first.
        *(f"--requirements={source}" for source in (*resolver.sources(), installed)),
    )
    if not result.returncode:
        changes = json.loads(result.stdout)["changes"]
        return {each["name"]: each["version"] for each in changes if each["action"] != "uninstalled"}
    reason = explanation(result)
    if guarded := refusals.blamed_in(reason, held):
        raise image.protection.refusal(guarded, reason)
    if conflicts := refusals.blamed_in(reason, image.present):
        raise ToolError(
            f"no versions fit both the request and the installed packages\n{reason}",
            "choose a version that they allow; or pass --override, and name the version of "
            f"{' and '.join(sorted(conflicts))} that you want",
        )
    raise refusals.unresolved(reason)
