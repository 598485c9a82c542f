"""A public benchmark's files, in a local directory or downloaded from the Hugging Face hub."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from string import ascii_uppercase

from omnisteer.bench.sources.archives import extract_archive, find_archives, is_archive
from omnisteer.bench.sources.cells import is_same_text, parse_list_cell, strip_option_letters
from omnisteer.bench.sources.files import find_path_ignoring_case, join_relative_path
from omnisteer.bench.tasks import Recipe
from omnisteer.errors import OmnisteerError
from omnisteer.utils.tables import Row, iter_rows


@dataclass
class Release:
    """The files and settings that a benchmark's loader reads. Archives are extracted only if a file is missing."""

    origin: str  # The path or hub id, as the user gave it.
    directory: Path
    columns: dict[str, str]  # Maps the column names that the loader expects to those in the file.
    recipe: Recipe
    absent: dict[str, str] = field(default_factory=dict)  # What the loader skipped, with the reason.

    def find_tables(self, *patterns: str) -> list[Path]:
        """Return the files that match the first of the glob `patterns` that has any match."""
        for pattern in patterns:
            if paths := sorted(self.directory.glob(pattern)):
                return paths
        for pattern in patterns:
            if paths := sorted({path for _, root in self._archive_roots for path in root.glob(pattern)}):
                return paths
        raise OmnisteerError(f"{self.origin} has no {' or '.join(patterns)}. Pass the directory that holds it.")

    def read_rows(self, *tables: Path) -> Iterator[Row]:
        """Yield the rows of `tables`, with the column mapping applied."""
        for table in tables:
            for row in iter_rows(table):
                for name in self.columns.values():
                    if name not in row:
                        row.require_text(name)  # Raises an error that lists the columns.
                yield row.replace_cells({expected: row[name] for expected, name in self.columns.items()})

    def find_media(self, *relative_paths: str) -> str:
        """Return the first of `relative_paths` that exists, or else the first, for the media check to report."""
        paths = map(find_path_ignoring_case, self._iter_candidates(relative_paths))
        return str(next(filter(None, paths), join_relative_path(self.directory, relative_paths[0])))

    def get_relative_path(self, path: Path) -> Path:
        """Return `path` relative to the release. An extracted file's path starts with that of its archive."""
        if path.is_relative_to(self.directory):
            return path.relative_to(self.directory)
        return next(archive / path.relative_to(root) for archive, root in self._archive_roots if root in path.parents)

    def _iter_candidates(self, relative_paths: Sequence[str]) -> Iterator[Path]:
        paths = [join_relative_path(self.directory, relative_path) for relative_path in relative_paths]
        yield from paths
        for archive, root in self._archive_roots:
            for path in paths:
                components = path.relative_to(self.directory).parts
                for index, component in enumerate(components):
                    yield root.joinpath(*components[index:])
                    # "videos/1.mp4" may be the member "1.mp4" of "videos/part1.zip" or "videos_1.zip".
                    if component.casefold() not in str(archive).casefold():
                        break

    @cached_property
    def _archive_roots(self) -> list[tuple[Path, Path]]:
        """Each directory of extracted files, after its archive's relative path."""
        archives = find_archives(self.directory)
        return [
            (archive.relative_to(self.directory), root) for archive in archives for root in extract_archive(archive)
        ]


def resolve_origin(origin: str) -> Path:
    """Return the directory for `origin`: a local directory, a local archive, or a hub dataset id to download."""
    path = Path(origin).expanduser()
    if path.is_dir():
        return path.absolute()
    if is_archive(path):
        return extract_archive(path)[-1]
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", origin) or path.parent.is_dir():
        raise OmnisteerError(
            f"{origin} is not a directory, an archive, or a hub id such as owner/name. Check the path."
        )
    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(origin, repo_type="dataset"))
    except Exception as error:  # The hub client raises its own errors, its HTTP library's and the system's.
        raise OmnisteerError(
            f"{origin} is not a local directory, and could not be fetched from the hub ({error}). "
            "Download the dataset, and pass its directory."
        ) from error


def read_options(row: Row, column: str) -> tuple[str, ...]:
    """Return the options in `row[column]`, without letters. The cell is a list, or one text such as "A. one B. two"."""
    options = parse_list_cell(row, column)
    if len(options) == 1:
        options = re.split(r"\s+(?=[B-D]\. )", options[0])
    if len(options) < 2:
        row.require_text(column)
        raise row.build_error(f"{column!r} holds no list of options.")
    return strip_option_letters(options)


def parse_answer_letter(row: Row, column: str, options: Sequence[str]) -> int:
    """Return the index of the option in `options` whose letter is in `row[column]`."""
    letters, letter = list(ascii_uppercase[: len(options)]), row.require_text(column).upper().rstrip(".")
    if letter not in letters:
        raise row.build_error(f"the answer {letter[:60]!r} is not one of {', '.join(letters)}. Correct it.")
    return letters.index(letter)


def parse_answer_text(row: Row, column: str, options: Sequence[str]) -> int:
    """Return the index of the option in `options` whose text is in `row[column]`."""
    answer = row.require_text(column)
    if answer in options:
        return options.index(answer)
    for index, (letter, option) in enumerate(zip(ascii_uppercase, options, strict=False)):
        if is_same_text(option, answer) or is_same_text(f"{letter}. {option}", answer):
            return index
    raise row.build_error(f"the answer {answer[:60]!r} is none of its options. Correct it.")
