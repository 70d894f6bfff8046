"""The Docker engine in use: the user's when one answers, otherwise the private one."""

import csv
import io
import json
import os
import re
import shlex
import shutil
import subprocess
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

from vllm_images import debian, ui
from vllm_images.credentials import redact
from vllm_images.private_engine import FOREIGN_VARIABLES, LABEL, PrivateEngine
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.network_failures import classify, network_error
from vllm_tools.spec.platform import MACHINES

_PODMAN_FIX = (
    "Build with `podman build`, as docs/engine.md shows. `doctor` and `serve --image` work with Podman."
)

REMOVAL_SECONDS = 300
ARCH_NAMES = {machine: name for name, machine in MACHINES.items()}


@dataclass
class Engine:
    """A `docker` program and the environment that points it at an engine. A private engine has no bridge."""

    docker: str
    env: dict[str, str] = field(repr=False)
    private: bool = False

    def command(self, *args: str) -> list[str]:
        return [self.docker, *args]

    def run(
        self, *args: str, check: bool = True, input: str | None = None, timeout: float | None = None
    ) -> subprocess.CompletedProcess[str]:
        try:
            done = subprocess.run(
                self.command(*args),
                env=self.env,
                input=input or "",
                timeout=timeout,
                capture_output=True,
                text=True,
                errors="replace",
            )
        except subprocess.TimeoutExpired as error:
            raise ToolError(
                f"`docker {args[0]}` did not finish within {timeout:g} s.",
                "Check that the engine answers (`docker info`), then try again.",
            ) from error
        except OSError as error:
            raise ToolError(
                f"{self.docker} cannot be run ({error.strerror}).",
                f"Run `vllm-images engine down` and delete {PrivateEngine().programs}, which is then fetched again."
                if self.private
                else "Install Docker's client again.",
            ) from error
        if check and done.returncode:
            raise _failure(done)
        return done

    @cached_property
    def info(self) -> dict[str, Any]:
        done = self.run("info", "--format", "{{json .}}", timeout=60)
        info: dict[str, Any] = json.loads(done.stdout)
        # Some clients exit with 0 when the engine is away.
        if errors := info.get("ServerErrors"):
            raise ToolError(redact(" ".join(errors)), "Start the engine, or correct DOCKER_HOST.")
        return _from_podman(info) if "host" in info else info

    def inspect_image(self, name: str) -> dict[str, Any] | None:
        done = self.run("image", "inspect", "--", name, check=False)
        if done.returncode == 0:
            details: dict[str, Any] = json.loads(done.stdout)[0]
            return details
        if re.search("no such image|image not known", done.stderr, re.IGNORECASE):
            return None
        raise _failure(done)


@contextmanager
def container_name(engine: Engine, purpose: str) -> Iterator[str]:
    """A name for a container, which is removed afterwards. --rm does not cover a client that was interrupted."""
    name = f"vllm-images-{purpose}-{uuid.uuid4().hex[:12]}"
    try:
        yield name
    finally:
        engine.run("rm", "--force", "--volumes", name, check=False, timeout=REMOVAL_SECONDS)


def run_container(
    engine: Engine,
    purpose: str,
    image: str,
    options: Sequence[str],
    command: Sequence[str],
    input: str | None = None,
    timeout: float | None = None,
) -> subprocess.CompletedProcess[str]:
    """Run it to its end, whatever its status."""
    with container_name(engine, purpose) as name:
        words = ("run", f"--name={name}", "--pull=never", *options, "--", image, *command)
        return engine.run(*words, check=False, input=input, timeout=timeout)


def look_into(engine: Engine, image: str, *command: str, mount: str = "") -> subprocess.CompletedProcess[str]:
    """Run one short command in the image, with no network."""
    options = ["--network=none", *filter(None, [mount]), f"--entrypoint={command[0]}"]
    return run_container(engine, "look", image, options, command[1:])


def fields(*words: str) -> str:
    """Docker reads a mount, an output or a cache as a CSV record, so a path may hold commas, colons and quotes."""
    record = io.StringIO()
    csv.writer(record).writerow(words)
    return record.getvalue().removesuffix("\r\n")


