"""Steered logits for replies whose tokens another loop chooses: `generate()`, a logits processor or `forward`."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from omnisteer.engine.combiner import SteeredLogits
from omnisteer.engine.engine import Engine
from omnisteer.engine.prompts import Prompts
from omnisteer.engine.request import Request, SamplingParams
from omnisteer.engine.runner.kv_cache import KVCacheBatch
from omnisteer.engine.scheduler import Scheduler
from omnisteer.engine.sequence import SequenceGroup
from omnisteer.methods import Branch, Evidence, Method

MAX_POSITIONS_PER_HEAD_CALL = 64  # Bounds the memory of the branches' logits.


class DecodingSession:
    """Follows the replies that it is shown, through reordered beams and rejected draft tokens.

    Args:
        focus: Replaces `method.focus`, for each row of `prompts`.
        output_plain: Prepare for `advance(output_plain=True)`, which otherwise prefills a layer method's rows again.
        scheduler_options: The keyword arguments of `Scheduler`.

    Attributes:
        groups: One for each row of the last replies.
        max_new_tokens: An upper bound on the replies' length, if the caller knows one.
    """

    def __init__(
        self,
        engine: Engine,
        method: Method,
        prompts: Prompts,
        focus: Sequence[Evidence | None] | None = None,
        *,
        output_plain: bool = False,
        **scheduler_options: Any,
    ) -> None:
        self.engine, self.method, self.prompts, self.focus = engine, method, prompts, focus
        self.max_new_tokens, self._has_plain_branches = math.inf, output_plain
        self._scheduler_options: Mapping[str, Any] = scheduler_options
        self._prefill()

    @property
    def history(self) -> torch.Tensor:
        """Every token read so far, [rows, tokens]. A prompt of embeddings contributes none."""
        if (prompt_ids := self.prompts.full.get("input_ids")) is None:
            return self._reply_ids
        rows = [group.request.row for group in self.groups]
        return torch.cat([prompt_ids[rows], self._reply_ids.to(prompt_ids.device)], 1)

    def compute_prompt_logits(self, positions: torch.Tensor) -> torch.Tensor:
        """Steered logits [rows, positions, vocabulary] within the prompt. Needs `keep_all_positions=True`."""
        chunks = positions.split(MAX_POSITIONS_PER_HEAD_CALL)
        return torch.cat([self.scheduler.compute_logits(self.groups, chunk).logits for chunk in chunks], 1)

    def advance(
        self, reply_ids: torch.Tensor, *, position_count: int = 1, is_append: bool = False, output_plain: bool = False
    ) -> SteeredLogits:
        """Steered logits at the last `position_count` positions of the prompts followed by `reply_ids`.

        Args:
            reply_ids: [rows, tokens]. Each prompt may have several consecutive rows.
            is_append: The last call's replies have only grown. This avoids a comparison and its host sync.
            output_plain: Also return the plain model's logits.
        """
        if output_plain and not self._has_plain_branches and any(group.has_hooks for group in self.groups):
            self._has_plain_branches, is_append = True, False
            self._prefill()
        reply_ids = reply_ids.as_subclass(torch.Tensor).to(self.engine.runner.device)
        shortest = reply_ids.shape[1] - position_count + 1  # The replies' length at the first of those positions.
        is_append = is_append and len(reply_ids) == len(self._reply_ids)
        shared_length = self._reply_ids.shape[1] if is_append else self._match_rows(reply_ids)
        if min(shared_length, shortest) < self._reply_ids.shape[1]:
            self._rewind(min(shared_length, max(shortest - 1, 0)))
        self._extend(reply_ids, position_count)
        return self.scheduler.compute_logits(self.groups, slice(-position_count, None), output_plain=output_plain)

    def copy_full_cache(self) -> KVCacheBatch:
        """A copy of the full prompts' cache, in the plain model's format."""
        cache = self.scheduler.batch.copy_cache(group.slots[Branch(group.present)] for group in self.groups)
        cache.trim_padding(self.prompts.mask.shape[1] + self._reply_ids.shape[1])
        return cache

    def fork(self) -> DecodingSession:
        """An independent copy."""
        forked = copy.copy(self)
        forked.engine, forked.groups = Engine(self.engine.runner.fork()), [group.fork() for group in self.groups]
        forked.scheduler, forked._checkpoint = self.scheduler.fork(forked.groups, forked.engine.runner), None
        return forked

    def close(self) -> None:
        """Release the CUDA graph, and with it any cache contents that it still holds."""
        self.scheduler.batch.release_graph(keep=False)
        self.engine.encoder_cache.clear()
        self.engine.prefix_cache.clear()

    def _prefill(self) -> None:
        focus = self.focus or [None] * len(self.prompts.present)
        sampling = SamplingParams(max_new_tokens=0)
        request = Request(self.prompts, sampling, self.method, output_steering=self._has_plain_branches)
        requests = [replace(request, row=row, focus=focus[row]) for row in range(len(focus))]
        self.groups = [SequenceGroup.from_request(request) for request in requests]
        self.scheduler = Scheduler(self.engine.runner, **self._scheduler_options)
        self.engine.prefill(self.scheduler, self.groups)
        self._reply_ids = torch.zeros(len(requests), 0, dtype=torch.long, device=self.engine.runner.device)
        self._checkpoint: tuple[Scheduler, list[SequenceGroup], torch.Tensor] | None = None

    def _extend(self, reply_ids: torch.Tensor, position_count: int = 1) -> None:
        if (length := self._reply_ids.shape[1]) < reply_ids.shape[1]:
            new_ids, self._reply_ids = reply_ids[:, length:], reply_ids
            self.scheduler.extend(
                self.groups, new_ids, position_count=position_count, max_new_tokens=self.max_new_tokens
            )

    def _match_rows(self, reply_ids: torch.Tensor) -> int:
        """Continue each row from the old row with the longest common prefix. Returns the shortest such length."""
        length = min(reply_ids.shape[1], self._reply_ids.shape[1])
        if len(reply_ids) == len(self._reply_ids) and torch.equal(reply_ids[:, :length], self._reply_ids[:, :length]):
            return length
        prompt_count = len(self.prompts.present)
        new, old = (ids[:, :length].unflatten(0, (prompt_count, -1)) for ids in (reply_ids, self._reply_ids))
        shared_lengths, parents = (new[:, :, None] == old[:, None]).cumprod(-1).sum(-1).max(-1)
        self.select_rows((parents.cpu() + old.shape[1] * torch.arange(prompt_count)[:, None]).flatten().tolist())
        return int(shared_lengths.min())

    def select_rows(self, parents: list[int]) -> None:
        """Make row i continue what was row `parents[i]`. The next step frees the slots of the other rows."""
        if parents != list(range(len(self.groups))):
            self.groups = [self.groups[parent].fork() for parent in parents]
            self._reply_ids, self._checkpoint = self._reply_ids[parents], None

    def _rewind(self, length: int) -> None:
        """Remove all but the first `length` tokens of the replies."""
        prefix_ids = self._reply_ids[:, :length]
        if self.scheduler.batch.can_crop:
            self.scheduler.crop(self._reply_ids.shape[1] - length)
            self._reply_ids = prefix_ids
            return
        # Sliding windows and recurrent states cannot be cropped, so continue from a copy, and keep one for next time.
        self.scheduler.batch.release_graph(keep=False)
        if self._checkpoint is not None and self._checkpoint[2].shape[1] <= length:
            self.scheduler, self.groups, self._reply_ids = self._checkpoint
        else:
            rows = [group.request.row for group in self.groups]
            self._prefill()
            self.select_rows(rows)
        self._extend(prefix_ids)
        groups = [group.fork() for group in self.groups]
        self._checkpoint = self.scheduler.fork(groups), groups, prefix_ids
