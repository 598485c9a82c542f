"""Splits an encoder call into its assets, and batches assets, for encoders whose assets do not affect each other.

Other audio encoders are absent on purpose: their output for one clip depends on the padding that its batch gives it.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from omnisteer.compat.torch import tree_leaves, tree_map


@dataclass(frozen=True, eq=False)
class Asset:
    """The encoder's arguments for one image, video, frame or clip. Its outputs' lengths are proportional to `size`."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    size: int
    data_axis: int = 0  # The axis of `args[0]` along which assets are concatenated. It is 0 for `kwargs`.

    @property
    def batch_key(self) -> Hashable:
        """Equal for the assets of one encoder that can be concatenated."""
        return tuple((name, one.shape if torch.is_tensor(one) else one) for name, one in self.kwargs.items())


def split_assets(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Asset]:
    """The assets of one encoder call. Empty if its signature is unknown."""
    tensors = {name: value for name, value in kwargs.items() if not isinstance(value, int | None)}
    if not all(map(torch.is_tensor, [*args, *tensors.values()])) or kwargs.get("return_dict") is False:
        return []
    if any(name.startswith("output_") and value for name, value in kwargs.items()):
        return []
    axis, parts = 0, None
    match len(args), sorted(tensors):
        case 1, ["grid_thw"]:  # Qwen's vision towers.
            sizes = kwargs["grid_thw"].prod(1).tolist()
            parts = args[0].split(sizes)
        case 1, ["aftercnn_lens", "feature_lens"]:  # Qwen2.5-Omni's audio tower, which pools pairs of frames.
            sizes, axis = (kwargs["aftercnn_lens"] // 2).tolist(), 1
            parts = args[0].split(kwargs["feature_lens"].tolist(), axis)
        case 0, ["pixel_position_ids", "pixel_values"]:  # Gemma 4's vision tower, which drops padding patches.
            sizes = (kwargs["pixel_position_ids"] != -1).all(-1).sum(1).tolist()
        case _:
            return []
    rows = [{**kwargs, **{name: value[row, None] for name, value in tensors.items()}} for row in range(len(sizes))]
    assets = [Asset((parts[row],) if parts else (), rows[row], size, axis) for row, size in enumerate(sizes)]
    return assets if all(sizes) else []


def encode_assets(encode: Callable[..., Any], assets: Sequence[Asset]) -> list[Any]:
    """The output for each of `assets`, from one call of `encode`."""
    args = concatenate_trees([asset.args for asset in assets], assets[0].data_axis)
    return split_output(encode(*args, **concatenate_trees([asset.kwargs for asset in assets])), assets)


def split_output(output: Any, assets: Sequence[Asset]) -> list[Any]:
    """Each asset's part of an encoder's `output`. The parts are copies, so that a cache can free them one by one."""
    if len(assets) == 1:
        return [output]
    total_size, parts, start = sum(asset.size for asset in assets), [], 0
    for asset in assets:

        def select(value: Any, start: int = start, end: int = start + asset.size) -> Any:
            if not torch.is_tensor(value):
                return value
            return value[len(value) * start // total_size : len(value) * end // total_size].clone()

        parts.append(tree_map(select, output))
        start += asset.size
    return parts


def concatenate_trees(trees: Sequence[Any], axis: int = 0) -> Any:
    """Concatenate the corresponding tensors of `trees`. Other leaves are taken from the first."""
    if len(trees) == 1:
        return trees[0]
    return tree_map(lambda *leaves: torch.cat(leaves, axis) if torch.is_tensor(leaves[0]) else leaves[0], *trees)


def count_bytes(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(tree) if torch.is_tensor(leaf))
