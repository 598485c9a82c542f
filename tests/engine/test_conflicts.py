"""Conflict scores against values worked by hand, and flags on a model whose inputs are known."""

import pytest
import torch

import omnisteer
from omnisteer.engine.conflicts import Conflict, assess_conflict
from omnisteer.errors import OmnisteerError
from omnisteer.methods.answers import build_answer_query
from tests.bench.planted import build_planted_model, write_animal_audio, write_animal_image
from tests.methods.scripted import PRIOR, build_result
from tests.tiny import make_text, make_user_turn


def assess_answers(prior=PRIOR, **answers):
    results = {build_answer_query(modality): answer and build_result(answer) for modality, answer in answers.items()}
    return assess_conflict({build_answer_query(): prior and build_result(prior), **results}, 0.35)


def test_score_is_the_geometric_mean_decisiveness_of_the_strongest_opposed_pair():
    conflict = assess_answers(vision={"dog": 0.91}, audio={"cat": 0.46}, text={"cow": 0.64})
    assert conflict.score == pytest.approx((0.9 * 0.6) ** 0.5, abs=1e-3)  # Each prior is 0.1.
    assert conflict.flagged is True and conflict.answers == {"vision": "dog", "audio": "cat", "text": "cow"}


@pytest.mark.parametrize(
    "caption_answer",
    [{"Dog": 0.9}, {"cat": 0.15}, {"Biscuit": 0.9}],
    ids=["same answer", "guess", "answer to another question"],
)
def test_caption_without_a_contradiction_is_not_flagged(caption_answer):
    assert assess_answers(vision={"dog": 0.9}, text=caption_answer).flagged is False


@pytest.mark.parametrize("probability", [0.7, 1.0])
@pytest.mark.parametrize(("letter", "expected"), [("A", False), ("B", True)])
def test_different_option_letters_are_flagged(letter, expected, probability):
    prior = PRIOR | {"A": 0.2, "B": 0.05}
    assert assess_answers(prior, vision={"A": probability}, text={letter: probability}).flagged is expected


@pytest.mark.parametrize("missing", [{"text": None}, {"text": {".": 0.9}}, {"prior": None}])
def test_prompt_with_a_missing_answer_is_not_checked(missing):
    conflict = assess_answers(**{"vision": {"dog": 0.9}, "audio": {"dog": 0.9}, "text": {"dog": 0.9}} | missing)
    assert conflict.flagged is None and conflict.score is None and not conflict.notice


def test_missing_answer_does_not_hide_a_conflict_between_the_others():
    assert assess_answers(vision={"dog": 0.9}, audio={"cat": 0.9}, text=None).flagged is True


def test_output_conflicts_has_one_for_each_row_and_leaves_the_reply_unchanged(planted_model, tmp_path):
    model, processor = planted_model
    single_input = make_user_turn({"type": "audio", "audio": write_animal_audio(tmp_path, "cow")}, make_text("Which?"))
    inputs = omnisteer.prepare(processor, [build_conversation(tmp_path, "dog", "cat"), single_input])
    steered = omnisteer.wrap(model, "aad", processor=processor)
    output = steered.generate(**inputs, max_new_tokens=2, output_conflicts=True)
    assert output.conflicts[0].flagged is True and output.conflicts[1] == Conflict(None, None, {})
    assert torch.equal(output.sequences, steered.generate(**inputs, max_new_tokens=2))


@pytest.fixture(scope="module")
def planted_model():
    return build_planted_model("image", "audio", "text")


def build_conversation(directory, image_label, audio_label, text_label=None):
    parts = [
        {"type": "image", "image": write_animal_image(directory, image_label)},
        {"type": "audio", "audio": write_animal_audio(directory, audio_label)},
    ]
    return make_user_turn(
        *parts, *([make_text(f"A {text_label}.") | {"evidence": True}] if text_label else []), make_text("Which?")
    )


@pytest.mark.parametrize(
    ("labels", "flagged"),
    [("dog dog", False), ("dog dog dog", False), ("dog cat", True), ("dog dog cow", True), ("dog cat cow", True)],
)
def test_one_contradicting_input_is_flagged(planted_model, tmp_path, labels, flagged):
    model, processor = planted_model
    inputs = omnisteer.prepare(processor, build_conversation(tmp_path, *labels.split()))
    (conflict,) = omnisteer.BiasMitigationProcessor(model, inputs, "plain", processor=processor).conflicts
    assert conflict.flagged == flagged and list(conflict.answers.values()) == labels.split()


def test_threshold_option_overrides_the_checkpoint_config(planted_model, tmp_path, monkeypatch):
    model, processor = planted_model
    inputs = omnisteer.prepare(processor, build_conversation(tmp_path, "dog", "cat"))
    monkeypatch.setattr(model.config, "conflict_threshold", 1, raising=False)
    for options, flagged in (({}, False), ({"conflict_threshold": 0}, True)):
        mitigate = omnisteer.BiasMitigationProcessor(model, inputs, "plain", processor=processor, **options)
        assert mitigate.conflicts[0].flagged == flagged


@pytest.mark.parametrize("route", ["wrapper", "processor"])
def test_only_a_flagged_reply_opens_with_the_disagreement(planted_model, tmp_path, route):
    model, processor = planted_model
    options = {"processor": processor, "report_conflicts": True}

    def generate_reply(*labels):
        inputs = omnisteer.prepare(processor, build_conversation(tmp_path, *labels))
        if route == "wrapper":
            tokens = omnisteer.wrap(model, "aad", **options).generate(**inputs, max_new_tokens=90)
        else:
            mitigate = omnisteer.BiasMitigationProcessor(model, inputs, "aad", **options)
            tokens = model.generate(**inputs, logits_processor=[mitigate], max_new_tokens=90)
        return processor.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    notice = generate_reply("dog", "cat")
    assert notice.startswith('The inputs conflict: the picture suggests "dog" and the audio suggests "cat".')
    assert omnisteer.judge_reply(notice, image="dog", audio="cat") == "NO_BIAS"
    assert generate_reply("cat", "cat") == "cat"


@pytest.mark.parametrize("options", [{"conflict_threshold": 2}, {"conflict_threshold": "0.5"}, {"report_conflicts": 1}])
def test_invalid_options_are_rejected(planted_model, options):
    with pytest.raises(OmnisteerError, match=next(iter(options))):
        omnisteer.wrap(planted_model[0], "balanced", processor=planted_model[1], **options)
