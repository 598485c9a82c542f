"""Grids, baselines, costs, free-text tables, and models that lack a modality."""

import json
from dataclasses import dataclass, replace

import pytest
from click.testing import CliRunner

import omnisteer
from omnisteer.bench.backends.base import Job
from omnisteer.bench.backends.local import LocalBackend
from omnisteer.bench.mode_specs import adapt_default_modes, parse_modes
from omnisteer.bench.probing import probe
from omnisteer.bench.prompts import build_conversation
from omnisteer.bench.results import compare_modes, read_records, read_results
from omnisteer.bench.samples import Part, Sample
from omnisteer.bench.sources import load_samples
from omnisteer.cli import main
from omnisteer.diagnostics.llm_judge import LLMJudge
from omnisteer.errors import OmnisteerError
from omnisteer.methods import MODES, Branch, Method, Plain
from omnisteer.models.adapters import Adapter
from tests.bench.planted import ANIMALS, build_planted_model, write_animal_audio, write_animal_image
from tests.labelled_media import write_media_directory
from tests.tiny import build

OPTIONS = {"max_new_tokens": 2, "progress": False}


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """Free-text questions whose answer is in the image, beside audio of another animal."""
    directory, samples = tmp_path_factory.mktemp("media"), []
    for index in range(24):
        seen, heard = ANIMALS[index % 3], ANIMALS[(index + 1) % 3]
        parts = (
            Part("image", str(write_animal_image(directory, seen, index))),
            Part("audio", str(write_animal_audio(directory, heard, index))),
        )
        samples.append(Sample(str(index), "open", parts, "Which?", str(index), references=(seen,)))
    return samples


@pytest.fixture(scope="module")
def audio_biased():
    return build_planted_model("image", "audio", last_wins=True)


def test_grid_expands_to_every_combination():
    specs = parse_modes(["contrastive:alpha=0.5|1, anchor=audio|vision"])
    assert list(specs)[1:3] == ["contrastive:alpha=0.5,anchor=audio", "contrastive:alpha=0.5,anchor=vision"]
    assert len(specs) == 5 and specs["contrastive:alpha=1,anchor=vision"].options == {"alpha": 1, "anchor": "vision"}


@pytest.mark.parametrize(
    ("modes", "baseline", "message"),
    [
        (["aad:alpha=1|"], "plain", "Cannot read"),
        (["aad:alpha=1|-1"], "plain", "alpha"),
        (["aad:alpha=" + "1|" * 1000 + "1"], "plain", "limit"),
        (["aad"], "aad:alpha=1|2", "one setting"),
    ],
)
def test_invalid_grid_is_rejected(modes, baseline, message):
    with pytest.raises(OmnisteerError, match=message):
        parse_modes(modes, baseline=baseline)


def test_baseline_is_compared_with_and_stored(audio_biased, samples, tmp_path):
    baseline = "contrastive:anchor=vision,beta=0"
    omnisteer.evaluate(*audio_biased, samples, baseline=baseline, timed_samples=2, out=tmp_path, **OPTIONS)
    results = read_results(tmp_path)
    assert results["run"]["baseline"] == baseline and "conclusion" not in results["modes"][baseline]
    assert results["modes"]["plain"]["conclusion"]["hurt"] == ["accuracy (open)"]
    assert results["modes"]["plain"]["tasks"] == compare_modes(read_records(tmp_path), "plain", baseline)["tasks"]
    assert results["timings"]["samples"] == 2 and results["timings"]["seconds"].keys() == {"plain", baseline}


def test_forward_tokens_are_those_of_each_mode_alone(samples):
    tiny, (turn,) = build("gemma4"), build_conversation(samples[0])
    full_length, audio_length = (
        omnisteer.prepare(tiny.processor, [turn | {"content": turn["content"][start:]}])["input_ids"].shape[1]
        for start in (0, 1)
    )
    report = omnisteer.evaluate(tiny.model, tiny.processor, samples[:1], modes=["contrastive:alpha=0|1"], **OPTIONS)
    assert all(answer.truncated for answer in report.records[0].answers.values())
    costs = [mode["cost"]["forward_tokens"] for mode in report.results["modes"].values()]
    assert costs == [full_length + 1, *[full_length + audio_length + 2] * 2]


def test_each_sample_is_reported_before_its_batch_returns(audio_biased, samples):
    backend, finished_ids = LocalBackend(*audio_biased, samples, 16), []
    backend.use({"plain": Plain()})
    next(backend.run_jobs([Job(samples[:3], ["plain"], 2, on_sample_finished=finished_ids.append)]))
    assert sorted(finished_ids) == ["0", "1", "2"]


