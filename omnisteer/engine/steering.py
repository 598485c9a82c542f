"""Decides whether a model can be steered exactly, and how."""

import warnings
from dataclasses import dataclass, field
from typing import Any

from omnisteer.compat.modules import unwrap_compiled
from omnisteer.engine.admission import BatchLimits
from omnisteer.engine.base import BaseEngine
from omnisteer.engine.conflicts import ConflictOptions
from omnisteer.engine.engine import Engine, build_request_engine
from omnisteer.engine.model_context import AdapterContext
from omnisteer.engine.prompts import Prompts
from omnisteer.engine.runner.model_runner import ModelRunner
from omnisteer.engine.verification import verify
from omnisteer.errors import OmnisteerError, UnsupportedError
from omnisteer.inputs.evidence import get_evidence_spans
from omnisteer.methods import Evidence, Method, Plain
from omnisteer.methods.focus import parse_focus
from omnisteer.models.adapters import Adapter, create_adapter
from omnisteer.models.adapters.structure import get_wrapper_state
from omnisteer.protocols import Model, Processor


@dataclass
class Steering:
    """What `wrap` leaves on its copy of the model."""

    adapter: Adapter
    method: Method
    conflicts: ConflictOptions = ConflictOptions()
    focus: Evidence | None = None
    _has_warned: bool = field(default=False, init=False)

    def resolve_focus(self, focus: Any, row_count: int) -> list[Evidence | None]:
        """Each row's focus, from a call's `focus`: one value for all rows, or a list of one for each."""
        if focus is not None and not self.method.reads_question:
            raise OmnisteerError(f"Mode {self.method.name!r} does not use focus={focus!r}. Leave it out.")
        is_per_row = isinstance(focus, list) and (len(focus) == row_count or row_count > 1)
        if is_per_row and len(focus) != row_count:
            raise OmnisteerError(
                f"focus={focus!r} has {len(focus)} items for {row_count} rows. Give one for each row, or a set for all."
            )
        return [parse_focus(item) or self.focus for item in (focus if is_per_row else [focus] * row_count)]

    def check_call(self, prompts: Prompts) -> None:
        """Check the model, and warn once if the mode can steer no row of `prompts`: evidence may be unmarked."""
        self.method.check_model(AdapterContext(self.adapter))
        if not (self._has_warned or isinstance(self.method, Plain) or any(map(self.method.applies, prompts.present))):
            self._has_warned = True
            present = " and ".join(sorted(frozenset().union(*prompts.present))) or "none"
            warnings.warn(
                f"Mode {self.method.name!r} steers no row of this call, whose evidence is: {present}. Text counts as "
                "evidence only if it is marked in omnisteer.prepare, or passed to generate() as evidence=.",
                stacklevel=2,
            )


def get_steering(model: Any) -> Steering | None:
    """The steering that `wrap` left on `model`, or None for any other model."""
    return get_wrapper_state(model)


def find_adapter(model: Model, processor: Processor | None = None) -> Adapter:
    """The adapter of a model, wrapped or not. One that reads text alone is refused."""
    if steering := get_steering(model):
        model, processor = steering.adapter.model, processor or steering.adapter.explicit_processor
    adapter = create_adapter(unwrap_compiled(model), processor)
    owner = adapter.model.get_base_model() if hasattr(adapter.model, "get_base_model") else adapter.model
    if not adapter.placeholders and owner is adapter.generation_model and get_evidence_spans() is None:
        raise UnsupportedError(
            f"{type(adapter.generation_model).__name__} is a text-only model: it has no image, video or "
            "audio input, so there is "
            "nothing to steer. Load a multimodal checkpoint with AutoModelForMultimodalLM, or try load('pocket')."
        )
    if any(config.is_prompt_learning for config in getattr(adapter.model, "peft_config", {}).values()):
        raise UnsupportedError(
            "PEFT's prompt learning is not supported: it adds virtual tokens. Use LoRA or another weight adapter."
        )
    return adapter


def create_engine(model: Any, processor: Any = None, limits: BatchLimits | None = None) -> Engine:
    """An engine on the plain model behind `model`, whose branches have been verified."""
    adapter = find_adapter(model, processor)
    verify(adapter)
    return Engine(ModelRunner(adapter), limits)


def create_request_engine(model: Any, processor: Any = None, limits: BatchLimits | None = None) -> BaseEngine:
    """As `create_engine`, for a caller that only sends requests. Inside `use_vllm`, they run on vLLM."""
    adapter = find_adapter(model, processor)
    verify(adapter)
    return build_request_engine(adapter, limits)
