"""vLLM's own tests pass in vllm-test. The selection is the one in the docs."""

import re
import shlex

import pytest

from vllm_images.paths import CONTEXT


def documented_command():
    page = (CONTEXT / "docs/vllm-test-and-dev.md").read_text()
    return shlex.split(re.search(r"vllm-test:cpu (pytest[^`]*)", page)[1].replace("\\\n", " "))


def passed(containers, image, command):
    result = containers.run(image, command, timeout=1200, shm_size="1g")
    assert result.code == 0, result.output[-4000:]
    return int(re.findall(r"(\d+) passed", result.stdout)[-1])


@pytest.mark.cpu
def test_the_documented_selection_passes(test_image, containers):
    assert passed(containers, test_image, documented_command()) >= 200


@pytest.mark.cuda
def test_tests_that_need_no_gpu_pass(test_image, containers):
    assert passed(containers, test_image, ["pytest", "-q", "tests/tokenizers_/test_deepseek_v4.py"]) >= 40
