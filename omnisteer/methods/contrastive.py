"""Anchored contrastive decoding, from Tri-PvP (arXiv 2609.06011)."""

from dataclasses import dataclass

import torch

from omnisteer.methods.base import Branch, Method, Step
from omnisteer.methods.plausibility import compute_margin
from omnisteer.modalities import MODALITIES, Evidence


@dataclass(frozen=True, kw_only=True)
class Contrastive(Method):
    """Anchored contrastive decoding: contrasts one modality alone with the full prompt.

    z = (1 + alpha) * z_anchor - alpha * z_full, where z_anchor comes from the anchor's evidence alone.

    alpha = 0 gives the anchor-only model, not the plain one. `mask` says under which distribution a token must be
    plausible: the full prompt's, the anchor's, or either.
    """

    name = "contrastive"
    tuning_grid = {"anchor": MODALITIES, "alpha": (0.5, 0.0), "beta": (0.1, 0.3, 0.01)}
    modality_option = "anchor"

    alpha: float = 0.5
    beta: float = 0.1
    anchor: str = "audio"
    mask: str = "full"

    def __post_init__(self) -> None:
        if self.anchor in ("image", "video"):
            object.__setattr__(self, "anchor", "vision")
        self._check_range("alpha", 0)
        self._check_range("beta", 0, 1)
        self._check_choice("anchor", MODALITIES)
        self._check_choice("mask", ("full", "anchor", "either"))

    def needs(self) -> Evidence:
        return frozenset({self.anchor})

    def applies(self, present: Evidence) -> bool:
        return self.anchor in present

    def branches(self, present: Evidence) -> tuple[Branch, ...]:
        return (Branch(self.needs()),)

    def combine(self, step: Step) -> torch.Tensor:
        return (1 + self.alpha) * step.only(self.anchor) - self.alpha * step.full

    def margin(self, step: Step) -> torch.Tensor | None:
        sources = {"full": step.full, "anchor": step.only(self.anchor)}
        if self.mask in sources:
            return compute_margin(sources[self.mask], self.beta)
        both = compute_margin(torch.stack(list(sources.values())), self.beta)
        return None if both is None else both.amax(0)
