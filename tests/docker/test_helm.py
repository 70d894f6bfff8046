"""The values in deploy/helm, rendered by helm with the chart in vLLM's source archive."""

import re
import shlex
import subprocess
import tarfile
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from support import manifests, manual, serving
from support.containers import free_port
from support.fetched import from_conda_forge
from vllm_images.acceptance import checks
from vllm_images.lock.index import Index
from vllm_images.network import host_network
from vllm_images.paths import CONTEXT
from vllm_images.serve.container import Server

# kubernetes-validate uses deprecated parts of its dependencies.
pytestmark = [pytest.mark.cpu, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

(RECIPE,) = manual.recipes("helm install")
SECRETS = {("vllm-api-key", "key"): "a-made-up-key"}


@pytest.fixture(scope="module")
def render(tmp_path_factory):
    folder, index = tmp_path_factory.mktemp("chart"), Index(host_network())
    chart = shlex.split(RECIPE)[3]
    with tarfile.open(
        index.download(index.sdist(Path(chart).parts[0].removeprefix("vllm-"))), "r|gz"
    ) as sdist:
        sdist.extractall(folder, (each for each in sdist if each.name.startswith(chart)), filter="data")
    (folder / "deploy").symlink_to(CONTEXT / "deploy")
    helm = from_conda_forge("kubernetes-helm=4", "helm")

    def rendered(values):
        command = [helm, "template", *shlex.split(RECIPE.replace("cpu.yaml", values))[2:]]
        text = subprocess.check_output(command, cwd=folder)
        return {each["kind"]: each for each in yaml.safe_load_all(text) if each}

    return rendered


@pytest.mark.parametrize("values", ["cpu.yaml", "gpu.yaml"])
def test_the_pod_is_pinned_restricted_and_closed(render, values):
    objects = render(values)
    assert "Job" not in objects
    for kind in ("Deployment", "Service", "NetworkPolicy"):
        assert kubernetes_validate.validate(objects[kind], "1.33", strict=True)
    template = objects["Deployment"]["spec"]["template"]
    (container,), ours = template["spec"]["containers"], manifests.pod(values)
    assert "initContainers" not in template["spec"]
    assert re.fullmatch(r"[\w./-]+:[\w.-]+@sha256:[0-9a-f]{64}", container["image"])
    wanted = ours["securityContext"] | ours["containers"][0]["securityContext"]
    for key in ("runAsNonRoot", "runAsUser", "seccompProfile", "allowPrivilegeEscalation", "capabilities"):
        assert container["securityContext"][key] == wanted[key]
    assert container["env"][0] in ours["containers"][0]["env"]
    assert ("nvidia.com/gpu" in container["resources"]["limits"]) == (values == "gpu.yaml")
    policy = objects["NetworkPolicy"]["spec"]
    assert policy["podSelector"]["matchLabels"] == template["metadata"]["labels"]
    assert policy["ingress"] == [{"ports": [{"port": container["ports"][0]["containerPort"]}]}]
    assert f"`{objects['Service']['metadata']['name']}`" in manual.read("guides/kubernetes.md")


@pytest.fixture
def start(render, image, containers, hub_options, engine):
    """As the Deployment says. It shares the host's network, so only its address differs."""
    objects = render("cpu.yaml")
    (container,) = objects["Deployment"]["spec"]["template"]["spec"]["containers"]
    assert container["envFrom"] == [{"configMapRef": {"name": objects["ConfigMap"]["metadata"]["name"]}}]
    security, (claim,) = container["securityContext"], container["volumeMounts"]
    variables = objects["ConfigMap"]["data"] | {"KUBERNETES_SERVICE_HOST": "127.0.0.1"}
    for each in container["env"]:
        if not (secret := each["valueFrom"]["secretKeyRef"]).get("optional"):
            variables[each["name"]] = SECRETS[secret["name"], secret["key"]]

    def started(**changed):
        port = free_port()
        running = containers.start(
            image,
            ["--host=127.0.0.1", f"--port={port}"],
            entrypoint=container["command"],
            user=f"{security['runAsUser']}:{security['runAsGroup']}",
            read_only=security.get("readOnlyRootFilesystem", False),
            cap_drop=security["capabilities"]["drop"],
            security_opt=[] if security["allowPrivilegeEscalation"] else ["no-new-privileges"],
            mem_limit=container["resources"]["limits"]["memory"].removesuffix("i"),
            shm_size="64m",
            volumes={containers.volume(): {"bind": claim["mountPath"]}},
            **hub_options | {"environment": hub_options["environment"] | variables | changed},
        )
        serving.Server(running, url := f"http://127.0.0.1:{port}").wait_until_ready()
        headers = {"Authorization": f"Bearer {variables['VLLM_API_KEY']}"}
        return Server(engine, running.name, url, serving.MODEL, headers)

    return started


@pytest.mark.slow
def test_the_rendered_container_serves(start):
    server = start()
    assert "Paris" in checks.answers(server)
    checks.needs_its_key(server)
    checks.stops_in_time(server, 30)


@pytest.mark.slow
def test_with_a_worker_of_its_own_it_stops_and_names_the_values(start):
    with pytest.raises(AssertionError, match=r"/dev/shm has 64 MiB free(?s:.*)deploy/helm"):
        start(VLLM_ENABLE_V1_MULTIPROCESSING="1")
