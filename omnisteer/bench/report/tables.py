"""Tables across runs, in the layouts of MSA (arXiv 2608.14655) and Tri-PvP (arXiv 2609.06011)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from omnisteer.bench.report import grids, prose
from omnisteer.bench.report.grids import OMISSIONS, Json, get_nested
from omnisteer.bench.report.rows import Row
from omnisteer.bench.report.runs import Run
from omnisteer.diagnostics.verdicts import Verdict

ALL_CONDITIONS = "all"


@dataclass(frozen=True)
class Table:
    """Each row maps a column's name to text, a number, None, or a metric of results.json."""

    caption: str
    rows: Sequence[Row]
    group_columns: Sequence[str] = ()  # Leading columns, whose value is printed only where it changes.


def build_accuracy_tables(runs: Sequence[Run]) -> list[Table]:
    """Accuracy and CMS by run and mode, then the accuracy of the tasks without CMS."""
    with_cms: list[Row] = []
    without_cms: list[Row] = []
    notes: dict[str, None] = {}
    for run in runs:
        for task in grids.find_tasks_with(run.modes, "accuracy"):
            can_show_cms = grids.can_show_cms(run.modes, task)
            if not can_show_cms and task in grids.find_tasks_with(run.modes, "sensitivity"):
                notes[grids.NO_CMS] = None
            for row, metrics in _iterate_modes(run, {"task": task}, task):
                row["accuracy"] = metrics.get("accuracy")
                for omission, title in OMISSIONS.items() if can_show_cms else ():
                    row[f"CMS {title}"] = get_nested(metrics, "sensitivity", omission, "CMS")
                (with_cms if can_show_cms else without_cms).append(row)
    return [
        *_build_tables(runs, "Accuracy (%) and causal modality sensitivity (CMS, ×100) for each omission.", with_cms),
        *_build_tables(runs, " ".join(["Accuracy (%).", *notes]), without_cms),
    ]


def build_verdict_tables(runs: Sequence[Run]) -> list[Table]:
    """The eight verdicts by run, condition and mode, then the preferences on choices that have no right answer."""
    verdict_rows = [
        row | {str(verdict): get_nested(metrics, "verdicts", verdict) for verdict in Verdict}
        for row, metrics in _iterate_conditions(runs, "verdicts")
    ]
    preference_rows = [
        row | {name: get_nested(metrics, "preference", name) for name in grids.INPUTS} | {"gap": metrics.get("gap")}
        for row, metrics in _iterate_conditions(runs, "preference")
    ]
    return [
        *_build_tables(runs, "Share of each verdict (%) when the inputs conflict.", verdict_rows),
        *_build_tables(runs, "Share of replies (%) that chose each modality's option.", preference_rows),
    ]


def pivot_tasks(table: Table) -> Table:
    """For print: a table of accuracy alone gets a column for each task. Any other table is returned as it is."""
    if list(table.rows[0])[-1] != "accuracy":
        return table
    rows: dict[tuple[str, str], Row] = {}
    for row in table.rows:
        sizes = [other["n"] for other in table.rows if other["task"] == row["task"]]
        column = f"{row['task']} (n={min(sizes):,}{f' to {max(sizes):,}' * (max(sizes) > min(sizes))})"
        keys = {name: row[name] for name in ("run", "mode", "control")}
        rows.setdefault((row["run"], row["mode"]), keys)[column] = row["accuracy"]
    return Table(table.caption, list(rows.values()), ["run"])


def _iterate_conditions(runs: Sequence[Run], metric: str) -> Iterator[tuple[Row, Json]]:
    for run in runs:
        for task in grids.find_tasks_with(run.modes, metric):
            conditions = grids.list_breakdowns(run.modes, task).get("condition", [])
            for condition in conditions:
                scope = {"task": task, "condition": condition}
                yield from _iterate_modes(run, scope, task, "by", "condition", condition)
            sizes = [grids.format_sample_count(run.modes, task, "by", "condition", each) for each in conditions]
            if sizes != [grids.format_sample_count(run.modes, task)]:
                yield from _iterate_modes(run, {"task": task, "condition": ALL_CONDITIONS}, task)


def _iterate_modes(run: Run, scope: Row, *path: str) -> Iterator[tuple[Row, Json]]:
    """Each mode's leading cells, and its metrics at `path` under "tasks"."""
    for name, mode in run.modes.items():
        if metrics := get_nested(mode["tasks"], *path):
            yield {"run": run.name, **scope, "mode": name, "control": mode["control"], "n": metrics["n"]}, metrics


def _build_tables(runs: Sequence[Run], title: str, rows: Sequence[Row]) -> list[Table]:
    """One table, or none if `rows` is empty. The caption has what a reader needs to interpret the values."""
    if not rows:
        return []
    runs = [run for run in runs if any(row["run"] == run.name for row in rows)]
    sentences = [title]
    for key in ("model", "data"):
        if len(values := {run.about[key] for run in runs}) == 1:
            sentences.append(f"{key.capitalize()}: {values.pop()}.")
    if len({run.about.get("data_fingerprint") for run in runs}) > 1:
        sentences.append("The runs did not use the same samples.")
    sentences += [prose.describe_intervals(run.modes) for run in runs]
    if failure_count := sum(len(get_nested(run.results, "failures") or ()) for run in runs):
        sentences.append(f"Failed samples, which are excluded: {failure_count:,}.")
    sentences += [prose.TEST_BED for run in runs if prose.is_pocket(run.about)]
    group_columns = [name for name in ("run", "task", "condition") if name in rows[0]]
    return [Table(" ".join(dict.fromkeys(sentences)), rows, group_columns)]
