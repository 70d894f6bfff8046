"""`--sources auto`: asks the upstream hosts for real files, once, and remembers the answer."""

import threading
import time
from collections.abc import Mapping
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import httpx

from vllm_images import paths, ui
from vllm_images.network import Network
from vllm_tools.build.index import links
from vllm_tools.plan.slices import triton_cpu_url

DEADLINE = 3.0
COSTS = {
    "upstream": "It installs the official CPU wheels and triton-cpu, and compiles nothing.",
    "pypi": "It compiles vLLM's kernels, which takes minutes, and uses PyPI's larger torch. "
    "Without a triton-cpu wheel in --wheelhouse it builds an older release.",
}


def _fetch_start_of_wheel(client: httpx.Client, url: str) -> None:
    """An index may answer while its file host is blocked, and a proxy may answer anything with a login page."""
    if not url.endswith(".whl"):
        page = client.get(url).raise_for_status()
        wheels = [link for name, link in links(str(page.url), page.text).items() if name.endswith(".whl")]
        if not wheels:
            raise httpx.HTTPError("it lists no wheel")
        url = wheels[-1]
    with client.stream("GET", url, headers={"Range": "bytes=0-3"}) as response:
        if next(response.raise_for_status().iter_bytes(2), b"") != b"PK":
            raise httpx.HTTPError("its answer is not a wheel")


def probe(network: Network, urls: list[str]) -> list[str]:
    """What stands in the way of each URL that does not deliver."""
    problems = dict.fromkeys(urls, f"no answer within {DEADLINE:g} s")

    def ask(client: httpx.Client, url: str) -> None:
        try:
            _fetch_start_of_wheel(client, url)
            del problems[url]
        except httpx.HTTPError as error:
            problems[url] = (str(error) or type(error).__name__).splitlines()[0]

    # Daemon threads, because a name lookup cannot be interrupted.
    threads = [threading.Thread(target=partial(ask, network.client(), url), daemon=True) for url in urls]
    end = time.monotonic() + DEADLINE
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0, end - time.monotonic()))
    return [f"{urlsplit(url).netloc}: {problem}" for url, problem in list(problems.items())]


def choose_sources(network: Network, hosts: Mapping[str, str], release: Mapping[str, Any]) -> str:
    memory = paths.state_dir() / "sources"
    if memory.is_file() and (remembered := memory.read_text().strip()) in COSTS:
        ui.say(
            f"Sources: {remembered}, as chosen before. --sources overrides that; delete {memory} to choose again."
        )
        return remembered
    problems = probe(
        network,
        [
            f"{hosts['VLLM_INDEX']}/{release['release']}/cpu/vllm/",
            f"{hosts['TORCH_INDEX']}/torch/",
            triton_cpu_url(release, hosts),
        ],
    )
    chosen = "pypi" if problems else "upstream"
    reason = (
        f"upstream is out of reach ({'; '.join(problems)})"
        if problems
        else "all of its hosts delivered files"
    )
    ui.say(f"Sources: {chosen}, because {reason}.\n{COSTS[chosen]}\nThe choice is kept in {memory}.")
    memory.parent.mkdir(parents=True, exist_ok=True)
    memory.write_text(f"{chosen}\n")
    return chosen
