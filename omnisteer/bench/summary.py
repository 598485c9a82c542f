"""Collects the metrics of every mode, task and breakdown into the layout of results.json."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from omnisteer.bench.batches import get_omissions
from omnisteer.bench.conclusions import draw_conclusion
from omnisteer.bench.metrics import (
    PLAIN,
    ChoiceMetrics,
    ConflictMetrics,
    LongReplyMetrics,
    Metrics,
    ReferenceMetrics,
    build_clusters,
    to_metric,
)
from omnisteer.bench.results import Record
from omnisteer.diagnostics.intervals import MIN_CLUSTER_COUNT, estimate_mean
from omnisteer.diagnostics.sensitivity import DELTA, FULL, GAMMA, compute_dependency_margin
from omnisteer.errors import OmnisteerError

# Records hold only the modes' names, and the method registry imports torch.
BUILTIN_CONTROLS = frozenset({"msa_reverse", "msa_random", "msa_equal", "msa_random_subspaces", "follow_random"})

RecordsByTask = Mapping[str, Sequence[Record]]


def summarize_run(
    records: Sequence[Record],
    modes: Mapping[str, Mapping[str, Any]],
    *,
    delta: float = DELTA,
    gamma: float = GAMMA,
    baseline: str = PLAIN,
) -> dict[str, Any]:
    """`modes` has each mode's "settings" and whether it is a "control". One of them is "plain"."""
    tasks = group_by_task(records)
    controls = [name for name, mode in modes.items() if mode["control"]]
    dependency = {task: _estimate_dependency(task_records, delta) for task, task_records in tasks.items()}
    return {
        "samples": sum(map(len, tasks.values())),
        "failures": [{"id": record.sample.id, "error": record.error} for record in records if record.error],
        "notes": list(_generate_notes(tasks, list(modes))),
        "dependency": {task: estimate for task, estimate in dependency.items() if estimate},
        "modes": {name: summarize_mode(records, name, baseline, controls, gamma) | dict(modes[name]) for name in modes},
    }


def summarize_mode(
    records: Iterable[Record], mode: str, baseline: str, controls: Sequence[str] | None, gamma: float | None
) -> dict[str, Any]:
    """One entry of "modes" in results.json. `compare_modes` documents the arguments."""
    tasks = group_by_task(records)
    mode_names = [record.answers.keys() for task_records in tasks.values() for record in task_records]
    if not mode_names:
        raise OmnisteerError("`records` has no scored sample. Pass the records of a run, such as read_records(RUN).")
    available = [name for name in mode_names[0] if all(name in names for names in mode_names)]
    if controls is None:
        controls = [name for name in available if name.partition(":")[0] in BUILTIN_CONTROLS]
    if unknown := [name for name in (mode, baseline, *controls) if name not in available]:
        raise OmnisteerError(f"Not every record has the mode {unknown[0]!r}. Choose from: {', '.join(available)}.")
    metrics = {
        task: _summarize_task(task_records, mode, baseline, controls, GAMMA if gamma is None else gamma)
        for task, task_records in tasks.items()
    }
    conclusion = {} if mode == baseline else {"conclusion": draw_conclusion(metrics)}
    cost = _compute_cost([record for task_records in tasks.values() for record in task_records], mode, baseline)
    return {"settings": {}, "control": mode in controls, **conclusion, **cost, "tasks": metrics}


def _compute_cost(records: Sequence[Record], mode: str, baseline: str) -> dict[str, Any]:
    """The mode's "cost". Empty if a reply has no token count, as from a served model or an earlier release."""
    counts = [[record.answers[name].forward_tokens or 0 for record in records] for name in (mode, baseline)]
    if not all(map(all, counts)):
        return {}
    total, baseline_total = map(sum, counts)
    return {"cost": {"forward_tokens": total, "relative_forward_tokens": round(total / baseline_total, 6)}}


def group_by_task(records: Iterable[Record]) -> RecordsByTask:
    tasks = defaultdict(list)
    for record in records:
        if not record.error:
            tasks[record.sample.task].append(record)
    return tasks


