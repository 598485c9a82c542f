"""Records a function's kernels as a CUDA graph."""

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from omnisteer.compat.torch import COPY_OPERATORS, TorchDispatchMode, tree_leaves

Run = Callable[[], torch.Tensor]
_aten = torch.ops.aten


def can_record(device: torch.device) -> bool:
    return device.type == "cuda"


def record(run: Run, device: torch.device, *, guarded: bool = True) -> Run:
    """Capture `run`. The result repeats its kernels on the same memory, without running the model's Python code."""
    graph, stream, guard = torch.cuda.CUDAGraph(), torch.cuda.Stream(device), HostSyncGuard(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    # torch.cuda.graph does not restore the current stream if the capture fails, so this context does.
    with torch.cuda.device(device), torch.cuda.stream(stream):
        run()  # Libraries allocate their workspaces on a stream's first call, which must not be captured.
        with (
            torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"),
            guard if guarded else nullcontext(),
        ):
            output = run()
    return _CapturedRun(graph, output, guard.get_live_inputs())


@dataclass
class _CapturedRun:
    graph: torch.cuda.CUDAGraph
    output: torch.Tensor
    inputs: list[torch.Tensor]  # The graph holds only their addresses, and would read freed memory without this.

    def __call__(self) -> torch.Tensor:
        self.graph.replay()
        return self.output


class HostSyncGuard(TorchDispatchMode):
    """Raises RuntimeError before an operator synchronizes the host with the device.

    CUDA rejects it too, but invalidates the capture, which leaves the device's random number generator unusable.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._inputs: list[weakref.ref[torch.Tensor]] = []

    def get_live_inputs(self) -> list[torch.Tensor]:
        """The operators' inputs that still exist. Intermediate results have been freed by now."""
        return [tensor for reference in self._inputs if (tensor := reference()) is not None]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        self._inputs += map(weakref.ref, inputs)
        if self._synchronizes(func, args, kwargs, {tensor.device.type for tensor in inputs}):
            raise RuntimeError(f"the decoding step synchronizes with the host in {func}")
        return func(*args, **kwargs)

    def _synchronizes(self, func: Any, args: Any, kwargs: dict[str, Any], device_types: set[str]) -> bool:
        if func.overloadpacket in COPY_OPERATORS:
            return len(device_types | {kwargs["device"].type} if kwargs.get("device") else device_types) > 1
        if self._device.type not in device_types:
            return False
        scatters_values = func.overloadpacket in (_aten.index_put, _aten.index_put_) and args[2].numel() > 1
        if func.overloadpacket is _aten.index or scatters_values:  # A boolean index calls nonzero().
            return any(index is not None and index.dtype == torch.bool for index in args[1])
        return not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(func.tags)
