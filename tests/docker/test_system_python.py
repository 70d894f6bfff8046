"""Debian's Python, and environments on top of the image's. Behind the launcher is a stand-in for vLLM."""

import shlex

import pytest

from support import manual
from support.containers import RESTRICTED
from support.guarded import make_wheels
from support.index import serve_index
from support.launcher import API_SERVER, SITE, received, stand_in_image
from support.wheels import make_wheel

SERVE = ["a/model", "--kv-cache-memory-bytes=256M"]
DEBIANS = "/usr/lib/python3/dist-packages"
# A build needs this setuptools, and must not get the image's.
PROJECT = {
    "pyproject.toml": '[build-system]\nrequires = ["setuptools==999"]\nbuild-backend = "backend"\nbackend-path = ["."]',
    "backend.py": "import os, shutil, setuptools\nassert setuptools.__version__ == '999'\n"
    "def build_wheel(folder, *_, **__): return os.path.basename(shutil.copy('built-1.0-py3-none-any.whl', folder))",
}


@pytest.fixture(scope="module")
def stand_in(session_containers, image):
    return stand_in_image(session_containers, image)


@pytest.fixture(scope="module")
def online(tmp_path_factory):
    """The options of a container that reaches an index."""
    folder = tmp_path_factory.mktemp("index")
    make_wheels(
        folder, {"my-plugin==1.0": ["vllm", "torch", "numpy"], "torch==99": [], "setuptools==999": []}
    )
    with serve_index(folder) as url:
        variables = {"PIP_INDEX_URL": url, "UV_DEFAULT_INDEX": url, "UV_PYTHON_DOWNLOADS": "never"}
        yield {"network_mode": "host", "environment": variables | {"PIP_DISABLE_PIP_VERSION_CHECK": "1"}}


def shell(containers, image, script, **options):
    result = containers.run(image, ["-exc", script], entrypoint=["sh"], timeout=300, **options)
    assert result.code == 0, result.output
    return result


def test_debians_python_and_a_link_find_vllm_and_debians_programs_do_not(containers, any_image):
    script = f"""
        echo 'import importlib.util, packaging' > /tmp/mine.py
        echo 'print(packaging.__path__[0], bool(importlib.util.find_spec("vllm")))' >> /tmp/mine.py
        cp /tmp/mine.py /usr/bin/theirs; cp /tmp/mine.py {DEBIANS}/theirs.py
        ln -s "$(command -v python3)" /usr/local/bin/python
        mkdir -p /tmp/home/lib/python3.13/site-packages/packaging
        touch /tmp/home/lib/python3.13/site-packages/packaging/__init__.py
        PYTHONUSERBASE=/tmp/home /usr/bin/python3 /tmp/mine.py
        (cd /usr/share; /usr/local/bin/python -c "$(cat /tmp/mine.py)")
        /usr/bin/python3 /bin/theirs
        /usr/bin/python3 -Im theirs
    """
    lines = shell(containers, any_image, script, user="0", working_dir="/").stdout.splitlines()
    assert lines == [f"{SITE}/packaging True"] * 2 + [f"{DEBIANS}/packaging False"] * 2


def test_a_server_of_debians_python_runs_under_the_launcher(containers, stand_in):
    command = ["/usr/bin/python3", "-m", API_SERVER]
    result = containers.run(stand_in, SERVE, entrypoint=command, shm_size="1g")
    assert "LAUNCHED_SERVER" in received(result)["environ"]


@pytest.mark.slow
def test_the_pip_of_debians_python_is_vllms(containers, image, online):
    script = """
        /usr/bin/python3 -m pip install my-plugin
        python3 -c 'import my_plugin'
        if /usr/bin/python3 -m pip install --break-system-packages torch==99; then exit 9; fi
        if pip --python /usr/bin/python3 install --break-system-packages torch==99; then exit 9; fi
        pip uninstall -y my-plugin
        uv pip install --python /usr/bin/python3 my-plugin
        python3 -c 'import my_plugin'
    """
    assert shell(containers, image, script, user="0", **online).stderr.count("UNPROTECT=torch") == 2


@pytest.mark.slow
def test_a_plain_environment_has_pip_and_nothing_of_the_image(containers, image, online):
    script = "python3 -m venv /tmp/env; /tmp/env/bin/pip install -q torch; /tmp/env/bin/pip freeze"
    assert shell(containers, image, script, **RESTRICTED, **online).stdout == "torch==99\n"


