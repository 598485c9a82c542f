"""One mode's metrics on a set of records, each with its interval and its change from the baseline mode.

The outcomes here are of single tests. `conclusions.py` corrects them for multiple comparisons.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from copy import copy
from functools import cache
from itertools import combinations
from typing import Any, Self

import numpy as np

from omnisteer.bench.batches import get_omissions
from omnisteer.bench.results import Answer, Record
from omnisteer.bench.samples import Sample
from omnisteer.diagnostics import intervals, sensitivity
from omnisteer.diagnostics.clusters import Clusters
from omnisteer.diagnostics.intervals import MIN_CLUSTER_COUNT, Better, Estimate, Floats, Outcome
from omnisteer.diagnostics.matching import compute_repetition
from omnisteer.diagnostics.sensitivity import FULL, MAX_CMS, MAX_LAD, OMISSIONS
from omnisteer.diagnostics.verdicts import Verdict
from omnisteer.modalities import LABELED_INPUTS

PLAIN = "plain"
POSITIONS = ("first", "middle", "last")
Metric = dict[str, Any]
Measure = Callable[[str], Floats]  # Maps a mode's name to a value, or a row of values, for each record.

_FORM_TAGS = ("condition", "image_form", "audio_form")
_FOLLOWED = {str(verdict): verdict.followed for verdict in Verdict}


def to_metric(estimate: Estimate) -> Metric:
    # Further digits depend on the floating-point rounding of the machine that ran the model.
    return {key: round(value, 6) if isinstance(value, float) else value for key, value in vars(estimate).items()}


def get_outcome(metric: Metric | None) -> str | None:
    return metric["change"]["outcome"] if metric and "change" in metric else None


def build_clusters(samples: Sequence[Sample]) -> Clusters:
    """Cluster by group, by image or video file, by audio file and by text evidence.

    Text evidence with under `MIN_CLUSTER_COUNT` distinct values is a fixed condition of the data, as labels are.
    """
    visual, audio, text = (
        [[part.value for part in sample.parts if part.kind in media_types] for sample in samples]
        for media_types in (("image", "video"), ("audio",), ("text",))
    )
    factors = [visual, audio, text] if len(set().union(*text)) >= MIN_CLUSTER_COUNT else [visual, audio]
    return Clusters.from_groups([sample.group for sample in samples], factors)


class Metrics:
    """`compute_headline` covers the selected rows. `compute_details` is for an instance without a selection."""

    def __init__(self, records: Sequence[Record], mode: str, baseline: str = PLAIN) -> None:
        self.records, self.mode, self.baseline = records, mode, baseline
        self.clusters = build_clusters([record.sample for record in records])
        self._rows: Any = slice(None)

    def select_rows(self, rows: Sequence[int]) -> Self:
        """A view of these indices into `records`, which shares the extracted values."""
        view = copy(self)
        view._rows, view.clusters = np.asarray(rows), self.clusters.select_rows(rows)
        return view

    def compute_headline(self) -> dict[str, Any]:
        raise NotImplementedError

    def _build_measure(self, extract: Callable[[Sample, Answer], Any]) -> Measure:
        """A record has no value if `extract` returns None, or if its reply has no answer."""
        records = self.records

        def measure(mode: str) -> Floats:
            values = np.array([extract(record.sample, record.answers[mode]) for record in records], dtype=float)
            values[[not record.answers[mode].has_answer for record in records]] = np.nan
            return values

        return cache(measure)

    def _estimate_mean(self, measure: Measure, better: Better | None = None, top: float = 1.0) -> Metric | None:
        values = measure(self.mode)[self._rows]
        if np.isnan(values).all():
            return None
        metric = to_metric(intervals.estimate_mean(values, self.clusters, top=top))
        if better and self.mode != self.baseline:
            baseline = measure(self.baseline)[self._rows]
            if not np.isnan(values + baseline).all():
                metric["change"] = to_metric(intervals.compare(values, baseline, self.clusters, better=better, top=top))
        return metric

    def _estimate_gap(self, shares: Measure) -> Metric | None:
        """Over the columns that have values, on the records that have all of those columns."""
        values = shares(self.mode)[self._rows]
        present = ~np.isnan(values).all(axis=0)
        if present.sum() < 2 or np.isnan(values[:, present]).any(axis=1).all():
            return None
        metric = to_metric(intervals.estimate_gap(values[:, present], self.clusters))
        if self.mode != self.baseline:
            baseline = shares(self.baseline)[self._rows][:, present]
            if not np.isnan(values[:, present] + baseline).any(axis=1).all():
                metric["change"] = to_metric(intervals.compare_gaps(values[:, present], baseline, self.clusters))
        return metric

    def _estimate_shares(self, shares: Measure, names: Sequence[str] = LABELED_INPUTS) -> dict[str, Metric]:
        columns = zip(names, shares(self.mode)[self._rows].T, strict=True)
        return {
            name: to_metric(intervals.estimate_mean(column, self.clusters))
            for name, column in columns
            if np.isfinite(column).any()
        }

    def _estimate_position_effect(self, shares: Measure) -> dict[str, Any]:
        """`shares` by position instead of by modality. Empty unless the same modalities occur in several orders."""
        orders = [_get_input_order(record.sample) for record in self.records]
        if len(set(orders)) == len(set(map(frozenset, orders))):
            return {}
        # Index -1 selects the padding column of NaN.
        columns = np.array(
            [(order[0], order[1] if len(order) == 3 else -1, order[-1]) if order[1:] else (-1,) * 3 for order in orders]
        )

        def reorder_shares(mode: str) -> Floats:
            return np.take_along_axis(np.pad(shares(mode), [(0, 0), (0, 1)], constant_values=np.nan), columns, axis=1)

        return {
            "followed_position": self._estimate_shares(reorder_shares, POSITIONS),
            "position_gap": self._estimate_gap(reorder_shares),
        }


class ConflictMetrics(Metrics):
    """Open questions, scored by verdict."""

    def __init__(self, records: Sequence[Record], mode: str, baseline: str = PLAIN) -> None:
        super().__init__(records, mode, baseline)
        self._verdicts = {
            str(verdict): self._build_measure(lambda _, answer, verdict=verdict: answer.verdict == verdict)  # type: ignore[misc]
            for verdict in Verdict
        }
        self._followed = self._build_measure(_get_followed_flags)

    def compute_headline(self) -> dict[str, Any]:
        verdicts = {
            verdict: self._estimate_mean(measure, "higher" if verdict == Verdict.NO_BIAS else "lower")
            for verdict, measure in self._verdicts.items()
        }
        followed, gap = self._estimate_shares(self._followed), self._estimate_gap(self._followed)
        return _drop_unavailable({"verdicts": _drop_unavailable(verdicts), "followed": followed, "gap": gap})

    def compute_details(self) -> dict[str, Any]:
        pairs = {
            f"{first}_vs_{second}": self._estimate_modality_effect(first, second)
            for first, second in combinations(LABELED_INPUTS, 2)
        }
        forms = {modality: self._estimate_form_effect(modality) for modality in ("image", "audio")}
        effects = {"modality_effect": _drop_unavailable(pairs), "form_effect": _drop_unavailable(forms)}
        return _drop_unavailable(effects | self._estimate_position_effect(self._followed))

    def _estimate_modality_effect(self, first: str, second: str) -> Metric | None:
        """On the samples where both modalities have the same form, so that form is no confounder."""
        forms = [(_get_form(record.sample, first), _get_form(record.sample, second)) for record in self.records]
        rows = [row for row, (first_form, second_form) in enumerate(forms) if first_form and first_form == second_form]
        if not rows:
            return None
        index = np.ix_(rows, [LABELED_INPUTS.index(first), LABELED_INPUTS.index(second)])
        return self._estimate_effect(lambda mode: self._followed(mode)[index], self.clusters.select_rows(rows))

    def _estimate_form_effect(self, modality: str) -> Metric | None:
        """Between samples that differ only in the form of `modality`."""
        other_modality = "audio" if modality == "image" else "image"
        matched: dict[object, dict[str | None, list[int]]] = defaultdict(lambda: defaultdict(list))
        for row, record in enumerate(self.records):
            sample = record.sample
            other_tags = frozenset((tag, values) for tag, values in sample.tags.items() if tag not in _FORM_TAGS)
            key = sample.group, frozenset(sample.labels.items()), other_tags, _get_form(sample, other_modality)
            matched[key][_get_form(sample, modality)].append(row)
        pairs = [pair for forms in matched.values() if all(pair := (forms["perceptual"], forms["propositional"]))]
        if not pairs:
            return None

        def average_pairs(mode: str) -> Floats:
            followed = self._followed(mode)[:, LABELED_INPUTS.index(modality)].tolist()
            return np.array([[sum(followed[row] for row in rows) / len(rows) for rows in pair] for pair in pairs])

        # A pair belongs to the clusters of both of its sides.
        sides = [[self.records[rows[0]].sample for rows in pair] for pair in pairs]
        merged = [Sample("", "", first.parts + second.parts, "", first.group) for first, second in sides]
        return self._estimate_effect(average_pairs, build_clusters(merged))

    def _estimate_effect(self, pairs: Measure, clusters: Clusters) -> Metric | None:
        """The first column's share minus the second's. Its change is the change in its absolute value."""
        if np.isnan(values := pairs(self.mode)).any(axis=1).all():
            return None
        metric = to_metric(intervals.estimate_difference(values[:, 0], values[:, 1], clusters))
        if self.mode != self.baseline and not np.isnan(values + pairs(self.baseline)).any(axis=1).all():
            metric["change"] = to_metric(intervals.compare_gaps(values, pairs(self.baseline), clusters))
        return metric


class ChoiceMetrics(Metrics):
    """Questions with options: scored by accuracy if one is correct, and otherwise by the chosen option's modality."""

    def __init__(self, records: Sequence[Record], mode: str, baseline: str = PLAIN) -> None:
        super().__init__(records, mode, baseline)
        self._correct = self._build_measure(lambda _, answer: answer.correct)
        self._preferred = self._build_measure(_get_preferred_flags)
        self._probabilities = {view: self._build_probability_measure(view) for view in (FULL, *OMISSIONS)}

    def compute_headline(self) -> dict[str, Any]:
        preference, gap = self._estimate_shares(self._preferred), self._estimate_gap(self._preferred)
        accuracy = self._estimate_mean(self._correct, "higher")
        return _drop_unavailable({"accuracy": accuracy, "preference": preference, "gap": gap})

    def compute_details(self, controls: Sequence[str], gamma: float) -> dict[str, Any]:
        unparsed = self._build_measure(lambda _, answer: answer.choice is None)
        by_omission = _drop_unavailable({name: self._estimate_omission(name, controls) for name in OMISSIONS})
        details = {
            "unparsed": {
                **(self._estimate_mean(unparsed, "lower") or {}),
                "count": int(np.nansum(unparsed(self.mode))),
            },
            "sensitivity": by_omission,
        }
        if shifts := {name: metrics["shift"] for name, metrics in by_omission.items() if "shift" in metrics}:
            omission = min(shifts, key=lambda name: shifts[name]["value"])
            shift = intervals.estimate_mean(self._build_shift_measure(omission)(self.mode), self.clusters)
            low = sensitivity.is_low(shift, gamma)
            if not low and any(name not in shifts for record in self.records for name in get_omissions(record.sample)):
                low = None  # An unavailable omission may have a smaller shift.
            details["low_sensitivity"] = {"omission": omission, "shift": to_metric(shift), "gamma": gamma, "low": low}
        return _drop_unavailable(details | self._estimate_position_effect(self._preferred))

    def _estimate_omission(self, omission: str, controls: Sequence[str]) -> dict[str, Metric]:
        def is_correct(sample: Sample, answer: Answer) -> bool | None:
            return np.argmax(answer.logits[omission]) == sample.answer if omission in answer.logits else None

        lads = self._build_measure(lambda _, answer: answer.lad.get(omission))
        retained = self._build_measure(lambda _, answer: answer.retained.get(omission))
        measures: dict[str, tuple[Measure, Better, float]] = {
            "LAD": (lads, "higher", MAX_LAD),
            "ARR": (retained, "lower", 1.0),
            "CMS": (lambda mode: sensitivity.compute_cms_terms(lads(mode), retained(mode)), "higher", MAX_CMS),
            "shift": (self._build_shift_measure(omission), "higher", 1.0),
        }
        metrics = {name: self._estimate_sensitivity(*measure, controls) for name, measure in measures.items()}
        return _drop_unavailable({"accuracy": self._estimate_mean(self._build_measure(is_correct)), **metrics})

    def _build_probability_measure(self, view: str) -> Measure:
        def get_probability(sample: Sample, answer: Answer) -> float | None:
            if view not in answer.logits or sample.answer is None:
                return None
            return sensitivity.compute_option_probability(answer.logits[view], sample.answer)

        return self._build_measure(get_probability)

    def _build_shift_measure(self, omission: str) -> Measure:
        return lambda mode: np.abs(self._probabilities[FULL](mode) - self._probabilities[omission](mode))

    def _estimate_sensitivity(
        self, measure: Measure, better: Better, top: float, controls: Sequence[str]
    ) -> Metric | None:
        """Noise alone raises sensitivity, so a gain must also exceed every control's, with no loss of accuracy."""
        metric = self._estimate_mean(measure, better, top)
        if metric and get_outcome(metric) == Outcome.HELPED:
            values = measure(self.mode)
            outcomes = {
                intervals.compare(values, control_values, self.clusters, better=better, top=top).outcome
                for control_values in map(measure, controls)
                if not np.isnan(values + control_values).all()
            }
            if (
                outcomes != {Outcome.HELPED}
                or get_outcome(self._estimate_mean(self._correct, "higher")) == Outcome.HURT
            ):
                metric["change"]["outcome"] = Outcome.NOT_SHOWN
        return metric


