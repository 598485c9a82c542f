"""Lays metrics out as tables, once for both the terminal and the page. Modes are rows, so controls are always there."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Json = Mapping[str, Any]

INPUTS = ("image", "audio", "text")
POSITIONS = ("first", "middle", "last")
OMISSIONS = {"no_vision": "no vision", "no_audio": "no audio", "both_removed": "both removed"}
NO_CMS = "CMS is left out: noise alone raises it, so it needs a control. Add --mode msa_random_subspaces."
_COST_FORMATS = {"forward_tokens": ",", "seconds_per_sample": ".3g"}
_DECIMAL_SAMPLE_COUNT = 400  # From this many samples on, a tenth of a point is worth printing.


@dataclass(frozen=True)
class Cell:
    """One metric as it is printed."""

    value: str
    interval: str
    change: str = ""
    change_interval: str = ""
    outcome: str = ""


@dataclass(frozen=True)
class Row:
    name: str
    control: bool
    cells: Sequence[Cell | None]


@dataclass(frozen=True)
class Grid:
    title: str
    columns: Sequence[str]
    rows: Sequence[Row]
    pinned: int = 0  # This many leading columns are repeated wherever the table is split.


def get_nested(tree: Any, *keys: str) -> Any:
    """The value at a path of keys, or None if the run lacks it."""
    for key in keys:
        tree = (tree or {}).get(key)
    return tree


def get_baseline(modes: Json) -> str:
    """The mode that the others are compared with: the only one without a conclusion."""
    names = [name for name, mode in modes.items() if "conclusion" not in mode]
    return names[0] if len(names) == 1 else "plain"


def format_outcome(outcome: str) -> str:
    """The wording of a stored outcome."""
    return "not significant" if outcome == "not shown" else outcome


def format_cell(metric: Json | None, percent: bool = True) -> Cell | None:
    if metric is None:
        return None
    scale, digits = (100, int(metric["n"] >= _DECIMAL_SAMPLE_COUNT)) if percent else (1, 2)

    def format_number(value: float, sign: str = "") -> str:
        return f"{scale * value:{sign}z.{digits}f}"

    def format_interval(estimate: Json) -> str:
        return f"[{format_number(estimate['low'])}, {format_number(estimate['high'])}]"

    if change := metric.get("change"):
        delta = format_number(change["value"], "+")
        return Cell(
            format_number(metric["value"]),
            format_interval(metric),
            delta,
            format_interval(change),
            format_outcome(change["outcome"]),
        )
    return Cell(format_number(metric["value"]), format_interval(metric))


def build_grids(title: str, modes: Json, columns: Mapping[str, Sequence[str]], pinned: int = 0) -> list[Grid]:
    """One table with a column for each path under a mode's "tasks", or none if the run has no such metric."""
    paths = {name: path for name, path in columns.items() if any(get_nested(m["tasks"], *path) for m in modes.values())}
    rows = [
        Row(
            name,
            mode["control"],
            [format_cell(get_nested(mode["tasks"], *path), "LAD" not in path) for path in paths.values()],
        )
        for name, mode in modes.items()
    ]
    return [Grid(title, list(paths), [row for row in rows if any(row.cells)], pinned)] if paths else []


def find_tasks_with(modes: Json, metric: str) -> dict[str, int]:
    """The tasks that have this metric, with their sizes."""
    return {name: task["n"] for mode in modes.values() for name, task in mode["tasks"].items() if task.get(metric)}


def find_bias_tasks(modes: Json) -> list[str]:
    """The tasks whose inputs disagree, so that a reply follows one of them."""
    return list(find_tasks_with(modes, "followed") | find_tasks_with(modes, "preference"))


def format_sample_count(modes: Json, *path: str) -> str:
    """The number of samples in a task or in one breakdown of it."""
    sizes = {get_nested(mode["tasks"], *path, "n") for mode in modes.values()} - {None}
    return f"{min(sizes):,} to {max(sizes):,}" if len(sizes) > 1 else f"{max(sizes, default=0):,}"


