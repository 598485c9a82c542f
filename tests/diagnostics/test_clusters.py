import numpy as np
import pytest

from omnisteer.diagnostics.clusters import Clusters


def compute_one_way_variance(values, names):
    """The textbook cluster-robust variance of a mean, for clusters of equal size."""
    cluster_means = [values[names == name].mean() for name in np.unique(names)]
    return np.var(cluster_means, ddof=1) / len(cluster_means)


def test_two_way_variance_matches_inclusion_exclusion():
    random = np.random.default_rng(0)
    groups, files = np.divmod(np.arange(240) % 120, 10)
    values = random.normal(size=12)[groups] + random.normal(size=10)[files] + random.normal(size=240)
    by_group, by_file, by_both = (
        compute_one_way_variance(values, names) for names in (groups, files, 10 * groups + files)
    )
    clusters = Clusters.from_groups(groups, [[[file] for file in files]])
    assert clusters.compute_variance(values) == pytest.approx(by_group + by_file - by_both)
    assert (clusters.count, clusters.effective_count) == (10, 10)


@pytest.mark.parametrize("file_count", [0, 1, 8])
def test_files_that_are_not_reused_change_nothing(file_count):
    values = np.random.default_rng(0).random(30)
    clusters = Clusters.from_groups(range(30), [[[(row, index) for index in range(file_count)] for row in range(30)]])
    assert clusters.compute_variance(values) == pytest.approx(values.var(ddof=1) / 30)
    assert (clusters.count, clusters.effective_count) == (30, 30)


def test_reused_file_is_a_cluster_at_any_index():
    shared = np.arange(80) % 8
    values = np.random.default_rng(0).random(8)[shared]
    files = [[name, f"unique{row}"][:: 1 if row < 40 else -1] for row, name in enumerate(shared)]
    variance = Clusters.from_groups(range(80), [files]).compute_variance(values)
    assert variance == pytest.approx(compute_one_way_variance(values, shared))


def test_select_rows_equals_clustering_the_subset():
    random = np.random.default_rng(0)
    groups, files, values = random.integers(20, size=60), random.integers(9, size=(60, 2)), random.random(25)
    rows = random.permutation(60)[:25]
    actual = Clusters.from_groups(groups, [files]).select_rows(rows)
    expected = Clusters.from_groups(groups[rows], [files[rows]])
    assert (actual.count, actual.effective_count) == (expected.count, expected.effective_count)
    assert actual.compute_variance(values) == pytest.approx(expected.compute_variance(values))
