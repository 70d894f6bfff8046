"""`--sources auto`: asks the upstream hosts for real files, and remembers an answer that is likely to last."""

import threading
import time
from collections.abc import Mapping
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import httpx

from vllm_images import paths, state, ui
from vllm_images.network import Network
from vllm_tools.common.download import links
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


def _is_temporary(error: httpx.HTTPError) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.is_server_error or error.response.status_code in (408, 429)
    return isinstance(error, httpx.TimeoutException)


def probe(network: Network, urls: list[str]) -> tuple[list[str], bool]:
    """What stands in the way of each URL that does not deliver, and whether asking again may change that."""
    problems: dict[str, httpx.HTTPError] = dict.fromkeys(
        urls, httpx.TimeoutException(f"no answer within {DEADLINE:g} s")
    )

    def ask(client: httpx.Client, url: str) -> None:
        try:
            _fetch_start_of_wheel(client, url)
            del problems[url]
        except httpx.HTTPError as error:
            problems[url] = error

    # Daemon threads, because a name lookup cannot be interrupted.
    threads = [threading.Thread(target=partial(ask, network.client(), url), daemon=True) for url in urls]
    end = time.monotonic() + DEADLINE
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0, end - time.monotonic()))
    found = dict(problems)
    reasons = [
        f"{urlsplit(url).netloc}: {(str(error) or type(error).__name__).splitlines()[0]}"
        for url, error in found.items()
    ]
    return reasons, bool(found) and all(map(_is_temporary, found.values()))


def choose_sources(
    network: Network, hosts: Mapping[str, str], release: Mapping[str, Any], remember: bool = True
) -> str:
    memory = paths.state_dir() / "sources"
    if remembered := state.recall(memory.name, "|".join(COSTS)):
        ui.say(
            f"Sources: {remembered}, as chosen before. --sources overrides that; delete {memory} to choose again."
        )
        return remembered
    problems, temporary = probe(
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
    ui.say(f"Sources: {chosen}, because {reason}.\n{COSTS[chosen]}")
    if temporary:
        ui.say("That may be temporary, so the next build asks again. --sources pypi skips the question.")
    elif remember:
        state.remember(memory.name, f"{chosen}\n")
        ui.say(f"The choice is kept in {memory}.")
    return chosen
