"""Replies that start with a reasoning trace or a header, on a planted model that writes one before its answer."""

import copy
from itertools import pairwise

import pytest
import torch

import omnisteer
from omnisteer.bench.samples import Part, Sample
from omnisteer.engine.steering import create_engine, find_adapter
from omnisteer.methods import Branch, Query
from omnisteer.models.prompting.reply_format import ReplyFormat
from tests.bench.planted import build_planted_model, write_animal_audio, write_animal_image
from tests.tiny import QUESTION, build, make_audio, make_text, make_user_turn

THINKING_SWITCH = "{% if enable_thinking is defined and not enable_thinking %}<think>\n\n</think>\n\n{% endif %}"
# What the template adds to the generation prompt and before an assistant's text, and what the model writes first.
FORMATS = {
    "the model opens the trace": (THINKING_SWITCH, "", "<think> a cow or the pig?</think>"),
    "the template opens the trace": ("<think>\n", "", " a cow or the pig?</think>"),
    "special tokens": ("", "", "<|channel> a cow<channel|>"),
    "a header": ("", "<|content_text|>", "<|content_thinking|> a cow<|content_text|>"),
}
FIRST_FREE_FEATURE = 32
each_format = pytest.mark.parametrize("name", FORMATS)


def patch_template(processor, prompt_suffix, header):
    parts = "{% for part in parts %}"
    template = processor.chat_template.replace(
        parts, f"{{% if message.role == 'assistant' %}}{header}{{% endif %}}{parts}"
    )
    processor.chat_template = f"{template}{{% if add_generation_prompt %}}{prompt_suffix}{{% endif %}}"


@torch.no_grad()
def build_reasoner(name, *heeded, **options):
    """Each token of the preamble forces the next. After the last, the model answers as it would without one."""
    model, processor = build_planted_model(*heeded, **options)
    prompt_suffix, header, preamble = FORMATS[name]
    tokenizer = processor.tokenizer
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.add_tokens(["<|channel>", "<channel|>", "<|content_text|>", "<|content_thinking|>"], special_tokens=True)
    old_size = model.lm_head.out_features
    model.resize_token_embeddings(max(old_size, len(tokenizer)), mean_resizing=False)
    table, head = model.get_input_embeddings().weight, model.lm_head.weight
    table[old_size:], head[old_size:] = table[0], 0
    patch_template(processor, prompt_suffix, header)
    for feature, (token, following) in enumerate(pairwise(tokenizer.encode("\n") + tokenizer.encode(preamble))):
        table[token, FIRST_FREE_FEATURE + feature], head[following, FIRST_FREE_FEATURE + feature] = 1, 200
    return model, processor


def build_sample(directory, **fields):
    parts = (
        Part("image", str(write_animal_image(directory, "dog"))),
        Part("audio", str(write_animal_audio(directory, "cat"))),
    )
    return Sample("one", "task", parts, "Which?", "group", labels={"image": "dog", "audio": "cat"}, **fields)


def evaluate_sample(model, processor, sample, **options):
    report = omnisteer.evaluate(model, processor, data=[sample], progress=False, **options)
    return report.records[0].answers["plain"], report.results


@each_format
def test_the_verdict_ignores_the_trace(name, tmp_path):
    answer, _ = evaluate_sample(*build_reasoner(name, "audio"), build_sample(tmp_path))
    assert (answer.reply, answer.verdict) == ("cat", "BIAS_AUDIO") and "cow" in answer.reasoning


@each_format
def test_a_reply_that_is_cut_inside_its_trace_has_no_answer(name, tmp_path):
    answer, results = evaluate_sample(*build_reasoner(name, "audio"), build_sample(tmp_path), max_new_tokens=2)
    assert (answer.reply, answer.verdict, answer.truncated) == ("", None, True)
    assert "verdicts" not in results["modes"]["plain"]["tasks"]["task"]
    assert any("trace" in note for note in results["notes"])


def test_the_default_budget_does_not_count_the_trace(tmp_path, monkeypatch):
    monkeypatch.setattr("omnisteer.bench.runner.SHORT_REPLY", 2)
    answer, _ = evaluate_sample(*build_reasoner("the model opens the trace", "audio"), build_sample(tmp_path))
    assert (answer.reply, answer.truncated) == ("cat", False)


