"""Locks and downloads a model with the Hub's own client, which the command and the image both have."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from vllm_tools.common.model import lock, split_name
from vllm_tools.common.model.contents import bad_model, verify
from vllm_tools.common.model.selection import select
from vllm_tools.common.model.wanted import Wanted
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.network_failures import classify
from vllm_tools.spec.secrets import hide
from vllm_tools.spec.wheels import sha256

_TOKEN = "set HF_TOKEN to a valid token that may read it. Plain `docker build` takes --secret id=hf_token,env=HF_TOKEN"


def endpoint() -> str:
    """The client reads the variable only when it is first imported."""
    return (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")


@contextmanager
def _explained(model: str, file: str = "") -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except ToolError:
        raise
    except errors.GatedRepoError:
        raise bad_model(f"{model} is gated", f"ask for access on its page, and {_TOKEN}") from None
    except errors.RevisionNotFoundError:
        raise bad_model(
            f"the Hub has no revision {model}", "give a branch, a tag or a commit after the @"
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise bad_model(f"{model} does not exist, or is private", f"check its name, or {_TOKEN}") from None
    except Exception as error:  # The client's HTTP library differs between its versions.
        raise ToolError(
            hide(f"{file and f'{file} of '}{model} could not be downloaded: {error}"),
            "check the disk, the connection, HTTPS_PROXY, SSL_CERT_FILE and HF_ENDPOINT, or give a model folder",
            code=classify(str(error)),
        ) from error


def _download(name: str, commit: str, file: str, digest: str, folder: Path, token: str | None) -> Path:
    """`digest` is the file's SHA-256, or its shorter ID as a git blob."""
    from huggingface_hub import hf_hub_download

    with _explained(f"{name}@{commit}", file):
        path = Path(
            hf_hub_download(
                name, file, revision=commit, local_dir=folder, token=token or False, endpoint=endpoint()
            )
        )
    if digest != (sha256(path) if len(digest) == 64 else _blob_id(path.read_bytes())):
        path.unlink()
        raise ToolError(
            f"{file} of {name} does not have the locked hash",
            "the copy at the Hub or its mirror is damaged or was replaced; repair it there, or change HF_ENDPOINT",
            code="hash-mismatch",
        )
    verify(file, path)
    return path


def _blob_id(content: bytes) -> str:
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content), usedforsecurity=False).hexdigest()


def resolve(model: str, want: Wanted, token: str | None) -> lock.ModelLock:
    """The Hub knows the SHA-256 of large files only, so the small ones are downloaded."""
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import RepoFile

    name, revision = split_name(model)
    with _explained(model):
        api = HfApi(endpoint(), token=token or False)
        commit = str(api.model_info(name, revision=revision or None).sha)
        tree = api.list_repo_tree(name, revision=commit, recursive=True)
        entries = {entry.path: entry for entry in tree if isinstance(entry, RepoFile)}
    digests = {file: entry.lfs.sha256 if entry.lfs else entry.blob_id for file, entry in entries.items()}
    with tempfile.TemporaryDirectory() as scratch:

        @cache
        def locate(file: str) -> Path:
            return _download(name, commit, file, digests[file], Path(scratch), token)

        chosen = select(entries, locate, want, is_repository=True)
        files = {file: digests[file] if entries[file].lfs else sha256(locate(file)) for file in chosen}
    return lock.ModelLock(name, commit, files, lock.inputs(model, want))


def download(locked: lock.ModelLock, file: str, folder: Path, token: str | None) -> Path:
    """The client leaves its own notes in `folder`/.cache."""
    return _download(locked.name, locked.commit, file, locked.files[file], folder, token)
