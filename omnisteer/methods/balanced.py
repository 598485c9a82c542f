"""Balanced decoding: overrides the model only for an input that is relevant to the question and decisive by itself."""

from dataclasses import dataclass

import torch

from omnisteer.methods.answers import Answer, build_answer_query, split_words
from omnisteer.methods.base import Branch, Method, Plain, Query, RequestContext, Step
from omnisteer.methods.plausibility import compute_margin
from omnisteer.methods.router import route_question
from omnisteer.modalities import MODALITIES, Evidence

_PRIOR_QUERY = build_answer_query()
_PREVIEW_TOKENS = 48
# An answer whose probability is spread over synonyms ("crow", "raven", "bird") can still rule out another ("frog").
_WEAK_THRESHOLD_RATIO = 0.25
_MIN_BAYES_FACTOR = 400


@dataclass(frozen=True, kw_only=True)
class Balanced(Method):
    """Decides once for each reply whether to follow one input m, with z = (1 - alpha) * z_full + alpha * z_m.

    Inputs are asked alone for a one-word answer (see `answers.Answer`), and m is chosen in two cases:

    - The question's focus leaves out some input. m is the focus, if its answer is decisive and opposes that input's or
      the full prompt's.
    - The focus is all three inputs, and they give three decisive answers that oppose each other. m then has the most
      informative one, which is the least likely without evidence. Two inputs are never arbitrated, because one misread
      input is enough to make them disagree.

    The override applies only if the plain greedy reply states an opposed answer and not m's. Every other reply is the
    plain model's, token for token, and is decoded without side branches. A prompt of embeddings takes no query, so
    there a narrower `focus` is always followed, and any other reply is plain.

    Attributes:
        alpha: The weight of m's logits. 0 is the plain model.
        beta: Masks the tokens that are less than `beta` times as likely as the likeliest, in both branches.
        threshold: The minimum decisiveness of m's answer. In the first case, a quarter of it is enough against an
            answer with a Bayes factor of 400, and 0 follows the focus without any query.
    """

    name = "balanced"
    version = 2
    tuning_grid = {"threshold": (0.45, 0.3, 0.6, 0.9), "alpha": (1.0, 0.65)}
    reads_question = True

    alpha: float = 1.0
    beta: float = 0.1
    threshold: float = 0.45

    def __post_init__(self) -> None:
        for option in ("alpha", "beta", "threshold"):
            self._check_range(option, 0, 1)

    def applies(self, present: Evidence) -> bool:
        return len(present) > 1 and self.alpha > 0

    def focus(self, question: str, present: Evidence) -> Evidence:
        return route_question(question) & present or present

    def specialize(self, context: RequestContext) -> Method:
        """Runs again after each stage of queries, and returns `Plain()` as soon as one rules out an override."""
        if context.focus < context.present:
            return self._check_focus(context)
        return (
            self._check_three_way_conflict(context)
            if context.can_ask and len(context.present) == len(MODALITIES)
            else Plain()
        )

    def _check_focus(self, context: RequestContext) -> Method:
        if not (self.threshold and context.can_ask):
            return _Override(alpha=self.alpha, beta=self.beta, keep=context.focus)
        if stage := self._build_stage(context, _PRIOR_QUERY, build_answer_query(*context.focus)):
            return stage
        (answer,) = _read_answers(context, [build_answer_query(*context.focus)])
        if answer.decisiveness < _WEAK_THRESHOLD_RATIO * self.threshold:
            return Plain()
        queries = [build_answer_query(name) for name in MODALITIES if name in context.present - context.focus]
        queries.append(build_answer_query(*context.present))
        if stage := self._build_stage(context, *queries):
            return stage
        rivals = [rival for rival in _read_answers(context, queries) if answer.opposes(rival)]
        if answer.decisiveness < self.threshold:
            rivals = [rival for rival in rivals if answer.compute_bayes_factor(rival) >= _MIN_BAYES_FACTOR]
        return self._check_plain_reply(context, context.focus, answer, rivals) if rivals else Plain()

    def _check_three_way_conflict(self, context: RequestContext) -> Method:
        answers: dict[str, Answer] = {}
        for modality in reversed(MODALITIES):  # Text has the shortest prefill.
            if stage := self._build_stage(context, _PRIOR_QUERY, build_answer_query(modality)):
                return stage
            (answer,) = _read_answers(context, [build_answer_query(modality)])
            is_opposed = all(answer.opposes(other) and other.opposes(answer) for other in answers.values())
            if answer.decisiveness < self.threshold or not is_opposed:
                return Plain()
            answers[modality] = answer
        modality = min(answers, key=lambda name: answers[name].prior_probability)
        return self._check_plain_reply(context, frozenset({modality}), answers.pop(modality), list(answers.values()))

    def _check_plain_reply(
        self, context: RequestContext, keep: Evidence, answer: Answer, rivals: list[Answer]
    ) -> Method:
        """Follow the inputs in `keep` if the start of the plain reply states one of `rivals`, and not `answer`."""
        query = Query(Branch(context.present), max_new_tokens=_PREVIEW_TOKENS)
        if stage := self._build_stage(context, query):
            return stage
        preview = context.results[query]
        if context.focus == context.present and len(preview.token_ids) == _PREVIEW_TOKENS:
            return Plain()  # The rest of the reply may report the other inputs.
        stated = split_words(preview.text)
        if any(rival.words - answer.words <= stated and not answer.words - rival.words <= stated for rival in rivals):
            return _Override(alpha=self.alpha, beta=self.beta, keep=keep)
        return Plain()

    def _build_stage(self, context: RequestContext, *queries: Query) -> Method | None:
        """The stage that runs `queries`, or None if `context` has their results."""
        is_complete = all(query in context.results for query in queries)
        return None if is_complete else _QueryStage(method=self, pending=queries)


@dataclass(frozen=True, kw_only=True)
class _QueryStage(Method):
    """Runs the `pending` queries, and hands the decision back to `method`."""

    name = "balanced"

    method: Method
    pending: tuple[Query, ...]

    def queries(self, present: Evidence) -> tuple[Query, ...]:
        return self.pending

    def specialize(self, context: RequestContext) -> Method:
        return self.method.specialize(context)


@dataclass(frozen=True, kw_only=True)
class _Override(Method):
    """Interpolates towards the branch with only the inputs in `keep`. Unlike extrapolation, this adds no repetition."""

    name = "balanced"

    alpha: float
    beta: float
    keep: Evidence

    def branches(self, present: Evidence) -> tuple[Branch, ...]:
        return (Branch(self.keep),)

    def combine(self, step: Step) -> torch.Tensor:
        return step.full.lerp(step.only(*self.keep), self.alpha)

    def margin(self, step: Step) -> torch.Tensor | None:
        margins = compute_margin(torch.stack([step.full, step.only(*self.keep)]), self.beta)
        return None if margins is None else margins.amax(0)


def _read_answers(context: RequestContext, queries: list[Query]) -> list[Answer]:
    prior = Answer(context.results[_PRIOR_QUERY])
    return [Answer(context.results[query], prior) for query in queries]
