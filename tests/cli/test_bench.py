"""`omnisteer bench`, and the two commands that go with it: `label` and `filter`."""

import csv

import pytest
from click.testing import CliRunner

from omnisteer.bench.results import read_results
from omnisteer.bench.sources import load_samples
from omnisteer.cli import main
from tests.bench.planted import build_planted_model, write_media
from tests.tiny import build


def run_cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    return write_media(tmp_path_factory.mktemp("media"))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return build("gemma4").save(tmp_path_factory.mktemp("gemma4"))


@pytest.fixture
def patch_load(monkeypatch):
    """Makes --model give this model, or fail the test if there is none."""

    def patch(model):
        monkeypatch.setattr(
            "omnisteer.models.loading.load", lambda *_, **__: model or pytest.fail("The model was loaded.")
        )

    return patch


def test_bench_prints_table_and_writes_files(checkpoint, media, tmp_path):
    common = "bench", "--model", checkpoint, "--data", media, "--limit=12", "--max-new-tokens=2", "--out", tmp_path
    result = run_cli(*common, "--mode=contrastive:alpha=1")
    assert result.exit_code == 0 and "contrastive:alpha=1" in result.stdout and "CMS" in result.stdout
    modes = read_results(tmp_path)["modes"]
    assert list(modes) == ["plain", "contrastive:alpha=1", "msa_random_subspaces"]
    assert modes["contrastive:alpha=1"]["settings"]["alpha"] == 1 and (tmp_path / "report.html").is_file()

    assert run_cli(*common, "--mode=aad").exit_code == 0
    updated_modes = read_results(tmp_path)["modes"]
    assert updated_modes == modes | {"aad": updated_modes["aad"]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--mode=mas"], "Unknown mode"),
        (["--mode=contrastive:beta=7"], "beta"),
        (["--data=nowhere"], "nowhere does not exist"),
        (["--task=sing"], "sing"),
        (["--column=question"], "question=Prompt"),
        (["--judge=ftp://127.0.0.1#judge"], "not a web address"),
        (["--delta=nan"], "between 0 and 1"),
        (["--out", __file__], "is a file"),
    ],
)
def test_bad_input_is_refused_before_the_model_loads(media, tmp_path, patch_load, arguments, message):
    patch_load(None)
    result = run_cli("bench", "--data", media, "--out", tmp_path / "run", *arguments)
    assert result.exit_code != 0 and message in result.stderr
    assert not (tmp_path / "run").exists()


def test_a_sheet_is_drawn_labelled_and_scored(media, tmp_path, patch_load):
    patch_load(build_planted_model("image"))
    run, sheet = tmp_path / "run", tmp_path / "sheet.csv"
    run_cli("bench", "--data", media, "--task=conflict", "--limit=16", "--mode=plain", "--out", run)
    assert run_cli("label", run, "--out", sheet, "--size=10").exit_code == 0
    with sheet.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["reply"] for row in rows] == [row["image"] for row in rows]
    with sheet.open("w", newline="") as file:
        verdicts = ["image"] * 8 + ["audio"] * 2
        csv.writer(file).writerows([("id", "verdict"), *zip((row["id"] for row in rows), verdicts, strict=True)])
    output = run_cli("label", run, "--labels", sheet).stdout
    assert "Agreement: 80.0%" in output and "BIAS_IMAGE and the person BIAS_AUDIO: 2" in output


def test_filter_keeps_questions_that_need_both_modalities(media, tmp_path, patch_load):
    rows = [("id", "image", "audio", "question", "A", "B", "C", "D", "answer")]
    for name, answer in (("needs both", "D"), ("answered wrongly", "A")):
        files = "animal/cat/image/cat0.png", "animal/cat/audio/cat2.wav"
        rows.append((name, *(media / file for file in files), "Which?", "w", "x", "y", "z", answer))
    with (table := tmp_path / "questions.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    patch_load(build_planted_model("image", "audio", grid=True))
    assert "1 of 2 questions" in run_cli("filter", "--data", table, "--out", tmp_path / "kept").stdout
    assert [sample.id for sample in load_samples(tmp_path / "kept").samples] == ["needs both"]
    patch_load(build_planted_model("image", grid=True))
    assert "None of the 2" in run_cli("filter", "--data", table, "--out", tmp_path / "none").stderr
