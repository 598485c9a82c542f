"""A prompt's decoder arguments in a form that can be compared, sliced and batched by position."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from transformers import Cache

from omnisteer.engine.encoders.hashing import hash_rows

_MASK_CHUNK_ROWS = 512
_OUTPUT_OPTIONS = ("output_hidden_states", "logits_to_keep")  # They do not change keys or values.


@dataclass(frozen=True, eq=False)
class DecoderInputs:
    """One unpadded prompt.

    Attributes:
        constants: The arguments that are not tensors.
        features: Arguments with a row for each position, [seq_len, ...], such as `inputs_embeds`, `position_ids` and
            Gemma's `per_layer_inputs`.
        selector: The name of the boolean feature that marks the positions of `sparse_features`.
        sparse_features: Lists of tensors with a row for each marked position, such as Qwen3-Omni's deepstack features.
        mask_bounds: For each layer type with an explicit attention mask, how each query departs from causal attention,
            [seq_len, 2]: the index of its first key, and the number of later keys that it attends to.
        mask_dtype: The dtype of the explicit attention masks. None if there are none.
    """

    constants: Mapping[str, int | None]
    features: Mapping[str, torch.Tensor]
    selector: str | None
    sparse_features: Mapping[str, Sequence[torch.Tensor]]
    mask_bounds: Mapping[str, torch.Tensor]
    mask_dtype: torch.dtype | None

    def __len__(self) -> int:
        return len(self.features["inputs_embeds"])

    @classmethod
    def from_kwargs(cls, kwargs: Mapping[str, Any], layer_types: Sequence[str]) -> DecoderInputs | None:
        """Classify the decoder's `kwargs`. None if the relation of one of them to the positions is unknown."""
        kwargs = dict(kwargs)
        embeds, positions, masks = kwargs.get("inputs_embeds"), kwargs.pop("position_ids", None), {}
        if embeds is None or positions is None or positions.shape[-2:] != embeds.shape[:2] or len(embeds) != 1:
            return None
        if isinstance(kwargs.get("attention_mask"), Mapping):
            masks = kwargs.pop("attention_mask")
        constants, features, selectors, sparse = {}, {"position_ids": positions.movedim(-1, 0)[..., 0]}, [], {}
        for name, value in kwargs.items():
            is_aligned = torch.is_tensor(value) and value.shape[:2] == embeds.shape[:2]
            if isinstance(value, int | None):
                constants[name] = value
            elif is_aligned and value.ndim > 2 and value.is_floating_point():
                features[name] = value[0]
            elif is_aligned and value.ndim == 2 and value.dtype == torch.bool and name != "attention_mask":
                features[name] = value[0]
                selectors.append(name)
            elif isinstance(value, list | tuple) and all(map(torch.is_tensor, value)):
                sparse[name] = value
            else:
                return None
        if len(selectors) != bool(sparse):
            return None
        selector = selectors[0] if selectors else None
        if selector and {len(part) for parts in sparse.values() for part in parts} - {int(features[selector].sum())}:
            return None
        bounds, mask_dtype = {}, None
        for name, mask in masks.items():
            if name not in layer_types or (mask_bounds := _find_mask_bounds(mask, embeds)) is None:
                return None
            bounds[name], mask_dtype = mask_bounds, getattr(mask, "dtype", mask_dtype)
        if any(mask_bounds[-2:, 1].any() for mask_bounds in bounds.values()):
            return None  # The last position must be computable alone.
        return cls(constants, features, selector, sparse, bounds, mask_dtype)

    @cached_property
    def batch_key(self) -> Hashable:
        """Equal for prompts that can be rows of one forward pass."""
        constants = frozenset((name, value) for name, value in self.constants.items() if value is not None)
        shapes = ((name, part.shape[1:], part.dtype) for name, part in self.features.items() if name != self.selector)
        return constants, frozenset(shapes), frozenset(self.mask_bounds)

    @cached_property
    def hashes(self) -> np.ndarray:
        """[seq_len]. Where two prompts' hashes have a common prefix, so have their keys and values."""
        device = self.features["inputs_embeds"].device
        hashes = torch.zeros(len(self), dtype=torch.long, device=device)
        for name, feature in (*self.features.items(), *self.mask_bounds.items()):
            hashes += hash_rows(feature, name).to(device)
        for name, parts in self.sparse_features.items():
            for index, part in enumerate(parts):
                hashes[self.features[self.selector or ""].to(device)] += hash_rows(part, f"{name}{index}").to(device)
        options = (item for item in self.constants.items() if item[1] is not None and item[0] not in _OUTPUT_OPTIONS)
        result = hashes.cpu().numpy() + hash(frozenset(options))
        if self.mask_dtype is None:
            return result
        # Positions in a bidirectional block depend on the whole block, so they all get the block's hash.
        indices = np.arange(len(self))
        lookahead = torch.stack(list(self.mask_bounds.values()))[..., 1].amax(0).cpu().numpy()
        ends = np.flatnonzero(np.maximum.accumulate(indices + lookahead) == indices) + 1
        for start, end in zip([0, *ends[:-1].tolist()], ends.tolist(), strict=True):
            if end - start > 1:
                result[start:end] = hash(result[start:end].tobytes())
        return result


