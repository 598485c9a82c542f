import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from omnisteer.compat.modules import shallow_copy_module
from omnisteer.engine.runner import cpu_kernels

FAST_OPERATORS = {"bmm", "_linear_pointwise"}


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.add(func.overloadpacket.__name__)
        return func(*args, **kwargs or {})


@pytest.fixture(autouse=True)
def enable_fast_kernels(monkeypatch):
    """Both kernels run on any CPU. The hardware checks only decide where they are faster."""
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: True)
    monkeypatch.setattr(cpu_kernels, "_HAS_AVX512", True)


def build_layers(out_features, bias=True):
    torch.manual_seed(0)
    layer = torch.nn.Linear(256, out_features, bias=bias)
    cpu_kernels.patch_cpu_linear_layers(patched_layer := shallow_copy_module(layer))
    return layer, patched_layer


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    ("batch_shape", "out_features", "expected_operators"),
    [
        ((), 320, {"bmm"}),
        ((1, 1), 320, {"bmm"}),
        ((2, 8), 320, {"bmm"}),
        ((17, 1), 320, {"_linear_pointwise"}),
        ((), 300, {"_linear_pointwise"}),
        ((2, 3), 300, {"_linear_pointwise"}),
        ((0, 1), 320, set()),
        ((2, 1), 32, set()),
    ],
)
def test_patched_layer_matches_linear(batch_shape, out_features, expected_operators, bias):
    layer, patched_layer = build_layers(out_features, bias)
    hidden_states = torch.randn(*batch_shape, 512)[..., ::2]
    with torch.no_grad():
        with OperatorRecorder() as operators:
            actual = patched_layer(hidden_states)
        torch.testing.assert_close(actual, layer(hidden_states))
    assert operators.names & FAST_OPERATORS == expected_operators
    assert "forward" not in vars(layer)


@pytest.mark.parametrize("row_count", [2, 40])
def test_patched_layer_propagates_gradients(row_count):
    layer, patched_layer = build_layers(320)
    assert "forward" in vars(patched_layer)
    patched_layer(torch.ones(row_count, 256)).sum().backward()
    assert torch.equal(layer.weight.grad, torch.full((320, 256), float(row_count)))


def test_patched_layer_respects_autocast():
    _, patched_layer = build_layers(320)
    with torch.no_grad(), torch.autocast("cpu"):
        assert patched_layer(torch.ones(40, 256)).dtype == torch.bfloat16
