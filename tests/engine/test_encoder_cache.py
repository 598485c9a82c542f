"""Each asset is encoded once, alone or in a batch, with the plain model's result."""

import pytest
import torch

from omnisteer.engine.encoders.encode_ahead import encode_ahead
from omnisteer.engine.encoders.hashing import compute_digest
from omnisteer.engine.request import Request, SamplingParams
from omnisteer.engine.sequence import SequenceGroup
from omnisteer.engine.steering import create_engine
from tests.engine.counters import MAIN_FAMILIES, count_work
from tests.engine.test_prefix_cache import assert_oracle_logits, compute_logits
from tests.tiny import QUESTION, build_uncached, make_audio, make_image, make_user_turn


@pytest.mark.parametrize("family", MAIN_FAMILIES)
def test_images_in_any_combination_are_encoded_once(family):
    tiny = build_uncached(family)
    counts, engine = count_work(tiny), create_engine(tiny.model, tiny.processor)
    conversations = [make_user_turn(*map(make_image, seeds), QUESTION) for seeds in ((0, 1, 0), (1, 2), (2, 0), (1,))]
    all_logits = compute_logits(engine, conversations)
    assert counts["vision"] == 2
    assert_oracle_logits(tiny, conversations, all_logits)


@pytest.mark.parametrize(("family", "audio_calls"), [("qwen2_5_omni", 1), ("qwen3_omni_moe", 3), ("gemma4", 3)])
def test_the_assets_of_several_prompts_share_an_encoder_call_where_that_is_exact(family, audio_calls):
    tiny = build_uncached(family)
    counts, engine = count_work(tiny), create_engine(tiny.model, tiny.processor)
    conversations = [make_user_turn(make_image(seed), make_audio(seed), QUESTION) for seed in range(3)]
    compute_logits(engine, [make_user_turn(QUESTION)])
    requests = [Request(engine.prepare_prompt(one), SamplingParams(max_new_tokens=0)) for one in conversations]
    with torch.no_grad(), engine.runner.use_encoder_cache(engine.encoder_cache):
        encode_ahead(engine.runner, engine.encoder_cache, list(map(SequenceGroup.from_request, requests)))
    all_logits = compute_logits(engine, conversations)
    assert (counts["vision"], counts["audio"]) == (1, audio_calls)
    assert_oracle_logits(tiny, conversations, all_logits)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.long])
@pytest.mark.parametrize("length", [1, 7, 2**14, 2**15 + 3])
def test_a_digest_depends_on_every_value_and_not_on_the_memory_layout(dtype, length):
    values = (torch.arange(2 * length + 1) % 3).to(dtype)
    for view in (values[1 : length + 1], values[1::2]):
        assert compute_digest(view) == compute_digest(view.clone())
        for index in (0, length // 2, -1):
            changed = view.clone()
            changed[index] = not changed[index]
            assert compute_digest(changed) != compute_digest(view)
