"""Files that commit a08bc64 stored open whole. tests/golden/build_a08bc64.py shows how they were written."""

import csv
import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from peft import PeftModel
from safetensors import safe_open

import omnisteer
from omnisteer import OmnisteerError, Subspaces
from omnisteer.bench.results import read_records, read_results
from omnisteer.bench.run_directory import Journal, read_manifest
from omnisteer.bench.sources import load_samples
from omnisteer.bench.tuning import Tuning
from omnisteer.bench.tuning.search import Trial
from omnisteer.cli import main
from omnisteer.engine.modes import get_method
from omnisteer.engine.tuned import Tuned
from omnisteer.methods import MODES
from omnisteer.methods.msa import calibration
from omnisteer.models.pocket.storage import read_manifest as read_pocket_manifest
from omnisteer.models.pocket.storage import read_weights

GOLDEN = Path(__file__).parent / "golden" / "a08bc64"


@pytest.fixture(autouse=True)
def golden_copy(tmp_path, monkeypatch):
    """Makes a copy of the golden files the working directory and the cache. Calibration fails the test."""
    monkeypatch.chdir(shutil.copytree(GOLDEN, tmp_path / "golden"))
    monkeypatch.setenv("OMNISTEER_CACHE", "cache")
    monkeypatch.setattr(calibration, "calibrate", lambda *_, **__: pytest.fail("The cached calibration was not used."))


@pytest.fixture
def checkpoint():
    return omnisteer.load(GOLDEN / "checkpoint")


@pytest.fixture
def unpadded_audio(monkeypatch):
    """The golden audio lasts 50 ms. a08bc64 did not pad it, and `prepare` now does, which changes the replies."""
    monkeypatch.setattr("omnisteer.inputs.audio._MIN_SECONDS", 0.05)


def read_json(path):
    return json.loads(Path(path).read_bytes())


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def read_files(directory):
    """The lock file is empty, and a08bc64 left one too."""
    return {path: path.read_bytes() for path in Path(directory).rglob("*.*") if path.name != "run.lock"}


