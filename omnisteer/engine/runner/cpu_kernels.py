"""Faster float32 `nn.Linear` kernels for CPUs. They read the model's weights without copying them.

The default kernel repacks the weights on every call, which takes longer than multiplying a few rows, and it leaves
AVX-512 unused on AMD's processors. Kernels are selected by shape, not by timing, so results are reproducible.
"""

import torch
from torch import nn

from omnisteer.compat.torch import run_onednn_linear

_MIN_WEIGHT_COUNT = 2**16  # Below this, the setup overhead exceeds the gain.
_MAX_BLOCKED_ROWS = 16
_BLOCK_SIZE = 16  # Output features per block. One block of weights stays in the CPU cache for all rows.
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"


def patch_cpu_linear_layers(model_copy: nn.Module) -> None:
    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        return
    for module in model_copy.modules():
        if type(module) is nn.Linear and "forward" not in vars(module):
            weight = module.weight
            is_supported = weight.is_cpu and weight.dtype == torch.float32 and type(weight) is nn.Parameter
            if is_supported and weight.numel() >= _MIN_WEIGHT_COUNT and weight.is_contiguous():
                vars(module)["forward"] = _LinearKernel(module)


class _LinearKernel:
    def __init__(self, layer: nn.Linear) -> None:
        self._weight, self._bias = layer.weight, layer.bias
        out_features, self._in_features = layer.weight.shape
        self._blocks = (
            None if out_features % _BLOCK_SIZE else layer.weight.detach().view(-1, _BLOCK_SIZE, self._in_features).mT
        )

    def __call__(self, hidden_states: torch.Tensor) -> torch.Tensor:
        row_count = hidden_states.numel() // self._in_features
        if row_count and not torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu"):
            if row_count <= _MAX_BLOCKED_ROWS and self._blocks is not None:
                output = (
                    hidden_states.reshape(row_count, self._in_features)
                    .expand(self._blocks.shape[0], -1, -1)
                    .bmm(self._blocks)
                )
                output = torch.transpose_copy(output, 0, 1).view(*hidden_states.shape[:-1], -1)
                return output if self._bias is None else output.add_(self._bias)
            if _HAS_AVX512:
                return run_onednn_linear(hidden_states, self._weight, self._bias)
        return nn.functional.linear(hidden_states, self._weight, self._bias)
