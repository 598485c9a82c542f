"""Writes the report: one HTML file that needs no network."""

import base64
import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from omnisteer.bench.report import charts, grids, headline, prose
from omnisteer.bench.report.browser import build_browser_data
from omnisteer.bench.report.command import format_bench_command
from omnisteer.bench.report.grids import Json
from omnisteer.bench.report.runs import DirectoryPath, Run, read_runs
from omnisteer.bench.results import REPORT, RESULTS
from omnisteer.diagnostics.verdicts import Verdict
from omnisteer.errors import OmnisteerError
from omnisteer.utils.files import write_atomically
from omnisteer.utils.text import escape_control_characters

HTML_SUFFIXES = (".html", ".htm")


def write_report(folders: DirectoryPath | Iterable[DirectoryPath], path: DirectoryPath) -> Path:
    """Write the report of one run directory, or a comparison of several, to `path`, and return that path."""
    path = Path(path).expanduser()
    if path.suffix.lower() not in HTML_SUFFIXES or path.is_dir():
        raise OmnisteerError(f"{path} is not the name of an HTML file. Give one such as report.html.")
    page = render_page(read_runs(folders))
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(page)
    return path


def render_page(runs: Sequence[Run]) -> bytes:
    """The HTML file's content."""
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_escape_control_characters,
    )
    environment.globals.update(
        charts=charts, grids=grids, headline=headline, prose=prose, verdicts=[v.value for v in Verdict]
    )
    script = (Path(__file__).parent / "templates" / "report.js").read_text(encoding="utf-8")
    page = environment.get_template("report.html").render(
        runs=runs,
        compared=_merge_modes(runs),
        controlled=lambda task: _merge_modes(run for run in runs if grids.can_show_cms(run.modes, task)),
        browser=build_browser_data(runs),
        command=format_bench_command,
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return page.encode(errors="backslashreplace")


def report_path(directory: Path) -> Path:
    """The default report path. A directory with only probes uses probes.html, so that `bench` can still write there."""
    return directory / (REPORT if (directory / RESULTS).exists() else "probes.html")


def _merge_modes(runs: Iterable[Run]) -> Json:
    return {f"{run.name}: {name}": mode for run in runs for name, mode in run.modes.items()}


def _escape_control_characters(value: Any) -> Any:
    return escape_control_characters(value) if isinstance(value, str) and not isinstance(value, Markup) else value
