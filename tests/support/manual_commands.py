"""What runs each command in the manual's code blocks. A command that no pattern here matches fails the tests.

A pattern is matched from the start of the command, after any `NAME=value` and `.venv/bin/`.
"""

import re

import pytest

from support import manual

UNIT, DOCKER = "unit/test_docs_commands.py", "docker/test_manual.py"

# These tests get the page's own text, through `documented` or `commands_of`.
RUN_BY = {
    f"{UNIT}::test_the_command_line_is_accepted": r"vllm-images (serve|doctor|lock|fetch|report)\b",
    f"{UNIT}::test_a_build_is_planned": r"vllm-images build\b",
    f"{UNIT}::test_make_has_a_recipe": r"make\b",
    f"{UNIT}::test_a_benchmark_has_its_options": r"python3? (-m )?benchmarks[/.]",
    f"{UNIT}::test_stripping_and_installing": r"python tools/strip_pins.py |uv pip install .*stripped",
    f"{DOCKER}::test_docker_accepts_the_options": r"docker (build|compose) ",
    f"{DOCKER}::test_bake_resolves_the_targets": r"docker buildx bake\b",
    f"{DOCKER}::test_a_server_passes_its_start_up_checks": r"docker run .* vllm-openai:cpu \w+/",
    f"{DOCKER}::test_the_gate_passes": r"docker run .*vllm-gate vllm-openai:cpu",
    f"{DOCKER}::test_a_waived_file_is_a_warning": r"FROM .*\nENV GATE_WAIVE",
    f"{DOCKER}::test_the_dev_shell_starts_in_the_checkout": r"docker run .* vllm-dev:cpu$",
    "docker/test_vllms_own_tests.py::test_the_documented_selection_passes": r"docker run .* vllm-test:cpu pytest",
}

# These take too long to run twice. The test does the same with inputs of its own.
COVERED_BY = {
    "docker/test_additions.py::test_a_plugin_is_added_in_a_derived_image": r"FROM .*vllm-add .*-r ",
    "docker/test_additions.py::test_the_ca_and_credentials_come_from_secrets": r"FROM .*id=netrc vllm-add",
    "docker/test_compose.py::test_up_downloads_serves_and_stops": r"docker compose .* up\b",
    "docker/test_doctor.py::test_someone_elses_image_is_examined_and_left_no_trace": r"vllm-images doctor \S+$",
    "docker/test_doctor.py::test_the_image_is_healthy_for_any_user_on_a_read_only_root": r"docker exec \S+ vllm-doctor",
    "docker/test_offline.py::test_a_damaged_file_is_named_and_fetch_resumes_it": r"vllm-images fetch ",
    "docker/test_report.py::test_the_report_agrees_with_the_image": r"vllm-images report ",
    "docker/test_serve_command.py::test_a_signal_stops_a_server_that_had_the_hosts_settings": r"vllm-images serve",
    "docker/test_stand_in_builds.py::test_plain_docker_build_gives_the_upstream_wheels": r"docker build -f docker/",
    "network/test_lock_index.py::test_a_release_that_ships_no_locks": r"vllm-images lock \S+$",
    "unit/test_add.py::test_replacing_torch_is_refused_with_the_chain_at_fault": r"vllm-add app$",
    "unit/test_lock_command.py::test_a_checkout_saved_on_windows_is_laid_over_the_release": r".* lock .*--source",
    "unit/test_lock_command.py::test_upgrade_moves_only_the_named_pins": r".* lock .*--upgrade-package",
}

NOT_RUN = {
    "needs a GPU": r"docker run .*--gpus |vllm-images doctor .*--gpu",
    "needs a cluster": r"kubectl ",
    "needs a registry with a login": r"docker login ",
    "downloads FFmpeg and its libraries from Debian": r"FROM .*apt-get install .*ffmpeg",
}

COMMANDS = list(dict.fromkeys(line for page in manual.PAGES for line in manual.commands(manual.read(page))))


def bare(command):
    return re.sub(r"^(\w+=\S* )*(\.venv/bin/)?", "", command)


def matching(pattern, commands=COMMANDS):
    return [command for command in commands if re.match(pattern, bare(command), re.DOTALL)]


def commands_of(test):
    (pattern,) = (pattern for name, pattern in RUN_BY.items() if name.endswith(f"::{test.__name__}"))
    return matching(pattern)


def documented(test):
    """Runs the test once for each of its commands."""
    return pytest.mark.parametrize("command", commands_of(test))(test)
