"""The Docker engine in use: the user's when one answers, otherwise the private one."""

import json
import os
import shlex
import shutil
import subprocess
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from vllm_images import debian, ui
from vllm_images.errors import UserError
from vllm_images.network import redact
from vllm_images.private_engine import FOREIGN_VARIABLES, LABEL, PrivateEngine
from vllm_tools.plan.choices import MACHINES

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
            raise UserError(
                f"`docker {args[0]}` did not finish within {timeout:g} s.",
                "Check that the engine answers (`docker info`), then try again.",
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
            raise UserError(redact(" ".join(errors)), "Start the engine, or correct DOCKER_HOST.")
        return info

    def inspect_image(self, name: str) -> dict[str, Any] | None:
        done = self.run("image", "inspect", "--", name, check=False)
        if done.returncode == 0:
            details: dict[str, Any] = json.loads(done.stdout)[0]
            return details
        if "no such image" in done.stderr.lower():
            return None
        raise _failure(done)


def connect() -> Engine:
    private = PrivateEngine()
    if os.environ.get("DOCKER_HOST") != private.host and (theirs := _users_engine()):
        return theirs
    if not debian.usable():
        raise UserError(
            "No Docker engine answers, and a private one can be run only by root on Debian 12 or 13.",
            "Install and start Docker Engine or Docker Desktop, 26 or newer, with the buildx plugin: "
            "https://docs.docker.com/get-docker/",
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
    engine = connect()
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
    if connect().env.get("DOCKER_HOST") != private.host:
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
            raise UserError(
                f"{chosen} is set, but there is no `docker` command on PATH.",
                f"Install Docker's client with the buildx plugin, or unset {chosen}.",
            )
        return None
    engine = Engine(docker, dict(os.environ))
    asked = engine.run("version", check=False, timeout=30)
    if asked.returncode:
        reason = redact(asked.stderr.strip())
        if "permission denied" in reason.lower():
            raise UserError(
                f"A Docker engine is there, but this user may not use it: {reason}",
                "Join the `docker` group (`sudo usermod -aG docker $USER`) and log in again.",
            )
        if chosen:
            raise UserError(
                f"The engine that {chosen} names does not answer: {reason}",
                f"Start that engine, or unset {chosen}.",
            )
        return None
    plugins = engine.info.get("ClientInfo", {}).get("Plugins") or []
    if not any(plugin.get("Name") == "buildx" and not plugin.get("Err") for plugin in plugins):
        raise UserError(
            f"Docker {engine.info.get('ServerVersion', '')} answers, but {docker} has no buildx plugin.",
            "Install docker-buildx (Debian 13, Ubuntu) or docker-buildx-plugin (Docker's own packages). "
            "Debian 12's docker.io has none: use Docker's packages there.",
        )
    engine.private = LABEL in (engine.info.get("Labels") or [])
    return engine


def _failure(done: subprocess.CompletedProcess[str]) -> UserError:
    reason = redact(done.stderr.strip() or done.stdout.strip())
    if "no space left" in reason.lower():
        fix = "Free some of the engine's disk; `docker system df` shows what fills it."
    else:
        fix = "Put right what Docker reports above. `docker info` shows whether the engine is healthy."
    return UserError(f"`docker {done.args[1]}` failed: {reason}", fix)
