import csv
import json
from pathlib import Path

import openpyxl
import pillow_heif
import pytest
from PIL import Image

from omnisteer.bench.samples import Part, Sample
from omnisteer.bench.sources import load_samples
from omnisteer.errors import OmnisteerError
from tests.labelled_media import write_file, write_media_directory
from tests.media_files import write_video

CLEAN = """id,question,image,audio,options,answer,domain
q1,Which is it?,media/dog.png,media/bark.wav,dog|A cat|cow,A,animal
q2,"And this, then?",media/cat.png,,dog|A cat|cow,C,animal
"""


@pytest.fixture
def load(tmp_path):
    for name in ("dog.png", "cat.png", "bark.wav"):
        write_file(tmp_path / "media" / name)

    def load(text, name="table.csv", **options):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return load_samples(tmp_path / name, **options)

    return load


def test_table_rows_become_samples(load, tmp_path):
    parts = (Part("image", str(tmp_path / "media/dog.png")), Part("audio", str(tmp_path / "media/bark.wav")))
    options, tags = ("dog", "A cat", "cow"), {"domain": ("animal",)}
    first, second = load(CLEAN).samples
    assert first == Sample("q1", "choice", parts, "Which is it?", "sample q1", {}, options, 0, tags)
    assert (second.question, second.answer, len(second.parts)) == ("And this, then?", 2, 1)


@pytest.mark.parametrize(
    "changes",
    [
        {"media/": "media\\"},
        {"media/": "C:\\Users\\me\\study\\media\\"},
        {"media/dog.png": "./Media/DOG.PNG"},
        {"id,question,image,audio,options": "Study 1\n\nID,Question,Image Path,audio_file,Choices"},
        {",A,": ",a.,", ",C,": ",(C) cow,"},
        {",A,": ",Dog,", ",C,": ",cow.,"},
        {",A,": ",0,", ",C,": ",2,"},
        {",A,": ",1.0,", ",C,": ",3.0,"},
        {",A,": ",dog,", ",C,": ",3,"},
        {"dog|A cat|cow": "A. dog | B. A cat | C. cow"},
        {"dog|A cat|cow": '"dog\nA cat\ncow"'},
        {"dog|A cat|cow": "\"['dog', 'A cat', 'cow']\""},
        {"dog|A cat|cow": '"[""dog"", ""A cat"", ""cow""]"'},
        {"options": "A,B,C,D", "dog|A cat|cow": "dog,A cat,cow,"},
        {"options": "Option 1,Option 2,Option 3", "dog|A cat|cow": "dog,A cat,cow"},
        {"is it": "is\xa0it", "C,animal": "C,Animal."},
    ],
    ids=str,
)
def test_table_variants_give_the_same_fingerprint(load, changes):
    text = CLEAN
    for old, new in changes.items():
        text = text.replace(old, new)
    assert load(text).fingerprint == load(CLEAN).fingerprint


def test_decomposed_file_name_is_found(load, tmp_path):
    expected = load(CLEAN).fingerprint
    (tmp_path / "media/dog.png").rename(tmp_path / "media/cafe\u0301.png")
    assert load(CLEAN.replace("dog.png", "café.png")).fingerprint == expected


def test_column_mapping_assigns_roles(load):
    text = CLEAN.replace("question,image,audio,options,answer", "text,pic,snd,x,y,z,gold").replace("|", ",")
    columns = {"question": "text", "image": "pic", "audio": "snd", "options": ["x", "y", "z"], "answer": "gold"}
    assert load(text, columns=columns).fingerprint == load(CLEAN).fingerprint
    with pytest.raises(OmnisteerError, match="no column 'nope'. Found: 'id', 'text'"):
        load(text, columns=columns | {"group": "nope"})
    with pytest.raises(OmnisteerError, match="cannot be mapped to 'picture'"):
        load(text, columns={"picture": "pic"})
    del columns["audio"]
    with pytest.raises(OmnisteerError, match="line 2: 'snd' holds media"):
        load(text, columns=columns)
    assert len(load(text, columns=columns | {"ignore": "snd"}).samples[0].parts) == 1


