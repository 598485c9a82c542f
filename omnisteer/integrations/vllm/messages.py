"""What the front end tells vLLM's scheduler and workers about a request, and what the workers report back."""

import pickle
import sys
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

import cloudpickle
import torch

from omnisteer.engine.modes import move_to_device
from omnisteer.errors import OmnisteerError
from omnisteer.methods import Method

_TAG_KEY = "omnisteer"


@dataclass(frozen=True)
class GroupSpec:
    """How the workers steer one group. Its fields are types that msgpack holds.

    Attributes:
        method: The output of `serialize_method`.
        word_log_probs: For each of the method's queries, in order.
        report: The vector to return with each token: "margin" is the logits followed by their margin, if any.
        columns: Report only these columns of the logits.
        reports_change: Report whether the steered top token differs from the plain one.
    """

    method: bytes
    present: list[str]
    focus: list[str]
    word_log_probs: list[list[float]]
    report: Literal["logits", "margin", "hidden"] | None
    columns: list[int] | None
    reports_change: bool


@dataclass(frozen=True)
class BranchTag:
    """Marks a vLLM request as branch `index` of `branch_count`. Branch 0 is the full prompt, and holds `spec`.

    Attributes:
        positions: M-RoPE position ids that replace vLLM's, [3, prompt tokens].
    """

    group_id: str
    index: int
    branch_count: int
    spec: GroupSpec | None = None
    positions: list[list[int]] | None = None

    def to_extra_args(self) -> dict[str, Any]:
        """The tag as `SamplingParams.extra_args`."""
        return {_TAG_KEY: vars(self) | {"spec": self.spec and vars(self.spec)}}

    @classmethod
    def from_params(cls, params: Any) -> BranchTag | None:
        """The tag in vLLM's sampling `params`, or None for an ordinary request."""
        fields = (params and params.extra_args or {}).get(_TAG_KEY)
        return fields and cls(**fields | {"spec": fields["spec"] and GroupSpec(**fields["spec"])})


def serialize_method(method: Method) -> bytes:
    """Pickle `method`. Users' classes are included by value, because a worker cannot import a plugin file."""
    for method_class in type(method).__mro__[:-1]:
        module = sys.modules.get(method_class.__module__)
        if module is not None and issubclass(method_class, Method) and not module.__name__.startswith("omnisteer."):
            cloudpickle.register_pickle_by_value(module)
    return cloudpickle.dumps(method)


@lru_cache(maxsize=64)
def deserialize_method(payload: bytes, device: torch.device) -> Method:
    """The method on `device`. Equal payloads give one object, so that one call of it serves all their groups."""
    return move_to_device(pickle.loads(payload), device)


def encode_error(error: Exception) -> torch.Tensor:
    """A report that ends its request with the message of `error`."""
    message = str(error) if isinstance(error, OmnisteerError) else f"{type(error).__name__}: {error}"
    return torch.tensor(list(message.encode(errors="replace")), dtype=torch.uint8)


def decode_report(report: torch.Tensor | None) -> tuple[bool, torch.Tensor]:
    """Whether the token was changed, and the vector that `GroupSpec.report` names. Raises a reported error."""
    if report is None:
        return False, torch.empty(0)
    if report.dtype == torch.uint8:
        raise OmnisteerError(bytes(report.tolist()).decode())
    return bool(report[0]), report[1:]
