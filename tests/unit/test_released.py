"""Nothing that the released manual shows has gone. tests/docker/test_released.py checks what needs an engine."""

from released import interface, names
from vllm_images.paths import CONTEXT


def test_every_flag_target_argument_context_secret_and_label_is_still_there():
    assert names("names.txt") - interface.without_engine(CONTEXT) == set()
