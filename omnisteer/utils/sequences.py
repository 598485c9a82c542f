"""Compares runs of tokens or characters."""

from collections.abc import Sequence
from itertools import takewhile
from operator import eq


def count_common_prefix[T](one: Sequence[T], other: Sequence[T]) -> int:
    """How many first items the two have in common."""
    return sum(takewhile(bool, map(eq, one, other, strict=False)))