def can_show_cms(modes: Json, task: str) -> bool:
    """CMS is shown only with accuracy and a control beside it."""
    controls = [mode["tasks"] for mode in modes.values() if mode["control"]]
    return any(get_nested(tasks, task, "accuracy") and get_nested(tasks, task, "sensitivity") for tasks in controls)


def build_bias_grids(modes: Json, task: str) -> list[Grid]:
    """Which input replies follow, and how unevenly."""
    shares = "preference" if task in find_tasks_with(modes, "preference") else "followed"
    columns = {name: (task, shares, name) for name in INPUTS} | {"gap": (task, "gap")}
    columns |= {name: (task, "verdicts", name) for name in ("NO_BIAS", "HALLUCINATION")}
    return build_grids(
        f"{task} ({format_sample_count(modes, task)} samples): which input the replies follow, %", modes, columns
    )


def build_position_grids(modes: Json, task: str) -> list[Grid]:
    """Which position replies follow. Empty if the input order does not vary."""
    columns: dict[str, Sequence[str]] = {name: (task, "followed_position", name) for name in POSITIONS}
    return build_grids(
        f"{task}: which position the replies follow, %", modes, columns | {"gap": (task, "position_gap")}
    )


def build_accuracy_grids(modes: Json) -> list[Grid]:
    columns = {
        f"{task} ({format_sample_count(modes, task)})": (task, "accuracy")
        for task in find_tasks_with(modes, "accuracy")
    }
    return build_grids("Accuracy by task (samples), %", modes, columns)


def build_long_reply_grids(modes: Json) -> list[Grid]:
    return [
        grid
        for task in find_tasks_with(modes, "repetition")
        for grid in build_grids(
            f"{task} ({format_sample_count(modes, task)} samples): long replies, %",
            modes,
            {"repeated trigrams": (task, "repetition"), "same as the baseline's": (task, "unchanged")},
        )
    ]


def collect_costs(results: Json) -> dict[str, dict[str, float]]:
    """By mode: its "cost" in results.json, and its time if the run measured that. Modes with neither are omitted."""
    costs = {name: dict(mode.get("cost", {})) for name, mode in results.get("modes", {}).items()}
    seconds = get_nested(results, "timings", "seconds") or {}
    for name in filter(seconds.__contains__, costs):
        costs[name]["seconds_per_sample"] = seconds[name] / results["timings"]["samples"]
        if baseline_seconds := seconds.get(get_baseline(results["modes"])):
            costs[name]["relative_seconds"] = seconds[name] / baseline_seconds
    return {name: cost for name, cost in costs.items() if cost}


def build_cost_grids(results: Json) -> list[Grid]:
    def format_cost(cost: Json, key: str, number_format: str) -> Cell | None:
        ratio = cost.get(f"relative_{key.removesuffix('_per_sample')}")
        return Cell(format(cost[key], number_format), f"×{ratio:.2f}" if ratio else "") if key in cost else None

    costs = collect_costs(results)
    formats = {key: spec for key, spec in _COST_FORMATS.items() if any(key in cost for cost in costs.values())}
    rows = [
        Row(name, results["modes"][name]["control"], [format_cost(cost, *item) for item in formats.items()])
        for name, cost in costs.items()
    ]
    title = "Cost of each mode alone, and its ratio to the baseline's"
    return [Grid(title, [key.replace("_", " ") for key in formats], rows)] if len(rows) > 1 else []


def build_cms_grids(modes: Json, task: str) -> list[Grid]:
    if not can_show_cms(modes, task):
        return []
    columns = {"accuracy": (task, "accuracy"), **_build_omission_columns(task, "CMS")}
    return build_grids(f"{task}: accuracy, %, and CMS ×100 for each omission", modes, columns, pinned=1)


