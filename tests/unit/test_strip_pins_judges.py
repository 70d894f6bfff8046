"""strip_pins.py against pip's parser, on seeded random files, and against uv where the two differ."""

import random
import subprocess
import sys
import zipfile

import pytest
from packaging.utils import canonicalize_name
from pip._internal.exceptions import PipError
from pip._internal.req.constructors import install_req_from_parsed_requirement
from pip._internal.req.req_file import parse_requirements
from uv import find_uv_bin

import strip_pins

NAMES = ["triton", "Triton", "TRITON", "tritonclient", "triton-kernels", "triton_kernels", "py.triton", "a"]
FORMS = [
    "{name}",
    "{name}==3.8.0",
    "{name}==3.8.0",
    "  {name} [x,y] >=1, <4",
    "{name}~=3.8 ; python_version < '3'",
    "{name}==3.8.0 \\\n    ; os_name == 'posix'",
    "{name}==3.8.0+cpu",
    "{name} @ https://example.com/t.zip#sha256=00",
    "https://example.com/{wheel}-1.0-py3-none-any.whl",
    "git+https://example.com/t.git#egg={name}",
    "-e git+https://example.com/t.git#egg={name}",
]
OTHER_LINES = ["", "  ", "# triton", "# café \\", "  # indented", "--pre", "-i https://${HOST}/simple"]
SAVED_AS = [
    ("", "utf-8"),
    ("\ufeff", "utf-8"),
    ("\ufeff", "utf-16-le"),
    ("\ufeff", "utf-16-be"),
    ("# coding: latin-1\n", "latin-1"),
]
HASH = "--hash=sha256:" + "0" * 64


def random_text(chance):
    lines = []
    for _ in range(chance.randint(1, 8)):
        name = chance.choice(NAMES)
        entry = chance.choice(FORMS).format(name=name, wheel=name.replace("-", "_"))
        for _ in range(chance.randint(0, 3)):
            entry += chance.choice([" \\\n    ", " "]) + f"--hash=sha256:{chance.getrandbits(32):x}"
        lines.append(entry + chance.choice(["", "", "  # triton", "\n    # via\n    #   triton"]))
        lines += chance.sample(OTHER_LINES, chance.randint(0, 2))
    return "\n".join(lines) + chance.choice(["", "\n"])


def pip_reads(path):
    """Each entry as pip sees it: (is triton, is a variant, all that pip took from the line)."""
    entries = []
    for parsed in parse_requirements(str(path), session=None):
        made = install_req_from_parsed_requirement(parsed)
        is_triton = canonicalize_name(made.name or "") == "triton"
        is_variant = bool(made.link) or "+" in str(made.specifier)
        entries.append((is_triton, is_variant, (parsed.requirement, parsed.is_editable, parsed.options)))
    return entries


def strip(path, *flags):
    return strip_pins.main([str(path), "--drop", "triton", "--missing-ok", "--in-place", *flags])


def assert_only_triton_goes(path, before, include_variants):
    flags = ["--include-variants"] if include_variants else []
    assert pip_reads(path) == [e for e in before if not e[0] or (e[1] and not include_variants)]
    once = path.read_bytes()
    assert strip(path, *flags) == 0
    assert path.read_bytes() == once


@pytest.mark.parametrize("seed", range(100))
def test_other_entries_are_unchanged_and_a_second_run_changes_nothing(tmp_path, seed):
    chance = random.Random(seed)
    head, encoding = chance.choice(SAVED_AS)
    text = head + random_text(chance).replace("\n", chance.choice(["\n", "\r\n"]))
    path = tmp_path / "in.txt"
    path.write_bytes(text.encode(encoding))
    before = pip_reads(path)
    include_variants = seed % 2 == 1

    assert strip(path, *(["--include-variants"] if include_variants else [])) == 0
    assert_only_triton_goes(path, before, include_variants)
    original_lines = iter(text.removeprefix(head).splitlines(keepends=True))
    left = path.read_bytes().decode(encoding)
    assert left.startswith(head)
    assert all(line in original_lines for line in left.removeprefix(head).splitlines(keepends=True))


@pytest.mark.parametrize("seed", range(4))
def test_a_damaged_file_is_refused_or_read_as_pip_reads_it(tmp_path, seed):
    chance = random.Random(seed)
    path = tmp_path / "in.txt"
    judged = 0
    for _ in range(40):
        text = random_text(chance)
        at = chance.choice([index for index, character in enumerate(text + "\n") if character in " \n"])
        text = text[:at] + chance.choice(["\\", " \\", "\n", " #", "\f", "\r", " \\\n"]) + text[at:]
        path.write_bytes(text.encode())
        try:
            before = pip_reads(path)
        except PipError:
            continue
        if strip(path) == 0:
            assert_only_triton_goes(path, before, include_variants=False)
            judged += 1
        else:
            assert path.read_bytes() == text.encode()
    assert judged >= 10


@pytest.fixture
def both_read(tmp_path, monkeypatch):
    """The names that pip and that uv find in in.txt, in a folder of empty stand-in wheels."""
    monkeypatch.chdir(tmp_path)
    for name in ("a", "triton"):
        with zipfile.ZipFile(f"{name}-1-py3-none-any.whl", "w") as wheel:
            wheel.writestr(
                f"{name}-1.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n"
            )
    (tmp_path / "my").write_text("a\n")
    (tmp_path / "my file").write_text("triton\n")

    def read():
        options = "--offline --no-index --no-cache --no-config --no-header --no-annotate -f ."
        command = [find_uv_bin(), "pip", "compile", "in.txt", "--python", sys.executable, *options.split()]
        by_uv = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
        by_pip = [parsed.requirement.strip() for parsed in parse_requirements("in.txt", session=None)]
        return by_pip, [pin.removesuffix("==1") for pin in by_uv]

    return read


@pytest.mark.parametrize(
    "text",
    [
        "a # why \\\ntriton\n",
        f"a {HASH} \\\ntriton\n",
        "--no-index \\\ntriton\n",
        "a\n# page\ftriton\n",
        "-r my file\n",
        "--pre -r my\n",
    ],
)
def test_what_pip_and_uv_read_differently_is_refused(tmp_path, both_read, text):
    (tmp_path / "in.txt").write_text(text)
    by_pip, by_uv = both_read()
    assert by_pip != by_uv
    assert strip("in.txt") == 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_both_read_the_result_alike(tmp_path, both_read, encoding):
    text = f"# note \\\ntriton \\\n  {HASH}\n  # via a\na \\\n# ends it\n"
    (tmp_path / "in.txt").write_text(text, encoding=encoding, newline="\r\n")
    assert [sorted(names) for names in both_read()] == [["a", "triton"]] * 2
    assert strip("in.txt") == 0
    assert both_read() == (["a"], ["a"])
