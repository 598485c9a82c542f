import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from omnisteer import Subspaces
from omnisteer.methods import make_method

ALL = frozenset({"vision", "audio", "text"})
AXES = Subspaces(*torch.eye(4)[:3, :, None])  # Vision is the first axis, audio the second, text the third.
STATE = torch.tensor([[[3.0, -1.0, 2.0, 5.0]]])


def steer(mode, state=STATE, present=ALL, subspaces=AXES, **options):
    return make_method(mode, subspaces=subspaces, **options).steer_hidden(state, present)


@pytest.mark.parametrize(
    ("mode", "present", "expected"),
    [
        ("msa", ALL, [0.75, -1.25, 2, 5]),
        ("msa", frozenset({"vision"}), [0.75, -1, 2.5, 5]),
        ("msa_reverse", ALL, [3.75, -0.25, 2, 5]),
        ("msa_equal", ALL, [3.25, -1 - 1 / 12, 2 + 1 / 6, 5]),
    ],
)
def test_values_worked_by_hand(mode, present, expected):
    assert steer(mode, present=present, lambda_=0.25).flatten().tolist() == pytest.approx(expected)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.integers(0, 999), st.floats(0, 1), st.integers(1, 7))
def test_the_formula_holds_for_any_bases(seed, lambda_, rank):
    generator = torch.Generator().manual_seed(seed)
    bases = [torch.linalg.qr(torch.randn(8, rank, generator=generator)).Q for _ in range(3)]
    state = torch.randn(8, generator=generator)
    weakest, _, strongest = sorted((basis @ basis.T @ state for basis in bases), key=torch.norm)
    got = steer("msa", state.view(1, 1, 8), subspaces=Subspaces(*bases), lambda_=lambda_)
    torch.testing.assert_close(got.flatten(), state + lambda_ * weakest - (1 - lambda_) * strongest)


def test_the_random_control_draws_every_pair_uniformly_whatever_the_batch():
    states = 1 + torch.rand(6000, 1, 4, generator=torch.Generator().manual_seed(0))
    gains = (steer("msa_random", states) / states)[:, 0, :3].round(decimals=2)
    pairs, counts = gains.unique(dim=0, return_counts=True)
    assert pairs.sort().values.tolist() == [[0.5, 1.0, 1.5]] * 6
    assert counts.min() > 900
    assert torch.equal(steer("msa_random", states[7:9]), steer("msa_random", states)[7:9])


def test_random_subspaces_are_orthonormal_seeded_and_of_the_calibrated_size():
    calibrated = Subspaces(*torch.eye(16).view(16, 4, 4).unbind(1)[:3])
    first, again, other = (make_method("msa_random_subspaces", subspaces=calibrated, seed=seed) for seed in (0, 0, 1))
    basis = first.get_basis("audio")
    torch.testing.assert_close(basis.T @ basis, torch.eye(4))
    assert torch.equal(basis, again.get_basis("audio"))
    assert not torch.allclose(basis, other.get_basis("audio")) and not torch.allclose(basis, first.get_basis("text"))
