"""`prepare` gives the ordinary processor's tensors, and its evidence marks go wherever they go."""

import copy

import pytest
import soundfile
import torch
from transformers import BatchFeature

import omnisteer
from omnisteer.errors import OmnisteerError
from tests.media_files import write_sound, write_video
from tests.oracle import Oracle, assert_exact, generate
from tests.tiny import (
    FAMILIES,
    LISTED,
    QUESTION,
    build,
    make_assistant_turn,
    make_audio,
    make_evidence,
    make_image,
    make_text,
    make_user_turn,
)


def assert_same_tensors(got, expected):
    assert got.keys() == expected.keys()
    for name, tensor in expected.items():
        assert torch.equal(got[name], tensor), name


@pytest.mark.parametrize("family", FAMILIES)
def test_the_plain_model_gets_what_the_processor_would_give(family):
    tiny = build(family)
    conversations = [tiny.conversation(0), tiny.conversation(1)]
    inputs, ordinary = omnisteer.prepare(tiny.processor, conversations), tiny.encode(conversations)
    assert_same_tensors(inputs, ordinary)
    replies = [tiny.model.generate(**x, max_new_tokens=2).tolist() for x in (inputs, ordinary)]
    assert replies[0] == replies[1]


MOVES = {
    "to a device": lambda inputs: inputs.to("cpu"),
    "to a device and a dtype": lambda inputs: inputs.to("cpu", torch.float32),
    "each tensor copied": lambda inputs: {name: x.to("cpu", copy=True) for name, x in inputs.items()},
    "each tensor cloned": lambda inputs: {name: x.clone() for name, x in inputs.items()},
    "a new BatchFeature": lambda inputs: BatchFeature({**inputs}),
    "a deep copy": copy.deepcopy,
}


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_the_marks_survive(move):
    tiny = build("gemma4")
    inputs = move(omnisteer.prepare(tiny.processor, tiny.conversation()))
    output = generate(tiny, inputs, "wrapper", "contrastive", {})
    assert_exact(output, Oracle(tiny, tiny.conversation()), "contrastive", {})


def test_the_same_tokens_can_be_marked_differently():
    tiny = build("qwen2_5_omni")
    first, second = make_evidence(0), make_evidence(1)
    conversations = [
        make_user_turn(make_audio(), first, make_text(second["text"]), QUESTION),
        make_user_turn(make_audio(), make_text(first["text"]), second, QUESTION),
        make_user_turn(make_audio(), make_text(first["text"]), make_text(second["text"]), QUESTION),
    ]
    prompts = [omnisteer.prepare(tiny.processor, conversations[0]), omnisteer.prepare(tiny.processor, conversations[1])]
    prompts.append(tiny.encode(conversations[2]))
    assert prompts[0]["input_ids"].tolist() == prompts[1]["input_ids"].tolist() == prompts[2]["input_ids"].tolist()
    for conversation, inputs in zip(conversations, prompts, strict=True):
        assert_exact(
            generate(tiny, inputs, "wrapper", "contrastive", {}), Oracle(tiny, conversation), "contrastive", {}
        )


@pytest.mark.parametrize("family", ["qwen2_5_omni", "gemma4"])
@pytest.mark.parametrize("words", [QUESTION["text"], "user", "  naïve 犬 🐕\n\n", "{{ 7 * 7 }} \\1 (.*"])
def test_evidence_is_found_whatever_it_says(family, words):
    tiny = build(family)
    conversation = make_user_turn(QUESTION, make_text(words) | {"evidence": True}, make_audio(), make_image(), QUESTION)
    output = generate(tiny, omnisteer.prepare(tiny.processor, conversation), "wrapper", "contrastive", {})
    assert_exact(output, Oracle(tiny, conversation), "contrastive", {})


@pytest.mark.parametrize("family", LISTED)
def test_a_placeholders_name_in_the_users_text_stays_text(family):
    tiny = build(family)
    names = f"{tiny.tokenizer.audio_token} and {tiny.tokenizer.eos_token}"
    quoting = make_user_turn(make_audio(), make_text(f"It says {names}.") | {"evidence": True}, QUESTION)
    got, clean = (
        omnisteer.prepare(tiny.processor, c)["input_ids"] for c in (quoting, make_user_turn(make_audio(), QUESTION))
    )
    for token in (tiny.tokenizer.audio_token_id, tiny.tokenizer.eos_token_id):
        assert (got == token).sum() == (clean == token).sum()


def test_content_can_be_a_string():
    tiny = build("gemma4")
    turns = [
        *make_user_turn(make_audio(), QUESTION),
        {"role": "assistant", "content": "a dog"},
        {"role": "user", "content": "Why?"},
    ]
    expected = tiny.encode(
        make_user_turn(make_audio(), QUESTION) + make_assistant_turn("a dog") + make_user_turn(make_text("Why?"))
    )
    assert_same_tensors(omnisteer.prepare(tiny.processor, turns), expected)


@pytest.mark.parametrize("form", [str, lambda path: path, lambda path: path.read_bytes()], ids=["str", "Path", "bytes"])
def test_files_give_what_their_contents_give(form, tmp_path):
    tiny = build("gemma4")
    make_image()["image"].save(tmp_path / "a.png")
    soundfile.write(tmp_path / "a.wav", make_audio()["audio"], 16_000, subtype="FLOAT")
    parts = {"type": "image", "image": form(tmp_path / "a.png")}, {"type": "audio", "audio": form(tmp_path / "a.wav")}
    got = omnisteer.prepare(tiny.processor, make_user_turn(*parts, QUESTION))
    assert_same_tensors(got, tiny.encode(make_user_turn(make_image(), make_audio(), QUESTION)))


def test_a_file_is_resampled_to_the_processors_rate(tmp_path):
    tiny = build("muse_spark")
    part = {"type": "audio", "path": str(write_sound(tmp_path / "a.wav", seconds=2, rate=44_100, layout="stereo"))}
    heard = omnisteer.prepare(tiny.processor, make_user_turn(part, QUESTION))["input_values_mask"].sum()
    assert abs(heard - 2 * 24_000) < 50


@pytest.mark.parametrize("family", ["qwen2_5_omni", "gemma4"])
def test_a_soundtrack_reaches_the_model_only_when_asked_for(family, tmp_path):
    tiny, clip = build(family), {"type": "video", "video": write_video(tmp_path / "a.mp4")}
    for asked in (True, False):
        inputs = omnisteer.prepare(tiny.processor, make_user_turn(clip | {"soundtrack": asked}, QUESTION))
        assert bool((inputs["input_ids"] == tiny.tokenizer.audio_token_id).any()) == asked
        assert inputs.get("use_audio_in_video", False) == (asked and family == "qwen2_5_omni")


def test_a_silent_video_has_no_soundtrack_to_ask_for(tmp_path):
    part = {"type": "video", "video": write_video(tmp_path / "mute.mp4", sound=False), "soundtrack": True}
    with pytest.raises(OmnisteerError, match="mute.mp4"):
        omnisteer.prepare(build("gemma4").processor, make_user_turn(part, QUESTION))


def test_the_conversation_and_the_tokenizer_are_left_alone():
    processor = copy.deepcopy(build("gemma4").processor)
    processor.tokenizer.padding_side = "right"
    conversations = [make_user_turn(make_image(), make_evidence(), QUESTION), make_user_turn(QUESTION)]
    before = copy.deepcopy(conversations)
    inputs = omnisteer.prepare(processor, conversations)
    assert inputs["attention_mask"][:, -1].all() and not inputs["attention_mask"][1, 0]
    assert conversations == before and processor.tokenizer.padding_side == "right"
