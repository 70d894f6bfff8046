"""The SBOM and the provenance, from a small made-up root folder. tests/docker/test_origin.py takes a real image."""

import hashlib
import json

import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator

from support.scripted_docker import scripted_docker
from vllm_images import base
from vllm_images.image_file import repository
from vllm_images.report import attestations, collect, wheel_sbom
from vllm_tools.common.model import adapters

SITE = "opt/venv/lib/python3.13/site-packages"
ONE, TWO, COMMIT = "1" * 64, "2" * 64, "c" * 40
APACHE = "\n      Apache License\n   Version 2.0, January 2004\n" + "text " * 50
CRATE = {
    "name": "tokio",
    "version": "1.2.3",
    "purl": "pkg:cargo/tokio@1.2.3?download_url=file:///home/builder/tokio",
    "licenses": [{"expression": "MIT OR Apache-2.0"}],
    "hashes": [{"alg": "SHA-256", "content": TWO}],
}
LISTED = [
    {"name": "linked", "purl": "pkg:pypi/Linked@1.0#c-ext/a", "components": [CRATE]},
    {"name": "cc", "purl": "pkg:cargo/cc@1", "scope": "excluded"},
]
SPDX = {"packages": [{"name": "zlib", "versionInfo": "1.3", "licenseDeclared": "Zlib"}]}
METADATA = {
    "linked": "",
    "acme": "",
    "added": "",
    "marked": "Classifier: Private :: Do Not Upload\n",
    "in-field": "License: MIT License\n \n Copyright someone\n",
    "in-file": "License-File: LICENSE\n",
    "own-terms": "License-File: LICENSE\n",
}
ADAPTERS = {
    "legal": adapters.Held(f"acme/legal@{COMMIT}", ONE, "/opt/adapters/1-legal", 8, [], False),
    "support": adapters.Held("", TWO, "/opt/adapters/2-support", 8, [], False),
}
FILES = {
    **{
        f"{SITE}/{name}-1.dist-info/METADATA": f"Name: {name}\nVersion: 1\n{more}"
        for name, more in METADATA.items()
    },
    **{
        f"{SITE}/{name}-1.dist-info/direct_url.json": '{"url": "file:///a.whl"}'
        for name in ("added", "linked")
    },
    f"{SITE}/in-file-1.dist-info/direct_url.json": '{"url": "https://example.com/a.whl"}',
    f"{SITE}/in-file-1.dist-info/licenses/LICENSE": APACHE,
    f"{SITE}/own-terms-1.dist-info/licenses/LICENSE": "Not under the MIT License.",
    f"{SITE}/linked-1.dist-info/sboms/a.json": json.dumps({"bomFormat": "CycloneDX", "components": LISTED}),
    f"{SITE}/linked-1.dist-info/sboms/b.json": json.dumps(SPDX),
    f"{SITE}/linked-1.dist-info/sboms/c.xml": "<bom/>",
    "var/lib/dpkg/status": "Package: python3-six\nStatus: install ok installed\nVersion: 1-2\n",
    "var/lib/dpkg/info/python3-six.list": "/usr/lib/python3/dist-packages/six-1.dist-info/METADATA\n",
    "usr/lib/python3/dist-packages/six-1.dist-info/METADATA": "Name: six\nVersion: 1\n",
    "usr/share/doc/python3-six/copyright": "Its terms are in /usr/share/common-licenses/GPL-2.\n",
    "usr/local/bin/uv": "a program",
    "opt/vllm-images/lock/a.txt": "".join(f"{name}==1.0 --hash=sha256:{ONE}\n" for name in METADATA),
    "opt/vllm-images/image.json": json.dumps({"patches": [{"name": "001-fix.patch", "sha256": TWO}]}),
    "opt/vllm-images/plan.json": json.dumps(
        {"packages": {"linked": "1"}, "private": ["acme"], "lock": {"1/cuda/runtime.txt": ONE}, "uv": "0.13"}
    ),
    "opt/model/SHA256SUMS": "the model's sums",
    "opt/model/LICENSE": APACHE,
    adapters.RECORD[1:]: adapters.record_text(ADAPTERS),
    **{f"{each.path[1:]}/SHA256SUMS": name for name, each in ADAPTERS.items()},
}
LABELS = {
    "vllm-images.device": "cpu",
    base.NAME_LABEL: "example.com/debian:13",
    base.DIGEST_LABEL: f"sha256:{TWO}",
    repository.SOURCE: "https://example.com/acme/image",
    repository.REVISION: COMMIT,
}


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()


@pytest.fixture(scope="module")
def attest(tmp_path_factory):
    root = tmp_path_factory.mktemp("root").resolve()
    for name, content in FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    found = json.dumps(collect.collect(str(root), sizes=False)).replace(str(root), "")

    def run(labels=LABELS, model=f"acme/tiny@{COMMIT}"):
        config = {"Env": [f"IMAGE_MODEL={model}", "IMAGE_MODEL_ARGS=--x /home/me"], "Labels": labels}
        answers = {"image inspect": [{"Id": ONE, "Config": config}], "history": "", "run": found}
        return attestations(scripted_docker(tmp_path_factory.mktemp("docker"), answers), "a")

    return run


