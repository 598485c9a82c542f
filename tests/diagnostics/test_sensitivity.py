import math

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import correlation

from omnisteer.diagnostics.intervals import Estimate
from omnisteer.diagnostics.sensitivity import (
    compute_dependency_margin,
    compute_lad,
    compute_sensitivity,
    find_letter_token_ids,
    is_low,
    is_retained,
    pool_option_logits,
)
from omnisteer.errors import OmnisteerError
from tests.tiny import chat

quick = settings(derandomize=True, max_examples=60, deadline=None)
logits = st.lists(st.integers(-200, 200), min_size=4, max_size=4).map(lambda row: np.array(row) / 10)


def test_metrics_by_hand():
    # Centred: (2,-1,-1) against itself, (-1,2,-1) and (-2,1,1). The cosines are 1, -1/2 and -1.
    found = compute_sensitivity([[3, 0, 0]] * 3, [[8, 2, 2], [0, 3, 0], [0, 3, 3]])
    assert found.lad.value == pytest.approx((0 + 1.5 + 2) / 3)
    assert found.arr.value == pytest.approx(1 / 3)
    assert found.cms.value == pytest.approx((2 / 3 + 3.5 / 3) / 2)


def test_an_unchanged_answer_can_hide_a_large_distance():
    assert is_retained([1, 0.9, -2, 0.1], [1, -2, 0.9, 0.1])
    assert compute_lad([1, 0.9, -2, 0.1], [1, -2, 0.9, 0.1]) == pytest.approx(1 + 2.59 / 5.82)


def test_flat_logits_count_for_arr_but_not_for_lad():
    found = compute_sensitivity([[0, 3, 0], [3, 0, 0]], [[0.1, 0.1, 0.1], [0, 3, 0]])
    assert (found.lad.value, found.lad.n, found.arr.n) == (pytest.approx(1.5), 1, 2)
    assert found.cms.value == pytest.approx((1 + 1.5) / 2)
    assert compute_sensitivity([[0, 3, 0]], [[1, 1, 1]]).cms is None


@quick
@given(logits, logits, st.floats(0.1, 10), st.floats(-50, 50))
def test_lad_is_the_correlation_distance_whatever_the_scale(first, second, scale, offset):
    assume(np.ptp(first) and np.ptp(second))
    assert compute_lad(first, second) == pytest.approx(correlation(first, second), abs=1e-9)
    assert compute_lad(second * scale + offset, first) == pytest.approx(compute_lad(first, second), abs=1e-9)
    assert compute_lad(first, first) == 0


def test_dependency_is_measured_against_the_best_subset():
    ln = math.log
    scores = {"full": [ln(9), 0], "no_vision": [0, 0], "no_audio": [ln(3), 0], "both_removed": [0, ln(4)]}
    assert compute_dependency_margin(scores, 0) == pytest.approx(0.9 - 0.75)
    assert compute_dependency_margin(scores, 1) == pytest.approx(0.1 - 0.8)
    assert compute_dependency_margin({"full": [1, 0], "no_vision": [0, 1]}, 0) is None


@pytest.mark.parametrize(("low", "high", "expected"), [(0, 0.1, True), (0.05, 0.2, None), (0.11, 0.3, False)])
def test_low_sensitivity_is_claimed_only_by_the_entire_interval(low, high, expected):
    assert is_low(Estimate((low + high) / 2, low, high, 50), gamma=0.1) is expected


@pytest.mark.parametrize("style", ["qwen", "sentencepiece"])
def test_a_letter_is_found_with_or_without_its_space(style):
    tokenizer = chat.build_tokenizer(style, "<end>")
    scores = torch.full((2, len(tokenizer)), -30.0)
    scores[0, tokenizer.encode("B")], scores[1, tokenizer.encode(" C")] = 5.0, 7.0
    letters = find_letter_token_ids(tokenizer, 3)
    rows = np.array([pool_option_logits(row[sum(letters, [])], letters) for row in scores])
    assert rows.argmax(1).tolist() == [1, 2] and rows.max(1) == pytest.approx([5, 7])


@pytest.mark.parametrize("other", [[1, 2], [1, 2, -math.inf], [1, 2, math.nan]])
def test_unusable_logits_are_refused(other):
    with pytest.raises(OmnisteerError):
        compute_lad([1, 2, 3], other)
