"""Reads the media cells of a user's table: paths, embedded bytes, and lists of either."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from omnisteer.bench.sources.cells import parse_list
from omnisteer.bench.sources.files import cache_bytes, find_path_ignoring_case
from omnisteer.modalities import MEDIA_TYPE_BY_SUFFIX
from omnisteer.utils.tables import Row, format_cell, normalize_column_name

# A delimiter separates paths only after a media suffix, since file names may contain commas and semicolons.
_PATH_DELIMITER = re.compile(
    rf"""({"|".join(map(re.escape, MEDIA_TYPE_BY_SUFFIX))})"? *[,;|]""",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class MediaItem:
    """One file of a cell. `path` may be empty if `content` is embedded."""

    path: str
    content: bytes | None = None


def list_media_items(row: Row, column: str) -> list[MediaItem]:
    """Return the files in `row[column]`, which is one file, a list, a serialized list, or delimited paths."""
    value: Any = row.get(column)
    if isinstance(value, str):
        text = format_cell(value)
        is_serialized = text.startswith(("[", "{")) and text.endswith(("]", "}"))
        value = parse_list(text, row, column) if is_serialized else _PATH_DELIMITER.sub("\\1\n", text).split("\n")
    items = []
    for entry in value if isinstance(value, list | tuple) else [value]:
        content, path = (entry, "") if isinstance(entry, bytes) else (None, entry)
        if isinstance(entry, Mapping) and entry.keys() & {"bytes", "path"}:  # As `datasets` stores media.
            content, path = entry.get("bytes"), entry.get("path")
        if isinstance(path, Mapping | list | tuple) or not isinstance(content, bytes | None):
            raise row.build_error(f"{column!r} must hold paths or file contents, but holds {str(entry)[:60]!r}.")
        items.append(MediaItem(format_cell(path).strip('"'), content))  # Explorer's "Copy as path" adds quotes.
    return [item for item in items if item.path or item.content is not None]


def is_redundant(row: Row, column: str, media_columns: Iterable[str]) -> bool:
    """Return whether `column` is a path column, such as "image_path", that only names the files of `media_columns`."""
    items = [item for media_column in media_columns for item in list_media_items(row, media_column)]
    if not items or not normalize_column_name(column).endswith(("path", "paths", "file", "files")):
        return False
    named_items = list_media_items(row, column)
    return len(named_items) == len(items) and all(
        named.content is None
        and (item.content is not None or PureWindowsPath(named.path).name == PureWindowsPath(item.path).name)
        for named, item in zip(named_items, items, strict=True)
    )


def resolve_media_item(item: MediaItem, directory: Path) -> str:
    """Return the file for `item`: its content written to the cache, or its path relative to `directory`."""
    if item.content is not None:
        return str(cache_bytes(item.content, item.path))
    if "://" in item.path:
        return item.path
    windows_path = PureWindowsPath(item.path)
    candidates = [directory / item.path, directory / windows_path.as_posix()]
    if windows_path.drive:  # The files were copied with the table from another computer, so match the path's tail.
        candidates += [directory.joinpath(*windows_path.parts[start:]) for start in range(1, len(windows_path.parts))]
    return str(next(filter(None, map(find_path_ignoring_case, candidates)), candidates[1]))
