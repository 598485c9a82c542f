"""A batch of left-padded sequences with their KV cache, and the operations that reshape it."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn.functional import pad
from transformers import Cache, cache_utils

from omnisteer.compat.torch import tree_map_only

_SPARE_TOKENS = 16
# Layers whose state is known to stay right when it is padded on the left and stacked with another's.
_MERGEABLE = (
    cache_utils.DummyLayer,
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
)


@dataclass
class KVCacheBatch:
    cache: Any
    mask: torch.Tensor  # [rows, seq_len]; 0 is padding.
    position: torch.Tensor  # The last token's: [rows, 1], or [axes, rows, 1] under multimodal RoPE.
    padded: bool  # Kept on the host, so that no step waits for the device to tell.

    def __len__(self) -> int:
        return len(self.mask)

    @property
    def seq_len(self) -> int:
        return self.mask.shape[1]

    @property
    def can_merge(self) -> bool:
        return isinstance(self.cache, Cache) and all(type(layer) in _MERGEABLE for layer in self.cache.layers)

    @property
    def can_crop(self) -> bool:
        return all(type(layer) in (cache_utils.DynamicLayer, cache_utils.DummyLayer) for layer in self.cache.layers)

    def select(self, index: Sequence[int]) -> KVCacheBatch:
        """A copy whose row i is row index[i]. This one stays as it is."""
        row_index = torch.tensor(index, device=self.mask.device)
        cache = copy.copy(self.cache)
        cache.layers = [_copy_layer(layer) for layer in cache.layers]
        cache.reorder_cache(row_index)
        return KVCacheBatch(cache, self.mask[row_index], self.position[..., row_index, :], self.padded)

    def crop(self, token_count: int) -> None:
        self.cache.crop(-token_count)
        self.mask, self.position = self.mask[:, :-token_count], self.position - token_count

    def trim_padding(self, min_seq_len: int = 0) -> None:
        """Drop the leading columns in which every row is padding, but keep `min_seq_len`. It waits for the device."""
        if not self.padded or self.seq_len <= min_seq_len or not self.can_merge:
            return
        seq_len = max(min_seq_len, self.seq_len - int(self.mask.amax(0).argmax()))
        self.mask = self.mask[:, -seq_len:]
        self.padded = not self.mask.all()
        for layer in self.cache.layers:
            if getattr(layer, "keys", None) is not None and layer.keys.shape[-2] > seq_len:
                layer.keys, layer.values = layer.keys[:, :, -seq_len:], layer.values[:, :, -seq_len:]
            _set_seq_len(layer, seq_len)

    @contextmanager
    def enable_preallocation(self) -> Iterator[None]:
        """Append new tokens into preallocated buffers. transformers would copy the whole cache at every step."""
        layers = [layer for layer in self.cache.layers if type(layer) is cache_utils.DynamicLayer]
        layers = [layer for layer in layers if layer.is_initialized and not torch.is_grad_enabled()]
        for layer in layers:
            vars(layer)["update"] = partial(_update_preallocated, layer)
        try:
            yield
        finally:
            for layer in layers:
                del vars(layer)["update"]

    def write_to(self, target: Any) -> None:
        """Copy these rows into `target`, a cache of any class, such as the user's static one."""
        if not target.layers:
            target.layers = list(self.cache.layers)
        for index, (layer, target_layer) in enumerate(zip(self.cache.layers, target.layers, strict=True)):
            if type(target_layer) is type(layer):
                target.layers[index] = layer
                continue
            target_layer.reset()
            if getattr(layer, "keys", None) is not None:
                target_layer.update(pad_states(layer.keys, self.seq_len), pad_states(layer.values, self.seq_len))
            for state, values in getattr(layer, "conv_states", {}).items():
                if values is not None:
                    target_layer.update_conv_state(values, state)
                    target_layer.cumulative_length_linear.fill_(self.seq_len)
            for state, values in getattr(layer, "recurrent_states", {}).items():
                if values is not None:
                    target_layer.update_recurrent_state(values, state)


def merge_caches(groups: Sequence[KVCacheBatch]) -> KVCacheBatch:
    """Concatenate `groups`, each padded on the left to the longest. They are emptied layer by layer, to save memory."""
    if len(groups) == 1:
        return groups[0]
    seq_len = max(group.seq_len for group in groups)
    cache = copy.copy(groups[0].cache)
    cache.layers = []
    while groups[0].cache.layers:
        cache.layers.append(_merge_layers([group.cache.layers.pop(0) for group in groups], seq_len))
    axes = max((group.position.shape[:-2] for group in groups), key=lambda shape: (len(shape), shape))
    return KVCacheBatch(
        cache,
        torch.cat([pad(group.mask, (seq_len - group.seq_len, 0)) for group in groups]),
        torch.cat([group.position.expand(*axes, -1, 1) for group in groups], -2),
        any(group.padded or group.seq_len < seq_len for group in groups),
    )


def _merge_layers(layers: list[Any], seq_len: int) -> Any:
    merged = _copy_layer(layers[0])
    if getattr(merged, "keys", None) is not None:
        stored_length = max(layer.keys.shape[-2] for layer in layers)  # Less than seq_len in a sliding window.
        merged.keys = torch.cat([pad_states(layer.keys, stored_length) for layer in layers])
        merged.values = torch.cat([pad_states(layer.values, stored_length) for layer in layers])
    _set_seq_len(merged, seq_len)
    if isinstance(merged, cache_utils.LinearAttentionLayer):
        for name in ("conv_states", "recurrent_states"):
            states = getattr(merged, name)
            for state in (state for state, values in states.items() if values is not None):
                states[state] = torch.cat([getattr(layer, name)[state] for layer in layers])
    return merged


def _set_seq_len(layer: Any, seq_len: int) -> None:
    """Update the counters of a layer that stores fewer positions than it has seen."""
    if getattr(layer, "keys", None) is not None and layer.is_sliding:
        layer.cumulative_length = seq_len
    if isinstance(layer, cache_utils.LinearAttentionLayer):
        layer.cumulative_length_linear.fill_(seq_len)


def _update_preallocated(layer: Any, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[Any, Any]:
    layer.keys, layer.values = _append_states(layer.keys, keys), _append_states(layer.values, values)
    return layer.keys, layer.values


def _append_states(states: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """`states` is unchanged. Its buffer moves to the first result, so copies cannot overwrite each other."""
    buffer, length = vars(states).pop("_buffer", None), states.shape[-2]
    end = length + new.shape[-2]
    if buffer is None or buffer.shape[-2] < end:
        buffer = new.new_empty(*new.shape[:-2], end + _SPARE_TOKENS, new.shape[-1])
        buffer.narrow(-2, 0, length).copy_(states)
    buffer.narrow(-2, length, end - length).copy_(new)
    extended = buffer.narrow(-2, 0, end)
    vars(extended)["_buffer"] = buffer
    return extended


def pad_states(states: torch.Tensor, seq_len: int) -> torch.Tensor:
    """`states` [..., positions, dim], padded on the left to `seq_len` positions."""
    return states if states.shape[-2] == seq_len else pad(states, (0, 0, seq_len - states.shape[-2], 0))


def _copy_layer(layer: Any) -> Any:
    """A copy with its own containers and counters, which still shares the large tensors."""
    detached = copy.copy(layer)
    vars(detached).update(
        tree_map_only(torch.Tensor, lambda tensor: tensor if tensor.ndim else tensor.clone(), vars(layer))
    )
    return detached
