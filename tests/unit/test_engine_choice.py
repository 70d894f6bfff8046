"""Which engine is used, with a script in place of `docker`. No engine is started."""

import json
import shlex
import subprocess
import sys
import tarfile

import pytest
from typer.testing import CliRunner

from support.scripted_docker import scripted_docker
from vllm_images import base, cli, debian, engine, private_engine
from vllm_images.network import Network
from vllm_images.private_engine import PrivateEngine
from vllm_tools.spec.errors import ToolError

INFO = {"ServerVersion": "28.0.0", "ClientInfo": {"Plugins": [{"Name": "buildx"}]}}


@pytest.fixture(autouse=True)
def bare_host(monkeypatch, tmp_path):
    for name in ("DOCKER_HOST", "DOCKER_CONFIG", *private_engine.FOREIGN_VARIABLES):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("VLLM_IMAGES_STATE", str(tmp_path / "it's a $state"))
    monkeypatch.setattr(private_engine, "RUNTIME", tmp_path / "run")
    monkeypatch.setattr(debian, "usable", lambda: True)


@pytest.fixture
def starts(monkeypatch):
    started = []
    monkeypatch.setattr(PrivateEngine, "start", lambda self: started.append(self) or True)
    return started


@pytest.fixture
def docker(tmp_path):
    def install(info=INFO, error=None):
        body = f"echo {shlex.quote(error)} >&2; exit 1" if error else f"echo {shlex.quote(json.dumps(info))}"
        (tmp_path / "docker").write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / "docker").chmod(0o755)
        return engine.Engine(str(tmp_path / "docker"), {})

    return install


def test_the_users_engine_comes_first(docker, starts):
    docker()
    assert not engine.connect().private
    assert engine.env_exports().startswith("#")
    assert starts == []


def test_another_folders_private_engine_is_known_to_have_no_bridge(docker, starts):
    docker(INFO | {"Labels": [private_engine.LABEL]})
    assert engine.connect().private
    assert starts == []


@pytest.mark.parametrize("client", [True, False])
def test_with_no_engine_the_private_one_starts_and_says_so(docker, starts, capsys, client):
    if client:
        docker(error="Cannot connect to the Docker daemon")
    assert engine.connect().env["DOCKER_HOST"] == starts[0].host
    assert "engine down" in capsys.readouterr().err


def test_our_own_socket_in_docker_host_restarts_ours(docker, starts, monkeypatch):
    docker(error="Cannot connect to the Docker daemon")
    monkeypatch.setenv("DOCKER_HOST", PrivateEngine().host)
    assert engine.connect().private


@pytest.mark.parametrize(
    ("client", "variable", "message"),
    [
        ({"error": "Cannot connect"}, "DOCKER_HOST", "unset DOCKER_HOST"),
        ({"error": "context not found"}, "DOCKER_CONTEXT", "unset DOCKER_CONTEXT"),
        (None, "DOCKER_HOST", "no `docker` command"),
        ({"error": "connect: permission denied"}, None, "`docker` group"),
        ({"info": {"ClientInfo": {"Plugins": None}}}, None, "Install docker-buildx"),
    ],
)
def test_an_engine_that_cannot_be_used_is_not_replaced(
    docker, starts, monkeypatch, client, variable, message
):
    if client:
        docker(**client)
    if variable:
        monkeypatch.setenv(variable, "chosen")
    with pytest.raises(ToolError, match=message):
        engine.connect()
    assert starts == []


def test_other_hosts_are_told_what_to_install(starts, monkeypatch):
    monkeypatch.setattr(debian, "usable", lambda: False)
    with pytest.raises(ToolError, match="Install and start Docker"):
        engine.connect()
    assert base.local_base(Network()) is None


def test_running_an_image_needs_no_buildx(docker, starts):
    docker({"ServerVersion": "5.8.0", "ClientInfo": {"Plugins": None}})
    assert engine.connect(buildx=False, create=False).info["ServerVersion"] == "5.8.0"


@pytest.mark.parametrize("name", ["docker", "podman"])
def test_podman_runs_images_but_does_not_build(tmp_path, starts, name):
    host = {"arch": "arm64", "kernel": "6.1", "memTotal": 8, "security": {"rootless": True}}
    info = {"host": host, "version": {"Version": "5.8.0"}, "store": {"graphRoot": "/store"}}
    answers = {"version": "", "info": info, "image inspect": (125, "Error: x: image not known")}
    scripted_docker(tmp_path, answers, name=name)
    podman = engine.connect(buildx=False, create=False)
    assert (podman.info["MemTotal"], podman.info["Architecture"]) == (8, "aarch64")
    assert engine.is_rootless(podman)
    assert podman.inspect_image("x") is None
    if name == "docker":
        with pytest.raises(ToolError, match="podman build"):
            engine.connect()
    assert starts == []


