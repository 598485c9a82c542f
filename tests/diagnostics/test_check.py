"""`check` names the cause of an inexact result."""

import torch

import omnisteer
from tests.tiny import build_uncached


class Int8Linear(torch.nn.Linear):
    """LLM.int8's rule: activations are rounded per row, except in columns where any row has an outlier."""

    def forward(self, hidden):
        is_outlier = (hidden.abs() > 3).flatten(0, -2).any(0)
        scale = hidden.masked_fill(is_outlier, 0).abs().amax(-1, keepdim=True).clamp(min=1e-6) / 127
        return super().forward(torch.where(is_outlier, hidden, (hidden / scale).round() * scale))


def test_batch_dependent_quantization_is_named():
    tiny = build_uncached("gemma4")
    assert omnisteer.check(tiny.model, tiny.processor).cause is None
    for module in tiny.model.get_decoder().modules():
        if type(module) is torch.nn.Linear:
            module.__class__ = Int8Linear
    report = str(omnisteer.check(tiny.model, tiny.processor))
    assert all(phrase in report for phrase in ("NOT exact", "quantization of Int8Linear", "batch", "load_in_4bit"))


def test_quantization_is_not_blamed_for_another_fault():
    tiny = build_uncached("gemma4")
    tiny.model.lm_head.register_forward_hook(lambda _, __, logits: logits + 0.1 * torch.randn_like(logits))
    report = omnisteer.check(tiny.model, tiny.processor)
    assert not report.exact and report.cause is None
