"""The command's own downloads: retried when the failure may pass, resumed, and kept only when intact."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import httpx

from vllm_images.network import explain
from vllm_tools.build.index import Transient, damage, failure, retrying

T = TypeVar("T")


def _attempts(url: str, request: Callable[[], T]) -> T:
    def attempt() -> T:
        try:
            return request()
        except httpx.HTTPStatusError as error:
            raise failure(explain(url, error), error.response.status_code, error.response.headers) from error
        except httpx.HTTPError as error:
            raise failure(explain(url, error)) from error

    return retrying(attempt)


def page(client: httpx.Client, url: str, accept: str = "text/html") -> httpx.Response:
    return _attempts(url, lambda: client.get(url, headers={"Accept": accept}).raise_for_status())


def save(client: httpx.Client, url: str, target: Path) -> None:
    """`url` may end with the hash that the file must have. What has arrived so far is kept in TARGET.part."""
    part = target.with_name(f"{target.name}.part")

    def request() -> None:
        have = part.stat().st_size if part.exists() else 0
        headers = {"Range": f"bytes={have}-", "Accept-Encoding": "identity"}
        with client.stream("GET", url, headers=headers) as response:
            if response.status_code != httpx.codes.REQUESTED_RANGE_NOT_SATISFIABLE:
                resumed = response.raise_for_status().status_code == httpx.codes.PARTIAL_CONTENT
                with part.open("ab" if resumed else "wb") as file:
                    file.writelines(response.iter_bytes())
        if error := damage(part, url):
            part.unlink()
            raise Transient(error)

    _attempts(url.partition("#")[0], request)
    part.replace(target)
