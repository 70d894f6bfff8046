"""The README's first command at full size, on a host of its own. It takes every core and about 20 GB of disk."""

import re

import pytest

from support.user_host import GB, IMAGE_STORE, user_host
from support.user_host.habits import serve_once

pytestmark = pytest.mark.slow

# The upstream hosts are out of reach, and a server in a test reports nothing home.
SETTINGS = {"SOURCES": "pypi", "VLLM_NO_USAGE_STATS": "1"}


def test_make_serve_gives_a_user_a_correct_answer_within_the_estimated_disk_space():
    with user_host() as host:
        before = host.used_by_docker()
        # With less room than its estimate, the command states that estimate before it builds.
        with host.only_free(IMAGE_STORE, GB):
            refusal = host.run("make", "serve", env=SETTINGS).stderr
        estimate = int(re.search(r"needs about (\d+) GB", refusal)[1]) * GB
        served = serve_once(host, "make", "serve", env=SETTINGS, timeout=3 * 3600)
        used = host.used_by_docker() - before
    print(served.said, served.answer, f"{used / GB:.1f} GB used, {estimate // GB} GB estimated", sep="\n")
    assert "Paris" in served.answer
    assert served.container["NetworkSettings"]["Ports"]["8000/tcp"][0]["HostPort"] == "8000"
    assert served.containers_left == []
    # torch looks up the container's own name and address.
    assert [name for name in served.refused_names if re.search(r"\.[a-z]+$", name)] == []
    assert estimate * 0.6 < used <= estimate