def _summarize_task(
    records: Sequence[Record], mode: str, baseline: str, controls: Sequence[str], gamma: float
) -> dict[str, Any]:
    summary: dict[str, Any] = {"n": len(records)}
    scorers: list[Metrics] = []
    if choice_records := [record for record in records if record.sample.options]:
        scorers.append(choices := ChoiceMetrics(choice_records, mode, baseline))
        summary |= choices.compute_headline() | choices.compute_details(controls, gamma)
    if open_records := [record for record in records if record.sample.scorer == "verdict"]:
        scorers.append(conflicts := ConflictMetrics(open_records, mode, baseline))
        summary |= conflicts.compute_headline() | conflicts.compute_details()
    for name, metrics_type in (("reference", ReferenceMetrics), ("comparison", LongReplyMetrics)):
        # In a task that mixes choices and free-text answers, accuracy covers both.
        if any(record.sample.scorer == name for record in records):
            names = (name, "choice") if name == "reference" else (name,)
            scorers.append(metrics_type([each for each in records if each.sample.scorer in names], mode, baseline))
            summary |= scorers[-1].compute_headline()
    tag_rows = _index_by_tag(records)
    breakdowns: dict[str, dict[str, dict[str, Any]]] = defaultdict(dict)
    for scorer in scorers:
        for (tag, value), rows in _index_by_tag(scorer.records).items():
            cell = breakdowns[tag].setdefault(value, {"n": len(tag_rows[tag, value])})
            cell |= scorer.select_rows(rows).compute_headline()
    return summary | {"by": {tag: dict(sorted(cells.items())) for tag, cells in breakdowns.items()}}


def _index_by_tag(records: Sequence[Record]) -> dict[tuple[str, str], list[int]]:
    rows = defaultdict(list)
    for row, record in enumerate(records):
        for tag, values in record.sample.tags.items():
            for value in set(values):
                rows[tag, value].append(row)
    return rows


def _estimate_dependency(records: Sequence[Record], delta: float) -> dict[str, Any] | None:
    """The share of questions that need both vision and audio, with the plain model as the rater."""
    samples, needs_both = [], []
    for record in records:
        if record.sample.answer is not None:
            margin = compute_dependency_margin(record.answers[PLAIN].logits, record.sample.answer)
            if margin is not None:
                samples.append(record.sample)
                needs_both.append(margin >= delta)
    return {"delta": delta, "share": to_metric(estimate_mean(needs_both, build_clusters(samples)))} if samples else None


def _generate_notes(tasks: RecordsByTask, modes: Sequence[str]) -> Iterator[str]:
    records = [record for task_records in tasks.values() for record in task_records]
    small_tasks = [
        task for task in tasks if build_clusters([each.sample for each in tasks[task]]).count < MIN_CLUSTER_COUNT
    ]
    if small_tasks and len(modes) > 1:
        yield (
            f"No change can be shown with under {MIN_CLUSTER_COUNT} independent groups, image or video files, or audio "
            f"files, as in: {', '.join(small_tasks)}."
        )
    answers = {mode: [record.answers[mode] for record in records] for mode in modes}
    scored = [record.answers for record in records if not record.sample.compared_tokens]
    truncated = {mode: sum(each[mode].truncated and each[mode].has_answer for each in scored) for mode in modes}
    if counts := _format_counts(truncated):
        yield f"Replies cut off at max_new_tokens, and scored as they stand: {counts}."
    if counts := _format_counts({mode: sum(not answer.has_answer for answer in answers[mode]) for mode in modes}):
        yield (
            f"Replies that ended inside a reasoning trace have no answer, and their metrics are unavailable: {counts}. "
            "Raise max_new_tokens, or switch thinking off."
        )

    expected_views = [(record, {FULL, *names}) for record in records if (names := get_omissions(record.sample))]
    incomplete = {
        mode: sum(not views <= record.answers[mode].logits.keys() for record, views in expected_views) for mode in modes
    }
    if counts := _format_counts(incomplete):
        yield (
            f"Sensitivity is unavailable for samples that lack option logits, out of {len(expected_views):,}: "
            f"{counts}. LAD, ARR, CMS and the dependency check use the other samples, or are left out if there is none."
        )
    if binary_count := sum(
        len(record.sample.options) == 2 and any(answer.lad for answer in record.answers.values()) for record in records
    ):
        yield (
            f"With two options LAD is always 0 or 2: it shows only whether the top option changed, as ARR does. "
            f"Samples with two options: {binary_count:,}."
        )


def _format_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} of {mode}" for mode, count in counts.items() if count)
