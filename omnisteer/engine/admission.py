"""Decides how many waiting requests may join the running batch."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from omnisteer.engine.sequence import SequenceGroup


@dataclass(frozen=True)
class BatchLimits:
    """Bounds on the running batch. A request that exceeds them by itself runs alone.

    Attributes:
        max_sequences: The rows of the KV cache. A request takes one for each branch and each query.
        max_tokens: The rows times the longest prompt with its token limit, because rows are padded to one length.
    """

    max_sequences: int
    max_tokens: int


def count_admissible(running: Sequence[SequenceGroup], waiting: Sequence[SequenceGroup], limits: BatchLimits) -> int:
    """The number of first groups of `waiting` that fit beside `running`."""
    sequence_count = max_length = 0
    for index, group in enumerate([*running, *waiting]):
        request, sampling = group.request, group.request.sampling
        sequence_count += _count_sequences(group)
        length = request.prompts.mask.shape[1] + sampling.max_new_tokens + sampling.max_reasoning_tokens
        max_length = max(max_length, length)
        is_full = sequence_count > limits.max_sequences or sequence_count * max_length > limits.max_tokens
        if is_full and index >= max(len(running), 1):
            return index - len(running)
    return len(waiting)


def _count_sequences(group: SequenceGroup) -> int:
    with suppress(Exception):  # A method that raises here raises again at its prefill, which ends its request.
        return len(group.slots) or len({*group.branches, *(query.branch for query in group.queries)})
    return 1
