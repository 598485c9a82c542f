"""Hashes the bits of tensors on their own device, so that a cache need not hold or compare its inputs.

The hash is multilinear modulo 2**64. Its coefficients are random in each process, so no input can be built to collide,
and callers must use hashes only for equality, never for order.
"""

import hashlib
import secrets
from collections.abc import Hashable
from functools import lru_cache
from typing import Any

import torch
from torch.nn.functional import pad

_SEED = secrets.token_bytes(16)
_CHUNK_WORDS = 2**20  # Bounds the int64 temporaries.
_ROW_ELEMENTS = 2**14


def hash_rows(tensor: torch.Tensor, salt: str = "") -> torch.Tensor:
    """An int64 hash [rows] of each row of `tensor` [rows, ...]. A row of zero bits hashes to 0."""
    rows = tensor.detach().unsqueeze(-1).flatten(1)
    chunks = []
    for chunk in rows.split(max(1, _CHUNK_WORDS // max(1, rows.shape[1]))):
        data = chunk.flatten().contiguous().view(torch.uint8).view(len(chunk), rows.shape[1] * rows.itemsize)
        if data.shape[1] % 4 or data.storage_offset() % 4:
            data = pad(data, (0, 4 - data.shape[1] % 4))
        words = data.view(torch.int32).long()
        chunks.append(words.mul_(_get_coefficients(salt, words.shape[1], words.device)).sum(1))
    return torch.cat(chunks)


def compute_digest(value: Any) -> Hashable:
    """Equal for tensors with the same bits, shape, dtype and device. Any other `value` is identified by its repr."""
    if not isinstance(value, torch.Tensor):
        return repr(value)
    flat, digest = value.flatten(), hashlib.blake2b()
    split = len(flat) - len(flat) % _ROW_ELEMENTS
    for rows in (flat[:split].view(-1, _ROW_ELEMENTS), flat[None, split:]):
        if rows.numel():
            digest.update(hash_rows(rows).cpu().numpy())
    return value.shape, value.dtype, value.device, digest.digest()


@lru_cache(maxsize=64)
def _get_coefficients(salt: str, count: int, device: torch.device) -> torch.Tensor:
    random_bytes = hashlib.shake_128(_SEED + salt.encode()).digest(8 * count)
    return torch.frombuffer(bytearray(random_bytes), dtype=torch.long).to(device)
