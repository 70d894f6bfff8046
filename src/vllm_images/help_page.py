"""The layout of `--help`: the arguments, and then the options in groups by purpose."""

from typing import Any

from typer.core import TyperCommand

# A flag has the same group in every command. The page follows the order of this table.
GROUPS = {
    "Which image": ("--file", "--device", "--target", "--release", "--sources", "--platform", "--image"),
    "Packages": ("--extra", "--with", "--apt", "--wheelhouse", "--refresh"),
    "The model in the image": ("--model", "--model-include"),
    "Your own vLLM": ("--patch", "--source", "--compile-kernels"),
    "CPU images": ("--cpu-isa", "--onednn"),
    "CUDA images": (
        "--gpu",
        "--cuda-compat",
        "--cutlass",
        "--flashinfer-kernels",
        "--override-triton-kernels",
    ),
    "The result": ("--tag", "--label", "--user", "--push", "--output"),
    "How the build runs": (
        "--offline",
        "--builder",
        "--cache-from",
        "--cache-to",
        "--no-cache",
        "--verbose",
        "--print",
    ),
    "Where the server listens": ("--host", "--port"),
    "Upgrading and checking": ("--upgrade-package", "--upgrade", "--markdown", "--check"),
}
UNGROUPED = "Other options"
LONGEST_PLAIN_LIST = 5
"""A command with no more options than this, --help included, shows them as one list."""


def sections(flags: list[str]) -> dict[str, list[str]]:
    """One command's flags under their headings."""
    if len(flags) <= LONGEST_PLAIN_LIST:
        return {"Options": flags}
    found = {heading: [flag for flag in group if flag in flags] for heading, group in GROUPS.items()}
    found[UNGROUPED] = [flag for flag in flags if not any(flag in group for group in GROUPS.values())]
    return {heading: members for heading, members in found.items() if members}


# The context and the formatter are click's, which newer releases of typer hold as a private copy.
class GroupedCommand(TyperCommand):
    def _parameters(self, ctx: Any, kind: str) -> list[Any]:
        return [each for each in self.get_params(ctx) if each.param_type_name == kind]

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """Each argument's placeholder as it is declared. typer would put more brackets around it."""
        return ["[OPTIONS]", *(argument.metavar for argument in self._parameters(ctx, "argument"))]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        arguments = [(each.metavar, each.help or "") for each in self._parameters(ctx, "argument")]
        options = {each.opts[0]: each.get_help_record(ctx) for each in self._parameters(ctx, "option")}
        grouped = {
            heading: [options[flag] for flag in flags] for heading, flags in sections([*options]).items()
        }
        page = {"Arguments": arguments, **grouped}
        # The formatter aligns each section alone, so the names are padded to one width.
        width = max(len(name) for rows in page.values() for name, _ in rows)
        for heading, rows in page.items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl([(name.ljust(width), text) for name, text in rows])