def _from_podman(info: dict[str, Any]) -> dict[str, Any]:
    """Podman's own `info`, which its `docker` shim prints too, under the names that Docker uses."""
    host = info["host"]
    security = {"rootless": "name=rootless", "selinuxEnabled": "name=selinux"}
    return {
        "Podman": True,
        "ServerVersion": info["version"]["Version"],
        "Architecture": MACHINES.get(host["arch"], host["arch"]),
        "KernelVersion": host["kernel"],
        "MemTotal": host["memTotal"],
        "DockerRootDir": info["store"]["graphRoot"],
        "SecurityOptions": [option for key, option in security.items() if host["security"].get(key)],
    }


def uses_containerd_store(engine: Engine) -> bool:
    return "io.containerd.snapshotter" in str(engine.info.get("DriverStatus"))


def in_virtual_machine(engine: Engine) -> bool:
    """Docker Desktop on Windows shares its kernel with the WSL distribution that runs this command."""
    kernel = os.uname().release
    return bool(
        engine.info.get("KernelVersion", kernel) != kernel
        or engine.info.get("OperatingSystem") == "Docker Desktop"
    )


def is_rootless(engine: Engine) -> bool:
    return "name=rootless" in (engine.info.get("SecurityOptions") or [])


def shares_loopback(engine: Engine) -> bool:
    """Whether `--network host` on a local engine gives a container this machine's loopback."""
    return not in_virtual_machine(engine) and (not is_rootless(engine) or "Podman" in engine.info)


def endpoint(engine: Engine, context: str = "") -> str:
    """The address of the named Docker context, or of the engine in use. Only the client is asked."""
    if not context and (host := engine.env.get("DOCKER_HOST") or engine.env.get("CONTAINER_HOST")):
        return host
    names = ["--", context] if context else []
    asked = engine.run("context", "inspect", "--format={{.Endpoints.docker.Host}}", *names, check=False)
    return "" if asked.returncode else asked.stdout.strip()


def is_remote(address: str) -> bool:
    """A TCP port on loopback counts too, because it is often a tunnel."""
    return urlsplit(redact(address)).scheme not in ("", "unix", "npipe", "fd", "docker-container")


def own_builder(engine: Engine) -> str:
    """Only the builder inside the engine sees its images. Any other would ask a registry for them."""
    return engine.run("context", "show", check=False).stdout.strip() or "default"


def push(engine: Engine, name: str) -> str:
    """Returns the digest that the registry has it under."""
    done = engine.run("push", "--", name, check=False)
    if not done.returncode and (digest := re.search(r": digest: (sha256:\w+)", done.stdout)):
        return digest[1]
    host = name.partition("/")[0]
    raise ToolError(
        f"{name} could not be pushed: {redact(done.stderr.strip() or done.stdout.strip())}",
        f"Check the registry's address, and run `docker login {host}`. "
        f"The engine reads a private CA from /etc/docker/certs.d/{host}/ca.crt.",
        code="push-failed",
    )


def require_image(engine: Engine, name: str) -> dict[str, Any]:
    if not (details := engine.inspect_image(name)):
        raise ToolError(f"The engine has no image named {name}.", "Build it, or `docker pull` it first.")
    return details


def variables_of(config: dict[str, Any]) -> dict[str, str]:
    """The environment in an image's configuration."""
    return dict(entry.partition("=")[::2] for entry in config.get("Env") or [])


def labels_of(details: dict[str, Any]) -> dict[str, str]:
    """The labels in the result of `inspect_image`. The engine gives null for an image that has none."""
    return details["Config"].get("Labels") or {}


def image_size(engine: Engine, name: str) -> int | None:
    """The unpacked size, if the engine knows it. The containerd store's own `Size` is the compressed one."""
    if not (details := engine.inspect_image(name)):
        return None
    if not uses_containerd_store(engine):
        return int(details["Size"])
    layers = engine.run("history", "--human=false", "--format={{.Size}}", "--", name, check=False)
    return sum(map(int, layers.stdout.split())) or None


def connect(*, buildx: bool = True, create: bool = True) -> Engine:
    """A caller that only runs images needs no `buildx`, and has no use for a new, empty engine (`create`)."""
    private = PrivateEngine()
    if os.environ.get("DOCKER_HOST") != private.host and (theirs := _users_engine()):
        if buildx:
            _require_buildx(theirs)
        return theirs
    if not create and not private.exists():
        if podman := shutil.which("podman"):
            return Engine(podman, dict(os.environ))
        raise ToolError(
            "No Docker engine answers, so there is no image to run.",
            "Start the engine that holds the image, or set DOCKER_HOST to it. `vllm-images build` makes an image.",
        )
    if not debian.usable():
        docker = (
            "Install and start Docker Engine or Docker Desktop, 26 or newer, with the buildx plugin: "
            "https://docs.docker.com/get-docker/"
        )
        raise ToolError(
            "No Docker engine answers, and a private one can be run only by root on Debian 12 or 13.",
            f"{_PODMAN_FIX} Or: {docker}" if shutil.which("podman") else docker,
        )
    if private.start():
        ui.say(
            f"No Docker engine answered, so a private one now runs from {private.folder}.\n"
            "It leaves the host's network alone. `vllm-images engine down` stops it."
        )
    return attach(private)


