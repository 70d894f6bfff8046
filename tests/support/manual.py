"""Reads the manual: its pages, and the code in them."""

import re

from vllm_images.paths import CONTEXT

PAGES = {path.name: path for path in [CONTEXT / "README.md", *sorted(CONTEXT.glob("docs/*.md"))]}
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
# A synopsis and a program's output go in a `text` block.
NOT_COMMANDS = ("json", "mermaid", "text")

# Other programs' names that the manual uses with no command in front. tests/docker/test_manual.py asks
# Docker and vLLM whether they have theirs.
DOCKER_FLAGS = """
    --build-arg --build-context --cpuset-cpus --gpus --init --memory --network --no-healthcheck --progress
    --publish --secret --shm-size --stop-timeout --tmpfs --user
""".split()  # noqa: SIM905
VLLM_FLAGS = """
    --config --dtype --enforce-eager --gpu-memory-utilization --grpc --headless --host --kv-cache-memory-bytes
    --master-addr --max-model-len --nnodes --node-rank --pipeline-parallel-size --port --shutdown-timeout
    --ssl-cert-reqs --ssl-certfile --uds
""".split()  # noqa: SIM905
PIP_FLAGS = ["--hash", "--no-deps", "--pre", "--require-hashes"]
VLLM_VARIABLES = ["VLLM_CUDA_COMPATIBILITY_PATH", "VLLM_NCCL_SO_PATH", "VLLM_USE_FLASHINFER_SAMPLER"]


def read(page):
    return PAGES[page].read_text()


def _lines(block):
    """With continuations joined, and no comments."""
    joined = re.sub(r" *\\\n *| *\n +(?=\[)", " ", block)
    return [line for raw in joined.splitlines() if (line := re.sub(r"(^| )#.*", "", raw).strip())]


def commands(text):
    """The commands in the code blocks. A Dockerfile counts as one."""
    found = []
    for language, block in FENCE.findall(text):
        if language == "dockerfile":
            found.append("\n".join(_lines(block)))
        elif language == "console":
            found += [line[2:] for line in _lines(block) if line.startswith("$ ")]
        elif language not in NOT_COMMANDS:
            found += _lines(block)
    return found


def spans(text):
    """The code within sentences and tables."""
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", FENCE.sub("", text))]


def code(text):
    """Every span, command and synopsis, one a line."""
    synopses = [line for kind, block in FENCE.findall(text) if kind == "text" for line in _lines(block)]
    return "\n".join([*spans(text), *commands(text), *synopses])


def column(text, heading):
    """The cells under a heading, in every table that has it."""
    cells = []
    for table in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE):
        headings, _, *rows = ([cell.strip() for cell in row.split("|")] for row in table.splitlines())
        if heading in headings:
            cells += [row[headings.index(heading)] for row in rows]
    return "\n".join(cells)


def flags(text):
    return set(re.findall(r"(?<![\w-])(--[a-z][\w-]*|-[a-z]\b)", text))
