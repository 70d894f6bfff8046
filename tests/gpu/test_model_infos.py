"""The answers about models that the build worked out with no GPU are those that vLLM finds with one."""

import json
import os
import subprocess
import sys
from pathlib import Path

from vllm_tools.image.start.main import MODEL_INFOS

INSPECT = """
import contextlib
from vllm.model_executor.models import registry
registry._run_in_subprocess = lambda function: function()
for model in registry.ModelRegistry.models.values():
    with contextlib.suppress(Exception):
        model.inspect_model_cls()
"""


def answers(folder):
    return {path.name: json.loads(path.read_text()) for path in Path(folder).glob("*.json")}


def test_the_shipped_answers_hold_on_a_gpu(tmp_path):
    subprocess.run(
        [sys.executable, "-c", INSPECT], env=os.environ | {"VLLM_CACHE_ROOT": str(tmp_path)}, check=True
    )
    shipped, fresh = answers(MODEL_INFOS), answers(tmp_path / "modelinfos")
    both = shipped.keys() & fresh.keys()
    print(f"{len(shipped)} shipped, {len(fresh)} fresh, {len(both)} compared")
    assert len(both) > 200
    assert [name for name in both if shipped[name] != fresh[name]] == []
