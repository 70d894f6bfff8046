"""vllm-add in a `FROM vllm-openai` image, against an index on loopback."""

import docker.types
import pytest

from support.index import serve_index
from support.self_signed import write_certificate
from support.wheels import make_wheel


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("index")
    make_wheel(
        folder, "demo-plugin", "1.0", {"demo_plugin.py": "import demo_leaf"}, ["vllm", "torch", "demo-leaf"]
    )
    make_wheel(folder, "demo-leaf", "1.0", {"demo_leaf.py": ""})
    make_wheel(folder, "demo-app", "1.0", requires=["demo-middle", "torch"])
    make_wheel(folder, "demo-middle", "1.0", requires=["torch>=99"])
    make_wheel(folder, "torch", "99.0")
    make_wheel(folder, "demo-chat", "1.0", requires=["openai-harmony"])
    make_wheel(folder, "openai-harmony", "1.0")
    make_wheel(folder, "demo-clobber", "1.0", {"vllm/version.py": ""})
    return folder


@pytest.fixture
def vllm_add(containers, image, wheels):
    with serve_index(wheels) as url:
        yield lambda *arguments, user="root": containers.run(
            image,
            list(arguments),
            entrypoint=["vllm-add"],
            user=user,
            network_mode="host",
            environment={"PYPI_INDEX": url},
        )


def test_a_plugin_is_added_in_a_derived_image(containers, image, wheels):
    with serve_index(wheels) as url:
        lines = [
            "USER root",
            f"ARG PYPI_INDEX={url}",
            "RUN --mount=source=packages.txt,target=/tmp/packages.txt vllm-add -r /tmp/packages.txt",
            "USER 2000:0",
        ]
        from_powershell = "Demo_Plugin\r\n".encode("utf-16")
        derived = containers.derive(image, "\n".join(lines), {"packages.txt": from_powershell})
    source = """
import importlib.util, pathlib
assert pathlib.Path(importlib.util.find_spec("demo_plugin").cached).is_file()
import demo_plugin
print(pathlib.Path("/opt/vllm-images/lock/added.txt").read_text())
"""
    result = containers.python(derived, source)
    assert result.code == 0, result.output
    assert "demo-plugin==1.0 --hash=sha256:" in result.stdout
    assert "demo-leaf==1.0 --hash=sha256:" in result.stdout


def test_replacing_torch_is_refused(vllm_add):
    result = vllm_add("demo-app")
    assert result.code == 1
    for words in ("demo-app", "demo-middle", "=99", "UNPROTECT=torch"):
        assert words in result.stderr, result.stderr


def test_a_left_out_package_is_refused(vllm_add):
    result = vllm_add("demo-chat")
    assert result.code == 1
    assert "it would add openai-harmony" in result.stderr


def test_the_gate_catches_an_addition_that_overwrites_vllm(vllm_add):
    result = vllm_add("demo-clobber")
    assert result.code == 1
    assert "vllm/version.py" in result.stdout
    assert "gate failed with 1 fault: overlaps" in result.stdout


def test_the_images_own_user_is_told_to_be_root(vllm_add):
    result = vllm_add("demo-leaf", user=None)
    assert result.code == 1
    assert "USER root" in result.stderr


def test_the_ca_and_credentials_come_from_secrets(containers, image, wheels, tmp_path):
    certificate, netrc = write_certificate(tmp_path), tmp_path / "netrc"
    netrc.write_text("machine 127.0.0.1 login me password hunter2\n")
    secrets = [
        docker.types.Mount(f"/run/secrets/{name}", str(path), "bind", read_only=True)
        for name, path in {"ca": certificate, "netrc": netrc}.items()
    ]
    with serve_index(wheels, tls=(certificate, certificate), auth=("me", "hunter2")) as url:
        options = {"user": "root", "network_mode": "host", "environment": {"PYPI_INDEX": url}}
        command = ["vllm-add", "--no-gate", "demo-leaf"]
        without = containers.run(image, command, entrypoint=[""], **options)
        result = containers.run(image, command, entrypoint=[""], mounts=secrets, **options)
    assert without.code == 1
    assert "certificate" in without.stderr.partition("fix:")[0]
    assert result.code == 0, result.output
    assert result.stdout == "added demo-leaf 1.0\n"
