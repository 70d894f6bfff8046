"""What a finished build says about itself, above all what the image lacks."""

import json
import os
import zipfile
from collections import defaultdict
from pathlib import Path

from vllm_images.build.recipe import Recipe
from vllm_images.engine import Engine, look_into
from vllm_tools.common import VENV
from vllm_tools.common.gpu import inventory
from vllm_tools.common.kernels import EXTENSIONS, record
from vllm_tools.plan.choices import Choices
from vllm_tools.plan.gpus import flashinfer_targets, has_prebuilt_modules, replaces_flashinfer
from vllm_tools.spec import extras
from vllm_tools.spec.devices import WHEEL_TARGET
from vllm_tools.spec.gpus import CUDA, DRIVER_BRANCHES, GPUS, Target, dotted, driver_for
from vllm_tools.spec.libraries import faulty_range
from vllm_tools.spec.platform import PYTHON_VERSION
from vllm_tools.spec.requirements import read_lock

SITE_PACKAGES = f"{VENV}/lib/python{PYTHON_VERSION}/site-packages"


def _flashinfer(choices: Choices) -> str:
    targets = flashinfer_targets(choices)
    named = ", ".join(str(target) for target, whole in targets.items() if whole)
    made = [] if all(targets.values()) else ["sampler is compiled for every common GPU"]
    made += [f"default modules are compiled for {named}"] if named else []
    if made:
        return f"FlashInfer's {', and its '.join(made)}. The rest compiles on first use."
    how = (
        "Your own FlashInfer gets none."
        if replaces_flashinfer(choices)
        else "--gpu adds the usual ones, and --flashinfer-kernels all."
    )
    return f"Missing: FlashInfer's compiled modules, so the first start compiles. {how}"


def _images(recipe: Recipe) -> list[str]:
    return [recipe.tags(target)[0] for target in recipe.request.targets if target != WHEEL_TARGET]


def _from_image(recipe: Recipe, engine: Engine, path: str) -> str:
    """Empty if there is no image, or it was only pushed, cannot run here, or lacks the file."""
    if not (images := _images(recipe)):
        return ""
    done = look_into(engine, images[0], "cat", path)
    return "" if done.returncode else done.stdout


def exported_wheel(recipe: Recipe) -> Path:
    return max(recipe.request.output.glob("vllm-*.whl"), key=os.path.getctime)


def driver_limits(recipe: Recipe, engine: Engine) -> list[str]:
    """Which GPUs need more than the oldest driver. Only the finished image knows, so this reads its record."""
    text = _from_image(recipe, engine, str(inventory.RECORD)) if recipe.choices.device == "cuda" else ""
    return newer_drivers(inventory.parse(json.loads(text)), recipe.choices.gpus or list(GPUS)) if text else []


def compiled_limits(recipe: Recipe, engine: Engine) -> list[str]:
    """What the build chose to compile, and with what, as the wheel records it."""
    if recipe.choices.device != "cuda" or recipe.choices.kernels == "prebuilt":
        return []
    if WHEEL_TARGET in recipe.request.targets:
        text = zipfile.Path(exported_wheel(recipe), record.FILE).read_text()
    else:
        text = _from_image(recipe, engine, f"{SITE_PACKAGES}/{record.FILE}")
    return compiled_lines(record.Compiled.parse(text)) if text else []


def compiled_lines(compiled: record.Compiled) -> list[str]:
    lines = [
        f"Compiled: {', '.join(compiled.extensions) or 'nothing'}. The other extensions are the release's."
    ]
    if compiled.gpus:
        lines.append(f"Runs only on {', '.join(compiled.gpus)} GPUs. Repeat --gpu for more.")
    if compiled.gpus and compiled.cutlass != compiled.cutlass_pinned:
        lines.append(
            f"CUTLASS is {compiled.cutlass}, and vLLM pins {compiled.cutlass_pinned}. --cutlass DIR takes another."
        )
    if compiled.unused:
        lines.append(f"Without effect: no extension reads {', '.join(compiled.unused)} on these GPUs.")
    return lines


def newer_drivers(code: inventory.Inventory, gpus: list[Target]) -> list[str]:
    affected = defaultdict(list)
    for gpu in gpus:
        if failing := inventory.shortfalls(code, gpu.capability, CUDA):
            affected[max(each.cuda for each in failing)].append(dotted(gpu.capability))
    return [
        f"Driver: on compute capability {', '.join(capabilities)}, some of vLLM's kernels need {driver_for(cuda)}, "
        f"or --cuda-compat. The others run from {DRIVER_BRANCHES[CUDA]} on."
        for cuda, capabilities in sorted(affected.items())
    ]


def limits(recipe: Recipe) -> list[str]:
    choices = recipe.choices
    found = []
    if choices.x86_cpu and not choices.triton_cpu:
        found.append(
            "Missing: triton-cpu. vLLM falls back to its C++ kernels, and what exists only in Triton is unavailable. "
            f"To add it, put {choices.release['triton_cpu']['url'] or 'its wheel'} in a folder and pass --wheelhouse."
        )
    if choices.x86_cpu and len(choices.cpu_isa) < len(EXTENSIONS):
        found.append(f"Runs only on {choices.cpu_isa[0]} CPUs. --cpu-isa all builds for any x86 machine.")
    if choices.x86_cpu and choices.kernels == "compiled" and not recipe.request.onednn:
        found.append("oneDNN is Debian's, older than the one that vLLM pins. --onednn DIR compiles another.")
    if choices.device == "cuda" and _images(recipe) and not has_prebuilt_modules(choices):
        found.append(_flashinfer(choices))
    cublas = choices.wheelhouse.get("nvidia-cublas")
    cublas = cublas or read_lock(choices.lock_folder / "runtime.txt", choices.arch).get("nvidia-cublas")
    if choices.device == "cuda" and cublas and faulty_range(cublas.version):
        found.append(
            f"Faulty: cuBLAS {cublas.version} can give wrong results on Blackwell GPUs. "
            "Run `vllm-images lock` again for the release or the image file, and rebuild."
        )
    if choices.vllm_origin == "wheelhouse" and (recipe.request.patches or recipe.request.source):
        found.append("The kernels are those of your vLLM wheel. No change to C++ is compiled.")
    if lacking := recipe.debian_left_out:
        found.append(
            f"Missing: {', '.join(lacking)}, which the offline folder lacks. "
            "Run `vllm-images fetch` on the folder again to add them."
        )
    for name, override in choices.additions.overrides.items():
        why = "; ".join(override["ranges"]) or "it is a protected package"
        found.append(f"Overridden: {name} {override['version']} is installed, although {why}.")
    for name, needs in extras.ignored_ranges(choices.extras).items():
        found.append(f"Overridden: {', '.join(needs)} keep the lock's versions, whatever {name} asks for.")
    found += [
        f"Missing: {name}: {reason}."
        for name, reason in choices.facts()["left_out"].items()
        if name.startswith(tuple(choices.extras)) and name not in extras.left_out_by(choices.extras)
    ]
    return found
