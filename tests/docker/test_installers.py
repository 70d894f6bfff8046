"""pip and uv in the real image, and the recipes of docs/adding-packages.md, against an index on loopback."""

import json

import pytest

from support import manual
from support.guarded import make_wheels, pip_wheel
from support.index import serve_index
from support.self_signed import write_certificate
from support.wheels import make_wheel

GENERIC_TRITON = "99.0"
# The last group stands for what the audio extra needs, in any release.
ON_THE_INDEX = {
    "humanize==1.0": [],
    "tabulate==0.9.0": [],
    "my-plugin==1.0": ["vllm", "torch"],
    "xgrammar==99.0": ["torch", "triton"],
    f"triton=={GENERIC_TRITON}": [],
    "transformers==5.19.0": [],
    "transformers==5.28.0": [],
    **{f"{name}==99.0": [] for name in ("av", "scipy", "soundfile", "soxr")},
}
VERSIONS = """
import importlib.metadata, json
print(json.dumps({dist.name.lower(): dist.version for dist in importlib.metadata.distributions()}))
"""


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("index")
    make_wheels(folder, ON_THE_INDEX)
    return folder


@pytest.fixture(scope="module")
def indexes(wheels):
    with serve_index(wheels) as url:
        yield {"PIP_INDEX_URL": url, "UV_DEFAULT_INDEX": url, "UV_PYTHON_DOWNLOADS": "never"}


@pytest.fixture
def shell(containers, image, indexes):
    def run(script, user="root", **options):
        options |= {"user": user, "network_mode": "host", "environment": indexes, "timeout": 300}
        return containers.run(image, ["-exc", script], entrypoint=["sh"], **options)

    return run


@pytest.fixture
def follow(containers, image, indexes):
    """Builds a recipe on the image under test."""

    def build(recipe, files=None):
        arguments = [f"ARG {name}={value}" for name, value in indexes.items()]
        return containers.derive(image, "\n".join([*arguments, recipe.partition("\n")[2]]), files)

    return build


def versions(containers, image):
    return json.loads(containers.python(image, VERSIONS).stdout)


def test_every_installer_reaches_vllms_environment_and_keeps_triton(shell):
    result = shell(f"""
        umask 077
        pip list --format=freeze | grep -E '^(torch|triton|vllm|nvidia)' > /tmp/before
        pip3 install humanize
        python3 -m pip install -U xgrammar
        uv pip install --system --break-system-packages tabulate
        uv pip install --reinstall xgrammar --no-deps
        for installer in pip 'uv pip'; do
            if $installer install triton=={GENERIC_TRITON}; then exit 9; fi
        done
        uv pip freeze --system | grep -x humanize==1.0
        pip list --format=freeze | grep -E '^(torch|triton|vllm|nvidia)' | cmp - /tmp/before
        test -z "$(find /cache /home/vllm -mindepth 1)"
        setpriv --reuid 2000 python3 -c 'import humanize, tabulate, xgrammar; print(xgrammar.__version__)'
    """)
    assert result.code == 0, result.output
    assert result.stdout.endswith("99.0\n")
    assert result.stderr.count("UNPROTECT=triton") == 2


@pytest.mark.cpu
@manual.documented(r"pip install triton$")
def test_triton_is_refused_with_the_reason(shell, command):
    result = shell(command)
    assert result.code == 1
    assert "the generic wheel has no CPU backend" in result.stderr


def test_the_images_own_user_is_told_to_be_root_and_can_make_an_environment(shell):
    result = shell(
        """
        for command in 'pip install' 'python3 -m pip uninstall -y' 'uv pip install --system'; do
            if $command humanize; then exit 9; fi
        done
        uv venv /tmp/mine
        uv pip install --python /tmp/mine triton
        pip install --target /tmp/folder humanize
        """,
        user=None,
    )
    assert result.code == 0, result.output
    assert result.stderr.count("`USER root`") == 3


@pytest.mark.cpu
@pytest.mark.slow
@pytest.mark.parametrize("installer", ["pip", "uv pip"])
def test_an_installed_triton_cpu_survives(shell, tmp_path, installer):
    wheel = make_wheel(tmp_path, "triton", "3.8.0+cpu", {"triton/backends/cpu/__init__.py": ""})
    script = f"""
        UNPROTECT=triton {installer} install --force-reinstall /wheels/{wheel.name}
        {installer} install 'vllm[audio]'
        echo triton=={GENERIC_TRITON} > /tmp/lock.txt
        UNPROTECT=xgrammar {installer} install -U xgrammar -r /tmp/lock.txt
        if {installer} install triton; then exit 9; fi
        {installer} install triton==3.8.0+cpu
        python3 -c 'import av, triton.backends.cpu'
        {installer} freeze
    """
    result = shell(script, volumes=[f"{tmp_path}:/wheels:ro"])
    assert result.code == 0, result.output
    assert "xgrammar==99.0" in result.stdout
    assert f"triton=={GENERIC_TRITON}" not in result.stdout


