"""Shared and cached prefixes against the oracle, and the work that they must save."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model

import omnisteer
from omnisteer.engine.prefill.decoder_inputs import DecoderInputs
from omnisteer.engine.prefill.prefix_cache import PrefixCache, get_path_length
from omnisteer.engine.request import Request, SamplingParams
from omnisteer.engine.steering import create_engine
from omnisteer.models.adapters import create_adapter
from omnisteer.serving.limits import Limits
from omnisteer.serving.server import create_builtin_engine
from tests import oracle
from tests.engine.counters import MAIN_FAMILIES, count_work
from tests.tiny import (
    QUESTION,
    build_uncached,
    make_assistant_turn,
    make_audio,
    make_image,
    make_text,
    make_user_turn,
    make_video,
)

REPLY = [5, 6, 7]


def create_caching_engine(tiny, max_bytes=2**30):
    engine = create_engine(tiny.model, tiny.processor)
    engine.prefix_cache.max_bytes = max_bytes
    return engine


def compute_logits(engine, conversations):
    sampling = SamplingParams(max_new_tokens=len(REPLY), forced_token_ids=REPLY)
    outputs = engine.generate(
        Request(engine.prepare_prompt(one), sampling, output_logits="all") for one in conversations
    )
    return [torch.stack(output.logits) for output in outputs]


def assert_oracle_logits(tiny, conversations, all_logits):
    for conversation, logits in zip(conversations, all_logits, strict=True):
        oracle.assert_same_distribution(logits, oracle.Oracle(tiny, conversation).compute_plain(REPLY))


@pytest.mark.parametrize(
    ("family", "attention"),
    [*((family, "sdpa") for family in (*MAIN_FAMILIES, "gemma3n", "gemma4_unified")), ("gemma4_unified", "eager")],
)
def test_suffixes_with_media_continue_prefixes_of_different_lengths_from_an_earlier_call(family, attention):
    tiny = build_uncached(family)
    if attention == "eager":
        tiny.model.set_attn_implementation(attention)
    prefixes = [
        [make_text("dog " * 60), make_image(0)],
        [make_image(1), make_audio(0), make_text("cow " * 9)],
        [make_text("pig " * 2)],
    ]
    suffixes = [[make_text("cat")], [make_text("frog " * 7)], [make_image(2), make_text("sheep")]]
    conversations = [make_user_turn(*prefix, *suffix) for prefix in prefixes for suffix in suffixes]
    counts, engine = count_work(tiny), create_caching_engine(tiny)
    compute_logits(engine, [make_user_turn(*prefix, QUESTION) for prefix in prefixes])
    first_count = counts.pop("tokens")
    all_logits = compute_logits(engine, conversations)
    total_length = sum(engine.prepare_prompt(one).mask.shape[1] for one in conversations)
    assert counts["tokens"] < total_length - first_count
    assert_oracle_logits(tiny, conversations, all_logits)


def test_a_bidirectional_block_is_not_shared_by_images_that_share_a_prefix():
    tiny, first = build_uncached("gemma4_unified"), make_image(0)
    second = {"type": "image", "image": first["image"].copy()}
    second["image"].paste("white", (0, first["image"].height - 8, *first["image"].size))
    engine, conversations = create_caching_engine(tiny), [make_user_turn(part, QUESTION) for part in (first, second)]
    assert_oracle_logits(tiny, conversations, [compute_logits(engine, [one])[0] for one in conversations])


@pytest.mark.parametrize("extra", [torch.ones(1, 4).long(), torch.ones(1, 4).bool(), torch.ones(1, 3, 8), "text"])
def test_an_unknown_decoder_argument_is_not_sliced(extra):
    kwargs = {"inputs_embeds": torch.ones(1, 4, 8), "position_ids": torch.arange(4)[None]}
    assert len(DecoderInputs.from_kwargs(kwargs, ())) == 4
    assert DecoderInputs.from_kwargs(kwargs | {"extra": extra}, ()) is None


@pytest.mark.parametrize("change", ["in_place", "data", "encoder"])
def test_changed_weights_empty_the_caches(change):
    tiny, conversations = build_uncached("qwen2_5_omni"), [make_user_turn(make_image(), QUESTION)]
    engine = create_caching_engine(tiny)
    (before,) = compute_logits(engine, conversations)
    inner = tiny.model.model
    weight = (
        next(inner.visual.parameters()) if change == "encoder" else inner.language_model.layers[0].mlp.up_proj.weight
    )
    with torch.no_grad():
        (weight.data if change == "data" else weight).neg_()
    after = compute_logits(engine, conversations)
    assert not torch.allclose(before, after[0], atol=0.01)
    assert_oracle_logits(tiny, conversations, after)


def test_the_servers_engine_reuses_a_video_across_requests():
    tiny = build_uncached("qwen3_omni_moe")
    counts, engine = count_work(tiny), create_builtin_engine(tiny.model, tiny.processor, Limits())
    compute_logits(engine, [make_user_turn(make_video(), QUESTION)])
    first_count = counts.pop("tokens")
    compute_logits(engine, [make_user_turn(make_video(), make_text("Why?"))])
    assert counts["vision"] == 1 and 0 < counts["tokens"] < first_count / 10


@pytest.mark.parametrize("family", ["gemma4", "nemotron_h_omni"])
def test_a_batch_that_never_empties_does_not_grow(family):
    tiny, cache_lengths = build_uncached(family), []
    tiny.model.get_submodule(create_adapter(tiny.model).decoder_path).register_forward_hook(
        lambda _, args, output: cache_lengths.extend([int(output.cache.get_seq_length())] if output.cache else [])
    )
    engine, outputs = create_engine(tiny.model, tiny.processor), []
    sampling = SamplingParams(max_new_tokens=len(REPLY), forced_token_ids=REPLY)
    conversations = [make_user_turn(make_text("dog " * 60)), *[make_user_turn(make_text("cat"))] * 9]
    for conversation in conversations:
        outputs.append(engine.add_request(Request(engine.prepare_prompt(conversation), sampling, output_logits="all")))
        engine.step()
    max_length = engine.prepare_prompt(conversations[-1]).mask.shape[1] + len(REPLY)
    assert max(cache_lengths[-4:]) <= max_length
    assert_oracle_logits(tiny, conversations[:6], [torch.stack(output.logits) for output in outputs[:6]])


def run_chat(steered, tiny, between_turns=lambda: None):
    """The second turn's conversation and output, with the first turn's cache."""
    first = make_user_turn(make_video(), make_audio(), QUESTION)
    cache = steered.generate(**omnisteer.prepare(tiny.processor, first), **oracle.SCORED).cache
    between_turns()
    second = first + make_assistant_turn("A dog.") + make_user_turn(make_text("Which sound is it?"))
    return second, steered.generate(**omnisteer.prepare(tiny.processor, second), **oracle.SCORED, cache=cache)


@pytest.mark.parametrize("family", MAIN_FAMILIES)
def test_a_mode_that_asks_a_query_in_each_turn_prefills_the_media_of_a_chat_once(family):
    tiny, first_counts = build_uncached(family), {}
    steered = omnisteer.wrap(tiny.model, "mad", processor=tiny.processor)
    counts = count_work(tiny)
    conversation, output = run_chat(steered, tiny, lambda: first_counts.update(counts))
    assert (counts["vision"], counts["audio"]) == (first_counts["vision"], first_counts["audio"])
    assert counts["tokens"] - first_counts["tokens"] < omnisteer.prepare(tiny.processor, conversation).input_ids.numel()
    oracle.assert_exact(output, oracle.Oracle(tiny, conversation), "mad", {})


def test_a_chat_does_not_reuse_the_prefixes_of_another_peft_adapter():
    tiny = build_uncached("qwen2_5_omni")
    model = get_peft_model(tiny.model, LoraConfig(target_modules=["k_proj"], init_lora_weights=False)).eval()
    steered = omnisteer.wrap(model, "mad", processor=tiny.processor)
    conversation, output = run_chat(steered, tiny, model.base_model.disable_adapter_layers)
    oracle.assert_exact(output, oracle.Oracle(tiny, conversation), "mad", {})


def test_the_cache_stays_within_its_limit_and_owns_its_memory():
    tiny = build_uncached("gemma4")
    engine = create_caching_engine(tiny, max_bytes=200_000)
    for seed in range(4):
        compute_logits(engine, [make_user_turn(make_image(seed), make_text("dog " * count)) for count in (1, 5)])
        assert 0 < engine.prefix_cache.byte_count <= 200_000
    storages = [part.untyped_storage() for node in engine.prefix_cache._nodes.values() for part in node.states]
    assert sum(storage.nbytes() for storage in storages) == engine.prefix_cache.byte_count


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8), max_size=12), st.integers(8, 40))
def test_a_match_holds_the_states_of_the_prompts_own_prefix(prompts, max_positions):
    cache = PrefixCache(max_bytes=8 * max_positions)
    for prompt in map(np.array, prompts):
        states = torch.tensor([hash(tuple(prompt[: index + 1])) for index in range(len(prompt))])
        cache.insert(prompt, lambda count, states=states: [states[-count:]])
        assert get_path_length(cache.match(prompt)) == len(prompt)
        cache.evict()
        path = cache.match(prompt)
        actual = [value for node, count in path for value in node.states[0][:count].tolist()]
        assert actual == states[: len(actual)].tolist() and cache.byte_count <= cache.max_bytes
