"""The figures of MSA (arXiv 2608.14655) and Tri-PvP (arXiv 2609.06011), across runs."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from omnisteer.bench.report import charts, prose, tables
from omnisteer.bench.report.grids import INPUTS, OMISSIONS, Json
from omnisteer.bench.report.plotting import COLORS, MARKERS, format_label
from omnisteer.bench.report.rows import Row
from omnisteer.bench.report.runs import Run

_WIDTH = 7.0  # Inches: the text width of a two-column paper.
_FILLS = {"image": "#eda63a", "audio": "#5aa2e6", "text": "#cf8fc0", "no": "#4fbf93", "hallucination": "#b4b4b0"}
_MIN_LABELED_PERCENT = 7


@dataclass(frozen=True)
class Plot:
    """A grid of panels with one legend. `panels` maps a title to the function that draws on its axes."""

    title: str
    panels: Mapping[str, Callable[[Axes], None]]
    column_count: int
    panel_height: float  # Inches.
    legend_height: float = 0.4
    share_y: bool = False

    @property
    def height(self) -> float:
        return self.panel_height * math.ceil(len(self.panels) / self.column_count) + self.legend_height + 0.3


def draw_plots(figure: Figure, plots: Sequence[Plot], runs: Sequence[Run]) -> None:
    """Stack `plots` on `figure`."""
    heights = [plot.height for plot in plots]
    figure.set_size_inches(_WIDTH, sum(heights) + 0.2)
    if any(prose.is_pocket(run.about) for run in runs):
        figure.supxlabel(prose.TEST_BED, fontsize=7, color="#555555")
    subfigures = figure.subfigures(len(plots), height_ratios=heights, squeeze=False)
    for plot, subfigure in zip(plots, subfigures.flat, strict=True):
        column_count = min(plot.column_count, len(plot.panels))
        row_count = math.ceil(len(plot.panels) / column_count)
        grid = list(subfigure.subplots(row_count, column_count, squeeze=False, sharey=plot.share_y).flat)
        for axes in grid[len(plot.panels) :]:
            axes.remove()
        legend: dict[str, Any] = {}
        for axes, (title, draw) in zip(grid, plot.panels.items(), strict=False):
            draw(axes)
            axes.set_title(format_label(title, 90 // column_count))
            if plot.share_y and len(grid) == len(plot.panels):
                axes.label_outer()
            legend |= {label[1:]: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
        subfigure.suptitle(format_label(plot.title, 90))
        if legend:
            labels = [format_label(label, 50) for label in legend]
            legend_columns = max(1, min(4, 100 // (8 + max(map(len, labels)))))
            subfigure.legend(legend.values(), labels, loc="outside lower center", ncols=legend_columns)


def build_verdict_plots(runs: Sequence[Run]) -> list[Plot]:
    """Stacked bars of the verdicts: a panel for each condition, and a bar for each run and mode."""
    plots = []
    for table in tables.build_verdict_tables(runs):
        has_one_task = len({row["task"] for row in table.rows}) == 1
        groups = _group_rows(table.rows, "condition") if has_one_task else _group_rows(table.rows, "task", "condition")
        if len(groups) > 2:
            groups.pop(tables.ALL_CONDITIONS, None)
        bars = _list_series(table.rows, runs)
        names = [name for name in (*charts.VERDICT_NAMES, *INPUTS) if any(_get_percent(r, name) for r in table.rows)]
        panels = {title: partial(_draw_bars, rows, bars, names) for title, rows in groups.items()}
        title = _build_title("Verdicts by condition" if "NO_BIAS" in table.rows[0] else "Preferred modality", runs)
        plots.append(Plot(title, panels, 2, 0.55 + _measure_labels(bars.values()), share_y=True))
    return plots


def build_cms_plots(runs: Sequence[Run]) -> list[Plot]:
    """Accuracy against CMS: a panel for each task and omission, and a point for each run and mode."""
    rows = [row for table in tables.build_accuracy_tables(runs) for row in table.rows if "CMS no audio" in row]
    series = _list_series(rows, runs)
    panels = {
        f"{task}: {omission}": partial(_draw_scatter, task_rows, series, f"CMS {omission}")
        for task, task_rows in _group_rows(rows, "task").items()
        for omission in OMISSIONS.values()
        if any(row[f"CMS {omission}"] for row in task_rows)
    }
    title = _build_title("Accuracy against CMS, with 95% intervals", runs)
    if omitted := [run.name for run in runs if run.results and not any(row["run"] == run.name for row in rows)]:
        title += f" (omitted for lack of CMS or of a control: {'; '.join(omitted)})"
    return [Plot(title, panels, 3, 2.2, 0.2 + _measure_labels(series.values()) / 2)] if panels else []


def build_accuracy_plots(runs: Sequence[Run]) -> list[Plot]:
    """Accuracy with its interval: a panel for each task, and a line for each run and mode."""
    rows = [row for table in tables.build_accuracy_tables(runs) for row in table.rows]
    series = _list_series(rows, runs)
    panels = {task: partial(_draw_intervals, each, series) for task, each in _group_rows(rows, "task").items()}
    title = _build_title("Accuracy, with 95% intervals", runs)
    return [Plot(title, panels, 2, 0.55 + _measure_labels(series.values()), 0, share_y=True)] if panels else []


def build_probe_plots(runs: Sequence[Run]) -> list[Plot]:
    """Balanced accuracy by layer: a panel for each run, mode and condition, and a curve for each modality."""
    panels = {
        f"{run.name + ': ' if runs[1:] else ''}{mode}, {condition}": partial(_draw_curves, targets)
        for run in runs
        for mode, conditions in (run.probes["modes"] if run.probes else {}).items()
        for condition, targets in conditions.items()
        if any(probe["accuracy"] for probe in targets.values())
    }
    return [Plot(_build_title("Layer-wise probes, with 95% intervals", runs), panels, 3, 2.0)] if panels else []


PLOT_BUILDERS = {
    "verdicts": build_verdict_plots,
    "cms": build_cms_plots,
    "accuracy": build_accuracy_plots,
    "probes": build_probe_plots,
}

type _Series = Mapping[tuple[str, str], str]  # From a run and a mode to their label.


def _build_title(title: str, runs: Sequence[Run]) -> str:
    models = {run.about["model"] for run in runs}
    return f"{title}: {models.pop()}" if len(models) == 1 else title


def _list_series(rows: Sequence[Row], runs: Sequence[Run]) -> _Series:
    return {
        (row["run"], row["mode"]): f"{row['run']}: " * (len(runs) > 1) + row["mode"] + " (control)" * row["control"]
        for row in rows
    }


def _group_rows(rows: Sequence[Row], *keys: str) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(": ".join(row[key] for key in keys), []).append(row)
    return groups


def _measure_labels(labels: Iterable[str]) -> float:
    """The height in inches of one evenly spaced line for each label."""
    line_counts = [format_label(label).count("\n") + 1 for label in labels]
    return len(line_counts) * (0.08 + 0.12 * max(line_counts, default=0))


def _get_percent(row: Row, name: str) -> float:
    return 100 * row[name]["value"] if row.get(name) else 0


def _get_errors(metric: Json) -> list[list[float]]:
    return [[100 * max(metric["value"] - metric["low"], 0)], [100 * max(metric["high"] - metric["value"], 0)]]


def _set_series_axis(axes: Axes, rows: Sequence[Row], series: _Series) -> list[int]:
    """Label the y axis with `series`, and return each row's position on it."""
    axes.set_yticks(range(len(series)), map(format_label, series.values()))
    axes.set_ylim(len(series) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    return [list(series).index((row["run"], row["mode"])) for row in rows]


# Every legend label starts with a space, which `draw_plots` strips: matplotlib omits one that starts with "_".


def _draw_bars(rows: Sequence[Row], series: _Series, names: Sequence[str], axes: Axes) -> None:
    positions, starts = _set_series_axis(axes, rows, series), [0.0] * len(rows)
    for name in names:
        label = charts.VERDICT_NAMES.get(name, name)
        fill, *stripes = (_FILLS[word] for word in label.split() if word in _FILLS)
        hatch: dict[str, Any] = {"hatch": "////", "hatchcolor": stripes[0], "hatch_linewidth": 2} if stripes else {}
        widths = [_get_percent(row, name) for row in rows]
        bars = axes.barh(positions, widths, 0.8, starts, facecolor=fill, label=f" {label}", **hatch)
        values = [f"{width:.0f}" if width >= _MIN_LABELED_PERCENT else "" for width in widths]
        axes.bar_label(bars, values, label_type="center", fontsize=7)
        starts = [start + width for start, width in zip(starts, widths, strict=True)]
    axes.set(xlim=(0, 100), xlabel="Share of replies (%)")


def _draw_scatter(rows: Sequence[Row], series: _Series, column: str, axes: Axes) -> None:
    run_names, modes = (list(dict.fromkeys(names)) for names in zip(*series, strict=True))
    for row in rows:
        if row[column] and row["accuracy"]:
            cycle, color_index = divmod(modes.index(row["mode"]), len(COLORS))
            marker_index = run_names.index(row["run"]) + cycle * len(run_names)
            axes.errorbar(
                _get_percent(row, column),
                _get_percent(row, "accuracy"),
                _get_errors(row["accuracy"]),
                _get_errors(row[column]),
                fmt=MARKERS[marker_index % len(MARKERS)],
                color=COLORS[color_index],
                markerfacecolor="white" if row["control"] else None,
                markersize=5,
                elinewidth=0.6,
                label=f" {series[row['run'], row['mode']]}",
            )
    axes.set(xlabel="CMS (×100)", ylabel="Accuracy (%)")


def _draw_intervals(rows: Sequence[Row], series: _Series, axes: Axes) -> None:
    for row, position in zip(rows, _set_series_axis(axes, rows, series), strict=True):
        if metric := row["accuracy"]:
            fill = "white" if row["control"] else None
            axes.errorbar(100 * metric["value"], position, None, _get_errors(metric), "o", color=COLORS[1], mfc=fill)
    axes.set(xlim=(-2, 102), xlabel="Accuracy (%)")


def _draw_curves(targets: Json, axes: Axes) -> None:
    for modality, probe in targets.items():
        if probe["accuracy"]:
            value, low, high = ([100 * each[key] for each in probe["accuracy"]] for key in ("value", "low", "high"))
            axes.fill_between(range(len(value)), low, high, color=_FILLS[modality], alpha=0.2, linewidth=0)
            axes.plot(value, color=_FILLS[modality], label=f" follows {modality}")
            shuffled = [100 * each["value"] for each in probe["control"]]
            axes.plot(shuffled, "--", color="#777777", linewidth=0.6, label=" shuffled labels")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(ylim=(0, 102), xlabel="Layer", ylabel="Balanced accuracy (%)")
