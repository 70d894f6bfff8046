"""The manifests fit Kubernetes' schema and its restricted standard, and agree with each other."""

import os

import kubernetes_validate
import pytest
import yaml

from support import manifests
from support.launcher import POD, machine, start
from vllm_tools.image.start import arguments, check_cpu, main

FILES = sorted(path.name for path in (manifests.DEPLOY / "kubernetes").glob("*.yaml"))
PODS = ["cpu.yaml", "gpu.yaml", "offline.yaml"]
PAIR = ["disaggregated.yaml:vllm-prefill", "disaggregated.yaml:vllm-decode"]
PROXY = "disaggregated.yaml:vllm-proxy"
KUBERNETES = "1.33"

# kubernetes-validate uses deprecated parts of its dependencies.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.mark.parametrize("name", FILES)
def test_manifest_fits_the_schema(name):
    for document in manifests.documents(name):
        assert kubernetes_validate.validate(document, KUBERNETES, strict=True)


@pytest.mark.parametrize("name", [*PODS, *PAIR, PROXY])
def test_pod_is_restricted(name):
    pod = manifests.pod(name)
    assert pod["securityContext"]["runAsNonRoot"]
    assert pod["securityContext"]["seccompProfile"] == {"type": "RuntimeDefault"}
    assert pod["containers"][0]["securityContext"] == {
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
    }
    kinds = {key for volume in pod.get("volumes", []) for key in volume}
    assert kinds <= {"name", "configMap", "emptyDir", "persistentVolumeClaim"}


@pytest.mark.parametrize("name", PODS)
def test_pod_has_its_volumes_and_time_to_drain(name):
    pod = manifests.pod(name)
    (container,) = pod["containers"]
    assert {mount["name"] for mount in container["volumeMounts"]} == {each["name"] for each in pod["volumes"]}
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    drain = int(arguments.parse(container["args"])["shutdown-timeout"])
    assert pod["terminationGracePeriodSeconds"] > pause + drain + main.STOP_SECONDS


@pytest.mark.parametrize("name", PODS)
def test_service_reaches_the_pod(name):
    _, service, _ = manifests.documents("common.yaml")
    template = manifests.documents(name)[0]["spec"]["template"]
    assert service["spec"]["selector"].items() <= template["metadata"]["labels"].items()
    assert service["spec"]["ports"][0]["targetPort"] == template["spec"]["containers"][0]["ports"][0]["name"]


@pytest.mark.parametrize("name", [*PODS, *PAIR, PROXY])
def test_pod_does_not_start_without_the_keys_secret(name):
    required = {"name": "VLLM_API_KEY", "valueFrom": {"secretKeyRef": {"name": "vllm-api-key", "key": "key"}}}
    assert required in manifests.pod(name)["containers"][0]["env"]


def test_other_pods_reach_only_the_apis_port():
    api = {"ports": [{"port": 8000}]}
    _, service, single = (each["spec"] for each in manifests.documents("common.yaml"))
    assert (single["podSelector"], single["ingress"]) == ({"matchLabels": service["selector"]}, [api])
    pair, *others = manifests.documents("disaggregated.yaml")
    selector = pair["spec"]["podSelector"]
    assert pair["spec"]["ingress"] == [api, {"from": [{"podSelector": selector}]}]
    (rule,) = selector["matchExpressions"]
    templates = [each["spec"]["template"] for each in others if each["kind"] == "Deployment"]
    servers = [each for each in templates if each["spec"]["containers"][0]["name"] == "vllm"]
    assert rule["values"] == [each["metadata"]["labels"][rule["key"]] for each in servers]


@pytest.mark.parametrize("name", ["cpu.yaml", "offline.yaml"])
def test_a_cpu_pod_fits_its_quota_on_a_large_node_with_the_default_cpu_manager(tmp_path, monkeypatch, name):
    (container,) = manifests.pod(name)["containers"]
    cores = int(container["resources"]["limits"]["cpu"])
    environ = {each["name"]: each["value"] for each in container["env"] if "value" in each}
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    node = machine(tmp_path, {"/sys/fs/cgroup/cpu.max": f"{cores}00000 100000"})
    assert list(check_cpu.cpu_quota(start(node, environ=POD | environ))) == []
    (finding,) = check_cpu.cpu_quota(start(node, environ=POD))
    assert f"OMP_NUM_THREADS={environ['OMP_NUM_THREADS']} " in finding.fix


def test_compose_is_as_restricted_as_the_pod():
    service = yaml.safe_load((manifests.DEPLOY / "compose.yaml").read_text())["services"]["vllm"]
    pod = manifests.restrictions("cpu", "claim")
    for key in ("read_only", "cap_drop", "security_opt"):
        assert service[key] == pod[key]
    assert service["ports"][0].startswith("127.0.0.1:")
    drain = int(arguments.parse(service["command"])["shutdown-timeout"])
    assert int(service["stop_grace_period"].removesuffix("s")) > drain + main.STOP_SECONDS


def disaggregated_services():
    """Compose's own `!reset` is not YAML's."""
    text = (manifests.DEPLOY / "compose.disaggregated.yaml").read_text()
    return yaml.safe_load(text.replace("!reset", ""))["services"]


@pytest.mark.parametrize("name", PAIR)
def test_a_pod_of_the_pair_is_the_gpu_pod_with_the_connector_of_the_compose_file(name):
    pod, plain = manifests.pod(name), manifests.pod("gpu.yaml")
    role = name.rpartition("-")[2]
    (container,) = plain["containers"]
    container["image"] += "-nixl"
    container["args"].append(disaggregated_services()[role]["command"][-1])
    address = {"fieldRef": {"fieldPath": "status.podIP"}}
    container["env"].insert(0, {"name": "VLLM_NIXL_SIDE_CHANNEL_HOST", "valueFrom": address})
    plain["volumes"][0]["persistentVolumeClaim"]["claimName"] = f"vllm-{role}-cache"
    assert pod == plain


def test_the_proxy_is_that_of_the_compose_file_and_finds_each_pod_by_its_own_address():
    (container,) = manifests.pod(PROXY)["containers"]
    tested = disaggregated_services()["proxy"]
    assert container["command"] == tested["entrypoint"]
    assert container["workingDir"] == tested["working_dir"]
    assert [word.replace("=vllm-", "=") for word in container["args"]] == tested["command"]
    named = {
        (each["kind"], each["metadata"]["name"]): each["spec"]
        for each in manifests.documents("disaggregated.yaml")
    }
    for service, deployment in {"prefill": "prefill", "decode": "decode", "disaggregated": "proxy"}.items():
        assert (
            named["Service", f"vllm-{service}"]["selector"]
            == named["Deployment", f"vllm-{deployment}"]["template"]["metadata"]["labels"]
        )
    for role in ("prefill", "decode"):
        assert named["Service", f"vllm-{role}"]["clusterIP"] == "None"
        assert ("PersistentVolumeClaim", f"vllm-{role}-cache") in named
