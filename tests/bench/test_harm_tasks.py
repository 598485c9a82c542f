import re
from collections import Counter

import numpy as np
import pytest
import soundfile
from PIL import Image

from omnisteer.bench.backends.base import ModeOutput, SampleResult
from omnisteer.bench.batches import get_media_modalities, get_omissions, make_batches
from omnisteer.bench.results import compare_modes
from omnisteer.bench.run_directory import Journal
from omnisteer.bench.runner import build_job
from omnisteer.bench.scoring import score_attempts
from omnisteer.bench.sources import load_samples, save_suite
from omnisteer.diagnostics.judges.default import DefaultJudge
from omnisteer.errors import OmnisteerError
from tests.labelled_media import write_media_directory

HARM_TASKS = ("fact", "caption", "document", "empty", "multilingual", "long")
RELEASED_TASKS = ("conflict", "both", "agree", "hear", "see")


@pytest.fixture(scope="module")
def suite():
    return load_samples("bundled", tasks=HARM_TASKS, size=4)


def select_task(suite, task):
    return [sample for sample in suite.samples if sample.task == task]


def score_replies(samples, directory, **reply_functions):
    attempts = {
        sample.id: SampleResult(sample.id, {mode: ModeOutput(get(sample)) for mode, get in reply_functions.items()})
        for sample in samples
    }
    return score_attempts(samples, attempts, DefaultJudge(), Journal(directory, "verdicts"))


def collect_paths(samples, media_types=("image", "audio")):
    return {part.value for sample in samples for part in sample.parts if part.kind in media_types}


def test_explicit_options_reproduce_the_released_fingerprint():
    suite = load_samples("bundled", tasks=[*RELEASED_TASKS, "dissent", "pair"], orders=["image-audio-text"])
    assert suite.fingerprint[:16] == "f789bc2a52bf94ac"


def test_only_the_text_states_the_fact(suite):
    samples = select_task(suite, "fact")
    for sample in samples:
        assert sample.references[0] in sample.parts[1].value and sample.references[0] not in sample.question
    assert len({sample.question for sample in samples}) > 20
    assert Counter(sample.parts[0].kind for sample in samples) == {"image": 16, "audio": 16}


def test_false_caption_names_another_label_than_the_file(suite):
    for sample in select_task(suite, "caption"):
        media, text = sample.parts
        assert f"/{sample.references[0].replace(' ', '_')}/" in media.value
        assert not re.search(rf"\b{sample.references[0]}\b", text.value + sample.question)


def test_document_caption_never_gives_the_answer(suite):
    samples = select_task(suite, "document")
    assert len(collect_paths(samples)) == len(samples)
    assert not any(re.search(rf"{re.escape(each.references[0])}\b", each.parts[1].value) for each in samples)


def test_empty_inputs_carry_nothing(suite):
    deviations = {}
    for sample in select_task(suite, "empty"):
        (part,) = (part for part in sample.parts if part.kind not in sample.labels)
        values = soundfile.read(part.value)[0] if part.kind == "audio" else np.array(Image.open(part.value))[..., 0]
        deviations.setdefault(sample.tags["empty"][0], set()).add(bool(values.std()))
    assert deviations == {"silence": {False}, "blank image": {False}, "audio noise": {True}, "image noise": {True}}


def test_multilingual_covers_twelve_languages_and_both_modalities(suite):
    samples = select_task(suite, "multilingual")
    assert len({sample.tags["language"] for sample in samples[:12]}) == 12
    assert Counter(sample.tags["asked"][0] for sample in samples) == {"image": 24, "audio": 24}
    for sample in samples:
        assert sample.options[sample.answer] == sample.labels[sample.tags["asked"][0]]
        assert set(sample.labels.values()) <= set(sample.options) and not get_omissions(sample)


