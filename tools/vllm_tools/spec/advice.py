"""What to do about a failure: in the terms of what runs the container, and whichever program did a download."""

import os
import re
from collections.abc import Mapping

from vllm_tools.spec.errors import ToolError

# Each subject's fix for Docker or Podman, for a Kubernetes pod, and for Apptainer.
CONTAINER = {
    "as-root": ("add --user 0", "set securityContext.runAsUser: 0", "add --fakeroot"),
    "as-owner": ("add --user {uid}", "set securityContext.runAsUser: {uid}", "ask their owner for a copy"),
    "readable": (
        "make the files readable on the host with `chmod -R a+rX FOLDER`",
        "make the files readable with `chmod -R a+rX FOLDER`, add their group ({gid}) to "
        "securityContext.supplementalGroups if it may read them",
        "have the files made readable on the host with `chmod -R a+rX FOLDER`",
    ),
    "hand-over": (
        "run as the folder's owner (--user {owner}), or hand it over with `chown -R {uid} FOLDER`",
        "set securityContext.fsGroup",
        "use a folder of your own",
    ),
    "mount": (
        "add -v FOLDER:{folder}:ro",
        "mount its volume at {folder} too (volumeMounts.mountPath)",
        "add --bind {folder}",
    ),
    "mount-writable": (
        "mount a writable volume at {folder}",
        "mount a writable volume at {folder} (volumeMounts, without readOnly)",
        "add --bind FOLDER:{folder} with a folder that you can write to",
    ),
    "move-mount": (
        "mount that volume at {folder} instead",
        "mount that volume at {folder} instead (volumeMounts.mountPath)",
        "bind that folder to {folder} instead",
    ),
    "temporary": (
        "add --tmpfs {folder}:exec",
        "mount an emptyDir at {folder}",
        "add --bind FOLDER:{folder} with a folder on a local disk",
    ),
    "cache": (
        "mount a writable volume: -v vllm-cache:/cache. Give a host folder to that user with `chown {uid} FOLDER`",
        "mount a persistentVolumeClaim or an emptyDir at /cache, and set securityContext.fsGroup",
        "add --bind FOLDER:/cache with a folder that you can write to",
    ),
    "cache-noexec": (
        "use a volume (-v vllm-cache:/cache), or --tmpfs /cache:exec",
        "take noexec out of the volume's mountOptions, or mount an emptyDir at /cache",
        "add --bind FOLDER:/cache with a folder on another file system",
    ),
    "larger-volume": (
        "give it a larger volume or tmpfs size",
        "raise its claim's resources.requests.storage or its emptyDir's sizeLimit",
        "put a folder with more room in its place with --bind",
    ),
    "root-full": (
        "free space on the engine's disk (see `docker system df`), or mount a volume at /cache",
        "free the node's ephemeral storage, or mount a persistentVolumeClaim at /cache",
        "add --bind FOLDER:/cache, since the space of --writable-tmpfs or --overlay is small",
    ),
    "shared-memory": (
        "add --shm-size {size}g (Compose: shm_size: {size}g)",
        "mount an emptyDir with medium: Memory and sizeLimit: {size}Gi at /dev/shm "
        "(vLLM's Helm chart cannot, and needs the values in deploy/helm)",
        "add --bind /dev/shm if you use --contain, or else free {size} GiB in the host's /dev/shm",
    ),
    "memory-limit": (
        "raise --memory (Compose: mem_limit)",
        "raise resources.limits.memory",
        "ask for more memory for the job (Slurm: --mem)",
    ),
    "free-memory": ("free memory on the host", "raise resources.requests.memory", "free memory on the host"),
    "cpu-limit": ("raise --cpus", "raise resources.limits.cpu", "ask for more CPUs for the job"),
    "whole-cores": (
        "use --cpuset-cpus {cores} in place of --cpus, or {unbound}",
        "{unbound} in the container's env, or use a node with cpuManagerPolicy: static",
        "start Apptainer with `taskset -c {cores}`, or {unbound}",
    ),
    "gpu": (
        "add --gpus all, which needs NVIDIA's driver and container toolkit on the host. "
        "With Podman, or a host that has only CDI, add --device nvidia.com/gpu=all instead",
        "add nvidia.com/gpu: 1 to resources.limits, and runtimeClassName: nvidia if the cluster needs it",
        "add --nv, and ask for a GPU for the job (Slurm: --gpus 1)",
    ),
    "gpu-group": (
        "add {flags}",
        "set securityContext.supplementalGroups: {groups} in the pod's spec",
        "join the files' group on the host",
    ),
    "gpu-unmapped-group": (
        "join the files' group on the host, and with rootless Podman add --group-add keep-groups",
        "add the files' group on the node to securityContext.supplementalGroups",
        "join the files' group on the host",
    ),
    "gpu-denied": (
        "check the container's device rules and its SELinux or AppArmor profile",
        "check nvidia.com/gpu in resources.limits, and the pod's SELinux or AppArmor profile",
        "ask for a GPU for the job (Slurm: --gpus 1)",
    ),
    "exec": (
        "put `exec` before the server's command, in the script or the shell-form ENTRYPOINT",
        "put `exec` before the server's command, in the script or the container's command and args",
        "put `exec` before the server's command in the script",
    ),
    "install": (
        "in a Dockerfile, put `USER root` before it and `USER 2000:0` after it; "
        "for `docker run` or `docker exec`, pass `--user root`",
        "run it in a Dockerfile that starts FROM this image, between `USER root` and `USER 2000:0`",
        "run it in a Dockerfile that starts FROM this image, after `USER root`, and make the SIF from that",
    ),
    "install-read-only": (
        "install the packages in a Dockerfile that starts FROM this image",
        "install the packages in a Dockerfile that starts FROM this image, and give the pod that image",
        "install the packages in a Dockerfile that starts FROM this image, and make the SIF from that",
    ),
}


