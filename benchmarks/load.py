"""Load a running server with concurrent streaming clients, and watch its container's memory.

    python benchmarks/load.py CONTAINER [--url http://127.0.0.1:8000] [--clients 32] [--seconds 300]

Exits with 1 if a request failed or memory grew.
"""

import argparse
import asyncio
import itertools
import json
import statistics
import sys
import time
from dataclasses import dataclass, field

import httpx

from vllm_images import engine
from vllm_tools.spec.errors import ToolError

MIB = 1 << 20
# Allocators and the KV cache take their pages during the first part of a run, so growth is the
# difference between the last quarter and the one before it.
ALLOWED_GROWTH = 0.01
# Page cache is left out: it comes and goes with the host's needs. The first file is cgroup v2's.
READ_MEMORY = "cat /sys/fs/cgroup/memory.stat 2>/dev/null || cat /sys/fs/cgroup/memory/memory.stat"


@dataclass
class Results:
    latencies: list[float] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    memory: list[int] = field(default_factory=list)
    tokens: int = 0


def memory_in_use(docker: engine.Engine, container: str) -> int:
    text = docker.run("exec", container, "sh", "-c", READ_MEMORY).stdout
    stat = {name: int(value) for name, value in map(str.split, text.splitlines())}
    return stat.get("anon", stat.get("rss", 0)) + stat.get("shmem", 0)


async def ask(http: httpx.AsyncClient, model: str, number: int, max_tokens: int) -> int:
    """Stream one answer to its end, and return its number of tokens."""
    request = {
        "model": model,
        "messages": [{"role": "user", "content": f"Story {number}: write about a lighthouse."}],
        "max_tokens": max_tokens,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    async with http.stream("POST", "/v1/chat/completions", json=request) as response:
        response.raise_for_status()
        events = [line.removeprefix("data: ") async for line in response.aiter_lines() if line]
    usage = json.loads(events[-2]).get("usage") if events[1:] and events[-1] == "[DONE]" else None
    if not usage:
        raise ValueError(f"the stream ended with {events[-2:]}")
    return int(usage["completion_tokens"])


async def load(options: argparse.Namespace) -> Results:
    docker, results, numbers = engine.connect(), Results(), itertools.count()
    limits = httpx.Limits(max_connections=None)
    async with httpx.AsyncClient(base_url=options.url, timeout=300, limits=limits, trust_env=False) as http:
        model = (await http.get("/v1/models")).raise_for_status().json()["data"][0]["id"]
        deadline = time.monotonic() + options.seconds

        async def client() -> None:
            while (began := time.monotonic()) < deadline:
                try:
                    tokens = await ask(http, model, next(numbers), options.max_tokens)
                except (httpx.HTTPError, ValueError) as error:
                    results.failures.append(repr(error))
                    await asyncio.sleep(1)
                else:
                    results.tokens += tokens
                    results.latencies.append(time.monotonic() - began)

        async def watch() -> None:
            while time.monotonic() < deadline or len(results.memory) < 4:
                results.memory.append(await asyncio.to_thread(memory_in_use, docker, options.container))
                await asyncio.sleep(min(5, options.seconds / 8))

        await asyncio.gather(watch(), *(client() for _ in range(options.clients)))
    return results


def report(results: Results, seconds: float) -> bool:
    count = len(results.memory)
    quarters = [statistics.median(results.memory[count * n // 4 : count * (n + 1) // 4]) for n in range(4)]
    growth = quarters[3] / quarters[2] - 1
    print(f"requests    {len(results.latencies)} answered, {len(results.failures)} failed in {seconds:.0f} s")
    print(f"throughput  {results.tokens / seconds:.1f} generated tokens/s")
    if results.latencies:
        median, worst = statistics.median(results.latencies), max(results.latencies)
        print(f"latency     median {median:.1f} s, worst {worst:.1f} s")
    print(f"memory      {', '.join(f'{size / MIB:.0f}' for size in quarters)} MiB by quarter", end="; ")
    print(f"peak {max(results.memory) / MIB:.0f} MiB; last quarter {growth:+.2%}")
    for failure in sorted(set(results.failures)):
        print(f"failure     {failure}")
    return not results.failures and growth <= ALLOWED_GROWTH


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("container", help="the server's container, started with a memory limit")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--max-tokens", type=int, default=32)
    options = parser.parse_args()
    began = time.monotonic()
    try:
        results = asyncio.run(load(options))
    except httpx.HTTPError as error:
        sys.exit(f"No server answers at {options.url}: {error}. Wait until it is healthy, or pass --url.")
    except ToolError as error:
        sys.exit(f"Cannot read the memory of {options.container}: {error}")
    sys.exit(0 if report(results, time.monotonic() - began) else 1)


if __name__ == "__main__":
    main()