class ReferenceMetrics(Metrics):
    """Accuracy alone, for free-text answers or for any mix of questions with a right answer."""

    def __init__(self, records: Sequence[Record], mode: str, baseline: str = PLAIN) -> None:
        super().__init__(records, mode, baseline)
        self._correct = self._build_measure(lambda _, answer: answer.correct)

    def compute_headline(self) -> dict[str, Any]:
        return _drop_unavailable({"accuracy": self._estimate_mean(self._correct, "higher")})

    def estimate_error_rate(self) -> Metric | None:
        return self._estimate_mean(lambda mode: 1 - self._correct(mode), "lower")


class LongReplyMetrics(Metrics):
    """Long replies: the share that equal the baseline's, and their share of repeated word trigrams."""

    def __init__(self, records: Sequence[Record], mode: str, baseline: str = PLAIN) -> None:
        super().__init__(records, mode, baseline)
        baseline_replies = {record.sample.id: record.answers[baseline].reply for record in records}
        self._unchanged = self._build_measure(lambda sample, answer: answer.reply == baseline_replies[sample.id])
        self._repetition = self._build_measure(lambda _, answer: compute_repetition(answer.reply))

    def compute_headline(self) -> dict[str, Any]:
        unchanged = self._estimate_mean(self._unchanged) if self.mode != self.baseline else None
        return _drop_unavailable({"unchanged": unchanged, "repetition": self._estimate_mean(self._repetition, "lower")})


def _drop_unavailable(metrics: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in metrics.items() if value not in (None, {})}


def _get_followed_flags(sample: Sample, answer: Answer) -> list[bool | None]:
    followed = _FOLLOWED.get(str(answer.verdict), ())
    return [name in followed if name in sample.labels else None for name in LABELED_INPUTS]


def _get_preferred_flags(sample: Sample, answer: Answer) -> list[bool | None]:
    chosen = None if answer.choice is None else sample.options[answer.choice]
    labels = sample.labels if sample.answer is None else {}
    return [labels[name] == chosen if name in labels else None for name in LABELED_INPUTS]


def _get_input_order(sample: Sample) -> tuple[int, ...]:
    """The labelled inputs in prompt order, as indices into `MODALITIES`."""
    modalities = dict.fromkeys("image" if part.kind == "video" else part.kind for part in sample.parts)
    return tuple(LABELED_INPUTS.index(name) for name in modalities if name in sample.labels)


def _get_form(sample: Sample, modality: str) -> str | None:
    return "propositional" if modality == "text" else next(iter(sample.tags.get(f"{modality}_form", ())), None)
