"""The private parts of torch's dispatcher and operators. `modules.py` has those of `nn.Module`."""

import torch
from torch._C import DisableTorchFunctionSubclass
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only

__all__ = [
    "DisableTorchFunctionSubclass",
    "TorchDispatchMode",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
]

COPY_OPERATORS = (torch.ops.aten._to_copy, torch.ops.aten.copy_)


def get_tensor_version(tensor: torch.Tensor) -> int:
    """The number of in-place operations on `tensor`. It is always 0 for an inference tensor."""
    return 0 if tensor.is_inference() else tensor._version


def run_onednn_linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """`torch.nn.functional.linear` through oneDNN, without gradients."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
