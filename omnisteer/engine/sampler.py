"""Chooses each request's next token from its steered logits, and decides when the request ends."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, cast

import torch
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from omnisteer.compat.transformers import build_logits_processors, resolve_generation_config
from omnisteer.engine.combiner import SteeredLogits
from omnisteer.engine.request import RequestOutput, SamplingParams, SteeringTrace
from omnisteer.engine.sequence import SequenceGroup
from omnisteer.methods import Branch
from omnisteer.methods.plausibility import is_allowed, mask_implausible
from omnisteer.models.adapters import Adapter

_MAX_CLOSING_TOKENS = 32  # Room for the forced end of a trace.


class PlausibilityMask(LogitsProcessor):
    """Runs after the bans and the user's processors, so that it knows which tokens are still allowed.

    Attributes:
        margin: [rows, positions, vocabulary], or None to mask nothing.
        seq_len: The length of `input_ids` at the margin's last position.
    """

    def __init__(self) -> None:
        self.margin: torch.Tensor | None = None
        self.seq_len = 0

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> Any:
        offset = self.seq_len - input_ids.shape[1]
        if self.margin is None or not 0 <= offset < self.margin.shape[1]:  # A draft token is verified later.
            return scores
        return mask_implausible(scores, self.margin[:, -1 - offset].to(scores.device))


class OccurrencePenalty(LogitsProcessor):
    """OpenAI's presence and frequency penalties, on the tokens of `input_ids` after `prompt_length`."""

    def __init__(self, params: SamplingParams, prompt_length: int) -> None:
        self._params, self._prompt_length = params, prompt_length

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> Any:
        reply_ids = input_ids[:, self._prompt_length :]
        counts = torch.zeros_like(scores).scatter_add_(1, reply_ids, scores.new_ones(reply_ids.shape))
        return scores - self._params.frequency_penalty * counts - self._params.presence_penalty * (counts > 0)


@dataclass(frozen=True)
class TokenLogits:
    """One request's steered logits for its next token.

    Attributes:
        logits: [vocabulary], as is `margin`.
        greedy_id: The top token after the plausibility mask.
        is_changed: Whether the plain model's top token is another. False if the plain logits were not computed.
    """

    logits: torch.Tensor
    margin: torch.Tensor | None
    greedy_id: int
    is_changed: bool


def split_logits(steered: SteeredLogits) -> Iterator[TokenLogits]:
    """Yield each row of `steered` at its last position."""
    logits, margin = steered.logits[:, -1], None if steered.margin is None else steered.margin[:, -1]
    greedy_ids = (logits if margin is None else mask_implausible(logits, margin)).argmax(-1).tolist()
    plain_ids = greedy_ids if steered.plain is None else steered.plain[:, -1].argmax(-1).tolist()
    for row, (greedy_id, plain_id) in enumerate(zip(greedy_ids, plain_ids, strict=True)):
        yield TokenLogits(logits[row], None if margin is None else margin[row], greedy_id, greedy_id != plain_id)


class Sampler:
    """Creates the sampling states of one engine's requests."""

    def __init__(self, adapter: Adapter, device: torch.device) -> None:
        self._adapter, self._device = adapter, device
        self._last_config: tuple[dict[str, Any], GenerationConfig] | None = None

    def create(self, group: SequenceGroup, leader: RequestOutput | None = None) -> RequestSampler:
        options = {"do_sample": False, "num_beams": 1, **(group.request.sampling.generation_options or {})}
        if self._last_config is None or self._last_config[0] != options:
            config = resolve_generation_config(self._adapter.generation_model, None, options)
            if config.eos_token_id is None and "eos_token_id" not in options:
                config.eos_token_id = self._adapter.processor.tokenizer.eos_token_id  # As for Qwen3-Omni's thinker.
            self._last_config = options, config
        return RequestSampler(self._adapter, self._device, self._last_config[1], group, leader)


