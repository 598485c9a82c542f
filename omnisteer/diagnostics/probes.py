"""Linear probes: at which layer can the input that a reply will follow be read from the prompt's last token?"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.preprocessing import StandardScaler

from omnisteer.diagnostics import intervals
from omnisteer.diagnostics.intervals import MIN_CLUSTER_COUNT, Estimate
from omnisteer.diagnostics.verdicts import Verdict
from omnisteer.errors import OmnisteerError
from omnisteer.modalities import LABELED_INPUTS

_ROUNDING_ERROR = 1e-6  # Of float32 states, relative.


@dataclass(frozen=True)
class Probe:
    """Held-out balanced accuracy at each layer, embeddings first. Chance is 0.5.

    Attributes:
        directions: The normal of each layer's decision boundary in the model's own coordinates, [layers, hidden]. It
            points to the positive class, and its length is the training states' standard deviation along it.
    """

    positives: int
    negatives: int
    accuracy: tuple[Estimate, ...] = ()
    control: tuple[Estimate, ...] = ()  # With shuffled labels.
    skipped: str | None = None  # Why there are no curves.
    directions: torch.Tensor | None = field(default=None, compare=False, repr=False)


def probe_verdicts(
    states: torch.Tensor | NDArray, verdicts: Sequence[Verdict | str], groups: Sequence[str], seed: int = 0
) -> dict[str, Probe]:
    """For "image", "audio" and "text", a probe of whether the reply followed it. Hallucinations are left out.

    `states` is [samples, layers, hidden]. Samples of one group, such as a triple, stay on one side of the split.
    """
    _check_shapes(states, verdicts, groups)
    indices = np.flatnonzero([verdict != Verdict.HALLUCINATION for verdict in verdicts])
    return {
        modality: _fit_probe(
            states, indices, np.array([modality in Verdict(v).followed for v in verdicts]), np.asarray(groups), seed
        )
        for modality in LABELED_INPUTS
    }


def probe_layers(
    states: torch.Tensor | NDArray, targets: Sequence[bool] | NDArray, groups: Sequence[str], seed: int = 0
) -> Probe:
    """A probe of any yes-or-no target, from states [samples, layers, hidden]."""
    _check_shapes(states, targets, groups)
    return _fit_probe(states, np.arange(len(targets)), np.asarray(targets, dtype=bool), np.asarray(groups), seed)


def split(targets: NDArray, groups: NDArray, seed: int = 0) -> tuple[NDArray, NDArray]:
    """Indices to train on and to test on: a third is held out, by whole groups, keeping the classes' proportions."""
    return next(StratifiedGroupKFold(3, shuffle=True, random_state=seed).split(targets, targets, groups))


def compute_balanced_accuracy(predicted: NDArray, targets: NDArray, groups: NDArray) -> Estimate:
    """The mean of the two classes' recalls. Their intervals are added in quadrature, each side on its own."""
    yes, no = (
        intervals.estimate_mean(predicted[targets == side] == side, groups[targets == side]) for side in (True, False)
    )
    value = (yes.value + no.value) / 2
    below = math.hypot(yes.value - yes.low, no.value - no.low) / 2
    above = math.hypot(yes.high - yes.value, no.high - no.value) / 2
    return Estimate(value, value - below, value + above, len(targets))


def _check_shapes(states: torch.Tensor | NDArray, targets: Sequence | NDArray, groups: Sequence[str]) -> None:
    if states.ndim != 3 or not len(states) == len(targets) == len(groups):
        raise OmnisteerError(
            f"The states have shape {list(states.shape)}, with {len(targets)} targets and {len(groups)} groups. "
            "Give states as [samples, layers, hidden], and one target and one group for each sample."
        )


def _fit_probe(states: torch.Tensor | NDArray, indices: NDArray, targets: NDArray, groups: NDArray, seed: int) -> Probe:
    positives = int(targets[indices].sum())
    negatives = len(indices) - positives
    min_group_count = min(len(set(groups[indices][targets[indices] == side])) for side in (True, False))
    if min_group_count < MIN_CLUSTER_COUNT:
        reason = f"too few of one class ({positives} yes, {negatives} no): each needs {MIN_CLUSTER_COUNT} triples"
        return Probe(positives, negatives, skipped=reason)
    train, test = (indices[side] for side in split(targets[indices], groups[indices], seed))
    if any(len(set(targets[side])) < 2 for side in (train, test)):
        return Probe(positives, negatives, skipped="one side of the split lacks a class: try another seed")

    random = np.random.default_rng(seed)
    accuracy: list[Estimate] = []
    control: list[Estimate] = []
    directions = []
    for layer in range(states.shape[1]):
        train_states, test_states = (
            torch.as_tensor(states[side, layer]).float().cpu().numpy() for side in (train, test)
        )
        if not (np.isfinite(train_states).all() and np.isfinite(test_states).all()):
            raise OmnisteerError(f"Layer {layer}'s states are not finite. Load the model in bfloat16 or float32.")
        scaler = StandardScaler().fit(train_states)
        train_states, test_states = scaler.transform(train_states), scaler.transform(test_states)
        # A fresh shuffle at each layer, so that one lucky shuffle cannot lift the whole control curve.
        shuffled = random.permutation(targets[train]), random.permutation(targets[test])
        for curve, (train_targets, test_targets) in ((control, shuffled), (accuracy, (targets[train], targets[test]))):
            classifier = LogisticRegression(class_weight="balanced", max_iter=1000).fit(train_states, train_targets)
            curve.append(compute_balanced_accuracy(classifier.predict(test_states), test_targets, groups[test]))
        # A feature that is constant up to rounding would get an enormous weight.
        is_informative = np.sqrt(scaler.var_) > _ROUNDING_ERROR * np.abs(scaler.mean_)
        weights = classifier.coef_[0] * is_informative
        normal = weights / scaler.scale_
        directions.append(normal * (train_states @ weights).std() / (normal @ normal or 1))
    return Probe(
        positives, negatives, tuple(accuracy), tuple(control), None, torch.tensor(np.stack(directions)).float()
    )