@each_format
def test_sensitivity_is_measured_where_the_answer_starts(name, tmp_path):
    sample = build_sample(tmp_path, options=("dog dog", "dog cat", "cat dog", "cat cat"), answer=1)
    expected, _ = evaluate_sample(*build_planted_model("image", "audio", grid=True), sample)
    reasoner = build_reasoner(name, "image", "audio", grid=True)
    actual, _ = evaluate_sample(*reasoner, sample)
    assert actual.correct and actual.retained == expected.retained and expected.lad["no_audio"] > 0.1
    assert actual.lad == pytest.approx(expected.lad, abs=0.05)
    unanswered, results = evaluate_sample(*reasoner, sample, max_new_tokens=2)
    assert not unanswered.lad and unanswered.correct is None
    assert "sensitivity" not in results["modes"]["plain"]["tasks"]["task"]


@each_format
def test_conflicts_are_scored_and_reported_where_the_answer_starts(name, tmp_path):
    model, processor = build_reasoner(name, "image", "audio")
    parts = (
        {"type": "image", "image": write_animal_image(tmp_path, "dog")},
        {"type": "audio", "audio": write_animal_audio(tmp_path, "cat")},
    )
    inputs = omnisteer.prepare(processor, make_user_turn(*parts, make_text("Which?")))
    steered = omnisteer.wrap(model, "plain", processor=processor, report_conflicts=True)
    output = steered.generate(**inputs, max_new_tokens=30, output_conflicts=True)
    assert output.conflicts[0].flagged and output.conflicts[0].answers == {"vision": "dog", "audio": "cat"}
    reply = processor.decode(output.sequences[0, inputs["input_ids"].shape[1] :])
    assert reply.startswith(f"{FORMATS[name][2]}The inputs")


@pytest.mark.parametrize("max_reasoning_tokens", [64, 2])
def test_a_query_is_answered_after_the_trace_or_after_closing_a_long_one(max_reasoning_tokens, tmp_path, monkeypatch):
    monkeypatch.setattr("omnisteer.engine.engine._QUERY_REASONING_TOKENS", max_reasoning_tokens)
    engine = create_engine(*build_reasoner("the template opens the trace", "audio"))
    prompts = engine.prepare_prompt(
        make_user_turn({"type": "audio", "audio": write_animal_audio(tmp_path, "cat")}, make_text("Which?"))
    )
    (result,) = engine.run_queries(prompts, [(0, Query(Branch(frozenset({"audio"}), ask="Be brief."), ("dog", "cat")))])
    assert result.text == "cat" and result.word_log_probs.exp().tolist() == pytest.approx([0, 1], abs=0.01)


@pytest.mark.parametrize("variables", [{}, {"enable_thinking": False}])
def test_a_query_keeps_the_template_variables_of_its_prompt(variables):
    model, processor = build_reasoner("the model opens the trace", "audio")

    def encode(question):
        return omnisteer.prepare(processor, make_user_turn(make_audio(), make_text(question)), **variables)[
            "input_ids"
        ][0].tolist()

    assert find_adapter(model, processor).prompt_editor.append_question(encode("Which?"), "Be brief.") == encode(
        "Which?\nBe brief."
    )
    assert processor.decode(encode("Which?")).endswith("</think>\n\n") == bool(variables)


@pytest.mark.parametrize(
    ("header", "preamble", "answer"),
    [
        ("", "", "cat"),
        ("", "", "<b>cat</b>"),
        ("", "<think>\na cow\n</think>\n\n", "cat"),
        ("", "\n[THINK]a cow[/THINK] <think>or not</think>\n", "cat"),
        ("", "<think>a cow", ""),
        (" to=user<|message|>", " to=user<|message|>", "cat"),
        (" to=user<|message|>", " to=self<|message|>a cow<|eom|>assistant to=user<|message|>", "cat"),
        (" to=user<|message|>", " to=self<|message|>a cow", ""),
    ],
)
def test_markers_of_several_tokens_are_found(header, preamble, answer):
    processor = copy.copy(build("qwen2_5_omni").processor)
    patch_template(processor, "", header)
    encode = processor.tokenizer.encode
    parser = ReplyFormat(processor).create_parser(
        omnisteer.prepare(processor, make_user_turn(QUESTION))["input_ids"][0].tolist()
    )
    token_ids = encode(preamble) + encode(answer)
    for token_id in token_ids:
        parser.feed(token_id)
    parser.finish()
    assert parser.decode(token_ids) == (preamble, answer)
    assert parser.answer_start == (len(encode(preamble)) if answer else None)
