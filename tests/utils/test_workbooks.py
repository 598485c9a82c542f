import datetime

import openpyxl
import pytest
from openpyxl.drawing.image import Image

from omnisteer.errors import OmnisteerError
from omnisteer.utils import workbooks
from omnisteer.utils.tables import read_rows
from tests.labelled_media import write_file

TABLE = [["id", "question"], [1.0, "Which?"], [2, "Why?"]]
EXPECTED = [{"id": "1", "question": "Which?"}, {"id": "2", "question": "Why?"}]


def build_workbook(**worksheets):
    workbook = openpyxl.Workbook()
    for title, rows in worksheets.items():
        worksheet = workbook.create_sheet(title)
        for row in rows:
            worksheet.append(row)
    return workbook


@pytest.fixture
def read_workbook(tmp_path):
    def read(workbook, required=("question",)):
        workbook.save(tmp_path / "table.xlsx")
        return read_rows(tmp_path / "table.xlsx", required)

    return read


def test_title_blank_rows_and_other_sheets_are_skipped(read_workbook):
    rows = [["Study 1", "March"], [], *([None, *row] for row in TABLE[:2]), [], [None, *TABLE[2]]]
    actual = read_workbook(build_workbook(Notes=[["Read me", "first"]], Data=rows))
    assert list(map(dict, actual)) == EXPECTED
    assert actual[1].location.endswith("table.xlsx, sheet 'Data', row 6")


def test_ambiguous_sheets_are_named_until_one_is_hidden(read_workbook):
    workbook = build_workbook(Draft=TABLE[:2], Final=TABLE)
    with pytest.raises(OmnisteerError, match="each of the sheets 'Draft', 'Final'"):
        read_workbook(workbook)
    with pytest.raises(OmnisteerError, match="none of the sheets 'Draft', 'Final' has the columns 'verdict'"):
        read_workbook(workbook, ["verdict"])
    workbook["Draft"].sheet_state = "hidden"
    assert list(map(dict, read_workbook(workbook))) == EXPECTED


@pytest.mark.parametrize(
    ("value", "number_format", "expected"),
    [
        (0.1 + 0.2, "General", "0.3"),
        (0.07, "0%", "7%"),
        (7, "000", "007"),
        (123456789012, "General", "123456789012"),
        (False, "General", "False"),
        (datetime.date(2024, 1, 2), "yyyy-mm-dd", "2024-01-02"),
    ],
)
def test_values_are_read_as_typed(read_workbook, value, number_format, expected):
    workbook = build_workbook(Data=[["id", "question"], [value, "Which?"]])
    workbook["Data"]["A2"].number_format = number_format
    assert read_workbook(workbook)[0]["id"] == expected


def test_merged_cell_applies_to_each_row(read_workbook):
    workbook = build_workbook(Data=[["audio", "question"], ["a.wav", "Which?"], [None, "Why?"]])
    workbook["Data"].merge_cells("A2:A3")
    assert [row["audio"] for row in read_workbook(workbook)] == ["a.wav", "a.wav"]


def test_formula_without_a_stored_result_is_rejected(read_workbook):
    with pytest.raises(OmnisteerError, match="cell A2: the formula has no stored result"):
        read_workbook(build_workbook(Data=[["audio", "question"], ['=B2&".wav"', "Which?"]]))


def test_image_pasted_into_a_row_is_rejected(read_workbook, tmp_path):
    def insert_image(anchor):
        workbook = build_workbook(Data=[["Study 1"], *TABLE])
        workbook["Data"].add_image(Image(write_file(tmp_path / "dog.png")), anchor)
        return workbook

    assert list(map(dict, read_workbook(insert_image("C1")))) == EXPECTED
    with pytest.raises(OmnisteerError, match="row 3: a pasted image"):
        read_workbook(insert_image("C3"))


def test_oversized_workbook_is_rejected(read_workbook, monkeypatch):
    monkeypatch.setattr(workbooks, "MAX_WORKBOOK_BYTES", 100)
    with pytest.raises(OmnisteerError, match="over the limit"):
        read_workbook(build_workbook(Data=TABLE))
