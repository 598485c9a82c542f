"""Visual contrastive decoding."""

from dataclasses import dataclass

import torch

from omnisteer.methods.base import Branch, Method, Step
from omnisteer.methods.plausibility import compute_margin
from omnisteer.modalities import Evidence

_DIFFUSION_STEPS = 1000


@dataclass(frozen=True, kw_only=True)
class VCD(Method):
    """Visual contrastive decoding: contrasts the full prompt with the prompt with noised pixels.

    z = (1 + alpha) * z_full - alpha * z_noised, where the pixels have had `noise` steps of forward diffusion.
    """

    name = "vcd"
    tuning_grid = {"alpha": (1.0, 0.5), "beta": (0.1, 0.01)}

    alpha: float = 1.0
    beta: float = 0.1
    noise: int = 500

    def __post_init__(self) -> None:
        self._check_range("alpha", 0)
        self._check_range("beta", 0, 1)
        self._check_range("noise", 1, _DIFFUSION_STEPS - 1, integer=True)

    def needs(self) -> Evidence:
        return frozenset({"vision"})

    def applies(self, present: Evidence) -> bool:
        return "vision" in present

    def branches(self, present: Evidence) -> tuple[Branch, ...]:
        return (Branch(present, DiffusionNoise(self.noise)),)

    def combine(self, step: Step) -> torch.Tensor:
        (noised,) = self.branches(step.present)
        return (1 + self.alpha) * step.full - self.alpha * step.logits[noised]

    def margin(self, step: Step) -> torch.Tensor | None:
        return compute_margin(step.full, self.beta)


@dataclass(frozen=True)
class DiffusionNoise:
    """A `Branch.pixel_transform` that applies `steps` of 1,000 forward diffusion steps."""

    steps: int

    def __call__(self, pixels: torch.Tensor) -> torch.Tensor:
        return add_noise(pixels, self.steps)


def add_noise(pixels: torch.Tensor, steps: int) -> torch.Tensor:
    """Diffuse a processor's pixel tensor, on a sigmoid schedule of variances from 1e-5 to 5e-3.

    The noise is a hash of each row of pixels and of its index within its image. So an image gets the same noise
    alone and in any batch, and no random state is touched. Rows of zeros are padding, and stay zero.
    """
    variances = torch.linspace(-6, 6, _DIFFUSION_STEPS).sigmoid() * (5e-3 - 1e-5) + 1e-5
    signal = float((1 - variances)[: steps + 1].prod())
    key = pixels.float().contiguous().view(torch.int32).sum(-1, keepdim=True)
    for axis, size in enumerate(pixels.shape[1:], 1):
        index = torch.arange(size, device=pixels.device).view(-1, *[1] * (pixels.ndim - axis - 1))
        key = _hash_integers(key + index)
    uniform = ((key >> 32 & 0x7FFFFF) + 0.5) / 0x800000
    noised = signal**0.5 * pixels + (1 - signal) ** 0.5 * torch.special.ndtri(uniform)
    return noised.to(pixels.dtype) * pixels.ne(0).any(-1, keepdim=True)


def _hash_integers(key: torch.Tensor) -> torch.Tensor:
    for odd in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D):
        key = (key ^ key >> 29) * odd + 1
    return key