def batch_suffixes(
    prompts: Sequence[DecoderInputs], starts: Sequence[int], cache: Cache, layer_types: Sequence[str]
) -> dict[str, Any]:
    """The decoder's arguments for each of `prompts` from its index in `starts` on, padded on the right.

    `cache` holds the earlier positions, padded on the left. So each row's tokens are contiguous, as sliding windows
    require, and no real token attends to the right padding, which repeats the row's last position.
    """
    device, past_length = prompts[0].features["inputs_embeds"].device, max(starts)
    lengths = [len(prompt) - start for prompt, start in zip(prompts, starts, strict=True)]
    offsets = torch.arange(max(lengths), device=device)
    indices = [(offsets + start).clamp(max=len(prompt) - 1) for prompt, start in zip(prompts, starts, strict=True)]

    def stack_rows(tensors: Sequence[torch.Tensor | None]) -> torch.Tensor:
        if len(tensors) == 1 and tensors[0] is not None:
            return tensors[0][None, starts[0] :]
        absent = offsets < 0  # Only a selector can be absent.
        pairs = zip(tensors, indices, strict=True)
        return torch.stack([absent if one is None else one[index.to(one.device)].to(device) for one, index in pairs])

    kwargs: dict[str, Any] = {name: value for prompt in prompts for name, value in prompt.constants.items()}
    for name in {name for prompt in prompts for name in prompt.features}:
        kwargs[name] = stack_rows([prompt.features.get(name) for prompt in prompts])
    kwargs["position_ids"] = kwargs["position_ids"].movedim((0, 1), (-2, -1)).contiguous()
    sparse_rows: dict[str, list[list[torch.Tensor]]] = {}
    for row, (prompt, index) in enumerate(zip(prompts, indices, strict=True)):
        for name, parts in prompt.sparse_features.items():
            selector = prompt.selector or ""
            selected = (prompt.features[selector].cumsum(0).to(device) - 1)[index][kwargs[selector][row].to(device)]
            sparse_rows.setdefault(name, []).append([part[selected.to(part.device)] for part in parts])
    kwargs |= {name: [torch.cat(parts) for parts in zip(*rows, strict=True)] for name, rows in sparse_rows.items()}
    if kwargs.get("logits_to_keep"):
        kwargs["logits_to_keep"] = 1 + max(lengths) - min(lengths)

    left_padding = past_length - torch.tensor(starts, device=device)[:, None]
    kwargs |= {"cache": cache, "attention_mask": None}
    if dtype := next((prompt.mask_dtype for prompt in prompts if prompt.mask_dtype), None):
        kwargs["attention_mask"] = {}
        for name in prompts[0].mask_bounds:
            bounds = stack_rows([prompt.mask_bounds[name] for prompt in prompts])
            if not past_length and not bounds.any() and dtype == torch.bool:
                kwargs["attention_mask"][name] = None  # Selects SDPA's causal kernel.
                continue
            key_count, first_key = cache.get_mask_sizes(len(offsets), layer_types.index(name))
            keys = torch.arange(first_key, first_key + key_count, device=device)
            mask = _build_mask(keys, bounds[..., 0] + left_padding, bounds[..., 1] + offsets + past_length, dtype)
            kwargs["attention_mask"][name] = mask[:, None]
    elif min(starts) < past_length:
        kwargs["attention_mask"] = (torch.arange(past_length + len(offsets), device=device) >= left_padding).long()
    return kwargs


def _find_mask_bounds(mask: Any, embeds: torch.Tensor) -> torch.Tensor | None:
    """`DecoderInputs.mask_bounds` for `mask` [1, 1, seq_len, seq_len]. None unless each query's keys are contiguous."""
    keys = torch.arange(embeds.shape[1], device=embeds.device)
    if mask is None:
        return keys.new_zeros(len(keys), 2)
    if not torch.is_tensor(mask) or mask.shape != (1, 1, len(keys), len(keys)):
        return None
    bounds = []
    for chunk in mask[0, 0].to(keys.device).split(_MASK_CHUNK_ROWS):
        is_visible = chunk if chunk.dtype == torch.bool else chunk == 0
        first = is_visible.byte().argmax(1)
        last = first + is_visible.sum(1) - 1
        if not chunk.equal(_build_mask(keys, first, last, chunk.dtype)):
            return None
        bounds.append(torch.stack([first, last], 1))
    return torch.cat(bounds) - torch.stack([keys * 0, keys], 1)


def _build_mask(keys: torch.Tensor, first: torch.Tensor, last: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A boolean or additive attention mask [..., keys], which shows the `keys` from `first` to `last`, both [...]."""
    is_visible = (keys >= first[..., None]).logical_and_(keys <= last[..., None])
    if not dtype.is_floating_point:
        return is_visible
    return torch.full_like(is_visible, torch.finfo(dtype).min, dtype=dtype).masked_fill_(is_visible, 0)