@pytest.mark.parametrize(
    ("make", "pip"),
    [
        pytest.param("python3 -m venv", "pip", marks=pytest.mark.slow),
        pytest.param("uv venv --python /usr/bin/python3.13", "uv pip", marks=pytest.mark.slow),
        ("uv venv", "uv pip"),
    ],
)
def test_any_user_adds_a_package_to_a_read_only_image(containers, stand_in, online, tmp_path, make, pip):
    make_wheel(tmp_path, "built", "1.0", {"built.py": ""})
    for name, text in PROJECT.items():
        (tmp_path / name).write_text(text)
    tmp_path.chmod(0o755)
    options = RESTRICTED | {"tmpfs": {"/tmp": "exec,mode=1777"}, "shm_size": "1g"}
    options["volumes"] = [f"{containers.volume()}:/cache", f"{tmp_path}:/project:ro"]
    script = f"""
        {make} --system-site-packages /cache/env
        . /cache/env/bin/activate
        {pip} install -q my-plugin /project
        if {pip} install -q torch==99; then exit 9; fi
        ls /cache/env/lib/*/site-packages | grep dist-info | grep -v ^pip
    """
    result = shell(containers, stand_in, script, **options, **online)
    assert result.stdout.split() == ["built-1.0.dist-info", "my_plugin-1.0.dist-info"]
    assert "UNPROTECT=torch" in result.stderr

    def key(*command, code="import my_plugin", **variables):
        variables["STAND_IN_CODE"] = code
        result = containers.run(stand_in, [*command, *SERVE], environment=variables, **options)
        return received(result)["environ"]["LAUNCHED_CODE_KEY"]

    on_top = key(VIRTUAL_ENV="/cache/env")
    assert key("/cache/env/bin/python", "-m", API_SERVER) == on_top
    assert key("env", "/cache/env/bin/python", "-m", API_SERVER) == on_top
    assert key(code="") != on_top

    shell(
        containers,
        stand_in,
        "cd /cache/env/lib/*/site-packages; mkdir torch; touch torch/__init__.py",
        **options,
    )
    result = containers.run(stand_in, SERVE, environment={"VIRTUAL_ENV": "/cache/env"}, **options)
    assert (result.code, "will import torch from /cache/env" in result.stderr) == (78, True), result.output


def test_an_environment_that_is_not_used_is_named(containers, stand_in):
    result = containers.run(stand_in, SERVE, environment={"VIRTUAL_ENV": "/cache/typo"}, shm_size="1g")
    assert received(result)["arguments"] == ["serve", *SERVE]
    assert "without the packages of VIRTUAL_ENV=/cache/typo" in result.stderr


@pytest.mark.slow
@manual.documented(r"docker run .* sh -c 'python3 -m venv")
def test_the_recipe_for_an_environment_on_top(containers, stand_in, online, command):
    volumes = [f"{containers.volume()}:/cache"]
    result = containers.run(stand_in, shlex.split(command.partition(":cpu ")[2]), volumes=volumes, **online)
    assert result.code == 0, result.output
    (serving,) = manual.recipes(r"docker run .* -e VIRTUAL_ENV=")
    words = shlex.split(serving)
    variables = [words[words.index("-e") + 1], "STAND_IN_CODE=import my_plugin"]
    result = containers.run(stand_in, SERVE, volumes=volumes, environment=variables, shm_size="1g")
    assert received(result)["arguments"] == ["serve", *SERVE]


def test_a_volume_on_the_working_directory_hides_no_example(containers, stand_in, tmp_path):
    (tmp_path / "examples").mkdir()
    (tmp_path / "examples/template_chatml.jinja").touch()
    tmp_path.chmod(0o755)
    hidden, own = "examples/tool_chat_template_hermes.jinja", "examples/template_chatml.jinja"
    words = [f"--chat-template={hidden}", "--chat-template", f"./{hidden}", own, "examples/absent"]
    result = containers.run(stand_in, [*SERVE, *words], volumes=[f"{tmp_path}:/workspace"], shm_size="1g")
    found = f"/vllm-workspace/{hidden}"
    assert received(result)["arguments"][3:] == [f"--chat-template={found}", words[1], found, *words[3:]]
