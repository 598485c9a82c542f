"""The fast decoding step: all rows over a preallocated cache, captured once as a CUDA graph and then replayed.

A step of a 7B model is bound by kernel launches, so replaying them is what makes steering faster than plain decoding.
Graphs are kept across calls, and one serves every prompt length that fits its buffers.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from transformers import Cache, cache_utils
from transformers.utils import logging

from omnisteer.compat.modules import get_forward_hooks
from omnisteer.compat.peft import get_adapter_state, is_adapter_layer
from omnisteer.compat.transformers import is_output_capturing_hook
from omnisteer.engine.cuda_graphs.capture import Run, can_record, record
from omnisteer.engine.cuda_graphs.implementations import select_attention, select_experts, use_implementations
from omnisteer.engine.runner.kv_cache import KVCacheBatch
from omnisteer.engine.runner.model_runner import ModelRunner

_CAPACITY_MULTIPLE = 256  # Buffers come in multiples of this many tokens.
_MIN_FREE_TOKENS = 64
_MAX_IDLE_GRAPHS = 2
_MAX_BATCHED_MM_ROWS = 16  # batched_mm copies the weights of each selected expert for each row.
_MAX_VERIFIED_ROWS = 8  # Verification copies the cache of these rows.
_SUPPORTED_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer, cache_utils.DummyLayer)
_logger = logging.get_logger(__name__)


@dataclass
class _GraphPool:
    """One model's idle graphs. They are valid while its `state` is unchanged."""

    state: Hashable
    fallback_reason: str | None  # Why this model decodes eagerly, if it does.
    attention: str | None
    experts: str | None
    idle: list[_Graph] = field(default_factory=list)


_graph_pools: WeakKeyDictionary[torch.nn.Module, _GraphPool] = WeakKeyDictionary()
_lock = threading.RLock()


class _Graph:
    """Buffers, and a recorded step that reads and advances them."""

    def __init__(self, rows: KVCacheBatch, capacity: int) -> None:
        self.batch_shape, self.capacity = _get_batch_shape(rows), capacity
        row_count = self.batch_shape[0]
        self.tokens = rows.mask.new_zeros(row_count, 1)
        self.mask = rows.mask.new_ones(row_count, capacity, dtype=torch.bool)
        self.position = rows.position.new_zeros(*rows.position.shape[:-2], row_count, 1)
        self.cache: Any = Cache(layers=[_build_static_layer(layer, row_count, capacity) for layer in rows.cache.layers])
        self.run: Run | None = None
        self.uncompiled_run: Run | None = None  # Keeps the inputs of a compiled `run` allocated.

    def pair_layers(self, rows: KVCacheBatch) -> list[tuple[Any, Any]]:
        pairs = zip(self.cache.layers, rows.cache.layers, strict=True)
        return [(static_layer, dynamic_layer) for static_layer, dynamic_layer in pairs if static_layer.keys is not None]

    def load(self, rows: KVCacheBatch) -> None:
        row_count, seq_len = len(rows), rows.seq_len
        self.mask.fill_(True)[:row_count, :seq_len] = rows.mask
        self.position.zero_()[..., :row_count, :] = rows.position
        for static_layer, dynamic_layer in self.pair_layers(rows):
            start = seq_len - dynamic_layer.keys.shape[-2]  # Earlier tokens are outside the sliding window.
            static_layer.keys.zero_()[:row_count, :, start:seq_len] = dynamic_layer.keys
            static_layer.values.zero_()[:row_count, :, start:seq_len] = dynamic_layer.values
            static_layer.cumulative_length.fill_(seq_len)


