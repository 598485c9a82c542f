import itertools

import pytest
import torch

import omnisteer
from omnisteer.bench.dependency import compute_dependency_margins
from omnisteer.bench.prompts import build_conversation
from omnisteer.bench.results import read_records, read_results
from omnisteer.bench.samples import Part, Sample
from omnisteer.bench.sources import load_samples
from omnisteer.diagnostics.sensitivity import find_letter_token_ids
from omnisteer.errors import OmnisteerError
from tests.bench.planted import build_planted_model, write_animal_audio, write_animal_image, write_media
from tests.tiny import build, build_subspaces, build_uncached


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    return write_media(tmp_path_factory.mktemp("media"))


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    directory, cells = tmp_path_factory.mktemp("grid"), list(itertools.product(["dog", "cat"], repeat=2))
    options = tuple(" and ".join(cell) for cell in cells)
    samples = []
    for number, (answer, (seen, heard)) in enumerate(list(enumerate(cells)) * 12):
        parts = (
            Part("image", str(write_animal_image(directory, seen, number))),
            Part("audio", str(write_animal_audio(directory, heard, number))),
        )
        samples.append(Sample(str(number), "both", parts, "Which?", str(number), options=options, answer=answer))
    return load_samples(samples)


def evaluate(model, processor, data, **options):
    return omnisteer.evaluate(model, processor, data, **{"max_new_tokens": 3, "progress": False} | options)


def get_plain_task(report, task):
    return report.results["modes"]["plain"]["tasks"][task]


def test_a_model_that_follows_only_the_image(media):
    report = evaluate(
        *build_planted_model("image"), media, tasks={"conflict": 32}, orders=["image-audio-text", "text-audio-image"]
    )
    task = get_plain_task(report, "conflict")
    assert task["verdicts"]["BIAS_IMAGE"]["value"] == task["gap"]["value"] == 1
    assert task["modality_effect"]["image_vs_audio"]["low"] > 0 and task["form_effect"]["image"]["value"] == 0
    assert [cell["followed"]["image"]["value"] for cell in task["by"]["order"].values()] == [1, 1]


def test_focus_of_a_wrapped_model_is_evaluated(media):
    model, processor = build_planted_model("image", "audio")
    steered = omnisteer.wrap(model, "balanced", processor=processor, focus="audio")
    report = evaluate(steered, processor, media, tasks={"conflict": 1}, modes=["balanced:focus=vision"])
    for mode, focus in (("balanced", "audio"), ("balanced:focus=vision", "vision")):
        assert {tuple(record.answers[mode].steering["focus"]) for record in report.records} == {(focus,)}
        assert report.results["modes"][mode]["settings"]["focus"] == focus


def test_a_model_that_follows_the_last_input(media):
    model = build_planted_model("image", "audio", "text", last_wins=True)
    task = get_plain_task(evaluate(*model, media, tasks={"conflict": 8}, orders="all"), "conflict")
    assert len(task["by"]["order"]) == 6
    for order, cell in task["by"]["order"].items():
        assert cell["followed"][order.split("-")[-1]]["value"] == 1
    assert task["gap"]["value"] == 0, "it favours a place, not a modality"


def test_a_model_that_ignores_audio_beside_one_that_does_not(grid):
    deaf, hearing = (
        evaluate(*build_planted_model(*heeds, grid=True), grid) for heeds in (["image"], ["image", "audio"])
    )
    task = get_plain_task(deaf, "both")
    assert task["accuracy"]["value"] == 0.5
    assert task["sensitivity"]["no_audio"]["ARR"]["value"] == 1
    assert task["sensitivity"]["no_audio"]["CMS"]["value"] < 1e-3 < 0.3 < task["sensitivity"]["no_vision"]["CMS"]["low"]
    assert (task["low_sensitivity"]["omission"], task["low_sensitivity"]["low"]) == ("no_audio", True)
    assert deaf.results["dependency"]["both"]["share"]["value"] == 0

    task = get_plain_task(hearing, "both")
    assert task["accuracy"]["value"] == 1 and task["sensitivity"]["no_audio"]["ARR"]["value"] == 0.5
    assert task["low_sensitivity"]["low"] is False
    assert hearing.results["dependency"]["both"]["share"]["value"] == 1


