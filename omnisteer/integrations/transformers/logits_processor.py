"""Steering as a `LogitsProcessor`, for a plain `generate()`."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from transformers import LogitsProcessor

from omnisteer.compat.transformers import get_active_generate_inputs
from omnisteer.engine.conflicts import Conflict, ConflictNoticeProcessor, find_conflicts
from omnisteer.engine.engine import Engine
from omnisteer.engine.modes import build_steering
from omnisteer.engine.prompts import infer_attention_mask, mark_evidence, read_prompts
from omnisteer.engine.runner.model_runner import ModelRunner
from omnisteer.engine.session import DecodingSession
from omnisteer.engine.steering import get_steering
from omnisteer.engine.steering_config import SteeringConfig
from omnisteer.engine.verification import verify
from omnisteer.errors import OmnisteerError
from omnisteer.methods import Method
from omnisteer.methods.plausibility import is_allowed, mask_implausible
from omnisteer.protocols import Model, Processor


class BiasMitigationProcessor(LogitsProcessor):
    """Steers `model.generate(**inputs, logits_processor=[this])`. It takes `wrap`'s options.

    A processor is shown neither raw logits nor hidden states, so it reads the full prompt again, as one more row
    beside its branches. `wrap` does not, and is faster. Bans are kept, and a penalty lowers a steered score by as
    much as it lowered the plain one.
    """

    supports_continuous_batching = False

    def __init__(
        self,
        model: Model,
        inputs: Mapping[str, Any],
        mode: str | Method | SteeringConfig | None = None,
        *,
        processor: Processor | None = None,
        evidence: Any = None,
        focus: Any = None,
        **options: Any,
    ) -> None:
        if get_steering(model) is not None:
            raise OmnisteerError("This model is already steered. Pass omnisteer.unwrap(model), or drop the processor.")
        self._steering = build_steering(model, processor, mode, **options)
        adapter = self._steering.adapter
        if not isinstance(inputs, Mapping):
            raise OmnisteerError(f"inputs must be all of the processor's output, not a {type(inputs).__name__}.")
        masked = infer_attention_mask(adapter.generation_model, inputs, adapter.generation_model.generation_config)
        self._prompts = read_prompts(adapter, mark_evidence(adapter, masked, evidence))
        self._prompts.require_media()
        self._focus = self._steering.resolve_focus(focus, len(self._prompts.present))
        self._steering.check_call(self._prompts)
        self._prompt_ids = inputs.get("input_ids", torch.zeros(len(self._prompts.mask), 0, dtype=torch.long))
        self._session: DecodingSession | None = None
        self._vocab_size = 0
        self._notices = None
        if self._steering.conflicts.report_conflicts:
            self._notices = ConflictNoticeProcessor(adapter, self._prompts, self.conflicts, self._prompt_ids.shape[1])

    @cached_property
    def conflicts(self) -> list[Conflict]:
        """For each row, what its inputs say alone and whether they contradict each other. Computed on first use."""
        verify(adapter := self._steering.adapter)
        return find_conflicts(Engine(ModelRunner(adapter)), self._prompts, self._steering.conflicts.conflict_threshold)

    @torch.no_grad()
    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> Any:
        if self._vocab_size not in (0, scores.shape[-1]) and hasattr(self._steering.adapter.model, "talker"):
            return scores  # Qwen passes the thinker's processors on to its talker, whose tokens are audio codes.
        self._check_inputs(input_ids)
        if self._session is None:
            engine = Engine(ModelRunner(self._steering.adapter))
            self._session = DecodingSession(
                engine, self._steering.method, self._prompts, self._focus, output_plain=True
            )
            engine.encoder_cache.clear()
        self._vocab_size = scores.shape[-1]
        steered = self._session.advance(input_ids[:, self._prompt_ids.shape[1] :], output_plain=True)
        assert steered.plain is not None
        result = _apply_penalties(steered.logits[:, 0].to(scores.device), steered.plain[:, 0].to(scores.device), scores)
        if steered.margin is not None:
            result = mask_implausible(result, steered.margin[:, 0].to(scores.device))
        return result if self._notices is None else self._notices(input_ids, result)

    def _check_inputs(self, input_ids: torch.Tensor) -> None:
        """Two images of one size have the same token ids, so the first step also compares the media."""
        copy_count, remainder = divmod(len(input_ids), len(self._prompt_ids))
        expected = self._prompt_ids.to(input_ids.device).repeat_interleave(copy_count, 0)
        differing = ["input_ids"] * (bool(remainder) or not input_ids[:, : expected.shape[1]].equal(expected))
        if input_ids.shape[1] == expected.shape[1]:
            differing += [
                name
                for name, actual in get_active_generate_inputs().items()
                if torch.is_tensor(actual) and actual.is_floating_point() and not self._is_own_input(name, actual)
            ]
        if differing:
            raise OmnisteerError(
                f"generate() is running on other inputs than this BiasMitigationProcessor was made for: {differing[0]} "
                "differs. Make one for each prompt, or use omnisteer.wrap."
            )

    def _is_own_input(self, name: str, actual: torch.Tensor) -> bool:
        expected = self._prompts.full.get(name, actual)
        return expected is actual or expected.to(actual).equal(actual)


def _apply_penalties(steered: torch.Tensor, plain: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """Do to the steered logits what has been done to the plain ones to give `scores`."""
    allowed = is_allowed(scores)
    # Beam search passes log-probabilities. Few tokens are penalised, so the median change tells which these are.
    median_change = (scores - plain).masked_fill(~allowed, torch.nan).nanmedian(-1, keepdim=True).values
    total = plain.logsumexp(-1, keepdim=True)
    is_normalized = (median_change + total).abs() < median_change.abs()
    change = scores - plain + torch.where(is_normalized, total - steered.logsumexp(-1, keepdim=True), 0.0)
    return torch.where(allowed, steered + change, scores)
