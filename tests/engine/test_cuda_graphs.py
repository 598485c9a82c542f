"""Graph replay on a CPU. An FX trace replaces the CUDA graph: it also runs no Python code and rejects host syncs."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

import omnisteer
from omnisteer.engine.cuda_graphs import graph_runner
from omnisteer.engine.cuda_graphs.capture import HostSyncGuard
from omnisteer.engine.request import Request, SamplingParams
from omnisteer.engine.steering import create_engine
from omnisteer.methods import make_method
from tests import oracle
from tests.tiny import QUESTION, build, build_uncached, make_audio, make_evidence, make_image, make_user_turn

TURN = make_user_turn(make_image(), make_audio(), make_evidence(), QUESTION)
GENERATE_OPTIONS = {"max_new_tokens": 8, "min_new_tokens": 8, "return_dict_in_generate": True, "output_logits": True}
MIN_REPLAYED_STEPS = 6  # The first token comes from the prefill, and the second may come from an eager step.


class TraceRecorder:
    """Counts captures, and the decoding steps that were replayed. Verification of a new graph is not a step."""

    def __init__(self, monkeypatch):
        self.capture_count = self.step_count = 0
        replay_step = graph_runner.CUDAGraphRunner.step

        def count_step(*args):
            self.step_count += 1
            return replay_step(*args)

        monkeypatch.setattr(graph_runner, "can_record", lambda device: True)
        monkeypatch.setattr(graph_runner, "record", self.record_trace)
        monkeypatch.setattr(graph_runner, "_graph_pools", type(graph_runner._graph_pools)())
        monkeypatch.setattr(graph_runner.CUDAGraphRunner, "step", count_step)

    def record_trace(self, run, device):
        def run_guarded():
            with HostSyncGuard(device):
                return run()

        self.capture_count += 1
        return make_fx(run_guarded)()


def wrap_model(tiny, mode="contrastive"):
    return omnisteer.wrap(tiny.model, mode, processor=tiny.processor, **oracle.get_mode_options(tiny, mode))


def generate_output(tiny, mode="contrastive", conversations=TURN, **options):
    torch.manual_seed(0)
    inputs = omnisteer.prepare(tiny.processor, conversations)
    return wrap_model(tiny, mode).generate(**inputs, **GENERATE_OPTIONS, **options)


def assert_outputs_match(actual, expected):
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(torch.stack(actual.logits), torch.stack(expected.logits), atol=2e-4, rtol=0)


def compare_with_eager(monkeypatch, tiny, **options):
    expected = generate_output(tiny, **options)
    recorder = TraceRecorder(monkeypatch)
    assert_outputs_match(generate_output(tiny, **options), expected)
    return recorder


def set_attention(monkeypatch, tiny, name):
    """Register an attention function that synchronizes with the host, as flash attention does to remove padding."""

    def compute_attention(module, query, *args, **kwargs):
        query.sum().item()
        return sdpa_attention_forward(module, query, *args, **kwargs)

    monkeypatch.setitem(AttentionInterface._global_mapping, name, compute_attention)
    monkeypatch.setitem(AttentionMaskInterface._global_mapping, name, sdpa_mask)
    tiny.model.config.get_text_config()._attn_implementation = name


@pytest.mark.parametrize(
    "family", ["qwen2_5_omni", "qwen3_omni_moe", "gemma4", "gemma3n", "gemma4_unified", "phi4_multimodal"]
)
def test_replay_matches_eager_logits(family, monkeypatch):
    recorder = compare_with_eager(
        monkeypatch, build(family), conversations=[TURN, make_user_turn(make_audio(1), QUESTION)]
    )
    assert recorder.capture_count == 1 and recorder.step_count >= MIN_REPLAYED_STEPS


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"do_sample": True, "num_return_sequences": 5}])
@pytest.mark.parametrize("mode", ["msa", "mad"])
def test_replay_matches_eager_with_beams_and_sampling(options, mode, monkeypatch):
    assert compare_with_eager(monkeypatch, build("gemma4"), mode=mode, **options).step_count >= MIN_REPLAYED_STEPS


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_experts_are_captured_without_changing_the_config(implementation, monkeypatch):
    tiny = build_uncached("qwen3_omni_moe")
    tiny.model.set_experts_implementation(implementation)
    assert compare_with_eager(monkeypatch, tiny).step_count >= MIN_REPLAYED_STEPS
    assert tiny.model.config.get_text_config()._experts_implementation == implementation


def test_large_batch_with_batched_mm_experts_decodes_eagerly(monkeypatch):
    recorder = compare_with_eager(monkeypatch, build("qwen3_omni_moe"), do_sample=True, num_return_sequences=9)
    assert recorder.capture_count == 0


@pytest.mark.parametrize("family", ["qwen2_5_omni", "gemma4"])
def test_flash_attention_is_captured_without_changing_the_config(family, monkeypatch):
    set_attention(monkeypatch, tiny := build_uncached(family), "flash_attention_2")
    assert compare_with_eager(monkeypatch, tiny).step_count >= MIN_REPLAYED_STEPS
    assert tiny.model.config.get_text_config()._attn_implementation == "flash_attention_2"


def test_custom_attention_is_not_replaced(monkeypatch):
    set_attention(monkeypatch, tiny := build_uncached("qwen2_5_omni"), "custom")
    assert compare_with_eager(monkeypatch, tiny).capture_count == 0


@pytest.mark.parametrize("family", ["nemotron_h_omni", "inkling"])
def test_recurrent_layers_decode_eagerly(family, monkeypatch, caplog):
    with caplog.at_level("DEBUG", graph_runner.__name__):
        assert compare_with_eager(monkeypatch, build(family)).capture_count == 0
    assert "the cache has a LinearAttention" in caplog.text


def test_graph_is_reused_across_calls_prompts_and_modes(monkeypatch):
    tiny = build("qwen2_5_omni")
    prompts = [
        omnisteer.prepare(tiny.processor, make_user_turn(make_image(seed), make_audio(seed), QUESTION))
        for seed in range(3)
    ]
    assert len({inputs["input_ids"].shape for inputs in prompts}) > 1
    models = [wrap_model(tiny), wrap_model(tiny, "aad"), wrap_model(tiny)]
    outputs = [model.generate(**inputs, **GENERATE_OPTIONS) for model, inputs in zip(models, prompts, strict=True)]
    recorder = TraceRecorder(monkeypatch)
    for model, inputs, expected in zip(models, prompts, outputs, strict=True):
        with torch.inference_mode(model is models[0]):
            assert_outputs_match(model.generate(**inputs, **GENERATE_OPTIONS), expected)
    assert recorder.capture_count == 1 and recorder.step_count >= 3 * MIN_REPLAYED_STEPS


def test_full_buffers_trigger_a_larger_capture(monkeypatch):
    monkeypatch.setattr(graph_runner, "_CAPACITY_MULTIPLE", 1)
    monkeypatch.setattr(graph_runner, "_MIN_FREE_TOKENS", 4)
    recorder = compare_with_eager(monkeypatch, build("gemma4"))
    assert recorder.capture_count == 2 and recorder.step_count >= MIN_REPLAYED_STEPS


def test_returned_cache_continues_in_the_next_turn(monkeypatch):
    tiny = build("gemma4")
    inputs = omnisteer.prepare(tiny.processor, TURN)

    def generate_two_turns():
        model = wrap_model(tiny)
        first_output = model.generate(**inputs, **GENERATE_OPTIONS)
        input_ids = torch.cat([first_output.sequences, inputs["input_ids"][:, -6:]], 1)
        mask = torch.ones_like(input_ids)
        return model.generate(input_ids=input_ids, attention_mask=mask, cache=first_output.cache, **GENERATE_OPTIONS)

    expected = generate_two_turns()
    recorder = TraceRecorder(monkeypatch)
    assert_outputs_match(generate_two_turns(), expected)
    assert recorder.step_count >= 2 * MIN_REPLAYED_STEPS


def test_graph_that_differs_from_eager_is_rejected(monkeypatch, caplog):
    tiny = build("qwen2_5_omni")
    expected = generate_output(tiny)
    recorder = TraceRecorder(monkeypatch)
    monkeypatch.setattr(graph_runner, "record", lambda run, device: run().clone)
    assert_outputs_match(generate_output(tiny), expected)
    assert "differs from the eager step" in caplog.text and recorder.step_count == 0


def test_hook_added_after_capture_runs_at_every_step(monkeypatch):
    tiny = build_uncached("qwen2_5_omni")
    inputs = omnisteer.prepare(tiny.processor, TURN)
    recorder = TraceRecorder(monkeypatch)
    model, calls = wrap_model(tiny), []
    model.generate(**inputs, **GENERATE_OPTIONS)
    assert recorder.step_count >= MIN_REPLAYED_STEPS
    tiny.model.get_decoder().layers[0].register_forward_hook(lambda *_: calls.append(1))
    model.generate(**inputs, **GENERATE_OPTIONS)
    assert len(calls) == 1 + 7  # One prefill for both branches, and a step for each later token.


def test_engine_replays_long_replies(monkeypatch):
    tiny = build("qwen2_5_omni")
    engine, sampling = create_engine(tiny.model, tiny.processor), SamplingParams(max_new_tokens=16)
    prompts = [engine.prepare_prompt(conversation) for conversation in (TURN, make_user_turn(make_audio(1), QUESTION))]
    requests = [Request(one, sampling, make_method(mode)) for one in prompts for mode in ("plain", "contrastive")]
    expected = [output.token_ids for output in engine.generate(requests)]
    recorder = TraceRecorder(monkeypatch)
    assert [output.token_ids for output in engine.generate(requests)] == expected
    assert recorder.step_count


@pytest.mark.parametrize(
    "synchronize",
    [
        lambda x: x.sum().item(),
        torch.nonzero,
        lambda x: x[x > 0],
        lambda x: x.to("meta"),
        lambda x: x.index_put((x >= 0,), x),
    ],
)
def test_guard_rejects_host_sync(synchronize):
    values = torch.arange(4)
    with HostSyncGuard(values.device):
        values[values].float()
        with pytest.raises(RuntimeError, match="synchronizes with the host"):
            synchronize(values)


def test_guard_reports_external_inputs_and_frees_intermediates():
    constant = torch.ones(3)
    with HostSyncGuard(constant.device) as guard:
        (constant + 1).sum()
    assert [id(tensor) for tensor in guard.get_live_inputs()] == [id(constant)]
