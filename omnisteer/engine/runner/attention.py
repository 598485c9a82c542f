"""Intercepts the attention function of a module of the weight-sharing copy, to read its weights or add a bias."""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface
from transformers.utils.generic import is_flash_attention_requested

from omnisteer.compat.transformers import get_attention_implementation, set_attention_implementation
from omnisteer.errors import UnsupportedError

_IMPLEMENTATION = "omnisteer_intercepted"


@dataclass(frozen=True)
class AttentionCall:
    """The arguments of an attention function. `query` is [rows, heads, positions, dim]; `key` may have fewer heads."""

    query: torch.Tensor
    key: torch.Tensor
    mask: torch.Tensor | None
    options: dict[str, Any]

    def compute_weights(self, rows: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """The attention weights of one of `positions` for each of `rows`: float32 [rows, heads, keys]."""
        rows, positions = rows.to(self.key.device), positions.to(self.key.device)
        query, key = self.query[rows, :, positions].float(), self.key[rows].float()
        logits = (query.unflatten(1, (key.shape[1], -1)) @ key.mT).flatten(1, 2)
        logits = logits * (self.options.get("scaling") or query.shape[-1] ** -0.5)
        if softcap := self.options.get("softcap"):
            logits = (logits / softcap).tanh() * softcap
        if (position_bias := self.options.get("position_bias")) is not None:
            logits = logits + position_bias[rows, :, positions]
        if self.mask is not None and self.mask.ndim == 4:
            mask = self.mask.expand(len(self.query), -1, -1, -1)[rows, :, positions]
        else:
            mask = self._build_causal_mask(positions[:, None], rows)[:, :, 0]
        return _apply_mask(mask, logits).softmax(-1)

    def build_biased_mask(self, bias: torch.Tensor) -> torch.Tensor:
        """The additive mask that holds `bias`, [rows, heads or 1, positions, keys]."""
        mask = self.mask
        if mask is None or mask.ndim != 4:
            mask = self._build_causal_mask(torch.arange(self.query.shape[2], device=self.key.device)[None], slice(None))
        dtype = self.query.dtype
        # Finite, and above the masked keys' value: a position whose keys are all biased by -inf still sees no others.
        limit = torch.finfo(dtype).max / 4
        return _apply_mask(mask, bias.to(dtype).clamp(-limit, limit))

    def _build_causal_mask(self, positions: torch.Tensor, rows: torch.Tensor | slice) -> torch.Tensor:
        """What SDPA's `is_causal` and FlashAttention leave implicit: bool [rows or 1, 1, positions, keys]."""
        key_count = self.key.shape[2]
        distance = positions[..., None] + key_count - self.query.shape[2] - torch.arange(key_count).to(positions)
        mask = (distance >= 0) & (distance < (self.options.get("sliding_window") or key_count))
        return (mask if self.mask is None else mask & self.mask[rows, None, -key_count:].bool())[:, None]


@contextmanager
def intercept_attention(module: nn.Module, get_bias: Callable[[AttentionCall], torch.Tensor | None]) -> Iterator[None]:
    """Within this context, `module` adds the result of `get_bias` to its attention logits."""
    config: Any = module.config
    if get_attention_implementation(config) not in ("sdpa", "eager") and not is_flash_attention_requested(config):
        raise UnsupportedError(
            f"This mode acts on attention, which attn_implementation={get_attention_implementation(config)!r} does not "
            "allow. Load the model with 'sdpa', 'eager' or FlashAttention."
        )
    private_config = copy.copy(config)  # The module's own is shared with the user's model.
    set_attention_implementation(private_config, _IMPLEMENTATION)
    vars(module).update(config=private_config, _omnisteer_attention=(config, get_bias))
    try:
        yield
    finally:
        vars(module)["config"] = config
        del vars(module)["_omnisteer_attention"]


def _run_attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **options: Any
) -> Any:
    config, get_bias = vars(module)["_omnisteer_attention"]
    vars(module)["config"] = config  # FlashAttention selects its kernel from it.
    implementation, call = get_attention_implementation(config), AttentionCall(query, key, attention_mask, options)
    if (bias := get_bias(call)) is not None:
        attention_mask = call.build_biased_mask(bias)
        if implementation != "eager":  # FlashAttention takes no bias, and SDPA no soft cap.
            implementation = "eager" if options.get("softcap") else "sdpa"
    eager: Any = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
    attend = AttentionInterface().get_interface(implementation, eager)
    return attend(module, query, key, value, attention_mask, **options)


def _apply_mask(mask: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    min_value = torch.finfo(logits.dtype).min
    if mask.dtype == torch.bool:
        return torch.where(mask, logits, min_value)
    return (logits + mask).clamp(min=min_value)


AttentionInterface.register(_IMPLEMENTATION, _run_attention)
