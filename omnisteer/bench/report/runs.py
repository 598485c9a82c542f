"""Reads the runs that a report or an export shows, and labels each by the options in which it differs."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from omnisteer.bench.report.command import format_option_value, get_run_options
from omnisteer.bench.report.grids import Json
from omnisteer.bench.results import RESULTS, Record, parse_versioned, read_records, read_results
from omnisteer.errors import OmnisteerError

PROBES = "probes.json"
type DirectoryPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Run:
    """One run's contents. A directory that holds only probes has no `results`."""

    name: str  # The label. One run alone is labelled by its model.
    results: Json | None
    probes: Json | None
    records: Sequence[Record]
    directory: str = ""  # The last parts of its path.

    @property
    def about(self) -> Json:
        return (self.results or self.probes or {})["run"]

    @property
    def modes(self) -> Json:
        return self.results["modes"] if self.results else {}


def read_runs(directories: DirectoryPath | Iterable[DirectoryPath]) -> list[Run]:
    """Read one run directory or several. A directory that is named twice is read once."""
    directories = [directories] if isinstance(directories, str | os.PathLike) else directories
    paths = list(dict.fromkeys(Path(directory).expanduser().resolve() for directory in directories))
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(paths):
        depth += 1
    return label_runs([read_run(path, Path(*path.parts[-depth:]).as_posix()) for path in paths])


def read_run(path: Path, directory_name: str = "") -> Run:
    """The run in the directory `path`, without a label."""
    probes = None
    if (file := path / PROBES).is_file():
        probes = _validate_keys(parse_versioned(file.read_bytes(), file), file, "geometry")
    if probes and not (path / RESULTS).exists():
        return Run("", None, probes, [], directory_name)
    results = _validate_keys(read_results(path), path / RESULTS, "failures", "absent")
    if probes and probes["run"]["weights"] != results["run"].get("weights"):
        results["notes"].append(f"{PROBES} is of another model ({probes['run']['model']}), and is omitted.")
        probes = None
    return Run("", results, probes, list(read_records(path)), directory_name)


def label_runs(runs: Sequence[Run]) -> list[Run]:
    """Name each run by the options that differ, such as "Qwen/Qwen2.5-Omni-7B, seed=1".

    Runs whose options are equal also get their directory's name, or else their index.
    """
    if not runs:
        raise OmnisteerError("A report needs a run. Name the --out directory of an `omnisteer bench`.")
    options = [get_run_options(run.results or {"run": run.about}) for run in runs]
    keys = dict.fromkeys(key for run_options in options for key in run_options)
    differing = [key for key in keys if any(each.get(key) != options[0].get(key) for each in options)]
    labels = [
        ", ".join(_format_difference(key, each.get(key)) for key in (differing if runs[1:] else ["model"]))
        for each in options
    ]
    names = []
    for index, (run, label) in enumerate(zip(runs, labels, strict=True), start=1):
        is_unique_directory = run.directory and [other.directory for other in runs].count(run.directory) == 1
        suffix = run.directory if is_unique_directory else f"run {index}"
        names.append(label if labels.count(label) == 1 else f"{label} ({suffix})" if label else suffix)
    return [replace(run, name=name) for run, name in zip(runs, names, strict=True)]


def _format_difference(key: str, value: Any) -> str:
    text = "default" if value is None else "+".join(format_option_value(value))
    return text if key in ("model", "data") else f"{key}={text}"


def _validate_keys(stored: dict[str, Any], file: Path, *keys: str) -> dict[str, Any]:
    if missing := [key for key in ("run", "modes", "samples", "notes", *keys) if key not in stored]:
        raise OmnisteerError(f"{file} has no {missing[0]!r}, so omnisteer did not write it. Name a run's directory.")
    return stored
