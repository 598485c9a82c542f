"""What steering did to each reply."""

from collections.abc import Collection

import torch

from omnisteer.engine.request import SteeringTrace
from omnisteer.engine.session import MAX_POSITIONS_PER_HEAD_CALL, DecodingSession
from omnisteer.methods.plausibility import mask_implausible


@torch.no_grad()
def trace_replies(
    session: DecodingSession, reply_ids: torch.Tensor, start: int, end_token_ids: Collection[int]
) -> list[SteeringTrace]:
    """Trace `reply_ids` [rows, tokens] from column `start` to each row's first end token. `session` is unchanged."""
    length, copies = reply_ids.shape[1], len(reply_ids) // len(session.prompts.present)
    groups = {group.request.row: group for group in session.groups}
    is_changed = torch.zeros_like(reply_ids, dtype=torch.bool)
    if any(group.is_steered for group in groups.values()):
        session = session.fork()
        for first in range(start, length, MAX_POSITIONS_PER_HEAD_CALL):
            end = min(first + MAX_POSITIONS_PER_HEAD_CALL, length)
            steered = session.advance(reply_ids[:, : end - 1], position_count=end - first, output_plain=True)
            assert steered.plain is not None
            scores = steered.logits if steered.margin is None else mask_implausible(steered.logits, steered.margin)
            is_changed[:, first:end] = scores.argmax(-1) != steered.plain.argmax(-1)
        session.close()
    is_end = torch.isin(reply_ids[:, start:], reply_ids.new_tensor(list(end_token_ids))).long()
    counts = (is_changed[:, start:] & (is_end.cumsum(1) == is_end)).sum(1).tolist()
    return [
        SteeringTrace(session.method.name, group.is_steered, group.present, group.focus, count)
        for row, count in enumerate(counts)
        for group in [groups[row // copies]]
    ]
