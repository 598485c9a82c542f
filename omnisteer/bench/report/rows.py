"""Runs as tidy rows: one for each metric, for each answer, or for each probed layer."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from omnisteer.bench.report.grids import INPUTS, OMISSIONS, Json, collect_costs, format_outcome, get_baseline
from omnisteer.bench.report.runs import Run
from omnisteer.bench.results import Answer, Record
from omnisteer.bench.samples import Sample

type Row = dict[str, Any]


def flatten_metric(metric: Json) -> Row:
    """The fields of one metric of results.json, with those of its change from the baseline."""
    change = metric.get("change", {})
    return {
        **{key: metric.get(key) for key in ("value", "low", "high", "n")},
        "change": change.get("value"),
        "change_low": change.get("low"),
        "change_high": change.get("high"),
        "p_value": change.get("p_value"),
        "outcome": change and format_outcome(change["outcome"]) or None,
    }


def format_result(sample: Sample, answer: Answer) -> str:
    """The verdict, "right", "wrong", "unparsed" or the chosen option. Empty for a reply that is not scored."""
    if answer.verdict or not answer.has_answer:
        return answer.verdict or "no answer"
    if sample.options and answer.choice is None:
        return "unparsed"
    if answer.correct is not None:
        return "right" if answer.correct else "wrong"
    return "" if answer.choice is None else f"option {chr(ord('A') + answer.choice)}"


def classify_change(answer: Answer, baseline: Answer | None) -> str | None:
    """Return "fixed" if only `answer` is correct, and "broken" if only `baseline` is. NO_BIAS counts as correct."""
    after, before = (
        None if each is None or not each.has_answer else each.verdict == "NO_BIAS" if each.verdict else each.correct
        for each in (answer, baseline)
    )
    return {(False, True): "fixed", (True, False): "broken"}.get((before, after))  # type: ignore[arg-type]


def iterate_metric_rows(run: Run) -> Iterator[Row]:
    for name, mode in run.modes.items():
        for task, metrics in mode["tasks"].items():
            yield from _build_metric_rows(run, name, {"task": task}, {**metrics, "by": None})


def iterate_breakdown_rows(run: Run) -> Iterator[Row]:
    for name, mode in run.modes.items():
        for task, metrics in mode["tasks"].items():
            for tag, cells in metrics.get("by", {}).items():
                for value, cell in cells.items():
                    yield from _build_metric_rows(run, name, {"task": task, "tag": tag, "tag_value": value}, cell)


def iterate_sample_rows(run: Run) -> Iterator[Row]:
    """One row for each sample and mode. A failed sample has one row, with its error and no mode."""
    baseline = get_baseline(run.modes)
    for record in run.records:
        for mode in record.answers or [None]:
            yield {"run": run.name, "mode": mode, **_build_sample_row(record, mode, baseline)}


def iterate_probe_rows(run: Run) -> Iterator[Row]:
    for mode, conditions in (run.probes["modes"] if run.probes else {}).items():
        for condition, targets in conditions.items():
            for modality, probe in targets.items():
                for layer, (accuracy, control) in enumerate(zip(probe["accuracy"], probe["control"], strict=True)):
                    keys = {"run": run.name, "mode": mode, "condition": condition, "modality": modality, "layer": layer}
                    yield keys | accuracy | {f"shuffled_{key}": control[key] for key in ("value", "low", "high")}


def iterate_cost_rows(run: Run) -> Iterator[Row]:
    for name, cost in collect_costs(run.results or {}).items():
        yield {"run": run.name, "mode": name, **cost}


ROW_ITERATORS: Mapping[str, Callable[[Run], Iterable[Row]]] = {
    "metrics": iterate_metric_rows,
    "breakdowns": iterate_breakdown_rows,
    "samples": iterate_sample_rows,
    "probes": iterate_probe_rows,
    "cost": iterate_cost_rows,
}


def _build_metric_rows(run: Run, mode: str, scope: Row, metrics: Json) -> Iterator[Row]:
    context = {"baseline": get_baseline(run.modes), "control": run.modes[mode]["control"], "model": run.about["model"]}
    for name, metric in _iterate_metrics(metrics):
        yield {"run": run.name, "mode": mode, **scope, "metric": name, **flatten_metric(metric), **context}


def _iterate_metrics(tree: Json, *path: str) -> Iterator[tuple[str, Json]]:
    """Each metric under `tree`, named by its keys joined with dots."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from [(".".join((*path, key)), value)] if "value" in value else _iterate_metrics(value, *path, key)


def _build_sample_row(record: Record, mode: str | None, baseline: str) -> Row:
    sample = record.sample
    row: Row = {"task": sample.task, "id": sample.id, "group": sample.group, "question": sample.question}
    row |= {f"{name}_label": sample.labels.get(name) for name in INPUTS}
    row["expected"] = "; ".join(sample.references) or None if sample.answer is None else sample.options[sample.answer]
    if mode is not None:
        answer = record.answers[mode]
        steering = answer.steering or {}
        row |= {
            "reply": answer.reply,
            "result": format_result(sample, answer) or None,
            "change": classify_change(answer, record.answers.get(baseline)),
            "verdict": answer.verdict,
            "choice": None if answer.choice is None else sample.options[answer.choice],
            "correct": answer.correct,
            "truncated": answer.truncated,
            "reasoning": answer.reasoning,
            "forward_tokens": answer.forward_tokens,
            "steering_applied": steering.get("applied"),
            "focus": "+".join(steering.get("focus", ())) or None,
            "changed_token_count": steering.get("changed_token_count"),
        }
        row |= {f"{key}_{name}": getattr(answer, key).get(name) for key in ("lad", "retained") for name in OMISSIONS}
    return (
        row
        | {"prompt": record.prompt or None, "error": record.error}
        | {f"tag_{tag}": "; ".join(values) for tag, values in sample.tags.items()}
    )
