"""The plausibility mask of contrastive methods: keep the tokens with p >= beta * max p."""

import math

import torch


def compute_margin(logits: torch.Tensor, beta: float) -> torch.Tensor | None:
    """log(p / (beta * max p)) for each token, or None when beta is 0 and nothing is masked."""
    return logits - logits.amax(-1, keepdim=True) - math.log(beta) if beta else None


def is_allowed(scores: torch.Tensor) -> torch.Tensor:
    """False where a processor has banned the token, which some write as the least finite number."""
    return scores > torch.finfo(scores.dtype).min


def mask_implausible(scores: torch.Tensor, margin: torch.Tensor) -> torch.Tensor:
    """Set implausible tokens to -inf. Where bans leave no plausible token, the best allowed one sets the threshold."""
    best_allowed = margin.masked_fill(~is_allowed(scores), -math.inf).amax(-1, keepdim=True)
    threshold = torch.where(best_allowed >= 0, 0.0, best_allowed - margin.amax(-1, keepdim=True))
    return scores.masked_fill(margin < threshold, -math.inf)
