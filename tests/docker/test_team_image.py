"""An image file through the real stages: on the tiny lock, and as the example repository at full size."""

import json
import re
import shutil
import subprocess

import pytest

from support import builds, layers, serving
from support.command import command_line, fails, succeeds, vllm_images
from support.index import serve_index
from support.projects import make_project, write_image_file
from support.self_signed import write_certificate
from support.stand_ins import RELEASE, stand_in_vllm
from support.wheels import make_wheel
from vllm_images.paths import CONTEXT

pytestmark = pytest.mark.cpu

TEXT = "a \"b\" 'c' $HOME ${X:-y} \\n `id` é,=\nsecond line"
IMPORTS = (
    "import acme, by_path, by_url, docopt, six, shutil; assert shutil.which('zstd'); print(six.__version__)"
)


@pytest.fixture(scope="module")
def team(hosts, tmp_path_factory):
    """docopt has only an sdist. by-path does not allow the version of six that is asked for."""
    folder = tmp_path_factory.mktemp("my team")
    make_project(folder / "plugins/acme", "acme", ["vllm", "docopt"])
    wheel = make_wheel(folder / "wheels", "by-path", "1.0", {"by_path.py": ""}, ["six<1.16"])
    remote = make_wheel(tmp_path_factory.mktemp("remote"), "by-url", "1.0", {"by_url.py": ""})
    (folder / "requirements.txt").write_text("iniconfig<2\n")
    with serve_index(remote.parent) as index:
        file = write_image_file(
            folder,
            packages=["./plugins/acme", f"wheels/{wheel.name}", f"{index.root}/{remote.name}"],
            requirements=["requirements.txt"],
            overrides=["six==1.17.0"],
            apt=["zstd", "openssl>=3.0"],
            certificates=[write_certificate(folder).name],
            user="root",
            sources="upstream",
            labels={"com.acme.note": TEXT},
            env={"NOTE": TEXT, "EMPTY": ""},
        )
        succeeds(vllm_images("lock", "--file", file, env=hosts.environment))
        yield file


@pytest.fixture(scope="module")
def stock(hosts, module_containers):
    return builds.build(module_containers, env=hosts.environment)


@pytest.fixture(scope="module")
def ours(team, hosts, module_containers):
    tag = builds.new_tag(module_containers)
    said = succeeds(vllm_images("build", "--file", team, "--tag", tag, env=hosts.environment))
    assert "Overridden: six 1.17.0 is installed, although by-path 1.0 needs six<1.16." in said
    return tag


def test_the_image_holds_all_that_the_file_names(ours, team, containers, client):
    assert containers.python(ours, IMPORTS).output == "1.17.0\n"
    source = "import json, os; print(json.dumps([os.getuid(), os.environ['NOTE'], os.environ['EMPTY']]))"
    assert builds.run_json(containers, ours, source) == [0, TEXT, ""]
    assert client.images.get(ours).labels["com.acme.note"] == TEXT
    trusted = containers.run(ours, ["sh", "-c", "cat $SSL_CERT_FILE"]).stdout
    pem = next(team.parent.glob("*.pem")).read_text()
    assert pem.partition("BEGIN CERTIFICATE-----\n")[2][:200] in trusted
    assert "PRIVATE KEY" not in trusted


def test_the_override_is_recorded_and_the_gate_accepts_exactly_that(ours, containers, client):
    need = "by-path 1.0 needs six<1.16"
    labels = client.images.get(ours).labels
    assert (labels["vllm-images.overrides"], labels["vllm-images.overridden"]) == ("six==1.17.0", need)
    assert builds.facts(containers, ours)["overrides"] == {"six": {"version": "1.17.0", "ranges": [need]}}
    assert need in containers.run(ours, ["vllm-gate"]).stdout
    stricter = "sed -i s/1.16/1.15/ /opt/venv/lib/*/site-packages/by_path-*/METADATA; vllm-gate"
    assert "1 unmet requirement" in containers.run(ours, ["sh", "-c", stricter]).stdout


def test_diff_names_the_additions_and_the_few_layers_to_pull(stock, ours, engine):
    done = vllm_images("diff", stock, ours, "--json")
    assert done.returncode == 1, done.stderr
    found = json.loads(done.stdout)
    assert {each["name"] for each in found["python"]} == {
        "acme",
        "by-path",
        "by-url",
        "docopt",
        "iniconfig",
        "six",
    }
    assert [(each["name"], each["old"]) for each in found["debian"]] == [("zstd", None)]
    assert {"name": "User", "old": "2000:0", "new": "root"} in found["settings"]
    assert "NOTE" in done.stdout
    late = layers.layers(engine, ours)[found["shared_layers"] :]
    assert found["pull_bytes"] == sum(layer.size for layer in late) < 50e6
    assert any("docopt" in (layer["packages"] or []) for layer in found["pulled"])
    assert not any(re.search("/step/install (?!debian )", layer.step) for layer in late)
    assert "| six | - | 1.17.0 |" in vllm_images("diff", stock, ours, "--markdown").stdout
    assert [vllm_images("diff", ours, other).returncode for other in (ours, "vllm-images-test-absent")] == [
        0,
        2,
    ]


