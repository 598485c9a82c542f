import numpy as np
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score

from omnisteer.diagnostics.probes import compute_balanced_accuracy, probe_layers, probe_verdicts, split
from omnisteer.errors import OmnisteerError


def draw_noise(samples, layers=4, width=12):
    return np.random.default_rng(0).normal(size=(samples, layers, width))


def make_group_names(count, repeats=1):
    return [f"triple-{index}" for index in range(count) for _ in range(repeats)]


def get_values(curve):
    return np.array([estimate.value for estimate in curve])


def test_a_planted_signal_is_found_from_its_layer_on():
    targets = np.arange(600) % 5 == 0
    states = draw_noise(600)
    states[:, 0] = 1  # Every prompt ends in the same token.
    states[targets, 2:, 3] += 6
    states[..., 3] *= 1e-4  # Only standardising brings so faint a feature out.
    probe = probe_layers(states, targets, make_group_names(600))
    assert (probe.positives, probe.negatives, probe.skipped) == (120, 480, None)
    assert probe.accuracy[0].value == 0.5
    assert probe.accuracy[1].low < 0.5 < probe.accuracy[1].high
    assert all(estimate.low > 0.85 for estimate in probe.accuracy[2:])


def test_the_control_stays_at_chance_however_strong_the_signal():
    targets, states = np.arange(150) % 3 == 0, draw_noise(150, layers=120)
    states[targets] += 5
    probe = probe_layers(states, targets, make_group_names(150))
    assert get_values(probe.accuracy).min() == 1
    assert get_values(probe.control).mean() == pytest.approx(0.5, abs=0.02)
    assert np.mean([estimate.low <= 0.5 <= estimate.high for estimate in probe.control]) > 0.9


def test_a_probe_cannot_score_by_recognising_a_triple():
    states = draw_noise(90, layers=1, width=128).repeat(4, axis=0)
    targets = (np.arange(90) % 2 == 0).repeat(4)
    assert probe_layers(states, targets, make_group_names(360)).accuracy[0].value > 0.9  # The leak that groups prevent.
    grouped = probe_layers(states, targets, make_group_names(90, repeats=4)).accuracy[0]
    assert grouped.low < 0.5 < grouped.high


def test_the_split_is_stratified_seeded_and_keeps_groups_intact():
    groups, targets = np.array(make_group_names(60, repeats=4)), (np.arange(60) % 5 == 0).repeat(4)
    train, test = split(targets, groups, seed=1)
    assert sorted([*train, *test]) == list(range(240))
    assert not set(groups[train]) & set(groups[test])
    assert (len(test), targets[test].mean()) == (80, 0.2)
    assert split(targets, groups, seed=1)[1].tolist() == test.tolist() != split(targets, groups, seed=2)[1].tolist()


def test_verdicts_become_one_target_for_each_modality_without_hallucinations():
    verdicts = ["BIAS_IMAGE", "BIAS_IMAGE_AUDIO", "NO_BIAS", "HALLUCINATION"] * 45 + ["BIAS_TEXT"] * 2
    states = torch.tensor(draw_noise(182, layers=2), dtype=torch.bfloat16)
    states[["IMAGE" in verdict for verdict in verdicts], 0, 0] += 8
    states[["AUDIO" in verdict for verdict in verdicts], 1, 0] += 8
    states[[verdict == "HALLUCINATION" for verdict in verdicts]] = torch.nan
    image, audio, text = probe_verdicts(states, verdicts, make_group_names(182)).values()
    assert (image.positives, image.negatives, audio.positives, audio.negatives) == (90, 47, 45, 92)
    assert image.accuracy[0].value == audio.accuracy[1].value == 1
    assert max(image.accuracy[1].value, audio.accuracy[0].value) < 0.9
    assert "too few of one class (2 yes, 135 no)" in text.skipped
    assert text.accuracy == text.control == ()


def test_many_samples_of_few_triples_are_too_few():
    targets = (np.arange(20) < 2).repeat(24)
    assert "too few" in probe_layers(draw_noise(480), targets, make_group_names(20, repeats=24)).skipped


def test_a_model_that_only_hallucinates_has_no_probes():
    assert all(
        probe.skipped for probe in probe_verdicts(draw_noise(9), ["HALLUCINATION"] * 9, make_group_names(9)).values()
    )


def test_balanced_accuracy_equals_scikit_learns_and_its_interval_covers_the_truth():
    random, targets, covered = np.random.default_rng(0), np.arange(90) < 25, []
    for _ in range(600):
        predicted = random.random(90) < np.where(targets, 0.8, 0.4)
        estimate = compute_balanced_accuracy(predicted, targets, np.arange(90))
        covered.append(estimate.low <= 0.7 <= estimate.high)
    assert estimate.value == pytest.approx(balanced_accuracy_score(targets, predicted))
    assert 0.93 <= np.mean(covered) <= 0.98


def test_bad_states_are_refused():
    with pytest.raises(OmnisteerError, match="one target and one group"):
        probe_layers(draw_noise(10), [True] * 9, make_group_names(10))
    with pytest.raises(OmnisteerError, match="not finite"):
        probe_layers(draw_noise(30) * np.inf, np.arange(30) < 15, make_group_names(30))