@pytest.mark.parametrize(
    ("options", "answer", "readings"),
    [("x|y|z", "1", {"answer_index": 1, "answer_number": 0}), ("2|1|0", "0", {"answer_index": 0, "answer_text": 2})]
    + [("B|A|C", "A", {"answer_letter": 0, "answer_text": 1})],
)
def test_ambiguous_answer_requires_an_explicit_form(load, options, answer, readings):
    text = f"question,text,options,answer\nWhich?,Some text.,{options},{answer}"
    with pytest.raises(OmnisteerError, match="line 2: the answer .* could mean option"):
        load(text)
    assert {form: load(text, columns={form: "answer"}).samples[0].answer for form in readings} == readings


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("cat.png", "gone.png", "line 3: .*gone.png does not exist"),
        ("media/cat.png", "media/bark.wav", "line 3: .*bark.wav is damaged or is not an image"),
        ("media/cat.png", "file:///media/cat.png", "line 3: .*is a URL"),
        ("cat.png", "x" * 300, "line 3: .*does not exist"),
        (",C,", ",D,", "line 3: the answer 'D' names none"),
        (",C,", ",C. dog,", "line 3: the answer 'C. dog' names none"),
        (",C,", ",,", "line 3: it has no answer"),
        ("q2", "q1", "line 3: the id 'q1' is also that of .*line 2"),
        ("Which is it?", "", "line 2: 'question' is empty"),
        ("A cat", "", "line 2: option 2 is empty"),
        ("|", " ", "line 2: there is only one option"),
        ("dog|A cat|cow", "['dog' 'A cat' 'cow']", "line 2: 'options' is not a list"),
        ("options", "alternatives", "line 2: it has an answer but no options"),
    ],
)
def test_invalid_row_error_names_the_line(load, old, new, message):
    with pytest.raises(OmnisteerError, match=message):
        load(CLEAN.replace(old, new))


def test_conflict_yes_no_and_video_rows(load, tmp_path):
    write_video(tmp_path / "loud.mp4"), write_video(tmp_path / "silent.mp4", sound=False)
    rows = [
        {"question": "Which?", "image": "media/dog.png", "text": "A cow.", "image_label": "dog", "text_label": "cow"},
        {"question": "Is it loud?", "video": "loud.mp4", "answer": "yes"},
        {"question": "Is it quiet?", "video": "loud.mp4", "answer": "No"},
        {"question": "Is it loud?", "video": "silent.mp4", "answer": "no"},
    ]
    conflict, loud, again, silent = load("\n".join(map(json.dumps, rows)), "table.jsonl").samples
    assert (conflict.task, conflict.labels) == ("conflict", {"image": "dog", "text": "cow"})
    assert (loud.options, loud.answer, again.answer) == (("Yes", "No"), 0, 1)
    assert loud.parts[0].soundtrack and not silent.parts[0].soundtrack
    assert loud.group == again.group != silent.group


def test_dataset_and_parquet_match_csv(load, tmp_path):
    import datasets

    media = tmp_path / "media"
    columns = {
        "id": ["q1", "q2"],
        "question": ["Which is it?", "And this, then?"],
        "image": [{"bytes": (media / name).read_bytes(), "path": name} for name in ("dog.png", "cat.png")],
        "audio": [{"bytes": None, "path": str(media / "bark.wav")}, None],
        "options": [["dog", "A cat", "cow"]] * 2,
        "answer": ["A", "C"],
        "domain": ["animal"] * 2,
    }
    dataset = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
    dataset.to_parquet(tmp_path / "table.parquet")
    expected = load(CLEAN).fingerprint
    assert load_samples(tmp_path / "table.parquet").fingerprint == expected
    dataset = dataset.cast_column("audio", datasets.Audio()).cast_column("answer", datasets.ClassLabel(names=[*"CBA"]))
    assert load_samples(dataset).fingerprint == expected
    assert [sample.id for sample in load_samples(dataset.select([1])).samples] == ["q2"]


def list_parts(suite):
    return [(part.kind, Path(part.value).name) for part in suite.samples[0].parts]


