"""Compares an adapter's branches with the plain model on the ablated prompts."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from omnisteer.compat.modules import shallow_copy_module
from omnisteer.engine.engine import Engine
from omnisteer.engine.prompts import read_prompts
from omnisteer.engine.request import Request, SamplingParams
from omnisteer.engine.runner.model_runner import ModelRunner
from omnisteer.errors import OmnisteerError, UnsupportedError
from omnisteer.inputs import chat
from omnisteer.inputs.conversation import prepare
from omnisteer.methods import Branch, Evidence, Method, Step
from omnisteer.modalities import MODALITIES, MODALITY_OF
from omnisteer.models.adapters import Adapter

_STEPS = 3
_SIZES = {"image": 144, "audio": 2, "video": 4}
# The test suite compares these with the oracle, so with a built-in adapter they skip the check at first use.
_TESTED = {"gemma3n", "gemma4", "gemma4_unified", "inkling_mm_model", "nemotron_h_omni", "omnisteer_pocket"}
_TESTED |= {"phi4_multimodal", "qwen2_5_omni_thinker", "qwen3_omni_moe_thinker", "smolvlm"}
_verified: WeakKeyDictionary[nn.Module, dict[type, bool]] = WeakKeyDictionary()


@dataclass(frozen=True, kw_only=True)
class _Without(Method):
    """Gives one branch's logits as they are."""

    modality: str

    def branches(self, present: Evidence) -> tuple[Branch, ...]:
        return (Branch(present - {self.modality}),)

    def combine(self, step: Step) -> torch.Tensor:
        return step.without(self.modality)


def get_tolerance(adapter: Adapter) -> float:
    """In log-probability. Half precision rounds a logit of 30 by more than 0.1, so it can show only large errors."""
    return max(1e-3, 64 * torch.finfo(adapter.generation_model.dtype).eps)


@torch.no_grad()
def measure_branch_errors(adapter: Adapter, visual: str = "image") -> dict[str, float]:
    """For each modality, the largest error in log-probability, over a few steps, of the branch that leaves it out."""
    processor, engine = adapter.processor, Engine(ModelRunner(adapter))
    media_types = [media_type for media_type in (visual, "audio") if adapter.prompt_editor.supports(media_type)]
    parts = {
        MODALITY_OF[media_type]: chat.build_synthetic_part(processor, media_type, _SIZES[media_type])
        for media_type in media_types
    }
    parts["text"] = {**chat.build_text_part("The note says that it is a cow."), "evidence": True}

    def prepare_inputs(without: str = "") -> Any:
        content = [part for modality, part in parts.items() if modality != without]
        conversation = [chat.build_user_turn(*content, chat.build_text_part("Which animal is it?"))]
        return prepare(processor, conversation).to(engine.runner.device, dtype=adapter.generation_model.dtype)

    expected, requests = {}, []
    with chat.suppress_warnings():
        prompts = read_prompts(adapter, prepare_inputs())
        for modality in (modality for modality in MODALITIES if modality in parts):
            plain = shallow_copy_module(adapter.generation_model).generate(
                **prepare_inputs(modality),
                max_new_tokens=_STEPS,
                min_new_tokens=_STEPS,
                do_sample=False,
                num_beams=1,
                output_logits=True,
                return_dict_in_generate=True,
            )
            token_ids = plain.sequences[0, -_STEPS:].tolist()
            expected[modality] = torch.cat(plain.logits).log_softmax(-1)
            sampling = SamplingParams(max_new_tokens=_STEPS, forced_token_ids=token_ids, generation_options=None)
            requests.append(Request(prompts, sampling, _Without(modality=modality), output_logits="all"))
        outputs = engine.generate(requests)
    errors = {}
    for (modality, log_probs), output in zip(expected.items(), outputs, strict=True):
        actual = torch.stack(output.logits).log_softmax(-1).to(log_probs.device)
        errors[modality] = float((actual - log_probs)[log_probs > -50].abs().max())
    return errors


def verify(adapter: Adapter) -> None:
    """Check an unfamiliar family against the plain model, once. Fall back to a step for each branch, or refuse."""
    if not adapter.placeholders:
        return
    adapter.prompt_editor  # noqa: B018 (learned now, so that a first call neither waits for it nor fails on it)
    if adapter.generation_model.config.model_type in _TESTED and type(adapter).__module__.startswith("omnisteer."):
        return
    known = _verified.setdefault(adapter.head, {})
    if type(adapter) not in known:
        known[type(adapter)] = _find_step_mode(adapter)
    adapter.steps_together = known[type(adapter)]


def _find_step_mode(adapter: Adapter) -> bool:
    for together in dict.fromkeys([adapter.steps_together, False]):
        adapter.steps_together = together
        try:
            errors = measure_branch_errors(adapter)
        except OmnisteerError:
            raise
        except (RuntimeError, ValueError, TypeError, IndexError, AttributeError) as error:
            if not together:
                raise _build_inexact_error(adapter, f"running its branches fails with {error!r}") from error
            continue
        if all(error <= get_tolerance(adapter) for error in errors.values()):
            return together
    worst = max(errors, key=errors.__getitem__)
    raise _build_inexact_error(
        adapter, f"the branch without {worst} differs from the plain model by {errors[worst]:.2g}"
    )


def _build_inexact_error(adapter: Adapter, cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"{type(adapter.generation_model).__name__} cannot be steered exactly: {cause}. Run `omnisteer "
        "check` on it, and register "
        "an adapter for what it does differently."
    )
