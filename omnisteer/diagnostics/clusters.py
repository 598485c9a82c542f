"""Multiway cluster-robust variance of a mean, for samples that share a group or reuse evidence.

The estimator is that of Cameron, Gelbach and Miller (2011), "Robust Inference With Multiway Clustering", applied to
the groups and each further factor: V = V_group + Σ_factor (V_factor - V_factor∩group). A negative term of the sum is
set to zero, and intersections of two factors are not subtracted. Each one-way variance has the leverage correction of
Bell and McCaffrey (2002).
"""

from collections.abc import Collection, Hashable, Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

# For each sample, its clusters in one factor, such as the paths of its images. It may have none or several.
Factor = Sequence[Collection[Hashable]]


class Clusters:
    """The cluster memberships of a set of samples.

    Attributes:
        count: The number of clusters in the factor that has fewest. The groups are a factor too.
        effective_count: The same, adjusted for unequal cluster sizes by Kish's formula.
    """

    def __init__(self, membership: csr_array, terms: NDArray[np.intp]) -> None:
        """`membership` is [samples, clusters].

        `terms` gives each cluster's one-way variance: 0 for a group, 2k + 1 for factor k, and 2k + 2 for the
        intersection of factor k with the groups.
        """
        self._membership, self._all_terms = membership, terms
        sample_count = len(self)
        occupied, self._cluster_indices = np.unique(membership.indices, return_inverse=True)
        self._sample_indices = np.repeat(np.arange(sample_count), np.diff(membership.indptr))
        self._terms = terms[occupied]
        sizes = np.bincount(self._cluster_indices)
        self._weights = 1 / (sample_count * np.maximum(sample_count - sizes, 1))
        counts, totals, squares = (np.bincount(self._terms, sizes**power) for power in (0, 1, 2))
        factors = [0, *range(1, len(counts), 2)]
        self.count = int(counts[factors].min())
        self.effective_count = float((sample_count * totals / squares)[factors].min())

    @classmethod
    def from_groups(cls, groups: Sequence[Hashable] | NDArray, factors: Sequence[Factor] = ()) -> Self:
        """A sample with no cluster in a factor is its own cluster there."""
        columns: dict[tuple[int, Hashable], int] = {}
        indices: list[int] = []
        offsets = [0]
        for group, *memberships in zip(groups, *factors, strict=True):
            keys = [(0, group)]
            for index, names in enumerate(memberships):
                for name in dict.fromkeys(names) or [object()]:
                    keys += (2 * index + 1, name), (2 * index + 2, (name, group))
            indices += [columns.setdefault(key, len(columns)) for key in keys]
            offsets.append(len(indices))
        membership = csr_array((np.ones(len(indices), bool), indices, offsets), (len(groups), len(columns)))
        return cls(membership, np.array([term for term, _ in columns]))

    def __len__(self) -> int:
        return self._membership.shape[0]

    def select_rows(self, rows: Sequence[int] | NDArray[np.intp]) -> Self:
        return type(self)(self._membership[np.asarray(rows)], self._all_terms)

    def compute_variance(self, values: NDArray[np.float64]) -> float:
        """The variance of `values.mean()`."""
        sums = np.bincount(self._cluster_indices, (values - values.mean())[self._sample_indices])
        variances = np.bincount(self._terms, self._weights * sums**2)
        return float(variances[0] + np.maximum(variances[1::2] - variances[2::2], 0).sum())
