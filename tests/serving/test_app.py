"""The official client against a real server, with the wrapper's own output as the oracle."""

import copy
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import openai
import pytest
import torch
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming

import omnisteer
from omnisteer.serving.request import _IGNORED_PARAMETERS, _NO_OP_VALUES, ChatRequest
from tests.serving.chat_helpers import (
    TOKEN_COUNT,
    build_audio_part,
    build_image_part,
    build_messages,
    build_model_without_partial_characters,
    create_completion,
    encode_png,
    fetch_reply,
    generate_expected_text,
    generate_expected_tokens,
)
from tests.tiny import (
    QUESTION,
    Tiny,
    build,
    build_uncached,
    make_assistant_turn,
    make_image,
    make_system_turn,
    make_text,
    make_user_turn,
)


def collect_stream(client, **request):
    """Each choice's text and finish reasons, and the last chunk."""
    chunks = list(create_completion(client, stream=True, **request))
    choices = [choice for chunk in chunks for choice in chunk.choices]
    indices = sorted({choice.index for choice in choices})
    texts = ["".join(c.delta.content or "" for c in choices if c.index == index) for index in indices]
    reasons = [[c.finish_reason for c in choices if c.index == index and c.finish_reason] for index in indices]
    assert len({chunk.id for chunk in chunks}) == 1
    return texts, reasons, chunks[-1]


@pytest.mark.parametrize("family", ["gemma4", "qwen2_5_omni_top", "qwen3_omni_moe_top", "phi4_multimodal"])
def test_replies_equal_those_of_generate(start_server, family):
    tiny = build(family)
    client = start_server(tiny)
    expected = {mode: generate_expected_text(tiny, mode) for mode in ("plain", "contrastive")}
    assert expected["plain"] != expected["contrastive"]
    for mode, reply in expected.items():
        assert fetch_reply(client, model=f"tiny:{mode}") == reply
        assert collect_stream(client, extra_body={"mode": mode})[:2] == ([reply], [["length"]])


def test_completion_matches_openai_schema_and_token_counts(start_server, tiny):
    client = start_server()
    prompt = omnisteer.prepare(tiny.processor, tiny.conversation())["input_ids"].shape[1]
    completion = openai.types.chat.ChatCompletion.model_validate(create_completion(client).to_dict())
    counts = {"prompt_tokens": prompt, "completion_tokens": TOKEN_COUNT, "total_tokens": prompt + TOKEN_COUNT}
    assert completion.usage.to_dict() == counts
    assert (completion.model, completion.choices[0].finish_reason) == ("tiny:plain", "length")
    last = collect_stream(client, stream_options={"include_usage": True})[2]
    assert (last.choices, last.usage.to_dict()) == ([], counts)
    assert collect_stream(client)[2].usage is None


def test_evidence_is_marked(start_server, tiny):
    client = start_server(mode="contrastive:anchor=vision")
    unmarked = [
        make_user_turn(*({k: v for k, v in part.items() if k != "evidence"} for part in turns[0]["content"]))
        for turns in (build_messages(), tiny.conversation())
    ]
    with_mark = generate_expected_text(tiny, "contrastive", anchor="vision")
    without = generate_expected_text(tiny, "contrastive", unmarked[1], anchor="vision")
    assert with_mark != without
    assert (fetch_reply(client), fetch_reply(client, messages=unmarked[0])) == (with_mark, without)


def test_returned_message_can_be_sent_back(start_server, tiny):
    client = start_server()
    first = create_completion(client).choices[0].message
    history = [
        {"role": "developer", "content": "Be brief."},
        *build_messages(),
        first,
        {"role": "user", "content": "Why?"},
    ]
    same = (
        make_system_turn("Be brief.")
        + tiny.conversation()
        + make_assistant_turn(first.content)
        + make_user_turn(make_text("Why?"))
    )
    assert fetch_reply(client, messages=history) == generate_expected_text(tiny, "plain", same)


