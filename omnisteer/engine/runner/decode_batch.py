"""The KV caches of all sequences that are being decoded. Where the caches can be merged, a step is one forward pass."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.nn.functional import pad

from omnisteer.engine.cuda_graphs import graph_runner
from omnisteer.engine.runner.kv_cache import KVCacheBatch, merge_caches
from omnisteer.engine.runner.layer_hooks import LayerHooks
from omnisteer.engine.runner.model_runner import ForwardOutput, ModelRunner
from omnisteer.engine.sequence import SequenceGroup


class DecodeBatch:
    """Slots are numbered from 0. Each is a row of one of the caches.

    Args:
        graph_warmup_steps: The number of eager steps at one batch size before a CUDA graph takes over.
        forward_options: Passed to each forward pass of the first cache, which is then never merged with the others.
    """

    def __init__(self, runner: ModelRunner, graph_warmup_steps: int, forward_options: Mapping[str, Any]) -> None:
        self._runner, self._graph_warmup_steps, self._forward_options = runner, graph_warmup_steps, forward_options
        self._caches: list[tuple[KVCacheBatch, list[int]]] = []
        self._graph: graph_runner.CUDAGraphRunner | None = None
        self._indices: tuple[list[torch.Tensor], torch.Tensor] | None = None
        self._steps_since_resize = 0

    def __len__(self) -> int:
        return sum(len(slots) for _, slots in self._caches)

    @property
    def can_crop(self) -> bool:
        return all(cache.can_crop for cache, _ in self._caches)

    def append(self, cache: KVCacheBatch) -> range:
        """Add the rows of `cache`, and return their slots."""
        self.release_graph()
        slots = range(len(self), len(self) + len(cache))
        self._caches.append((cache, list(slots)))
        self._indices, self._steps_since_resize = None, 0
        return slots

    def step(
        self, token_ids: torch.Tensor, max_new_tokens: float = math.inf, groups: Sequence[SequenceGroup] = ()
    ) -> ForwardOutput:
        """Extend each slot by its `token_ids` [slots, count], of `max_new_tokens` that may still follow.

        The slots of `groups` run with the hooks of their layer methods.
        Returns the head's input [slots, count, hidden], and the model's output for the first cache.
        """
        self._merge_caches(max_new_tokens)
        if self._indices is None:
            indices = [torch.tensor(slots, device=token_ids.device) for _, slots in self._caches]
            self._indices = indices, torch.cat(indices).argsort()
        indices, inverse = self._indices
        self._steps_since_resize += 1
        hooks = LayerHooks(self._runner, [group for group in groups if group.has_hooks], is_prefill=False)
        can_replay = len(self._caches) == 1 and token_ids.shape[1] == 1 and not (self._forward_options or hooks.groups)
        if self._graph is not None and not (can_replay and self._graph.has_capacity):
            self.release_graph()
        if can_replay and self._graph is None and self._steps_since_resize > self._graph_warmup_steps:
            self._graph = graph_runner.acquire_graph(self._runner, self._caches[0][0])
        if self._graph is not None:
            outputs = [ForwardOutput(self._graph.step(token_ids[indices[0]]), None)]
        else:
            # In reverse, since a full prompt's hooks may read the states of its branches, whose caches follow its own.
            numbers = range(len(indices))[::-1]
            outputs = [self._step_cache(number, token_ids[indices[number]], hooks) for number in numbers][::-1]
        hidden = torch.cat([output.hidden for output in outputs])
        return ForwardOutput(hidden[inverse.to(hidden.device)], outputs[0].outputs)

    def reorder(self, parents: Sequence[int]) -> None:
        """Make slot i continue what was slot `parents[i]`. Slots that are no parent are freed."""
        if list(parents) == list(range(len(self))):
            return
        self._indices = None
        if self._graph is not None and len(parents) == len(self):
            cache, slots = self._caches[0]
            self._graph.reorder([slots.index(slot) for slot in parents])
            self._caches = [(cache, list(range(len(parents))))]
            return
        if len(parents) != len(self):
            self._steps_since_resize = 0
        self.release_graph(keep=bool(parents))
        self._caches = self._select_caches(parents, copy=False)

    def select(self, parents: Iterable[int], runner: ModelRunner | None = None) -> DecodeBatch:
        """An independent batch, whose slot i continues this one's slot `parents[i]`."""
        self.release_graph()
        selected = DecodeBatch(runner or self._runner, self._graph_warmup_steps, self._forward_options)
        selected._caches = self._select_caches(list(parents), copy=True)
        return selected

    def copy_cache(self, slots: Iterable[int]) -> KVCacheBatch:
        """A copy of the cache of `slots`."""
        caches = self.select(slots)._caches
        if len(caches) == 1:
            return caches[0][0]
        order = [slot for _, cache_slots in caches for slot in cache_slots]
        return merge_caches([cache for cache, _ in caches]).select(sorted(range(len(order)), key=order.__getitem__))

    def crop(self, token_count: int) -> None:
        self.release_graph()
        for cache, _ in self._caches:
            cache.crop(token_count)

    def drop_left_padding(self) -> None:
        """Shorten each cache to its longest row. Otherwise a batch that never empties would grow at every step."""
        self.release_graph()
        for cache, _ in self._caches:
            cache.trim_padding()

    def release_graph(self, *, keep: bool = True) -> None:
        """Return the CUDA graph to its pool. Without `keep`, the caches' contents are discarded with it."""
        if self._graph is not None:
            self._graph.release(keep=keep)
            self._graph = None

    def _step_cache(self, number: int, token_ids: torch.Tensor, hooks: LayerHooks) -> ForwardOutput:
        cache, slots = self._caches[number]
        rows = {
            (group, branch): slots.index(slot)
            for group in hooks.groups
            for branch, slot in group.slots.items()
            if slot in slots
        }
        with hooks.install(rows, pad(cache.mask, (0, token_ids.shape[1]), value=1)) if rows else nullcontext():
            return self._runner.decode_step(cache, token_ids, **({} if number else self._forward_options))

    def _select_caches(self, parents: Sequence[int], *, copy: bool) -> list[tuple[KVCacheBatch, list[int]]]:
        caches = []
        for cache, slots in self._caches:
            row_of_slot = {slot: row for row, slot in enumerate(slots)}
            if new_slots := [slot for slot, parent in enumerate(parents) if parent in row_of_slot]:
                rows = [row_of_slot[parents[slot]] for slot in new_slots]
                is_unchanged = not copy and rows == list(range(len(cache)))
                caches.append((cache if is_unchanged else cache.select(rows), new_slots))
        return caches

    def _merge_caches(self, max_new_tokens: float) -> None:
        start = 1 if self._forward_options else 0
        caches, adapter = self._caches[start:], self._runner.adapter
        can_merge = len(caches) > 1 and adapter.steps_together and caches[0][0].can_merge
        if can_merge and max(cache.seq_len for cache, _ in caches) + max_new_tokens <= adapter.shared_length_limit:
            merged = merge_caches([cache for cache, _ in caches]), [slot for _, slots in caches for slot in slots]
            self._caches[start:], self._indices = [merged], None