def build_omission_grids(modes: Json, task: str) -> list[Grid]:
    return [
        *build_grids(
            f"{task}: LAD, how far the options' logits turn, 0 to 2", modes, _build_omission_columns(task, "LAD")
        ),
        *build_grids(f"{task}: ARR, % of answers that stay the same", modes, _build_omission_columns(task, "ARR")),
    ]


def build_detail_grids(modes: Json, task: str) -> list[Grid]:
    """Everything about a task's omissions but CMS."""
    shifts = _build_omission_columns(task, "shift") | {"against the best subset": (task, "low_sensitivity", "shift")}
    return [
        *build_omission_grids(modes, task),
        *build_grids(f"{task}: accuracy after each omission, %", modes, _build_omission_columns(task, "accuracy")),
        *build_grids(f"{task}: change in the right option's probability, points", modes, shifts),
    ]


def build_effect_grids(modes: Json, task: str) -> list[Grid]:
    pairs = ("image_vs_audio", "image_vs_text", "audio_vs_text")
    modality = {pair.replace("_vs_", " less "): (task, "modality_effect", pair) for pair in pairs}
    form = {name: (task, "form_effect", name) for name in INPUTS}
    return [
        *build_grids("Effect of the modality, where both inputs have the same form, points", modes, modality),
        *build_grids("Effect of the form: perceptual less propositional, paired by triple, points", modes, form),
    ]


def list_breakdowns(modes: Json, task: str) -> dict[str, list[str]]:
    """Each tag that a task is broken down by, with its values. Condition and order come first."""
    tags: dict[str, dict[str, None]] = {"condition": {}, "order": {}}
    for mode in modes.values():
        for tag, values in (get_nested(mode["tasks"], task, "by") or {}).items():
            tags.setdefault(tag, {}).update(dict.fromkeys(values))
    return {tag: list(values) for tag, values in tags.items() if values}


def build_breakdown_grids(title: str, modes: Json, task: str, tag: str, *metric: str) -> list[Grid]:
    """One metric by a tag's values, which are rows here because there may be many."""
    rows = []
    for value in list_breakdowns(modes, task)[tag]:
        slices = [get_nested(mode["tasks"], task, "by", tag, value) for mode in modes.values()]
        name = f"{value} ({format_sample_count(modes, task, 'by', tag, value)})"
        rows.append(Row(name, False, [format_cell(get_nested(part, *metric)) for part in slices]))
    columns = [f"{name} (control)" if mode["control"] else name for name, mode in modes.items()]
    return [Grid(title, columns, rows)] if any(any(row.cells) for row in rows) else []


def build_geometry_grids(geometry: Json | None) -> list[Grid]:
    if not geometry:
        return []
    energy = [Row(name, False, _format_cells(shares.values())) for name, shares in geometry["energy"].items()]
    modalities, overlap = list(geometry["chance_energy"]), geometry["overlap"]
    return [
        Grid(
            "Energy: % of the head's input that lies in each subspace",
            modalities,
            [*energy, _build_exact_row("random subspace", geometry["chance_energy"].values())],
        ),
        Grid(
            "Overlap between subspaces: mean squared cosine, %",
            [pair.replace("_", ", ") for pair in overlap],
            [
                _build_exact_row("calibrated", overlap.values()),
                _build_exact_row("random subspaces", geometry["chance_overlap"].values()),
            ],
        ),
    ]


def _build_omission_columns(task: str, metric: str) -> dict[str, tuple[str, ...]]:
    return {name: (task, "sensitivity", omission, metric) for omission, name in OMISSIONS.items()}


def _format_cells(metrics: Iterable[Json]) -> list[Cell | None]:
    return [format_cell(metric) for metric in metrics]


def _build_exact_row(name: str, shares: Iterable[float]) -> Row:
    return Row(name, False, [Cell(f"{100 * share:.1f}", "") for share in shares])
