"""Stores a suite with its media in a relocatable directory, and reads it back."""

import json
import os
import shutil
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from omnisteer.bench.samples import Part, Sample
from omnisteer.bench.sources.files import check_all, join_relative_path
from omnisteer.bench.sources.suite import Material, Suite, sample_record
from omnisteer.errors import OmnisteerError
from omnisteer.utils.files import write_atomically

INDEX_FILE_NAME = "suite.json"
FORMAT_VERSION = 1


def save_suite(suite: Suite, folder: str | os.PathLike[str]) -> Path:
    """Copy `suite` into the directory `folder` atomically. Raise `OmnisteerError` if it holds anything else."""
    folder = Path(folder).resolve()
    if not suite.samples:
        raise OmnisteerError(f"{suite.name} has no samples left, so there is nothing to store.")
    if (folder / INDEX_FILE_NAME).is_file() and _read_index(folder).get("fingerprint") == suite.fingerprint:
        read_stored(folder)  # Refuses a copy that has been damaged since.
        return folder
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise OmnisteerError(f"{folder} already holds something other than this set. Choose a new or empty directory.")
    paths = dict.fromkeys(part.value for sample in suite.samples for part in sample.parts if part.kind != "text")
    # Numbered, so that a name gives no label away and copies with different credits stay apart.
    names = {path: f"media/{number:05}{Path(path).suffix.lower()}" for number, path in enumerate(paths)}
    index = {
        "format_version": FORMAT_VERSION,
        "name": suite.name,
        "fingerprint": suite.fingerprint,
        "absent": dict(suite.absent),
        "files": {
            name: {"sha256": suite.digests[path], "credit": dict(suite.credits.get(path, {}))}
            for path, name in names.items()
        },
        "samples": [sample_record(sample, names) for sample in suite.samples],
    }
    # An existing directory may be the working directory, so it is filled, not replaced. The index is renamed last.
    with (
        nullcontext(folder) if folder.exists() else write_atomically(folder) as directory,
        write_atomically(directory / INDEX_FILE_NAME) as index_path,
        write_atomically(directory / "media") as media_directory,
    ):
        media_directory.mkdir()
        for path, name in names.items():
            shutil.copyfile(path, media_directory.parent / name)
        index_path.write_text(json.dumps(index, indent=1) + "\n", encoding="utf-8")
    return folder


def read_stored(directory: Path) -> Material:
    """Return the samples stored in `directory`, after verifying every file's digest."""
    index = _read_index(directory)
    try:
        files = {str(join_relative_path(directory, name)): entry for name, entry in index["files"].items()}
        samples = [_deserialize_sample(record, directory) for record in index["samples"]]
        credits = {path: entry["credit"] for path, entry in files.items() if entry["credit"]}
        digests = check_all((part, "") for sample in samples for part in sample.parts)
        changed_paths = [path for path, digest in digests.items() if digest != files[path]["sha256"]]
        material = Material(index["name"], samples, index["absent"], credits)
    except (KeyError, TypeError, AttributeError) as error:
        raise OmnisteerError(f"{directory / INDEX_FILE_NAME} is damaged ({error!r}). Build the set again.") from error
    if changed_paths:
        raise OmnisteerError(
            f"{changed_paths[0]} has changed since the set was stored. Restore it, or build the set again."
        )
    return material


def _read_index(directory: Path) -> dict:
    try:
        index = json.loads((directory / INDEX_FILE_NAME).read_bytes())
        version = index["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise OmnisteerError(
            f"{directory / INDEX_FILE_NAME} is damaged, or is no stored set. Build the set again."
        ) from error
    if version != FORMAT_VERSION:
        raise OmnisteerError(
            f"{directory / INDEX_FILE_NAME} has format version {version!r}, "
            f"and this omnisteer reads {FORMAT_VERSION}. Upgrade it."
        )
    return index


def _deserialize_sample(record: dict, directory: Path) -> Sample:
    parts = [
        Part(**part if part["kind"] == "text" else part | {"value": str(join_relative_path(directory, part["value"]))})
        for part in record["parts"]
    ]
    tags = {name: tuple(values) for name, values in record["tags"].items()}
    sample = replace(Sample(**record), parts=tuple(parts), options=tuple(record["options"]), tags=tags)
    return replace(sample, references=tuple(sample.references))
