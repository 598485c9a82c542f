"""The processes that `accelerate launch` started. Without a launcher there is one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from omnisteer.errors import OmnisteerError

# A worker may finish long before the others. One that has died is not waited for, as its connection closes.
_TIMEOUT = timedelta(days=7)


@dataclass(frozen=True)
class Workers:
    rank: int = 0
    count: int = 1
    device: str | None = None  # This worker's own accelerator.
    group: Any = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def broadcast[Value](self, value: Value) -> Value:
        """Wait for every worker, and return the main one's value."""
        return self.gather(value if self.is_main else None)[0]

    def gather(self, value: Any) -> list[Any]:
        """Wait for every worker, and return each one's value."""
        if self.count == 1:
            return [value]
        from torch import distributed

        values: list[Any] = [None] * self.count
        try:
            distributed.all_gather_object(values, value, self.group)
        except RuntimeError as error:
            raise OmnisteerError(
                "Another worker stopped. What was stored is safe: repeat the command, with any number of workers."
            ) from error
        return values


SINGLE_PROCESS = Workers()


@contextmanager
def init_workers() -> Iterator[Workers]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield SINGLE_PROCESS
        return
    import torch
    from accelerate import PartialState

    on_cpu = not torch.accelerator.is_available()
    state = PartialState(cpu=on_cpu)
    # Gloo even beside GPUs: NCCL would wait out its timeout for a worker that has died.
    group = torch.distributed.new_group(backend="gloo", timeout=_TIMEOUT)
    yield Workers(state.process_index, state.num_processes, None if on_cpu else str(state.device), group)
    state.destroy_process_group()
