"""Reads an SBOM that a wheel brings (PEP 770). It lists the Rust crates and C libraries that are linked in."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from packageurl import PackageURL
from packaging.utils import canonicalize_name

from vllm_images.ui import printable


class Part(NamedTuple):
    name: str
    version: str
    purl: PackageURL | None
    licences: list[str]
    digest: str


def _part(name: str, version: str, purl: str, licences: list[str], sha256: str = "") -> Part:
    address = None
    with suppress(ValueError):
        # A qualifier may be a path on the machine that built the wheel, or an address with a login.
        address = PackageURL.from_string(purl)
        kept = {
            key: value
            for key, value in dict(address.qualifiers).items()
            if key in ("arch", "distro", "epoch")
        }
        address = address._replace(qualifiers=kept, subpath=None)
    digest = f"sha256:{sha256.lower()}" if re.fullmatch(r"[0-9a-fA-F]{64}", sha256) else ""
    stated = [printable(text) for text in licences if text not in ("", "NOASSERTION", "NONE")]
    return Part(printable(name) or "unnamed", printable(version), address, stated, digest)


def _cyclonedx(parent: dict[str, Any]) -> Iterator[Part]:
    for each in parent.get("components", []):
        if each.get("scope") != "excluded":  # Only the wheel's build has used such a one.
            stated = [entry.get("license", entry) for entry in each.get("licenses", [])]
            licences = [one.get("expression") or one.get("id") or one.get("name", "") for one in stated]
            sha256 = next((one["content"] for one in each.get("hashes", []) if one["alg"] == "SHA-256"), "")
            yield _part(each["name"], each.get("version", ""), each.get("purl", ""), licences, sha256)
            yield from _cyclonedx(each)


def _spdx(document: dict[str, Any]) -> Iterator[Part]:
    for each in document["packages"]:
        purls = (
            ref["referenceLocator"] for ref in each.get("externalRefs", []) if ref["referenceType"] == "purl"
        )
        yield _part(
            each["name"], each.get("versionInfo", ""), next(purls, ""), [each.get("licenseDeclared", "")]
        )


def read(text: str, wheel: str) -> list[Part] | None:
    """Without the wheel's entries for itself. None if it cannot be read."""
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        document = json.loads(text.removeprefix("\ufeff"))
        parts = _cyclonedx(document) if document.get("bomFormat") == "CycloneDX" else _spdx(document)
        itself = f"pkg:pypi/{canonicalize_name(wheel)}"
        return [part for part in parts if str(part.purl).partition("@")[0] != itself]
    return None
