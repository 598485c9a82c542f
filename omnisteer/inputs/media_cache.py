"""Caches decoded and processed media, so that several prompts about one file decode and process it once."""

import copy
import hashlib
import os
import pickle
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary
from transformers import BatchFeature

from omnisteer.compat.torch import get_tensor_version, tree_leaves, tree_map

_DECODED_BYTES = 256 * 2**20
_PROCESSED_BYTES = 768 * 2**20  # Holds the pixel values of a video at the default token budget.
_MAX_ENTRIES = 256
# A smaller file can be rewritten within one tick of its file system's clock, so its content is hashed too.
_MAX_HASHED_FILE_BYTES = 32 * 2**20
_ATTRIBUTE = "_omnisteer_media_cache"


class MediaCache:
    """A thread-safe, least-recently-used cache of at most `max_bytes` of arrays and tensors."""

    def __init__(self, max_bytes: int = _PROCESSED_BYTES) -> None:
        self._max_bytes, self._lock = max_bytes, threading.Lock()
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._pending: dict[Hashable, Future[Any]] = {}

    def __deepcopy__(self, memo: Any) -> MediaCache:
        return self  # Each thread's copy of a processor shares it.

    def get_or_compute(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        """The value for `key`, which callers must not modify. Concurrent calls wait for one `compute()`."""
        future: Future[Any] = Future()
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key][0]
            pending = self._pending.setdefault(key, future)
        if pending is not future:
            return pending.result()
        try:
            future.set_result(value := compute())
            self._store(key, value)
            return value
        except BaseException as error:
            future.set_exception(error)
            raise
        finally:
            del self._pending[key]

    def _store(self, key: Hashable, value: Any) -> None:
        if (size := sum(getattr(leaf, "nbytes", 0) for leaf in tree_leaves(value))) > self._max_bytes:
            return
        with self._lock:
            self._entries[key] = value, size
            byte_count = sum(size for _, size in self._entries.values())
            while byte_count > self._max_bytes or len(self._entries) > _MAX_ENTRIES:
                byte_count -= self._entries.popitem(last=False)[1][1]


_decoded = MediaCache(_DECODED_BYTES)
_converted = WeakIdKeyDictionary()  # From a tensor to its live copies on other devices or in other dtypes.


def decode_once[T](source: Any, options: Hashable, decode: Callable[[], T]) -> T:
    """`decode()`, cached for this process by `options` and the identity of `source`, if that is a file or bytes."""
    identity = _identify_source(source)
    return decode() if identity is None else _decoded.get_or_compute((identity, options), decode)


def attach_media_cache[Processor](processor: Processor, cache: MediaCache) -> Processor:
    """A shallow copy of `processor`, with which `prepare` returns the same tensors for the same video."""
    attached = copy.copy(processor)
    setattr(attached, _ATTRIBUTE, cache)
    return attached


def get_media_cache(processor: Any) -> MediaCache | None:
    return getattr(processor, _ATTRIBUTE, None)


def process_once(cache: MediaCache, settings: Any, process: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`process(*args, **kwargs)`, which returns a tuple of features and texts, cached by content and `settings`."""

    def compute() -> Any:
        return tuple(dict(part) if isinstance(part, Mapping) else part for part in process(*args, **kwargs))

    digest = hashlib.sha256()
    _ContentPickler(SimpleNamespace(write=digest.update)).dump((process.__name__, settings, args, kwargs))
    return tree_map(lambda leaf: leaf, cache.get_or_compute(digest.digest(), compute))  # Copies the containers.


def move_inputs(inputs: Mapping[str, Any], device: torch.device, dtype: torch.dtype) -> BatchFeature:
    """As `BatchFeature.to`, but inputs that share a floating-point tensor also share its converted copy."""
    moved = dict(inputs)
    for name, value in inputs.items():
        if torch.is_tensor(value) and value.is_floating_point():
            copies = _converted.setdefault(value, WeakValueDictionary())
            if (converted := copies.get(key := (device, dtype, get_tensor_version(value)))) is None:
                converted = copies[key] = value.to(device, dtype)
            moved[name] = converted
    return BatchFeature(moved).to(device, dtype=dtype)


class _ContentPickler(pickle.Pickler):
    """Its output depends on values alone, not on their addresses or on which of them are the same object."""

    def __init__(self, file: Any) -> None:
        super().__init__(file, protocol=5)
        self.fast = True

    def reducer_override(self, value: Any) -> Any:
        return (np.asarray, (value.numpy(force=True),)) if torch.is_tensor(value) else NotImplemented


def _identify_source(source: Any) -> Hashable | None:
    if isinstance(source, bytes):
        return hashlib.sha256(source).digest()
    if not isinstance(source, str | os.PathLike) or not Path(source).is_file() or not os.access(source, os.R_OK):
        return None
    status = (path := Path(source)).stat()
    content = _identify_source(path.read_bytes()) if status.st_size <= _MAX_HASHED_FILE_BYTES else None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, content
