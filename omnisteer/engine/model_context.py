"""The `ModelContext` of a transformers model."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from tqdm.auto import tqdm

from omnisteer.engine.base import BaseEngine
from omnisteer.engine.engine import build_request_engine
from omnisteer.engine.request import Request, SamplingParams
from omnisteer.engine.runner.model_runner import ModelRunner
from omnisteer.engine.verification import verify
from omnisteer.errors import OmnisteerError
from omnisteer.inputs.chat import Conversation
from omnisteer.inputs.prompt_options import PromptOptions, attach_prompt_options, get_prompt_options
from omnisteer.inputs.resizing import get_tile_area
from omnisteer.modalities import Evidence
from omnisteer.models.adapters import Adapter, create_adapter
from omnisteer.models.identity import describe_mismatch, get_accepted_fingerprints, hash_adapter_state

_BATCH_SIZE = 16
_MAX_ANCHOR_PIXELS = 384 * 384  # Of the bundled images.


class AdapterContext:
    """Implements `methods.ModelContext`, which documents its members. It hashes the weights at most once.

    Args:
        gather: Returns every worker's value, as `Workers.gather` does. None for a single process.
    """

    def __init__(
        self, adapter: Adapter, *, allows_calibration: bool = True, gather: Callable[[Any], list[Any]] | None = None
    ) -> None:
        self.adapter, self.allows_calibration, self._gather = adapter, allows_calibration, gather
        self.artifacts: dict[Any, Any] = {}

    @property
    def model_name(self) -> str:
        return Path(self.adapter.model.config.name_or_path).name

    @property
    def checkpoint_directory(self) -> Path | None:
        name = self.adapter.model.config.name_or_path
        return Path(name) if name and Path(name).is_dir() else None

    @property
    def hidden_size(self) -> int:
        return getattr(self.adapter.head, "in_features", None) or self.adapter.head.weight.shape[1]

    @property
    def layer_count(self) -> int:
        return self.adapter.generation_model.config.get_text_config().num_hidden_layers

    @property
    def device(self) -> torch.device:
        device = next(self.adapter.head.parameters()).device
        return ModelRunner(self.adapter).device if device.type == "meta" else device  # An offloaded head.

    @property
    def modalities(self) -> Evidence:
        return self.adapter.modalities

    @property
    def accepts_conversations(self) -> bool:
        return bool(self.adapter.placeholders)

    @cached_property
    def fingerprints(self) -> list[str]:
        return get_accepted_fingerprints(self.adapter.model)

    def describe_mismatch(self, fingerprint: str) -> str | None:
        return None if fingerprint in self.fingerprints else describe_mismatch(fingerprint, self.fingerprints[0])

    def has_same_adapters(self, fingerprint: str) -> bool:
        return fingerprint.partition("-")[2] == hash_adapter_state(self.adapter.model)

    def get_shared_value[Value](self, value: Value | None) -> Value | None:
        values = self._gather(value) if self._gather else [value]
        return next((item for item in values if item is not None), None)

    def collect_head_inputs(
        self, conversations: Sequence[Conversation], *, modality: str | None = None, use_prompt_options: bool = True
    ) -> torch.Tensor:
        processor = self.adapter.processor
        if not use_prompt_options:  # An anchor that fits one tile is not upscaled and split.
            options = PromptOptions(max_pixels=_MAX_ANCHOR_PIXELS if get_tile_area(processor) else None)
            if options != get_prompt_options(processor):
                processor = attach_prompt_options(processor, options)
        verify(adapter := create_adapter(self.adapter.model, processor))
        engine = build_request_engine(adapter)
        world_size, rank = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)
        starts = range(rank * _BATCH_SIZE, len(conversations), world_size * _BATCH_SIZE)
        states = {
            start: _run_batch(engine, conversations[start : start + _BATCH_SIZE], modality)
            for start in tqdm(starts, desc=f"Calibrating {modality or ''}".strip(), unit="batch", leave=False)
        }
        if world_size > 1:
            shards: list[Any] = [None] * world_size
            dist.all_gather_object(shards, states)
            states = {start: hidden for shard in shards for start, hidden in shard.items()}
        return torch.cat([states[start] for start in sorted(states)])


def _run_batch(engine: BaseEngine, batch: Sequence[Conversation], modality: str | None) -> torch.Tensor:
    """The head's inputs, [conversations, hidden]. A batch that runs out of memory is halved."""
    try:
        prompts = list(map(engine.prepare_prompt, batch))
        if modality and any(prompt.present[0] | {"text"} != {modality, "text"} for prompt in prompts):
            raise OmnisteerError(f"A {modality} anchor holds other media, or none. Each must hold its modality alone.")
        outputs = engine.generate(Request(prompt, SamplingParams(max_new_tokens=0)) for prompt in prompts)
        return torch.stack([output.head_input for output in outputs if output.head_input is not None]).cpu()
    except torch.OutOfMemoryError:
        if len(batch) == 1:
            raise
    prompts = []  # Frees their inputs.
    middle = len(batch) // 2
    return torch.cat([_run_batch(engine, half, modality) for half in (batch[:middle], batch[middle:])])
