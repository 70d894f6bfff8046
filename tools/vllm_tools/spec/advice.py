"""What to do about a failure in a container, in the terms of what runs it."""

import os
from collections.abc import Mapping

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
    "extra": (
        "rebuild with `vllm-images build {options}`",
        "rebuild with `vllm-images build {options}`, and give the pod that image",
        "rebuild with `vllm-images build {options}`, and make the SIF from that",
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
# On every host, this adds a package without root.
ON_TOP = (
    "make an environment in a writable folder with `python3 -m venv --system-site-packages FOLDER`, "
    "install with FOLDER/bin/pip, and start the server with VIRTUAL_ENV=FOLDER"
)


def advise(subject: str, environ: Mapping[str, str] = os.environ, **values: object) -> str:
    """The fix that names the settings which this user has."""
    docker, pod, apptainer = CONTAINER[subject]
    # These variables are set even with --cleanenv or enableServiceLinks: false. Apptainer may run inside a pod.
    if environ.get("APPTAINER_CONTAINER") or environ.get("SINGULARITY_CONTAINER"):
        return apptainer.format(**values)
    return (pod if environ.get("KUBERNETES_SERVICE_HOST") else docker).format(**values)
