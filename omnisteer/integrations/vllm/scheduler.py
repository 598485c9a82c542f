"""vLLM's scheduler, with one more rule: the branches of a group compute their last tokens in the same step.

Every other token is scheduled as usual, so chunked prefill, the prefix cache and preemption apply to each branch.
"""

import math
import time
from dataclasses import dataclass, field
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from omnisteer.integrations.vllm.messages import BranchTag


@dataclass(eq=False)
class _Group:
    group_id: str
    branch_count: int
    arrival_time: float
    members: list[Request] = field(default_factory=list)

    @property
    def is_complete(self) -> bool:
        """False before the last branch has arrived, and after any has ended."""
        return len(self.members) == self.branch_count


class LockstepScheduler(Scheduler):
    """Defers each branch's last token until its whole group has the blocks and the budget to sample."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._groups: dict[str, _Group] = {}
        self._request_groups: dict[str, _Group] = {}
        self._released: set[_Group] = set()  # The groups that sample in this step.

    def add_request(self, request: Request) -> None:
        super().add_request(request)
        if (tag := BranchTag.from_params(request.sampling_params)) and tag.branch_count > 1:
            group = self._groups.setdefault(tag.group_id, _Group(tag.group_id, tag.branch_count, request.arrival_time))
            group.members.append(request)
            self._request_groups[request.request_id] = group

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        if not self._groups:
            return super().schedule(*args, **kwargs)
        self._release_groups()
        # vLLM allocates from the head of `running` and preempts from its tail, so a released group stays whole.
        self.running.sort(
            key=lambda one: (self._request_groups.get(one.request_id) not in self._released, self._get_age(one))
        )
        waiting = sorted(self.waiting, key=self._get_age)
        self.waiting.clear()
        self.waiting.extend(waiting)
        output = super().schedule(*args, **kwargs)
        if not (output.total_num_scheduled_tokens or output.preempted_req_ids) and self._is_deadlocked():
            self._preempt_newest()
        return output

    def _release_groups(self) -> None:
        """Choose the groups that sample, oldest first. One that lacks blocks preempts newer requests."""
        self._released = set()
        reserved_blocks, token_budget = 0, self.max_num_scheduled_tokens
        for group in self._groups.values():
            if group.is_complete and group.branch_count <= token_budget and all(map(self._is_ready, group.members)):
                required_blocks = reserved_blocks + sum(map(self._count_new_blocks, group.members))
                while required_blocks > self.kv_cache_manager.block_pool.get_num_free_blocks():
                    if not self._preempt_newest(after=self._get_age(group.members[0])):
                        return
                reserved_blocks, token_budget = required_blocks, token_budget - group.branch_count
                self._released.add(group)

    def _is_ready(self, request: Request) -> bool:
        return (
            request.status == RequestStatus.RUNNING
            and request.num_tokens + request.num_output_placeholders - request.num_computed_tokens == 1
            and not self._needs_no_more_steps(request)
        )

    def _count_new_blocks(self, request: Request) -> int:
        """The blocks that one more token takes, over all KV cache groups."""
        manager, computed_count = self.kv_cache_manager, request.num_computed_tokens
        return manager.coordinator.get_num_blocks_to_allocate(
            request_id=request.request_id,
            num_tokens=computed_count + 1,
            new_computed_blocks=manager.empty_kv_cache_blocks.blocks,
            num_encoder_tokens=0,
            total_computed_tokens=computed_count,
            num_local_computed_tokens=computed_count,
            num_tokens_main_model=computed_count + 1,
            prefill_end=max(request.num_prompt_tokens, request.num_tokens - 1),
            num_prompt_tokens=request.num_prompt_tokens,
        )

    def _is_deadlocked(self) -> bool:
        """After an empty step: whether paused branches occupy the blocks or the slots that their siblings wait for."""
        is_idle = not any(request.num_in_flight_tokens for request in self.requests.values())
        return is_idle and any(self._can_start(request) for request in self.waiting)

    def _preempt_newest(self, after: tuple[float, str] = (-math.inf, "")) -> bool:
        """Preempt the newest running group or request, and return whether there was one that is newer than `after`."""
        newest = max(map(self._get_age, self.running), default=after)
        preempted = [request for request in self.running if after < self._get_age(request) == newest]
        for request in preempted:
            self.running.remove(request)
            self._preempt_request(request, time.monotonic())
        return bool(preempted)

    def _get_age(self, request: Request) -> tuple[float, str]:
        """A sort key that puts older requests first, and that is equal for the branches of a group."""
        group = self._request_groups.get(request.request_id)
        return (request.arrival_time, request.request_id) if group is None else (group.arrival_time, group.group_id)

    def _can_start(self, request: Request) -> bool:
        group = self._request_groups.get(request.request_id)
        return group is None or group.is_complete

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        return self._can_start(request) and super()._handle_blocked_waiting_request(request)

    def _get_local_prefix_cache_hit(self, request: Request, max_cache_hit_length: int | None = None) -> Any:
        if request.request_id in self._request_groups:  # A request starts only if it has a token to compute.
            limit = request.num_tokens - 2
            max_cache_hit_length = limit if max_cache_hit_length is None else min(limit, max_cache_hit_length)
        return super()._get_local_prefix_cache_hit(request, max_cache_hit_length)

    def _clip_prefill_chunk_end(self, request: Request, num_computed_tokens: int, num_new_tokens: int) -> int:
        group = self._request_groups.get(request.request_id)
        if group is not None and group not in self._released:
            last_index = request.num_tokens + request.num_output_placeholders - 1
            num_new_tokens = min(num_new_tokens, last_index - num_computed_tokens)
        return super()._clip_prefill_chunk_end(request, num_computed_tokens, num_new_tokens)

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        if (group := self._request_groups.pop(request.request_id, None)) is not None:
            group.members.remove(request)
            if not group.members:
                del self._groups[group.group_id]
        return super()._free_request(request, *args, **kwargs)


class AsyncLockstepScheduler(LockstepScheduler, AsyncScheduler):
    """The same rule under async scheduling."""


def create_scheduler(*, vllm_config: Any, **kwargs: Any) -> LockstepScheduler:
    """The value of vLLM's `scheduler_cls`, which is set before vLLM decides on async scheduling."""
    scheduler_class = AsyncLockstepScheduler if vllm_config.scheduler_config.async_scheduling else LockstepScheduler
    return scheduler_class(vllm_config=vllm_config, **kwargs)
