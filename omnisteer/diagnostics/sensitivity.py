"""How much an answer depends on each modality: LAD, ARR and CMS, and two checks built on them (arXiv 2608.14655).

Everything here works on the logits of the option letters, with the full input and with a part left out.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import exp
from string import ascii_uppercase
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from omnisteer.diagnostics.intervals import Estimate, Floats, Groups, estimate_mean
from omnisteer.errors import OmnisteerError

if TYPE_CHECKING:
    from torch import Tensor

FULL = "full"
OMISSIONS = {"no_vision": ("vision",), "no_audio": ("audio",), "both_removed": ("vision", "audio")}
MAX_LAD = 2.0
MAX_CMS = 1.5

# The paper gives a value for neither.
DELTA = 0.2
GAMMA = 0.1


@dataclass(frozen=True)
class Sensitivity:
    """The metrics for one omission. LAD and CMS are None if no sample's LAD is defined."""

    lad: Estimate | None
    arr: Estimate
    cms: Estimate | None


def compute_lad(full: ArrayLike, omitted: ArrayLike) -> float | None:
    """One less the cosine of the centred option logits. None if either side rates all options alike."""
    first, second = _validate_logits(full, omitted)
    if np.ptp(first) == 0 or np.ptp(second) == 0:
        return None
    first, second = first - first.mean(), second - second.mean()
    # Half the squared distance between the unit vectors: the same value, but exactly 0 for equal logits.
    distance = first / np.linalg.norm(first) - second / np.linalg.norm(second)
    return min(float(distance @ distance) / 2, MAX_LAD)


def is_retained(full: ArrayLike, omitted: ArrayLike) -> bool:
    """Whether the top option is the same on both sides."""
    first, second = _validate_logits(full, omitted)
    return bool(first.argmax() == second.argmax())


def compute_cms_terms(lads: ArrayLike, retained_flags: ArrayLike) -> Floats:
    """Each sample's part of CMS, so that their mean is ((1 - ARR) + mean LAD) / 2. NaN marks what is undefined."""
    distances = np.asarray(lads, dtype=float)
    if not np.isnan(distances).all():
        distances = np.nan_to_num(distances, nan=np.nanmean(distances))
    return (1 - np.asarray(retained_flags, dtype=float) + distances) / 2


def compute_sensitivity(full: Iterable[ArrayLike], omitted: Iterable[ArrayLike], groups: Groups = None) -> Sensitivity:
    """LAD, ARR and CMS over samples. Each side has one row of option logits for each sample."""
    pairs = list(zip(full, omitted, strict=True))
    lads = np.array([compute_lad(*pair) for pair in pairs], dtype=float)
    retained_flags = [is_retained(*pair) for pair in pairs]
    if np.isnan(lads).all():
        return Sensitivity(None, estimate_mean(retained_flags, groups), None)
    cms = estimate_mean(compute_cms_terms(lads, retained_flags), groups, top=MAX_CMS)
    return Sensitivity(estimate_mean(lads, groups, top=MAX_LAD), estimate_mean(retained_flags, groups), cms)


def compute_option_probability(logits: Sequence[float], index: int) -> float:
    """The softmax of one sample's option logits, at `index`."""
    max_logit = max(logits)
    return exp(logits[index] - max_logit) / sum(exp(logit - max_logit) for logit in logits)


def compute_shift(full: ArrayLike, omitted: ArrayLike, answer: int) -> float:
    """P(right option | everything) - P(right option | the rest), each taken over the options."""
    first, second = _validate_logits(full, omitted)
    return compute_option_probability(first.tolist(), answer) - compute_option_probability(second.tolist(), answer)


def compute_dependency_margin(logits: Mapping[str, Sequence[float]], answer: int) -> float | None:
    """How much likelier the right option is with both modalities than with the best subset of them.

    `logits` has "full" and the omissions. A question needs both modalities if this is at least delta. None if
    `logits` lacks any of them.
    """
    if not {FULL, *OMISSIONS} <= logits.keys():
        return None
    return min(compute_shift(logits[FULL], logits[omission], answer) for omission in OMISSIONS)


def is_low(mean_shift: Estimate, gamma: float = GAMMA) -> bool | None:
    """Whether the mean absolute `shift` is at most gamma, or None if its interval leaves that open."""
    return None if mean_shift.low <= gamma < mean_shift.high else mean_shift.high <= gamma


def find_letter_token_ids(tokenizer: Any, count: int) -> list[list[int]]:
    """For each option letter, the tokens that spell it. Chat templates differ in whether a space comes first."""
    letters = []
    for letter in ascii_uppercase[:count]:
        spellings = (tokenizer.encode(text, add_special_tokens=False) for text in (letter, f" {letter}"))
        tokens = {ids[0] for ids in spellings if len(ids) == 1} - {tokenizer.unk_token_id}
        if not tokens:
            raise OmnisteerError(f"The tokenizer has no token for the option letter {letter}, so LAD is undefined.")
        letters.append(sorted(tokens))
    return letters


def pool_option_logits(logits: Tensor, letters: Sequence[Sequence[int]]) -> list[float]:
    """One logit for each of `letters`, from `logits` that hold the tokens of their spellings in order."""
    return [float(spellings.logsumexp(0)) for spellings in logits.split(list(map(len, letters)))]


def _validate_logits(full: ArrayLike, omitted: ArrayLike) -> tuple[Floats, Floats]:
    first, second = np.asarray(full, dtype=float), np.asarray(omitted, dtype=float)
    if first.ndim != 1 or first.shape != second.shape or len(first) < 2:
        raise OmnisteerError(f"Give one logit for each option on both sides, not {first.shape} and {second.shape}.")
    if not np.isfinite([first, second]).all():
        raise OmnisteerError("The option logits are not finite. Take them before any mask, in a dtype that holds them.")
    return first, second
