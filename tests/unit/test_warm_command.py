"""`vllm-images warm` on the host, against an engine that answers from a table."""

from pathlib import Path

import pytest

from support.scripted_docker import scripted_docker
from vllm_images import warm
from vllm_images.engine import Engine
from vllm_images.network import Network
from vllm_images.serve.plan import Plan
from vllm_tools.common.model import VARIABLE
from vllm_tools.image.start.warm.report import Report, agree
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


STEPS = [{"a": -1.0, "b": -1.1}, {"c": -0.5, "d": -2.0}]
COLD = Report("new", 90, ["greedy"], [STEPS, [0.6, 0.8]], [])


@pytest.fixture
def warm_with(tmp_path, monkeypatch, capsys):
    """Warms an image whose proof gives this report. Returns what was said. Its `tags` are the names given so far."""

    def run(proof: Report) -> str:
        def serve_once(plan: Plan, result: Path, proving: bool = False) -> Report:
            assert plan.held and plan.model == "acme/tiny"
            assert plan.image.startswith("warmed-") if proving else plan.image == "image"
            result.mkdir()
            return proof if proving else COLD

        monkeypatch.setattr(warm, "_serve_once", serve_once)
        engine = engine_with(tmp_path, CPU | {warm.LABEL: "old"}, [f"{VARIABLE}=acme/tiny"])
        warm.warm(engine, "image", "warmed")
        return capsys.readouterr().err

    def noting(engine, *words, **options):
        run.tags += words[-1:] if words[0] == "tag" else ()
        return plain(engine, *words, **options)

    run.tags, plain = (), Engine.run
    monkeypatch.setattr(warm, "host_network", Network)
    monkeypatch.setattr(Engine, "run", noting)
    return run


def test_the_images_model_is_served_and_its_earlier_hardware_stays(warm_with):
    said = warm_with(COLD._replace(seconds=20))
    assert "Its answers are the same.\nIt compiled nothing.\nWarmed warmed" in said
    assert "ready after 20 s, and image after 90 s" in said
    assert "warmed" in warm_with.tags


def test_what_a_replica_still_compiles_is_named(warm_with):
    said = warm_with(COLD._replace(compiled=["triton/a.cubin"]))
    assert "warning: Each replica will still compile triton/a.cubin (1 in all)." in said


def test_an_image_with_other_answers_does_not_get_the_name(warm_with):
    with pytest.raises(ToolError, match="gave other answers"):
        warm_with(COLD._replace(answers=[STEPS, [0.8, 0.6]]))
    assert "warmed" not in warm_with.tags


@pytest.mark.parametrize(
    ("steps", "agreed"),
    [
        ([{"a": -1.1, "b": -1.2}, STEPS[1]], True),
        ([{"b": -1.0, "a": -1.1}, {"x": -0.1}], True),
        ([{"b": -0.2, "a": -3.0}, STEPS[1]], False),
        ([STEPS[0], {"x": -0.5, "y": -2.0}], False),
        ([STEPS[0], {"c": float("nan"), "d": -2.0}], False),
        (STEPS[:1], False),
    ],
    ids=["rounding", "a near tie", "another token", "a later token", "not a number", "cut short"],
)
def test_answers_may_differ_only_by_rounding(steps, agreed):
    assert agree(COLD, COLD._replace(answers=[steps, COLD.answers[1]])) == agreed


@pytest.mark.parametrize(
    ("in_image", "on_host", "expected"),
    [([], None, "1"), (["FAST_START=0"], None, "0"), ([], "off", "0"), (["FAST_START=0"], "1", "1")],
)
def test_the_image_starts_as_it_was_warmed(tmp_path, monkeypatch, in_image, on_host, expected):
    monkeypatch.setenv("FAST_START", on_host) if on_host else monkeypatch.delenv("FAST_START", raising=False)
    plan = Plan(engine_with(tmp_path, CPU, in_image), Network(), "image", "model", [], "cpu")
    warm._add_layer(plan, "base", "arm64", tmp_path, "warmed", "old; new")
    assert (tmp_path / "Dockerfile").read_text().endswith(f"ENV FAST_START={expected}")
    assert plan.variables()["FAST_START"] == (on_host or expected)
