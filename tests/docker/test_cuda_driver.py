"""The host's driver is the libcuda that gets loaded, wherever it is mounted, and the stub never is."""

import pytest

from support import stand_in_driver
from support.stand_in_driver import FOLDER, VERSION

pytestmark = pytest.mark.cuda

STUBS = "/usr/local/cuda/lib64/stubs"

# Links against the stub as FlashInfer does, then prints the version of whichever library answers.
LINK_AND_ASK = f"""
cat > /tmp/ask.c <<'END'
#include <cuda.h>
#include <stdio.h>
int main(void) {{ int version = 0; cuDriverGetVersion(&version); printf("%d\\n", version); }}
END
gcc /tmp/ask.c -I$CUDA_HOME/include -L{STUBS} -lcuda -o /tmp/ask
/tmp/ask
"""
PROMOTE_THE_STUB = f"""
echo {STUBS} > /etc/ld.so.conf.d/00-stubs.conf; ldconfig
export LD_LIBRARY_PATH={STUBS}:/usr/local/cuda/lib64:$LD_LIBRARY_PATH
"""
MOUNT_AS_THE_TOOLKIT_DOES = f"mv {FOLDER}/* /usr/lib/$(gcc -dumpmachine)/; ldconfig\n"
ASK_TRITON = "python -c 'from triton.backends.nvidia.driver import libcuda_dirs; print(*libcuda_dirs())'\n"


@pytest.fixture(scope="module")
def with_driver(module_containers, image):
    return stand_in_driver.with_stand_in_driver(module_containers, image)


def shell(containers, image, script, **options):
    return containers.run(image, ["-ec", script], entrypoint=["sh"], **options)


def test_the_container_toolkit_and_gke_find_what_they_look_for(client, any_image):
    variables = dict(entry.split("=", 1) for entry in client.images.get(any_image).attrs["Config"]["Env"])
    assert variables["NVIDIA_VISIBLE_DEVICES"] == "all"
    assert variables["NVIDIA_DRIVER_CAPABILITIES"] == "compute,utility"
    # Without this, the toolkit would refuse every driver that is older than CUDA_VERSION.
    assert variables["NVIDIA_REQUIRE_CUDA"] == "cuda>=1.0"
    assert variables["LD_LIBRARY_PATH"].split(":")[0] == FOLDER
    assert "/usr/local/nvidia/bin" in variables["PATH"].split(":")


def test_steps_for_nvidias_base_image_find_the_toolkits_folders(containers, image):
    script = """
        cd /usr/local/cuda/targets/*-linux
        touch lib/libextra.so
        test -e /usr/local/cuda/lib64/libextra.so -a -e include/cuda.h
        nvcc --version | grep "release ${CUDA_VERSION%.*},"
    """
    result = shell(containers, image, script, user="0")
    assert result.code == 0, result.output


def test_the_driver_is_found_in_gkes_folder(containers, with_driver):
    result = shell(containers, with_driver, LINK_AND_ASK + ASK_TRITON)
    assert result.stdout.split() == [str(VERSION), FOLDER], result.output


@pytest.mark.parametrize("mount", ["", MOUNT_AS_THE_TOOLKIT_DOES], ids=["gke", "toolkit"])
def test_the_stub_cannot_shadow_the_driver_even_when_put_first(containers, with_driver, mount):
    result = shell(containers, with_driver, mount + PROMOTE_THE_STUB + LINK_AND_ASK + ASK_TRITON, user="0")
    assert result.code == 0, result.output
    version, *folders = result.stdout.split()
    assert version == str(VERSION)
    assert STUBS not in folders


def test_with_no_driver_nothing_answers_in_its_place(containers, image):
    result = shell(containers, image, PROMOTE_THE_STUB + LINK_AND_ASK, user="0")
    assert "libcuda.so.1: cannot open shared object file" in result.stderr
    files = shell(containers, image, "find / -xdev -name 'libcuda.so*'", user="0")
    assert files.stdout.split() == [f"{STUBS}/libcuda.so"]
