"""Reads CSV, TSV, JSON, JSON Lines, Parquet and Excel files into rows that record their source location."""

import copy
import csv
import io
import json
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from omnisteer.errors import OmnisteerError
from omnisteer.utils.workbooks import read_worksheets

MAX_TEXT_BYTES = 256 * 2**20  # Parquet is read in batches, and has no limit.
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx", ".xlsm")
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_ROWS = 50
_HEADER_SEARCH_CHARS = 100_000

type _Record = tuple[int, list[str]]  # A line or row number, and the cells there.


def normalize_column_name(name: object) -> str:
    """Return the lookup key for the column `name`, which ignores case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", str(name)).casefold()


class Row(Mapping[str, Any]):
    """One record. Lookup is by `normalize_column_name`; iteration yields the names as the file spells them."""

    def __init__(self, cells: Iterable[tuple[str, Any]], source: str, number: int, unit: str = "row") -> None:
        self.number = number  # From 1: the line in a CSV or JSON Lines file, the record in any other.
        self.location = f"{source}, {unit} {number}"
        self._cells: dict[str, tuple[str, Any]] = {}
        for name, value in cells:
            if normalize_column_name(name) in self._cells:
                raise self.build_error(f"two columns are called {name!r}. Rename or remove one.")
            self._cells[normalize_column_name(name)] = (name, value)

    def __getitem__(self, column: str) -> Any:
        return self._cells[normalize_column_name(column)][1]

    def __iter__(self) -> Iterator[str]:
        return (name for name, _ in self._cells.values())

    def __len__(self) -> int:
        return len(self._cells)

    def __repr__(self) -> str:
        return f"Row({self.location}: {dict(self)})"

    def get_text(self, column: str) -> str:
        """Return the cell in `column` as stripped text, which is empty if the cell is blank, null or missing."""
        value = self.get(column)
        if isinstance(value, Mapping | list | bytes):
            raise self.build_error(f"{column!r} should be text, but holds a {type(value).__name__}.")
        return format_cell(value)

    def require_text(self, column: str) -> str:
        """Return the cell in `column` as text. Raise `OmnisteerError` if it is empty or missing."""
        if text := self.get_text(column):
            return text
        if column in self:
            raise self.build_error(f"{column!r} is empty. Fill it in, or remove the row.")
        raise self.build_error(_describe_missing_columns([column], self))

    def replace_cells(self, cells: Mapping[str, Any]) -> Row:
        """Return a copy of this row with `cells` added or replaced."""
        row = copy.copy(self)
        row._cells = self._cells | {normalize_column_name(name): (name, value) for name, value in cells.items()}
        return row

    def build_error(self, cause: str) -> OmnisteerError:
        """Return an `OmnisteerError` that prefixes `cause` with this row's location."""
        return OmnisteerError(f"{self.location}: {cause}")


def format_cell(value: Any) -> str:
    """Return `value` as stripped NFC text, with line endings and non-breaking spaces normalized."""
    if value is None or value != value:  # pandas writes NaN for a blank, and 2.0 for 2 in a column that has one.
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    text = unicodedata.normalize("NFC", str(value))
    return re.sub(r"\r\n?", "\n", text).replace("\xa0", " ").replace("\0", "").strip()


def read_rows(path: str | os.PathLike[str], required: Sequence[str] = ()) -> list[Row]:
    """Return the non-blank rows of the table at `path`.

    `required` names columns that must exist. They also locate a header below a title, and the sheet of a workbook.
    """
    return list(iter_rows(path, required))


def iter_rows(path: str | os.PathLike[str], required: Sequence[str] = ()) -> Iterator[Row]:
    """Yield the rows of `read_rows(path, required)`. A Parquet file is streamed in batches."""
    path = Path(path)
    suffix = path.suffix.lower()
    if not path.is_file():
        raise OmnisteerError(f"{path} {'is not a file' if path.exists() else 'does not exist'}. Check the path.")
    if suffix not in TABLE_SUFFIXES:
        raise OmnisteerError(
            f"{path} has the unsupported table suffix {suffix!r}. Save it as CSV, TSV, JSON, JSONL, Parquet or XLSX."
        )
    if suffix == ".parquet":
        rows = _read_parquet_rows(path)
    elif suffix.startswith(".xls"):
        rows = _read_workbook_rows(path, required)
    elif "json" in suffix:
        rows = _read_json_rows(path)
    else:
        rows = _read_delimited_rows(path, required)
    for row in rows:
        if any(not isinstance(value, str | None) or format_cell(value) for value in row.values()):
            if missing := [column for column in required if column not in row]:
                raise row.build_error(_describe_missing_columns(missing, row))
            yield row