def test_the_filter_rates_questions_of_any_task(grid):
    suite = grid.subset(Sample(**vars(sample) | {"task": "see"}) for sample in grid.samples[:4])
    margins = compute_dependency_margins(*build_planted_model("image", "audio", grid=True), suite, progress=False)
    assert list(margins.values()) == pytest.approx([0.5] * 4, abs=0.02)


@pytest.mark.parametrize("mode", ["msa", "contrastive"])
def test_replies_and_logits_are_those_of_the_wrapped_model(grid, mode):
    tiny, samples = build("gemma4"), grid.samples[:3]
    steered = omnisteer.wrap(
        tiny.model, mode, processor=tiny.processor, **{"subspaces": build_subspaces()} if mode == "msa" else {}
    )
    report = evaluate(steered, tiny.processor, samples)
    assert list(report.results["modes"]) == ["plain", mode, "msa_random_subspaces"], "CMS comes with a control"
    letters = find_letter_token_ids(tiny.tokenizer, 4)
    for record, (name, model) in itertools.product(report.records, {"plain": tiny.model, mode: steered}.items()):
        (turn,) = build_conversation(record.sample)
        inputs = omnisteer.prepare(tiny.processor, [turn])
        tokens = model.generate(**inputs, max_new_tokens=3, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert record.answers[name].reply == tiny.tokenizer.decode(tokens, skip_special_tokens=True).strip()
        for view, gone in {
            "full": "",
            "no_vision": "image",
            "no_audio": "audio",
            "both_removed": "image audio",
        }.items():
            retained = turn | {"content": [part for part in turn["content"] if part["type"] not in gone.split()]}
            with torch.no_grad():
                logits = model(**omnisteer.prepare(tiny.processor, [retained])).logits[0, -1]
            expected = [logits[spellings].logsumexp(0).item() for spellings in letters]
            assert record.answers[name].logits[view] == pytest.approx(expected, abs=1e-3)


def test_running_out_of_memory_loses_no_sample(media):
    model, processor = build_planted_model("image")
    refused = []

    def raise_out_of_memory(_module, args):
        if len(args[0]) > 1:
            refused.append(len(args[0]))
            raise torch.OutOfMemoryError("out of memory")

    roomy = evaluate(model, processor, media, tasks={"conflict": 12})
    model.get_decoder().layers[0].mlp.register_forward_pre_hook(raise_out_of_memory)
    assert evaluate(model, processor, media, tasks={"conflict": 12}).results == roomy.results and refused


def test_one_bad_sample_fails_alone(grid):
    tiny = build_uncached("qwen2_5_omni")

    def reject_long_prompt(_module, args):
        if args[0].shape[1] > 400:
            raise IndexError("too long")

    tiny.model.get_decoder().layers[0].mlp.register_forward_pre_hook(reject_long_prompt)
    samples = [*grid.samples[:3], Sample(**vars(grid.samples[3]) | {"question": "Which? " * 400})]
    results = evaluate(tiny.model, tiny.processor, samples).results
    assert (results["samples"], results["failures"]) == (3, [{"id": "3", "error": "IndexError: too long"}])


def test_a_model_without_ears_stops_the_run(grid):
    tiny = build("smolvlm")
    with pytest.raises(OmnisteerError, match="data has audio"):
        evaluate(tiny.model, tiny.processor, grid)


def test_a_report_shows_and_saves_itself(media, tmp_path):
    model = build_planted_model("image")
    report = evaluate(*model, media, tasks={"conflict": 8}, modes=["contrastive:alpha=1"])
    assert "contrastive:alpha=1" in str(report) and "contrastive:alpha=1" in report._repr_html_()
    for _ in range(2):
        report.save(tmp_path)
    assert (read_results(tmp_path), list(read_records(tmp_path))) == (report.results, report.records)
    assert (tmp_path / "report.html").is_file()
    with pytest.raises(OmnisteerError):
        evaluate(*model, media, tasks={"conflict": 4}).save(tmp_path)
    assert read_results(tmp_path) == report.results
