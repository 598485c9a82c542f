import shutil
from collections import Counter
from pathlib import Path

import pytest

from omnisteer.bench.sources import load_samples
from omnisteer.errors import OmnisteerError
from tests.labelled_media import ANIMALS, write_file, write_media_directory


def collect_paths(suite, media_type=None):
    parts = [part for sample in suite.samples for part in sample.parts]
    return {Path(part.value) for part in parts if part.kind != "text" and media_type in (None, part.kind)}


def test_the_bundled_suite_is_small_and_splits_evenly():
    suite = load_samples()
    tasks = Counter(sample.task for sample in suite.samples)
    assert 64 <= tasks["conflict"] < 68 and len(tasks) == 11 and tasks.total() <= 184
    assert len(collect_paths(suite, "image")) <= 70
    assert {"animal: perceptual audio", "environment: perceptual audio"} <= suite.absent.keys()
    for half in suite.split(0):
        assert 80 <= len(half.samples) <= 100
        assert len({sample.task for sample in half.samples}) == 11
        assert len({sample.tags["domain"] for sample in half.samples if sample.task != "document"}) == 3


def test_cards_are_drawn_outside_the_directory_and_speech_is_reported_absent(tmp_path, empty_cache):
    directory = write_media_directory(tmp_path / "media", forms=("image", "audio"))
    before = sorted(directory.rglob("*"))
    suite = load_samples(directory, tasks=["conflict"])
    assert list(suite.absent) == ["animal: propositional audio"]
    assert {sample.tags["image_form"][0] for sample in suite.samples} == {"perceptual", "propositional"}
    assert any(empty_cache in path.parents for path in collect_paths(suite)) and sorted(directory.rglob("*")) == before
    assert "guinea pig" in {sample.labels["image"] for sample in suite.samples}


def test_labels_that_no_card_can_show_still_give_the_perceptual_condition(tmp_path):
    suite = load_samples(
        write_media_directory(tmp_path, {"animal": ["犬", "猫", "牛"]}, ("image", "audio")), tasks=["see"]
    )
    assert {sample.tags["image_form"] for sample in suite.samples} == {("perceptual",)}
    assert "cannot draw" in suite.absent["animal: cards for 犬"]


def test_the_fingerprint_follows_content_and_not_location(tmp_path, monkeypatch):
    suite = load_samples(write_media_directory(tmp_path / "one", forms=("image", "audio")))
    moved = shutil.copytree(tmp_path / "one", tmp_path / "zzz" / "two")
    monkeypatch.setenv("OMNISTEER_CACHE", str(tmp_path / "another cache"))
    assert load_samples(moved).fingerprint == suite.fingerprint != load_samples(moved, seed=1).fingerprint
    write_file(
        min(path for path in collect_paths(suite, "audio") if tmp_path / "one" in path.parents), "something else"
    )
    assert load_samples(tmp_path / "one").fingerprint != suite.fingerprint


@pytest.mark.parametrize("seed", range(5))
def test_halves_share_no_recording(tmp_path, seed):
    directory = write_media_directory(tmp_path, files=4)

    def get_recording(path):  # Ties two images and two audio files of a label.
        return f"{path.parts[-3]} {int(path.stem) // 2}"

    rows = [
        f"{path.relative_to(directory)};{get_recording(path)}".replace("/", "\\") for path in directory.glob("*/*/*/*")
    ]
    (directory / "CREDITS.csv").write_text("\n".join(["Path;Group", *rows]), encoding="utf-8-sig")
    suite = load_samples(directory, seed=seed, tasks=["conflict", "both", "fact", "caption"])
    tuning, reporting = suite.split(seed + 1)
    assert not set(map(get_recording, collect_paths(tuning))) & set(map(get_recording, collect_paths(reporting)))
    assert sorted(sample.id for sample in tuning.samples + reporting.samples) == sorted(s.id for s in suite.samples)
    assert len(tuning.samples) == len(reporting.samples)


def test_stray_files_and_other_letter_case_change_nothing(tmp_path):
    clean = load_samples(write_media_directory(tmp_path))
    for label in ANIMALS["animal"]:
        (tmp_path / "animal" / label / "image").rename(images := tmp_path / "animal" / label / "Images")
        for name in (".DS_Store", "Thumbs.db", "._0.png", "../notes.txt"):
            (images / name).write_text("stray")
    (tmp_path / "animal").rename(tmp_path / "Animal")
    assert load_samples(tmp_path).fingerprint == clean.fingerprint


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("animal/dog/image/9.png", "no picture", "9.png is damaged"),
        ("animal/dog/photo.png", "", "photo.png is not a directory called image"),
        ("CREDITS.csv", "path,group\nelsewhere.png,1", "no row names a file"),
    ],
)
def test_a_bad_directory_is_refused(tmp_path, name, content, cause):
    (write_media_directory(tmp_path) / name).write_text(content)
    with pytest.raises(OmnisteerError, match=cause):
        load_samples(tmp_path)


def test_too_little_material_is_refused_with_the_reason(tmp_path):
    with pytest.raises(OmnisteerError, match="no labelled media"):
        load_samples(tmp_path)
    with pytest.raises(OmnisteerError, match="animal: Fewer than three"):
        load_samples(write_media_directory(tmp_path, {"animal": ["cat", "dog"]}))
    shutil.copy(tmp_path / "animal/cat/image/0.png", tmp_path / "animal/dog/image/7.png")
    with pytest.raises(OmnisteerError, match="same file under two labels"):
        load_samples(tmp_path)
