"""Fills vLLM's model-inspection cache for every architecture.

On a first start vLLM imports itself once more, in a child process, only to learn what the model's class supports.
The answers depend on the image alone, so they are worked out once, by vLLM's own code. An architecture
that is missing here is inspected at run time, as usual.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

from vllm_tools.steps import OUT, STEP, read_slice

_PORTABLE = "vllm.model_executor.models."


def inspect_all() -> list[str]:
    """Return the architectures that could not be inspected, such as those that need an optional package."""
    from vllm.model_executor.models import registry
    from vllm.platforms import current_platform

    if not hasattr(registry, "_run_in_subprocess"):
        raise SystemExit("note: this vLLM inspects models in an unknown way, so that is left for run time")
    # The child process keeps CUDA out of a server. Here it would only repeat the imports hundreds of times.
    registry._run_in_subprocess = lambda function: function()
    failed = []
    for name, model in registry.ModelRegistry.models.items():
        # A build sees no GPU, and the models in vllm.models choose their class by the platform.
        if not (current_platform.is_cpu() or model.module_name.startswith(_PORTABLE)):
            failed.append(name)
            continue
        try:
            model.inspect_model_cls()
        except Exception:
            failed.append(name)
    return failed


def fill(changes: Path, folder: Path) -> None:
    if json.loads(changes.read_text()):
        print(
            "vLLM's Python files were changed, so models are inspected at run time and the rebuild stays short."
        )
        return
    with tempfile.TemporaryDirectory() as cache:
        os.environ["VLLM_CACHE_ROOT"] = cache
        failed = inspect_all()
        answers = sorted(Path(cache, "modelinfos").glob("*.json"))
        for answer in answers:
            shutil.copyfile(answer, folder / answer.name)
    print(f"Inspected {len(answers)} model classes. Left for run time: {', '.join(failed) or 'none'}.")


def main() -> None:
    OUT.mkdir()
    if read_slice()["cross_built"]:
        print("note: no model was inspected, because the image is for another architecture")
    else:
        fill(STEP / "changes.json", OUT)
