"""VCD, AAD and MAD, against their formulas worked by hand."""

import math

import pytest
import torch

from omnisteer.errors import OmnisteerError
from omnisteer.methods import Branch, Step, make_method
from omnisteer.methods.vcd import DiffusionNoise, add_noise

ALL = frozenset({"vision", "audio", "text"})


def build_branch(*modalities, **options):
    return Branch(frozenset(modalities), **options)


def build_step(method, logits, answer=None):
    """Holds only the branches that the method asks for, so that reading any other fails."""
    asked = {each: torch.tensor([[logits[each]]]) for each in (Branch(ALL), *method.branches(ALL))}
    return Step(ALL, asked, {query: torch.tensor([[answer]]).log() for query in method.queries(ALL)})


def test_vcd():
    vcd = make_method("vcd")
    step = build_step(vcd, {Branch(ALL): [2.0, 1.0, -1.0], Branch(ALL, DiffusionNoise(500)): [3.0, -1.0, -9.0]})
    assert vcd.combine(step).flatten().tolist() == [1, 3, 7]
    assert (vcd.margin(step) >= 0).flatten().tolist() == [True, True, False]  # e^-1 > 0.1 > e^-3


def test_aad_keeps_the_image_and_the_text_in_its_contrast_and_masks_nothing():
    aad = make_method("aad")
    step = build_step(aad, {Branch(ALL): [2.0, 1.0, -9.0], build_branch("vision", "text"): [4.0, -1.0, 0.0]})
    assert aad.combine(step).flatten().tolist() == [1, 2, -13.5]
    assert aad.margin(step) is None


def test_mad_gives_each_branch_its_weight():
    mad = make_method("mad")
    order = [Branch(ALL), build_branch("vision", "text"), build_branch("audio", "text"), build_branch("text")]
    # Audio, video and both hold half of the probability between them, so w = 0.2, 0.3, 0.5.
    step = build_step(mad, dict(zip(order, torch.eye(4).tolist(), strict=True)), answer=[0.1, 0.15, 0.25])
    assert mad.combine(step).flatten().tolist() == pytest.approx([4.5, 0.5, 0.25, -1.25], abs=1e-6)


@pytest.mark.parametrize(("mode", "steered"), [("vcd", ["vision"]), ("aad", ["audio"]), ("mad", ["vision", "audio"])])
def test_row_without_the_required_modality_is_not_steered(mode, steered):
    assert [name for name in ("vision", "audio", "text") if make_method(mode).applies(frozenset({name}))] == steered


@pytest.mark.parametrize("steps", [300, 500, 999])
def test_the_noise_is_gaussian_at_the_level_of_the_schedule(steps):
    variances = [1e-5 + (5e-3 - 1e-5) / (1 + math.exp(6 - 12 * step / 999)) for step in range(steps + 1)]
    signal = math.prod(1 - variance for variance in variances)
    pixels = torch.rand(1, 3, 128, 128, generator=torch.Generator().manual_seed(0))
    noise = (add_noise(pixels, steps) - signal**0.5 * pixels) / (1 - signal) ** 0.5
    moments = [float((noise**power).mean()) for power in (1, 2, 4)]
    assert moments == pytest.approx([0, 1, 3], abs=0.03, rel=0.04)
    assert abs(float((noise[..., 1:] * noise[..., :-1]).mean())) < 0.02


def test_an_image_gets_the_same_noise_in_any_batch():
    pixels = torch.rand(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    assert torch.equal(add_noise(pixels, 500)[1:], add_noise(pixels[1:], 500))


@pytest.mark.parametrize(
    ("mode", "option", "value"),
    [("vcd", "noise", 1000), ("vcd", "beta", 2), ("aad", "alpha", -1), ("mad", "gamma", math.nan)],
)
def test_bad_options_are_named(mode, option, value):
    with pytest.raises(OmnisteerError, match=option):
        make_method(mode, **{option: value})