@pytest.mark.parametrize("name", ["docker", "podman"])
def test_a_build_points_to_podman_behind_dockers_client_or_alone(tmp_path, monkeypatch, name):
    monkeypatch.setattr(debian, "usable", lambda: False)
    scripted_docker(
        tmp_path, {"version": "Server:\n Podman Engine:\n", "info": {"ClientInfo": {}}}, name=name
    )
    with pytest.raises(ToolError, match="podman build"):
        engine.connect()


@pytest.mark.parametrize("command", [["doctor", "x"], ["report", "x"], ["serve", "--image", "x"]])
def test_a_command_that_needs_an_image_restarts_the_private_engine_but_creates_none(starts, command):
    error = CliRunner().invoke(cli.app, command).exception
    assert "No Docker engine answers" in error.cause
    assert error.exit_code == (2 if command[0] == "doctor" else 1)
    assert starts == []
    assert not PrivateEngine().folder.exists()

    (PrivateEngine().folder / "data").mkdir(parents=True)
    error = CliRunner().invoke(cli.app, command).exception
    assert len(starts) == 1
    assert f"delete {PrivateEngine().programs}" in error.fix  # This folder has no programs.


def test_exports_survive_a_shell_and_keep_the_users_logins(starts, monkeypatch, tmp_path):
    (tmp_path / ".docker").mkdir()
    (tmp_path / ".docker/config.json").write_text("logins")
    monkeypatch.setenv("DOCKER_TLS_VERIFY", "1")
    script = engine.env_exports() + '\nprintf "%s\\n" "$PATH" "$DOCKER_CONFIG" "${DOCKER_TLS_VERIFY-unset}"'
    folder = PrivateEngine().client_folder
    seen = subprocess.check_output(["/bin/sh", "-c", script], text=True).splitlines()
    assert seen == [f"{folder}/bin:{tmp_path}", str(folder), "unset"]
    monkeypatch.setenv("DOCKER_CONFIG", str(folder))
    engine.connect()
    assert (folder / "config.json").read_text() == "logins"


def test_a_missing_image_is_not_confused_with_a_failure(docker):
    assert docker(error="Error: No such image: x").inspect_image("x") is None
    with pytest.raises(ToolError, match="docker system df"):
        docker(error="no space left on device").inspect_image("x")
    with pytest.raises(ToolError, match=r"within 0\.05 s"):
        engine.Engine(sys.executable, {}).run("-c", "import time; time.sleep(9)", timeout=0.05)


def test_a_stale_pid_file_kills_nothing():
    private = PrivateEngine()
    private.runtime.mkdir(parents=True)
    with subprocess.Popen(["dockerd"], executable="/bin/cat", stdin=subprocess.PIPE) as bystander:
        (private.runtime / "dockerd.pid").write_text(str(bystander.pid))
        (private.runtime / "containerd.pid").write_text("not a number")
        assert not private.running()
        assert not private.stop()
        assert bystander.poll() is None
    assert not private.runtime.exists()


def test_another_engines_bridge_stops_the_start(monkeypatch, tmp_path):
    monkeypatch.setattr(private_engine, "OTHER_BRIDGE", tmp_path)
    with pytest.raises(ToolError, match="docker0"):
        PrivateEngine().start()


@pytest.mark.parametrize(
    ("mode", "message"), [(0o755, "did not start: no cgroups"), (0o644, "cannot be run")]
)
def test_a_daemon_that_fails_is_explained(monkeypatch, tmp_path, mode, message):
    monkeypatch.setattr(private_engine, "OTHER_BRIDGE", tmp_path / "absent")
    monkeypatch.setattr(debian, "SYSTEM_PATH", str(tmp_path))
    private = PrivateEngine()
    program = private.programs / "usr/bin/containerd"
    program.parent.mkdir(parents=True)
    program.write_text("#!/bin/sh\necho no cgroups; exit 1\n")
    program.chmod(mode)
    with pytest.raises(ToolError, match=message):
        private.start()


def test_the_bases_tag_follows_its_content_and_a_cut_archive_has_none(tmp_path):
    root, archive = tmp_path / "root.tar", tmp_path / "image.tar"
    tags = []
    for content in (b"a", b"b", b"a"):
        root.write_bytes(content * 100_000)
        tags.append(base.write_archive(root, archive))
        assert base.archived_tag(archive) == tags[-1]
    assert tags[0] == tags[2] != tags[1]
    archive.write_bytes(archive.read_bytes()[: tarfile.RECORDSIZE])
    assert base.archived_tag(archive) is None


def test_a_failed_refresh_keeps_the_base(docker, tmp_path):
    archive = tmp_path / "it's a $state/base/slim.tar"
    archive.parent.mkdir(parents=True)
    (tmp_path / "root.tar").write_bytes(b"root")
    tag = base.write_archive(tmp_path / "root.tar", archive)
    holding_it = docker([{"Id": "x"}])
    with pytest.raises(ToolError, match="DEBIAN_MIRROR"):
        base.local_base(Network(), refresh=True, engine=holding_it)
    assert base.local_base(Network(), engine=holding_it) == f"docker-image://{tag}"
