"""Prefills the sequences of layer methods. Their KV caches depend on the hooks, so they share no prefixes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from omnisteer.engine.alignment import align_hidden_states
from omnisteer.engine.prompts import Prompts
from omnisteer.engine.runner.kv_cache import KVCacheBatch
from omnisteer.engine.runner.layer_hooks import LayerHooks
from omnisteer.engine.runner.model_runner import ForwardOutput, ModelRunner
from omnisteer.engine.sequence import SequenceGroup, SequenceKey
from omnisteer.methods import Branch

_Pass = tuple[Branch, dict[SequenceKey, int]]  # A branch of a whole batch, and the row of each sequence that it holds.


def prefill_with_hooks(
    runner: ModelRunner,
    groups: Sequence[SequenceGroup],
    keys: Sequence[SequenceKey],
    options: Mapping[str, Any],
    full_options: Mapping[str, Any],
    *,
    keep_all_positions: bool,
) -> list[tuple[dict[SequenceKey, int], KVCacheBatch, ForwardOutput]]:
    """Prefill `keys` with the hooks of `groups`. Returns each pass with its sequences' rows, the full prompts first.

    Args:
        options: Keyword arguments for every forward pass.
        full_options: Further ones for the pass over the full prompts.
        keep_all_positions: Keep the head's input at every position, aligned with the full prompts.
    """
    hooks = LayerHooks(runner, [group for group in groups if group.has_hooks], is_prefill=True)
    owners = {group.get_key(branch): (group, branch) for group in hooks.groups for branch in group.branches[::-1]}
    keys_by_prompts = defaultdict(list)
    for key in keys:
        keys_by_prompts[key[0]].append(key)
    results = []
    for prompts, batch_keys in keys_by_prompts.items():
        passes = _plan_passes(prompts, batch_keys, needs_full=keep_all_positions or bool(full_options))
        outputs: list[tuple[KVCacheBatch, ForwardOutput]] = []
        for number, (branch, rows) in reversed(list(enumerate(passes))):  # A full prompt may read its branches' states.
            inputs = {**prompts.get_inputs(branch), **options, **({} if number else full_options)}
            hooked_rows = {owners[key]: row for key, row in rows.items() if key in owners}
            with hooks.install(hooked_rows, inputs["attention_mask"]):
                outputs.insert(0, runner.prefill(inputs, keep_all_positions=keep_all_positions))
        for number, ((branch, rows), (cache, output)) in enumerate(zip(passes, outputs, strict=True)):
            if number and keep_all_positions:
                output = ForwardOutput(align_hidden_states(prompts, branch, output.hidden, outputs[0][1].hidden), None)
            results.append((rows, cache, output))
    return results


def _plan_passes(prompts: Prompts, keys: list[SequenceKey], *, needs_full: bool) -> list[_Pass]:
    """Branches of the whole batch that hold all `keys`. The keys of one row get separate passes, in their order."""
    present = prompts.present
    passes: list[_Pass] = [(Branch(frozenset().union(*present)), {})]
    next_numbers = [0] * len(present)
    for key in sorted(keys, key=lambda key: -len(present[key[1]])):
        row, branch = key[1], replace(key[2], tag=None)
        candidates = [replace(one, keep=one.keep & present[row]) for one, _ in passes] + [branch]
        if (number := candidates.index(branch, next_numbers[row])) == len(passes):
            passes.append((branch, {}))
        passes[number][1][key], next_numbers[row] = row, number + 1
    return passes if needs_full or passes[0][1] else passes[1:]
