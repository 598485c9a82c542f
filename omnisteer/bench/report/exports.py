"""Exports runs as a DataFrame, a table or a figure. pandas and matplotlib are imported on first use."""

from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from omnisteer.bench.report import table_formats, tables
from omnisteer.bench.report.grids import NO_CMS
from omnisteer.bench.report.page import HTML_SUFFIXES, render_page
from omnisteer.bench.report.rows import ROW_ITERATORS
from omnisteer.bench.report.runs import DirectoryPath, Run
from omnisteer.errors import OmnisteerError
from omnisteer.utils.files import write_atomically

if TYPE_CHECKING:
    import pandas

_TABLE_RENDERERS = {
    ".csv": table_formats.render_csv,
    ".md": table_formats.render_markdown,
    ".tex": table_formats.render_latex,
}
_TABLE_BUILDERS = {"accuracy": tables.build_accuracy_tables, "verdicts": tables.build_verdict_tables}
_FIGURE_SUFFIXES = (".pdf", ".svg")
_PRINTED_SAMPLE_COLUMNS = (
    *("run", "mode", "id", "question", "image_label", "audio_label", "text_label"),
    *("expected", "reply", "result", "change", "error"),
)
_HINTS = {
    "cms": f"It needs questions that use both vision and audio, and a control. {NO_CMS}",
    "cost": "A run of a served model or of release 0.1.0 does not record it.",
    "probes": "Run `omnisteer probe --out RUN` first.",
    "verdicts": "It needs samples whose inputs conflict.",
    "accuracy": "It needs questions that have a right answer.",
}


def build_dataframe(runs: Sequence[Run], content: str) -> pandas.DataFrame:
    """The tidy rows of `runs`. `content` is a key of `ROW_ITERATORS`."""
    import pandas

    _check_content(str(content), ROW_ITERATORS, "a DataFrame")
    return pandas.DataFrame(
        {
            # Arrow strings cannot hold a lone surrogate.
            name: value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value
            for name, value in row.items()
        }
        for run in runs
        for row in ROW_ITERATORS[content](run)
    )


def export_runs(runs: Sequence[Run], path: DirectoryPath, content: str | None = None) -> Path:
    """Write `runs` to `path`, in the format of its suffix. `Report.export` documents `content`."""
    path = Path(path).expanduser()
    suffix, suffixes = path.suffix.lower(), (*HTML_SUFFIXES, *_TABLE_RENDERERS, *_FIGURE_SUFFIXES)
    if suffix not in suffixes or path.is_dir():
        raise OmnisteerError(f"Cannot export to {path}. Name a file that ends in one of: {', '.join(suffixes)}.")
    if suffix in _FIGURE_SUFFIXES:
        data = _render_figure(runs, suffix, content)
    elif suffix in _TABLE_RENDERERS:
        data = _TABLE_RENDERERS[suffix](_build_tables(runs, suffix, content)).encode()
    elif content is None:
        data = render_page(runs)
    else:
        raise OmnisteerError(f"An HTML report has every section. Omit the content {content!r}, or use another format.")
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(data)
    return path


def _build_tables(runs: Sequence[Run], suffix: str, content: str | None) -> list[tables.Table]:
    _check_content(content, [*_TABLE_BUILDERS, *ROW_ITERATORS], f"a {suffix} table")
    if content and content in ROW_ITERATORS:
        rows = [row for run in runs for row in ROW_ITERATORS[content](run)]
        if content == "samples" and suffix != ".csv":
            rows = [{name: row.get(name) for name in _PRINTED_SAMPLE_COLUMNS} for row in rows]
        return _require_content([tables.Table(f"{content.capitalize()}.", rows)] if rows else [], content)
    if content is None and not any(run.results for run in runs):
        return _build_tables(runs, suffix, "probes")
    names = [content] if content else _TABLE_BUILDERS
    selected = _require_content([table for name in names for table in _TABLE_BUILDERS[name](runs)], content)
    return selected if suffix == ".csv" else list(map(tables.pivot_tasks, selected))


def _render_figure(runs: Sequence[Run], suffix: str, content: str | None) -> bytes:
    from omnisteer.bench.report import figures, plotting

    _check_content(content, figures.PLOT_BUILDERS, "a figure")
    plots = {name: build(runs) for name, build in figures.PLOT_BUILDERS.items() if content in (None, name)}
    if plots.get("cms"):
        plots.pop("accuracy", None)
    selected = _require_content([plot for each in plots.values() for plot in each], content)
    return plotting.render_figure(partial(figures.draw_plots, plots=selected, runs=runs), suffix[1:])


def _check_content(content: str | None, choices: Collection[str], target: str) -> None:
    if content is not None and content not in choices:
        raise OmnisteerError(f"The content of {target} cannot be {content!r}. Choose from: {', '.join(choices)}.")


def _require_content[Item](items: list[Item], content: str | None) -> list[Item]:
    if not items:
        raise OmnisteerError(f"No run has {content or 'metrics'} to export. {_HINTS.get(content or '', '')}".strip())
    return items
