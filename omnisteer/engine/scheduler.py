"""Assigns sequences to the slots of a batch. A sequence that several groups need is computed once."""

import copy
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from omnisteer.engine.alignment import align_hidden_states
from omnisteer.engine.combiner import LogitsCombiner, SteeredLogits
from omnisteer.engine.prefill.layer_prefill import prefill_with_hooks
from omnisteer.engine.prefill.planner import prefill_with_shared_prefixes
from omnisteer.engine.prefill.prefix_cache import PrefixCache
from omnisteer.engine.prompts import Prompts
from omnisteer.engine.runner.decode_batch import DecodeBatch
from omnisteer.engine.runner.kv_cache import KVCacheBatch
from omnisteer.engine.runner.model_runner import ForwardOutput, ModelRunner
from omnisteer.engine.sequence import SequenceGroup, SequenceKey
from omnisteer.methods import Branch, Method

# Each sequence's row in the cache and in the output.
_PrefillOutput = tuple[dict[SequenceKey, int], KVCacheBatch, ForwardOutput]


class Scheduler:
    """Prefills and extends sequence groups.

    Args:
        graph_warmup_steps: The number of eager steps at one batch size before a CUDA graph takes over.
        forward_options: Passed to the forward passes over the full prompts, such as `output_attentions=True`.
        keep_all_positions: Keep the head's input at every prompt position, aligned with the full prompt.

    Attributes:
        hidden: The head's input at the last positions of each slot, [slots, positions, hidden].
        model_outputs: The model's output from the last pass over the full prompts, if they run in their own pass.
    """

    def __init__(
        self,
        runner: ModelRunner,
        *,
        graph_warmup_steps: int = 1,
        forward_options: Mapping[str, Any] | None = None,
        keep_all_positions: bool = False,
    ) -> None:
        self.runner, self._forward_options = runner, dict(forward_options or {})
        self.batch = DecodeBatch(runner, graph_warmup_steps, self._forward_options)
        self.hidden = self._prompt_hidden = torch.empty(0, device=runner.device)
        self._full_hidden = self.hidden
        self.model_outputs: Any = None
        self.keeps_all_positions = keep_all_positions
        self._prefilled: dict[SequenceKey, int] = {}  # The slots that still end at their prompt's last token.
        self._layer_states: dict[SequenceKey, torch.Tensor] = {}
        self._combiner: tuple[Hashable, LogitsCombiner] | None = None
        self._owners: tuple[list[int], torch.Tensor] | None = None

    def prefill(self, groups: Sequence[SequenceGroup], prefix_cache: PrefixCache) -> None:
        """Give each branch of `groups` a slot, and prefill the sequences that no earlier call has."""
        keys = dict.fromkeys(group.get_key(branch) for group in groups for branch in group.branches)
        options = {"output_hidden_states": True} if any(group.request.output_hidden_states for group in groups) else {}
        hidden = []
        new_keys = [key for key in keys if key not in self._prefilled]
        # A method that specializes may ask for more sequences, which then share this one's prefix.
        may_specialize = any(one.is_steered and type(one.method).specialize is not Method.specialize for one in groups)
        can_share = len(new_keys) > 1 or may_specialize or bool(prefix_cache.max_bytes or prefix_cache.byte_count)
        if any(group.method.edits_layers for group in groups):
            passes = self._run_hooked_prefills(groups, new_keys, options)
        else:
            passes = self._run_prefills(new_keys, options, prefix_cache if can_share else None)
        for rows, cache, output in passes:
            slots = self.batch.append(cache)
            self._prefilled |= {key: slots[row] for key, row in rows.items()}
            hidden.append(output.hidden)
            if options:
                # Gemma 3n stacks several copies of each state on a leading axis, and reads the first.
                layers = [(layer[0] if layer.ndim > 3 else layer)[:, -1] for layer in output.outputs.hidden_states]
                states = torch.stack([layer.to(self.runner.device) for layer in layers], 1)
                self._layer_states |= {key: states[row] for key, row in rows.items()}
        if hidden:
            self.hidden = torch.cat([self.hidden, *hidden] if len(self.hidden) else hidden)
            new_rows = torch.cat(hidden)[:, -1:]
            self._prompt_hidden = torch.cat([self._prompt_hidden, new_rows]) if len(self._prompt_hidden) else new_rows
        for group in groups:
            group.slots = {branch: self._prefilled[group.get_key(branch)] for branch in group.branches}
        self._combiner = None

    def get_layer_states(self, group: SequenceGroup) -> torch.Tensor:
        """[layers + 1, hidden] at the last prompt token of a group that has just been prefilled with them."""
        return self._layer_states[group.get_key(Branch(group.present))]

    def extend(
        self,
        groups: Sequence[SequenceGroup],
        token_ids: torch.Tensor | Sequence[int],
        *,
        position_count: int = 1,
        max_new_tokens: float = math.inf,
    ) -> None:
        """Run one forward pass that appends tokens to `groups`. The slots of all other groups are freed.

        Args:
            token_ids: A tensor [groups, count], or a list of one token for each group. With a list, groups that share
                a slot keep sharing it if their tokens are equal.
            position_count: The number of last positions to keep in `hidden`, at most count + 1.
            max_new_tokens: An upper bound on the tokens that any group may still get.
        """
        is_tensor = isinstance(token_ids, torch.Tensor)
        owners = self._retain(groups, range(len(groups)) if is_tensor else token_ids)
        if self._owners is None or self._owners[0] != owners:
            self._owners = owners, torch.tensor(owners, device=self.runner.device)
        tokens = torch.as_tensor(token_ids, device=self.runner.device).reshape(len(groups), -1)
        output = self.batch.step(tokens[self._owners[1]], max_new_tokens, groups)
        hidden = output.hidden if position_count <= tokens.shape[1] else torch.cat([self.hidden, output.hidden], 1)
        self.hidden, self.model_outputs = hidden[:, -position_count:], output.outputs

    def _retain(self, groups: Sequence[SequenceGroup], continuations: Any) -> list[int]:
        """Keep one slot for each pair of a group's slot and its continuation. Returns each slot's first group."""
        owners: dict[tuple[int, Hashable], int] = {}
        for index, (group, continuation) in enumerate(zip(groups, continuations, strict=True)):
            for slot in group.slots.values():
                owners.setdefault((slot, continuation), index)
        parents = [slot for slot, _ in owners]
        if parents != list(range(len(self.batch))):
            self.batch.reorder(parents)
            self.hidden, self._prompt_hidden, self._combiner = self.hidden[parents], self._prompt_hidden[parents], None
        new_slots = {child: slot for slot, child in enumerate(owners)}
        for group, continuation in zip(groups, continuations, strict=True):
            slots = {branch: new_slots[slot, continuation] for branch, slot in group.slots.items()}
            if slots != group.slots:
                group.slots, self._combiner = slots, None
        self._prefilled, self._layer_states = {}, {}
        return list(owners.values())

    def compute_logits(
        self, groups: Sequence[SequenceGroup], positions: Any = slice(-1, None), *, output_plain: bool = False
    ) -> SteeredLogits:
        """The steered logits of `groups` at these `positions` of `hidden`."""
        key = tuple(groups), output_plain
        if self._combiner is None or self._combiner[0] != key:
            self._combiner = key, LogitsCombiner(self.runner, groups, output_plain=output_plain)
        return self._combiner[1](self.hidden[:, positions])

    def retain(self, groups: Sequence[SequenceGroup]) -> None:
        """Free the slots of all other groups, including those that a failed `prefill` has left."""
        self._retain(groups, [None] * len(groups))

    def clear(self) -> None:
        """Free every slot."""
        self._retain([], [])
        self.model_outputs = None

    def crop(self, token_count: int) -> None:
        """Remove the last tokens of every slot. `hidden` is then valid only if the slots end at their prompts."""
        self.batch.crop(token_count)
        self.hidden = self._prompt_hidden

    def fork(self, groups: Sequence[SequenceGroup], runner: ModelRunner | None = None) -> Scheduler:
        """An independent scheduler with copies of the slots of `groups`, which then belong to it."""
        parents = sorted({slot for group in groups for slot in group.slots.values()})
        forked = copy.copy(self)
        forked.runner = runner or self.runner
        forked.batch = self.batch.select(parents, runner)
        forked.hidden, forked._prompt_hidden = self.hidden[parents], self._prompt_hidden[parents]
        forked._prefilled, forked._combiner = {}, None
        new_slots = {parent: slot for slot, parent in enumerate(parents)}
        for group in groups:
            group.slots = {branch: new_slots[slot] for branch, slot in group.slots.items()}
        return forked

    def _run_hooked_prefills(
        self, groups: Sequence[SequenceGroup], keys: list[SequenceKey], options: Mapping[str, Any]
    ) -> Iterator[_PrefillOutput]:
        passes = prefill_with_hooks(
            self.runner, groups, keys, options, self._forward_options, keep_all_positions=self.keeps_all_positions
        )
        if passes:
            self.model_outputs, self._full_hidden = passes[0][2].outputs, passes[0][2].hidden
        yield from passes

    def _run_prefills(
        self, keys: list[SequenceKey], options: Mapping[str, Any], prefix_cache: PrefixCache | None
    ) -> Iterator[_PrefillOutput]:
        """Single prompts share their prefixes. A batch's media cannot be split by row, so each branch is one pass."""
        single_keys: list[SequenceKey] = []
        batches: dict[Prompts, list[SequenceKey]] = defaultdict(list)
        needs_own_pass = self._forward_options or self.keeps_all_positions or prefix_cache is None
        for key in keys:
            (batches[key[0]] if needs_own_pass or len(key[0].present) > 1 else single_keys).append(key)
        for prompts, batch_keys in batches.items():
            for branch, served in _plan_passes(prompts, batch_keys).items():
                is_full = branch == Branch(frozenset().union(*prompts.present))
                inputs = {**prompts.get_inputs(branch), **options, **(self._forward_options if is_full else {})}
                cache, output = self.runner.prefill(inputs, keep_all_positions=self.keeps_all_positions)
                if is_full:
                    self.model_outputs, self._full_hidden = output.outputs, output.hidden
                elif self.keeps_all_positions:
                    output = ForwardOutput(align_hidden_states(prompts, branch, output.hidden, self._full_hidden), None)
                yield {key: key[1] for key in served}, cache, output
        all_inputs = [{**prompts.get_inputs(branch), **options} for prompts, _, branch in single_keys]
        for indices, cache, output in prefill_with_shared_prefixes(
            self.runner, all_inputs, prefix_cache or PrefixCache()
        ):
            yield {single_keys[index]: row for row, equal in enumerate(indices) for index in equal}, cache, output


def _plan_passes(prompts: Prompts, keys: list[SequenceKey]) -> dict[Branch, list[SequenceKey]]:
    """Few branches of the whole batch that together hold every sequence of `keys`. The full batch comes first."""
    present = prompts.present
    passes: dict[Branch, list[SequenceKey]] = {Branch(frozenset().union(*present)): []}
    for key in sorted(keys, key=lambda key: -len(present[key[1]])):
        _, row, branch = key
        matches = (one for one in passes if replace(one, keep=one.keep & present[row]) == branch)
        passes.setdefault(next(matches, branch), []).append(key)
    return {branch: served for branch, served in passes.items() if served}