@pytest.mark.parametrize("option", [{}, {"top_k": 3}, {"min_p": 0.3}, {"repetition_penalty": 5.0}])
def test_seeded_choices_equal_samples_of_generate(start_server, tiny, option):
    client, request = start_server(mode="contrastive:beta=0"), {"temperature": 1.5, "top_p": 0.95}
    expected = []
    for seed in (7, 8):
        torch.manual_seed(seed)
        settings = {"do_sample": True, "top_k": 0, **request, **option}
        expected.append(generate_expected_text(tiny, "contrastive", settings=settings, beta=0))
    assert expected[0] != expected[1]
    request |= {"n": 2, "extra_body": option}
    assert [choice.message.content for choice in create_completion(client, seed=7, **request).choices] == expected
    assert collect_stream(client, seed=7, **request)[0] == expected
    assert len({fetch_reply(client, **request) for _ in range(3)}) > 1


@pytest.mark.parametrize(("presence", "frequency"), [(-2, 0), (0, -1.5), (-1, -1)])
def test_penalties_follow_openai_formula(start_server, tiny, presence, frequency):
    prompt_length = omnisteer.prepare(tiny.processor, tiny.conversation())["input_ids"].shape[1]

    def apply_penalties(input_ids, scores):
        for token_id, count in Counter(input_ids[0, prompt_length:].tolist()).items():
            scores[0, token_id] -= presence + count * frequency
        return scores

    expected = generate_expected_text(tiny, "plain", settings={"logits_processor": [apply_penalties]})
    assert expected != generate_expected_text(tiny, "plain")
    assert fetch_reply(start_server(), presence_penalty=presence, frequency_penalty=frequency) == expected


def test_logprobs_equal_those_of_generate(start_server, tiny):
    client, request = start_server(), {"logprobs": True, "top_logprobs": 3}
    inputs = omnisteer.prepare(tiny.processor, tiny.conversation())
    output = tiny.model.generate(**inputs, max_new_tokens=TOKEN_COUNT, output_logits=True, return_dict_in_generate=True)
    expected = torch.cat(output.logits).log_softmax(-1).topk(3)
    completion = openai.types.chat.ChatCompletion.model_validate(create_completion(client, **request).to_dict())
    chunks = [
        openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict())
        for chunk in create_completion(client, stream=True, **request)
    ]
    streamed_entries = [entry for chunk in chunks[1:] for entry in chunk.choices[0].logprobs.content]
    for entries in (completion.choices[0].logprobs.content, streamed_entries):
        actual = torch.tensor([[top.logprob for top in entry.top_logprobs] for entry in entries])
        torch.testing.assert_close(actual, expected.values, atol=1e-4, rtol=0)
        assert [entry.logprob for entry in entries] == pytest.approx(expected.values[:, 0].tolist(), abs=1e-4)
        assert [entry.token for entry in entries] == [tiny.tokenizer.decode([one]) for one in expected.indices[:, 0]]
    masked = create_completion(client, model="tiny:contrastive:beta=1", **request).choices[0].logprobs.content
    assert {(entry.logprob, len(entry.top_logprobs)) for entry in masked} == {(0, 1)}


def test_reply_carries_steering_trace_and_conflict(start_server, tiny):
    client, steered = (
        start_server(mode="contrastive"),
        omnisteer.wrap(tiny.model, "contrastive", processor=tiny.processor),
    )
    inputs = omnisteer.prepare(tiny.processor, tiny.conversation())
    output = steered.generate(**inputs, max_new_tokens=TOKEN_COUNT, output_steering=True, output_conflicts=True)
    (trace,), (conflict,), request = output.steering, output.conflicts, {"extra_body": {"output_conflicts": True}}
    modalities = ["audio", "text", "vision"]
    for choice in (create_completion(client, **request).choices[0], collect_stream(client, **request)[2].choices[0]):
        assert choice.steering == asdict(trace) | {"modalities": modalities, "focus": modalities}
        assert choice.conflict == asdict(conflict) | {"score": pytest.approx(conflict.score, abs=1e-3)}
    assert fetch_reply(client, **request) == generate_expected_text(tiny, "contrastive")
    assert "conflict" not in create_completion(client).choices[0].to_dict()


def test_focus_replaces_router(start_server, tiny):
    choice = create_completion(start_server(), model="tiny:balanced", extra_body={"focus": "audio"}).choices[0]
    assert choice.steering["focus"] == ["audio"]
    assert choice.message.content == generate_expected_text(tiny, "balanced", focus="audio")


