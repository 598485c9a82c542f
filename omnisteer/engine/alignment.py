"""Finds a prompt's tokens in a branch of it, so that `forward` can steer every position."""

from difflib import SequenceMatcher
from itertools import accumulate, groupby

import torch

from omnisteer.engine.prompts import Prompts
from omnisteer.methods import Branch
from omnisteer.utils.sequences import count_common_prefix

_DIFF_LIMIT = 4000  # Runs of tokens. Past it, the diff ignores the most frequent ones as anchors, for speed.


def align_hidden_states(prompts: Prompts, branch: Branch, hidden: torch.Tensor, full: torch.Tensor) -> torch.Tensor:
    """The `hidden` states of `branch` at the positions of `full`, which fills those that the branch lacks."""
    aligned = full.clone()
    full_rows, branch_rows = (
        prompts.get_token_ids(Branch(frozenset().union(*prompts.present))),
        prompts.get_token_ids(branch),
    )
    for row, (full_ids, branch_ids, mask) in enumerate(zip(full_rows, branch_rows, prompts.mask.cpu(), strict=True)):
        indices, columns = torch.tensor(align_tokens(full_ids, branch_ids)), mask.nonzero().flatten()
        # A branch is padded on the left, unless its tokens are the full prompt's own.
        sources = columns if branch_rows == full_rows else indices + hidden.shape[1] - len(branch_ids)
        aligned[row, columns[indices >= 0]] = hidden[row, sources[indices >= 0]]
    return aligned


def align_tokens(full_ids: list[int], branch: list[int]) -> list[int]:
    """For each token of `full_ids`, its index in `branch`, or -1 where the branch lacks it."""
    indices = [-1] * len(full_ids)
    tail = count_common_prefix(full_ids[::-1], branch[::-1])
    head = count_common_prefix(full_ids[: len(full_ids) - tail], branch[: len(branch) - tail])
    indices[:head] = range(head)
    indices[len(full_ids) - tail :] = range(len(branch) - tail, len(branch))
    # An asset's placeholders count as one item, or the diff would be quadratic in their number.
    full_runs, branch_runs = (
        [(token, len(list(run))) for token, run in groupby(tokens[head : len(tokens) - tail])]
        for tokens in (full_ids, branch)
    )
    full_starts, branch_starts = (
        list(accumulate((size for _, size in runs), initial=head)) for runs in (full_runs, branch_runs)
    )
    for start, other, size in SequenceMatcher(
        None, full_runs, branch_runs, len(full_runs) > _DIFF_LIMIT
    ).get_matching_blocks():
        indices[full_starts[start] : full_starts[start + size]] = range(
            branch_starts[other], branch_starts[other + size]
        )
    return indices
