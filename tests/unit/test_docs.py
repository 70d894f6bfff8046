"""The manual names only pages, options, arguments and variables that exist, and leaves none of ours out."""

import functools
import re
import subprocess
import sys

import pytest
import typer.main

from support import manual
from vllm_images.build.request import DEVICES, dockerfile
from vllm_images.cli import app
from vllm_images.network import PROXY_VARIABLES
from vllm_images.paths import CONTEXT

CLI = typer.main.get_command(app).commands
SUBCOMMANDS = {*CLI, *(f"engine {name}" for name in CLI["engine"].commands)}
SCRIPTS = {
    "strip-pins": "strip_pins.py",
    "vllm-add": "bin/vllm-add",
    "vllm-doctor": "bin/vllm-doctor",
    "vllm-gate": "bin/vllm-gate",
    "vllm-rebuild": "vllm_tools/kernels/__main__.py",
}
# The page that has all of a program's options, and may name them with no command in front.
HOME = {
    "vllm-images build": "building.md",
    "vllm-images doctor": "doctor.md",
    "vllm-images fetch": "network.md",
    "vllm-images lock": "locks.md",
    "vllm-images report": "report.md",
    "vllm-images serve": "serving.md",
    "strip-pins": "strip-pins.md",
    "vllm-add": "adding-packages.md",
    "vllm-doctor": "doctor.md",
    "vllm-gate": "gate.md",
    "vllm-rebuild": "vllm-test-and-dev.md",
}
ONLY_FOR_OUR_DOCKERFILES = {"--facts", "--pins", "--no-gate", "--build", "--prefix", "--library-path"}


def sources(*patterns):
    return "\n".join(path.read_text() for glob in patterns for path in CONTEXT.glob(glob) if path.is_file())


def found(pattern, text):
    return set(re.findall(pattern, text, re.MULTILINE))


def capitals(text):
    return found(r"(?<![\w{/.-])[A-Z][A-Z0-9_]+(?![\w*.])", text)


DOCKERFILES = "".join(dockerfile(device).read_text() for device in DEVICES)
MAKEFILE, BAKE = sources("Makefile"), sources("docker-bake.hcl")
PYTHON = sources("src/**/*.py", "tools/**/*.py")
PRODUCT = "\n".join([PYTHON, DOCKERFILES, MAKEFILE, BAKE, sources("deploy/**/*", "benchmarks/**/*.py")])
LABEL = r"\b(?:vllm-images|org\.opencontainers\.image)\.[a-z][\w-]*"
INPUT_STAGES = "".join(re.findall(r"^# ---- Inputs.*?\n\n", DOCKERFILES, re.MULTILINE | re.DOTALL))

ARGUMENTS = {word.partition("=")[0] for line in found(r"^ARG (.*)", DOCKERFILES) for word in line.split()}
CONTEXTS = found(r"^FROM scratch AS (\S+)", INPUT_STAGES)
SECRETS = found(r"type=secret,id=(\w+)", DOCKERFILES)
LABELS = found(rf"({LABEL})=", DOCKERFILES + sources("src/vllm_images/build/*.py"))
BAKE_VARIABLES = found(r'^variable "(\w+)"', BAKE)
MAKE_EXPORTS = set(" ".join(found(r"^export (.*)", MAKEFILE)).split())


@functools.cache
def options(program):
    """Each option, as the set of its spellings."""
    if program not in SCRIPTS:
        parameters = CLI[program.split()[1]].params
        return [spellings for each in parameters if (spellings := manual.flags(" ".join(each.opts)))]
    command = [sys.executable, CONTEXT / "tools" / SCRIPTS[program], "--help"]
    usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return [manual.flags(line) for line in found(r"^  (-(?!h,).*?)(?:  |$)", usage)]


def flags_of(*programs):
    return {"--help"}.union(*(spellings for program in programs for spellings in options(program)))


# Each checker takes a page's name and text, and gives the names in it that do not exist.


