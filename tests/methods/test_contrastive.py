import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from omnisteer.methods import Branch, Step, make_method
from omnisteer.methods.plausibility import compute_margin, mask_implausible

BOTH = frozenset({"vision", "audio"})
LOGITS = st.lists(st.integers(-40, 40), min_size=6, max_size=6).map(lambda values: torch.tensor(values) / 4)


def build_step(full, audio):
    return Step(BOTH, {Branch(BOTH): full, Branch(frozenset({"audio"})): audio}, {})


def test_values_worked_by_hand():
    logits = build_step(torch.tensor([2.0, 0.0, -1.0]), torch.tensor([0.0, 1.0, 4.0]))
    assert make_method("contrastive").combine(logits).tolist() == [-1.0, 1.5, 6.5]


@pytest.mark.parametrize(
    ("mask", "expected"), [("full", [True, True, False]), ("anchor", [False, False, True]), ("either", [True] * 3)]
)
def test_each_mask_is_taken_on_its_own_distribution(mask, expected):
    logits = build_step(torch.tensor([2.0, 0.0, -1.0]), torch.tensor([0.0, 1.0, 4.0]))
    assert (make_method("contrastive", mask=mask).margin(logits) >= 0).tolist() == expected


@settings(derandomize=True, max_examples=60, deadline=None)
@given(LOGITS, LOGITS, st.floats(0, 3))
def test_it_is_a_ratio_of_probabilities(full, audio, alpha):
    ratio = audio.double().softmax(-1) ** (1 + alpha) / full.double().softmax(-1) ** alpha
    actual = make_method("contrastive", alpha=alpha).combine(build_step(full, audio))
    torch.testing.assert_close(actual.softmax(-1), (ratio / ratio.sum()).float(), atol=1e-4, rtol=0)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(LOGITS, st.sampled_from([0.01, 0.1, 0.5, 1.0]), st.sets(st.integers(0, 5), max_size=5))
def test_the_mask_keeps_bans_and_is_never_empty(full, beta, banned):
    scores = torch.tensor([-math.inf if token in banned else 1.0 for token in range(6)])
    probability = full.double().softmax(-1).tolist()
    allowed = set(range(6)) - banned
    expected = {token for token in allowed if probability[token] >= beta * max(probability)}
    best_allowed = max(probability[token] for token in allowed)
    expected = expected or {token for token in allowed if probability[token] >= beta * best_allowed}
    masked = mask_implausible(scores, compute_margin(full, beta))
    assert masked.tolist() == [1.0 if token in expected else -math.inf for token in range(6)]


def test_beta_zero_masks_nothing():
    assert make_method("contrastive", beta=0).margin(build_step(torch.zeros(3), torch.zeros(3))) is None
