"""The recipes of guides/other-hosts.md, each with a real vLLM and a tiny model. No scheduler or cloud takes part."""

import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from support import manual, serving, tiny_model
from support.containers import ENVIRONMENT, wait_for

pytestmark = [pytest.mark.cpu, pytest.mark.slow]

# As a batch system names it: too long for the path of a socket.
LONG = "projects/language-models-2026/a-student/evaluation-runs/job-12345678/temporary"
QUICK = {"TORCH_COMPILE_DISABLE": "1", **ENVIRONMENT}
EAGER = [*tiny_model.ARGUMENTS, "--enforce-eager"]
# Apptainer needs a user with a passwd entry, and every host has this one.
NOBODY = 65534


@pytest.fixture
def docker_run(engine, containers, client, tmp_path):
    """Starts a `docker run` line with no network, and waits until the image's health check passes."""

    def start(command, image, **variables):
        name = f"vllm-images-test-{uuid.uuid4().hex[:12]}"
        ours = ["--detach", "--pull=never", "--network=none", f"--name={name}"]
        ours += [f"--env={key}={value}" for key, value in (QUICK | variables).items()]
        local = {"my-vllm": image, "vllm-openai:cpu": image}
        words = [local.get(word, word.replace("./", f"{tmp_path}/")) for word in shlex.split(command)[2:]]
        containers.callback(engine.run, "rm", "--force", name, check=False)
        engine.run("run", *ours, *(word for word in words if word != "--rm"))
        container = client.containers.get(name)

        def healthy():
            serving.assert_running(container)
            return container.exec_run(["sh", "-c", "sleep 3; vllm-health"]).exit_code == 0

        wait_for(healthy, serving.START_SECONDS, "the health check to pass")
        return container

    return start


def status(container, path, *options):
    curl = ["curl", "--silent", "--output", "/dev/null", "--write-out", "%{http_code}"]
    return int(container.exec_run([*curl, *options, f"http://127.0.0.1:8080{path}"]).output)


@manual.documented(r"docker run .* -e PORT=")
def test_a_host_that_sets_port(docker_run, containers, image, tmp_path, command):
    model = tiny_model.write_model(tmp_path / "model")
    holding = containers.derive(
        image,
        f"""
        RUN mkdir -p /tmp/{LONG}
        COPY --chmod=755 . /opt/model/
        ENV IMAGE_MODEL={tiny_model.NAME} IMAGE_MODEL_ARGS="{shlex.join(EAGER)}"
        """,
        {name: (model / name).read_bytes() for name in tiny_model.LOADED},
    )
    container = docker_run(command, holding, VLLM_PORT="tcp://192.0.2.1:80", TMPDIR=f"/tmp/{LONG}")
    question = ["--json", '{"prompt": "Hello", "max_tokens": 2}']
    assert status(container, "/health") == 200
    assert status(container, "/v1/completions", *question) == 401
    assert status(container, "/v1/completions", *question, "--oauth2-bearer", "a-long-secret") == 200
    assert serving.stop(container) in (0, 143)


@manual.documented(r"docker run .* vllm-openai:cpu serve$")
def test_sagemakers_contract(docker_run, image, tmp_path, command):
    subprocess.run(["chmod", "-R", "a+rX", tiny_model.write_model(tmp_path / "my-model")], check=True)
    others = {"SM_VLLM_ENABLE_PREFIX_CACHING": "false", "SM_VLLM_PORT": "tcp://192.0.2.1:80"}
    container = docker_run(command, image, **others)
    assert status(container, "/ping") == 200
    (curl,) = manual.recipes(r"curl \S*/invocations")
    answer, _ = container.exec_run(shlex.split(curl), demux=True).output
    assert json.loads(answer)["model"] == "/opt/ml/model"
    assert json.loads(answer)["usage"]["completion_tokens"] > 0
    assert "'enable_prefix_caching': False" in serving.log(container)
    assert serving.stop(container) in (0, 143)


