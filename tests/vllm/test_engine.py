"""The request interface on one vLLM engine, against the transformers engine."""

import importlib.util
import sys
from dataclasses import dataclass, replace

import pytest
import torch

import omnisteer
from omnisteer.engine.modes import create_model_context
from omnisteer.engine.steering import create_engine, create_request_engine
from omnisteer.errors import OmnisteerError, UnsupportedError
from omnisteer.integrations.vllm import parse_vllm_arguments, use_vllm
from omnisteer.methods import Branch, Method
from tests.tiny import QUESTION, build, make_audio, make_evidence, make_image, make_user_turn, make_video
from tests.vllm.harness import Guidance, start_harness

CONVERSATION = make_user_turn(make_image(), make_audio(), make_evidence(), QUESTION)
PLUGIN = """
from omnisteer.methods import Method

def negate(logits):
    return -logits

class Contrary(Method):
    def combine(self, step):
        return negate(step.full)
"""


@pytest.fixture(scope="module")
def harness(save_checkpoint):
    with start_harness(
        save_checkpoint("qwen2_5_omni_top"), max_num_seqs=12, limit_mm_per_prompt={"video": 0}
    ) as harness:
        yield harness
        harness.wait_until_idle()


def generate_on_both(harness, requests):
    return harness.engine.generate(requests), create_engine(harness.model).generate(requests)


@pytest.mark.parametrize(("mode", "extra_step_count"), [("plain", 0), ("msa", 0), ("contrastive", 2), ("mad", 3)])
def test_step_count_and_single_encoding(harness, mode, extra_step_count):
    """mad has one query, which takes one step."""
    engine = create_request_engine(harness.model)  # It shares no cache entries with earlier tests.
    harness.pop_counts()
    (output,) = engine.generate([harness.build_request(CONVERSATION, mode, 3)])
    step_count, encoded_count = harness.pop_counts()
    assert len(output.token_ids) == 3 <= step_count <= 3 + extra_step_count
    assert encoded_count == 2


def test_outputs_match_transformers_engine(harness):
    base = harness.build_request(CONVERSATION, "contrastive", 3, output_steering=True)
    requests = [
        replace(base, output_log_probs=True, top_log_prob_count=3, output_logits="all"),
        replace(base, output_logits="answer", logit_token_ids=[7, 3], branch=Branch(frozenset({"audio", "text"}))),
        harness.build_request(CONVERSATION, "plain", 3, output_log_probs=True, output_steering=True),
        harness.build_request(CONVERSATION, "msa", 3, output_steering=True, sampling={"forced_token_ids": [40]}),
    ]
    outputs, expected_outputs = generate_on_both(harness, requests)
    for actual, expected in zip(outputs, expected_outputs, strict=True):
        for name in ("token_ids", "text", "finish_reason", "answer_start", "has_answer", "steering"):
            assert getattr(actual, name) == getattr(expected, name), name
        for name in ("logits", "log_probs", "top_log_probs"):
            torch.testing.assert_close(getattr(actual, name), getattr(expected, name), atol=2e-3, rtol=0)
    assert outputs[0].steering.changed_token_count > 0 and outputs[3].token_ids[0] == 40


def test_group_ends_at_eos_and_applies_bans_before_mask(harness):
    first, second = harness.generate_expected(CONVERSATION, "contrastive", 2)
    strict = omnisteer.methods.make_method("contrastive", beta=1.0)
    (top_token,) = harness.generate_expected(CONVERSATION, strict, 1)
    samplings = [
        ("contrastive", {"generation_options": {"eos_token_id": second}}),
        (strict, {"generation_options": {"suppress_tokens": [top_token], "repetition_penalty": 1.5}}),
        ("aad", {"presence_penalty": -2.0, "frequency_penalty": -2.0}),
    ]
    requests = [harness.build_request(CONVERSATION, mode, 4, sampling=sampling) for mode, sampling in samplings]
    outputs, expected = generate_on_both(harness, requests)
    assert [output.token_ids for output in outputs] == [output.token_ids for output in expected]
    assert (outputs[0].token_ids, outputs[0].finish_reason) == ([first, second], "stop")
    assert top_token not in outputs[1].token_ids
    harness.wait_until_idle()


def test_sampled_branches_stay_in_lockstep(harness):
    """Teacher forcing on transformers gives the same logits only if every branch got the sampled tokens."""
    options = {"do_sample": True, "temperature": 1.5, "top_k": 20}
    requests = [
        harness.build_request(
            CONVERSATION, Guidance(), 4, output_logits="all", sampling={"generation_options": options, "seed": seed}
        )
        for seed in (1, 1, 2**63 + 2)
    ]
    first, repeated, other = harness.engine.generate(requests)
    assert first.token_ids == repeated.token_ids != other.token_ids
    forced = replace(first.request, sampling=replace(first.request.sampling, forced_token_ids=first.token_ids))
    (expected,) = create_engine(harness.model).generate([forced])
    torch.testing.assert_close(first.logits, expected.logits, atol=2e-3, rtol=0)


