"""`check`: is this model steered exactly?"""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from omnisteer.engine.steering import find_adapter
from omnisteer.engine.verification import get_tolerance, measure_branch_errors, verify
from omnisteer.errors import UnsupportedError
from omnisteer.protocols import Model, Processor


@dataclass(frozen=True)
class CheckReport:
    """`errors` gives, for each modality, the largest error in log-probability of the branch that leaves it out.

    `cause` explains an inexact result and gives the fix, if the cause is known.
    """

    model: str
    adapter: str
    steps_together: bool
    errors: dict[str, float]
    tolerance: float
    cause: str | None = None

    @property
    def exact(self) -> bool:
        return all(error <= self.tolerance for error in self.errors.values())

    def __str__(self) -> str:
        steps = "one step for all branches" if self.steps_together else "a step for each branch"
        lines = [f"  without {name:<7} error {error:.1e}" for name, error in self.errors.items()]
        verdict = f"{'Exact' if self.exact else 'NOT exact'}: the tolerance is {self.tolerance:.1g}."
        header = f"{self.model}, through {self.adapter}, with {steps}"
        return "\n".join(filter(None, [header, *lines, verdict, self.cause]))


def check(model: Model, processor: Processor | None = None) -> CheckReport:
    """Compare each branch with the unmodified model on the ablated prompt, over a few decoding steps."""
    adapter = find_adapter(model, processor)
    if not adapter.placeholders:
        raise UnsupportedError("This model embeds its own media, so omnisteer cannot build the inputs to compare.")
    with suppress(UnsupportedError):  # The per-branch errors below are more informative than the refusal.
        verify(adapter)
    errors = measure_branch_errors(adapter)
    if adapter.prompt_editor.supports("video"):
        errors |= {"video": measure_branch_errors(adapter, "video")["vision"]}
    name = type(adapter.generation_model).__name__
    report = CheckReport(name, type(adapter).__name__, adapter.steps_together, errors, get_tolerance(adapter))
    if report.exact or (layer := _find_batch_dependent_layer(adapter.generation_model)) is None:
        return report
    cause = (
        f"Cause: the quantization of {type(layer).__name__} makes a row's output depend on the other rows of its "
        "batch, as 8-bit LLM.int8 does, and branches are batched together. Fix: in BitsAndBytesConfig, set "
        "llm_int8_threshold=0 or use load_in_4bit=True; or load the model unquantized."
    )
    return replace(report, cause=cause)


@torch.no_grad()
def _find_batch_dependent_layer(model: Any) -> Any:
    """A linear layer whose output for one row changes when another row holds outliers. Tests one layer per class."""
    layers = {type(layer): layer for layer in model.modules() if hasattr(layer, "in_features")}
    for layer in layers.values():
        device = next((weight.device for weight in layer.parameters() if not weight.is_meta), model.device)
        batch = torch.randn(2, layer.in_features, generator=torch.Generator().manual_seed(0)).to(device, model.dtype)
        with_outliers = torch.stack([batch[0], 50 * batch[1]])
        with suppress(RuntimeError, TypeError):  # The layer's forward takes other arguments or another dtype.
            first, repeated, changed = (layer(rows)[0] for rows in (batch, batch, with_outliers))
            # All three batches have one shape, so a deterministic row-wise kernel gives identical bits.
            if torch.equal(first, repeated) and not torch.equal(first, changed):
                return layer
    return None
