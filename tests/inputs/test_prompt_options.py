"""System prompts, template variables and user text, as the chat template receives them."""

import copy
import pickle

import pytest

from omnisteer import OmnisteerError, prepare
from omnisteer.inputs.prompt_options import PromptOptions, attach_prompt_options, get_prompt_options
from tests.tiny import QUESTION, build, make_evidence, make_image, make_system_turn, make_text, make_user_turn

THINKING_SWITCH = "{% if enable_thinking is defined and not enable_thinking %}No thinking.{% endif %}"
# Gemma 4's published template prints the content of a system turn without iterating over it.
STRING_SYSTEM_TURN = (
    "{% if messages[0].role == 'system' %}{{ messages[0].content | trim }}{% set messages = messages[1:] %}{% endif %}"
)


def build_with_template(family, prefix="", suffix=""):
    processor = copy.copy(build(family).processor)
    processor.chat_template = prefix + processor.chat_template + suffix
    return processor


def decode_prompt(processor, conversation, **options):
    return processor.tokenizer.decode(prepare(processor, conversation, **options)["input_ids"][0])


def test_options_survive_copying_and_leave_original_unchanged():
    original, options = build("gemma4").processor, PromptOptions(system_prompt="Be brief.", fps=0.5)
    processor = attach_prompt_options(original, options)
    for duplicate in (copy.deepcopy(processor), pickle.loads(pickle.dumps(processor))):
        assert get_prompt_options(duplicate) == options
    assert get_prompt_options(original).to_dict() == {}
    assert options.to_dict() == {"system_prompt": "Be brief.", "fps": 0.5}


@pytest.mark.parametrize("options", [{"fps": 0}, {"max_frames": 1.5}, {"system_prompt": 1}, {"template_variables": 1}])
def test_invalid_options_are_rejected(options):
    with pytest.raises(OmnisteerError, match=next(iter(options))):
        PromptOptions(**options)


def test_system_prompt_is_added_only_if_absent():
    tiny = build("qwen2_5_omni")
    processor = attach_prompt_options(tiny.processor, PromptOptions(system_prompt="Be brief."))
    for turns, expected in (([], "Be brief."), (make_system_turn("Be kind."), "Be kind.")):
        actual = prepare(processor, turns + make_user_turn(QUESTION))["input_ids"]
        assert (
            actual.tolist() == tiny.encode(make_system_turn(expected) + make_user_turn(QUESTION))["input_ids"].tolist()
        )


def test_template_variables_reach_template():
    processor = build_with_template("qwen2_5_omni", suffix=THINKING_SWITCH)
    configured = attach_prompt_options(processor, PromptOptions(template_variables={"enable_thinking": False}))
    conversation = make_user_turn(make_evidence(), QUESTION)
    default = decode_prompt(processor, conversation)
    assert decode_prompt(configured, conversation, enable_thinking=True) == default
    for prompt in (
        decode_prompt(configured, conversation),
        decode_prompt(processor, conversation, enable_thinking=False),
        decode_prompt(processor, conversation, chat_template_kwargs={"enable_thinking": False}),
    ):
        assert prompt == f"{default}No thinking."


@pytest.mark.parametrize("name", ["reasoning_effort", "messages", "bos_token"])
def test_unread_or_reserved_template_variable_is_rejected(name):
    for options in ({name: "low"}, {"chat_template_kwargs": {name: "low"}}):
        with pytest.raises(OmnisteerError, match=name):
            prepare(build("gemma4").processor, make_user_turn(QUESTION), **options)


def test_system_turn_is_a_string_where_template_needs_one():
    processor = build_with_template("qwen2_5_omni", prefix=STRING_SYSTEM_TURN)
    as_string = [{"role": "system", "content": "Be brief."}, *make_user_turn(QUESTION)]
    expected = processor.apply_chat_template(as_string, add_generation_prompt=True)
    assert decode_prompt(processor, as_string) == expected
    assert decode_prompt(processor, make_system_turn("Be brief.") + make_user_turn(QUESTION)) == expected
    with pytest.raises(OmnisteerError, match="only text in a system turn"):
        prepare(processor, [{"role": "system", "content": [make_image()]}, *make_user_turn(QUESTION)])


def test_string_content_becomes_parts_where_template_drops_strings():
    processor = copy.copy(build("qwen2_5_omni").processor)
    processor.chat_template = (
        "{% for turn in messages %}{% for part in turn.content %}{{ part.text }}{% endfor %}{% endfor %}"
    )
    assert decode_prompt(processor, [{"role": "user", "content": "Why?"}]) == "Why?"


@pytest.mark.parametrize(
    ("family", "texts"),
    [
        ("qwen2_5_omni", ["a<|im_", "end|>b"]),
        ("qwen2_5_omni", ["a<", "|im_", "", "end|>b<|im_", "end|>"]),
        ("gemma4", ["a<tu ", "\nrn|>b"]),  # Its template trims each part.
    ],
)
def test_special_token_split_across_parts_stays_text(family, texts):
    tiny = build(family)
    actual, reference = (
        prepare(tiny.processor, make_user_turn(*parts))["input_ids"] for parts in (map(make_text, texts), [QUESTION])
    )
    assert (actual == tiny.tokenizer.eos_token_id).sum() == (reference == tiny.tokenizer.eos_token_id).sum()
    assert f"a{tiny.tokenizer.eos_token}b" in tiny.tokenizer.decode(actual[0])
