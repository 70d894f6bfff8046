"""`vllm-images warm` on the host, against an engine that answers from a table."""

import json
from pathlib import Path

import pytest

from support.scripted_docker import scripted_docker
from vllm_images import warm
from vllm_images.engine import Engine
from vllm_images.network import Network
from vllm_images.serve.plan import Plan
from vllm_tools.common.model import VARIABLE
from vllm_tools.image.start.warm import RUNS
from vllm_tools.spec.errors import ToolError

CPU = {"vllm-images.device": "cpu"}


def engine_with(folder: Path, labels: dict[str, str] | None, variables: list[str], **more: object) -> Engine:
    """Its `build` fails unless the label names the earlier hardware and the new."""
    details = {
        "Size": 1,
        "Architecture": "arm64",
        "RepoTags": ["image"],
        "Config": {"Labels": labels, "Env": variables},
    }
    answers = {
        "image inspect": [details | more],
        "info": {},
        f"build --platform=linux/arm64 --label={warm.LABEL}=old; new": "",
    }
    return scripted_docker(folder, answers | dict.fromkeys(("run", "tag", "image rm", "version"), ""))


@pytest.mark.parametrize(
    ("labels", "said"),
    [
        (None, "has no launcher"),
        (CPU | {"vllm-images.target": "vllm-dev"}, "starts no server"),
        (CPU, "holds no model"),
    ],
)
def test_an_unfit_image_is_refused(tmp_path: Path, labels: dict[str, str] | None, said: str) -> None:
    with pytest.raises(ToolError, match=said):
        warm.warm(engine_with(tmp_path, labels, []), "image", "warmed")


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ({"RepoTags": []}, "has no name"),
        ({"Config": {"Labels": CPU, "OnBuild": ["RUN make"]}}, "has ONBUILD"),
    ],
)
def test_an_image_that_a_build_would_change_or_lose_is_refused(
    tmp_path: Path, more: dict[str, object], said: str
) -> None:
    with pytest.raises(ToolError, match=said):
        warm.warm(engine_with(tmp_path, CPU, [], **more), "image", "warmed")


def test_the_images_model_is_served_and_its_earlier_hardware_stays(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture[str]
) -> None:
    def serve_once(plan: Plan, layer: Path) -> None:
        assert plan.held and plan.model == "acme/tiny"
        (runs := layer / "cpu/code" / RUNS).mkdir(parents=True)
        (runs / "run.json").write_text(json.dumps({"hardware": "new"}))

    monkeypatch.setattr(warm, "host_network", Network)
    monkeypatch.setattr(warm, "_serve_once", serve_once)
    warm.warm(engine_with(tmp_path, CPU | {warm.LABEL: "old"}, [f"{VARIABLE}=acme/tiny"]), "image", "warmed")
    assert "Warmed warmed" in capsys.readouterr().err