def _describe_missing_columns(missing: Iterable[str], columns: Iterable[str]) -> str:
    names = ", ".join(repr(name[:40]) for name in islice(columns, 40))
    return f"there is no column {' or '.join(map(repr, missing))}. Found: {names}. Rename or map a column, or add it."


def _read_text(path: Path) -> str:
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise OmnisteerError(f"{path} is over the limit of {MAX_TEXT_BYTES >> 20} MB. Split it, or save it as Parquet.")
    content = path.read_bytes()
    try:
        return content.decode(json.detect_encoding(content))  # UTF-8, 16 or 32, with or without a byte-order mark.
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise OmnisteerError(
            f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8 (in Excel, as 'CSV UTF-8')."
        ) from error


def _read_parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            batches = pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=64)
            for number, record in enumerate((record for batch in batches for record in batch.to_pylist()), 1):
                yield Row(record.items(), str(path), number)
    except (pyarrow.ArrowException, OSError) as error:
        raise OmnisteerError(f"{path} cannot be read as Parquet ({error}). Copy or export it again.") from error


def _read_json_rows(path: Path) -> Iterator[Row]:
    """Read a list of objects, one object per line (whatever the suffix), or an object that wraps the records."""
    text = _read_text(path)

    def reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(record := dict(pairs)) < len(pairs):
            duplicate = Counter(name for name, _ in pairs).most_common(1)[0][0]
            raise OmnisteerError(f"{path}, from line {line}: an object has the key {duplicate!r} twice. Remove one.")
        return record

    decoder = json.JSONDecoder(object_pairs_hook=reject_duplicate_keys)
    values, line, start, end, non_space = [], 1, 0, 0, re.compile(r"[^\s\ufeff]")
    while match := non_space.search(text, end):
        line, start = line + text.count("\n", start, match.start()), match.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise OmnisteerError(
                f"{path}, line {error.lineno}, column {error.colno}: this is not valid JSON ({error.msg}). Correct it."
            ) from error
        except RecursionError:
            raise OmnisteerError(f"{path}, line {line}: the JSON is nested too deeply to be a table.") from None
        values.append((line, value))
    unit = "line"
    if len(values) == 1 and (records := _extract_records(values[0][1])) is not None:
        unit, values = "row", list(enumerate(records, 1))
    for number, value in values:
        if not isinstance(value, dict):
            raise OmnisteerError(f'{path}, {unit} {number}: a row must be an object, such as {{"column": "value"}}.')
        yield Row(value.items(), str(path), number, unit)


def _extract_records(document: Any) -> list[Any] | None:
    if not isinstance(document, dict):
        return document if isinstance(document, list) else None
    if all(isinstance(value, dict) for value in document.values()):
        return list(document.values())
    lists = [value for value in document.values() if isinstance(value, list)]
    is_wrapper = len(lists) == 1 and (
        len(document) == 1 or any(normalize_column_name(key) in ("data", "rows") for key in document)
    )
    return lists[0] if is_wrapper else None


def _read_delimited_rows(path: Path, required: Sequence[str]) -> Iterator[Row]:
    text = _read_text(path)
    if not text.strip():
        return
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # Process-wide; 131,072 characters by default.
    headers = {
        delimiter: _find_header(_parse_csv(path, text[:_HEADER_SEARCH_CHARS], delimiter, strict=False), required)
        for delimiter in _DELIMITERS
    }
    delimiter = max(headers, key=lambda candidate: headers[candidate].rank)
    advice = f"Put double quotes around a cell that holds {delimiter!r}."
    records = _parse_csv(path, text, delimiter, strict=True)
    yield from _build_rows(records, headers[delimiter], required, str(path), "line", advice)


