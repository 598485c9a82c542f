"""Reads the worksheets of an Excel workbook as rows of cell text."""

import datetime
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

from omnisteer.errors import OmnisteerError

MAX_WORKBOOK_BYTES = 64 * 2**20  # Of uncompressed XML; openpyxl needs about ten times as much memory.


def read_worksheets(path: Path) -> dict[str, list[tuple[int, list[str]]]]:
    """Return the non-blank rows of each visible worksheet in `path`, as (row number, cells), by worksheet title."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            xml_bytes = sum(entry.file_size for entry in archive.infolist() if entry.filename.endswith(".xml"))
        if xml_bytes > MAX_WORKBOOK_BYTES:
            raise OmnisteerError(
                f"{path} holds {xml_bytes >> 20} MB of cell data, over the limit of {MAX_WORKBOOK_BYTES >> 20} MB. "
                "Save it as CSV."
            )
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # About styles that openpyxl cannot save.
            values, formulas = (openpyxl.load_workbook(path, data_only=data_only) for data_only in (True, False))
    except OmnisteerError:
        raise
    except Exception as error:  # openpyxl propagates the errors of zipfile, the XML parser and its own validators.
        raise OmnisteerError(
            f"{path} cannot be read as an Excel workbook ({error}). Save it again as .xlsx, without a password."
        ) from error
    worksheets = (worksheet for worksheet in values.worksheets if worksheet.sheet_state == "visible")
    return {worksheet.title: _read_cells(path, worksheet, formulas[worksheet.title]) for worksheet in worksheets}


def _read_cells(path: Path, worksheet: Any, formulas: Any) -> list[tuple[int, list[str]]]:
    rows: dict[int, dict[int, str]] = {}
    # iter_rows() would create every cell of the bounding box, which one stray cell can extend to billions.
    for (row_number, column_number), cell in worksheet._cells.items():
        if cell.value is not None:
            rows.setdefault(row_number, {})[column_number] = _format_cell(cell)
        elif cell.data_type == "n" and formulas.cell(row_number, column_number).data_type == "f":
            raise OmnisteerError(
                f"{path}, sheet {worksheet.title!r}, cell {cell.coordinate}: the formula has no stored result. "
                "Open the workbook in a spreadsheet program and save it."
            )
    for image in worksheet._images:  # Beside a row of data it is an input; elsewhere it is a logo.
        if (anchor := getattr(image.anchor, "_from", None)) and len(rows.get(anchor.row + 1, ())) > 1:
            raise OmnisteerError(
                f"{path}, sheet {worksheet.title!r}, row {anchor.row + 1}: a pasted image cannot be read. "
                "Save it as a file and put its path in a cell, or delete it."
            )
    for merged in worksheet.merged_cells.ranges:  # A vertically merged cell applies to each row that it spans.
        if text := rows.get(merged.min_row, {}).get(merged.min_col):
            for row_number in range(merged.min_row + 1, merged.max_row + 1):
                if row_number in rows:
                    rows[row_number][merged.min_col] = text
    return [
        (row_number, [cells.get(column_number, "") for column_number in range(1, max(cells) + 1)])
        for row_number, cells in sorted(rows.items())
    ]


def _format_cell(cell: Any) -> str:
    """Return the value as typed: Excel stores "50%" as 0.5, "007" as a zero-padded 7, and a date as a timestamp."""
    value = cell.value
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if cell.data_type != "n":
        return str(value)
    if re.fullmatch(r"[0#.,]+ ?%", cell.number_format):
        return f"{value * 100:.15g}%"
    width = len(cell.number_format) if re.fullmatch("0+", cell.number_format) else 1
    return f"{value:0{width}.15g}"  # Excel keeps 15 significant digits.
