"""An image with stand-ins for NVIDIA's driver libraries, where GKE mounts the real ones.

They run nothing. The driver reports a version of its own, and NVML reports one Hopper GPU.
"""

FOLDER = "/usr/local/nvidia/lib64"
VERSION = 13099

DRIVER = f"int cuDriverGetVersion(int *version) {{ *version = {VERSION}; return 0; }}\n"

NVML = """
#include <string.h>
int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 1; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **handle) { *handle = handle; return 0; }
int nvmlDeviceGetName(void *handle, char *name, unsigned size) { strcpy(name, "Stand-in"); return 0; }
int nvmlDeviceGetCudaComputeCapability(void *handle, int *major, int *minor) {
    *major = 9;
    *minor = 0;
    return 0;
}
"""

# Every other function of the driver answers CUDA_ERROR_NO_DEVICE.
BUILD = rf"""
set -e
nm -D --defined-only -j /usr/local/cuda/lib64/stubs/driver.link-only | grep -vx cuDriverGetVersion \
    | sed 's/.*/int &(void) {{ return 100; }}/' >> driver.c
mkdir -p {FOLDER}
gcc -shared -fPIC -Wl,-soname,libcuda.so.1 driver.c -o {FOLDER}/libcuda.so.1
gcc -shared -fPIC -Wl,-soname,libnvidia-ml.so.1 nvml.c -o {FOLDER}/libnvidia-ml.so.1
"""


def with_stand_in_driver(containers, image):
    lines = "USER 0\nCOPY . /stand-in/\nRUN cd /stand-in && sh build.sh\nUSER 2000:0"
    return containers.derive(image, lines, {"driver.c": DRIVER, "nvml.c": NVML, "build.sh": BUILD})