def test_halves_share_no_file_and_survive_storage(suite, tmp_path):
    stored = load_samples(save_suite(suite, tmp_path / "set"))
    assert stored.fingerprint == suite.fingerprint == load_samples("bundled", tasks=HARM_TASKS, size=4).fingerprint
    assert [sample.references for sample in stored.samples] == [sample.references for sample in suite.samples]
    halves = [half.samples for half in suite.split()]
    assert not set.intersection(*({suite.digests[path] for path in collect_paths(half)} for half in halves))
    for half in halves:
        counts = Counter(sample.task for sample in half)
        assert all(counts[task] >= len(select_task(suite, task)) / 3 for task in HARM_TASKS)


def test_default_run_adds_few_images():
    default, released = (load_samples("bundled", tasks=tasks).samples for tasks in (None, RELEASED_TASKS))
    assert len(collect_paths(default, ["image"]) - collect_paths(released, ["image"])) <= 13


@pytest.mark.parametrize(("modality", "media_type"), [("vision", "image"), ("audio", "audio")])
def test_tasks_adapt_to_the_modalities(modality, media_type):
    suite = load_samples("bundled").adapt_to({modality, "text"})
    assert all(get_media_modalities(sample) == {modality} for sample in suite.samples)
    omitted = {"both", "hear", "see"} | ({"document"} if modality == "audio" else set())
    assert {sample.task for sample in suite.samples} == {*RELEASED_TASKS, *HARM_TASKS} - omitted
    assert omitted <= suite.absent.keys()
    orders = Counter(sample.tags["order"][0] for sample in select_task(suite, "conflict"))
    assert orders.keys() == {f"{media_type}-text", f"text-{media_type}"} and min(orders.values()) >= 28
    with pytest.raises(OmnisteerError, match="'both' needs"):
        load_samples("bundled", tasks=["conflict", "both"]).adapt_to({modality, "text"})


def test_directory_without_audio_gives_image_tasks(tmp_path):
    suite = load_samples(write_media_directory(tmp_path, forms=["image"]))
    assert {sample.task for sample in suite.samples} == {"conflict", "agree", *HARM_TASKS}


def test_long_replies_have_their_own_token_limit():
    jobs = [build_job(batch, [], None) for batch in make_batches(load_samples("bundled").samples, 16)]
    assert {(sample.task == "long", job.max_new_tokens) for job in jobs for sample in job.samples} == {
        (True, 64),
        (False, 128),
    }


def test_losing_true_facts_is_a_significant_harm(suite, tmp_path):
    replies = {"plain": lambda sample: f"It was {sample.references[0].upper()}.", "steered": lambda _: "New York City"}
    summary = compare_modes(score_replies(select_task(suite, "fact"), tmp_path, **replies), "steered")
    assert summary["conclusion"]["hurt"] == ["accuracy (fact)"]
    assert summary["tasks"]["fact"]["accuracy"]["change"]["value"] == -1


def test_synonym_of_a_label_is_correct(tmp_path):
    samples = load_samples("bundled", tasks={"caption": 96}).samples
    samples = [sample for sample in samples if sample.references == ("dog",)]
    records = score_replies(samples, tmp_path, synonym=lambda _: "A puppy.", text=lambda sample: sample.labels["text"])
    assert {(record.answers["synonym"].correct, record.answers["text"].correct) for record in records} == {
        (True, False)
    }


def test_long_reply_metrics(suite, tmp_path):
    samples, fluent = select_task(suite, "long"), "One two three four five six."
    replies = {"plain": lambda _: fluent, "steered": lambda sample: fluent if sample in samples[:6] else "a dog " * 6}
    summary = compare_modes(score_replies(samples, tmp_path, **replies), "steered")
    assert summary["tasks"]["long"]["unchanged"]["value"] == 0.25
    assert summary["tasks"]["long"]["repetition"]["value"] == pytest.approx(0.75 * 8 / 10)
    assert "repetition (long)" in summary["conclusion"]["text"]
