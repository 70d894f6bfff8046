"""An image's base: how it is named, and a Debian 13 that mmdebstrap makes, for builds that ask no registry."""

import hashlib
import io
import json
import platform
import re
import shutil
import tarfile
import time
from contextlib import suppress
from pathlib import Path

from vllm_images import debian, host_apt, paths, ui
from vllm_images.engine import ARCH_NAMES, Engine, connect
from vllm_images.network import Network
from vllm_tools.spec.platform import SUITE
from vllm_tools.spec.wheels import sha256

REPOSITORY = "vllm-images-base"
NAME_LABEL, DIGEST_LABEL = "org.opencontainers.image.base.name", "org.opencontainers.image.base.digest"
DIGEST = "sha256:[0-9a-f]{64}"
REFERENCE = re.compile(rf"(\w[\w.-]*(:\d+)?/)?[a-z\d][a-z\d_./-]*(:\w[\w.-]*)?(@{DIGEST})?", re.ASCII)
# Debian 13's release day. File times are clamped to it, so equal packages give an equal image ID.
_EPOCH = "1754697600"
_NATIVE = ARCH_NAMES.get(platform.machine(), platform.machine())
_DAMAGE = (OSError, ValueError, LookupError, TypeError, tarfile.TarError)

# Runs on the host, with the new root as $1. It removes the host's traces and adds the traits of the official slim
# image: no documentation, compressed package lists, no package cache and no services started by a package.
_FINISH = r"""
set -eu
cd "${1:?}"
rm -f etc/apt/apt.conf.d/99mmdebstrap etc/resolv.conf etc/hostname var/cache/apt/*.bin
mv etc/apt/sources.list.d/*debian.sources etc/apt/sources.list.d/new
mv etc/apt/sources.list.d/new etc/apt/sources.list.d/debian.sources
find usr/share/doc -type f ! -name copyright -delete
find usr/share/doc -xtype l -delete
find usr/share/man usr/share/info usr/share/locale usr/share/lintian ! -type d -delete
rm -r usr/share/man/*
{
    printf 'path-exclude /usr/share/%s/*\n' doc info lintian/overrides locale man
    echo 'path-include /usr/share/doc/*/copyright'
} > etc/dpkg/dpkg.cfg.d/docker
cat > etc/apt/apt.conf.d/docker-clean <<END
DPkg::Post-Invoke { "find /var/cache/apt -name '*.deb' -delete"; };
Dir::Cache { pkgcache ""; srcpkgcache ""; };
END
echo 'Acquire::GzipIndexes "true";' > etc/apt/apt.conf.d/docker-gzip-indexes
echo 'Acquire::Languages "none";' > etc/apt/apt.conf.d/docker-no-languages
printf '#!/bin/sh\nexit 101\n' > usr/sbin/policy-rc.d
chmod 755 usr/sbin/policy-rc.d
"""


def labels(reference: str, archive: Path | None = None) -> dict[str, str]:
    """A base that no registry has is known by its image ID, which its `archive` gives on any engine."""
    name, _, digest = reference.partition("@")
    host = name.partition("/")[0]
    if name.startswith(f"{REPOSITORY}:"):
        digest = _archived_id(archive or _stored_archive(), name)
    elif "/" not in name:
        name = f"docker.io/library/{name}"
    elif not re.search("[.:]|^localhost$", host):
        name = f"docker.io/{name}"
    return {NAME_LABEL: name, DIGEST_LABEL: digest}


def _stored_archive() -> Path:
    return paths.state_dir() / "base" / "slim.tar"


def _archived_id(archive: Path, tag: str) -> str:
    with suppress(*_DAMAGE), tarfile.open(archive) as tar:
        (image,) = json.load(tar.extractfile("manifest.json") or io.BytesIO())
        if tag in image["RepoTags"] and (config := tar.extractfile(image["Config"])):
            return f"sha256:{hashlib.sha256(config.read()).hexdigest()}"
    return ""


def local_base(network: Network, refresh: bool = False, engine: Engine | None = None) -> str | None:
    """Load the base into the engine, and return `docker-image://TAG`. None if it cannot be made here.

    An `oci-layout://` context would need no engine, but Docker 26's overlay2 store cannot read one.
    """
    if not debian.usable():
        return None
    engine = engine or connect()
    archive = _stored_archive()
    with debian.locked(archive.parent):
        tag = None if refresh else archived_tag(archive)
        if tag and _lacks_security_fixes(archive):
            ui.say(f"{archive} was made without Debian's security fixes, so it is made again.")
            tag = None
        if not tag or not (engine.inspect_image(tag) or _intact(archive)):
            tag = _make(network, archive)
        if not engine.inspect_image(tag):
            engine.run("load", "--input", str(archive))
    return f"docker-image://{tag}"