def test_reasoning_trace_extends_limit_and_is_closed_in_queries(harness):
    processor = harness.processor.__class__.from_pretrained(harness.model.name_or_path)
    processor.chat_template += "{% if add_generation_prompt %}<think>{% endif %}"
    outputs = []
    for engine in (create_request_engine(harness.model, processor), create_engine(harness.model, processor)):
        request = harness.build_request(
            CONVERSATION, "aad", 1, sampling={"max_reasoning_tokens": 2, "force_answer": True}
        )
        outputs += engine.generate([replace(request, prompts=engine.prepare_prompt(CONVERSATION))])
    assert outputs[0].token_ids == outputs[1].token_ids
    assert outputs[0].answer_start == outputs[1].answer_start > 2
    assert outputs[0].reasoning.endswith("</think>")


def test_calibration_states_come_from_vllm(harness):
    conversations = [make_user_turn(make_image(seed), QUESTION) for seed in range(3)]
    harness.pop_counts()
    actual = create_model_context(harness.model, harness.processor).collect_head_inputs(conversations)
    assert harness.pop_counts()[1] == 3
    requests = [harness.build_request(conversation, "plain", 0) for conversation in conversations]
    expected = torch.stack([output.head_input for output in create_engine(harness.model).generate(requests)])
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def test_plugin_method_reaches_worker_by_value(harness, tmp_path, monkeypatch):
    (path := tmp_path / "plugin.py").write_text(PLUGIN)
    module = importlib.util.module_from_spec(spec := importlib.util.spec_from_file_location("late_plugin", path))
    monkeypatch.setitem(sys.modules, spec.name, module)
    spec.loader.exec_module(module)
    (output,) = harness.engine.generate([harness.build_request(CONVERSATION, module.Contrary(), 2)])
    assert output.token_ids == harness.generate_expected(CONVERSATION, module.Contrary(), 2)


@dataclass(frozen=True, kw_only=True)
class Faulty(Guidance):
    def combine(self, step):
        raise ValueError("no logits")


class ManyBranches(Method):
    def branches(self, present):
        return tuple(Branch(present, ask=str(index)) for index in range(12))


class DecoderEditor(Method):
    edits_layers = True


def test_failure_ends_only_its_request(harness):
    base = harness.build_request(CONVERSATION, "aad", 3)
    unsupported_sampling = replace(base.sampling, generation_options={"no_repeat_ngram_size": 2})
    failures = {
        "ValueError: no logits": replace(base, method=Faulty()),
        "13 branches, and vLLM's max_num_seqs is 12": replace(base, method=ManyBranches()),
        "'decoder_editor' acts inside the decoder": replace(base, method=DecoderEditor()),
        "no equivalent of NoRepeatNGramLogitsProcessor": replace(base, sampling=unsupported_sampling),
        "video, for which vLLM's limit_mm_per_prompt is 0": harness.build_request(
            make_user_turn(make_video(), QUESTION), "plain", 1
        ),
        "output_hidden_states needs the transformers engine": replace(base, output_hidden_states=True),
    }
    healthy, *outputs = map(harness.engine.add_request, [base, *failures.values()])
    while harness.engine.has_unfinished_requests:
        harness.engine.step()
    for message, output in zip(failures, outputs, strict=True):
        assert (output.finish_reason, output.token_ids) == ("error", []) and message in str(output.error)
    assert healthy.token_ids == harness.generate_expected(CONVERSATION, "aad", 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--pipeline-parallel-size", "2"], "pipeline_parallel_size=2 is not supported"),
        (["--speculative-config", '{"method": "ngram"}'], "speculative_config="),
        (["--no-enable-chunked-prefill"], "enable_chunked_prefill=False"),
        (["--scheduler-cls", "my.Scheduler"], "omnisteer sets it"),
        (["--allowed-local-media-path", "/"], "allowed_local_media_path="),
        (["--max-model-length", "5"], "Neither omnisteer nor vLLM's engine takes --max-model-length"),
    ],
)
def test_unsupported_argument_is_refused_by_name(arguments, message):
    with pytest.raises(OmnisteerError, match=message):
        parse_vllm_arguments(arguments)


def test_arguments_become_options():
    options = parse_vllm_arguments(["-tp", "2", "--max-model-len=4k", "--no-enable-prefix-caching"])
    assert options == {"tensor_parallel_size": 2, "max_model_len": 4000, "enable_prefix_caching": False}


def test_model_that_differs_from_its_checkpoint_is_refused(save_checkpoint):
    model, processor = omnisteer.load(save_checkpoint("qwen2_5_omni_top"))
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight * 2)
    with pytest.raises(OmnisteerError, match="whose weights differ"), use_vllm(model, processor):
        pass
    tiny = build("qwen2_audio")
    with pytest.raises(UnsupportedError, match="not qwen2_audio"), use_vllm(tiny.model, tiny.processor):
        pass
