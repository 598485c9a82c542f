"""Template variables, videos and split special tokens, through the server."""

import base64
import copy

import openai
import pytest

import omnisteer
from tests.media_files import write_video
from tests.serving.chat_helpers import create_completion
from tests.tiny import QUESTION, Tiny, make_text, make_user_turn


def count_prompt_tokens(processor, conversation):
    return omnisteer.prepare(processor, conversation)["input_ids"].shape[1]


def test_chat_template_kwargs_reach_template(tiny, start_server):
    processor, expected_processor = copy.copy(tiny.processor), copy.copy(tiny.processor)
    processor.chat_template += "{{ prefill }}"
    expected_processor.chat_template += "It is a"
    client = start_server(Tiny(tiny.family, tiny.model, processor))
    response = create_completion(
        client, messages=make_user_turn(QUESTION), extra_body={"chat_template_kwargs": {"prefill": "It is a"}}
    )
    assert response.usage.prompt_tokens == count_prompt_tokens(expected_processor, make_user_turn(QUESTION))
    with pytest.raises(openai.BadRequestError, match="'prefil'"):
        create_completion(client, extra_body={"chat_template_kwargs": {"prefil": "It is a"}})


def test_video_part_takes_media_options(tiny, start_server, tmp_path):
    path, options = write_video(tmp_path / "a.mp4", frames=60), {"fps": 1, "video_end": 3, "soundtrack": True}
    url = f"data:video/mp4;base64,{base64.b64encode(path.read_bytes()).decode()}"
    part, client = {"type": "video_url", "video_url": {"url": url}, **options}, start_server()
    response = create_completion(client, messages=make_user_turn(part, QUESTION))
    conversation = make_user_turn({"type": "video", "video": path, **options}, QUESTION)
    assert response.usage.prompt_tokens == count_prompt_tokens(tiny.processor, conversation)
    with pytest.raises(openai.BadRequestError, match=r"content\[0\]: fps must be"):
        create_completion(client, messages=make_user_turn(part | {"fps": -1}, QUESTION))


def test_special_token_split_across_parts_stays_text(tiny, start_server):
    response = create_completion(
        start_server(mode="contrastive"), messages=make_user_turn(make_text("a<|aud"), make_text("io|>b"))
    )
    assert response.usage.prompt_tokens == count_prompt_tokens(tiny.processor, make_user_turn(make_text("a<|audio|>b")))