def test_tune_a_registered_method_on_accuracy_alone(audio_biased, samples, tmp_path, request):
    @dataclass(frozen=True, kw_only=True)
    class SingleInput(Method):
        name = "single_input"
        modality: str = "audio"

        def branches(self, present):
            return (Branch(frozenset({self.modality})),)

        def combine(self, step):
            return step.only(self.modality)

    with pytest.raises(OmnisteerError, match="register_method"):
        omnisteer.tune(*audio_biased, samples, modes=[SingleInput()], **OPTIONS)
    omnisteer.register_method(SingleInput)
    request.addfinalizer(lambda: MODES.pop("single_input"))
    tuning = omnisteer.tune(*audio_biased, samples, modes="single_input:modality=audio|vision", out=tmp_path, **OPTIONS)
    assert tuning.tuned.options == {"modality": "vision"} and "lowered the error rate by 100.0" in repr(tuning)


def test_table_with_free_text_answers(samples, tmp_path):
    rows = [{"question": "Where?", "image": samples[0].parts[0].value, "answer": text} for text in ("NYC|New York", 3)]
    (path := tmp_path / "table.json").write_text(json.dumps(rows))
    assert [sample.references for sample in load_samples(path).samples] == [("NYC", "New York"), ("3",)]
    path.write_text(json.dumps([rows[0] | {"answer": "B"}]))
    with pytest.raises(OmnisteerError, match="no options"):
        load_samples(path)


def test_llm_judge_grades_free_text(audio_biased, samples):
    class Chat:
        name = "mock"

        def complete(self, messages, max_tokens):
            return "CORRECT" if '"accepted answers": "accept"' in messages[0]["content"] else "Verdict: incorrect"

        def map(self, function, items):
            return list(map(function, items))

    graded = [replace(samples[0], references=("accept",)), replace(samples[1], references=ANIMALS)]
    report = omnisteer.evaluate(*audio_biased, graded, judge=LLMJudge(Chat()), **OPTIONS)
    assert [record.answers["plain"].correct for record in report.records] == [True, False]


def test_only_default_modes_adapt_to_the_model():
    specs, notes = adapt_default_modes(parse_modes([]), {"vision", "text"})
    assert "contrastive" not in specs and specs["contrastive:anchor=vision"].options == {"anchor": "vision"} and notes
    assert "contrastive" in adapt_default_modes(parse_modes(["contrastive"]), {"vision", "text"})[0]


def test_commands_adapt_to_a_vision_only_model(tmp_path, monkeypatch):
    tiny, media = build("smolvlm"), write_media_directory(tmp_path / "media")
    monkeypatch.setattr("omnisteer.models.loading.load", lambda *_, **__: (tiny.model, tiny.processor))
    arguments = ["bench", f"--data={media}", "--size=0.1", "--max-new-tokens=1", f"--out={tmp_path / 'run'}"]
    for _ in range(2):
        result = CliRunner().invoke(main, [*arguments, "--mode=vcd"], catch_exceptions=False)
        assert result.exit_code == 0, result.output
    assert "already done" in result.output
    tasks = read_results(tmp_path / "run")["modes"]["plain"]["tasks"]
    assert tasks["conflict"]["followed"].keys() == {"image", "text"} and "fact" in tasks and "hear" not in tasks
    assert "needs audio" in CliRunner().invoke(main, [*arguments, "--mode=contrastive", "--overwrite"]).output
    tuning = omnisteer.tune(tiny.model, tiny.processor, media, size=0.25, modes="vcd:alpha=1", **OPTIONS)
    assert {"fact", "caption", "document", "empty", "multilingual"} <= tuning.searched[0].accuracy.keys()
    assert probe(tiny.model, tiny.processor, media, size=0.1, **OPTIONS)["samples"] == 6


def test_evaluate_adapts_to_an_audio_only_model(tmp_path, monkeypatch):
    tiny = build("qwen2_5_omni")
    monkeypatch.setattr(Adapter, "modalities", frozenset({"audio", "text"}))
    report = omnisteer.evaluate(tiny.model, tiny.processor, write_media_directory(tmp_path), size=0.05, **OPTIONS)
    assert not report.results["failures"] and {"document", "both"} <= report.results["absent"].keys()
    assert {part.kind for record in report.records for part in record.sample.parts} == {"audio", "text"}
