"""The manual's commands that need no engine, run as written or as far as they go without one."""

import os
import platform
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main

from support import manual
from support.command import command_line, fails, succeeds
from support.manual_commands import (
    COMMANDS,
    COVERED_BY,
    NOT_RUN,
    RUN_BY,
    bare,
    commands_of,
    documented,
    matching,
)
from support.wheels import make_wheel
from vllm_images import offline
from vllm_images.build.request import IMAGE_TARGETS, dockerfile_default
from vllm_images.cli import app
from vllm_images.paths import CONTEXT
from vllm_tools.build.index import sha256

PATTERNS = RUN_BY | COVERED_BY | NOT_RUN


def unaccounted(commands):
    return set(commands).difference(*(matching(pattern, commands) for pattern in PATTERNS.values()))


def test_every_command_is_run_or_has_a_reason():
    assert unaccounted(COMMANDS) == set(), "add a pattern to tests/support/manual_commands.py"


def test_a_new_command_is_noticed():
    page = (
        "```sh\nA=1 make serve  # known\ncurl \\\n  localhost\n```\n"
        "```console\n$ ls\nits output\n```\n```\nid\n```\n```dockerfile\nFROM a\nRUN b\n```\n"
    )
    assert unaccounted(manual.commands(page)) == {"curl localhost", "ls", "id", "FROM a\nRUN b"}


def test_every_pattern_has_a_command_and_every_named_test_exists():
    assert [pattern for pattern in PATTERNS.values() if not matching(pattern)] == []
    for file, test in (name.split("::") for name in RUN_BY | COVERED_BY):
        assert f"\ndef {test}(" in (CONTEXT / "tests" / file).read_text(), test


@pytest.fixture
def shell(tmp_path):
    """Runs lines in an empty home folder. `SOURCES` keeps a build from asking the upstream hosts."""
    environment = {
        "HOME": str(tmp_path),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": f"{CONTEXT / 'src'}:{CONTEXT / 'tools'}",
        "SOURCES": "pypi",
    }
    return lambda *lines, cwd=tmp_path: subprocess.run(
        ["bash", "-ec", "\n".join(lines)], cwd=cwd, env=environment, capture_output=True, text=True
    )


def parse(command):
    _, name, *words = shlex.split(bare(command))
    return typer.main.get_command(app).commands[name].make_context(name, words).params


@documented
def test_the_command_line_is_accepted(command):
    assert parse(command)


def test_a_command_line_with_a_word_too_many_is_not():
    with pytest.raises(Exception, match="extra argument"):
        parse("vllm-images report one two")


@pytest.fixture
def plan(shell, tmp_path):
    """Runs a build with `--print`, beside the files that the manual's builds name."""
    for file in ("fix.patch", "other.patch", "src/vllm/vllm/__init__.py", "wheels/README", "bundle/base.tar"):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).touch()
    (tmp_path / "bundle/locks").symlink_to(CONTEXT / "requirements")
    release = dockerfile_default("cpu", "RELEASE", "pypi")
    offline.Folder(tmp_path / "bundle").seal(
        {"device": "cpu", "sources": "pypi", "release": release, "platform": "linux/amd64", "base": "base"}
        | {"targets": IMAGE_TARGETS, "extras": ["audio"], "created": 0}
    )
    printing = f'vllm-images() {{ {shlex.join(command_line())} "$@" --print; }}'
    return lambda command: shell(printing, command.replace(".venv/bin/", ""))


@documented
def test_a_build_is_planned(plan, command):
    done = plan(command)
    succeeds(done)
    printed = [shlex.split(line)[:3] for line in done.stdout.splitlines()]
    assert printed == [["docker", "buildx", "build"]] * max(1, command.count("--target"))


def test_a_build_with_a_wrong_value_is_not(plan):
    assert "video" in fails(plan("vllm-images build --extra video"))


@documented
def test_make_has_a_recipe(shell, command):
    done = shell('make() { command make --dry-run --always-make "$@"; }', command, cwd=CONTEXT)
    succeeds(done)
    assert done.stdout
    assert "Nothing to be done" not in done.stdout


@documented
def test_a_benchmark_has_its_options(command):
    """A benchmark takes minutes and an idle machine, so it is only read."""
    _, script, *words = shlex.split(bare(command).replace(" -m ", " ", 1))
    path = CONTEXT / script.removesuffix(".py").replace(".", "/")
    source = "".join(map(Path.read_text, path.glob("*.py") if path.is_dir() else [path.with_suffix(".py")]))
    assert source
    assert [flag for flag in manual.flags(" ".join(words)) if f'"{flag}"' not in source] == []


def test_stripping_and_installing(shell, tmp_path):
    lock = ["--no-index", "--find-links wheels"]
    for name, requires in {"grammar": ["triton"], "triton": []}.items():
        wheel = make_wheel(tmp_path / "wheels", name, "1.0", {f"{name}.py": ""}, requires)
        lock.append(f"{name}==1.0 --hash=sha256:{sha256(wheel)}")
    (tmp_path / "test.txt").write_text("\n".join(lock))
    (tmp_path / "tools").symlink_to(CONTEXT / "tools")
    venv = f"uv venv --offline --python {shlex.quote(sys.executable)}"
    succeeds(shell(venv, *commands_of(test_stripping_and_installing)))
    installed = {path.stem for path in tmp_path.glob(".venv/lib/*/site-packages/[a-z]*.py")}
    assert installed == ({"grammar"} if platform.machine() == "x86_64" else {"grammar", "triton"})
