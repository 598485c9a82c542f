"""Reads the cell types that users' tables and public benchmarks share: lists, options, tags and media."""

import ast
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from omnisteer.bench.sources.files import cache_bytes
from omnisteer.utils.tables import Row, format_cell


def parse_list_cell(row: Row, column: str) -> list[str]:
    """Return the items of `row[column]`: a list, its JSON or Python literal, or texts separated by newlines or "|"."""
    value: Any = row.get(column)
    if isinstance(value, str):
        value = parse_list(format_cell(value), row, column)
    if isinstance(value, Mapping):
        if [str(key).upper() for key in sorted(value)] != list(ascii_uppercase[: len(value)]):
            raise row.build_error(f"{column!r} is an object whose keys are not A, B, C and so on. Make it a list.")
        value = [value[key] for key in sorted(value)]
    items = value if isinstance(value, list | tuple) else [value] if format_cell(value) else []
    if any(isinstance(item, Mapping | list | bytes) for item in items):
        raise row.build_error(f"{column!r} should be a list of texts, but holds nested values.")
    return [format_cell(item) for item in items]


def parse_list(text: str, row: Row, column: str) -> Any:
    """Parse `text` as a JSON or Python literal, or split it. `row` and `column` locate it in errors."""
    if not (text.startswith(("[", "{")) and text.endswith(("]", "}"))):
        return re.split(r"\n+" if "\n" in text else r"\|", text) if text else []
    try:
        return json.loads(text)
    except ValueError, RecursionError:
        pass
    try:
        # NumPy prints ['a' 'b'], which Python would read as the one text "ab".
        if not re.search(r"""['"]\s+['"]""", text):
            return ast.literal_eval(text)
    except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
        pass
    raise row.build_error(f'{column!r} is not a list that can be read: {text[:60]!r}. Write it as ["one", "two"].')


def strip_option_letters(options: Iterable[str]) -> tuple[str, ...]:
    """Return `options` without prefixes such as "A. " or "(B) ", if every option has its own. The article "A" stays."""
    options = tuple(options)
    prefixes = [
        re.match(rf"\(?{letter}[.):]\s*(?=\S)", option, re.IGNORECASE)
        for letter, option in zip(ascii_uppercase, options, strict=False)
    ]
    stripped = tuple(option[prefix.end() :] for option, prefix in zip(options, prefixes, strict=False) if prefix)
    return stripped if len(stripped) == len(options) else options


def is_same_text(first: str, second: str) -> bool:
    """Return whether `first` and `second` are equal, ignoring case, spacing and a final period."""
    return first.casefold().rstrip(". ").split() == second.casefold().rstrip(". ").split()


def cache_embedded_media(row: Row, column: str) -> Path | None:
    """Write the bytes in `row[column]` to the cache and return the path, or None if the cell holds no bytes."""
    value = row.get(column)
    content, name = (value.get("bytes"), value.get("path")) if isinstance(value, Mapping) else (value, "")
    return cache_bytes(content, name or "") if isinstance(content, bytes) else None


def get_media_path(row: Row, column: str) -> str:
    """Return the path in `row[column]`, or "" if the cell is empty."""
    value = row.get(column)
    return format_cell(value["path"]) if isinstance(value, Mapping) and "path" in value else row.get_text(column)


def read_tags(row: Row, *columns: str) -> dict[str, tuple[str, ...]]:
    """Return the non-empty values of `columns` in `row`, by column. A list cell gives one tag for each item."""
    tags = {
        column: tuple(parse_list_cell(row, column)) if isinstance(row.get(column), list) else (row.get_text(column),)
        for column in columns
    }
    return {column: values for column, values in tags.items() if any(values)}
