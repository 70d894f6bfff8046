"""The manual's commands that need no engine, run as written or as far as they go without one."""

import os
import platform
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from support import tiny_model
from support.command import command_line, succeeds
from support.manual import bare, commands, documented, read, recipes
from support.programs import COMMANDS
from support.serving import SMALL
from support.wheels import make_wheel
from vllm_images import offline
from vllm_images.paths import CONTEXT
from vllm_images.serve import DEFAULT_MODEL
from vllm_tools.image.start.arguments import parse
from vllm_tools.spec.devices import IMAGE_TARGETS
from vllm_tools.spec.wheels import sha256

PATCH = "--- /dev/null\n+++ b/vllm/added.py\n@@ -0,0 +1 @@\n+pass\n"


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    with tiny_model.serve_hub(
        tiny_model.write_model(tmp_path_factory.mktemp("model")), DEFAULT_MODEL
    ) as served:
        yield served


@pytest.fixture
def shell(tmp_path, hub):
    """Runs lines in an empty home folder. `SOURCES` keeps a build from asking the upstream hosts."""
    environment = {
        "HOME": str(tmp_path),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": f"{CONTEXT / 'src'}:{CONTEXT / 'tools'}",
        "SOURCES": "pypi",
        **hub.environment,
    }
    return lambda *lines, cwd=tmp_path: subprocess.run(
        ["bash", "-ec", "\n".join(lines)], cwd=cwd, env=environment, capture_output=True, text=True
    )


@documented(r"vllm-images (serve|doctor|lock|fetch|report|init|diff|test|warm|publish)\b")
def test_the_command_line_is_accepted(command):
    _, name, *words = shlex.split(bare(command))
    assert COMMANDS[f"vllm-images {name}"].make_context(name, words).params


@documented(r"vllm-images build\b")
def test_a_build_is_planned(shell, tmp_path, command):
    """The build runs with `--print`, beside the files that the manual's builds name."""
    for file in ("fix.patch", "other.patch", "src/vllm/vllm/__init__.py", "bundle/base.tar", "compat/file"):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text(PATCH if file.endswith(".patch") else "")
    make_wheel(tmp_path / "wheels", "plugin", "1.0")
    (tmp_path / "bundle/locks").symlink_to(CONTEXT / "requirements")
    offline.Folder(tmp_path / "bundle").seal(
        {"device": "cpu", "sources": "pypi", "release": "0.33.0", "platform": "linux/amd64", "base": "base"}
        | {"targets": IMAGE_TARGETS, "extras": ["audio"], "created": 0}
    )
    printing = f'vllm-images() {{ {shlex.join(command_line())} "$1" --print "${{@:2}}"; }}'
    done = shell(printing, command.replace(".venv/bin/", ""))
    succeeds(done)
    printed = [shlex.split(line)[:3] for line in done.stdout.splitlines()]
    assert printed.count(["docker", "buildx", "build"]) == max(1, command.count("--target"))


@documented(r"make\b")
def test_make_has_a_recipe(shell, command):
    done = shell('make() { command make --dry-run --always-make "$@"; }', command, cwd=CONTEXT)
    succeeds(done)
    assert done.stdout
    assert "Nothing to be done" not in done.stdout


def test_stripping_and_installing(shell, tmp_path):
    lock = ["--no-index", "--find-links wheels"]
    for name, requires in {"grammar": ["triton"], "triton": []}.items():
        wheel = make_wheel(tmp_path / "wheels", name, "1.0", {f"{name}.py": ""}, requires)
        lock.append(f"{name}==1.0 --hash=sha256:{sha256(wheel)}")
    (tmp_path / "test.txt").write_text("\n".join(lock))
    (tmp_path / "tools").symlink_to(CONTEXT / "tools")
    venv = f"uv venv --offline --python {shlex.quote(sys.executable)}"
    succeeds(shell(venv, *recipes(r"python tools/strip_pins.py test.txt|uv pip install .*stripped")))
    installed = {path.stem for path in tmp_path.glob(".venv/lib/*/site-packages/[a-z]*.py")}
    assert installed == ({"grammar"} if platform.machine() == "x86_64" else {"grammar", "triton"})


def test_the_readmes_headline_commands_are_those_that_are_tested_and_measured():
    tested = commands(read("fast-start.md"))
    assert set(tested) <= set(commands(read("README.md")))
    assert parse(shlex.split(tested[0].partition(" -- ")[2])) == parse(SMALL)
