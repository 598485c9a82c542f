"""Caches each encoder's output by a digest of its input, so that an asset is encoded once."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from itertools import batched
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from omnisteer.compat.torch import tree_flatten
from omnisteer.engine.encoders.asset_batching import (
    Asset,
    concatenate_trees,
    count_bytes,
    encode_assets,
    split_assets,
    split_output,
)
from omnisteer.engine.encoders.hashing import compute_digest

# These reach the encoders through **kwargs, and differ between the full prompt and its branches.
_IGNORED_ARGUMENTS = ("logits_to_keep", "use_cache")
_MAX_BATCH_BYTES = 128 * 2**20  # Of the inputs of one deferred call. It bounds the activations.


class EncodingDeferred(Exception):
    """Ends a forward pass whose assets `EncoderCache.defer_encoding` has queued."""


class _Entry(NamedTuple):
    output: Any
    byte_count: int
    is_batchable: bool


class EncoderCache:
    """A least-recently-used cache for one model. It holds no inputs, and may exceed `max_bytes` until `evict`."""

    def __init__(self, max_bytes: float = 0) -> None:
        self.max_bytes = max_bytes
        self.model_state: Any = None  # Of the model that computed the entries.
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._queues: dict[Hashable, tuple[Callable[..., Any], dict[Hashable, Asset]]] | None = None
        # Until `evict`, inputs are not modified, so the pixels that many prompts share are hashed once.
        self._digests: WeakKeyDictionary[torch.UntypedStorage, dict[Hashable, Hashable]] = WeakKeyDictionary()

    def call(self, path: str, encode: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The output of `encode(*args, **kwargs)`, where `path` names the encoder."""
        assets = split_assets(args, kwargs)
        keys = [self._get_key(path, one.args, one.kwargs) for one in assets] or [self._get_key(path, args, kwargs)]
        missing = {key: index for index, key in enumerate(keys) if key not in self._entries}
        if missing and assets and self._queues is not None:
            queue = self._queues.setdefault((path, assets[0].batch_key), (encode, {}))[1]
            queue |= {key: assets[index] for key, index in missing.items()}
            raise EncodingDeferred
        if len(missing) == len(keys):
            output = encode(*args, **kwargs)
            outputs = split_output(output, assets) if assets else [output]
        else:
            outputs = encode_assets(encode, [assets[index] for index in missing.values()]) if missing else []
        for key, output in zip(missing, outputs, strict=True):
            self._entries[key] = _Entry(output, count_bytes(output), bool(assets))
        for key in keys:
            self._entries.move_to_end(key)
        output = concatenate_trees([self._entries[key].output for key in keys])
        return copy.copy(output) if isinstance(output, dict) else output  # Models set its fields.

    @contextmanager
    def defer_encoding(self) -> Iterator[None]:
        """Make `call` queue its batchable assets and raise `EncodingDeferred`. On exit, they are encoded in batches."""
        queues = self._queues = {}
        try:
            yield
        finally:
            self._queues = None
        for encode, assets in queues.values():
            max_bytes = max(count_bytes((asset.args, asset.kwargs)) for asset in assets.values())
            for keys in batched(assets, max(1, _MAX_BATCH_BYTES // max_bytes), strict=False):
                for key, output in zip(keys, encode_assets(encode, [assets[key] for key in keys]), strict=True):
                    self._entries[key] = _Entry(output, count_bytes(output), is_batchable=True)

    def evict(self) -> None:
        """Drop the least recently used entries until the rest fit in `max_bytes`."""
        self._digests.clear()
        byte_count = sum(entry.byte_count for entry in self._entries.values())
        while byte_count > self.max_bytes:
            byte_count -= self._entries.popitem(last=False)[1].byte_count

    def drop_batchable(self) -> None:
        """Drop the entries whose rounding depends on the assets that were encoded with them."""
        self._entries = OrderedDict(item for item in self._entries.items() if not item[1].is_batchable)

    def copy(self) -> EncoderCache:
        """An independent cache that shares this one's tensors."""
        copied = EncoderCache(self.max_bytes)
        copied._entries, copied.model_state = self._entries.copy(), self.model_state
        return copied

    def clear(self) -> None:
        self._entries.clear()

    def _get_key(self, path: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Hashable:
        leaves, layout = tree_flatten((args, {name: kwargs[name] for name in kwargs if name not in _IGNORED_ARGUMENTS}))
        return path, str(layout), *map(self._get_digest, leaves)

    def _get_digest(self, value: Any) -> Hashable:
        if not torch.is_tensor(value):
            return compute_digest(value)
        digests = self._digests.setdefault(value.untyped_storage(), {})
        if (view := (value.storage_offset(), value.shape, value.stride(), value.dtype)) not in digests:
            digests[view] = compute_digest(value)
        return digests[view]