class RequestSampler:
    """The sampling state of one request. It writes the request's `output`.

    Attributes:
        cached_token_count: The tokens of the reply that are in the KV cache. It restarts at 0 after a preemption.
        processors: The logits processors, in order.
        end_ids: The end-of-sequence token ids.
    """

    def __init__(
        self,
        adapter: Adapter,
        device: torch.device,
        config: GenerationConfig,
        group: SequenceGroup,
        leader: RequestOutput | None,
    ) -> None:
        self.group, self.output = group, RequestOutput(group.request)
        self.cached_token_count, self.was_preempted = 0, False
        self._leader, self._params, self._device = leader, group.request.sampling, device
        prompts, row, branch = group.get_key(Branch(group.present))
        self._prompt_ids = prompts.get_token_ids(branch)[row] if "input_ids" in prompts.full else []
        self._max_length = adapter.context_length - len(self._prompt_ids)
        self._parser = adapter.reply_format.create_parser(self._prompt_ids)
        self._forced_ids = list(self._params.forced_token_ids)
        self.end_ids = set(config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id])
        self._mask, self._generator = PlausibilityMask(), None
        self.processors = LogitsProcessorList([self._mask])
        if self._params.generation_options is not None and self._params.max_new_tokens:
            prompt_ids = torch.tensor([self._prompt_ids], dtype=torch.long, device=device)
            self.processors = build_logits_processors(
                adapter.generation_model, config, prompt_ids, self._params.max_new_tokens, self._mask
            )
        processors = list(self._params.logits_processors)
        if self._params.presence_penalty or self._params.frequency_penalty:
            processors.insert(0, OccurrencePenalty(self._params, len(self._prompt_ids)))
        for processor in processors:
            self.processors.insert(self.processors.index(self._mask), processor)
        if config.do_sample:
            seed = secrets.randbits(63) if self._params.seed is None else self._params.seed
            self._generator = torch.Generator(device).manual_seed(seed)

    @property
    def does_sample(self) -> bool:
        """False for greedy decoding."""
        return self._generator is not None

    @property
    def needs_token(self) -> bool:
        """False once the request has finished, and while it recomputes its tokens after a preemption."""
        return self.output.finish_reason is None and self.cached_token_count == len(self.output.token_ids)

    @property
    def max_remaining_tokens(self) -> float:
        """An upper bound, provided that no reasoning trace opens later."""
        params, parser = self._params, self._parser
        max_preamble_length = params.max_reasoning_tokens + (_MAX_CLOSING_TOKENS if params.force_answer else 0)
        is_open = parser.is_in_preamble and (params.force_answer or parser.preamble_length > 0)
        preamble_length = max_preamble_length if is_open else min(parser.preamble_length, max_preamble_length)
        return min(params.max_new_tokens + preamble_length, self._max_length) - len(self.output.token_ids)

    def append_token(self, row: TokenLogits) -> None:
        """Choose the next token from `row`, and record it."""
        output = self.output
        logits, margin, token_id = row.logits, row.margin, row.greedy_id
        if len(self.processors) > 1 or self._generator:
            input_ids = torch.tensor([self._prompt_ids + output.token_ids], dtype=torch.long, device=self._device)
            self._mask.margin, self._mask.seq_len = None if margin is None else margin[None, None], input_ids.shape[1]
            scores = self.processors(cast(torch.LongTensor, input_ids), logits[None].to(self._device, copy=True))[0]
            drawn = scores.softmax(-1).multinomial(1, generator=self._generator) if self._generator else scores.argmax()
            token_id = int(drawn)
        self.record_token(token_id, row)

    def record_token(self, token_id: int, row: TokenLogits) -> None:
        """Append `token_id`, which was chosen from `row`, or the token that is forced in its place."""
        request, output, parser = self.group.request, self.output, self._parser
        logits, margin, token_id = row.logits, row.margin, self._override_token(token_id)
        output.token_ids.append(token_id)
        parser.feed(token_id)
        output.answer_start = parser.answer_start
        if request.output_log_probs or request.top_log_prob_count:
            self._record_log_probs((logits if margin is None else mask_implausible(logits, margin)).log_softmax(-1))
        if request.output_steering:
            group, count = self.group, row.is_changed + (output.steering.changed_token_count if output.steering else 0)
            output.steering = SteeringTrace(request.method.name, group.is_steered, group.present, group.focus, count)
        if request.output_logits:
            columns = request.logit_token_ids
            output.logits.append(logits.clone() if columns is None else logits[list(columns)])
        if request.output_logits == "answer":
            del output.logits[: len(output.logits) - (len(output.token_ids) - parser.earliest_answer_start)]
        if self._leader is not None:
            if self._leader.finish_reason and len(output.token_ids) == len(self._leader.token_ids):
                self.finish(self._leader.finish_reason, self._leader.error)
        elif token_id in self.end_ids and not self._forced_ids:
            self.finish("stop")
        elif self.max_remaining_tokens <= 0:
            self.finish("length")

    def finish(self, reason: Literal["stop", "length", "error"], error: Exception | None = None) -> None:
        """End the request for `reason`, and decode its text."""
        output, parser = self.output, self._parser
        parser.finish()
        output.finish_reason, output.error, output.answer_start = reason, error, parser.answer_start
        if parser.answer_start is None and self.group.request.output_logits == "answer":
            output.logits.clear()
        output.has_answer = parser.preamble_length < len(output.token_ids)
        output.reasoning, output.text = parser.decode(output.token_ids)

    def preempt(self) -> None:
        """Forget the request's slots. Its prompt and its tokens so far are recomputed when it is admitted again."""
        self.group, self.cached_token_count, self.was_preempted = (
            SequenceGroup.from_request(self.group.request),
            0,
            True,
        )

    def _record_log_probs(self, log_probs: torch.Tensor) -> None:
        self.output.log_probs.append(float(log_probs[self.output.token_ids[-1]]))
        if count := self.group.request.top_log_prob_count:
            values, token_ids = log_probs.topk(min(count, len(log_probs)))
            mask = is_allowed(values)
            self.output.top_log_probs.append(dict(zip(token_ids[mask].tolist(), values[mask].tolist(), strict=True)))

    def _override_token(self, token_id: int) -> int:
        params, length = self._params, len(self.output.token_ids)
        if self._leader is not None:
            return self._leader.token_ids[length]
        is_exhausted = length >= params.max_reasoning_tokens or token_id in self.end_ids
        if params.force_answer and is_exhausted and not self._forced_ids:
            self._forced_ids = self._parser.get_closing_token_ids()
        return self._forced_ids.pop(0) if self._forced_ids else token_id
