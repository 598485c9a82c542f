"""Corrects one mode's tests for multiple comparisons, and draws its conclusion."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from omnisteer.diagnostics.intervals import Outcome, reject_holm

# The family-wise error rate of each family of tests. Their sum of 0.05 bounds the rate over all of them.
ALPHAS = {"primary": 0.04, "secondary": 0.005, "breakdown": 0.005}
_PRIMARY_METRICS = ("gap", "accuracy", "NO_BIAS", "HALLUCINATION")


@dataclass(frozen=True)
class Comparison:
    """One metric's change from the baseline."""

    task: str
    metric: str  # Such as "accuracy", "BIAS_TEXT" or "no_audio CMS".
    breakdown: tuple[str, str] | None  # A tag and its value.
    change: dict[str, Any]

    @property
    def family(self) -> str:
        return "breakdown" if self.breakdown else "primary" if self.metric in _PRIMARY_METRICS else "secondary"

    @property
    def name(self) -> str:
        scope = f"{self.task}, {': '.join(self.breakdown)}" if self.breakdown else self.task
        return f"{self.metric} ({scope})"


def iterate_comparisons(tasks: Mapping[str, Mapping[str, Any]]) -> Iterator[Comparison]:
    """Every change under one mode's "tasks" in results.json. A task's own come before those of its breakdowns."""
    for task, metrics in tasks.items():
        for metric, change in _iterate_changes({key: value for key, value in metrics.items() if key != "by"}):
            yield Comparison(task, metric, None, change)
        for tag, cells in metrics.get("by", {}).items():
            for value, cell in cells.items():
                yield from (Comparison(task, metric, (tag, value), change) for metric, change in _iterate_changes(cell))


def draw_conclusion(tasks: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Apply Holm's procedure to the outcomes under `tasks`, in place, and return the mode's "conclusion"."""
    comparisons = list(iterate_comparisons(tasks))
    for family, alpha in ALPHAS.items():
        members = [comparison for comparison in comparisons if comparison.family == family]
        # A task's share of alpha is its share of the samples, so that adding small tasks costs the large ones little.
        test_counts = Counter(member.task for member in members)
        weights = [tasks[member.task]["n"] / test_counts[member.task] for member in members]
        p_values = [member.change["p_value"] for member in members]
        rejections = reject_holm(p_values, alpha, weights if family == "primary" else None)
        for member, rejected in zip(members, rejections, strict=True):
            if not rejected:
                member.change["outcome"] = Outcome.NOT_SHOWN

    primary = [comparison for comparison in comparisons if comparison.family == "primary"]
    primary.sort(key=lambda each: (list(tasks).index(each.task), _PRIMARY_METRICS.index(each.metric)))
    helped, hurt = (
        [each.name for each in primary if each.change["outcome"] == outcome]
        for outcome in (Outcome.HELPED, Outcome.HURT)
    )
    sentences = [f"{verb} {', '.join(names)}." for verb, names in (("Helped", helped), ("Hurt", hurt)) if names]
    sentences = sentences or ["No change in bias or accuracy is shown."]
    if secondary_harms := [harm.name for harm in find_harms(tasks) if harm.family != "primary"]:
        sentences.append(f"Secondary metrics that are worse: {', '.join(secondary_harms)}.")
    return {
        "outcome": Outcome.HURT if hurt else Outcome.HELPED if helped else Outcome.NOT_SHOWN,
        "helped": helped,
        "hurt": hurt,
        "text": " ".join(sentences),
    }


def find_harms(tasks: Mapping[str, Mapping[str, Any]]) -> list[Comparison]:
    """The changes with the outcome "hurt", without the breakdowns of a metric that is hurt on its whole task."""
    harms = [comparison for comparison in iterate_comparisons(tasks) if comparison.change["outcome"] == Outcome.HURT]
    task_harms = {(harm.task, harm.metric) for harm in harms if not harm.breakdown}
    return [harm for harm in harms if not harm.breakdown or (harm.task, harm.metric) not in task_harms]


def _iterate_changes(metrics: Mapping[str, Any], *path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    for key, value in metrics.items():
        if key == "change":
            yield " ".join(name for name in path if name not in ("verdicts", "sensitivity")), value
        elif isinstance(value, Mapping):
            yield from _iterate_changes(value, *path, key)
