"""Time the launcher, from the entrypoint's start to the moment that vLLM would start, checks included.

python benchmarks/launcher_speed.py [IMAGE]
"""

import sys

from vllm_images import engine

# Runs in the container. /bin/true and an empty module take vLLM's place, so only the launcher is timed.
MEASURE = """
import os, shutil, statistics, subprocess, sysconfig, time

os.remove("/opt/venv/bin/vllm")
shutil.copy("/bin/true", "/opt/venv/bin/vllm")
for name in ("__init__", "entrypoints/openai/api_server"):
    open(f"{sysconfig.get_path('platlib')}/vllm/{name}.py", "w").close()
commands = {
    "launcher": ["vllm-entrypoint", "a/model"],
    "launcher, by way of python -m": ["python", "-m", "vllm.entrypoints.openai.api_server", "--model=a/model"],
    "python, with the cache hook": ["python", "-c", ""],
    "python, up to vLLM's import": ["python", "-c", "import vllm"],
    "python -S": ["python", "-S", "-c", ""],
}
for name, command in commands.items():
    times, before = [], os.times()
    for _ in range(30):
        began = time.perf_counter()
        subprocess.run(command, stderr=subprocess.DEVNULL)
        times.append(1000 * (time.perf_counter() - began))
    cpu = 1000 * (sum(os.times()[2:4]) - sum(before[2:4])) / len(times)
    wall = f"first {times[0]:.0f} ms, median {statistics.median(times):.0f} ms, worst {max(times):.0f} ms"
    print(f"{name}: {wall}, CPU time {cpu:.0f} ms")
"""

if __name__ == "__main__":
    image = sys.argv[1] if sys.argv[1:] else "vllm-openai:cpu"
    options = ["--rm", "--pull=never", "--network=none", "--shm-size=1g", "--user=0"]
    print(engine.connect().run("run", *options, image, "python", "-c", MEASURE).stdout, end="")