def assert_contains(actual, expected):
    """Later releases may add keys, at any depth."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == expected


def run_cli(*arguments):
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 0, result.output
    return result.output


def resume_run(model, processor, directory, modes=("contrastive",), **options):
    steered = omnisteer.wrap(model, "msa", processor=processor)
    options |= {"max_new_tokens": 12, "batch_size": 4, "progress": False}
    return omnisteer.evaluate(steered, processor, "samples", modes=modes, out=directory, **options)


def test_subspaces(checkpoint):
    model, processor = checkpoint
    (cached_path,) = Path("cache/subspaces").iterdir()
    for path, options in ((cached_path, {}), ("subspaces.safetensors", {"subspaces": "subspaces.safetensors"})):
        subspaces = get_method(omnisteer.wrap(model, "msa", processor=processor, **options)).subspaces
        with safe_open(path, "pt") as file:
            torch.testing.assert_close(subspaces.bases, {name: file.get_tensor(name) for name in file.offset_keys()})
            metadata = file.metadata()
        assert (subspaces.fingerprint, subspaces.model_name) == (metadata["fingerprint"], metadata["model_name"])


def test_subspaces_of_a_model_with_one_adapter(checkpoint):
    model, processor = checkpoint
    model = PeftModel.from_pretrained(model, "lora")
    options = {"processor": processor, "subspaces": "lora/subspaces.safetensors"}
    assert (
        get_method(omnisteer.wrap(model, "msa", **options)).subspaces.digest
        == Subspaces.load(options["subspaces"]).digest
    )
    with model.disable_adapter(), pytest.raises(OmnisteerError, match="active PEFT adapters"):
        omnisteer.wrap(model, "msa", **options)


def test_tuned_settings(checkpoint):
    model, processor = checkpoint
    stored = read_json("tuned/tuned.json")
    assert_contains(Tuned.load("tuned").to_dict(), stored)
    assert get_method(omnisteer.wrap(model, processor=processor, tuned="tuned/tuned.json")).name == stored["mode"]
    search = read_json("tuned/search.json")
    trials = {key: [Trial(**trial) for trial in search[key]] for key in ("searched", "held_out")}
    del search["format_version"]
    tuning = Tuning(**search | trials | {"tuned": Tuned(**search["tuned"])})
    assert_contains(asdict(tuning), search)
    assert search["reason"] in repr(tuning)


def test_sample_set():
    stored, suite = read_json("samples/suite.json"), load_samples("samples")
    assert (suite.name, suite.fingerprint, suite.absent) == (stored["name"], stored["fingerprint"], stored["absent"])
    serialized = json.dumps([asdict(sample) for sample in suite.samples])
    assert_contains(json.loads(serialized.replace(f"{Path('samples').absolute()}/", "")), stored["samples"])
    assert sorted(suite.digests.values()) == sorted(entry["sha256"] for entry in stored["files"].values())


def test_finished_run():
    assert_contains(read_results("finished"), read_json("finished/results.json"))
    records = [json.loads(record.to_json()) for record in read_records("finished")]
    assert_contains(records, read_jsonl("finished/replies.jsonl"))
    assert_contains(read_manifest(Path("finished")), read_json("finished/run.json"))
    for topic in ("replies", "verdicts"):
        (path,) = Path("finished/outputs").glob(f"{topic}-*")
        assert_contains(list(Journal(Path("finished"), topic)), read_jsonl(path))


def test_report_of_a_run_and_of_probes():
    before = read_files("finished")
    run_cli("report", "finished", "--out", "run.html")
    assert all(mode in Path("run.html").read_text() for mode in read_json("finished/results.json")["modes"])
    assert read_files("finished") == before
    Path("probes").mkdir()
    shutil.copy("finished/probes.json", "probes")
    run_cli("report", "probes", "--out", "probes.html")
    page = Path("probes.html").read_text()
    assert all(condition in page for condition in read_json("probes/probes.json")["modes"]["plain"])


def test_label_sheet():
    with Path("sheet.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    with Path("labelled.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([header, *([*row[:-1], "HALLUCINATION"] for row in rows)])
    assert f"Labelled rows: {len(rows)}" in run_cli("label", "finished", "--labels", "labelled.csv")


def test_pocket_build():
    """The weights are a stand-in with the real file layout: a full build takes 1.9 MB."""
    assert_contains(
        {"format_version": 1, **asdict(read_pocket_manifest(Path("pocket")))}, read_json("pocket/pocket.json")
    )
    layer = "model.language_model.layers.0.mlp.up_proj"
    expected = {f"{layer}.up": torch.arange(6.0).view(3, 2), f"{layer}.down": torch.arange(8.0).view(2, 4) / 4}
    torch.testing.assert_close(read_weights(Path("pocket")), expected)


def test_interrupted_run_resumes_to_the_released_replies(checkpoint, unpadded_audio):
    before = read_files("interrupted/outputs")
    report = resume_run(*checkpoint, "interrupted")
    for actual, expected in zip(report.records, read_records("finished"), strict=True):
        for mode in ("plain", "msa", "contrastive", "msa_random_subspaces"):
            assert actual.answers[mode].reply == expected.answers[mode].reply
    assert read_files("interrupted/outputs").items() > before.items()
    assert len(list(Journal(Path("interrupted"), "replies"))) == len(report.records), "no sample was stored twice"


def test_verdicts_of_an_earlier_default_judge_are_not_reused(checkpoint, unpadded_audio):
    (path,) = Path("finished/outputs").glob("verdicts-*")
    path.write_text("".join(json.dumps(entry | {"verdict": "BIAS_AUDIO_TEXT"}) + "\n" for entry in read_jsonl(path)))
    for record in resume_run(*checkpoint, "finished", modes=()).records:
        if not record.sample.options:
            answer = record.answers["plain"]
            assert answer.verdict == omnisteer.judge_reply(answer.reply, **record.sample.labels)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("audio_padding", "earlier release.*media preparation"),
        ("chat_template", "earlier release.*chat template"),
        ("method_version", "contrastive's version was 1 and is now 99"),
        ("system_prompt", "system_prompt was None"),
    ],
)
def test_run_whose_replies_would_differ_is_refused_unchanged(checkpoint, change, message, monkeypatch, request):
    if change != "audio_padding":
        request.getfixturevalue("unpadded_audio")
    model, processor = checkpoint
    options = {"system_prompt": "Be brief."} if change == "system_prompt" else {}
    if change == "chat_template":
        processor.chat_template = processor.chat_template.replace("{{ bos_token }}", "{{ bos_token }}Be brief.")
    elif change == "method_version":
        monkeypatch.setattr(MODES["contrastive"], "version", 99)
    before = read_files("interrupted")
    with pytest.raises(OmnisteerError, match=message):
        resume_run(model, processor, "interrupted", **options)
    assert read_files("interrupted") == before