class CUDAGraphRunner:
    """Decodes a group of rows in a graph's buffers, until `hand_back` is called."""

    def __init__(self, graph_pool: _GraphPool, graph: _Graph, rows: KVCacheBatch) -> None:
        self._graph_pool, self._graph, self._rows, self._seq_len = graph_pool, graph, rows, rows.seq_len
        graph.load(rows)
        for _, layer in graph.pair_layers(rows):
            layer.keys = layer.values = layer.keys.new_empty(0)  # One copy of the cache is enough.

    @property
    def has_capacity(self) -> bool:
        return self._seq_len < self._graph.capacity

    def step(self, tokens: torch.Tensor) -> torch.Tensor:
        """The head's input, [rows, 1, hidden]. It is overwritten by the next step."""
        assert self._graph.run is not None
        self._graph.tokens[: len(tokens)] = tokens
        self._seq_len += 1
        return self._graph.run()[: len(tokens)]

    def reorder(self, index: Sequence[int]) -> None:
        graph, row_count = self._graph, len(index)
        source_rows = torch.tensor(index, device=graph.mask.device)
        graph.mask[:row_count] = graph.mask[source_rows]
        graph.position[..., :row_count, :] = graph.position[..., source_rows, :]
        for layer, _ in graph.pair_layers(self._rows):
            for states in (layer.keys, layer.values):
                states[:row_count, :, : self._seq_len] = states[source_rows, :, : self._seq_len]

    def release(self, *, keep: bool) -> None:
        graph, rows, row_count, seq_len = self._graph, self._rows, len(self._rows), self._seq_len
        if keep:
            rows.mask = graph.mask[:row_count, :seq_len].long()
            rows.position = graph.position[..., :row_count, :].clone()
            for static_layer, dynamic_layer in graph.pair_layers(rows):
                start = 0
                if dynamic_layer.is_sliding:
                    start, dynamic_layer.cumulative_length = max(0, seq_len - dynamic_layer.sliding_window + 1), seq_len
                dynamic_layer.keys = static_layer.keys[:row_count, :, start:seq_len].clone()
                dynamic_layer.values = static_layer.values[:row_count, :, start:seq_len].clone()
        with _lock:
            self._graph_pool.idle[:] = [*self._graph_pool.idle, graph][-_MAX_IDLE_GRAPHS:]


