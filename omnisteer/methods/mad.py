"""Modality-adaptive decoding."""

from dataclasses import dataclass

import torch

from omnisteer.methods.base import Branch, Method, Query, Step
from omnisteer.modalities import Evidence

QUESTION = "To answer this question, which modality is needed (audio, video, or both)?"
WORDS = ("audio", "video", "both")
_MEDIA_MODALITIES = frozenset({"vision", "audio"})


@dataclass(frozen=True, kw_only=True)
class MAD(Method):
    """Modality-adaptive decoding: weights four branches by the model's answer to which modality is needed.

    Text evidence stays in all four. With g = gamma and w the probabilities of WORDS after QUESTION:
    z = (2 + 2 g w_av) z_av + (1 - g (w_av - w_v)) z_v + (1 - g (w_av - w_a)) z_a - g (w_v + w_a) z_text
    """

    name = "mad"
    tuning_grid = {"gamma": (2.5, 1.0, 0.5)}

    gamma: float = 2.5

    def __post_init__(self) -> None:
        self._check_range("gamma", 0)

    def applies(self, present: Evidence) -> bool:
        return bool(present & _MEDIA_MODALITIES)

    def branches(self, present: Evidence) -> tuple[Branch, ...]:
        return Branch(present - {"audio"}), Branch(present - {"vision"}), Branch(present - _MEDIA_MODALITIES)

    def queries(self, present: Evidence) -> tuple[Query, ...]:
        return (Query(Branch(present, ask=QUESTION), WORDS),)

    def combine(self, step: Step) -> torch.Tensor:
        (answer,) = step.answers.values()
        audio, video, both = (self.gamma * answer.softmax(-1)).split(1, dim=-1)
        return (
            (2 + 2 * both) * step.full
            + (1 - both + video) * step.without("audio")
            + (1 - both + audio) * step.without("vision")
            - (video + audio) * step.without(*_MEDIA_MODALITIES)
        )