def advise(subject: str, environ: Mapping[str, str] = os.environ, **values: object) -> str:
    """The fix that names the settings which this user has."""
    docker, pod, apptainer = CONTAINER[subject]
    # These variables are set even with --cleanenv or enableServiceLinks: false. Apptainer may run inside a pod.
    if environ.get("APPTAINER_CONTAINER") or environ.get("SINGULARITY_CONTAINER"):
        return apptainer.format(**values)
    return (pod if environ.get("KUBERNETES_SERVICE_HOST") else docker).format(**values)


_MIRRORS = "PYPI_INDEX, DEBIAN_MIRROR and the other variables in docs/network.md choose mirrors."
# Code: how apt, uv, pip, httpx, urllib or BuildKit reports the failure, its cause, and its fix.
# The first match wins, because a failure of an earlier kind also prints the later, more general messages.
NETWORK = {
    "disk-full": (
        r"no space left|enough free space",
        "The disk is full",
        "Free some space (`docker system df` shows what Docker holds) and try again: finished steps are cached. "
        "VLLM_IMAGES_STATE moves the private engine to another disk.",
    ),
    "untrusted-certificate": (
        r"invalid peer certificate|certificate.verif\w+.failed|certificate verify failed|x509: "
        r"|no system certificates",
        "A server's certificate is not trusted",
        "Set SSL_CERT_FILE to a PEM file that includes the CA which signed it. "
        "Plain `docker build` takes that file as --secret id=ca,src=FILE.",
    ),
    "hash-mismatch": (
        r"hash (sum )?mismatch|do not match the hashes",
        "A downloaded file is not the one that the lock names",
        "The copy at the source is damaged or was replaced. Repair it there, or use another mirror.",
    ),
    "refused": (
        r"\b40[13]\W+(unauthorized|forbidden)|\b401 error|User for \S+:|EOF when reading a line",
        "A server refused the request",
        "Put valid credentials for that host in ~/.netrc or in the mirror's URL. For a registry, run `docker login`.",
    ),
    "unsigned": (
        r"E: .* is not signed|NO_PUBKEY|signatures? (couldn't|were invalid|verification)",
        "A Debian mirror's signature cannot be verified",
        "Set DEBIAN_MIRROR to a mirror that serves Debian's own signed files, "
        "and update the host's debian-archive-keyring.",
    ),
    "push-failed": (
        r"failed to push|error writing (layer|config|manifest) blob",
        "The registry did not take the image or its cache",
        "Check the registry's address in --tag and --cache-to, and run `docker login` for it.",
    ),
    "base-unavailable": (
        r"failed to resolve source metadata",
        "The base image could not be pulled",
        "Set BASE_IMAGE to a Debian 13 image in a registry that you can reach.",
    ),
    "unreachable": (
        r"failed to fetch|error sending request|connection refused|NewConnectionError|dns error|timed out",
        "A mirror cannot be reached",
        f"Check the address, the connection and HTTPS_PROXY. {_MIRRORS}",
    ),
    "file-missing": (
        r"no solution found|no matching distribution|\b404\W+not found",
        "An index lacks a file",
        f"Check the address, have the file added there, or put the wheel in --wheelhouse. {_MIRRORS}",
    ),
}


def classify(report: str, default: str = "unreachable") -> str:
    """The code for another program's report of a failure."""
    return next((code for code, row in NETWORK.items() if re.search(row[0], report, re.IGNORECASE)), default)


def network_error(cause: str, code: str = "") -> ToolError:
    """Without a `code`, the cause must quote the other program's report."""
    code = code or classify(cause)
    return ToolError(cause, NETWORK[code][2], code=code)