def attach(private: PrivateEngine) -> Engine:
    programs = private.client_folder / "bin"
    env = {name: value for name, value in os.environ.items() if name not in FOREIGN_VARIABLES}
    env |= private.client_variables() | {"PATH": f"{programs}:{os.environ.get('PATH', os.defpath)}"}
    return Engine(str(programs / "docker"), env, private=True)


def up() -> Engine:
    engine = connect(buildx=False)
    ui.say(
        f"Using {'the private' if engine.private else 'your'} engine, Docker {engine.info['ServerVersion']}."
    )
    return engine


def down() -> None:
    private = PrivateEngine()
    if private.stop():
        ui.say(f"Stopped the private engine. Its images and build cache stay in {private.folder}.")
    else:
        ui.say("The private engine is not running.")


def env_exports() -> str:
    """Shell lines that point `docker` at the engine in use."""
    private = PrivateEngine()
    if connect(buildx=False).env.get("DOCKER_HOST") != private.host:
        return "# docker already reaches the engine in use"
    lines = [f"export {name}={shlex.quote(value)}" for name, value in private.client_variables().items()]
    lines.append(f'export PATH={shlex.quote(str(private.client_folder / "bin"))}:"$PATH"')
    lines += [f"unset {name}" for name in FOREIGN_VARIABLES if name in os.environ]
    return "\n".join(lines)


def _users_engine() -> Engine | None:
    """None only when the user has chosen no engine and has none running."""
    chosen = next((name for name in ("DOCKER_HOST", "DOCKER_CONTEXT") if os.environ.get(name)), None)
    if not (docker := shutil.which("docker")):
        if chosen:
            raise ToolError(
                f"{chosen} is set, but there is no `docker` command on PATH.",
                f"Install Docker's client with the buildx plugin, or unset {chosen}.",
            )
        return None
    engine = Engine(docker, dict(os.environ))
    asked = engine.run("version", check=False, timeout=30)
    if asked.returncode:
        reason = redact(asked.stderr.strip())
        if "permission denied" in reason.lower():
            raise ToolError(
                f"A Docker engine is there, but this user may not use it: {reason}",
                "Join the `docker` group (`sudo usermod -aG docker $USER`) and log in again.",
            )
        if chosen:
            raise ToolError(
                f"The engine that {chosen} names does not answer: {reason}",
                f"Start that engine, or unset {chosen}.",
            )
        return None
    engine.private = LABEL in (engine.info.get("Labels") or [])
    return engine


def _require_buildx(engine: Engine) -> None:
    plugins = engine.info.get("ClientInfo", {}).get("Plugins") or []
    if not any(plugin.get("Name") == "buildx" and not plugin.get("Err") for plugin in plugins):
        # Behind Docker's own client, Podman gives its name only in the version.
        if "Podman" in engine.info or "Podman Engine" in engine.run("version").stdout:
            raise ToolError("The engine is Podman, and building with this command needs buildx.", _PODMAN_FIX)
        raise ToolError(
            f"Docker {engine.info.get('ServerVersion', '')} answers, but {engine.docker} has no buildx plugin.",
            "Install docker-buildx (Debian 13, Ubuntu) or docker-buildx-plugin (Docker's own packages). "
            "Debian 12's docker.io has none: use Docker's packages there.",
        )


def _failure(done: subprocess.CompletedProcess[str]) -> ToolError:
    cause = f"`docker {done.args[1]}` failed: {redact(done.stderr.strip() or done.stdout.strip())}"
    # Other commands reach only the engine, so advice about mirrors would mislead.
    if (code := classify(cause, "")) == "disk-full" or (code and done.args[1] == "pull"):
        return network_error(cause, code)
    return ToolError(
        cause, "Fix the error that Docker reports above. `docker info` shows whether the engine is healthy."
    )
