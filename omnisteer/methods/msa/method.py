"""Modality Subspace Activation (arXiv 2608.14655), and the controls that show whether it does more than add noise."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch.nn.functional import one_hot

from omnisteer.errors import OmnisteerError
from omnisteer.methods.base import Method
from omnisteer.methods.context import ModelContext
from omnisteer.methods.msa.calibration import get_default_rank, resolve_subspaces
from omnisteer.methods.msa.subspaces import Subspaces, check_rank
from omnisteer.modalities import MODALITIES, Evidence


@dataclass(frozen=True, kw_only=True)
class MSA(Method):
    """Modality Subspace Activation: boosts the weakest modality in the head's input, and suppresses the strongest.

    h* = h + lambda * p_weakest - (1 - lambda) * p_strongest, where p_m = V_m V_m^T h and h is the head's input.

    Only the modalities in a row compete, and text always does. `rank` keeps that many columns of each V_m.
    """

    name = "msa"
    uses_branches = False
    control = "msa_random_subspaces"
    tuning_grid = {"lambda_": (0.5, 0.3, 0.7, 0.9), "rank": (None, 8, 32)}
    file_options = {"subspaces": Subspaces.load}

    subspaces: Subspaces | None = None
    lambda_: float = 0.5
    rank: int | None = None

    def __post_init__(self) -> None:
        self._check_range("lambda_", 0, 1)
        if self.rank is not None:
            self._check_range("rank", 1, integer=True)

    def setup(self, model: ModelContext) -> Method:
        return replace(self, subspaces=resolve_subspaces(model, self.subspaces, self.rank))

    def check_model(self, model: ModelContext) -> None:
        if self.subspaces and self.subspaces.fingerprint and not model.has_same_adapters(self.subspaces.fingerprint):
            raise OmnisteerError(
                f"Mode {self.name!r} was calibrated with other active PEFT adapters or another adapter scaling. "
                "Restore that state, or call omnisteer.wrap again to calibrate for the current one."
            )

    def is_tuning_candidate(self, model: ModelContext) -> bool:
        return (self.rank or 0) < get_default_rank(model)

    def applies(self, present: Evidence) -> bool:
        return bool(present - {"text"})

    def steer_hidden(self, hidden: torch.Tensor, present: Evidence) -> torch.Tensor:
        bases = self._stack_bases(present | {"text"}, hidden.device)
        state = hidden.float()
        projections = torch.einsum("...mk,mhk->...mh", torch.einsum("...h,mhk->...mk", state, bases), bases)
        gains = self.compute_gains(projections.norm(dim=-1))
        return (state + (gains[..., None] * projections).sum(-2)).to(hidden.dtype)

    def compute_gains(self, strengths: torch.Tensor) -> torch.Tensor:
        """How much of each projection to add, from their norms; both are [..., modalities]."""
        boosted, suppressed = (one_hot(index, strengths.shape[-1]) for index in self.choose(strengths))
        return self.lambda_ * boosted - (1 - self.lambda_) * suppressed

    def choose(self, strengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Which modality is boosted, and which is suppressed."""
        return strengths.argmin(-1), strengths.argmax(-1)

    def get_basis(self, modality: str) -> torch.Tensor:
        basis = getattr(self.subspaces, modality, None)
        if basis is None:
            raise OmnisteerError(
                f"The prompt holds {modality}, but there is no {modality} subspace. Calibrate with {modality} anchors."
            )
        return basis[:, : self.rank]

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"subspaces": self.subspaces and self.subspaces.digest}

    @cached_property
    def _stacks(self) -> dict[tuple[Evidence, torch.device], torch.Tensor]:
        return {}

    def _stack_bases(self, competing: Evidence, device: torch.device) -> torch.Tensor:
        """[modalities, hidden, rank], on the device. A basis of lower rank is padded with zero columns."""
        if (competing, device) not in self._stacks:
            with torch.inference_mode(False):  # A later call may need gradients through it.
                columns = [self.get_basis(modality).T for modality in MODALITIES if modality in competing]
                stack = torch.nn.utils.rnn.pad_sequence(columns, batch_first=True).mT
                self._stacks[competing, device] = stack.to(device)
        return self._stacks[competing, device]


@dataclass(frozen=True, kw_only=True)
class ReverseMSA(MSA):
    """Boosts the strongest modality and suppresses the weakest."""

    name = "msa_reverse"
    is_control = True

    def choose(self, strengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return strengths.argmax(-1), strengths.argmin(-1)


@dataclass(frozen=True, kw_only=True)
class EqualMSA(MSA):
    """Treats all modalities alike: h* = h + lambda * mean(p_m)."""

    name = "msa_equal"
    is_control = True

    def compute_gains(self, strengths: torch.Tensor) -> torch.Tensor:
        return torch.full_like(strengths, self.lambda_ / strengths.shape[-1])


@dataclass(frozen=True, kw_only=True)
class _SeededMSA(MSA):
    is_control = True

    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_range("seed", 0, 2**32, integer=True)


@dataclass(frozen=True, kw_only=True)
class RandomMSA(_SeededMSA):
    """Draws, at each step, which modality is boosted and which other one is suppressed."""

    name = "msa_random"

    def choose(self, strengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        # The draw is the low digits of the row's own state, so it depends on no batch and no global generator.
        count = strengths.shape[-1]
        uniform = (200 * strengths.sum(-1).clamp(min=1e-20).log() + self.seed * 0.618034 % 1) % 1
        pair = (uniform * count * (count - 1)).long()
        boosted = pair % count
        return boosted, (boosted + 1 + pair // count % (count - 1)) % count


@dataclass(frozen=True, kw_only=True)
class RandomSubspacesMSA(_SeededMSA):
    """Applies MSA to random orthonormal subspaces of the same size as the calibrated ones."""

    name = "msa_random_subspaces"

    def setup(self, model: ModelContext) -> Method:
        if self.subspaces is not None:
            return super().setup(model)
        check_rank(rank := self.rank or get_default_rank(model), model.hidden_size)
        placeholder = torch.eye(model.hidden_size, rank)  # Only its shape is read, so no calibration is needed.
        return replace(self, subspaces=Subspaces(vision=placeholder, audio=placeholder, text=placeholder))

    def get_basis(self, modality: str) -> torch.Tensor:
        generator = torch.Generator().manual_seed(self.seed * len(MODALITIES) + MODALITIES.index(modality))
        return torch.linalg.qr(torch.randn(super().get_basis(modality).shape, generator=generator)).Q
