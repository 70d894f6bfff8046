"""Small, valid wheels made on the spot."""

import base64
import csv
import hashlib
import io
import re
import zipfile
from pathlib import Path


def make_wheel(
    folder, name, version, files=None, requires=(), tag="py3-none-any", inner_tag=None, entry_points=None
) -> Path:
    """Write a wheel into `folder`.

    `files` maps paths to text or bytes. Extras are declared for each `extra == "..."` in `requires`.
    `inner_tag` is the tag in WHEEL, where it should differ from the file name's.
    `entry_points` is the text of entry_points.txt, or {group: {name: target}}.
    """
    stem = f"{re.sub(r'[-_.]+', '_', name).lower()}-{version}"
    info = f"{stem}.dist-info"
    extras = sorted(set(re.findall(r"""extra\s*==\s*["']([^"']+)""", "\n".join(requires))))
    metadata = [
        "Metadata-Version: 2.1",
        f"Name: {name}",
        f"Version: {version}",
        *(f"Provides-Extra: {extra}" for extra in extras),
        *(f"Requires-Dist: {requirement}" for requirement in requires),
    ]
    wheel = [
        "Wheel-Version: 1.0",
        "Generator: tests",
        f"Root-Is-Purelib: {str(tag.endswith('-any')).lower()}",
        f"Tag: {inner_tag or tag}",
    ]
    members = {**(files or {}), f"{info}/METADATA": _text(metadata), f"{info}/WHEEL": _text(wheel)}
    if entry_points:
        members[f"{info}/entry_points.txt"] = _entry_points(entry_points)
    members = {path: data.encode() if isinstance(data, str) else data for path, data in members.items()}
    members[f"{info}/RECORD"] = _record(members, f"{info}/RECORD")

    path = Path(folder) / f"{stem}-{tag}.whl"
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for member, data in members.items():
            entry = zipfile.ZipInfo(member)  # A fixed date, so that equal wheels have equal hashes.
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return path


def _text(lines):
    return "".join(f"{line}\n" for line in lines)


def _entry_points(groups):
    if isinstance(groups, str):
        return groups
    return "".join(
        _text([f"[{group}]", *(f"{name} = {target}" for name, target in entries.items())])
        for group, entries in groups.items()
    )


def _record(members, own_path):
    text = io.StringIO()
    rows = csv.writer(text, lineterminator="\n")
    for path, data in members.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
        rows.writerow([path, f"sha256={digest}", len(data)])
    rows.writerow([own_path, "", ""])
    return text.getvalue().encode()
