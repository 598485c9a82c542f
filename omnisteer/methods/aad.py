"""Audio-aware decoding."""

from dataclasses import dataclass

import torch

from omnisteer.methods.base import Branch, Method, Step
from omnisteer.modalities import Evidence


@dataclass(frozen=True, kw_only=True)
class AAD(Method):
    """Audio-aware decoding: contrasts the full prompt with the prompt without its audio.

    z = (1 + alpha) * z_full - alpha * z_without_audio, with no mask.
    """

    name = "aad"
    tuning_grid = {"alpha": (0.5, 1.0, 2.0)}

    alpha: float = 0.5

    def __post_init__(self) -> None:
        self._check_range("alpha", 0)

    def needs(self) -> Evidence:
        return frozenset({"audio"})

    def applies(self, present: Evidence) -> bool:
        return "audio" in present

    def branches(self, present: Evidence) -> tuple[Branch, ...]:
        return (Branch(present - {"audio"}),)

    def combine(self, step: Step) -> torch.Tensor:
        return (1 + self.alpha) * step.full - self.alpha * step.without("audio")
