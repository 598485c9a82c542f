"""A control for `balanced`: it equalizes the modalities' shares by sampling one uniformly."""

from dataclasses import dataclass

import torch

from omnisteer.methods.base import Branch, Method, Query, Step
from omnisteer.modalities import MODALITIES, Evidence


@dataclass(frozen=True, kw_only=True)
class FollowRandom(Method):
    """Decodes from one modality alone, which is sampled once for each prompt."""

    name = "follow_random"
    is_control = True

    seed: int = 0

    def __post_init__(self) -> None:
        self._check_range("seed", 0, 2**32, integer=True)

    def applies(self, present: Evidence) -> bool:
        return len(present) > 1

    def branches(self, present: Evidence) -> tuple[Branch, ...]:
        return tuple(Branch(frozenset({modality})) for modality in MODALITIES if modality in present)

    def queries(self, present: Evidence) -> tuple[Query, ...]:
        return (Query(Branch(present), ("the",)),)

    def combine(self, step: Step) -> torch.Tensor:
        # The draw is the low digits of one log-probability, so it depends on no batch and no global generator.
        (digits,) = step.answers.values()
        alone = torch.stack([step.logits[branch] for branch in self.branches(step.present)])
        drawn = (((20 * digits + self.seed * 0.618034 % 1) % 1) * len(alone)).long() % len(alone)
        return alone.take_along_dim(drawn[None], 0)[0]
