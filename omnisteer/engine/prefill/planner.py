"""Prefills many one-row prompts in few forward passes. Equal prompts run once, and so does a common prefix."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch

from omnisteer.compat.torch import tree_leaves
from omnisteer.engine.encoders.hashing import compute_digest
from omnisteer.engine.prefill.decoder_inputs import DecoderInputs
from omnisteer.engine.prefill.prefix_cache import PrefixCache, count_common_hashes, get_path_length
from omnisteer.engine.prefill.suffix_prefill import SuffixPrefiller
from omnisteer.engine.runner.kv_cache import KVCacheBatch
from omnisteer.engine.runner.model_runner import EmbeddedPrompt, ForwardOutput, ModelRunner

_MIN_SAVED_TOKENS = 16  # A prompt that would save fewer does not wait for another prompt's pass.
# A forward pass costs about as much as this many tokens, so this much padding is worth saving one.
_PASS_COST_ON_CPU, _PASS_COST_ON_GPU = 48, 512
# New tokens, and new and cached tokens, in one pass. They bound the activations. A longer prompt runs alone.
_MAX_NEW_TOKENS, _MAX_TOTAL_TOKENS = 8192, 131_072
_SHORT_PROMPT_LENGTH = 1024

Batch = tuple[list[int], KVCacheBatch, ForwardOutput]


def prefill_with_shared_prefixes(
    runner: ModelRunner, prompts: Sequence[Mapping[str, Any]], prefix_cache: PrefixCache
) -> Iterator[tuple[list[list[int]], KVCacheBatch, ForwardOutput]]:
    """Yield each forward pass with, for each of its rows, the indices of the `prompts` that the row computes.

    Prompts whose decoder arguments cannot be sliced by position share nothing, and are batched only at equal shapes.
    """
    prefiller = SuffixPrefiller(runner, prefix_cache)
    is_supported = bool(prompts) and prefiller.is_supported
    sliceable: dict[int, DecoderInputs] = {}
    embedded: dict[int, EmbeddedPrompt] = {}
    first_indices: dict[Hashable, int] = {}
    equals, stackable = defaultdict(list), defaultdict(list)
    for index, inputs in enumerate(prompts):
        prompt, sliced = runner.embed(inputs), None
        length = prompt.mask.shape[1]
        if is_supported and 2 * length <= runner.adapter.shared_length_limit and prompt.mask.all():  # 2: with padding.
            sliced = DecoderInputs.from_kwargs(prompt.decoder_kwargs, prefiller.layer_types)
        if sliced is not None and len(sliced) == length:
            first = first_indices.setdefault((sliced.batch_key, sliced.hashes.tobytes()), index)
            sliceable.setdefault(first, sliced)
        else:
            layout = _get_layout(prompt.decoder_kwargs)
            key = (layout, *map(compute_digest, tree_leaves(prompt.decoder_kwargs))) if layout else index
            if (first := first_indices.setdefault(key, index)) == index:
                embedded[index] = prompt
                stackable[layout or index].append(index)
        equals[first].append(index)
    prompt = sliced = None  # type: ignore[assignment]  # Frees the last prompt's attention masks.
    batches = [_prefill_stacked(runner, embedded, indices) for indices in stackable.values()]
    pass_cost = _PASS_COST_ON_CPU if runner.device.type == "cpu" else _PASS_COST_ON_GPU
    while sliceable:
        paths = {index: prefix_cache.match(one.hashes[:-1]) for index, one in sliceable.items()}
        starts = {index: _choose_start(get_path_length(paths[index]), len(one)) for index, one in sliceable.items()}
        for indices in _group_suffixes(sliceable, starts, _select_ready(sliceable, starts, pass_cost), pass_cost):
            prefixes = [paths[index] if starts[index] else () for index in indices]
            batches.append((indices, *prefiller.prefill([sliceable.pop(index) for index in indices], prefixes)))
    for indices, rows, output in batches:
        yield [equals[index] for index in indices], rows, output


def _choose_start(prefix_length: int, length: int) -> int:
    """A long prompt ignores a short prefix: attention after a prefix needs an explicit mask, and a slower kernel."""
    return prefix_length if length <= _SHORT_PROMPT_LENGTH or 5 * prefix_length >= length else 0


def _select_ready(prompts: Mapping[int, DecoderInputs], starts: Mapping[int, int], pass_cost: int) -> list[int]:
    """The prompts to prefill now. The others wait until one of these has put their prefix in the cache."""
    ready: list[int] = []
    saved_tokens = 0
    for index in sorted(prompts, key=lambda index: -len(prompts[index])):
        hashes = prompts[index].hashes[:-1]
        common_length = max((count_common_hashes(hashes, prompts[other].hashes) for other in ready), default=0)
        if (saving := _choose_start(common_length, len(prompts[index])) - starts[index]) < _MIN_SAVED_TOKENS:
            ready.append(index)
        else:
            saved_tokens += saving
    return ready if saved_tokens > pass_cost else list(prompts)


def _group_suffixes(
    prompts: Mapping[int, DecoderInputs], starts: Mapping[int, int], indices: Sequence[int], pass_cost: int
) -> list[list[int]]:
    """Partition `indices` into forward passes with little padding, in the suffixes and in the cached prefixes."""
    buckets = defaultdict(list)
    for index in sorted(indices, key=lambda index: starts[index] - len(prompts[index])):
        buckets[prompts[index].batch_key, (starts[index] // _SHORT_PROMPT_LENGTH).bit_length()].append(index)
    passes: list[list[int]] = []
    for bucket in buckets.values():
        seq_len = padding = 0
        past_length = max(starts[index] for index in bucket)
        for index in bucket:
            length = len(prompts[index]) - starts[index]
            padding += seq_len - length
            max_rows = seq_len and min(_MAX_NEW_TOKENS // seq_len, _MAX_TOTAL_TOKENS // (past_length + seq_len))
            if not max_rows or padding > pass_cost or len(passes[-1]) >= max_rows:
                passes.append([])
                seq_len, padding = length, 0
            passes[-1].append(index)
    return passes


def _prefill_stacked(runner: ModelRunner, embedded: Mapping[int, EmbeddedPrompt], indices: list[int]) -> Batch:
    prompts = [embedded[index] for index in indices]
    decoder_kwargs = {
        name: _stack_arguments(name, [prompt.decoder_kwargs[name] for prompt in prompts])
        for name in prompts[0].decoder_kwargs
    }
    return indices, *runner.prefill_from_embeds(prompts, decoder_kwargs, torch.cat([prompt.mask for prompt in prompts]))


def _get_layout(decoder_kwargs: Mapping[str, Any]) -> tuple[Any, ...] | None:
    """Equal for decoder arguments that can be stacked, and None for those that cannot."""
    layout = []
    for name, value in sorted(decoder_kwargs.items()):
        if isinstance(value, Mapping):
            if (value := _get_layout(value)) is None:
                return None
        elif isinstance(value, torch.Tensor):
            if value.ndim < 2 or value.shape[_get_batch_axis(name, value)] != 1 or name == "input_ids":
                return None
            value = value.shape
        elif not isinstance(value, int | None):
            return None
        layout.append((name, value))
    return tuple(layout)


def _stack_arguments(name: str, values: list[Any]) -> Any:
    if len(values) > 1 and isinstance(values[0], Mapping):
        return {key: _stack_arguments(key, [value[key] for value in values]) for key in values[0]}
    if len(values) > 1 and isinstance(values[0], torch.Tensor):
        return torch.cat(values, _get_batch_axis(name, values[0]))
    return values[0]


def _get_batch_axis(name: str, value: torch.Tensor) -> int:
    return value.ndim - 2 if name == "position_ids" else 0
