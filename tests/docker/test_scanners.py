"""conda-forge's syft and grype on a real image's SBOM. No real database is in reach, so the advisories are made up."""

import json
import os
import shlex
import sqlite3
import subprocess
from contextlib import closing

import pytest

from support import fetched, manual
from vllm_images.report import attestations

pytestmark = [pytest.mark.cpu, pytest.mark.slow]

# The guide's exception is for the first. The others are for a source package, and for a crate inside a wheel.
ADVISORIES = {
    "CVE-2026-00001": ("python", "aiohttp", "high"),
    "CVE-2026-00002": ("deb", "openssl", "low"),
    "CVE-2026-00003": ("rust-crate", "pyo3", "low"),
}
EMPTY_DATABASE = """
create table db_metadata (build_timestamp datetime, model integer, revision integer, addition integer);
insert into db_metadata values (datetime('now'), 6, 1, 0);
"""


@pytest.fixture(scope="module")
def folder(engine, image, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scan")
    (folder / "mine-current.cdx.json").write_text(json.dumps(attestations(engine, image)["cyclonedx"]))
    (exceptions,) = manual.blocks(manual.read("guides/team-image.md"), "json")
    (folder / "exceptions.vex.json").write_text(exceptions)
    return folder


def run(folder, program, *words):
    """With update checks and downloads off, so that neither program asks a server."""
    settings = dict.fromkeys(
        ["SYFT_CHECK_FOR_APP_UPDATE", "GRYPE_CHECK_FOR_APP_UPDATE", "GRYPE_DB_AUTO_UPDATE"], "false"
    )
    settings |= {"HOME": str(folder), "GRYPE_DB_CACHE_DIR": str(folder / "db"), "PATH": os.defpath}
    path = fetched.from_conda_forge({"syft": "syft=1.44", "grype": "grype=0.110"}[program])
    return subprocess.run([path, *words], cwd=folder, env=settings, capture_output=True, text=True)


def insert(database, table, **row):
    marks = ", ".join("?" * len(row))
    return database.execute(
        f"insert into {table} ({', '.join(row)}) values ({marks})", [*row.values()]
    ).lastrowid


def add_advisories(database):
    insert(database, "providers", id="test")
    debian = insert(
        database,
        "operating_systems",
        name="debian",
        release_id="debian",
        major_version="13",
        minor_version="",
        channel="",
    )
    for name, (ecosystem, package, severity) in ADVISORIES.items():
        facts = {"id": name, "severities": [{"scheme": "CHML", "value": severity, "rank": 1}]}
        affected = {"ranges": [{"version": {"constraint": "< 9999"}}]}
        facts_id, affected_id = (
            insert(database, "blobs", value=json.dumps(each)) for each in (facts, affected)
        )
        handle = {"name": name, "status": "active", "provider_id": "test", "blob_id": facts_id}
        insert(
            database,
            "affected_package_handles",
            vulnerability_id=insert(database, "vulnerability_handles", **handle),
            package_id=insert(database, "packages", ecosystem=ecosystem, name=package),
            operating_system_id=debian if ecosystem == "deb" else None,
            blob_id=affected_id,
        )


@pytest.fixture(scope="module")
def with_database(folder):
    """An import gives a database all of grype's tables."""
    with closing(sqlite3.connect(folder / "vulnerability.db")) as database:
        database.executescript(EMPTY_DATABASE)
    assert run(folder, "grype", "db", "import", "vulnerability.db").returncode == 0
    (folder / "db/6/vulnerability.db").replace(folder / "vulnerability.db")
    with closing(sqlite3.connect(folder / "vulnerability.db")) as database, database:
        add_advisories(database)
    assert run(folder, "grype", "db", "import", "vulnerability.db").returncode == 0
    return folder


def test_syft_reads_every_package(folder):
    done = run(folder, "syft", "convert", "mine-current.cdx.json", "--output=syft-json")
    assert done.returncode == 0, done.stderr
    read = json.loads(done.stdout)
    listed = json.loads((folder / "mine-current.cdx.json").read_text())["components"]
    wanted = {
        (each["name"], each.get("version")) for each in listed if each["type"] == "library" and "purl" in each
    }
    assert wanted <= {(each["name"], each["version"]) for each in read["artifacts"]}
    assert (read["distro"]["id"], read["distro"]["versionID"]) == ("debian", "13")


@manual.documented(r"grype ")
def test_grype_finds_each_kind_of_package_and_honours_the_exception(with_database, command):
    def found(done, key):
        return {
            (each["vulnerability"]["id"], each["artifact"]["name"])
            for each in json.loads(done.stdout).get(key, [])
        }

    words = [*shlex.split(command), "--output=json"]
    excepted = run(with_database, *words)
    assert excepted.returncode == 0, excepted.stderr
    assert found(excepted, "ignoredMatches") == {("CVE-2026-00001", "aiohttp")}
    assert found(excepted, "matches") >= {("CVE-2026-00002", "libssl3t64"), ("CVE-2026-00003", "pyo3")}
    plain = run(with_database, *(word for word in words if "vex" not in word))
    assert plain.returncode and ("CVE-2026-00001", "aiohttp") in found(plain, "matches")
