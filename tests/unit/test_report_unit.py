"""The report, from a small made-up root folder. tests/docker/test_report.py runs it on real images."""

import itertools
import json
import os
import random
from html.parser import HTMLParser
from subprocess import CompletedProcess

import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator

from support.scripted_docker import scripted_docker
from vllm_images.report import collect, page, report, sbom, terminal, treemap
from vllm_images.report.inventory import assemble, take_inventory
from vllm_tools.spec.errors import ToolError

SITE = "opt/venv/lib/python3.13/site-packages"
HOSTILE = '</title><script>alert("x")</script>[bold]&amp;'
ONE, TWO = "1" * 64, "2" * 64
HISTORY = [
    {"CreatedBy": "ENV A=b", "Comment": "", "Size": "0"},
    {"CreatedBy": "RUN |2 A=s3cret B=x y /bin/bash -euo pipefail -c \n make <all> # buildkit", "Size": "70"},
    {"CreatedBy": "RUN |1 A=s3cret fetch https://me:s3cret@example.com/ # buildkit", "Size": "60"},
    {"CreatedBy": "/bin/sh -c #(nop) ADD file:abc in /", "Size": "50"},
    {"CreatedBy": "", "Comment": "Imported from -", "Size": "40"},
]
FILES = {
    "etc/os-release": 'ID=debian\nVERSION_ID="13"\n',
    "var/lib/dpkg/status": (
        "Package: libstdc++6\nStatus: install ok installed\nArchitecture: amd64\nSource: gcc-14 (14.2)\n"
        "Version: 1:14.2-19\nDescription: x\n .\n Package: not-one\n\n"
        "Package: purged\nStatus: deinstall ok config-files\nVersion: 1\n\n"
    ),
    "var/lib/dpkg/info/libstdc++6:amd64.list": "/.\n/lib\n/lib/libstdc++.so.6\n/lib/link\n/lib/removed\n",
    "usr/share/doc/libstdc++6/copyright": "Files: *\nLicense: GPL-3+\n text\n\nLicense: BSD-3-clause\n",
    "usr/lib/libstdc++.so.6": "x" * 7000,
    "opt/data/deep/er/weights": "x" * 3000,
    "proc/kcore": "x" * 99,
    "opt/vllm-images/lock/a.txt": (
        f"# locked\nfoo-bar==1.0+cpu --hash=sha256:{ONE}\nmany==2 --hash=sha256:{ONE} --hash=sha256:{TWO}\n"
        f"inner==3 --hash=sha256:{TWO}\n"
    ),
    f"{SITE}/foo_bar-1.0+cpu.dist-info/METADATA": (
        "Name: Foo_Bar\nVersion: 1.0+cpu\nLicense-Expression: MIT OR Apache-2.0\n"
    ),
    f"{SITE}/foo_bar-1.0+cpu.dist-info/RECORD": (
        'foo/a.py,,\n"foo/b,c.so",,\n\n../../../bin/foo,,\nfoo/inner-3.dist-info/METADATA,,\ngone,,\n'
    ),
    f"{SITE}/foo/a.py": "x" * 10_000,
    f"{SITE}/foo/__pycache__/a.cpython-313.pyc": "x" * 20_000,
    f"{SITE}/foo/b,c.so": "x" * 40_000,
    f"{SITE}/foo/inner-3.dist-info/METADATA": "Name: inner\nVersion: 3\n\n".ljust(1000),
    "opt/venv/bin/foo": "x" * 500,
    f"{SITE}/many-2.dist-info/METADATA": (
        "Name: many\nVersion: 2\nLicense: A long\n text\nClassifier: License :: OSI Approved :: BSD License\n"
    ),
    f"{SITE}/many-2.dist-info/RECORD": "foo/a.py,,\n",
    "usr/lib/python3/dist-packages/foo_bar.egg-info": "Name: foo-bar\nVersion: 1.0+cpu\nLicense: MIT\n",
    f"{SITE}/h-1.dist-info/METADATA": f"Name: {HOSTILE}\x1b[2J\nVersion: <b>\nLicense: (<i> OR\n",
    f"{SITE}/h-1.dist-info/RECORD": "h.bin,,\nbad\0/row,,\n",
    f"{SITE}/h.bin": "x" * 60_000,
    f"{SITE}/damaged-1.dist-info/METADATA": "",
    f"{SITE}/slash-1.dist-info/METADATA": "Name: /\n",
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("root").resolve()
    for name, content in FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    (root / "lib").symlink_to("usr/lib")
    (root / "usr/lib/link").symlink_to("../../opt/data/deep/er/weights")
    os.link(root / "opt/data/deep/er/weights", root / "opt/data/deep/er/same")
    return root


@pytest.fixture(scope="module")
def found(root):
    return json.loads(json.dumps(collect.collect(str(root))).replace(str(root), ""))


@pytest.fixture(scope="module")
def inventory(found):
    return assemble("demo:1", {"Id": "sha256:" + ONE}, HISTORY, found)


def test_each_byte_is_counted_once_for_its_owner(inventory):
    sizes = {item.name: item.size for item in inventory.items}
    assert sizes["Foo_Bar"] == 10_000 + 20_000 + 40_000 + 1000 + 500
    assert (sizes["many"], sizes["inner"], sizes["libstdc++6"], sizes["/opt/data/deep"]) == (0, 0, 7000, 3000)
    assert inventory.file_bytes == sum(len(text) for name, text in FILES.items() if name != "proc/kcore")
    assert [item.name for item in inventory.of_kind("debian")] == ["libstdc++6"]
    assert "inner" not in [item.name for item in inventory.of_kind("python")]


def test_without_sizes_the_same_packages_are_listed(root):
    quick, whole = (collect.collect(str(root), sizes)["packages"] for sizes in (False, True))
    assert quick == [each | {"size": 0} for each in whole]


def test_layers_are_oldest_first_without_arguments_or_logins(inventory):
    assert [(layer.size, layer.command) for layer in inventory.layers] == [
        (40, "Imported from -"),
        (50, "ADD file:abc in /"),
        (60, "RUN fetch https://example.com/"),
        (70, "RUN make <all>"),
    ]


def test_the_sbom_passes_the_schema_and_says_what_is_known(inventory):
    text = sbom.render(inventory)
    validator = JsonStrictValidator(SchemaVersion.V1_6)
    assert validator.validate_str(text) is None
    assert validator.validate_str(text.replace(f'"content": "{ONE}"', '"content": "short"')) is not None

    components = {component["name"]: component for component in json.loads(text)["components"]}
    assert components["Foo_Bar"]["purl"] == "pkg:pypi/foo-bar@1.0%2Bcpu"
    assert components["libstdc++6"]["purl"] == (
        "pkg:deb/debian/libstdc%2B%2B6@1:14.2-19?arch=amd64&distro=debian-13&upstream=gcc-14"
    )
    assert components["debian"]["type"] == "operating-system"
    assert {"damaged", "/", "inner"} <= components.keys()
    hashes = {name: component["hashes"] for name, component in components.items() if "hashes" in component}
    assert hashes == {name: [{"alg": "SHA-256", "content": ONE}] for name in ("Foo_Bar", "inner")}
    assert components["Foo_Bar"]["licenses"] == [{"expression": "MIT OR Apache-2.0"}]
    assert components["foo-bar"]["licenses"] == [{"license": {"id": "MIT"}}]
    assert components["many"]["licenses"] == [{"license": {"name": "BSD License"}}]
    assert components["libstdc++6"]["licenses"] == [
        {"license": {"id": "BSD-3-Clause"}},
        {"license": {"name": "GPL-3+"}},
    ]


def test_names_stay_text_on_the_page(inventory):
    tags, texts = [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(page.render(inventory))
    assert not {"script", "b", "i", "all", "link", "img"} & {tag for tag, _ in tags}
    assert all(attributes.get("href", "#")[0] == "#" and "src" not in attributes for _, attributes in tags)
    assert f"{HOSTILE}\ufffd[2J" in texts
    areas = [float(box["width"]) * float(box["height"]) for tag, box in tags if tag == "rect"]
    assert areas[0] / sum(areas) == pytest.approx(71_500 / inventory.file_bytes, rel=0.01)


def test_names_stay_text_in_the_terminal(inventory, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    terminal.show(inventory)
    out = capsys.readouterr().out
    assert HOSTILE in out
    assert "\x1b[2J" not in out
    assert "Debian packages: 7.0 kB" in out


@pytest.mark.parametrize("seed", range(10))
def test_treemap_boxes_are_proportional_and_fill_the_space(seed):
    chance = random.Random(seed)
    sizes = sorted((int(10 ** chance.uniform(0, 9)) for _ in range(chance.randint(1, 40))), reverse=True)
    boxes = treemap.layout(sizes, treemap.Box(10, 20, 300, 200))
    shares = [box.width * box.height / 60_000 for box in boxes]
    assert shares == pytest.approx([size / sum(sizes) for size in sizes], rel=1e-3)
    edges = [(x, y, x + width - 1e-6, y + height - 1e-6) for x, y, width, height in boxes]
    assert all(left >= 10 and top >= 20 and right <= 310 and low <= 220 for left, top, right, low in edges)
    for a, b in itertools.combinations(edges, 2):
        assert a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1]


class FakeEngine:
    """Answers each `docker run` with the next of `answers`: (exit code, stdout, stderr) or an exception."""

    def __init__(self, *answers):
        self.answers = list(answers)
        self.calls = []

    def inspect_image(self, name):
        return {"Id": "sha256:" + ONE, "Architecture": "arm64", "Config": {}} if name != "absent" else None

    def run(self, *args, **options):
        self.calls.append(args)
        answer = self.answers.pop(0) if args[0] == "run" else (0, "\n".join(map(json.dumps, HISTORY)), "")
        if isinstance(answer, BaseException):
            raise answer
        return CompletedProcess(args, *answer)


NOT_FOUND = (127, "", "executable file not found in $PATH")


def test_report_tries_the_next_interpreter_and_writes_its_files(found, tmp_path):
    engine = FakeEngine((2, "", "Unknown option: -I"), (0, json.dumps(found), ""))
    report(engine, "example.com:5000/a/b:1", tmp_path / "new folder")
    written = sorted(path.name for path in (tmp_path / "new folder").iterdir())
    assert written == [
        f"example.com-5000-a-b-1.{ending}" for ending in ("cdx.json", "html", "provenance.json")
    ]
    *_, last_run = (call for call in engine.calls if call[0] == "run")
    assert {"--network=none", "--read-only", "--pull=never", "--entrypoint=python"} <= set(last_run)


def test_missing_system_packages_are_said_everywhere(found, tmp_path, capsys):
    python_only = found | {"packages": [p for p in found["packages"] if p["kind"] == "python"], "distro": ""}
    report(FakeEngine((0, json.dumps(python_only), "")), "a", tmp_path)
    for text in (
        capsys.readouterr().err,
        (tmp_path / "a.html").read_text(),
        (tmp_path / "a.cdx.json").read_text(),
    ):
        assert "no dpkg database" in text


@pytest.mark.parametrize(
    ("image", "answers", "message"),
    [
        ("absent", [], "no image named absent"),
        ("a", [NOT_FOUND] * 3, "python3: not on the image's PATH"),
        ("a", [(1, "", "exec /usr/bin/python: exec format error")], "built for arm64"),
        (
            "a",
            [NOT_FOUND, (1, "", "Traceback\nSyntaxError: x"), NOT_FOUND],
            "python: SyntaxE",
        ),
        ("a", [(125, "", "docker: disk full\nSee --help")] * 3, "could not start a: docker: disk full"),
        ("a", [(127, "", "error while loading shared libraries: libpython")] * 3, "libraries: libpython"),
        ("a", [(0, "hello", "")] * 3, "status 0 and no result"),
    ],
)
def test_what_cannot_be_reported_is_said(tmp_path, image, answers, message):
    with pytest.raises(ToolError, match=message):
        report(FakeEngine(*answers), image, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_output_folder_that_is_a_file(found, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ToolError, match="Cannot write"):
        report(FakeEngine((0, json.dumps(found), "")), "a", tmp_path / "file")


def test_an_interrupt_removes_the_container(tmp_path):
    engine = FakeEngine(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        report(engine, "a", tmp_path)
    started, removed = engine.calls[-2:]
    assert removed[0] == "rm"
    assert f"--name={removed[-1]}" in started


@pytest.mark.parametrize(
    ("history", "sizes"), [({"CreatedBy": "RUN a", "size": 7}, [7]), ((1, "error during connect: EOF"), [])]
)
def test_podmans_history_is_read_or_reported_as_missing(found, tmp_path, history, sizes):
    answers = {"image inspect": [{"Id": ONE}], "history": history, "run": found}
    taken = take_inventory(scripted_docker(tmp_path, answers), "a")
    assert [layer.size for layer in taken.layers] == sizes
    assert any("layers are not listed" in gap for gap in taken.gaps) == (not sizes)


def test_the_sbom_names_the_source_package_for_trivy(inventory):
    (package,) = (
        each for each in json.loads(sbom.render(inventory))["components"] if each["name"] == "libstdc++6"
    )
    properties = {
        each["name"].removeprefix("aquasecurity:trivy:"): each["value"] for each in package["properties"]
    }
    assert (properties["SrcName"], properties["SrcVersion"]) == ("gcc-14", "14.2")
