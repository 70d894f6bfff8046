"""Downloads and unpacks the real source of a vLLM release."""

import tarfile

from vllm_images.lock.index import Index
from vllm_images.network import host_network


def unpack_release(release, folder):
    index = Index(host_network())
    with tarfile.open(index.download(index.sdist(release))) as archive:
        archive.extractall(folder, filter="tar")
    return folder / f"vllm-{release}"
