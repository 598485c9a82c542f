"""The messages between an engine and its callers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from transformers import LogitsProcessor

from omnisteer.engine.prompts import Prompts
from omnisteer.methods import Branch, Evidence, Method, Plain

DEFAULT_REASONING_TOKENS = 8192


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How a request's tokens are chosen.

    Attributes:
        max_new_tokens: The token limit of the reply. 0 only prefills the prompt.
        max_reasoning_tokens: Tokens of a reasoning trace or reply header that do not count towards `max_new_tokens`.
        force_answer: Close a trace that reaches `max_reasoning_tokens`, so that the answer starts there.
        generation_options: Overrides of the checkpoint's generation config, as `generate()` takes them. Decoding is
            greedy unless they set `do_sample`. None ignores that config's penalties and bans.
        presence_penalty: Subtracted from the logit of each token that the reply holds.
        frequency_penalty: Subtracted from a token's logit for each of its occurrences in the reply.
        logits_processors: Run after the penalties and before the plausibility mask. They get one unpadded row.
        seed: Seeds this request's own random generator.
        forced_token_ids: The first tokens of the reply, emitted whatever the logits are.
    """

    max_new_tokens: int
    max_reasoning_tokens: int = 0
    force_answer: bool = False
    generation_options: Mapping[str, Any] | None = field(default_factory=dict)
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logits_processors: Sequence[LogitsProcessor] = ()
    seed: int | None = None
    forced_token_ids: Sequence[int] = ()

    @classmethod
    def from_limit(cls, max_new_tokens: int | None, default_answer_tokens: int) -> SamplingParams:
        """A user's `max_new_tokens` limits the whole reply. The default limits the answer, and lets a trace finish."""
        if max_new_tokens is None:
            return cls(max_new_tokens=default_answer_tokens, max_reasoning_tokens=DEFAULT_REASONING_TOKENS)
        return cls(max_new_tokens=max_new_tokens)


@dataclass(frozen=True, eq=False)
class Request:
    """One reply to one prompt. Requests on the same `prompts` object share their branches while their tokens agree.

    Attributes:
        prompts: A batch of prompts, from `Engine.prepare_prompt` or `read_prompts`.
        row: The index of this request's prompt in `prompts`.
        branch: Treat this branch as the whole prompt, such as the prompt without its audio.
        focus: Replaces `method.focus`.
        leader: Emit the tokens of this request, which must be added earlier and in the same step.
        output_logits: Return the logits before each token of the answer, or of the whole reply.
        logit_token_ids: Return only these columns of the logits.
        output_log_probs: Return each token's log-probability, after the plausibility mask and without penalties.
        top_log_prob_count: Return this many of the likeliest tokens at each step, scored likewise.
        output_hidden_states: Return each layer's hidden state at the last prompt token.
        output_steering: Return a `SteeringTrace`.
    """

    prompts: Prompts
    sampling: SamplingParams
    method: Method = Plain()
    row: int = 0
    branch: Branch | None = None
    focus: Evidence | None = None
    leader: Request | None = None
    output_logits: Literal["answer", "all"] | None = None
    logit_token_ids: Sequence[int] | None = None
    output_log_probs: bool = False
    top_log_prob_count: int = 0
    output_hidden_states: bool = False
    output_steering: bool = False

    @property
    def is_isolated(self) -> bool:
        """Whether the request runs in the batch of layer methods, which is sampled after the other."""
        return self.method.edits_layers or (self.leader is not None and self.leader.is_isolated)


@dataclass(frozen=True)
class SteeringTrace:
    """The steering of one reply.

    Attributes:
        applied: False if the reply is the plain model's, because the mode does not apply or chose to leave it alone.
        modalities: The evidence in the prompt.
        focus: The modalities that the question was taken to be about.
        changed_token_count: The steps at which the steered top token differs from the plain model's.
    """

    mode: str
    applied: bool
    modalities: Evidence
    focus: Evidence
    changed_token_count: int

    def to_dict(self) -> dict[str, Any]:
        """The fields as JSON values."""
        return vars(self) | {"modalities": sorted(self.modalities), "focus": sorted(self.focus)}


@dataclass(eq=False)
class RequestOutput:
    """A request's results so far.

    Attributes:
        token_ids: Every generated token, including a reasoning trace and the end-of-sequence token.
        finish_reason: None until the request has finished.
        error: The exception that ended the request, if `finish_reason` is "error".
        answer_start: The index in `token_ids` of the answer's first token. None if no answer has started.
        has_answer: False if the reply ended inside a trace or a header. Set when the request finishes.
        reasoning: The text of that trace and header. Set when the request finishes.
        text: The answer without its trace, header and special tokens. Set when the request finishes.
        logits: Steered float32 logits before penalties and the plausibility mask, each [vocabulary], for the
            tokens that `Request.output_logits` names.
        log_probs: One for each of `token_ids`.
        top_log_probs: For each of `token_ids`, the log-probabilities of the likeliest token ids, in descending order.
        steering: Covers the tokens so far.
        prefill_token_count: The tokens that this request's branches and queries need before its first token.
        branch_count: The sequences that each later token extends.
        head_input: The head's input at the last prompt token, [hidden]. Set if `max_new_tokens` is 0 or
            `output_hidden_states` is set.
        hidden_states: [layers + 1, hidden].
    """

    request: Request
    token_ids: list[int] = field(default_factory=list)
    finish_reason: Literal["stop", "length", "error"] | None = None
    error: Exception | None = None
    answer_start: int | None = None
    has_answer: bool = False
    reasoning: str = ""
    text: str = ""
    logits: list[torch.Tensor] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    top_log_probs: list[dict[int, float]] = field(default_factory=list)
    steering: SteeringTrace | None = None
    prefill_token_count: int = 0
    branch_count: int = 0
    head_input: torch.Tensor | None = None
    hidden_states: torch.Tensor | None = None
