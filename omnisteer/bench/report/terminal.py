"""The tables that the commands print. All text goes in as `Text`, so that none of it is read as markup."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.table import Table
from rich.text import Text

from omnisteer.bench.report import grids, headline, prose
from omnisteer.bench.report.grids import Cell, Grid, Json, Row
from omnisteer.utils.text import escape_control_characters

_STYLES = {"helped": "bold green", "hurt": "bold red", "not significant": "dim"}
_MAX_NAME_WIDTH = 28
_GUTTER = 2
_MAX_CAVEATS = 12


def build_summary(results: Json) -> RenderableType:
    """The main metrics of results.json, and what each mode did."""
    modes = results["modes"]
    tables: list[Grid] = []
    for task in grids.find_bias_tasks(modes):
        tables += grids.build_bias_grids(modes, task) + grids.build_position_grids(modes, task)
    tables += grids.build_accuracy_grids(modes)
    for task in grids.find_tasks_with(modes, "sensitivity"):
        tables += grids.build_cms_grids(modes, task) or grids.build_omission_grids(modes, task)
    tables += grids.build_long_reply_grids(modes) + grids.build_cost_grids(results)

    conclusions = Table.grid(padding=(0, _GUTTER))
    conclusions.add_column(overflow="fold", max_width=_MAX_NAME_WIDTH)
    conclusions.add_column(no_wrap=True)
    conclusions.add_column(overflow="fold")
    for name, mode in modes.items():
        if conclusion := mode.get("conclusion"):
            word = grids.format_outcome(conclusion["outcome"])
            outcome = _build_text(word, _STYLES[word])
            conclusions.add_row(
                _format_name(name, mode["control"]), outcome, _build_text(headline.describe_changes(modes, name))
            )

    caveats = prose.list_caveats(results)
    if len(caveats) > _MAX_CAVEATS:
        caveats[_MAX_CAVEATS:] = [f"The report has {len(caveats) - _MAX_CAVEATS} more notes."]
    key = prose.describe_intervals(modes) + " † marks a control." * any(mode["control"] for mode in modes.values())
    return Group(
        _format_heading(results["run"], results["samples"]),
        *map(_FittedGrid, tables),
        _build_text(key, "dim"),
        *map(_build_text, caveats),
        "",
        _build_text(f"{headline.describe_bias(modes)[0]} {headline.describe_outcomes(modes)}".strip(), "bold"),
        conclusions,
        *_format_test_bed_notice(results["run"]),
    )


def probe_table(probes: Json) -> RenderableType:
    """The last layer's metrics from probes.json, and the first layer at which each probe beats chance."""
    tables, skipped = [], []
    for mode, conditions in probes["modes"].items():
        rows = []
        for condition, targets in conditions.items():
            for modality, probe in targets.items():
                if probe["skipped"]:
                    skipped.append(f"No probe for {mode}, {condition}, {modality}: {probe['skipped']}.")
                    continue
                first = prose.find_first_decodable_layer(probe)
                last = [grids.format_cell(probe[curve][-1]) for curve in ("accuracy", "control")]
                rows.append(Row(f"{condition}: {modality}", False, [*last, Cell(str(first or "none"), "")]))
        title = f"{mode}: balanced accuracy, %, at reading which input the reply follows"
        tables += [Grid(title, ["last layer", "shuffled labels", "above chance from"], rows)] if rows else []
    return Group(
        _format_heading(probes["run"], probes["samples"]),
        *map(_FittedGrid, tables + grids.build_geometry_grids(probes["geometry"])),
        *(_build_text(line, "dim") for line in skipped + probes["notes"]),
        *_format_test_bed_notice(probes["run"]),
    )


@dataclass(frozen=True)
class _FittedGrid:
    """A grid as one table, or as several if its columns would not fit side by side."""

    grid: Grid

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        names = [_format_name(row.name, row.control) for row in self.grid.rows]
        columns = [
            [_build_text(title), *(_format_cell(row.cells[index]) for row in self.grid.rows)]
            for index, title in enumerate(self.grid.columns)
        ]
        pinned, unpinned = columns[: self.grid.pinned], columns[self.grid.pinned :]
        name_width = min(_measure_width(names), _MAX_NAME_WIDTH)
        for count in range(1, len(unpinned) + 2):
            columns_per_table = math.ceil(len(unpinned) / count) or 1
            parts = [
                pinned + unpinned[start : start + columns_per_table]
                for start in range(0, len(unpinned) or 1, columns_per_table)
            ]
            if all(
                name_width + sum(_measure_width(column) + _GUTTER for column in part) <= options.max_width
                for part in parts
            ):
                break
        yield _build_text(self.grid.title, "bold")
        for visible_columns in parts:
            part = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False, header_style="")
            part.add_column(overflow="fold", max_width=name_width)
            for column in visible_columns:
                part.add_column(column[0], overflow="fold")
            for line, name in enumerate(names, start=1):
                part.add_row(name, *(column[line] for column in visible_columns))
            yield part
            yield ""


def _build_text(content: str, style: str = "") -> Text:
    return Text(escape_control_characters(content), style)


def _format_name(name: str, control: bool) -> Text:
    return _build_text(f"{name}†" if control else name)


def _format_cell(cell: Cell | None) -> Text:
    if cell is None:
        return Text("-", "dim")
    text = Text.assemble(cell.value, (f" {cell.interval}".rstrip(), "dim"))
    return text.append(f"\n{cell.change} {cell.outcome}", _STYLES[cell.outcome]) if cell.outcome else text


def _measure_width(texts: Sequence[Text]) -> int:
    return max(line.cell_len for text in texts for line in text.split(allow_blank=True))


def _format_heading(run: Json, samples: int) -> Text:
    return _build_text(f"{run['model']} on {run['data']}: {samples:,} samples, seed {run['seed']}\n")


def _format_test_bed_notice(run: Json) -> list[Text]:
    return [Text(prose.TEST_BED, "yellow")] if prose.is_pocket(run) else []