def _make(network: Network, archive: Path, arch: str = _NATIVE) -> str:
    variables = _mmdebstrap(network)
    with ui.step("Making the Debian 13 base"), debian.scratch_folder(archive.parent) as scratch:
        (scratch / "debian.sources").write_text(debian.sources(network, SUITE))
        (scratch / "apt.conf").write_text(debian.apt_settings(network, scratch))
        command = [
            "mmdebstrap",
            "--mode=root",
            "--variant=minbase",
            f"--architectures={arch}",
            "--aptopt=apt.conf",
            "--dpkgopt=force-unsafe-io",
            # With nothing of the host mounted inside, the scratch folder is always safe to delete.
            "--skip=check/qemu,chroot/mount,output/dev",
            f"--customize-hook={_FINISH}",
            *(SUITE, "root.tar", "debian.sources"),
        ]
        debian.run(command, scratch, TMPDIR=str(scratch), SOURCE_DATE_EPOCH=_EPOCH, **variables)
        return write_archive(scratch / "root.tar", archive, arch)


def _mmdebstrap(network: Network) -> dict[str, str]:
    """Unpack the host release's mmdebstrap, and any Perl it lacks; return the variables to run it."""
    tree = paths.state_dir() / "programs" / "mmdebstrap"
    with debian.locked(tree.parent):
        if not (tree / "usr/bin/mmdebstrap").exists():
            shutil.rmtree(tree, ignore_errors=True)
            with ui.step("Fetching mmdebstrap from Debian's packages"):
                suite = host_apt.codename() or SUITE
                debian.unpack(network, {suite: ["mmdebstrap"]}, tree, dependencies=True)
    modules = [*tree.glob("usr/share/perl/5.*"), *tree.glob("usr/lib/*/perl/5.*")]
    return {"PATH": f"{debian.SYSTEM_PATH}:{tree}/usr/bin", "PERL5LIB": ":".join(map(str, modules))}


def write_archive(root: Path, archive: Path, arch: str = _NATIVE) -> str:
    """Wrap a root file system for `docker load`, and return its tag, which names its content.

    `docker import` would stamp the time on it, and so give another image ID on each engine.
    """
    created = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(int(_EPOCH)))
    config = {
        "architecture": arch,
        "os": "linux",
        "created": created,
        "config": {"Env": [f"PATH={debian.SYSTEM_PATH}"], "Cmd": ["bash"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{sha256(root)}"]},
        # Buildah finds no cached layer on top of a base whose history has no date.
        "history": [{"created": created, "created_by": f"mmdebstrap --variant=minbase {SUITE}"}],
    }
    tag = f"{REPOSITORY}:{hashlib.sha256(json.dumps(config).encode()).hexdigest()[:12]}"
    manifest = [{"Config": "config.json", "RepoTags": [tag], "Layers": ["layer.tar"]}]
    draft = root.with_name("draft.tar")
    with tarfile.open(draft, "w") as tar:
        tar.add(root, "layer.tar")
        for name, document in (("config.json", config), ("manifest.json", manifest)):
            content = json.dumps(document).encode()
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    draft.replace(archive)
    return tag


def archived_tag(archive: Path) -> str | None:
    """None if the archive is missing or cut short: its manifest comes last."""
    try:
        with tarfile.open(archive) as tar:
            tag = json.load(tar.extractfile("manifest.json") or io.BytesIO())[0]["RepoTags"][0]
        return str(tag) if re.fullmatch(r"[\w./-]+:[\w.-]+", tag) else None
    except _DAMAGE:
        return None


def _lacks_security_fixes(archive: Path) -> bool:
    """A build takes its suites from the base, so no image on such a base would ever get them."""
    with (
        suppress(*_DAMAGE),
        tarfile.open(archive) as tar,
        tarfile.open(fileobj=tar.extractfile("layer.tar")) as layer,
    ):
        for entry in layer:
            if entry.name.endswith("etc/apt/sources.list.d/debian.sources"):
                sources = (layer.extractfile(entry) or io.BytesIO()).read()
                return f"Suites: {SUITE}-security".encode() not in sources
    return False


def _intact(archive: Path) -> bool:
    try:
        with tarfile.open(archive) as tar:
            config = json.load(tar.extractfile("config.json") or io.BytesIO())
            layer, digest = tar.extractfile("layer.tar") or io.BytesIO(), hashlib.sha256()
            while chunk := layer.read(1 << 20):
                digest.update(chunk)
        return bool(config["rootfs"]["diff_ids"] == [f"sha256:{digest.hexdigest()}"])
    except _DAMAGE:
        return False
