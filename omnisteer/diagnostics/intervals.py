"""95% confidence intervals and paired tests for clustered samples.

`groups` is one group name for each sample, or `Clusters` if samples also share evidence across groups. NaN marks a
missing value, and a pair counts only if both sides have a value.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import combinations
from math import sqrt
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import stdtr, stdtrit

from omnisteer.diagnostics.clusters import Clusters
from omnisteer.errors import OmnisteerError

Floats = NDArray[np.float64]
Groups = Sequence[Hashable] | NDArray | Clusters | None
Better = Literal["higher", "lower"]

# With fewer clusters, a sign test cannot reach p < 0.05 even if all of them agree.
MIN_CLUSTER_COUNT = 6
_ALPHA = 0.05
_MIN_VARIANCE = 1e-24


class Outcome(StrEnum):
    HELPED = "helped"
    HURT = "hurt"
    NOT_SHOWN = "not shown"


@dataclass(frozen=True)
class Estimate:
    """A metric, its 95% interval, and its sample count."""

    value: float
    low: float
    high: float
    n: int


@dataclass(frozen=True)
class Change(Estimate):
    """A metric minus the baseline's on the same samples. `outcome` and the two-sided `p_value` are of one test."""

    outcome: Outcome
    p_value: float


def estimate_mean(values: ArrayLike, groups: Groups = None, *, top: float = 1.0) -> Estimate:
    """The mean of values in [0, top], with the Wilson score interval at the cluster-adjusted effective sample size."""
    columns, clusters = _drop_missing(_to_columns(values), groups)
    shares = columns[:, 0] / top
    if shares.min() < 0 or shares.max() > 1:
        raise OmnisteerError(f"The values must lie between 0 and {top}. Pass their largest possible value as `top`.")
    share, sample_count = float(shares.mean()), len(shares)
    if clusters.count == 1:
        return Estimate(top * share, 0.0, top, sample_count)
    variance = clusters.compute_variance(shares)
    effective_size = share * (1 - share) / variance if variance > _MIN_VARIANCE else clusters.effective_count
    if _is_discrete(shares):
        effective_size = min(effective_size, sample_count)
    shrinkage = _compute_quantile(clusters) ** 2 / effective_size
    center = (share + shrinkage / 2) / (1 + shrinkage)
    half_width = sqrt(shrinkage * share * (1 - share) + shrinkage**2 / 4) / (1 + shrinkage)
    low, high = min(share, max(center - half_width, 0.0)), max(share, min(center + half_width, 1.0))
    return Estimate(top * share, top * low, top * high, sample_count)


def estimate_difference(first: ArrayLike, second: ArrayLike, groups: Groups = None, *, top: float = 1.0) -> Estimate:
    """The mean of `first - second`, paired by index. Both lie in [0, top]."""
    change = compare(first, second, groups, top=top)
    return Estimate(change.value, change.low, change.high, change.n)


def compare(
    values: ArrayLike, baseline: ArrayLike, groups: Groups = None, *, better: Better = "higher", top: float = 1.0
) -> Change:
    """A paired, cluster-robust t-test of `values` against `baseline`."""
    pairs, clusters = _drop_missing(_stack_pairs(values, baseline), groups)
    return _run_t_test(pairs[:, 0] - pairs[:, 1], clusters, better, top)


def estimate_gap(shares: ArrayLike, groups: Groups = None) -> Estimate:
    """The largest column mean minus the smallest, for `shares` [samples, columns].

    The data select the pair of columns, so the interval is simultaneous over all pairs (Bonferroni).
    """
    columns, clusters = _drop_missing(_to_columns(shares), groups)
    differences = [first - second for first, second in combinations(columns.T, 2)]
    distances = np.abs([values.mean() for values in differences])
    if clusters.count < MIN_CLUSTER_COUNT:
        return Estimate(float(distances.max()), 0.0, 1.0, len(columns))
    errors = np.array([_compute_standard_error(values, clusters, 1.0) for values in differences])
    half_widths = _compute_quantile(clusters, _ALPHA / len(differences)) * errors
    low, high = np.clip([(distances - half_widths).max(), (distances + half_widths).max()], 0, 1).tolist()
    return Estimate(float(distances.max()), low, high, len(columns))