def test_reasoning_trace_is_not_in_content(start_server):
    tiny = build_model_without_partial_characters()
    processor = copy.copy(tiny.processor)
    processor.chat_template += "{% if add_generation_prompt %}<think>{% endif %}"
    tiny = Tiny(tiny.family, tiny.model, processor)
    client, expected = start_server(tiny), tiny.tokenizer.decode(generate_expected_tokens(tiny, "plain")[0]).strip()
    message = create_completion(client).choices[0].message
    assert (message.content, message.reasoning_content) == ("", expected)
    deltas = [chunk.choices[0].delta for chunk in create_completion(client, stream=True)]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == expected
    assert not any(delta.content for delta in deltas)
    history = [*build_messages(), message, {"role": "user", "content": "Why?"}]
    assert create_completion(client, messages=history).usage.completion_tokens == TOKEN_COUNT


@pytest.mark.parametrize("temperature", [0, 1e-40])
def test_greedy_choices_are_all_the_same(start_server, tiny, temperature):
    completion = create_completion(start_server(), n=2, temperature=temperature)
    assert [choice.message.content for choice in completion.choices] == [generate_expected_text(tiny, "plain")] * 2
    assert completion.usage.completion_tokens == 2 * TOKEN_COUNT


def test_stop_string_ends_reply_and_is_excluded(start_server, tiny):
    client, reply = start_server(), generate_expected_text(tiny, "plain")
    stop = reply[3:6]
    completion = create_completion(client, stop=stop)
    assert completion.choices[0].message.content == reply.partition(stop)[0]
    assert completion.choices[0].finish_reason == "stop"
    assert completion.usage.completion_tokens < TOKEN_COUNT
    assert collect_stream(client, stop=["never said", stop])[:2] == ([reply.partition(stop)[0]], [["stop"]])


def test_end_token_at_the_limit_is_a_stop(start_server):
    tiny = build_uncached("gemma4")
    tokens = generate_expected_tokens(tiny, "plain")[0].tolist()
    tiny.model.generation_config.eos_token_id = tokens[3]
    end = tokens.index(tokens[3])
    choice = create_completion(start_server(tiny), max_tokens=end + 1).choices[0]
    assert (choice.message.content, choice.finish_reason) == (tiny.tokenizer.decode(tokens[:end]), "stop")


def test_concurrent_requests_keep_their_modes_and_media(start_server, tiny):
    client = start_server()
    cases = [(mode, seed) for mode in ("plain", "contrastive", "aad") for seed in (0, 1)]
    expected = [generate_expected_text(tiny, mode, tiny.conversation(seed)) for mode, seed in cases]
    with ThreadPoolExecutor(len(cases)) as pool:
        replies = pool.map(
            lambda case: fetch_reply(client, model=f"tiny:{case[0]}", messages=build_messages(case[1])), cases
        )
        assert list(replies) == expected


def test_parameters_without_effect_are_accepted(start_server, tiny):
    request = {"frequency_penalty": 0, "logprobs": False, "tools": None, "stop": None, "user": "someone"}
    request |= {"metadata": {"run": "1"}, "service_tier": "auto", "prompt_cache_key": "a", "parallel_tool_calls": False}
    request |= {"max_tokens": None, "max_completion_tokens": TOKEN_COUNT, "extra_body": {"skip_special_tokens": True}}
    (message,) = build_messages()
    image_part, audio_part, *text_parts = message["content"]
    image_part["image_url"]["detail"], image_part["uuid"] = "low", "image-1"
    audio_url = {"url": f"data:audio/wav;base64,{audio_part['input_audio']['data']}"}
    text_parts = [part | {"prompt_cache_breakpoint": {"mode": "explicit"}} for part in text_parts]
    message |= {"name": "ann", "content": [image_part, {"type": "audio_url", "audio_url": audio_url}, *text_parts]}
    assert fetch_reply(start_server(), messages=[message], **request) == generate_expected_text(tiny, "plain")