@pytest.mark.parametrize(
    "cells",
    [
        {"images": ["media/dog.png", "media/cat.png"], "audios": ["media/bark.wav"]},
        {"image": '["media/dog.png", "media/cat.png"]', "Audio Files": "['media/bark.wav']"},
        {"image_paths": "media/dog.png; media/cat.png", "audio": "", "audio_path": "media/bark.wav"},
        {"image": "media/dog.png|media/cat.png", "audio": [{"path": "media/bark.wav"}], "videos": []},
        {"image_2": "media/cat.png", "image_1": "media/dog.png", "image_3": None, "audio": "media/bark.wav"},
        {"image": "media/dog.png", "images": ["media/cat.png"], "audio": "media/bark.wav", "audio_file": "bark.wav"},
    ],
    ids=str,
)
def test_every_listed_file_is_read(load, cells):
    suite = load(json.dumps([{"question": "Is it?", "answer": "yes", **cells}]), "table.json")
    assert list_parts(suite) == [("image", "dog.png"), ("image", "cat.png"), ("audio", "bark.wav")]


def test_several_columns_map_to_one_media_type(load):
    text = 'question,left,right,answer\nAlike?,"[""media/dog.png""]",media/cat.png,no'
    assert list_parts(load(text, columns={"image": "right,left"})) == [("image", "cat.png"), ("image", "dog.png")]


@pytest.mark.parametrize(
    "value",
    ["a.aac", "a.AIFF ", "IMG_1.HEIC", "a.wmv", ["a.ogg"], '["a.ogg"]', {"file": "a.ogg", "start": 1}]
    + ['{"file": "a.ogg", "start": 1}', "https://example.com/a.mp3?v=1", {"array": [0.0], "sampling_rate": 8000}],
    ids=str,
)
def test_unmapped_media_column_is_rejected(load, value):
    text = json.dumps([{"question": "Is it?", "answer": "yes", "image": "media/dog.png", "extra": value}])
    with pytest.raises(OmnisteerError, match="row 1: 'extra' holds media"):
        load(text, "table.json")
    assert list_parts(load(text, "table.json", columns={"ignore": "extra"})) == [("image", "dog.png")]


def test_media_in_unnamed_or_shadowed_column_is_rejected(load):
    with pytest.raises(OmnisteerError, match="unnamed 2.* holds media"):
        load("question,,image,answer\nIs it?,media/bark.wav,media/dog.png,yes")
    with pytest.raises(OmnisteerError, match="'image_path' holds media"):
        load("question,photo,image_path,answer\nIs it?,media/cat.png,media/dog.png,yes", columns={"image": "photo"})


def test_sidecar_files_in_a_media_directory_are_skipped(tmp_path):
    directory = write_media_directory(tmp_path / "labelled")
    expected = load_samples(directory).fingerprint
    for name in ("image/0.AAE", "image/IMG_O0001.aae", "image/0.MOV", "image/0.png.xmp", "audio/0.wav.asd"):
        (directory / "animal/dog" / name).write_text("<plist/>")
    assert load_samples(directory).fingerprint == expected
    (directory / "animal/dog/image/alone.MOV").write_text("<plist/>")
    with pytest.raises(OmnisteerError, match="alone.MOV"):
        load_samples(directory)


def test_heic_photo_is_read_from_a_table_and_a_media_directory(load, tmp_path):
    directory = write_media_directory(tmp_path / "labelled")
    for path in list(directory.glob("*/dog/image/*.png")):
        pillow_heif.from_pillow(Image.open(path).convert("RGB")).save(path.with_suffix(".HEIC"))
        path.unlink()
    assert any(path.endswith(".HEIC") for path in load_samples(directory).digests)
    assert list_parts(load("question,image,answer\nIs it?,labelled/animal/dog/image/0.HEIC,yes")) == [
        ("image", "0.HEIC")
    ]


def test_workbook_gives_the_same_suite_as_csv(load, tmp_path):
    workbook = openpyxl.Workbook()
    for cells in (["Study 1"], [], *csv.reader(CLEAN.replace(",A,", ",0,").replace(",C,", ",2,").splitlines())):
        workbook.active.append([float(cell) if cell.isdigit() else cell or None for cell in cells])
    workbook.save(tmp_path / "table.xlsx")
    assert load_samples(tmp_path / "table.xlsx").fingerprint == load(CLEAN).fingerprint
