import csv
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omnisteer.errors import OmnisteerError
from omnisteer.utils import tables
from omnisteer.utils.tables import read_rows

RECORDS = [{"id": "007", "question": "Café, or tea?"}, {"id": "8", "question": 'Say "hi";\nthen stop'}]
CLEAN = 'id,question\n007,"Café, or tea?"\n8,"Say ""hi"";\nthen stop"\n'
LINES = "\n".join(map(json.dumps, RECORDS))


def write_table_file(tmp_path, name, content):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("required", [(), ("id", "question")])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", CLEAN),
        ("bom.CSV", CLEAN.encode("utf-8-sig")),
        ("wide.txt", CLEAN.encode("utf-16")),
        ("windows.csv", CLEAN.replace("\n", "\r\n")),
        ("decomposed.csv", CLEAN.replace("é, ", "e\u0301,\xa0")),
        ("mac.csv", CLEAN.replace("\n", "\r")),
        ("semi.csv", 'id;question\n007;Café, or tea?\n8;"Say ""hi"";\nthen stop"'),
        ("tabs.tsv", 'id\tquestion\n007\tCafé, or tea?\n8\t"Say ""hi"";\nthen stop"'),
        ("case.csv", CLEAN.replace("id,question", " ID , Question ")),
        ("title.csv", "My questions\n\n" + CLEAN),
        ("padded-title.csv", "My questions,\n,\n" + CLEAN + ",\n\n"),
        ("hint.csv", "sep=,\n" + CLEAN),
        ("joined.csv", CLEAN.replace("\n8,", "\nid,question\n8,")),
        ("list.json", json.dumps(RECORDS, indent=2).encode("utf-16")),
        ("wrapped.json", json.dumps({"version": 1, "data": RECORDS})),
        ("keyed.json", json.dumps({record["id"]: record for record in RECORDS})),
        ("lines.jsonl", "\ufeff" + LINES.replace("}\n", "}\r\n\r\n")),
        ("lines.json", LINES),
    ],
)
def test_read_rows_accepts_format_variants(tmp_path, name, content, required):
    rows = read_rows(write_table_file(tmp_path, name, content), required)
    assert [{"id": row["id"], "question": row["QUESTION"]} for row in rows] == RECORDS


def test_parquet_preserves_types_and_text_normalizes_them(tmp_path):
    records = [{"Task Type": 2.0, "options": ["a", "b"]}, {"Task Type": float("nan"), "options": None}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    first, second = read_rows(tmp_path / "a.parquet", ["task_type"])
    assert (first.get_text("task_type"), first["options"], second.get_text("task_type")) == ("2", ["a", "b"], "")
    with pytest.raises(OmnisteerError, match="a.parquet, row 2: 'task type' is empty"):
        second.require_text("task type")


def test_row_number_is_the_source_line(tmp_path):
    rows = read_rows(write_table_file(tmp_path, "a.csv", "Title, with a comma\n\n" + CLEAN + "\n9,Last\n"), ["id"])
    assert [row.number for row in rows] == [4, 5, 8]
    assert [row.number for row in read_rows(write_table_file(tmp_path, "a.jsonl", "\n" + LINES))] == [2, 3]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CLEAN.encode("cp1252"), "line 2: the text is not UTF-8"),
        ("a.csv", "id,query\n1,x\n", "line 1: there is no column 'question'. Found: 'id', 'query'"),
        ("a.csv", "id,question\n1,tea, or not\n", "line 2: it has 3 cells"),
        ("a.csv", "id,question,\n1,tea, or not\n", "line 2: it has 3 cells"),
        ("a.csv", 'id,question\n1,"open\n2,x\n', "line 2: .*quotes"),
        ("a.csv", "id,question,Question\n1,x,y\n", "line 1: two columns"),
        ("a.jsonl", LINES[:-9], "line 2, column .*not valid JSON"),
        ("a.jsonl", LINES + '\n{"id": 3}', "line 3: there is no column 'question'"),
        ("a.json", '[{"id": 1, "id": 2}]', "'id' twice"),
        ("a.json", "[1]", "row 1: a row must be an object"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.parquet", "not parquet", "cannot be read as Parquet"),
        ("a.xlsx", "PK", "cannot be read as an Excel workbook"),
        ("a.numbers", "PK", "Save it as CSV"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_file_error_names_location_and_cause(tmp_path, name, content, message):
    with pytest.raises(OmnisteerError, match=f"{name}.*{message}"):
        read_rows(write_table_file(tmp_path, name, content), ["id", "question"])


def test_oversized_file_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_TEXT_BYTES", 10)
    with pytest.raises(OmnisteerError, match="over the limit"):
        read_rows(write_table_file(tmp_path, "a.csv", CLEAN))


@settings(derandomize=True, deadline=None, max_examples=100)
@given(
    st.lists(st.tuples(*[st.text("ab,;\t|\"\n é'", max_size=8).map(lambda text: f"x{text}x")] * 2), max_size=5),
    st.sampled_from(",;\t|"),
)
def test_csv_writer_output_round_trips(tmp_path_factory, cells, delimiter):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([("one", "two"), *cells])
    assert [(row["one"], row["two"]) for row in read_rows(path, ["one"])] == cells


def test_csv_cell_of_200_000_characters_is_read(tmp_path):
    text = "word, " * 40_000 + "end"
    rows = read_rows(write_table_file(tmp_path, "a.csv", f'id,question\n1,"{text}"\n2,short\n'), ["question"])
    assert [row["question"] for row in rows] == [text, "short"]
