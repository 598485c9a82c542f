"""Each mode gives the greedy tokens of `wrap`, on each family, in the layout of its published checkpoint."""

import numpy as np
import pytest
import torch

from omnisteer.engine.steering import create_engine
from omnisteer.methods import Plain, make_method
from tests.tiny import QUESTION, make_audio, make_evidence, make_image, make_text, make_user_turn, make_video
from tests.vllm.harness import Guidance, slow, start_harness

MODES = ("plain", "msa", "contrastive", "balanced", "aad", "mad", "cad", "vcd", Guidance())
TOKEN_COUNT = 5


@pytest.fixture(scope="module", params=["qwen2_5_omni_top", "qwen3_omni_moe_top", "gemma4", "smolvlm"])
def harness(request, save_checkpoint):
    with start_harness(save_checkpoint(request.param), max_num_batched_tokens=64) as harness:
        yield harness


def build_conversation(harness, seed):
    has_audio = "audio" in harness.engine.adapter.modalities
    return make_user_turn(make_image(seed), *([make_audio(seed)] if has_audio else []), make_evidence(seed), QUESTION)


def test_modes_match_wrap(harness):
    conversation = build_conversation(harness, 0)
    modes = [mode for mode in MODES if "audio" in harness.engine.adapter.modalities or mode != "aad"]
    outputs = harness.engine.generate(harness.build_request(conversation, mode, TOKEN_COUNT) for mode in modes)
    expected = [harness.generate_expected(conversation, mode, TOKEN_COUNT) for mode in modes]
    assert [output.token_ids for output in outputs] == expected
    assert len({tuple(tokens) for tokens in expected}) >= 4
    harness.wait_until_idle()


def test_balanced_override_matches_wrap(harness):
    """Random weights give no decisive answer, so the override needs threshold=0."""
    conversation = build_conversation(harness, 1)
    method = make_method("balanced", threshold=0)
    (output,) = harness.engine.generate([harness.build_request(conversation, method, TOKEN_COUNT)])
    assert output.token_ids == harness.generate_expected(conversation, method, TOKEN_COUNT)
    assert output.token_ids != harness.generate_expected(conversation, Plain(), TOKEN_COUNT)


@pytest.mark.parametrize("layout", ["several", "video", "soundtrack"])
def test_media_layouts_match_transformers_logits(harness, layout):
    has_audio = "audio" in harness.engine.adapter.modalities
    if layout != "several" and not has_audio:
        pytest.skip("The tiny SmolVLM's template takes only images.")
    frames = np.concatenate([make_video(0)["video"], make_video(6)["video"]])
    parts = {
        "several": [
            make_image(1),
            make_text("And this:"),
            make_image(2),
            *([make_audio(1), make_audio(2)] if has_audio else []),
        ],
        "video": [make_video(0), make_audio(0)],
        "soundtrack": [{"type": "video", "video": frames, "soundtrack": np.tile(make_audio(0)["audio"], 4)}],
    }[layout]
    mode = "mad" if layout == "soundtrack" else "contrastive"
    request = harness.build_request(make_user_turn(*parts, QUESTION), mode, 2, output_logits="all")
    (actual,), (expected,) = (engine.generate([request]) for engine in (harness.engine, create_engine(harness.model)))
    torch.testing.assert_close(actual.logits, expected.logits, atol=5e-3, rtol=0)


@slow
def test_smolvlm2_real_weights():
    question = make_text("What colours do you see in the image?")
    modes = [*(mode for mode in MODES if mode not in ("aad", "balanced")), make_method("balanced", threshold=0)]
    with start_harness("HuggingFaceTB/SmolVLM2-256M-Video-Instruct", kv_cache_memory_bytes=128 << 20) as harness:
        for processor in (harness.processor, harness.engine.adapter.processor):
            processor.image_processor.do_image_splitting = False
        conversation = make_user_turn(make_image(0), make_evidence(0), question)
        outputs = harness.engine.generate(harness.build_request(conversation, mode, 4) for mode in modes)
        expected = [harness.generate_expected(conversation, mode, 4) for mode in modes]
    assert [output.token_ids for output in outputs] == expected
    assert len(set(map(tuple, expected))) > 1