def test_a_plain_build_refuses_a_lock_that_lacks_an_entry(team, hosts, engine, containers, tmp_path):
    file = shutil.copytree(team.parent, tmp_path / "team") / team.name
    command = builds.printed_command(
        "--file", file, "--tag", builds.new_tag(containers), env=hosts.environment
    )
    (additions,) = file.with_suffix(".lock").glob("*/*/additions.txt")
    additions.write_text(re.sub(r"^docopt==.*\n(?: .*\n)*", "", additions.read_text(), flags=re.MULTILINE))
    done = builds.run_docker(engine, command)
    assert done.returncode and "additions.txt lacks its entry for docopt" in done.stdout + done.stderr


def test_diff_takes_an_image_that_has_no_python(stock, hosts):
    done = vllm_images("diff", hosts.environment.get("BASE_IMAGE", "debian:trixie-slim"), stock)
    assert done.returncode == 1, done.stderr
    assert all(word in done.stdout for word in ("has no Python", "python3.13", "oss-harmony"))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["vllm-test", "vllm-dev"])
def test_the_other_targets_ship_the_same_versions(target, team, ours, hosts, engine, containers):
    tag = builds.new_tag(containers)
    command = builds.printed_command("--file", team, "--target", target, "--tag", tag, env=hosts.environment)
    succeeds(builds.run_docker(engine, command))
    assert builds.installed(containers, ours).items() <= builds.installed(containers, tag).items()


@pytest.mark.slow
def test_the_offline_folder_covers_the_file(team, hosts, containers, tmp_path):
    succeeds(vllm_images("fetch", tmp_path / "offline", "--file", team, env=hosts.environment))
    options = ("--file", team, "--sources", "auto", "--offline", tmp_path / "offline")
    assert containers.python(builds.build(containers, *options), IMPORTS).output == "1.17.0\n"
    assert "not fetched for Debian's cowsay" in fails(vllm_images("build", *options, "--apt", "cowsay"))


@pytest.mark.slow
def test_a_nightly_wheel_is_labelled_with_its_own_version(hosts, containers, client, tmp_path):
    wheel = stand_in_vllm(tmp_path, version="0.36.0.dev7")
    file = write_image_file(tmp_path, packages=[wheel.name], sources="upstream")
    succeeds(vllm_images("lock", "--file", file, env=hosts.environment))
    labels = client.images.get(builds.build(containers, "--file", file, env=hosts.environment)).labels
    assert (labels["org.opencontainers.image.version"], labels["vllm-images.release"]) == (
        "0.36.0.dev7",
        RELEASE,
    )


@pytest.mark.slow
def test_an_undeclared_build_tool_is_named_and_the_fix_works(hosts, containers, tmp_path):
    (make_project(tmp_path / "acme", "acme") / "setup.py").write_text(
        "import six, setuptools; setuptools.setup()"
    )
    file = write_image_file(tmp_path, packages=["./acme"], sources="upstream")
    succeeds(vllm_images("lock", "--file", file, env=hosts.environment))
    message = fails(
        vllm_images("build", "--file", file, "--tag", builds.new_tag(containers), env=hosts.environment)
    )
    assert "No module named 'six'" in message and "`build-tools`" in message
    write_image_file(tmp_path, packages=["./acme"], sources="upstream", build_tools=["six"])
    succeeds(vllm_images("lock", "--file", file, env=hosts.environment))
    installed = builds.installed(containers, builds.build(containers, "--file", file, env=hosts.environment))
    assert "acme" in installed and "six" not in installed


@pytest.mark.parametrize(
    ("package", "message"), [("openssl>=99", "which is below 99"), ("no-such-package", "no-such-package")]
)
def test_a_debian_package_that_cannot_be_had_fails_the_build(package, message, hosts, containers):
    options = ("--apt", package, "--tag", builds.new_tag(containers))
    assert message in fails(vllm_images("build", *options, env=hosts.environment))


def test_another_base_is_refused_at_once(hosts, containers):
    base = hosts.environment.get("BASE_IMAGE", "debian:trixie-slim")
    other = containers.derive(
        base, "COPY os-release /etc/", {"os-release": 'ID=ubuntu\nPRETTY_NAME="Ubuntu 24.04"\n'}
    )
    done = vllm_images(
        "build", "--tag", builds.new_tag(containers), env=hosts.environment | {"BASE_IMAGE": other}
    )
    assert "the base is Ubuntu 24.04, and the locks are for Debian 13's" in fails(done)


@pytest.mark.slow
def test_the_example_repository_locks_builds_and_passes_the_acceptance_test(
    image, engine, containers, tmp_path
):
    team = shutil.copytree(CONTEXT / "examples/team", tmp_path / "team")
    tag = builds.new_tag(containers)

    def run(*arguments):
        done = subprocess.run(command_line(*arguments), cwd=team, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    assert "is up to date" in run("lock")
    run("build", "--sources", "pypi", "--cpu-isa", "native", "--tag", tag)
    load = "import vllm.plugins; vllm.plugins.load_general_plugins()"
    assert "The acme plugin is loaded" in containers.python(tag, load, timeout=300).output
    said = run("test", tag, "--model", serving.MODEL)
    assert "Paris" in said and said.count("passed   server") == 8
