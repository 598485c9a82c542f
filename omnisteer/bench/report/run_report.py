"""`Report`: one run in Python, and the functions that export several."""

import io
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from rich.console import Console, RenderableType

from omnisteer.bench import run_directory
from omnisteer.bench.report.exports import build_dataframe, export_runs
from omnisteer.bench.report.runs import PROBES, DirectoryPath, Run, label_runs, read_run, read_runs
from omnisteer.bench.report.terminal import build_summary
from omnisteer.bench.results import RESULTS, Record, read_results
from omnisteer.errors import OmnisteerError

if TYPE_CHECKING:
    import pandas

type RunSources = Report | DirectoryPath | Iterable[Report | DirectoryPath]


@dataclass(frozen=True, repr=False)
class Report:
    """`results` is the content of results.json, `records` has every sample and reply, and `probes` is probes.json."""

    results: dict[str, Any]
    records: Sequence[Record] = field(compare=False)
    probes: Any = field(default=None, compare=False)

    @classmethod
    def load(cls, directory: DirectoryPath) -> Self:
        """Read a stored run. No model is loaded."""
        path = Path(directory).expanduser()
        results, run = read_results(path), read_run(path)
        return cls(results, run.records, run.probes)

    def save(self, folder: DirectoryPath) -> Path:
        """Write results.json, replies.jsonl and report.html. A directory that holds other results is refused."""
        from omnisteer.bench.runner import write_run_files  # It imports this package.

        directory = Path(folder).expanduser()
        with run_directory.lock_directory(directory):
            is_same_run = (directory / RESULTS).exists() and read_results(directory) == self.results
            if not is_same_run and run_directory.read_manifest(directory):
                raise OmnisteerError(f"{directory} holds a different run. Nothing was changed. Choose another path.")
            if self.probes and not (directory / PROBES).exists():
                run_directory.write_json(directory / PROBES, self.probes)
            write_run_files(directory, self.results, self.records)
        return directory

    def to_dataframe(self, content: str = "metrics") -> pandas.DataFrame:
        """Return a tidy DataFrame. Shares are fractions.

        Args:
            content: "metrics" (a row for each mode, task and metric), "breakdowns" (the same for each value of each
                tag), "samples" (a row for each sample and mode), "probes" (for each probe and layer) or "cost".
        """
        return to_dataframe(self, content)

    def export(self, path: DirectoryPath, content: str | None = None) -> Path:
        """Write a table (.csv, .md, .tex), a figure (.pdf, .svg) or the report (.html), and return its path.

        Args:
            content: For a table, "accuracy", "verdicts", or a content of `to_dataframe`. For a figure, "verdicts",
                "cms", "accuracy" or "probes". By default, the main tables or figures that the run has data for.
        """
        return export(self, path, content)

    def __rich__(self) -> RenderableType:
        return build_summary(self.results)

    def __repr__(self) -> str:
        return self._render_to_console().export_text()

    def _repr_html_(self) -> str:
        code_format = '<pre style="font-family:monospace;line-height:1.2;overflow-x:auto">{code}</pre>'
        return self._render_to_console().export_html(inline_styles=True, code_format=code_format)

    def _render_to_console(self) -> Console:
        console = Console(file=io.StringIO(), record=True, width=120, force_jupyter=False)
        console.print(self)
        return console


def to_dataframe(runs: RunSources, content: str = "metrics") -> pandas.DataFrame:
    """`Report.to_dataframe` across `runs`: reports or run directories. The "run" column has each one's label."""
    return build_dataframe(_collect_runs(runs), content)


def export(runs: RunSources, path: DirectoryPath, content: str | None = None) -> Path:
    """`Report.export` across `runs`: reports or run directories."""
    return export_runs(_collect_runs(runs), path, content)


def _collect_runs(sources: RunSources) -> list[Run]:
    items = [sources] if isinstance(sources, Report | str | os.PathLike) else list(sources)
    if len(directories := [item for item in items if not isinstance(item, Report)]) == len(items):
        return read_runs(directories)
    return label_runs(
        [
            Run("", item.results, item.probes, item.records) if isinstance(item, Report) else read_runs(item)[0]
            for item in items
        ]
    )
