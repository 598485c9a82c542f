"""A synchronous client of vLLM's `AsyncLLM`, which sends and aborts whole groups of requests."""

import asyncio
import itertools
import math
import threading
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any

from vllm.v1.engine.async_llm import AsyncLLM

from omnisteer.compat.overrides import override_attributes
from omnisteer.errors import OmnisteerError


@dataclass(frozen=True)
class _Submission:
    request_ids: list[str]
    rank: int
    callback: Callable[[str, int, Any], None]


class VLLMClient:
    """Starts vLLM's processes. It is thread-safe, so several `VLLMEngine`s can share it.

    Attributes:
        llm: vLLM's `AsyncLLM`. Call its coroutines through `run`.
    """

    def __init__(self, engine_args: Any) -> None:
        self.llm = AsyncLLM.from_engine_args(engine_args)
        self.config = self.llm.vllm_config
        self._group_ids = map(str, itertools.count())
        self._submissions: dict[str, _Submission] = {}
        self._order_lock = asyncio.Lock()  # An abort must not overtake the submission of its group.
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="omnisteer-vllm", daemon=True)
        self._thread.start()
        self._base_process_outputs = self.llm.output_processor.process_outputs
        override_attributes(self.llm.output_processor, process_outputs=self._process_outputs)
        try:
            self.run(self.llm.collective_rpc("install_steering"))
        except BaseException:
            self.close()
            raise

    def run[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run `coroutine` on vLLM's event loop, and return its result."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def close(self) -> None:
        """End vLLM's processes."""

        async def cancel_tasks() -> None:
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        self.llm.shutdown()
        self.run(cancel_tasks())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    @property
    def is_healthy(self) -> bool:
        """False once vLLM's processes have ended."""
        return self._thread.is_alive() and not self.llm.errored

    @property
    def rank_count(self) -> int:
        """The data-parallel ranks that this client sends to."""
        return len(self.llm.engine_core.core_engines)

    def create_group_id(self) -> str:
        """An id that no other group of this client has."""
        return next(self._group_ids)

    def select_rank(self) -> int:
        """The data-parallel rank that has the fewest unfinished requests."""
        counts: Counter[int] = Counter()
        for submission in list(self._submissions.values()):
            counts[submission.rank] += len(submission.request_ids)
        return min(range(self.rank_count), key=counts.__getitem__)

    def check_capacity(self, lengths: Sequence[int]) -> None:
        """Refuse a group that an idle engine could not hold. `lengths` counts each branch's prompt and reply."""
        scheduler, core = self.config.scheduler_config, self.llm.engine_core
        for name in ("max_num_seqs", "max_num_batched_tokens"):
            if len(lengths) > (limit := getattr(scheduler, name)):
                raise OmnisteerError(
                    f"The request has {len(lengths)} branches, and vLLM's {name} is {limit}. Raise it."
                )
        required_count = 0
        for group, length in itertools.product(core._kv_cache_groups, lengths):
            block_count = math.ceil(length / group.block_size)
            if group.kind == "sliding_window":  # It keeps the window and the chunks of two steps.
                span = group.sliding_window + 2 * scheduler.max_num_batched_tokens
                block_count = min(block_count, math.ceil(span / group.block_size) + 1)
            required_count += block_count
        available_count = self.config.cache_config.num_gpu_blocks // self.rank_count - 1  # One is a null block.
        if required_count > available_count:
            raise OmnisteerError(
                f"The request's {len(lengths)} branches and their replies take {sum(lengths)} tokens in "
                f"{required_count} blocks, and vLLM's KV cache has {available_count}. Shorten the prompt, lower the "
                "token limit, or give vLLM more memory."
            )

    def submit(
        self, group_id: str, requests: Sequence[tuple[Any, Any]], rank: int, callback: Callable[[str, int, Any], None]
    ) -> None:
        """Send a group's `requests`, each a prompt with its sampling parameters, to one data-parallel `rank`.

        `callback(group_id, branch_index, output)` is called on another thread, with each `EngineCoreOutput` or with
        the exception that refused the group. Call `release` when the group has ended.
        """
        submission = _Submission([f"{group_id}.{index}." for index in range(len(requests))], rank, callback)
        self._submissions[group_id] = submission

        async def add_requests() -> None:
            async with self._order_lock:
                try:
                    for request_id, request in zip(submission.request_ids, requests, strict=True):
                        await self.llm.add_request(request_id, *request, data_parallel_rank=rank)
                except Exception as error:
                    callback(group_id, 0, error)

        asyncio.run_coroutine_threadsafe(add_requests(), self._loop)

    def release(self, group_id: str) -> None:
        """Forget a group, and abort those of its requests that have not finished."""

        async def abort_requests(request_ids: list[str]) -> None:
            async with self._order_lock:
                await self.llm.abort(request_ids)

        asyncio.run_coroutine_threadsafe(abort_requests(self._submissions.pop(group_id).request_ids), self._loop)

    def _process_outputs(self, outputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        """vLLM's output processor keeps the metrics, but drops the workers' report of each step."""
        for output in outputs:
            group_id, index, _ = output.request_id.split(".")
            if submission := self._submissions.get(group_id):
                submission.callback(group_id, int(index), output)
        return self._base_process_outputs(outputs, *args, **kwargs)
