"""Detects contradicting inputs: the question is asked of each input alone, and the answers are compared."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from numbers import Real
from typing import Any, Protocol

import torch
from transformers import LogitsProcessor

from omnisteer.engine.prompts import Prompts
from omnisteer.errors import OmnisteerError
from omnisteer.methods import Branch, Query, QueryResult
from omnisteer.methods.answers import Answer, build_answer_query
from omnisteer.modalities import MODALITIES
from omnisteer.models.adapters import Adapter

_THRESHOLD = 0.35
_SOURCES = {"vision": "the picture", "audio": "the audio", "text": "the text"}


@dataclass(frozen=True)
class Conflict:
    """What one prompt's inputs say.

    Attributes:
        score: From 0, if no two answers oppose each other, to 1. None if the prompt was not checked, because it has
            fewer than two inputs or the model gave no answer for one of them.
        flagged: Whether the score is above the threshold. None if the prompt was not checked.
        answers: The plain model's short answer from each modality alone.
    """

    score: float | None
    flagged: bool | None
    answers: Mapping[str, str]

    @property
    def notice(self) -> str:
        """The disagreement in a sentence. Empty unless it is flagged."""
        claims = [f'{_SOURCES[name]} suggests "{answer.rstrip(".")}"' for name, answer in self.answers.items()]
        return f"The inputs conflict: {', '.join(claims[:-1])} and {claims[-1]}." if self.flagged else ""


@dataclass(frozen=True)
class ConflictOptions:
    """The options that `wrap` takes in every mode."""

    report_conflicts: bool = False
    conflict_threshold: float | None = None  # None is `get_default_threshold`.

    def __post_init__(self) -> None:
        if not isinstance(self.report_conflicts, bool):
            raise OmnisteerError(f"report_conflicts must be True or False, not {self.report_conflicts!r}.")
        if (threshold := self.conflict_threshold) is None:
            return
        if isinstance(threshold, bool) or not isinstance(threshold, Real) or not 0 <= threshold <= 1:
            raise OmnisteerError(f"conflict_threshold must be a number from 0 to 1, not {threshold!r}.")


def get_default_threshold(model: Any) -> float:
    """A checkpoint's config may hold its own `conflict_threshold`."""
    return getattr(model.config, "conflict_threshold", _THRESHOLD)


class QueryRunner(Protocol):
    """An engine, or the server's loop around one."""

    adapter: Adapter

    def run_queries(self, prompts: Prompts, queries: Sequence[tuple[int, Query]]) -> list[QueryResult | None]: ...


def find_conflicts(engine: QueryRunner, prompts: Prompts, threshold: float | None = None) -> list[Conflict]:
    """One for each row of `prompts`. It costs a prefill and a few decoding steps for each modality, and for none."""
    threshold = get_default_threshold(engine.adapter.generation_model) if threshold is None else threshold
    queries = [
        (row, build_answer_query(*keep))
        for row, present in enumerate(prompts.present)
        if len(present) > 1
        for keep in ((), *((modality,) for modality in present))
    ]
    results: list[dict[Query, QueryResult | None]] = [{} for _ in prompts.present]
    for (row, query), result in zip(queries, engine.run_queries(prompts, queries), strict=True):
        results[row][query] = result
    return [assess_conflict(row_results, threshold) for row_results in results]


def assess_conflict(results: Mapping[Query, QueryResult | None], threshold: float) -> Conflict:
    """The score is the highest geometric mean of the decisiveness of two answers that oppose each other.

    So an input that has no answer to the question, such as a caption about something else, contradicts nothing.
    """
    if (prior_result := results.get(build_answer_query())) is None:
        return Conflict(None, None, {})
    prior = Answer(prior_result)
    answers = {
        modality: answer
        for modality in MODALITIES
        if (result := results.get(build_answer_query(modality))) and (answer := Answer(result, prior)).words
    }
    pairs = [
        (one, other) for one, other in combinations(answers.values(), 2) if one.opposes(other) and other.opposes(one)
    ]
    score = max((math.sqrt(one.decisiveness * other.decisiveness) for one, other in pairs), default=0.0)
    texts = {modality: answer.text for modality, answer in answers.items()}
    if score <= threshold and len(answers) < len(results) - 1:  # The input without an answer may still conflict.
        return Conflict(None, None, texts)
    return Conflict(score, score > threshold, texts)


class ConflictNoticeProcessor(LogitsProcessor):
    """Makes each flagged row's answer open with its notice. A reasoning trace or a header comes before it."""

    def __init__(self, adapter: Adapter, prompts: Prompts, conflicts: Sequence[Conflict], prompt_length: int) -> None:
        self._reply_format, self._prompt_length = adapter.reply_format, prompt_length
        self._notices = [adapter.prompt_editor.encode_reply(one.notice) if one.flagged else [] for one in conflicts]
        self._prompt_ids = prompts.get_token_ids(Branch(frozenset(MODALITIES)))

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> Any:
        if not any(self._notices):
            return scores
        scores, copies = scores.clone(), len(input_ids) // len(self._notices)
        rows = zip(input_ids[:, self._prompt_length :].tolist(), scores.argmax(-1).tolist(), strict=True)
        for row, (reply_ids, next_id) in enumerate(rows):
            notice, parser = (
                self._notices[row // copies],
                self._reply_format.create_parser(self._prompt_ids[row // copies]),
            )
            for token_id in (*reply_ids, next_id):
                parser.feed(token_id)
            if parser.answer_start is not None and (index := len(reply_ids) - parser.answer_start) < len(notice):
                scores[row] = -math.inf
                scores[row, notice[index]] = 0.0
        return scores