@pytest.mark.slow
def test_pip_builds_with_any_package_and_can_be_upgraded_and_restored(shell, tmp_path):
    """A build's own environment may hold the generic triton."""
    wheel = make_wheel(tmp_path / "source", "built", "1.0", {"built.py": ""})
    (tmp_path / "source/pyproject.toml").write_text(
        f'[build-system]\nrequires = ["triton=={GENERIC_TRITON}"]\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    )
    (tmp_path / "source/backend.py").write_text(
        "import os, shutil, triton\n"
        f"def build_wheel(folder, *_, **__): return os.path.basename(shutil.copy({wheel.name!r}, folder))\n"
    )
    pip_wheel(tmp_path, "999")
    script = f"""
        pip install /files/source
        python3 -c 'import built'
        pip install -U pip --find-links /files
        if pip install triton=={GENERIC_TRITON}; then exit 9; fi
        pip list | grep '^pip  *999'
        uv pip install /usr/share/python-wheels/pip-*.whl
        pip install humanize
    """
    result = shell(script, volumes=[f"{tmp_path}:/files:ro"])
    assert result.code == 0, result.output


@pytest.mark.slow
def test_pips_own_certificate_option_works(shell, wheels, tmp_path):
    certificate = write_certificate(tmp_path)
    with serve_index(wheels, tls=(certificate, certificate)) as url:
        # Debian's pip cannot use its own trust store for a server that is named by its IP address.
        script = f"pip install --use-deprecated=legacy-certs --cert /ca.pem --index-url {url} humanize"
        result = shell(script, volumes=[f"{certificate}:/ca.pem:ro"])
    assert result.code == 0, result.output


@pytest.mark.slow
@manual.documented(r"FROM .*\nRUN pip install 'vllm\[audio\]' humanize\nRUN uv .*--record")
def test_the_recipe_for_pip_and_uv(containers, image, follow, command):
    before, after = versions(containers, image), versions(containers, follow(command))
    assert {"humanize", "tabulate", "av"} <= after.keys()
    assert before.items() <= after.items()


@pytest.mark.slow
@manual.documented(r"FROM .*\nRUN UNPROTECT=torchcodec ")
def test_the_recipe_that_lifts_the_protection(containers, follow, command):
    result = containers.run(follow(command), [], entrypoint=["vllm-gate"], timeout=300)
    assert result.code == 0, result.output
    assert "torchcodec is not installed, but it is a protected package" in result.stdout


@pytest.mark.slow
@manual.documented(r"FROM .*\nRUN vllm-add --upgrade 'transformers")
def test_the_recipe_for_an_upgrade(containers, image, follow, command):
    before, after = versions(containers, image), versions(containers, follow(command))
    assert after == before | {"transformers": "5.19.0"}


@pytest.mark.slow
@manual.documented(r"FROM .*\nRUN vllm-add --override transformers")
def test_the_recipe_for_an_override(containers, client, follow, command, indexes):
    derived = follow(command)
    label = client.images.get(derived).labels["vllm-images.overrides"]
    script = "vllm-add --record --override && vllm-add --upgrade transformers"
    options = {"user": "root", "network_mode": "host", "environment": indexes, "timeout": 300}
    result = containers.run(derived, ["-c", script], entrypoint=["sh"], **options)
    assert result.code == 0, result.output
    assert f'LABEL vllm-images.overrides="{label}"' in result.stderr
    overridden, _, undone = result.stdout.partition("changed transformers from 5.28.0 to 5.19.0")
    assert "1 requirement overridden" in overridden
    assert "dependencies: all are met" in undone


@pytest.mark.slow
@manual.documented(r"FROM .*RUN --mount.* vllm-add (humanize -r |my-plugin)")
def test_the_recipes_for_vllm_add(containers, follow, command):
    derived = follow(command, {"requirements.txt": "my-plugin\n"})
    assert "my-plugin" in versions(containers, derived)


def test_vllm_add_reads_stdin_and_constraints_under_any_umask(shell):
    result = shell("""
        umask 077
        echo 'transformers<5.20' > /tmp/constraints.txt
        printf 'humanize\\ntransformers\\n' | vllm-add --no-gate --upgrade -r - -c /tmp/constraints.txt
        echo 'my-plugin<1' | vllm-add my-plugin -c - || echo refused
        setpriv --reuid 2000 python3 -c 'import humanize, transformers; print(transformers.__version__)'
        find /opt/vllm-images/lock /opt/venv/lib/*/site-packages/humanize* ! -perm -o=r
    """)
    assert result.code == 0, result.output
    assert result.stdout.endswith("refused\n5.19.0\n")