def compare_gaps(shares: ArrayLike, baseline: ArrayLike, groups: Groups = None) -> Change:
    """Test the change in `gap` by the delta method: each side is linearized at its own extreme columns."""
    pairs, clusters = _drop_missing(_stack_pairs(shares, baseline), groups)

    def linearize_gap(columns: Floats) -> Floats:
        ranking = np.argsort(columns.mean(axis=0), kind="stable")
        return columns[:, ranking[-1]] - columns[:, ranking[0]]

    first, second = map(linearize_gap, np.hsplit(pairs, 2))
    return _run_t_test(first - second, clusters, "lower", 1.0)


def reject_holm(p_values: Sequence[float], alpha: float, weights: Sequence[float] | None = None) -> list[bool]:
    """Which hypotheses Holm's (1979) step-down procedure rejects at the family-wise error rate `alpha`.

    `weights`, which must not depend on the outcomes, divide `alpha` among the hypotheses. By default they are equal.
    """
    shares = np.ones(len(p_values)) if weights is None else np.asarray(weights, dtype=float)
    scaled = np.asarray(p_values) / shares
    ranking = np.argsort(scaled)
    rejected = np.zeros(len(ranking), bool)
    rejected[ranking] = np.logical_and.accumulate(scaled[ranking] <= alpha / np.cumsum(shares[ranking][::-1])[::-1])
    return rejected.tolist()


def _run_t_test(differences: Floats, clusters: Clusters, better: Better, limit: float) -> Change:
    """Test that the mean of `differences`, which lies in [-limit, limit], is zero."""
    value = float(differences.mean())
    if clusters.count < MIN_CLUSTER_COUNT:
        return Change(value, -limit, limit, len(differences), Outcome.NOT_SHOWN, 1.0)
    error = _compute_standard_error(differences, clusters, limit)
    half_width = _compute_quantile(clusters) * error
    p_value = 2 * float(stdtr(_get_degrees_of_freedom(clusters), -abs(value) / error))
    outcome = Outcome.NOT_SHOWN
    if p_value < _ALPHA:
        outcome = Outcome.HELPED if (value > 0) == (better == "higher") else Outcome.HURT
    low, high = max(value - half_width, -limit), min(value + half_width, limit)
    return Change(value, low, high, len(differences), outcome, p_value)


def _compute_standard_error(differences: Floats, clusters: Clusters, limit: float) -> float:
    """Sparse or constant counts understate their variance, so they get one pseudo-observation at ±`limit`."""
    variance, effective_size = clusters.compute_variance(differences), clusters.effective_count
    if variance > _MIN_VARIANCE:
        if not _is_discrete(differences):
            return sqrt(variance)
        effective_size = min(max(float(differences.var()) / variance, effective_size), len(differences))
    return sqrt(variance + (limit / (effective_size + 1)) ** 2)


def _is_discrete(values: Floats) -> bool:
    return bool((values == values.round()).all())


def _get_degrees_of_freedom(clusters: Clusters) -> float:
    return max(clusters.effective_count - 1, 0.5)


def _compute_quantile(clusters: Clusters, alpha: float = _ALPHA) -> float:
    return float(stdtrit(_get_degrees_of_freedom(clusters), 1 - alpha / 2))


def _to_columns(values: ArrayLike) -> Floats:
    array = np.asarray(values, dtype=float)
    return array[:, None] if array.ndim == 1 else array


def _stack_pairs(first: ArrayLike, second: ArrayLike) -> Floats:
    left, right = _to_columns(first), _to_columns(second)
    if left.shape != right.shape:
        raise OmnisteerError(f"Paired values must have the same shape, not {left.shape} and {right.shape}.")
    return np.hstack([left, right])


def _drop_missing(columns: Floats, groups: Groups) -> tuple[Floats, Clusters]:
    """The rows of `columns` [samples, columns] that have no NaN, and their clusters."""
    if groups is not None and len(groups) != len(columns):
        raise OmnisteerError(f"There are {len(columns)} values but {len(groups)} groups. Give one for each value.")
    rows = np.flatnonzero(~np.isnan(columns).any(axis=1))
    if not len(rows):
        raise OmnisteerError("An interval needs at least one value, and there is none.")
    if not isinstance(groups, Clusters):
        groups = Clusters.from_groups(range(len(columns)) if groups is None else groups)
    return (columns, groups) if len(rows) == len(columns) else (columns[rows], groups.select_rows(rows))
