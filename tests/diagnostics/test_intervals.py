import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from omnisteer.diagnostics.intervals import (
    Outcome,
    compare,
    compare_gaps,
    estimate_difference,
    estimate_gap,
    estimate_mean,
    reject_holm,
)
from omnisteer.errors import OmnisteerError
from tests.diagnostics.null_effects import draw_accuracies, draw_distances, draw_followed_inputs, measure_coverage

quick = settings(derandomize=True, max_examples=40, deadline=None)
shares = st.sampled_from([0.0, 1.0]) | st.floats(0, 1)
rows = st.lists(st.tuples(shares, shares, st.integers(0, 12)), min_size=1, max_size=40)


@pytest.mark.parametrize("hits", [0, 3, 200, 400])
def test_independent_counts_get_wilsons_interval(hits):
    found = estimate_mean([1] * hits + [0] * (400 - hits))
    wilson = stats.binomtest(hits, 400).proportion_ci(method="wilson")
    assert (found.value, found.n) == (hits / 400, 400)
    assert (found.low, found.high) == pytest.approx((wilson.low, wilson.high), abs=3e-4)


def test_measurements_get_students_interval():
    first, second = np.random.default_rng(0).normal(0.5, 0.05, (2, 60))
    alone, paired = stats.ttest_1samp(first, 0).confidence_interval(), stats.ttest_rel(first, second)
    assert (estimate_mean(first).low, estimate_mean(first).high) == pytest.approx(alone, abs=1e-4)
    found = estimate_difference(first, second)
    assert (found.low, found.high) == pytest.approx(paired.confidence_interval(), abs=2e-3)


@pytest.mark.parametrize("values", [[0] * 10, [1] * 10, [1, 0, 0, 1, 1, 1, 0, 1, 1, 1]])
def test_copies_within_a_group_are_no_more_evidence(values):
    groups, baseline = np.repeat(np.arange(10), 8), [0] * 10
    once, copied = estimate_mean(values), estimate_mean(np.repeat(values, 8), groups)
    assert (copied.low, copied.high) == pytest.approx((once.low, once.high))
    once, copied = compare(values, baseline), compare(np.repeat(values, 8), np.repeat(baseline, 8), groups)
    assert (copied.low, copied.high) == pytest.approx((once.low, once.high))


def test_pairing_shows_a_gain_that_is_small_beside_the_spread():
    baseline = np.random.default_rng(0).random(40) * 0.9
    better = baseline + np.random.default_rng(1).random(40) * 0.02
    assert compare(better, baseline).outcome == Outcome.HELPED
    assert compare(better, baseline, better="lower").outcome == Outcome.HURT
    assert compare(better, baseline[::-1]).outcome == Outcome.NOT_SHOWN


def test_five_unanimous_groups_show_nothing_however_large():
    assert compare([1] * 500, [0] * 500, np.arange(500) % 5).outcome == Outcome.NOT_SHOWN
    assert compare([1] * 500, [0] * 500, np.arange(500) % 10).outcome == Outcome.HELPED


def test_no_observed_change_still_has_a_width():
    found = compare([1] * 30, [1] * 30)
    assert found.low < -0.03 and found.high > 0.03 and found.outcome == Outcome.NOT_SHOWN


def test_gap_by_hand():
    lopsided, even = np.eye(3)[[0] * 70 + [1] * 10 + [2] * 20], np.eye(3)[[0] * 34 + [1] * 33 + [2] * 33]
    assert estimate_gap(lopsided).value == pytest.approx(0.6) and estimate_gap(lopsided).low > 0.3
    assert estimate_gap(even).low == 0
    change = compare_gaps(even, lopsided)
    assert (change.value, change.outcome) == (pytest.approx(-0.59), Outcome.HELPED)
    assert compare_gaps(lopsided[:, ::-1], lopsided).outcome == Outcome.NOT_SHOWN, "one bias swapped for another"


def test_p_value_matches_paired_t_test():
    first, second = np.random.default_rng(0).normal(0.5, 0.05, (2, 20))
    assert compare(first, second).p_value == pytest.approx(stats.ttest_rel(first, second).pvalue)


@pytest.mark.parametrize(
    ("p_values", "expected"),
    [
        ([0.04, 0.01, 0.02], [True, True, True]),  # Bonferroni rejects only the second.
        ([0.04, 0.01, 0.03], [False, True, False]),  # The procedure stops at 0.03 > 0.05 / 2.
        ([0.02, 0.02, 0.02], [False, False, False]),
        ([], []),
    ],
)
def test_reject_holm(p_values, expected):
    assert reject_holm(p_values, 0.05) == expected


def test_a_pair_counts_only_if_both_sides_have_a_value():
    found = estimate_difference([1, np.nan, 1, 0], [0, 1, np.nan, 0])
    assert (found.value, found.n) == (0.5, 2)


@quick
@given(rows)
def test_intervals_hold_their_value_and_stay_in_range(rows):
    first, second, groups = zip(*rows, strict=True)
    both = np.column_stack([first, second])
    for found, least in (
        (estimate_mean(first, groups), 0),
        (estimate_gap(both, groups), 0),
        (estimate_difference(first, second, groups), -1),
        (compare_gaps(both, both[::-1], groups), -1),
    ):
        assert least - 1e-9 <= found.low <= found.value <= found.high <= 1 + 1e-9
    assert compare(first, first, groups).outcome == Outcome.NOT_SHOWN


@quick
@given(st.lists(st.tuples(st.booleans(), st.booleans(), st.integers(0, 12)), min_size=1, max_size=40), st.randoms())
def test_the_order_of_samples_changes_nothing(rows, random):
    one, other = (compare(*zip(*order, strict=True)) for order in (rows, random.sample(rows, len(rows))))
    assert (one.value, one.low, one.high) == pytest.approx((other.value, other.low, other.high))


@pytest.mark.parametrize(
    "call",
    [
        lambda: estimate_mean([]),
        lambda: estimate_mean([2]),
        lambda: estimate_mean([1, 0], ["a"]),
        lambda: compare([1, 0], [1]),
    ],
    ids=["empty", "out of range", "groups", "unpaired"],
)
def test_bad_input_is_refused(call):
    with pytest.raises(OmnisteerError):
        call()


@pytest.mark.parametrize(
    ("draw", "comparison", "count", "size"),
    [(draw_accuracies, compare, 16, 4), (draw_distances, compare, 16, 4), (draw_followed_inputs, compare_gaps, 16, 4)],
)
def test_under_no_effect_intervals_cover_zero_at_the_nominal_rate(draw, comparison, count, size):
    assert 0.93 <= measure_coverage(draw, comparison, count, size, runs=1000) <= 0.98
