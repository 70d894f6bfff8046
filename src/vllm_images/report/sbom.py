"""The report as a CycloneDX 1.6 bill of materials."""

import re
from importlib.metadata import version

from cyclonedx.contrib.license.factories import LicenseFactory
from cyclonedx.model import HashAlgorithm, HashType, Property
from cyclonedx.model.bom import Bom
from cyclonedx.model.component import Component, ComponentType
from cyclonedx.model.license import DisjunctiveLicense, License
from cyclonedx.output.json import JsonV1Dot6
from cyclonedx.spdx import fixup_id
from packageurl import PackageURL
from packaging.utils import canonicalize_name

from vllm_images.report.inventory import Inventory, Item


def render(inventory: Inventory) -> str:
    image = Component(
        type=ComponentType.CONTAINER,
        name=inventory.image,
        version=inventory.details["Id"],
        bom_ref="image",
        properties=[Property(name="vllm-images:gap", value=gap) for gap in inventory.gaps],
    )
    packages = [_component(item, inventory) for item in inventory.items if item.kind != "loose"]
    # Scanners choose their advisories by this component.
    system = Component(
        type=ComponentType.OPERATING_SYSTEM,
        name=inventory.distro,
        version=inventory.distro_version or None,
        bom_ref="system",
    )
    components = [*packages, system] if inventory.distro else packages
    bom = Bom(components=components)
    bom.metadata.component = image
    tool = Component(type=ComponentType.APPLICATION, name="vllm-images", version=version("vllm-images"))
    bom.metadata.tools.components.add(tool)
    bom.register_dependency(image, components)
    return JsonV1Dot6(bom).output_as_string(indent=2) + "\n"


def _component(item: Item, inventory: Inventory) -> Component:
    purl = _purl(item, inventory)
    facts = {"size": str(item.size), "location": item.location, "bundled-in": item.bundled_in}
    properties = {f"vllm-images:{key}": value for key, value in facts.items()}
    if item.kind == "debian":
        properties |= {f"aquasecurity:trivy:{key}": value for key, value in _source_package(item).items()}
    return Component(
        name=item.name,
        version=item.version[:1024] or None,  # the schema's limit
        purl=purl,
        bom_ref=f"{purl or item.name} {item.location}".strip(),  # one version can be installed in two places
        licenses=_licences(item.licences),
        hashes=[HashType(alg=HashAlgorithm.SHA_256, content=item.sha256)] if item.sha256 else [],
        properties=[Property(name=name, value=value) for name, value in properties.items() if value],
    )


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
        return PackageURL("pypi", None, canonicalize_name(item.name), item.version)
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
