"""Files against their RECORDs, and RECORDs against each other."""

import base64
import hashlib
import os
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

from vllm_tools.image.verify.gate.allowed import overlap_is_allowed, record_is_stale
from vllm_tools.image.verify.gate.environment import Distribution, Environment, Row
from vllm_tools.image.verify.gate.problems import judge
from vllm_tools.spec.findings import Finding, counted

BATCH_BYTES = 32 << 20
BATCH_FILES = 1000

Claims = list[tuple[Distribution, Row]]


def check_files(environment: Environment) -> Finding:
    claims = _claims(environment)
    problems = [
        (_owners(claims[path]), claims[path][0][1].path, what)
        for path, what in _damaged(claims).items()
        if not record_is_stale(claims[path][0][1].path, _owners(claims[path]))
    ]
    # Other people's images hold packages from apt, which come without a RECORD.
    unrecorded = [dist for dist in environment.distributions if dist.record is None]
    if environment.facts:
        problems += [(str(dist), f"{dist.info.name}/RECORD", "is missing or damaged") for dist in unrecorded]
    size = sum(owners[0][1].size for owners in claims.values())
    passed = f"{counted(len(claims), 'file')} ({size / 1e9:.1f} GB) match their RECORDs"
    if unrecorded:
        passed += f"; {counted(len(unrecorded), 'package')} without a RECORD not checked"
    return judge(
        environment,
        "files",
        problems,
        passed,
        failed="changed or missing since installation",
        fix="reinstall the package and remove the step that changed it; if the change is meant, "
        "or the wheel's RECORD is stale, name the path in GATE_WAIVE",
    )


def check_overlaps(environment: Environment) -> Finding:
    problems = []
    for claims in _claims(environment).values():
        if len(claims) == 1:
            continue
        names, path = {dist.name for dist, _ in claims}, claims[0][1].path
        differ = len({row.digest for _, row in claims if row.digest}) > 1
        if differ and len(names) > 1 and not overlap_is_allowed(path, names):
            problems.append((_owners(claims), path, ""))
    return judge(
        environment,
        "overlaps",
        problems,
        passed="no package has overwritten another",
        failed="owned by several packages with different contents",
        fix="install only one of these packages; if the overlap is harmless, name the path in GATE_WAIVE",
    )


def _owners(claims: Claims) -> str:
    return " and ".join(sorted({str(dist) for dist, _ in claims}))


@lru_cache(maxsize=1)
def _claims(environment: Environment) -> dict[str, Claims]:
    """Who owns each absolute path."""
    claims = defaultdict(list)
    for dist in environment.distributions:
        site = str(dist.site)
        for row in dist.record or []:
            # Python rewrites its cache at will, even where a wheel has shipped one by mistake.
            if not (row.path.endswith(".pyc") and "__pycache__/" in row.path):
                claims[os.path.normpath(os.path.join(site, row.path))].append((dist, row))
    return claims


def _damaged(claims: dict[str, Claims]) -> dict[str, str]:
    # Largest first keeps the cores evenly loaded; batches keep the pool's cost off the small files.
    batches: list[list[str]] = [[]]
    size = 0
    for path in sorted(claims, key=lambda path: -claims[path][0][1].size):
        if size >= BATCH_BYTES or len(batches[-1]) >= BATCH_FILES:
            batches.append([])
            size = 0
        batches[-1].append(path)
        size += claims[path][0][1].size

    def inspect(batch: list[str]) -> list[tuple[str, str]]:
        buffer = memoryview(bytearray(1 << 18))
        return [(path, what) for path in batch if (what := _damage(path, claims[path], buffer))]

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        return dict(item for found in pool.map(inspect, batches) for item in found)


def _damage(path: str, claims: Claims, buffer: memoryview) -> str | None:
    """A file that is one owner's is intact; whether the owners agree is the other check's business."""
    digests = {row.digest for _, row in claims if row.digest}
    try:
        if not digests:
            os.lstat(path)
            return None
        algorithms = {digest.partition("=")[0] for digest in digests}
        if any(digests & _digests(path, algorithm, buffer) for algorithm in algorithms):
            return None
    except FileNotFoundError:
        return "is missing"
    except OSError as error:
        return f"cannot be read ({error.strerror})"
    except ValueError as error:
        return f"cannot be checked ({error})"
    return "differs from its RECORD"


def _digests(path: str, algorithm: str, buffer: memoryview) -> set[str]:
    """The file's hash as RECORD should spell it, and in hex, as some wheels do."""
    digest = hashlib.new(algorithm)
    with open(path, "rb", buffering=0) as stream:
        while size := stream.readinto(buffer):
            digest.update(buffer[:size])
    encoded = base64.urlsafe_b64encode(digest.digest()).rstrip(b"=").decode()
    return {f"{algorithm}={encoded}", f"{algorithm}={digest.hexdigest()}"}