def _parse_csv(path: Path, text: str, delimiter: str, *, strict: bool) -> Iterator[_Record]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise OmnisteerError(f"{path}, line {line}: {error}. Check the double quotes in this row.") from error


def _read_workbook_rows(path: Path, required: Sequence[str]) -> Iterator[Row]:
    """Read the only visible worksheet that has the `required` columns."""
    worksheets = {title: records for title, records in read_worksheets(path).items() if records}
    headers = {title: _find_header(records, required, by_width=False) for title, records in worksheets.items()}
    titles = [title for title, header in headers.items() if not header.find_missing(required)]
    if len(titles) > 1:
        raise OmnisteerError(
            f"{path} has a table on each of the sheets {', '.join(map(repr, titles))}. "
            "Hide or delete all but one, or save that sheet as its own file."
        )
    if not titles and len(worksheets) > 1:
        raise OmnisteerError(
            f"{path}: none of the sheets {', '.join(map(repr, worksheets))} has the columns "
            f"{', '.join(map(repr, required))}. Rename or map a column, or add it."
        )
    for title in titles or worksheets:
        source, advice = f"{path}, sheet {title!r}", "Give that column a name, or clear it."
        yield from _build_rows(worksheets[title], headers[title], required, source, "row", advice)


@dataclass(frozen=True)
class _Header:
    rank: tuple[int, ...]  # Compares candidates: the highest is the header.
    number: int
    names: list[str]

    def find_missing(self, required: Sequence[str]) -> list[str]:
        return [name for name in required if normalize_column_name(name) not in map(normalize_column_name, self.names)]


def _find_header(records: Iterable[_Record], required: Sequence[str], *, by_width: bool = True) -> _Header:
    """Return the record that names the most `required` columns, preferring the first with several cells.

    With `by_width`, a record whose cell count is the most common one outranks an earlier record.
    """
    required_keys = set(map(normalize_column_name, required))
    candidates = [
        (number, [format_cell(cell) for cell in cells]) for number, cells in islice(records, _HEADER_SEARCH_ROWS)
    ]
    candidates = [(number, cells) for number, cells in candidates if any(cells)]
    width_counts = Counter(len(cells) for _, cells in candidates)
    headers = []
    for number, cells in candidates:
        match_count = len(required_keys & set(map(normalize_column_name, cells)))
        has_several_cells = sum(map(bool, cells)) > 1
        width_count = width_counts[len(cells)] if has_several_cells and by_width else 0
        headers.append(_Header((match_count, has_several_cells, width_count, -number, len(cells)), number, cells))
    return max(headers, key=lambda header: header.rank, default=_Header((), 1, []))


def _build_rows(
    records: Iterable[_Record], header: _Header, required: Sequence[str], source: str, unit: str, advice: str
) -> Iterator[Row]:
    """Name the cells of the `records` below `header`. `advice` ends the error for a record with too many cells."""
    if missing := header.find_missing(required):
        raise OmnisteerError(f"{source}, {unit} {header.number}: {_describe_missing_columns(missing, header.names)}")
    Row(((name, "") for name in header.names if name), source, header.number, unit)  # Rejects duplicate names.
    column_count = _count_cells(header.names)
    for number, raw_cells in records:
        cells = [format_cell(cell) for cell in raw_cells]
        if number > header.number and any(cells) and cells != header.names:  # Concatenated files repeat the header.
            pairs = list(zip_longest(header.names, cells, fillvalue=""))
            # An unnamed column is usually a pandas index, but it is kept so that its media cannot be overlooked.
            named_cells = (
                (name or f"(unnamed {index})", cell) for index, (name, cell) in enumerate(pairs, 1) if name or cell
            )
            row = Row(named_cells, source, number, unit)
            if any(cells[column_count:]):
                raise row.build_error(
                    f"it has {_count_cells(cells)} cells, but the header has {column_count}. {advice}"
                )
            yield row


def _count_cells(cells: list[str]) -> int:
    return max((position for position, cell in enumerate(cells, 1) if cell), default=0)