@pytest.fixture
def cluster():
    """A folder with Apptainer in it. An ordinary user may not reach the state folder, and the job hides /tmp."""
    if not shutil.which("micromamba"):
        pytest.skip("needs micromamba to fetch Apptainer")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        folder = Path(name)
        folder.chmod(0o755)
        fetch = ["create", "--yes", "--quiet", "--channel=conda-forge", "apptainer=1.4"]
        subprocess.run(["micromamba", *fetch, "--prefix", folder / "apptainer"], check=True)
        for path in (folder / "home", folder / LONG, folder / "unpacked"):
            path.mkdir(parents=True)
            if os.geteuid() == 0:
                shutil.chown(path, NOBODY, NOBODY)
        yield folder


def free_job_id():
    """One whose port, as the script computes it, is free."""
    for job in range(1_230_000, 1_240_000):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", 20000 + job % 10000))
            return job


def test_a_sif_serves_in_the_slurm_script(engine, client, cluster, image):
    home, job = cluster / "home", free_job_id()
    apptainer = {
        "PATH": f"{cluster}/apptainer/bin:/usr/bin:/bin",
        "APPTAINER_TMPDIR": f"{cluster}/unpacked",
        "APPTAINER_DISABLE_CACHE": "1",  # This also deletes the SIF once it is unpacked.
    }
    (convert,) = manual.recipes("apptainer build ")
    quickly = convert.replace(" build ", " build --mksquashfs-args '-comp zstd -Xcompression-level 1' ")
    host = engine.run("context", "inspect", "--format", "{{.Endpoints.docker.Host}}").stdout.strip()
    workstation = apptainer | {"DOCKER_HOST": host, "APPTAINER_CONFIGDIR": f"{cluster}/settings"}
    words = shlex.split(quickly.replace("vllm-openai:cuda", client.images.get(image).tags[0]))
    subprocess.run(words, cwd=home, env=workstation, check=True)

    (script,) = manual.blocks(manual.read("guides/other-hosts.md"), "bash")
    (home / "serve.sbatch").write_text(script)
    tiny_model.write_model(home / "my-model")
    (submit,) = manual.recipes("sbatch ")
    environ = apptainer | {
        "HOME": str(home),
        "APPTAINER_HOME": str(home),
        "APPTAINER_CONFIGDIR": f"{home}/.apptainer",
        "APPTAINER_UNSQUASH": "1",  # Not every host lets its users open /dev/fuse.
        "APPTAINERENV_TORCH_COMPILE_DISABLE": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "SLURM_JOB_ID": str(job),
        "SLURMD_NODENAME": "127.0.0.1",
        "TMPDIR": str(cluster / LONG),
        "PYTHONHOME": "/apps/a-module-of-the-cluster",
    }
    user = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}
    arguments = [*EAGER, "--host=127.0.0.1", "--override-generation-config", '{"max_new_tokens": 3}']
    log = cluster / "slurm.out"
    with log.open("w") as output:
        command = ["bash", *shlex.split(submit)[1:], *arguments]
        options = {"stdout": output, "stderr": output, "start_new_session": True, **user}
        process = subprocess.Popen(command, cwd=home, env=environ, **options)
    try:

        def started():
            assert process.poll() is None, log.read_text()
            return "Application startup complete" in log.read_text()

        wait_for(started, serving.START_SECONDS, "the server to start")
        settings = home / f"vllm-{job}.env"
        assert settings.stat().st_mode & 0o077 == 0
        url, key = (word.partition("=")[2] for word in shlex.split(settings.read_text())[1:])
        with httpx.Client(trust_env=False, timeout=120) as http:
            assert http.get(f"{url}/models").status_code == 401
            question = {"prompt": "Hello", "max_tokens": 8, "ignore_eos": True}
            reply = http.post(f"{url}/completions", json=question, headers={"Authorization": f"Bearer {key}"})
        # The limit is that of the JSON argument, which no shell has touched.
        assert reply.json()["usage"]["completion_tokens"] == 3
        assert list(home.glob(".cache/vllm/user-*/cpu-*/code-*/vllm"))
        # Slurm signals every process of the job.
        os.killpg(process.pid, signal.SIGTERM)
        assert process.wait(120) in (0, 143), log.read_text()
        assert "vllm-images: error" not in log.read_text()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print(log.read_text())
