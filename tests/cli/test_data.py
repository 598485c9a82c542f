import shutil
from collections import Counter

import pytest
from click.testing import CliRunner

from omnisteer.bench.sources import load_samples
from omnisteer.cli import main
from tests.labelled_media import write_media_directory

DOMAINS = {
    "animal": ["cat", "cow", "dog"],
    "emotion": ["angry", "happy", "sad"],
    "environment": ["fire", "rain", "wind"],
    "music": ["drums", "guitar", "piano"],
}


def run_data(*arguments):
    return CliRunner().invoke(main, ["data", *map(str, arguments)])


@pytest.mark.skipif(not (shutil.which("espeak-ng") or shutil.which("flite")), reason="needs a speech engine")
def test_cards_and_speech_complete_the_four_conditions(tmp_path):
    directory = write_media_directory(tmp_path / "media", {"emotion": DOMAINS["emotion"]}, ("image", "audio"))
    result = run_data(directory, "--out", tmp_path / "set", "--task", "conflict=24")
    assert result.exit_code == 0 and "Absent" not in result.output
    conditions = Counter(sample.tags["condition"] for sample in load_samples(tmp_path / "set").samples)
    assert list(conditions.values()) == [6] * 4


def test_all_domains_are_stored_once_and_a_different_set_is_refused(tmp_path):
    arguments = (
        write_media_directory(tmp_path / "media", DOMAINS),
        "--out",
        tmp_path / "set",
        "--size",
        1,
        "--order",
        "all",
    )
    first = run_data(*arguments)
    assert first.exit_code == 0 and "conflict: 384" in first.output and run_data(*arguments).output == first.output
    refused = run_data(*arguments, "--seed", 1)
    assert refused.exit_code == 1 and "already holds" in refused.output
    stored = load_samples(tmp_path / "set").samples
    assert {sample.tags["domain"][0] for sample in stored if sample.task != "document"} == set(DOMAINS)


def test_missing_speech_engine_error_names_the_fix(tmp_path, monkeypatch, empty_cache):
    monkeypatch.setenv("PATH", "")
    arguments = (write_media_directory(tmp_path / "media", forms=("image", "audio")), "--out", tmp_path / "set")
    assert "--no-speech" in run_data(*arguments).output and not (tmp_path / "set").exists()
    assert "Absent, animal: propositional audio" in run_data(*arguments, "--no-speech").output


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nowhere", "--out", "set"], "not a directory"),
        (["media", "--out", "media/set"], "lies inside"),
        (["media", "--out", "set", "--task", "smell"], "Unknown task"),
        (["media", "--out", "set", "--task", "both=many"], "no whole number"),
        (["media", "--out", "set", "--size", "nan"], "above zero"),
    ],
)
def test_bad_arguments_get_one_message(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(write_media_directory(tmp_path / "media").parent)
    result = run_data(*arguments)
    assert result.exit_code == 1 and result.output.startswith("Error: ") and cause in result.output