@pytest.fixture(scope="module")
def bom(attest):
    made = attest()["cyclonedx"]
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(json.dumps(made)) is None
    return made


@pytest.fixture(scope="module")
def components(bom):
    return {each["name"]: each for each in bom["components"]}


def inputs(made):
    return {
        each.pop("name"): each for each in made["slsaprovenance1"]["buildDefinition"]["resolvedDependencies"]
    }


def test_each_python_package_has_its_files_hash_and_debians_own_is_listed_once(components):
    assert {components[name]["hashes"][0]["content"] for name in METADATA} == {ONE}
    assert components["uv"]["hashes"][0]["content"] == digest("a program")
    assert "python3-six" in components and "six" not in components


def test_a_private_package_is_not_a_pypi_project(components):
    purls = [components[name]["purl"] for name in ("acme", "added", "marked", "linked")]
    assert purls == ["pkg:generic/acme@1", "pkg:generic/added@1", "pkg:generic/marked@1", "pkg:pypi/linked@1"]
    assert components["in-file"]["purl"] == "pkg:pypi/in-file@1"


@pytest.mark.parametrize(
    ("name", "stated"),
    [
        ("in-field", ["MIT"]),
        ("in-file", ["Apache-2.0"]),
        ("own-terms", [f"See /{SITE}/own-terms-1.dist-info/licenses/LICENSE"]),
        ("python3-six", ["GPL-2", "See /usr/share/doc/python3-six/copyright"]),
        ("acme/tiny", ["Apache-2.0"]),
        ("zlib", ["Zlib"]),
        ("acme", []),
    ],
)
def test_a_licence_is_given_wherever_one_is_stated(components, name, stated):
    assert [
        text for each in components[name].get("licenses", []) for text in each["license"].values()
    ] == stated


def test_a_wheels_own_sbom_is_included(bom, components):
    assert components["tokio"]["purl"] == "pkg:cargo/tokio@1.2.3"
    assert (components["tokio"]["hashes"], components["tokio"]["licenses"]) == (
        CRATE["hashes"],
        CRATE["licenses"],
    )
    (parts,) = (
        each["dependsOn"] for each in bom["dependencies"] if each["ref"] == components["linked"]["bom-ref"]
    )
    assert sorted(parts) == [components[name]["bom-ref"] for name in ("tokio", "zlib")]
    assert "The SBOM c.xml of linked" in json.dumps(bom["metadata"]["component"])


@pytest.mark.parametrize(
    "text", ["", "[]", "[" * 5000, '{"bomFormat": "CycloneDX", "components": [{"name": 1}]}']
)
def test_a_wheels_damaged_sbom_is_not_read(text):
    assert wheel_sbom.read(text, "a") is None


def test_the_model_and_its_adapters_are_components(bom):
    models = [each for each in bom["components"] if each["type"] == "machine-learning-model"]
    assert {each["name"]: (each.get("purl"), each["hashes"][0]["content"]) for each in models} == {
        "acme/tiny": (f"pkg:huggingface/acme/tiny@{COMMIT}", digest("the model's sums")),
        "acme/legal": (f"pkg:huggingface/acme/legal@{COMMIT}", digest("legal")),
        "support": (None, digest("support")),
    }


def test_the_provenance_names_each_input(attest):
    assert inputs(attest()) == {
        "base": {"uri": "oci://example.com/debian:13", "digest": {"sha256": TWO}},
        "source": {"uri": "git+https://example.com/acme/image", "digest": {"gitCommit": COMMIT}},
        "lock/1/cuda/runtime.txt": {"digest": {"sha256": ONE}},
        "installed/a.txt": {"digest": {"sha256": digest(FILES["opt/vllm-images/lock/a.txt"])}},
        "patches/001-fix.patch": {"digest": {"sha256": TWO}},
        "model": {
            "uri": f"pkg:huggingface/acme/tiny@{COMMIT}",
            "digest": {"sha256": digest("the model's sums"), "gitCommit": COMMIT},
        },
        "adapters/legal": {
            "uri": f"pkg:huggingface/acme/legal@{COMMIT}",
            "digest": {"sha256": digest("legal"), "gitCommit": COMMIT},
        },
        "adapters/support": {"digest": {"sha256": digest("support")}},
    }


def test_another_projects_image_is_not_claimed(attest):
    made = (attest(labels)["slsaprovenance1"] for labels in ({"vllm-images.version": "1"}, {}))
    assert [each["runDetails"]["builder"] for each in made] == [
        {"id": "urn:vllm-images:builder", "version": {"vllm-images": "1"}},
        {"id": "urn:vllm-images:unknown-builder"},
    ]


def test_no_secret_local_path_or_uncommitted_state_is_passed_on(attest):
    labels = {
        base.NAME_LABEL: "me:hunter2@example.com/debian",
        repository.SOURCE: "https://me:hunter2@example.com/acme/image",
        repository.REVISION: f"{COMMIT}-dirty",
        "vllm-images.model": "/home/me/tiny",
        "note": "hunter2",
    }
    made = attest(labels, model="/home/me/tiny")
    assert not [word for word in ("hunter2", "/home/") if word in json.dumps(made)]
    assert inputs(made)["source"] == {
        "uri": "git+https://example.com/acme/image",
        "annotations": {"dirty": True},
    }
