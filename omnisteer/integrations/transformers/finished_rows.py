"""Removes the rows that have emitted an end-of-sequence token from the batch of a steered `generate()`."""

import torch

from omnisteer.engine.combiner import SteeredLogits
from omnisteer.engine.session import DecodingSession

# On an accelerator, a check waits for the device, a resize recaptures the CUDA graph, and a row costs little.
_ACCELERATOR_CHECK_INTERVAL = 16


class UnfinishedRows:
    """Advances `session` on the unfinished rows only. The loop pads the others, whatever their logits are.

    Args:
        end_ids: The end-of-sequence token ids of the loop.
    """

    def __init__(self, session: DecodingSession, end_ids: int | list[int]) -> None:
        self._session, self._end_ids = session, torch.as_tensor(end_ids, device=session.engine.runner.device)
        self._rows: torch.Tensor | None = None  # None until a row has left.

    def advance(self, reply_ids: torch.Tensor, step_count: int) -> SteeredLogits:
        """As `DecodingSession.advance`, for `reply_ids` [rows, tokens] that end in `step_count` generated tokens."""
        row_count, reply_ids = len(reply_ids), reply_ids.to(self._end_ids.device)
        reply_ids = reply_ids if self._rows is None else reply_ids[self._rows]
        interval = 1 if reply_ids.is_cpu else _ACCELERATOR_CHECK_INTERVAL
        if len(reply_ids) > 1 and step_count % interval == 0:
            unfinished = (~torch.isin(reply_ids[:, -step_count:], self._end_ids).any(1)).nonzero().flatten()
            if 0 < len(unfinished) <= (len(reply_ids) - 1 if reply_ids.is_cpu else len(reply_ids) // 2):
                self._session.select_rows(unfinished.tolist())
                self._rows, reply_ids = (
                    unfinished if self._rows is None else self._rows[unfinished],
                    reply_ids[unfinished],
                )
        steered = self._session.advance(reply_ids, is_append=True)
        if (rows := self._rows) is None:
            return steered

        def scatter_rows(values: torch.Tensor) -> torch.Tensor:
            return values.new_zeros(row_count, *values.shape[1:]).index_copy_(0, rows.to(values.device), values)

        margin = None if steered.margin is None else scatter_rows(steered.margin)
        return SteeredLogits(scatter_rows(steered.logits), margin, None)