def links(page, text):
    def leads_somewhere(link):
        path, _, anchor = link.partition("#")
        target = manual.PAGES[page].parent / (path or page)
        if not (anchor and target.exists()):
            return target.exists()
        headings = found(r"^#+ (.*)", target.read_text())
        return anchor in {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    return {link for link in found(r"\]\((?!https?:)([^)]*)\)", text) if not leads_somewhere(link)}


def files(page, text):
    named = found(r"(?<![\w/])(?:benchmarks|deploy|docker|tools)/[\w./-]+", "\n".join(manual.commands(text)))
    return {path for path in named if not (CONTEXT / path).exists()}


def subcommands(page, text):
    return found(r"(?<![\w-])vllm-images ((?:engine )?[a-z]+)", manual.code(text)) - SUBCOMMANDS


def flags_in_commands(page, text):
    code = re.sub(r"strip_pins\.py", "strip-pins", manual.code(text))
    code = re.sub(rf"^(?=({'|'.join(CLI)}) -)", "vllm-images ", code, flags=re.MULTILINE)
    wrong = set()
    for program, rest in found(rf"({'|'.join(HOME)}) (.*)", code):
        own = re.split(r"-- |&& |\| \w", rest)[0]
        wrong |= manual.flags(own) - flags_of(program)
    return wrong


def flags_on_their_own(page, text):
    """Any page may name the options of `build`."""
    ours = flags_of("vllm-images build", *(program for program, home in HOME.items() if home == page))
    named = manual.flags(" ".join(span for span in manual.spans(text) if span.startswith("--")))
    theirs = {*manual.DOCKER_FLAGS, *manual.VLLM_FLAGS, *manual.PIP_FLAGS}
    return {flag for flag in named if flag.startswith("--")} - ours - theirs


def build_arguments(page, text):
    named = found(r"(?:--build-arg[ =]|^ARG )(\w+)", manual.code(text))
    named |= found(r"`([A-Z_]+)[`=]", manual.column(text, "Plain `docker build`"))
    if page == "network.md":
        named |= capitals(manual.code(manual.column(text, "Variable")))
    return named - ARGUMENTS - set(PROXY_VARIABLES)


def contexts(page, text):
    return found(r"(?:context `|--build-context[ =])([a-z][\w-]*)", text) - CONTEXTS


def secrets(page, text):
    return found(r"(?:secret `|secret[ ,=]id=)(\w+)", text) - SECRETS


def stages(page, text):
    return found(r"--target[ =]([a-z][\w-]*)", manual.code(text)) - found(r"^FROM .* AS (\S+)", DOCKERFILES)


def labels(page, text):
    return found(LABEL, manual.code(text)) - LABELS


def make_targets_and_variables(page, text):
    lines = found(r"(?:^|[ (])make ([^\n)|&]*)", manual.code(text))
    named = found(r"(?<!\S)\w[\w-]*", re.sub(r"'[^']*'", "", " ".join(lines)))
    return named - found(r"^([a-z-]+):", MAKEFILE) - found(r"\$[$({]+([A-Z_]+)", MAKEFILE) - MAKE_EXPORTS


def bake_variables(page, text):
    named = found(r"(\w+)=", " ".join(found(r"^(.*)docker buildx bake", manual.code(text))))
    if page == "publishing.md":
        named |= capitals(manual.code(manual.column(text, "Variable")))
    return named - BAKE_VARIABLES


def variables(page, text):
    """Capitals that stand alone, have an underscore or get a value. The others are placeholders."""
    code = manual.code(text)
    named = {name for name in capitals(code) if "_" in name or found(rf"^{name}$|\b{name}=", code)}
    return named - found(r"\w+", PRODUCT) - set(manual.VLLM_VARIABLES)


PLANTED = [
    (links, "README.md", "[a](docs/gate.md#checks) [b](docs/gate.md#cheks)", "docs/gate.md#cheks"),
    (links, "gate.md", "[a](doctor.md) [b](nurse.md)", "nurse.md"),
    (files, "gate.md", "```sh\ncat deploy/compose.yaml deploy/pod.yaml\n```", "deploy/pod.yaml"),
    (subcommands, "gate.md", "`vllm-images engine up`, `vllm-images engine stop`", "engine stop"),
    (flags_in_commands, "gate.md", "```sh\nvllm-images build --push \\\n  --json\n```", "--json"),
    (flags_in_commands, "gate.md", "`vllm-images serve --port 1 --tag a -- --dtype b`", "--tag"),
    (flags_in_commands, "gate.md", "`fetch --refresh --push`", "--push"),
    (flags_in_commands, "gate.md", "```text\nstrip-pins FILE\n  [-o OUT | --inplace]\n```", "--inplace"),
    (flags_in_commands, "gate.md", "`python tools/strip_pins.py a --drop b --keep`", "--keep"),
    (flags_in_commands, "gate.md", "```dockerfile\nRUN --mount=a vllm-add -r b -e c\n```", "-e"),
    (flags_in_commands, "gate.md", "`vllm-doctor --json --fix`", "--fix"),
    (flags_in_commands, "gate.md", "`vllm-gate --json`", "--json"),
    (flags_in_commands, "gate.md", "`vllm-rebuild --isa avx2 --cpu-isa all`", "--cpu-isa"),
    (flags_on_their_own, "strip-pins.md", "| `--check` | `--gpu` |", "--gpu"),
    (build_arguments, "gate.md", "`--build-arg RELEASE=1 --build-arg VERSION=1`", "VERSION"),
    (build_arguments, "gate.md", "| Plain `docker build` |\n|---|\n| `WITH`, `ISA=all` |\n", "ISA"),
    (build_arguments, "network.md", "| Variable |\n|---|\n| `PYPI_INDEX`, `PIP_CERT` |\n", "PIP_CERT"),
    (contexts, "gate.md", "context `patches`, `--build-context wheels=DIR`", "wheels"),
    (secrets, "gate.md", "the secret `ca`, `--secret id=token,src=FILE`", "token"),
    (stages, "gate.md", "`--target vllm-dev --target vllm-prod`", "vllm-prod"),
    (labels, "gate.md", "`vllm-images.device`, `vllm-images.isa=all`", "vllm-images.isa"),
    (make_targets_and_variables, "gate.md", "`make -s lint tests`", "tests"),
    (make_targets_and_variables, "gate.md", "`make serve DEVICE=cuda MODELS=a/b`", "MODELS"),
    (bake_variables, "gate.md", "`CACHE=a RELEASE=1 docker buildx bake`", "RELEASE"),
    (bake_variables, "publishing.md", "| Variable |\n|---|\n| `CACHE`, `WITH` |\n", "WITH"),
    (variables, "gate.md", "`GATE_WAIVE=GLOB`, `VLLM_IMAGES_HOME`", "VLLM_IMAGES_HOME"),
]
CHECKERS = list(dict.fromkeys(checker for checker, *_ in PLANTED))


@pytest.mark.parametrize("checker", CHECKERS)
def test_what_the_manual_names_exists(checker):
    assert {page: wrong for page in manual.PAGES if (wrong := checker(page, manual.read(page)))} == {}


@pytest.mark.parametrize(("checker", "page", "text", "wrong"), PLANTED)
def test_a_planted_name_is_found(checker, page, text, wrong):
    assert checker(page, text) == {wrong}


def missing(names, text):
    """Those that the text's code does not have as a whole word."""
    return set(names) - found(r"[\w.-]+", manual.code(text))


def test_a_name_counts_only_whole_and_as_code():
    text = "`--sources`, `--tag NAME`, `TRITON_KERNELS=a` and --push"
    assert missing({"--source", "--tag", "KERNELS", "--push"}, text) == {"--source", "KERNELS", "--push"}


def test_every_program_has_a_page():
    assert {f"vllm-images {name}" for name in CLI if name != "engine"} | set(SCRIPTS) == set(HOME)


@pytest.mark.parametrize("program", HOME)
def test_every_option_is_on_its_programs_page(program):
    text = manual.read(HOME[program])
    absent = [spellings for spellings in options(program) if missing(spellings, text) == spellings]
    assert set().union(*absent) - ONLY_FOR_OUR_DOCKERFILES == set()


DECLARED = {
    "build arguments": (ARGUMENTS - {"BUILDARCH", "DEVICE", "TARGETARCH"}, ["building.md", "network.md"]),
    "contexts": (CONTEXTS, ["building.md"]),
    "secrets": (SECRETS, ["network.md"]),
    "labels": (LABELS, ["building.md"]),
    "bake variables": (BAKE_VARIABLES - {"STAGES"}, ["publishing.md"]),
    "make variables": (MAKE_EXPORTS, manual.PAGES),
    "our variables": (found(r'environ\.get\("(VLLM_IMAGES_\w+)', PYTHON), manual.PAGES),
}


@pytest.mark.parametrize("kind", DECLARED)
def test_what_exists_is_in_the_manual(kind):
    names, pages = DECLARED[kind]
    assert names
    assert missing(names, "".join(map(manual.read, pages))) == set()
