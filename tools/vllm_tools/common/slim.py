"""Applies the rules of requirements/slim/ to newly installed distributions, keeping their RECORD true."""

import fnmatch
import subprocess

from vllm_tools.common.record import Record


def slim(record: Record, rules: list[tuple[str, str]]) -> None:
    """Each rule is an action, `remove` or `strip`, and a pattern for paths in the RECORD."""
    for action, pattern in rules:
        matches = fnmatch.filter(record.rows, pattern)
        print(f"{record.name}: {action} {pattern}: {len(matches)} files")
        for name in matches:
            if action == "remove":
                record.remove(name)
            else:
                subprocess.run(["strip", "--strip-debug", record.site / name], check=True)
                record.update(name)
    if rules:
        record.save()
