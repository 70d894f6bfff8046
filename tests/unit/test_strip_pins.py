"""strip_pins.py by example. test_strip_pins_judges.py compares it with pip and uv."""

import errno
import json
import os
import shutil
import stat
import subprocess
import sys
import tomllib
import venv
from pathlib import Path
from typing import NamedTuple

import pytest
from uv import find_uv_bin

import strip_pins
from support.wheels import make_wheel

HASH = "--hash=sha256:" + "ab" * 32
LOCK = f"numpy==2.3.0\ntriton==3.8.0 \\\n    {HASH} \\\n    {HASH}\n    # via xgrammar\nzipp==3.0\n"
STRIPPED = "numpy==2.3.0\nzipp==3.0\n"


class Outcome(NamedTuple):
    code: int
    out: bytes
    err: str


def put(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.fixture
def strip(tmp_path, monkeypatch, capsysbinary):
    """Write `content` to in.txt in an empty folder and run the tool on it."""
    monkeypatch.chdir(tmp_path)

    def run(content, *arguments, drop="triton"):
        if content is not None:
            put("in.txt", content)
        try:
            code = strip_pins.main(["in.txt", *(["--drop", drop] if drop else []), *arguments])
        except SystemExit as usage_error:
            code = usage_error.code
        captured = capsysbinary.readouterr()
        return Outcome(code, captured.out, captured.err.decode())

    return run


@pytest.mark.parametrize(
    "entry",
    [
        "triton",
        "  Triton == 3.8.0  # why",
        "TRITON[build, tests]>=3,<4",
        "triton (>=3)",
        "triton!=3.8.0+cpu",
        'triton==3.8.0; platform_machine == "s390x"',
        "triton==3.8.0 ; platform_release == '6.1+rpt/1'",
        "triton==${VERSION}",
        f"triton==3.8.0 {HASH} --hash sha256:00 --config-settings a=b",
        f"triton==3.8.0 \\\n\t{HASH}",
        f"triton==3.8.0\\\n{HASH}",
        "triton==3.8.0 \\\n    ; python_version > '3'",
        "tri\\\nton",
        f"triton==3.8.0 \\\n    {HASH} \\\n    # via x",
        f"triton==3.8.0 \\\n    {HASH} \\\n",
        "triton\n    # via\n    #   torch \\\n\t#   xgrammar",
    ],
)
def test_an_entry_goes_whole(strip, entry):
    done = strip(f"a\n# above\n{entry}\n# below\nb\n")
    assert (done.code, done.out) == (0, b"a\n# above\n# below\nb\n")
    assert "in.txt:3: dropped" in done.err


def test_names_match_in_any_spelling_and_only_whole(strip):
    assert strip("Foo_Bar\nfoo.bar==1\nfoo--bar\nfoobar\n", drop="FOO-bar").out == b"foobar\n"
    others = "tritonclient\ntriton-kernels==1\npytorch-triton\na[triton]\n--no-binary triton\n# triton\n"
    assert strip(others + "triton\n").out == others.encode()


def test_a_comment_line_continues_nothing(strip):
    assert strip("# note \\\ntriton\na\n").out == b"# note \\\na\n"


def test_comments_after_a_blank_line_stay(strip):
    assert strip("triton\n\n    # other\n").out == b"\n    # other\n"


def test_line_numbers_count_hash_lines(strip):
    assert "in.txt:8: dropped triton==1\n" in strip(LOCK + "\ntriton==1\n").err


VARIANTS = [
    "triton==3.8.0+cpu",
    "triton===3.8.0+cpu ; os_name == 'posix'",
    "triton==${VERSION}+cpu",
    "Triton[x] @ https://example.com/download?id=1 ; os_name == 'posix'",
    "triton@git+ssh://git@example.com/t.git@main",
    "triton @ ${URL}",
    "https://example.com/triton-3.8.0%2Bcpu-cp312-abi3-linux_x86_64.whl#sha256=00",
    "git+https://example.com/t.git#subdirectory=python&egg=Triton[x]",
    "triton-3.8.0-py3-none-any.whl",
    "triton-3.8.0-py3-none-any.whl[x]",
    "./my wheels/triton-3.8.0-py3-none-any.whl; os_name == 'posix'",
    "C:\\wheels\\triton-3.8.0-py3-none-any.whl",
    "${WHEELS}/triton-3.8.0.tar.gz",
    "-e git+https://example.com/t.git#egg=triton",
    "--editable='./my checkout#egg=triton'",
    "-e triton @ file:///src",
]


@pytest.mark.parametrize("entry", VARIANTS)
def test_a_variant_stays_unless_included(strip, entry):
    kept = strip(f"a\n{entry}\n")
    assert (kept.code, kept.out) == (0, f"a\n{entry}\n".encode())
    assert "in.txt:2: kept the variant triton" in kept.err
    assert strip(None, "--include-variants").out == b"a\n"


@pytest.mark.parametrize("entry", ["-e ./triton", ".", "triton${SUFFIX}==1", "https://example.com/main.zip"])
def test_a_name_is_never_guessed(strip, entry):
    done = strip(f"{entry}\ntriton\n", "--include-variants")
    assert done.out == f"{entry}\n".encode()
    assert "in.txt:1: kept an entry whose name cannot be read" in done.err


def test_variables_are_not_expanded(strip, monkeypatch):
    monkeypatch.setenv("NAME", "triton")
    others = "-i https://${NAME}@example.com/simple\n${NAME}==1\n"
    assert strip(others + "triton\n").out == others.encode()


@pytest.mark.parametrize(
    "line",
    [
        "triton @ https://me:s3cret@example.com/t.whl",
        "https://me:s3cret@example.com/triton-1-py3-none-any.whl?token=s3cret",
        "-e git+https://me:s3cret@example.com/t.git#egg=triton",
        "-r https://me:s3cret@example.com/r.txt",
        "-r ftp://me:s3cret@example.com/r.txt",
        "-i 'https://me:s3cret@example.com",
        "--index=https://me:s3cret@example.com stray",
        "triton = https://me:s3cret@example.com/t",
        "triton @ https://me:s3cret@example.com/t.whl # c \\",
    ],
)
@pytest.mark.parametrize("flags", [[], ["--include-variants"]])
def test_no_password_is_reported(strip, line, flags):
    err = strip(f"{line}\n", *flags).err
    assert "in.txt:1" in err
    assert "s3cret" not in err


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("head", "encoding"),
    [
        ("", "utf-8"),
        *(("\ufeff", name) for name in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")),
        ("# -*- coding: latin-1 -*-\n", "latin-1"),
        ("", "cp1252"),
    ],
)
def test_every_other_byte_stays(strip, head, encoding, newline):
    def saved(text):
        return (head + text.replace("\n", newline)).encode(encoding)

    assert strip(saved(f"triton # é\n# café\n{LOCK}triton")).out == saved(f"# café\n{STRIPPED}")
    assert strip(saved("triton\nb")).out == saved("b")


def test_the_coding_header_decides_what_a_backslash_is(strip):
    kept = "# coding: shift_jis\na  # 表\n".encode("shift_jis")
    assert kept.endswith(b"\\\n")
    assert strip(kept + b"triton\n").out == kept


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\nb  # why \\\ntriton\n", "in.txt:2: a backslash follows a comment"),
        (f"a \\\n    {HASH} \\\ntriton\n", "in.txt:1: text follows the options"),
        (f"triton \\\n# why\n    {HASH}\n", "in.txt:3: --hash belongs to no requirement"),
        (f"triton \\ \n    {HASH}\n", "in.txt:1: not a requirement"),
        ("a\n# page\ftriton\n", "in.txt:2: holds a form feed"),
        ("a\ntriton=3.8\n", "in.txt:2: not a requirement"),
        ("triton; nonsense\n", "in.txt:1: not a requirement"),
        ("<<<<<<< HEAD\n", "in.txt:1: not a requirement"),
        ("--frobnicate\n", "in.txt:1: option --frobnicate not recognized"),
        ("-f 'open\n", "in.txt:1: No closing quotation"),
        ("-r\n", "in.txt:1: option -r requires argument"),
        ("-e\n", "in.txt:1: option -e requires argument"),
        ("-r a -r b\n", "in.txt:1: -r, -c or -e is not alone"),
        ("-r my file.txt\n", "in.txt:1: text follows the options"),
        ("-r a.txt#b\n", "in.txt:1: pip takes the #"),
        ("-r ${DIR}/a.txt\n", "in.txt:1: cannot follow"),
        ("-c https://example.com/a.txt\n", "in.txt:1: cannot follow"),
        ("a\n-r gone.txt\n", "in.txt:2: cannot read gone.txt"),
        ("-r .\n", "in.txt:1: cannot read ."),
        ("# coding: klingon\n", "in.txt:1: cannot be decoded"),
        ("a\nb\nc\n".encode("utf-16")[:-1], "in.txt:3: cannot be decoded"),
        (b"triton\n# \0\n", "in.txt:2: holds a NUL"),
        ("triton\na\n# encoding: see notes\n", "in.txt:1: without this entry a later comment"),
        (None, "cannot read in.txt"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(strip, content, message):
    output = put("out.txt", "before")
    done = strip(content, "-o", "out.txt")
    assert (done.code, done.out, output.read_text()) == (2, b"", "before")
    assert message in done.err
    assert "\nFix: " in done.err


def test_size_limit(strip):
    os.truncate(put("in.txt", ""), 64 * 2**20 + 1)
    assert "in.txt is larger than 64 MiB" in strip(None).err
    assert "in.txt:1: /dev/zero is larger than 64 MiB" in strip("-r /dev/zero\n").err


@pytest.mark.parametrize(("arch", "left"), [("amd64", b"decord\n"), ("ARM64", b"triton\n")])
def test_markers_follow_arch(strip, arch, left):
    rules = ['triton; platform_machine == "x86_64"', 'decord; platform_machine == "aarch64"']
    assert strip("triton\ndecord\n", "--arch", arch, "--drop", rules[1], drop=rules[0]).out == left


def test_arch_defaults_to_this_machine(strip, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    assert strip("triton\n", drop='triton; platform_machine == "aarch64"')[:2] == (0, b"")


@pytest.mark.parametrize(
    "arguments",
    [
        ["--drop", "a==1"],
        ["--drop", "a[b]"],
        ["--drop", "a; machine == 'x'"],
        ["--drop", ""],
        ["--arch", "x86"],
        ["--python", sys.executable],
        ["--check", "--in-place"],
        ["--keep-installed", "--python", "./absent"],
        ["--keep-installed", "--python", "true"],
        ["-o", "absent/out.txt"],
    ],
)
def test_bad_arguments(strip, arguments):
    done = strip(LOCK, *arguments)
    assert (done.code, done.out) == (2, b"")
    assert "error: " in done.err


def test_a_rule_that_matches_nothing(strip):
    done = strip(LOCK, "--drop", "nunpy", "--in-place")
    assert (done.code, Path("in.txt").read_text()) == (1, LOCK)
    assert "never mentions nunpy (closest: numpy)" in done.err
    assert strip(LOCK, "--drop", "nunpy", "--missing-ok")[:2] == (0, STRIPPED.encode())
    assert strip(LOCK, "--drop", "nunpy; os_name == 'none'").code == 0


def test_a_rule_may_be_a_pattern(strip):
    lock = "nvidia-cublas==1\nNVIDIA_nccl.cu13==2\nnvidia==1\nnumpy\n"
    assert strip(lock, drop="Nvidia_* ; os_name != '*'")[:2] == (0, b"nvidia==1\nnumpy\n")
    assert "never mentions cuda-*" in strip(lock, drop="cuda-*").err
    assert strip(lock, drop="nvidia-*==1").code == 2


def test_check(strip):
    found = strip(LOCK, "--check")
    assert (found.code, found.out, Path("in.txt").read_text()) == (1, b"", LOCK)
    assert "in.txt:2: would drop triton==3.8.0" in found.err
    assert strip(STRIPPED, "--check")[:2] == (0, b"")
    assert strip("triton==3.8.0+cpu\n", "--check").code == 0


def test_includes_are_relative_and_a_diamond_is_fine(strip):
    shared = put("a b/shared.txt", LOCK)
    left = put("a b/left.txt", "-rshared.txt\n")
    put("right.txt", f"--constraint={shared.resolve().as_uri()}\n")
    top = "-r 'a b/left.txt'  # first\n-c right.txt\n"

    refused = strip(top + "triton\n")
    assert (refused.code, refused.out) == (2, b"")
    assert "a b/shared.txt:2: triton==3.8.0 would stay" in refused.err
    assert strip(None, "--check").code == 1

    untouched = left.stat().st_ino
    assert strip(None, "--in-place").err.count("dropped") == 2
    assert (Path("in.txt").read_text(), shared.read_text()) == (top, STRIPPED)
    assert left.stat().st_ino == untouched


def test_output_and_includes(strip):
    base = put("base.txt", "a\n")
    assert strip("-r base.txt\ntriton\n", "-o", "base.txt").code == 2
    assert base.read_text() == "a\n"
    Path("sub").mkdir()
    assert "another folder" in strip(None, "-o", "sub/out.txt").err


def test_a_cycle_is_an_error(strip):
    put("other.txt", "a\n-r link.txt\n")
    Path("link.txt").symlink_to("in.txt")
    done = strip("-r other.txt\n")
    assert done.code == 2
    assert "other.txt:2: including link.txt makes a cycle" in done.err


@pytest.mark.parametrize(("depth", "code"), [(50, 0), (51, 2)])
def test_depth_limit(strip, depth, code):
    for level in range(1, depth):
        put(f"{level}.txt", f"-r {level + 1}.txt\n" * 2)  # 2**50 paths, unless each file is read once
    put(f"{depth}.txt", "a\n")
    done = strip("-r 1.txt\ntriton\n")
    assert done.code == code
    assert ("50.txt:1: includes are nested deeper than 50" in done.err) == bool(code)


def test_in_place_keeps_links_and_modes(strip):
    real = put("real.txt", LOCK)
    real.chmod(0o640)
    Path("in.txt").symlink_to(real)
    assert strip(None, "--in-place")[:2] == (0, b"")
    assert (real.read_text(), stat.S_IMODE(real.stat().st_mode)) == (STRIPPED, 0o640)
    assert sorted(os.listdir()) == ["in.txt", "real.txt"]


def test_a_disk_that_fills_on_the_second_file_changes_neither(strip, monkeypatch):
    synced = []

    def fsync(descriptor):
        if synced:
            raise OSError(errno.ENOSPC, "No space left on device")
        synced.append(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    put("base.txt", LOCK)
    done = strip("-r base.txt\ntriton\n", "--in-place")
    assert done.code == 2
    assert "No space left" in done.err
    after = {path.name: path.read_text() for path in Path().iterdir()}
    assert after == {"in.txt": "-r base.txt\ntriton\n", "base.txt": LOCK}


def test_a_pipe_as_output_is_written_not_replaced(strip):
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        assert strip(LOCK, "-o", "pipe").code == 0
        assert reader.read() == STRIPPED


def test_keep_installed(strip):
    venv.create("env", symlinks=True)
    site = next(Path("env/lib").glob("*/site-packages"))
    for name, version in [("Triton", "3.8.0+cpu"), ("numpy", "2.3.0"), ("zipp", "3"), ("unlisted", "1+x")]:
        put(site / f"{name}-{version}.dist-info/METADATA", f"Name: {name}\nVersion: {version}\n")
    put(site / "zipp-3.dist-info/direct_url.json", '{"url": "file:///src", "dir_info": {}}')
    (site / "broken-1.dist-info").mkdir()
    put("numpy-9+cwd.dist-info/METADATA", "Name: numpy\nVersion: 9+cwd\n")
    done = strip(LOCK, "--keep-installed", "--python", "env/bin/python", drop=None)
    assert (done.code, done.out) == (0, b"numpy==2.3.0\n")
    assert "triton, unlisted, zipp" in done.err


CPU_WHEEL = "triton-3.8.0+cpu-cp312-abi3-linux_x86_64.whl"
GENERIC_WHEEL = "triton-3.8.0-cp313-cp313-linux_x86_64.whl"
OWN_WHEEL = "tool-1.0-py3-none-any.whl"
INSTALLED_ENTRIES = [
    "triton==3.8.0+cpu ; os_name == 'posix'",
    f"./mirror/{CPU_WHEEL}",
    f"Triton[x] @ https://example.com/{CPU_WHEEL.replace('+', '%2B')}?token=1 ; os_name == 'posix'",
    f"https://example.com/{CPU_WHEEL}#sha256={'ab' * 32}",
    f"./my wheels/{OWN_WHEEL}[x]",
    f"tool @ file://{{cwd}}/my%20wheels/{OWN_WHEEL}",
    "remote @ https://me:s3cret@example.com/download?id=1",
    "-e ./checkout#egg=mine",
]
OTHER_ENTRIES = [
    f"./wheels/{GENERIC_WHEEL}",
    f"https://example.com/{GENERIC_WHEEL} \\\n    {HASH}\n    # via xgrammar",
    f"triton @ https://example.com/{GENERIC_WHEEL}",
    f"${{WHEELS}}/{GENERIC_WHEEL}",
    f"./mirror/{CPU_WHEEL.replace('3.8', '3.7')}",
    f"https://example.com/{CPU_WHEEL}#sha256={'00' * 32}",
    "triton==3.8.0+cu130",
    "triton==${VERSION}+cpu",
    "triton @ git+https://example.com/t.git",
    "triton-3.8.0.tar.gz",
    f"./other/{OWN_WHEEL}",
    "remote @ https://example.com/download?id=2",
    "-e ./fork#egg=mine",
]


def test_keep_installed_keeps_only_entries_for_the_installed_wheel(strip, tmp_path):
    venv.create("env", symlinks=True)
    site = next(Path("env/lib").glob("*/site-packages"))
    for name, version, origin in [
        ("triton", "3.8.0+cpu", {"url": "file:///gone", "archive_info": {"hashes": {"sha256": "ab" * 32}}}),
        ("tool", "1.0", {"url": (tmp_path / "my wheels" / OWN_WHEEL).as_uri(), "archive_info": {}}),
        ("remote", "1.0", {"url": "https://example.com/download?id=1", "archive_info": {}}),
        ("mine", "1.0", {"url": (tmp_path / "checkout").as_uri(), "dir_info": {"editable": True}}),
    ]:
        put(site / f"{name}-{version}.dist-info/METADATA", f"Name: {name}\nVersion: {version}\n")
        put(site / f"{name}-{version}.dist-info/direct_url.json", json.dumps(origin))
    kept = "".join(f"{entry}\n" for entry in INSTALLED_ENTRIES).replace("{cwd}", str(tmp_path))
    options = ["--keep-installed", "--python", "env/bin/python"]
    done = strip(kept + "\n".join(OTHER_ENTRIES), *options, drop=None)
    assert (done.code, done.out.decode()) == (0, kept)
    assert done.err.count("which is the installed one") == len(INSTALLED_ENTRIES)
    assert "example.com" not in done.err
    assert strip(None, *options, "--check", drop=None).code == 1
    assert strip(None, *options, "--include-variants", drop=None).out == b""


@pytest.mark.parametrize(
    "form", ["./wheels/{}", "https://example.com/{}#sha256=00", "triton @ file:///{} ; os_name != ''"]
)
def test_drop_says_when_a_kept_wheel_has_no_local_version(strip, form):
    assert "no local version" not in strip(form.format(CPU_WHEEL)).err
    done = strip(form.format(GENERIC_WHEEL))
    assert done.out.decode() == form.format(GENERIC_WHEEL)
    assert "no local version such as +cpu, so it may be the generic wheel; --include-variants" in done.err
    assert strip(None, "--include-variants").out == b""


def test_a_pylock_file_is_named_and_the_suggested_export_works(strip):
    for name in ("triton", "zipp"):
        make_wheel("wheels", name, "1.0")
    put("pyproject.toml", '[project]\nname = "app"\nversion = "1"\ndependencies = ["triton", "zipp"]\n')

    def uv(*arguments):
        options = [
            "--no-index",
            "--find-links=wheels",
            "--no-cache",
            "--no-config",
            f"--python={sys.executable}",
        ]
        subprocess.run([find_uv_bin(), *arguments, *options], check=True, capture_output=True)

    uv("export", "-o", "pylock.toml")
    refused = strip(Path("pylock.toml").read_bytes())
    assert (refused.code, refused.out) == (2, b"")
    assert "in.txt is in the pylock.toml format" in refused.err
    uv(*refused.err.split("`")[1].split()[1:])
    done = strip(Path("requirements.txt").read_bytes())
    assert (done.code, b"zipp==1.0" in done.out, b"triton" in done.out) == (0, True, False)


def test_the_file_works_alone(tmp_path):
    script = Path(shutil.copy(strip_pins.__file__, tmp_path))
    block = script.read_text().split("# ///")[1].removeprefix(" script").replace("\n# ", "\n")
    assert [name.split(">")[0] for name in tomllib.loads(block)["dependencies"]] == ["packaging"]
    command = [sys.executable, "-I", script, put(tmp_path / "in.txt", LOCK), "--drop", "triton"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == STRIPPED
    with open("/dev/full", "w") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 2
    assert done.stderr.endswith("Fix: use -o FILE.\n")
