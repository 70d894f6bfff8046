"""`vllm-images report` on real images, and its page in a real browser."""

import html
import json
import re
import shutil
import subprocess

import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator

from vllm_images.report import report
from vllm_tools.spec.errors import ToolError

# The same facts by other means: importlib, dpkg-query and du.
SECOND_OPINION = """
import glob, json, subprocess, sysconfig
from importlib.metadata import distributions

def output(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout

dpkg = output("dpkg-query", "-Wf", "${Package} ${Version}\\n")
site = sysconfig.get_path("purelib")
print(json.dumps({
    "python": sorted([d.name, d.version] for d in distributions(path=[site])),
    "debian": sorted(line.split() for line in dpkg.splitlines()),
    "site": site,
    "site_bytes": int(output("du", "-sb", site).split()[0]),
    "lock": [line.split() for path in glob.glob("/opt/vllm-images/lock/*.txt") for line in open(path)],
}))
"""
HOSTILE = (
    "</title></text></td><img src=x onerror=document.title='owned'><script>document.title='owned'</script>"
)


def only(folder, pattern):
    (path,) = folder.glob(pattern)
    return path


def valid_components(folder):
    text = only(folder, "*.cdx.json").read_text(encoding="utf-8")
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(text) is None
    return json.loads(text)["components"]


def fact(component, name):
    return next(
        (p["value"] for p in component.get("properties", []) if p["name"] == f"vllm-images:{name}"), None
    )


def test_the_report_agrees_with_the_image(engine, containers, image, tmp_path, capsys):
    report(engine, image, tmp_path)
    components = valid_components(tmp_path)
    asked = containers.python(image, SECOND_OPINION)
    assert asked.code == 0, asked.output
    truth = json.loads(asked.stdout)

    python = [c for c in components if fact(c, "location") == truth["site"]]
    debian = [c for c in components if c.get("purl", "").startswith("pkg:deb/debian/")]
    assert sorted([c["name"], c["version"]] for c in python) == truth["python"]
    assert sorted([c["name"], c["version"]] for c in debian) == truth["debian"]
    assert sum(int(fact(c, "size")) for c in python) == pytest.approx(truth["site_bytes"], rel=0.03)
    pins = [words for words in truth["lock"] if words and not words[0].startswith("#")]
    single = {words[1].removeprefix("--hash=sha256:") for words in pins if len(words) == 2}
    assert {c["hashes"][0]["content"] for c in python} == single
    assert all(c["hashes"] for c in components if c.get("purl", "").startswith("pkg:pypi/"))
    assert all(c["licenses"] for c in debian)
    assert any(
        c.get("purl", "").startswith("pkg:cargo/") and fact(c, "bundled-in") == "tokenizers"
        for c in components
    )
    assert next(c for c in python if c["name"] == "vllm")["licenses"] == [{"license": {"id": "Apache-2.0"}}]

    shown = capsys.readouterr().out
    assert all(word in shown for word in ("Layers of", "Python packages", "torch", "Debian packages"))


@pytest.mark.cpu
def test_an_image_without_python_is_refused(engine, containers, image, tmp_path):
    empty = containers.derive(image, "FROM scratch\nCOPY note /", {"note": "no Python here"})
    with pytest.raises(ToolError, match="python3: not on the image's PATH"):
        report(engine, empty, tmp_path)
    assert engine.run("ps", "--all", "--quiet", f"--filter=ancestor={empty}").stdout == ""


@pytest.mark.slow
@pytest.mark.cpu
def test_a_hostile_name_stays_text_in_a_browser(engine, containers, image, tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH (Debian: apt-get install chromium)")
    files = {
        "site/h-1.dist-info/METADATA": f"Name: {HOSTILE}\nVersion: 1\nLicense: <iframe>\n",
        "site/h-1.dist-info/RECORD": "h.bin,,\n",
        "site/h.bin": bytes(30_000_000),  # large enough for a box of its own
    }
    planted = containers.derive(image, "COPY site /opt/planted", files)
    report(engine, planted, tmp_path)
    assert HOSTILE in [component["name"] for component in valid_components(tmp_path)]

    # Root needs --no-sandbox. No name resolves, so the browser calls nobody.
    flags = ["--headless", "--no-sandbox", "--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server"]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", "--enable-logging=stderr", "--dump-dom"]
    address = only(tmp_path, "*.html").as_uri()
    browser = subprocess.run(
        [chromium, *flags, address], capture_output=True, text=True, timeout=120, check=True
    )

    as_text = html.escape(HOSTILE, quote=False)
    assert f"<title>Inside {planted}</title>" in browser.stdout
    assert f"<td>{as_text}</td>" in browser.stdout
    assert f"<title>{as_text} 1: 30.0 MB</title><rect" in browser.stdout
    assert not re.search(r"<(img|script|iframe)", browser.stdout)
    assert "CONSOLE" not in browser.stderr  # a blocked script or load, or a bad SVG attribute
