"""Applies each request's method to the logits of its branches."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from omnisteer.engine.runner.model_runner import ModelRunner
from omnisteer.engine.sequence import SequenceGroup
from omnisteer.methods import Step


@dataclass(frozen=True)
class SteeredLogits:
    """Each tensor is [groups, positions, vocabulary]."""

    logits: torch.Tensor
    margin: torch.Tensor | None  # For `methods.plausibility.mask_implausible`.
    plain: torch.Tensor | None


class LogitsCombiner:
    """Holds the indices for one list of groups, so that a step with the same groups copies nothing to the device."""

    def __init__(self, runner: ModelRunner, groups: Sequence[SequenceGroup], *, output_plain: bool = False) -> None:
        self._runner, self._output_plain = runner, output_plain
        buckets = defaultdict(list)  # Groups that one call of the method serves.
        for index, group in enumerate(groups):
            buckets[id(group.method) if group.is_steered else None, group.plain_branch, group.focus].append(index)
        self._inverse = self._to_index([index for bucket in buckets.values() for index in bucket]).argsort()
        # The head runs once for each distinct input: first the unedited slots, then each bucket's edited ones.
        head_rows: dict[int, int] = {}
        self._buckets = []
        for bucket in buckets.values():
            members, first = [groups[index] for index in bucket], groups[bucket[0]]
            full, *branches = first.slots
            edits_hidden = first.is_steered and first.method.edits_hidden
            rows = {
                branch: self._to_index([head_rows.setdefault(group.slots[branch], len(head_rows)) for group in members])
                for branch in (branches if edits_hidden and not output_plain else first.slots)
            }
            edited_slots = self._to_index([group.slots[full] for group in members]) if edits_hidden else None
            answers = {
                query: torch.stack([group.query_results[query].word_log_probs for group in members])[:, None]
                for query in first.queries
            }
            self._buckets.append((first, full, rows, edited_slots, answers))
        self._unedited_slots = self._to_index(list(head_rows))

    def __call__(self, hidden: torch.Tensor) -> SteeredLogits:
        """Combine the logits of the head's input, [slots, positions, hidden]."""
        head_inputs = [hidden[self._unedited_slots.to(hidden.device)]] + [
            group.method.steer_hidden(hidden[slots.to(hidden.device)], group.present)
            for group, _, _, slots, _ in self._buckets
            if slots is not None
        ]
        unedited, *edited = self._runner.compute_logits(torch.cat(head_inputs)).split(
            [len(part) for part in head_inputs]
        )
        logits, margins, plain = [], [], []
        for group, full, rows, edited_slots, answers in self._buckets:
            branch_logits = {branch: unedited[index.to(unedited.device)] for branch, index in rows.items()}
            if self._output_plain:
                plain.append(branch_logits[group.plain_branch])
            if edited_slots is not None:
                branch_logits[full] = edited.pop(0)
            step = Step(group.present, branch_logits, answers, group.focus)
            combined = group.method.combine(step) if group.is_steered else step.full
            # Some heads set logits to -inf, and the difference of two such logits is NaN.
            logits.append(combined if combined is step.full else torch.where(combined.isfinite(), combined, step.full))
            margins.append(group.method.margin(step) if group.is_steered else None)
        margin = None
        if any(part is not None for part in margins):
            pairs = zip(margins, logits, strict=True)
            margin = self._restore_order([torch.zeros_like(like) if part is None else part for part, like in pairs])
        return SteeredLogits(self._restore_order(logits), margin, self._restore_order(plain) if plain else None)

    def _to_index(self, values: list[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.long, device=self._runner.device)

    def _restore_order(self, parts: list[torch.Tensor]) -> torch.Tensor:
        return parts[0] if len(parts) == 1 else torch.cat(parts)[self._inverse.to(parts[0].device)]
