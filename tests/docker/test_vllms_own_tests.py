"""vLLM's own tests pass in vllm-test. The selection is the one in the docs."""

import re
import shlex

import pytest

from support.manual import documented


def passed(containers, image, command):
    result = containers.run(image, command, timeout=1200, shm_size="1g")
    assert result.code == 0, result.output[-4000:]
    return int(re.findall(r"(\d+) passed", result.stdout)[-1])


@pytest.mark.cpu
@pytest.mark.slow
@documented(r"docker run .* vllm-test:cpu pytest")
def test_the_documented_selection_passes(test_image, containers, command):
    assert passed(containers, test_image, shlex.split(command.partition(" vllm-test:cpu ")[2])) >= 150


def test_tests_that_need_no_gpu_pass(test_image, containers):
    assert passed(containers, test_image, ["pytest", "-q", "tests/tokenizers_/test_deepseek_v4.py"]) >= 40
