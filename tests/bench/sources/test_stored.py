import shutil
from dataclasses import replace

import pytest

from omnisteer.bench.sources import load_samples, save_suite
from omnisteer.errors import OmnisteerError
from tests.labelled_media import write_file, write_media_directory


@pytest.fixture
def suite(tmp_path):
    directory = write_media_directory(tmp_path / "media", forms=("image", "audio"))
    rows = [f"{path.relative_to(directory)},{path.parts[-3]}{path.stem},CC0" for path in directory.glob("*/*/*/*")]
    (directory / "CREDITS.csv").write_text("\n".join(["path,group,licence", *rows]))
    return load_samples(directory, instructions=["neutral", "list"])


def test_stored_set_is_self_contained_and_relocatable(suite, tmp_path):
    save_suite(suite, tmp_path / "set")
    shutil.rmtree(tmp_path / "media")
    stored = load_samples((tmp_path / "set").rename(tmp_path / "moved"))
    assert (stored.name, stored.fingerprint, stored.absent) == (suite.name, suite.fingerprint, suite.absent)
    assert [replace(s, parts=()) for s in stored.samples] == [replace(s, parts=()) for s in suite.samples]
    assert stored.split(2)[0].fingerprint == suite.split(2)[0].fingerprint
    assert {credit["licence"] for credit in stored.credits.values()} == {"CC0"}


def test_save_suite_never_overwrites_other_content(suite, tmp_path):
    (tmp_path / "set").mkdir()
    save_suite(suite, tmp_path / "set")
    save_suite(suite, tmp_path / "set")
    for directory in ("set", "media", "media/CREDITS.csv"):
        with pytest.raises(OmnisteerError, match="already holds"):
            save_suite(suite.subset(suite.samples[:5]), tmp_path / directory)
    assert load_samples(tmp_path / "set").fingerprint == suite.fingerprint


def test_failed_save_leaves_no_files(suite, tmp_path):
    shutil.rmtree(tmp_path / "media/animal/dog")
    with pytest.raises(OSError):
        save_suite(suite, tmp_path / "set")
    assert [path.name for path in tmp_path.iterdir()] == ["media"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 1', '"format_version": 2', "format version 2"),
        ('"question"', '"query"', "damaged"),
        ("{", "", "damaged"),
        ("media/00000", "../00000", "is outside"),
    ],
)
def test_corrupt_index_is_rejected(suite, tmp_path, old, new, message):
    index = save_suite(suite, tmp_path / "set") / "suite.json"
    index.write_text(index.read_text().replace(old, new))
    with pytest.raises(OmnisteerError, match=message):
        load_samples(tmp_path / "set")


def test_modified_media_file_is_rejected(suite, tmp_path):
    write_file(save_suite(suite, tmp_path / "set") / "media/00000.png")
    with pytest.raises(OmnisteerError, match="00000.png has changed"):
        load_samples(tmp_path / "set")
