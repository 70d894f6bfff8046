"""The real pip and uv behind their guard, with a loopback index of tiny wheels."""

import hashlib
import os
import re
import shlex
import shutil
import stat
import sys
import venv

import pytest

from support.guarded import GuardedRoot, make_wheels, pip_wheel
from support.index import serve_index
from support.wheels import make_wheel
from vllm_tools.image.install.guard import Target
from vllm_tools.image.verify.gate import files
from vllm_tools.image.verify.gate.environment import Environment
from vllm_tools.spec.requirements import read_image_lock

WITHOUT_TRITON = {
    "vllm==1.0+cpu": ["torch==2.0+cpu", "numpy<3", "xgrammar", 'leaf; extra == "audio"'],
    "torch==2.0+cpu": ["numpy", "triton==3.7"],
    "numpy==1.0": [],
    "xgrammar==1.0": ["torch", "triton"],
}
WITH_TRITON_CPU = WITHOUT_TRITON | {"triton==3.8.1+cpu": []}
CUDA = {
    "vllm==1.0": ["torch==2.0"],
    "torch==2.0": ["triton==3.7"],
    "triton==3.7": [],
    "nvidia-nccl-cu13==1.0": [],
}
ON_THE_INDEX = {
    **{
        pin: []
        for pin in ("leaf==1.0", "numpy==1.0", "numpy==2.0", "numpy==3.0", "triton==3.7", "triton==3.9")
    },
    **{pin: [] for pin in ("vllm==2.0", "torch==3.0", "openai-harmony==1.0", "nvidia-nccl-cu12==1.0")},
    "torch==2.0": ["triton==3.7"],
    "xgrammar==1.0": ["torch", "triton"],
    "xgrammar==2.0": ["torch", "triton"],
    "flexible==1.0": ["torch>=2"],
    "flexible==2.0": ["torch>=3"],
    "app==1.0": ["torch>=3"],
    "chat==1.0": ["openai-harmony"],
    "boost==1.0": ["nvidia-nccl-cu12"],
}
PROTECTED = ("vllm", "torch", "triton", "nvidia", "openai_harmony")


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("index")
    make_wheels(folder, ON_THE_INDEX)
    return folder


@pytest.fixture(scope="module")
def index(wheels):
    with serve_index(wheels) as url:
        yield url


@pytest.fixture(scope="module")
def root(tmp_path_factory, index):
    return GuardedRoot(tmp_path_factory.mktemp("an image"), index)


@pytest.fixture
def image(root):
    return root.reset(WITHOUT_TRITON, left_out=["triton", "openai-harmony"])


