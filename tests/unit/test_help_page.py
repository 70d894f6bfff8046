"""`--help` describes each parameter, and puts those of `build` in groups."""

import pytest
from typer.testing import CliRunner

from support.programs import COMMANDS, flags_of
from vllm_images.cli import app


@pytest.mark.parametrize("program", COMMANDS)
def test_every_parameter_is_described_and_shown_in_full(program):
    assert [each.name for each in COMMANDS[program].params if not each.help] == []
    done = CliRunner().invoke(app, [*program.split()[1:], "--help"], env={"COLUMNS": "80"})
    assert [flag for flag in flags_of(program) if flag not in done.output] == []


def test_every_option_of_build_has_a_group():
    options = (each for each in COMMANDS["vllm-images build"].params if each.param_type_name == "option")
    assert [each.name for each in options if not each.rich_help_panel] == []
