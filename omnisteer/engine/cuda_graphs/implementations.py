"""Selects attention and experts implementations that a CUDA graph can capture, on the weight-sharing copy only."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers.utils.generic import is_flash_attention_requested

from omnisteer.compat.transformers import get_attention_implementation, is_experts_module, set_implementations


def select_attention(model: Any) -> str | None:
    """The attention implementation to capture. None for a custom one, whose Python code a replay would skip."""
    config = model.config.get_text_config()
    if (implementation := get_attention_implementation(config)) in ("sdpa", "eager"):
        return implementation
    if is_flash_attention_requested(config):  # It removes padding with data-dependent shapes.
        return "eager" if getattr(config, "attn_logit_softcapping", None) else "sdpa"
    return None


def select_experts(decoder: Any) -> str | None:
    """The experts implementation to capture, or None if `decoder` has no experts with a selectable one."""
    experts = next((module for module in decoder.modules() if is_experts_module(module)), None)
    if experts is None:
        return None
    weight = next(experts.parameters())
    # grouped_mm synchronizes with the host, except in bfloat16 on Hopper and Blackwell datacenter GPUs.
    has_native_kernel = weight.is_cuda and torch.cuda.get_device_capability(weight.device)[0] in (9, 10)
    return "grouped_mm" if has_native_kernel and weight.dtype == torch.bfloat16 else "batched_mm"


@contextmanager
def use_implementations(model_copy: Any, attention: str | None, experts: str | None) -> Iterator[None]:
    """Give the modules of `model_copy` private configs, since their own are shared with the user's model."""
    configs = {
        module: config
        for module in model_copy.modules()
        if isinstance(config := vars(module).get("config"), PreTrainedConfig)
    }
    private_configs = copy.deepcopy(list(configs.values()))  # In one call, so that shared configs stay shared.
    for config in private_configs:
        set_implementations(config, attention, experts)
    try:
        for module, config in zip(configs, private_configs, strict=True):
            vars(module)["config"] = config
        yield
    finally:
        for module, config in configs.items():
            vars(module)["config"] = config