class Installer:
    """Every call checks that no file of a protected package has changed."""

    def __init__(self, root, *command):
        self.root, self.command = root, command

    def run(self, *arguments, verb="install", **options):
        def protected_files():
            found = self.root.files().items()
            return {
                path: at
                for path, at in found
                if path.relative_to(self.root.site).parts[0].startswith(PROTECTED)
            }

        before, files_before = self.root.versions(), protected_files()
        result = self.root.run(*self.command, verb, *map(str, arguments), **options)
        assert protected_files() == files_before, result.stdout + result.stderr
        self.said = result.stderr
        return result, dict(self.root.versions().items() - before.items())

    def changes(self, *arguments, **options):
        result, changed = self.run(*arguments, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return changed

    def refusal(self, *arguments, **options):
        before = self.root.files()
        result, _ = self.run(*arguments, **options)
        assert (result.returncode, self.root.files()) == (1, before), result.stdout + result.stderr
        assert "UNPROTECT=" in result.stderr.partition("fix:")[2], result.stderr
        return result.stderr


@pytest.fixture(params=["pip", "uv"])
def installer(request, image):
    return Installer(image, *(["pip"] if request.param == "pip" else ["uv", "pip"]))


@pytest.fixture
def uv(image):
    return Installer(image, "uv", "pip")


@pytest.fixture
def pip(image):
    return Installer(image, "pip")


def pinned(wheels, name, version):
    digest = hashlib.sha256((wheels / f"{name}-{version}-py3-none-any.whl").read_bytes()).hexdigest()
    return f"{name}=={version} --hash=sha256:{digest}\n"


def pylock(wheels, index, **versions):
    entries = []
    for name, version in versions.items():
        digest = pinned(wheels, name, version).partition("sha256:")[2].strip()
        url = f"{index.root}/{name}-{version}-py3-none-any.whl"
        wheel = f'{{ url = "{url}", hashes = {{ sha256 = "{digest}" }} }}'
        entries.append(f'[[packages]]\nname = "{name}"\nversion = "{version}"\nwheels = [{wheel}]\n')
    return "\n".join(['lock-version = "1.0"\ncreated-by = "tests"\n', *entries])


def test_pip_is_installed_intact_with_a_receipt(image):
    (pin,) = read_image_lock(image.lock)
    assert (pin.name, pin.version, len(pin.hashes)) == ("pip", image.versions()["pip"], 1)
    assert files.check_files(Environment([image.site], image.tools / "image.json", image.lock)).status == "ok"
    assert not list(image.site.glob("pip-*/direct_url.json"))


@pytest.mark.parametrize("packages", [WITHOUT_TRITON, WITH_TRITON_CPU], ids=["left out", "triton-cpu"])
def test_an_extra_and_an_upgrade_bring_no_generic_triton(installer, image, packages):
    image.reset(packages)
    assert installer.changes("vllm[audio]") == {"leaf": "1.0"}
    assert installer.changes("-U", "xgrammar")["xgrammar"] == "2.0"
    assert "note: xgrammar asks for triton" in installer.said
    assert "vllm-add --record" in installer.said
    assert "no CPU backend" in installer.refusal("triton")


@pytest.mark.slow
def test_pip_may_leave_vllms_range_and_says_so(pip):
    assert pip.changes("numpy==3.0") == {"numpy": "3.0"}
    assert "numpy<3" in pip.said


def test_uv_stays_within_vllms_range_unless_it_is_lifted(uv):
    assert uv.changes("-U", "numpy") == {"numpy": "2.0"}
    said = uv.refusal("numpy==3.0")
    assert "vLLM needs numpy<3, and uv would install 3.0" in said
    assert "UNPROTECT=numpy " in said
    assert uv.changes("numpy==3.0", env={"UNPROTECT": "numpy"}) == {"numpy": "3.0"}
    assert uv.changes("-U", "numpy", "leaf") == {"leaf": "1.0"}


def test_one_refusal_names_every_pin_in_the_way_and_its_command_works(installer, image):
    image.reset(CUDA, "cuda")
    (image.root / "my lock.txt").write_text(
        "vllm==1.0\ntorch==3.0\nleaf\ntriton==3.9\nnvidia-nccl-cu12==1.0\n"
    )
    said = installer.refusal("-r", "my lock.txt")
    assert "UNPROTECT=nvidia-nccl-cu12,torch,triton " in said
    stripped = image.run(sys.executable, *shlex.split(re.search("`python3 (.*)` prints", said)[1])).stdout
    assert installer.changes("-r", "/dev/stdin", input=stripped) == {"leaf": "1.0"}


def test_upgrading_or_reinstalling_keeps_the_protected_packages(installer, image):
    assert installer.changes("-U", "vllm", "torch", "numpy")["numpy"] == "2.0"
    assert "torch 2.0+cpu is protected, and stays" in installer.said
    before = image.files()
    installer.changes("--force-reinstall", "xgrammar", "numpy==2.0")
    assert image.files()[image.site / "numpy/__init__.py"] != before[image.site / "numpy/__init__.py"]


@pytest.mark.slow
def test_a_version_that_fits_torch_is_chosen_or_the_conflict_is_named(installer):
    assert installer.changes("flexible") == {"flexible": "1.0"}
    said = installer.refusal("app")
    assert "replace torch 2.0+cpu: vLLM's kernels" in said
    assert "app" in said
    assert "torch>=3" in said


@pytest.mark.slow
def test_another_torch_is_refused_in_any_form(installer, wheels, index):
    installer.refusal("--no-deps", "--force-reinstall", "torch==3.0")
    installer.refusal("leaf", wheels / "torch-2.0-py3-none-any.whl")
    installer.refusal(f"triton @ {index.root}/triton-3.9-py3-none-any.whl")


def test_a_lock_that_pins_the_generic_triton_and_torch_installs_the_rest(installer, image, wheels):
    image.reset(WITH_TRITON_CPU)
    pins = {"torch": "2.0", "triton": "3.7", "numpy": "2.0", "xgrammar": "2.0"}
    (image.root / "lock.txt").write_text("".join(pinned(wheels, *pin) for pin in pins.items()))
    assert installer.changes("--require-hashes", "-r", "lock.txt") == {"numpy": "2.0", "xgrammar": "2.0"}
    assert "the image's triton 3.8.1+cpu is kept" in installer.said
    (image.root / "lock.txt").write_text("leaf\ntorch==3.0\n")
    assert "torch==3.0" in installer.refusal("-r", "lock.txt")


@pytest.mark.slow
def test_a_pylock_that_holds_protected_packages_installs_the_rest(installer, image, wheels, index):
    lock = image.root / "pylock.toml"
    lock.write_text(pylock(wheels, index, torch="2.0", triton="3.7", xgrammar="2.0"))
    assert installer.changes("-r", lock.name) == {"xgrammar": "2.0"}
    lock.write_text(pylock(wheels, index, torch="3.0"))
    installer.refusal("-r", lock.name)
    lock.write_text(pylock(wheels, index, leaf="1.0"))
    assert installer.changes("-r", lock.name) == {"leaf": "1.0"}


@pytest.mark.slow
def test_what_a_cpu_image_does_without_is_skipped_with_the_reason(installer):
    assert installer.changes("chat", "boost") == {"chat": "1.0", "boost": "1.0"}
    assert "openai-harmony is left out for a reason" in installer.said
    assert "boost asks for nvidia-nccl-cu12" in installer.said
    assert "openai-harmony is left out for a reason" in installer.refusal("openai_harmony")


def test_a_cuda_image_keeps_its_triton_and_takes_no_other_cuda(installer, image):
    image.reset(CUDA, "cuda")
    assert installer.changes("-U", "xgrammar", "triton") == {"xgrammar": "2.0"}
    assert "replace triton 3.7" in installer.refusal("triton==3.9")
    assert "add nvidia-nccl-cu12" in installer.refusal("boost")


@pytest.mark.slow
def test_a_fork_under_another_name_fails(pip, image, tmp_path):
    fork = make_wheel(tmp_path, "my-fork", "1.0", {"triton/__init__.py": ""})
    assert "my-fork holds a copy" in pip.refusal(fork)
    result = image.run("uv", "pip", "install", fork)
    assert (result.returncode, "its own copy of triton" in result.stderr) == (1, True)


def test_a_protected_wheel_with_a_wrong_tag_does_not_block_uv(uv, image):
    image.reset(CUDA | {"torch==2.0": ["nvidia-nccl-cu13"]}, "cuda")
    (wheel,) = image.site.glob("nvidia_nccl_cu13-*/WHEEL")
    wheel.write_text(wheel.read_text().replace("py3-none-any", "py3-none-manylinux2014_sbsa"))
    assert uv.changes("flexible") == {"flexible": "1.0"}
    uv.refusal("nvidia-nccl-cu13==2.0")


def test_only_ordinary_packages_can_be_removed(installer, image):
    yes = ["-y"] if installer.command == ("pip",) else []
    assert "remove torch" in installer.refusal(*yes, "-q", "numpy", "torch", verb="uninstall")
    installer.changes(*yes, "numpy", "triton", verb="uninstall")
    assert "numpy" not in image.versions()


def test_the_switch_lifts_the_protection_of_what_it_names(installer, image):
    installer.refusal("triton", env={"UNPROTECT": "torch"})
    assert (
        image.run(*installer.command, "install", "app", env={"UNPROTECT": "Torch, nvidia-*"}).returncode == 0
    )
    assert image.run(*installer.command, "install", "triton", env={"UNPROTECT": "all"}).returncode == 0
    assert {"torch": "3.0", "triton": "3.9"}.items() <= image.versions().items()


@pytest.mark.slow
def test_files_are_readable_and_compiled_under_any_umask(installer, image):
    installer.changes("--no-cache-dir", "leaf", umask=0o077)
    (compiled,) = image.site.glob("leaf/__pycache__/*.pyc")
    for path in (compiled, compiled.parent, image.site / "leaf/__init__.py", *image.site.glob("leaf-*/*")):
        assert path.stat().st_mode & stat.S_IROTH, path


@pytest.mark.slow
def test_a_folder_outside_the_environment_is_not_guarded(installer, image, tmp_path):
    installer.changes("--target", tmp_path, "triton")
    assert (tmp_path / "triton").is_dir()
    installer.refusal("--target", image.site, "triton")


@pytest.mark.slow
def test_the_users_own_constraints_still_hold(installer, image):
    (image.root / "constraints.txt").write_text("numpy!=2.0,<3\n")
    variables = dict.fromkeys(["PIP_CONSTRAINT", "UV_CONSTRAINT"], "constraints.txt")
    assert installer.changes("-U", "numpy", env=variables) == {}


def test_another_virtual_environment_is_not_guarded(uv, image, tmp_path):
    venv.create(tmp_path, symlinks=True)
    uv.changes("--python", tmp_path / "bin/python", "triton")
    uv.changes("torch", env={"VIRTUAL_ENV": str(tmp_path)})
    assert image.run("pip", "--python", tmp_path / "bin/python", "install", "openai-harmony").returncode == 0
    assert len(list(tmp_path.glob("lib/*/site-packages/*.dist-info"))) == 3


@pytest.fixture
def on_top(image, tmp_path):
    """Its .pth file stands for the one that an image has in the system's Python."""
    folder = tmp_path / "on top"
    venv.create(folder, system_site_packages=True, symlinks=True)
    target = Target(image.root, folder)
    (target.site / "image.pth").write_text(f"import site; site.addsitedir({str(image.site)!r})\n")
    return target


def installer_on_top(image, on_top, name):
    python = on_top.on_top / "bin/python"
    command = [python, "-m", "pip"] if name == "pip" else ["uv", "pip"]

    def run(*arguments, **variables):
        before = image.files()
        result = image.run(*command, *arguments, env={"VIRTUAL_ENV": str(on_top.on_top)} | variables)
        assert image.files() == before
        return result.returncode, sorted(info.stem for info in on_top.site.glob("*.dist-info")), result.stderr

    return run


@pytest.mark.parametrize("name", [pytest.param("pip", marks=pytest.mark.slow), "uv"])
def test_an_environment_on_top_gets_only_what_the_image_lacks(image, on_top, name):
    run = installer_on_top(image, on_top, name)
    status, installed, said = run("install", "flexible", "vllm[audio]", "xgrammar==2.0")
    assert (status, installed) == (0, ["flexible-1.0", "leaf-1.0", "xgrammar-2.0"]), said
    assert "vllm-add" not in said
    status, after, said = run("install", "app")
    assert (status, after, "replace torch" in said) == (1, installed, True), said


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pip", "uv"])
def test_an_environment_on_top_follows_the_images_rules(image, on_top, wheels, tmp_path, name):
    run = installer_on_top(image, on_top, name)
    for wanted in ("triton", "torch==3.0", wheels / "torch-2.0-py3-none-any.whl"):
        assert run("install", wanted)[:2] == (1, [])
    (tmp_path / "lock.txt").write_text(pinned(wheels, "leaf", "1.0") + pinned(wheels, "numpy", "1.0"))
    assert run("install", "--require-hashes", "-r", tmp_path / "lock.txt")[:2] == (0, ["leaf-1.0"])
    status, installed, _ = run("install", "-U", "--force-reinstall", "flexible", "chat", "numpy<3")
    assert (status, installed) == (0, ["chat-1.0", "flexible-1.0", "leaf-1.0", "numpy-2.0"])
    assert "torch-3.0" in run("install", "torch==3.0", UNPROTECT="torch")[1]
    assert run("uninstall", "-y", "torch")[:2] == (0, installed)


@pytest.mark.slow
def test_uv_keeps_vllms_ranges_on_top_and_syncs_nothing_there(image, on_top, tmp_path):
    run = installer_on_top(image, on_top, "uv")
    status, installed, said = run("install", "numpy==3.0")
    assert (status, installed, "vLLM needs numpy<3" in said) == (1, [], True)
    assert run("install", "numpy>1")[:2] == (0, ["numpy-2.0"])
    (tmp_path / "pyproject.toml").write_text('[project]\nname = "mine"\nversion = "1"\n')
    on_top.on_top.rename(tmp_path / ".venv")
    assert f"--python={tmp_path}/.venv" in Installer(image, "uv").refusal(verb="sync", cwd=tmp_path)


def test_vllms_environment_cannot_be_made_again(image, tmp_path):
    (tmp_path / "pyproject.toml").write_text('[project]\nname = "mine"\nversion = "1"\n')
    uv, python = Installer(image, "uv"), Installer(image, image.venv / "bin/python", "-m")
    uv.refusal("--clear", "opt/venv", verb="venv")
    uv.refusal("--clear", "--force", image.venv.parent, verb="venv")
    uv.refusal(
        verb="venv", cwd=tmp_path, env={"UV_VENV_CLEAR": "1", "UV_PROJECT_ENVIRONMENT": str(image.venv)}
    )
    python.refusal("--clear", "--without-pip", image.venv, verb="venv")
    uv.changes("--clear", "--python", sys.executable, verb="venv", cwd=tmp_path)
    python.changes("--clear", "--without-pip", tmp_path / ".venv", verb="venv")


def test_system_means_vllms_environment(uv, image):
    assert uv.changes("--system", "--break-system-packages", "leaf") == {"leaf": "1.0"}
    assert uv.changes("-qU", "xgrammar", "numpy<2", env={"UV_SYSTEM_PYTHON": "1"}) == {"xgrammar": "2.0"}
    assert "leaf==1.0" in image.run("uv", "--no-cache", "pip", "freeze", "--system").stdout
    uv.refusal("--system", "app", env={"VIRTUAL_ENV": ""})


def test_the_path_of_the_systems_python_means_vllms_environment(uv, image):
    python = (image.venv / "bin/python").resolve()
    # These are dry runs, so that a fault here cannot change the Python that runs the tests.
    for words, variables in [
        (["--python", python], {}),
        (["--system", f"--python={python}"], {}),
        ([f"-qp{python}"], {}),
        ([], {"UV_PYTHON": str(python)}),
    ]:
        assert "replace torch" in uv.refusal(*words, "--dry-run", "torch==3.0", env=variables)


@pytest.mark.parametrize(
    "words",
    [
        "--preview-features pylock pip",
        "--python-fetch never pip",
        "pip --preview-features pylock",
        "--trusted-host pip --color always pip",
    ],
)
def test_no_option_hides_uvs_subcommand(image, words):
    assert "replace torch" in Installer(image, "uv", *words.split()).refusal("torch==3.0")


def test_no_option_hides_the_environment_or_the_dry_run_from_the_guard(uv, image, tmp_path):
    venv.create(tmp_path, symlinks=True)
    elsewhere, python = {"VIRTUAL_ENV": str(tmp_path)}, image.venv / "bin/python"
    assert "remove torch" in uv.refusal("-yp", python, "torch", verb="uninstall", env=elsewhere)
    assert "remove torch" in uv.refusal("-yq", "torch", verb="uninstall")
    (tmp_path / "uv.toml").write_text(f'[pip]\npython = "{python}"\n')
    assert "replace torch" in uv.refusal("--config-file", tmp_path / "uv.toml", "torch==3.0", env=elsewhere)
    assert uv.changes("absent", verb="uninstall") == {}


@pytest.mark.parametrize("option", ["--help", "--show-settings"])
def test_a_command_that_only_prints_is_passed_on(uv, option):
    result, changed = uv.run(option, "torch==3.0")
    assert (result.returncode, changed, "python" in result.stdout) == (0, {}, True)


@pytest.fixture
def later_uv(image, tmp_path):
    """Puts on PATH a uv that first runs some Python on `words`, its arguments."""

    def install(code):
        program = tmp_path / "bin/uv"
        program.parent.mkdir(exist_ok=True)
        real = str(image.root / "usr/local/bin/uv")
        program.write_text(
            f"#!{sys.executable} -IS\nimport os, sys\nwords = sys.argv[1:]\n{code}\nos.execv({real!r}, ['uv', *words])"
        )
        program.chmod(0o755)
        return {"PATH": f"{program.parent}:{image.environment['PATH']}"}

    return install


def test_a_later_uvs_global_option_changes_nothing(image, later_uv):
    env = later_uv("if words[0] == '--new': del words[:2]")
    assert "numpy" in image.run("uv", "--new", "value", "pip", "list", env=env).stdout
    result, _ = Installer(image, "uv", "--new", "value", "pip").run("app", env=env)
    assert (result.returncode, "'--new'" in result.stderr) == (2, True)


@pytest.mark.parametrize("option", ["--help", "--show-settings"])
def test_a_later_uv_whose_answers_cannot_be_read_is_not_run(uv, later_uv, option):
    result, _ = uv.run("app", env=later_uv(f"if {option!r} in words: sys.exit(print('something new'))"))
    assert (result.returncode, "the guard cannot read" in result.stderr) == (1, True)


def test_a_later_uv_that_finds_another_way_into_the_environment_fails(image, later_uv, tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    env = later_uv(f"os.environ['VIRTUAL_ENV'] = {str(image.venv)!r}") | {"VIRTUAL_ENV": f"{tmp_path}/other"}
    result = image.run("uv", "pip", "install", "app", env=env)
    assert (result.returncode, "uv has changed torch" in result.stderr) == (1, True)


@pytest.mark.parametrize(
    ("words", "refused"),
    [
        ("--preview-features pylock sync", True),
        ("run true --no-sync --help", True),
        ("run --active --no-sync script.py", True),
        ("version 2", True),
        ("check", True),
        ("workspace metadata --sync", True),
        ("workspace metadata", False),
        ("version", False),
        ("-q run --no-sync python -V", False),
        ("sync --help", False),
    ],
)
def test_each_way_to_sync_into_the_environment_is_refused(image, tmp_path, words, refused):
    (tmp_path / "pyproject.toml").write_text('[project]\nname = "mine"\nversion = "1"\n')
    (tmp_path / "script.py").write_text('# /// script\n# dependencies = ["app"]\n# ///\n')
    before = image.files()
    result = image.run("uv", *words.split(), cwd=tmp_path, env={"UV_PROJECT_ENVIRONMENT": str(image.venv)})
    assert (result.returncode, "UNPROTECT=" in result.stderr) == (int(refused), refused), result.stderr
    assert image.files() == before


def test_uv_reads_stdin_and_pipes(uv):
    assert uv.changes("-r", "-", input="leaf\ntriton==3.7\n") == {"leaf": "1.0"}
    assert "asks for triton" in uv.said
    reading, writing = os.pipe()
    with open(reading):
        with open(writing, "w") as pipe:
            pipe.write("flexible\n")
        assert uv.changes("-r", f"/dev/fd/{reading}", pass_fds=[reading]) == {"flexible": "1.0"}


def test_uv_cannot_sync_the_protected_packages_away(uv, image):
    (image.root / "small.txt").write_text("leaf\n")
    assert "uv pip install -r" in uv.refusal("small.txt", verb="sync")
    assert "remove vllm" in uv.refusal("--exact", "leaf")
    assert uv.changes("-r", "small.txt") == {"leaf": "1.0"}


@pytest.mark.slow
def test_uvs_own_overrides_and_reinstall_do_not_get_past(uv, image, wheels):
    (image.root / "overrides.txt").write_text(f"torch @ {(wheels / 'torch-3.0-py3-none-any.whl').as_uri()}\n")
    uv.refusal("--overrides", "overrides.txt", "app")
    uv.refusal("--reinstall-package", "torch", "flexible")
    image.reset({"torch==2.0": [], "triton==3.7": []}, "cuda")
    uv.refusal("--reinstall-package", "torch", "flexible")


@pytest.mark.slow
def test_a_project_is_exported_and_not_synced_into_the_environment(uv, image, tmp_path):
    project = '[project]\nname = "mine"\nversion = "1"\nrequires-python = ">=3.11"\ndependencies = ["leaf"]\n'
    (tmp_path / "pyproject.toml").write_text(project)
    for options, env in ((["--active"], {}), ([], {"UV_PROJECT_ENVIRONMENT": str(image.venv)})):
        assert "uv export" in Installer(image, "uv").refusal(*options, verb="sync", cwd=tmp_path, env=env)
    exported = image.run("uv", "export", "--python", sys.executable, cwd=tmp_path)
    assert exported.returncode == 0, exported.stderr
    assert uv.changes("-r", "-", input=exported.stdout, cwd=tmp_path) == {"leaf": "1.0"}
    assert image.run("uv", "sync", "--python", sys.executable, cwd=tmp_path).returncode == 0
    assert list(tmp_path.glob(".venv/lib/*/site-packages/leaf"))


@pytest.mark.slow
def test_the_advised_export_installs_a_lock_with_other_versions(image, tmp_path):
    project = '[project]\nname = "mine"\nversion = "1"\nrequires-python = ">=3.11"\n'
    (tmp_path / "pyproject.toml").write_text(project + 'dependencies = ["leaf", "numpy", "torch", "vllm"]\n')
    assert image.run("uv", "lock", "--python", sys.executable, cwd=tmp_path).returncode == 0
    said = Installer(image, "uv").refusal("--active", verb="sync", cwd=tmp_path)
    export, install = (shlex.split(part) for part in re.search(r"`(uv export.*?)`", said)[1].split("|"))
    exported = image.run(*export, cwd=tmp_path, env={"UV_PYTHON": sys.executable})
    assert exported.returncode == 0, exported.stderr
    assert Installer(image, *install[:2]).changes(*install[3:], input=exported.stdout) == {"leaf": "1.0"}


def test_one_refusal_names_the_pins_outside_vllms_ranges_too(uv):
    said = uv.refusal("-r", "-", input="torch==3.0\nnumpy==3.0\nxgrammar==2.0\n")
    assert "--drop=numpy --drop=torch`" in said


@pytest.mark.slow
def test_uvs_own_failures_and_dry_runs_are_passed_on(uv):
    result, _ = uv.run("absent")
    assert (result.returncode, "absent was not found" in uv.said) == (1, True)
    assert uv.run("-r")[0].returncode == 2
    assert uv.changes("--dry-run", "--color", "never", "--output-format", "json", "leaf") == {}
    assert uv.run("--check", "leaf")[0].returncode == 1


@pytest.mark.slow
@pytest.mark.parametrize("option", ["--ignore-installed", "--use-deprecated=legacy-resolver", "--user"])
def test_pips_other_modes_are_guarded(pip, option):
    assert pip.changes(option, "xgrammar==2.0")["xgrammar"] == "2.0"
    pip.refusal(option, "torch==3.0")


@pytest.mark.slow
def test_a_new_pip_is_guarded_and_an_unknown_one_refuses_to_run(tmp_path, index):
    image = GuardedRoot(tmp_path / "image", index).reset(WITHOUT_TRITON)
    pip = Installer(image, image.venv / "bin/pip3")
    assert pip.changes("--no-compile", "-U", "pip", "-f", pip_wheel(tmp_path, "999").parent) == {"pip": "999"}
    assert "no CPU backend" in pip.refusal("triton")
    for path in image.site.glob("pip/_internal/resolution/resolvelib/*.py"):
        path.write_text(path.read_text().replace("find_candidates", "another_name"))
    assert "cannot be kept away" in pip.refusal("leaf")
    (wheel,) = image.root.glob("wheels/pip-*.whl")
    Installer(image, "uv", "pip").changes(shutil.copy(wheel, tmp_path))
    assert pip.changes("leaf") == {"leaf": "1.0"}
