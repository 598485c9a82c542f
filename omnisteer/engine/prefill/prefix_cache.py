"""The keys and values of prefilled prompts, stored as a radix tree over the hashes of their positions."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

_MAX_NODES = 4096


@dataclass(eq=False)
class Node:
    """Consecutive positions of a prompt. `states` has each attention layer's keys and values, [heads, length, dim]."""

    hashes: np.ndarray
    states: Sequence[torch.Tensor]
    byte_count: int
    is_view: bool = True


Path = tuple[tuple[Node, int], ...]  # Nodes from the root, each with the number of its positions that match.


class PrefixCache:
    """A least-recently-used cache for one model. Until `evict` is called, it holds views and may exceed `max_bytes`."""

    def __init__(self, max_bytes: float = 0) -> None:
        self.max_bytes = max_bytes
        # By the parent, the index of the node's first position, and that position's hash. Parents follow children.
        self._nodes: OrderedDict[tuple[Node | None, int, int], Node] = OrderedDict()

    @property
    def byte_count(self) -> int:
        return sum(node.byte_count for node in self._nodes.values())

    def match(self, hashes: np.ndarray) -> Path:
        """The longest cached prefix of the prompt whose positions have these `hashes`."""
        parent: Node | None = None
        path, keys, start = [], [], 0
        while start < len(hashes) and (node := self._nodes.get(key := (parent, start, int(hashes[start])))):
            length = count_common_hashes(node.hashes, hashes[start:])
            path.append((node, length))
            keys.append(key)
            parent, start = node, start + length
        for key in reversed(keys):
            self._nodes.move_to_end(key)
        return tuple(path)

    def insert(self, hashes: np.ndarray, get_states: Callable[[int], Sequence[torch.Tensor]]) -> None:
        """Add a prompt. `get_states(count)` returns `Node.states` for its last `count` positions."""
        path = self.match(hashes)
        if (start := get_path_length(path)) < len(hashes):
            states = get_states(len(hashes) - start)
            node = Node(hashes[start:].copy(), states, sum(part.nbytes for part in states))
            self._nodes[path[-1][0] if path else None, start, int(hashes[start])] = node
            self.match(hashes)

    def evict(self) -> None:
        """Drop the least recently used nodes until the rest fit in `max_bytes`, and copy those out of their batches."""
        byte_count = self.byte_count
        while self._nodes and (byte_count > self.max_bytes or len(self._nodes) > _MAX_NODES):
            byte_count -= self._nodes.popitem(last=False)[1].byte_count
        for node in self._nodes.values():
            if node.is_view:
                node.states, node.is_view = [part.detach().clone() for part in node.states], False

    def copy(self) -> PrefixCache:
        """An independent cache that shares this one's tensors."""
        copied = copy.copy(self)
        copied._nodes = self._nodes.copy()
        return copied

    def clear(self) -> None:
        self._nodes.clear()


def get_path_length(path: Path) -> int:
    return sum(length for _, length in path)


def count_common_hashes(one: np.ndarray, other: np.ndarray) -> int:
    """The length of the common prefix of two arrays."""
    length = min(len(one), len(other))
    return int(np.append(one[:length] != other[:length], True).argmax())
