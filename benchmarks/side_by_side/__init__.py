"""`make bench`: our images beside a plain baseline, in one run. docs/figures.md has the method."""
