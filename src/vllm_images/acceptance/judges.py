"""Whether a model's answers are sound. Its quality is unknown, so these ask only what any working one gives."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from statistics import fmean
from typing import Any

from vllm_images import ui
from vllm_images.acceptance.results import Failed
from vllm_tools.common import tasks
from vllm_tools.common.tasks import QUESTION, RELATED, UNRELATED, Request

Ask = Callable[[Request], Any]

_REPEATS = re.compile(r"(.+?)\1{7}", re.DOTALL)
# Two rows of one batch can differ by rounding, even if the model ignores its input.
_SAME_DIRECTION = 0.9999
_WAV_HEADER = 44


def said(choice: dict[str, Any]) -> tuple[str, str]:
    """The reasoning and the answer, in a whole reply or in a piece of a stream."""
    message = choice.get("message") or choice.get("delta") or {}
    return message.get("reasoning") or "", message.get("content") or choice.get("text") or ""


def _has_varying_odds(ask: Ask, request: Request) -> bool:
    """Tells a weak model that repeats itself from one whose logits are NaN or constant."""
    with suppress(Failed, LookupError, TypeError):
        is_chat = request.kind == tasks.CHAT.kind
        odds = ask(request.but(logprobs=True if is_chat else 1))["choices"][0]["logprobs"]
        steps = [step["logprob"] for step in odds["content"]] if is_chat else odds["token_logprobs"]
        return len(set(_finite(steps))) > 1
    return False


def _text(ask: Ask, request: Request) -> str:
    choice = ask(request)["choices"][0]
    reasoning, answer = said(choice)
    text = answer if answer.strip() else reasoning
    if not text.strip():
        raise Failed(f"asked {QUESTION!r}, it said {answer!r}")
    if _REPEATS.search(text) and not _has_varying_odds(ask, request):
        raise Failed(f"it said {text!r}, and its log-probabilities are NaN, constant or missing")
    if answer.strip():
        return repr(answer)
    if choice["finish_reason"] != "length":
        raise Failed(
            f"it ended with no answer, after the reasoning {reasoning!r}",
            "Check that --reasoning-parser fits the model.",
        )
    return f"it reasons {reasoning!r}"


def _transcription(ask: Ask, request: Request) -> str:
    text = ask(request)["text"]
    if tasks.SPOKEN_WORD in text.lower():
        return repr(text)
    # A model of another language writes other words, but not the same ones for every recording.
    speech = tasks.RECORDING.read_bytes()
    silence = speech[:_WAV_HEADER].ljust(len(speech), b"\0")
    if not text.strip() or _REPEATS.search(text):
        raise Failed(f"for a sentence about the {tasks.SPOKEN_WORD}, it wrote {text!r}")
    if text == ask(request.but(file=silence))["text"]:
        raise Failed(f"it wrote {text!r} both for a sentence and for silence")
    return repr(text)


def _finite(numbers: list[Any]) -> list[float]:
    """In JSON, NaN and infinity usually become null. A row for each token is averaged."""
    if numbers and isinstance(numbers[0], list):
        return [fmean(column) for column in zip(*map(_finite, numbers), strict=True)]
    if not numbers or any(number is None or not math.isfinite(number) for number in numbers):
        raise Failed(f"its output is empty, NaN or infinite: {numbers[:4]}")
    return numbers


def _outputs(ask: Ask, request: Request, field: str) -> list[list[float]]:
    texts = [QUESTION, RELATED, UNRELATED]
    outputs = [_finite(each[field]) for each in ask(request.but(input=texts))["data"]]
    if len(outputs) != len(texts):
        raise Failed(f"it gave {len(outputs)} outputs for {len(texts)} texts")
    if outputs.count(outputs[0]) == len(outputs):
        raise Failed(f"it gives every text the same output, which starts with {outputs[0][:4]}")
    return outputs


def _cosine(one: list[float], other: list[float]) -> float:
    if not (lengths := math.hypot(*one) * math.hypot(*other)):
        raise Failed("one of its vectors is all zeros")
    return math.fsum(a * b for a, b in zip(one, other, strict=True)) / lengths


def _ranked(related: float, unrelated: float, measure: str) -> str:
    seen = f"the question's {measure} is {related:.4g} with its answer, and {unrelated:.4g} with another text"
    if related == unrelated:
        raise Failed(seen)
    if related < unrelated:  # vLLM also offers these tasks for a reward model, and one for another language.
        ui.warn(f"{seen}. If the model is meant to rank English text, it is broken.")
    return seen


def _embedding(ask: Ask, request: Request) -> str:
    question, *texts = _outputs(ask, request, "embedding")
    related, unrelated = (_cosine(question, text) for text in texts)
    if unrelated > _SAME_DIRECTION:
        raise Failed("it gives unrelated texts the same vector, apart from rounding")
    return _ranked(related, unrelated, "similarity")


def _reranking(ask: Ask, request: Request) -> str:
    scores = {
        request.body["documents"][each["index"]]: each["relevance_score"] for each in ask(request)["results"]
    }
    related, unrelated = _finite([scores[RELATED], scores[UNRELATED]])
    return _ranked(related, unrelated, "score")


def _numbers(ask: Ask, request: Request) -> str:
    field = "probs" if request.kind == tasks.CLASSIFICATION.kind else "data"
    return f"{len(_outputs(ask, request, field)[0])} numbers that depend on the text"


JUDGES: dict[str, Callable[[Ask, Request], str]] = {
    tasks.CHAT.kind: _text,
    tasks.COMPLETION.kind: _text,
    tasks.TRANSCRIPTION.kind: _transcription,
    tasks.EMBEDDING.kind: _embedding,
    tasks.RERANKING.kind: _reranking,
    tasks.CLASSIFICATION.kind: _numbers,
    tasks.POOLING.kind: _numbers,
}
