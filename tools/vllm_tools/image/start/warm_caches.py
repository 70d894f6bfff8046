"""Copies the compile caches that `vllm-images warm` stored in the image into the server's own cache folders."""

import errno
import hashlib
import json
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path

from vllm_tools.image.start import arguments
from vllm_tools.image.start.caches import PRIVATE_FOLDERS, cpu_key
from vllm_tools.image.start.commands import CODE_KEY
from vllm_tools.image.start.system import System, switched_on
from vllm_tools.image.start.warm import CACHES, RUNS, STORE
from vllm_tools.spec import secrets

# Settings that change no compiled code.
_HARMLESS = re.compile(
    r"--(host|port|uds|api-key|hf-token|served-model-name|config|model|lora-modules|seed|root-path|middleware|response-role"
    r"|kv-cache-memory-bytes|gpu-memory-utilization|shutdown-timeout|(no-)?enable-prefix-caching"
    r"|(ssl|allow|allowed|uvicorn|chat-template|tool|h11)(-.*)?|enable-auto-tool-choice|.*\blog(ging)?\b.*)"
    r"|VLLM_(API_KEY|HOST_IP|PORT|NO_USAGE_STATS|DO_NOT_TRACK|CPU_KVCACHE_SPACE|LOG.*|.*_(ROOT|CACHE|TIMEOUT.*))"
    r"|VLLM_RPC_BASE_PATH"
    r"|VLLM_(.*_)?(SERVICE|PORT)_.*"  # Kubernetes sets these for a Service whose name begins with vllm.
)


def hardware(system: System) -> tuple[str, str]:
    """The name of this machine's folder in the store, and a description for people."""
    if not (os.path.isdir(f"{system.root}/usr/local/cuda") and shutil.which("nvidia-smi")):
        return cpu_key(system), system.cpu().get("model name", "this CPU")
    query = ["nvidia-smi", "--query-gpu=name,compute_cap", "--format=csv,noheader"]
    listed = subprocess.run(query, capture_output=True, text=True).stdout
    gpus = " and ".join(sorted(set(listed.splitlines())))
    return f"gpu-{_digest(gpus)}", gpus


def settings(words: list[str], environ: Mapping[str, str]) -> dict[str, str]:
    """A digest of each argument and variable that may change what vLLM compiles."""
    options = arguments.parse(words)
    found = {f"--{name}": value for name, value in options.items()}
    found |= {name: value for name, value in environ.items() if name.startswith("VLLM_")}
    found["the model"] = arguments.model(words, options)
    if not os.path.exists(found["the model"]):  # Offline, vLLM puts the model's path in its name's place.
        found["HF_HUB_OFFLINE"] = str(switched_on(environ.get("HF_HUB_OFFLINE", "")))
    # A weak password could be guessed from its digest.
    return {
        name: _digest(value)
        for name, value in found.items()
        if not (_HARMLESS.fullmatch(name) or secrets.is_secret(name, value))
    }


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:12]


def _moved(content: bytes, folders: Mapping[str, str]) -> bytes:
    """Inductor finds its tuning results by paths inside a pickle, so slashes pad each new path to the old length."""

    def padded(old: re.Match[bytes]) -> bytes:
        new = os.fsencode(folders.get(os.fsdecode(old[1]), old[0]))
        if len(new) > len(old[0]):
            raise OSError(errno.ENAMETOOLONG, f"the path has over {len(old[0])} bytes", os.fsdecode(new))
        return new.ljust(len(old[0]), b"/")

    is_library = content.startswith(b"\x7fELF")  # It names its sources only for debuggers.
    return content if is_library else re.sub(os.fsencode(CACHES) + rb"/([a-z-]+)", padded, content)


def _copy_missing(source: Path, folders: Mapping[str, str]) -> None:
    """Each file appears whole, because another server may be using the folder. It keeps its time."""
    for name, folder in folders.items():
        for file in (path for path in (source / name).rglob("*") if path.is_file()):
            if (target := Path(folder, file.relative_to(source / name))).exists():
                continue
            content = _moved(file.read_bytes(), folders)
            target.parent.mkdir(parents=True, exist_ok=True)
            draft = target.with_name(f".{os.urandom(8).hex()}")
            draft.write_bytes(content)
            os.utime(draft, ns=(file.stat().st_mtime_ns,) * 2)
            draft.replace(target)


def use(
    words: list[str], environ: Mapping[str, str], system: System, store: Path = Path(STORE)
) -> Iterator[str]:
    """Fill the cache folders, and yield what the user should know about them."""
    runs = {path: json.loads(path.read_bytes()) for path in sorted(store.glob(f"*/*/{RUNS}/*.json"))}
    if not runs:
        return
    key, description = hardware(system)
    if not any(path.parents[2].name == key for path in runs):
        others = "; ".join(
            sorted({f"{run['hardware']} ({path.parents[2].name})" for path, run in runs.items()})
        )
        yield (
            f"this image was warmed on {others}, and this machine is {description} ({key}), so vLLM compiles as "
            "usual. Run `vllm-images warm` on such a machine to add its caches."
        )
        return
    folder = store / key / environ[CODE_KEY]
    if not (fitting := [run["settings"] for path, run in runs.items() if path.parents[1] == folder]):
        yield (
            "the code has changed since this image was warmed (a package, a file, a mount or PYTHONPATH), so vLLM "
            "compiles anew. Run `vllm-images warm` on an image that has the change."
        )
        return
    try:
        own = {name: environ[variable] for variable, name in PRIVATE_FOLDERS.items()}
        for source in (folder, folder / cpu_key(system)):
            _copy_missing(source, own)
    except OSError as error:
        yield f"the image's compile caches could not be copied, so vLLM compiles as usual: {error}."
        return
    now = settings(words, environ)
    nearest = min((sorted({name for name, _ in run.items() ^ now.items()}) for run in fitting), key=len)
    if nearest and "--enforce-eager" not in now:
        yield (
            f"this image was warmed with other settings ({', '.join(nearest)}), so vLLM may compile as usual. "
            "Run `vllm-images warm` with the same arguments and variables to add their caches."
        )
