"""Empties the encoder cache and the prefix cache when the model that filled them has changed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from omnisteer.compat.modules import get_forward_hooks
from omnisteer.compat.torch import get_tensor_version
from omnisteer.engine.encoders.encoder_cache import EncoderCache
from omnisteer.engine.prefill.prefix_cache import PrefixCache
from omnisteer.engine.runner.model_runner import ModelRunner

_PEFT_ATTRIBUTES = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")
_SAMPLES_PER_PARAMETER = 16


@contextmanager
def use_caches(runner: ModelRunner, encoder_cache: EncoderCache, prefix_cache: PrefixCache) -> Iterator[None]:
    """Wrap the prefills of `runner`. Stale entries are dropped on entry, and both size limits are enforced on exit."""
    if (state := get_model_state(runner.generation_model)) != encoder_cache.model_state:
        encoder_cache.clear()
        prefix_cache.clear()
        encoder_cache.model_state = state
    try:
        with runner.use_encoder_cache(encoder_cache):
            yield
        prefix_cache.evict()
    except BaseException:
        prefix_cache.clear()  # Its views would keep the memory of a failed prefill.
        raise
    finally:
        encoder_cache.evict()


def get_model_state(model: nn.Module) -> list[Any]:
    """A value that changes with the weights, PEFT adapters, hooks and autocast dtype of `model`.

    A write through `Parameter.data` increments no version counter, so some values of each parameter are included.
    """
    state: list[Any] = []
    samples: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
    for module in model.modules():
        state += [module.training, *get_forward_hooks(module)]
        if hasattr(type(module), "adapter_layer_names"):
            state.append(repr([getattr(module, name, None) for name in _PEFT_ATTRIBUTES]))
    for parameter in (parameter for parameter in model.parameters() if not parameter.is_meta):
        state += [id(parameter), get_tensor_version(parameter)]
        if type(parameter) is nn.Parameter and parameter.is_contiguous():
            values = parameter.detach().view(-1)[:: parameter.numel() // _SAMPLES_PER_PARAMETER | 1]
            samples.setdefault((parameter.device, parameter.dtype), []).append(values)
    for (device, _), parts in samples.items():
        state.append(torch.cat(parts).view(torch.uint8).cpu().numpy().tobytes())
        has_autocast = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
        state.append(has_autocast and torch.get_autocast_dtype(device.type))
    return state
