import jinja2
import numpy as np
import pytest
from PIL import Image
from transformers import AutoProcessor

from omnisteer.errors import OmnisteerError
from omnisteer.models.pocket.storage import SHIPPED
from tests.pocket.prompts import encode, make_audio_part, make_image_part, make_user_turn


@pytest.fixture(scope="module")
def processor():
    return AutoProcessor.from_pretrained(SHIPPED)


def test_turns_and_neighbouring_texts_read_as_lines(processor):
    conversation = [
        {"role": "system", "content": "Be brief."},
        make_user_turn("This is a dog.", "Which animal?"),
        {"role": "assistant", "content": "dog"},
        make_user_turn("Sure?"),
    ]
    assert processor.apply_chat_template(conversation, add_generation_prompt=True) == (
        "<|im_start|>System: Be brief.\n<end_of_utterance>\nUser: This is a dog.\n Which animal?\n<end_of_utterance>\n"
        "Assistant: dog<end_of_utterance>\nUser: Sure?\n<end_of_utterance>\nAssistant:"
    )


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 0), (2, 1, 0)])
def test_part_tokens_do_not_depend_on_position(processor, order):
    parts = [make_image_part("dog"), make_audio_part("cat"), "This is a cow."]

    def get_token_ids(*parts):
        return encode(processor, [make_user_turn(*parts)])["input_ids"][0, 3:-5].tolist()

    assert get_token_ids(*(parts[n] for n in order)) == [token for n in order for token in get_token_ids(parts[n])]


@pytest.mark.parametrize(("samples", "windows"), [(1, 1), (80_000, 1), (80_001, 2), (200_000, 3)])
def test_long_audio_gets_a_token_per_window(processor, samples, windows):
    inputs = encode(processor, [make_user_turn({"type": "audio", "audio": np.ones(samples, np.float32)})])
    assert inputs["input_features"].shape == (windows, 80, 500)
    assert (inputs["input_ids"] == processor.audio_token_id).sum() == windows


def test_long_audio_is_not_truncated(processor):
    clip = np.zeros(170_000, np.float32)
    silent = processor(audio=clip, return_tensors="pt")["input_features"]
    clip[-400:] = 0.5
    changed = (processor(audio=clip, return_tensors="pt")["input_features"] != silent).flatten(1).any(1)
    assert changed.tolist() == [False, False, True]


def test_replacement_offsets_cover_the_markers(processor):
    conversation = [
        make_user_turn(make_audio_part("cat"), {"type": "image", "image": Image.new("L", (9, 50))}, "What?")
    ]
    inputs = encode(processor, conversation, return_text_replacement_offsets=True)
    text = processor.decode(inputs["input_ids"][0])
    audio_span, image_span = (span["new_span"] for span in inputs["text_replacement_offsets"][0])
    assert text[: audio_span[0]] + text[audio_span[1] : image_span[0]] + text[
        image_span[1] :
    ] == processor.apply_chat_template([make_user_turn("What?")], add_generation_prompt=True)


@pytest.mark.parametrize(
    ("clip", "message"), [(np.zeros(0), "at least one"), (np.zeros((2, 99)), "mono"), (np.full(99, np.nan), "NaN")]
)
def test_processor_rejects_invalid_audio(processor, clip, message):
    with pytest.raises(OmnisteerError, match=message):
        processor(audio=[clip])


def test_video_is_refused_and_never_dropped(processor):
    with pytest.raises(jinja2.TemplateError, match="not video"):
        processor.apply_chat_template([make_user_turn({"type": "video", "video": "clip.mp4"})])
    with pytest.raises(OmnisteerError, match="no video"):
        processor(text="What?", videos=[np.zeros((2, 8, 8, 3), np.uint8)])
