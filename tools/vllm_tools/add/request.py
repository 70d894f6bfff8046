"""What the user asked for."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import strip_pins
from vllm_tools.errors import ToolError

HASH = re.compile(r"--hash[=\s]+(\w+:\w+)")
COMMENT = re.compile(r"(^|\s)#.*")


class Request(NamedTuple):
    requirements: list[str]
    files: list[Path]

    def hashes(self) -> dict[str, set[str]]:
        """The hashes in the user's files, by package. uv's resolver reads past them."""
        found: dict[str, set[str]] = defaultdict(set)
        try:
            sources = [source for file in self.files for source in strip_pins.read_all(file).values()]
        except strip_pins.Refusal as refusal:
            cause, _, fix = str(refusal).partition("\nFix: ")
            raise ToolError(cause, fix) from None
        for source in sources:
            for entry in source.entries:
                text = COMMENT.sub("", source.text[entry.start : entry.end])
                if entry.name and (hashes := HASH.findall(text)):
                    found[entry.name].update(digest.lower() for digest in hashes)
        return found