def test_every_parameter_of_official_client_is_classified():
    unsupported = {"audio", "moderation", "reasoning_effort", "web_search_options"}
    known = {*ChatRequest.model_fields, *_NO_OP_VALUES, *_IGNORED_PARAMETERS}
    assert CompletionCreateParamsStreaming.__annotations__.keys() - known == unsupported


REFUSED = [
    ({"frequency_penalty": 3}, "frequency_penalty", "less than or equal to 2"),
    ({"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
    ({"logit_bias": {"5": 1}}, "logit_bias", "does not support"),
    ({"extra_body": {"focus": "audio"}}, None, "does not use focus"),
    ({"extra_body": {"focus": "smell"}}, None, "focus must be"),
    ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools", "does not support"),
    ({"response_format": {"type": "json_object"}}, "response_format", "does not support"),
    ({"extra_body": {"alpah": 1}}, "alpah", "does not support"),
    ({"temperature": 3}, "temperature", "less than or equal to 2"),
    ({"n": 9}, "n", "less than or equal to 8"),
    ({"stop": ""}, "stop[0]", "at least 1"),
    ({"max_tokens": 0}, "max_tokens", "greater than"),
    ({"max_tokens": 101}, "max_tokens", "100 tokens at most"),
    ({"max_completion_tokens": 3}, "max_tokens", "differ"),
    ({"messages": []}, "messages", "at least 1"),
    ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0].role", "'user'"),
    ({"messages": make_user_turn({"type": "file", "file": {}})}, "messages[0].content[0]", "image_url"),
    ({"messages": make_user_turn(QUESTION | {"evidence": "yes"})}, "messages[0].content[0].evidence", "boolean"),
    ({"messages": make_user_turn(QUESTION, build_image_part(b"no image"))}, "messages[0].content[1]", "is damaged"),
    (
        {"messages": make_user_turn(build_image_part("data:image/png;base64,@@"))},
        "messages[0].content[0]",
        "not base64",
    ),
    ({"messages": make_user_turn(*[build_image_part(encode_png())] * 33)}, "messages", "32 images"),
    ({"messages": make_user_turn(make_text("dog " * 400))}, "messages", "300 tokens at most"),
    ({"messages": make_user_turn(make_text("dog " * 4000))}, "messages", "16000 characters"),
]


@pytest.mark.parametrize("stream", [False, True])
def test_invalid_parameter_is_refused_by_name(start_server, tiny, stream):
    client = start_server(max_tokens=100, max_prompt_tokens=300, max_queue=0, max_sequences=2)
    for request, param, cause in REFUSED:
        with pytest.raises(openai.BadRequestError, match=cause) as error:
            create_completion(client, stream=stream, **request)
        assert (error.value.param, error.value.type) == (param, "invalid_request_error")
    assert fetch_reply(client) == generate_expected_text(tiny, "plain")


def test_reply_fits_the_models_context(start_server):
    tiny = build_uncached("gemma4")
    prompt = omnisteer.prepare(tiny.processor, tiny.conversation())["input_ids"].shape[1]
    tiny.model.config.get_text_config().max_position_embeddings = prompt + 3
    client = start_server(tiny)
    assert create_completion(client, max_tokens=None).usage.completion_tokens == 3
    with pytest.raises(openai.BadRequestError) as error:
        create_completion(client, max_tokens=4)
    assert error.value.code == "context_length_exceeded"


def test_pixels_are_limited_over_the_entire_request(start_server, monkeypatch):
    width, height = make_image()["image"].size
    monkeypatch.setattr("omnisteer.inputs.media.MAX_PIXELS", 2 * width * height)
    with pytest.raises(openai.BadRequestError, match=r"content\[2\].*in all"):
        create_completion(start_server(), messages=make_user_turn(*[build_image_part(encode_png())] * 3))


def test_unsupported_modality_is_refused(start_server):
    with pytest.raises(openai.BadRequestError, match="cannot take audio"):
        create_completion(start_server(build("smolvlm")), messages=make_user_turn(build_audio_part(), QUESTION))


def test_unknown_route_returns_openai_error(start_server):
    with pytest.raises(openai.NotFoundError) as error:
        start_server().embeddings.create(model="tiny", input="A")
    assert "/v1/chat/completions" in error.value.body["message"]
