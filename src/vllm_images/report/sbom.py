"""The report as a CycloneDX 1.6 bill of materials."""

import re
from importlib.metadata import version

from cyclonedx.contrib.hash.factories import HashTypeFactory
from cyclonedx.contrib.license.factories import LicenseFactory
from cyclonedx.model import HashType, Property
from cyclonedx.model.bom import Bom
from cyclonedx.model.component import Component, ComponentType
from cyclonedx.model.license import DisjunctiveLicense, License
from cyclonedx.output.json import JsonV1Dot6
from cyclonedx.spdx import fixup_id
from packageurl import PackageURL
from packaging.utils import canonicalize_name

from vllm_images.report import wheel_sbom
from vllm_images.report.inventory import Inventory, Item
from vllm_images.report.models import HeldModel
from vllm_images.ui import printable


def render(inventory: Inventory) -> str:
    # A Python package that is part of a Debian package has Debian's fixes, and PyPI's advisories would mislead.
    items = [item for item in inventory.items if item.kind != "loose" and not item.from_debian]
    packages = [(item, _component(item, inventory)) for item in (*items, *inventory.programs)]
    contents, unread = _wheel_contents(packages)
    image = Component(
        type=ComponentType.CONTAINER,
        name=inventory.image,
        version=inventory.details["Id"],
        bom_ref="image",
        properties=[Property(name="vllm-images:gap", value=gap) for gap in (*inventory.gaps, *unread)],
    )
    # Scanners choose their advisories by this component.
    system = Component(
        type=ComponentType.OPERATING_SYSTEM,
        name=inventory.distro,
        version=inventory.distro_version or None,
        bom_ref="system",
    )
    components = [component for _, component in packages] + list(map(_model, inventory.models))
    components += [system] if inventory.distro else []
    bom = Bom(components=[*components, *(part for parts in contents.values() for part in parts)])
    bom.metadata.component = image
    tool = Component(type=ComponentType.APPLICATION, name="vllm-images", version=version("vllm-images"))
    bom.metadata.tools.components.add(tool)
    bom.register_dependency(image, components)
    for wheel, parts in contents.items():
        bom.register_dependency(wheel, parts)
    return JsonV1Dot6(bom).output_as_string(indent=2) + "\n"


def _component(item: Item, inventory: Inventory) -> Component:
    purl = _purl(item, inventory)
    facts = {"size": str(item.size or ""), "location": item.location, "bundled-in": item.bundled_in}
    properties = {f"vllm-images:{key}": value for key, value in facts.items()}
    if item.kind == "debian":
        properties |= {f"aquasecurity:trivy:{key}": value for key, value in _source_package(item).items()}
    return Component(
        name=item.name,
        version=item.version[:1024] or None,  # the schema's limit
        purl=purl,
        bom_ref=f"{purl or item.name} {item.location}".strip(),  # one version can be installed in two places
        licenses=_licences(item.licences),
        hashes=_hashes(item.digest),
        properties=[Property(name=name, value=value) for name, value in properties.items() if value],
    )


def _model(model: HeldModel) -> Component:
    return Component(
        type=ComponentType.MACHINE_LEARNING_MODEL,
        name=model.name,
        version=model.commit or None,
        purl=model.purl,
        bom_ref=model.role,
        licenses=_licences(model.licences),
        hashes=_hashes(f"sha256:{model.sha256}"),
    )


def _wheel_contents(
    packages: list[tuple[Item, Component]],
) -> tuple[dict[Component, list[Component]], list[str]]:
    """What each wheel's own SBOMs list, and a line for each that cannot be read.

    These are not nested in their wheel's component, where some scanners would not look.
    """
    contents, unread = {}, []
    for item, wheel in packages:
        parts: dict[str, wheel_sbom.Part] = {}
        for file, text in item.sboms.items():
            if (listed := wheel_sbom.read(text, item.name)) is None:
                unread.append(f"The SBOM {printable(file)} of {item.name} is not CycloneDX or SPDX in JSON.")
            parts |= {str(part.purl or f"{part.name}@{part.version}"): part for part in listed or ()}
        if parts:
            contents[wheel] = [
                Component(
                    name=part.name,
                    version=part.version[:1024] or None,
                    purl=part.purl,
                    bom_ref=f"{key} in {wheel.bom_ref}",
                    licenses=_licences(part.licences),
                    hashes=_hashes(item.digest if key.startswith("pkg:pypi/") else part.digest),
                    properties=[Property(name="vllm-images:bundled-in", value=item.name)],
                )
                for key, part in parts.items()
            ]
    return contents, unread


def _hashes(digest: str) -> list[HashType]:
    return [HashTypeFactory().from_composite_str(digest)] if digest else []


def _source_package(item: Item) -> dict[str, str]:
    """Debian's advisories name source packages, and Trivy reads those only from these properties."""
    epoch, version, release = re.findall(
        r"^(?:(\d+):)?(.*?)(?:-([^-]*))?$", item.source_version or item.version
    )[0]
    return {
        "SrcName": item.source or item.name,
        "SrcEpoch": epoch,
        "SrcVersion": version,
        "SrcRelease": release,
    }


def _purl(item: Item, inventory: Inventory) -> PackageURL | None:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._+-]*", item.name):
        return None  # no index has such a name; the component is listed without a purl
    if item.kind == "python":
        return PackageURL(
            "generic" if item.private else "pypi", None, canonicalize_name(item.name), item.version
        )
    distro = f"{inventory.distro}-{inventory.distro_version}" if inventory.distro_version else ""
    qualifiers = {"arch": item.arch, "distro": distro, "upstream": item.source}
    return PackageURL("deb", inventory.distro or "debian", item.name, item.version, qualifiers)


def _licences(declared: list[str]) -> list[License]:
    """SPDX where the text is valid SPDX, else the text. The schema allows an expression only alone."""
    if len(declared) == 1:
        return [LicenseFactory().make_from_string(declared[0])]
    return [
        DisjunctiveLicense(id=known) if (known := fixup_id(text)) else DisjunctiveLicense(name=text)
        for text in declared
    ]