def acquire_graph(runner: ModelRunner, rows: KVCacheBatch) -> CUDAGraphRunner | None:
    """Move `rows` into a graph's buffers. Returns None if they must be decoded eagerly, and logs the reason."""
    if not can_record(runner.device):
        return None
    if torch.is_grad_enabled() or torch.is_autocast_enabled(runner.device.type):
        _logger.debug("Decoding without CUDA graphs: gradients or autocast are enabled.")
        return None
    with _lock, torch.inference_mode(False), torch.no_grad():  # The buffers outlive this call's mode.
        graph_pool = _get_graph_pool(runner)
        if reason := graph_pool.fallback_reason or _find_batch_fallback_reason(graph_pool, rows):
            _logger.debug(f"Decoding without CUDA graphs: {reason}.")
            return None
        capacity = -(-(rows.seq_len + _MIN_FREE_TOKENS) // _CAPACITY_MULTIPLE) * _CAPACITY_MULTIPLE
        for graph in graph_pool.idle:
            if graph.batch_shape == _get_batch_shape(rows) and capacity <= graph.capacity <= 2 * capacity:
                graph_pool.idle.remove(graph)
                return CUDAGraphRunner(graph_pool, graph, rows)
        try:
            graph = _capture_graph(runner, graph_pool, rows, capacity)
            _verify_graph(runner, graph, rows)
            return CUDAGraphRunner(graph_pool, graph, rows)
        except torch.OutOfMemoryError:
            graph_pool.idle.clear()
            _logger.debug("Decoding without CUDA graphs: the capture ran out of memory.")
        except (RuntimeError, ValueError) as error:
            graph_pool.fallback_reason = str(error)
            _logger.warning(f"omnisteer decodes this model without CUDA graphs, with the same result: {error}")
        return None


def clear_graphs() -> None:
    """Free the idle graphs of every model."""
    with _lock:
        _graph_pools.clear()


def _capture_graph(runner: ModelRunner, graph_pool: _GraphPool, rows: KVCacheBatch, capacity: int) -> _Graph:
    graph = _Graph(rows, capacity)
    # Not `graph` itself: the reference cycle would delay freeing its buffers.
    tokens, mask, position, cache = graph.tokens, graph.mask, graph.position, graph.cache

    def run_step(forward: Callable[..., Any] = runner.forward) -> torch.Tensor:
        return forward(tokens, mask, position.add_(1), cache).hidden

    graph.load(rows)
    with use_implementations(runner.generation_model, graph_pool.attention, graph_pool.experts):
        graph.run = graph.uncompiled_run = record(run_step, runner.device)
        if runner.should_compile:  # HostSyncGuard would disable the compiler, so it checks the uncompiled step instead.
            compiled_forward = torch.compile(runner.forward, dynamic=False)
            graph.run = record(partial(run_step, compiled_forward), runner.device, guarded=False)
    return graph


def _verify_graph(runner: ModelRunner, graph: _Graph, rows: KVCacheBatch) -> None:
    """Raise RuntimeError unless replay matches the eager step, which runs the model's own implementations."""
    assert graph.run is not None
    graph.load(rows)
    indices = torch.linspace(0, len(rows) - 1, min(len(rows), _MAX_VERIFIED_ROWS)).long().tolist()
    eager_rows = rows.select(indices)
    for token in (1, 2):  # The second step exposes values that the capture has made constant.
        expected = runner.decode_step(eager_rows, graph.tokens.fill_(token)[indices]).hidden.float()
        error = float((graph.run()[indices] - expected).norm() / expected.norm())
    if not error < max(1e-3, 12 * torch.finfo(runner.generation_model.dtype).eps):
        raise RuntimeError(f"the replayed step differs from the eager step by a relative error of {error:.1e}")


def _get_graph_pool(runner: ModelRunner) -> _GraphPool:
    if runner.graph_pool is None:  # Computed once per call.
        generation_model, head = runner.adapter.generation_model, runner.adapter.head
        decoder = generation_model.get_submodule(runner.adapter.decoder_path)
        modules = list(decoder.modules())
        weights = [*decoder.parameters(), *decoder.buffers()]
        hooks = [hook for module in modules for hook in get_forward_hooks(module)]
        attention = select_attention(generation_model)
        # A replay runs no Python, so it would miss hooks, offloading and a change of PEFT adapter.
        conditions = {
            "the decoder has a custom attention implementation": attention is None,
            "the decoder has forward hooks": not all(map(is_output_capturing_hook, hooks)),
            "the decoder is offloaded or on several devices": any(weight.device != runner.device for weight in weights),
            "the model is in training mode": generation_model.training,
        }
        reason = next((description for description, holds in conditions.items() if holds), None)
        adapters = [str(get_adapter_state(module)) for module in modules if is_adapter_layer(module)]
        state = reason, attention, runner.should_compile, *adapters, *(weight.data_ptr() for weight in weights)
        if head not in _graph_pools or _graph_pools[head].state != state:
            _graph_pools[head] = _GraphPool(state, reason, attention, select_experts(decoder))
        runner.graph_pool = _graph_pools[head]
    return runner.graph_pool


def _find_batch_fallback_reason(graph_pool: _GraphPool, rows: KVCacheBatch) -> str | None:
    for layer in rows.cache.layers:
        if type(layer) not in _SUPPORTED_LAYERS:
            return f"the cache has a {type(layer).__name__}"
    if graph_pool.experts == "batched_mm" and len(rows) > _MAX_BATCHED_MM_ROWS:
        return f"batched_mm experts are captured for at most {_MAX_BATCHED_MM_ROWS} rows, and the batch has {len(rows)}"
    return None


def _get_batch_shape(rows: KVCacheBatch) -> tuple[int, ...]:
    """Large batches are rounded up, so that one graph serves several."""
    return len(rows) if len(rows) <= 8 else -(-len(rows) // 8) * 8, *rows.position.shape[:-2]


def _build_static_layer(layer: Any, row_count: int, capacity: int) -> Any:
    if layer.keys is None:
        return cache_utils.DummyLayer()
    # Sliding-window layers are full-size too, since StaticSlidingWindowLayer keeps its length on the host.
    static = cache_utils.StaticLayer(capacity)
    static.is_sliding = layer.is_sliding
    static.lazy_initialization(
        *(states[:1, :, :0].expand(row_count, -1, -1, -1) for states in (layer.keys, layer.values))
    )
    return static
