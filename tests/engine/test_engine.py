"""The engine's requests against the oracle and `generate()`, and the work that it must not repeat."""

from collections import Counter

import pytest
import torch

import omnisteer
from omnisteer.engine.encoders.encoder_cache import EncoderCache
from omnisteer.engine.modes import build_steering, resolve_method
from omnisteer.engine.prefetch import prefetch_inputs
from omnisteer.engine.request import Request, SamplingParams
from omnisteer.engine.steering import create_engine
from omnisteer.engine.steering_config import SteeringConfig
from omnisteer.methods import MODES, Branch
from tests import oracle
from tests.tiny import (
    FAMILIES,
    QUESTION,
    build,
    build_uncached,
    make_audio,
    make_evidence,
    make_image,
    make_text,
    make_user_turn,
)

PREFILL_ONLY = SamplingParams(max_new_tokens=0)
FORCED = SamplingParams(max_new_tokens=3, forced_token_ids=[5, 6, 7])


def build_conversations(tiny):
    """The first two have one length, so they are prefilled together."""
    factories = [factory for kind, factory in (("image", make_image), ("audio", make_audio)) if kind in tiny.kinds]
    return [
        make_user_turn(*(factory(0) for factory in factories), make_evidence(), QUESTION),
        make_user_turn(*(factory(4) for factory in factories), make_evidence(), QUESTION),
        make_user_turn(factories[-1](1), QUESTION),
    ]


def build_method(tiny, mode):
    return resolve_method(tiny.model, tiny.processor, mode, **oracle.get_mode_options(tiny, mode))


def run_requests(tiny, conversations, sampling, **options):
    engine = create_engine(tiny.model, tiny.processor)
    return engine.generate(Request(engine.prepare_prompt(one), sampling, **options) for one in conversations)


@pytest.mark.parametrize("family", FAMILIES)
def test_requests_of_all_modes_in_one_batch_give_the_tokens_of_generate(family):
    tiny = build(family)
    engine, conversations = create_engine(tiny.model, tiny.processor), build_conversations(tiny)
    configs = {mode: SteeringConfig(mode, **oracle.get_mode_options(tiny, mode)) for mode in MODES}
    modes = [mode for mode, config in configs.items() if config.method.needs() <= engine.adapter.modalities]
    prompts = [engine.prepare_prompt(conversation) for conversation in conversations]
    sampling = SamplingParams(max_new_tokens=3)
    steerings = [build_steering(tiny.model, tiny.processor, configs[mode]) for mode in modes]
    outputs = engine.generate(
        Request(prompt, sampling, steering.method, focus=steering.focus) for steering in steerings for prompt in prompts
    )
    for index, mode in enumerate(modes):
        steered = omnisteer.wrap(tiny.model, mode, processor=tiny.processor, **oracle.get_mode_options(tiny, mode))
        row = index % len(conversations)
        expected = steered.generate(**omnisteer.prepare(tiny.processor, conversations[row]), max_new_tokens=3)
        assert outputs[index * len(conversations) + row].token_ids == expected[0, -3:].tolist(), mode


@pytest.mark.parametrize("omitted", [(), ("vision",), ("vision", "audio")])
@pytest.mark.parametrize("mode", ["plain", "contrastive", "msa", "mad", "cad"])
def test_an_omission_is_steered_as_the_conversation_that_lacks_the_part(omitted, mode):
    tiny, keep = build("gemma4"), frozenset({"vision", "audio", "text"}).difference(omitted)
    conversations = build_conversations(tiny)
    options = {"method": build_method(tiny, mode), "branch": Branch(keep), "output_logits": "all"}
    for conversation, output in zip(conversations, run_requests(tiny, conversations, FORCED, **options), strict=True):
        ablated = oracle.Oracle(tiny, oracle.select_modalities(conversation, keep))
        expected = ablated.compute_logits([5, 6, 7], mode, **oracle.get_mode_options(tiny, mode))
        oracle.assert_same_distribution(torch.stack(output.logits), expected)


@pytest.mark.parametrize(
    "settings", [{"repetition_penalty": 1.6}, {"no_repeat_ngram_size": 1}, {"suppress_tokens": list(range(0, 400, 2))}]
)
@pytest.mark.parametrize("mode", ["plain", "contrastive"])
def test_requests_follow_the_checkpoints_generation_config(settings, mode):
    tiny, sampling = build_uncached("qwen2_5_omni"), SamplingParams(max_new_tokens=24)
    conversations, method = build_conversations(tiny), build_method(tiny, mode)
    before = [output.token_ids for output in run_requests(tiny, conversations, sampling, method=method)]
    tiny.model.generation_config.update(**settings, do_sample=True)
    steered = omnisteer.wrap(tiny.model, mode, processor=tiny.processor)
    expected = [
        steered.generate(**omnisteer.prepare(tiny.processor, one), max_new_tokens=24, do_sample=False)[0, -24:].tolist()
        for one in conversations
    ]
    assert [output.token_ids for output in run_requests(tiny, conversations, sampling, method=method)] == expected
    assert expected != before


@pytest.mark.parametrize("family", ["qwen2_5_omni", "gemma4", "nemotron_h_omni"])
def test_requests_that_join_and_leave_a_running_batch_give_their_own_replies(family):
    tiny = build(family)
    engine, method = create_engine(tiny.model, tiny.processor), build_method(tiny, "mad")
    sampled = {"seed": 3, "generation_options": {"do_sample": True, "temperature": 9.0}}
    settings = [{"max_new_tokens": 9}, {"max_new_tokens": 2}, {"max_new_tokens": 6, **sampled}]
    requests = [
        Request(engine.prepare_prompt(conversation), SamplingParams(**setting), method)
        for conversation, setting in zip(build_conversations(tiny), settings, strict=True)
    ]
    expected = [engine.generate([request])[0].token_ids for request in requests]
    aborted, outputs = engine.add_request(Request(requests[0].prompts, SamplingParams(max_new_tokens=50))), []
    for request in requests:
        outputs.append(engine.add_request(request))
        engine.step()
    engine.abort(aborted)
    while engine.has_unfinished_requests:
        engine.step()
    assert [output.token_ids for output in outputs] == expected and len(aborted.token_ids) == 3


def test_a_prompt_longer_than_the_context_is_rejected_and_a_reply_ends_with_it():
    tiny = build_uncached("qwen2_5_omni")
    length = omnisteer.prepare(tiny.processor, tiny.conversation())["input_ids"].shape[1]
    tiny.model.config.get_text_config().max_position_embeddings = length + 2
    (output,) = run_requests(tiny, [tiny.conversation()], SamplingParams(max_new_tokens=9))
    assert (len(output.token_ids), output.finish_reason) == (2, "length")
    tiny.model.config.get_text_config().max_position_embeddings = 20
    with pytest.raises(omnisteer.OmnisteerError, match=f"{length} tokens.* holds 20"):
        run_requests(tiny, [tiny.conversation()], PREFILL_ONLY)


def test_hidden_states_are_the_models_own():
    tiny = build("qwen2_5_omni")
    conversations = build_conversations(tiny)
    outputs = run_requests(tiny, conversations, PREFILL_ONLY, output_hidden_states=True)
    for conversation, output in zip(conversations, outputs, strict=True):
        with torch.no_grad():
            states = tiny.model(**omnisteer.prepare(tiny.processor, conversation), output_hidden_states=True)
        torch.testing.assert_close(output.hidden_states, torch.stack(states.hidden_states)[:, 0, -1], atol=1e-4, rtol=0)


def test_an_asset_is_encoded_once_and_a_branch_is_prefilled_once():
    tiny, counts = build_uncached("qwen2_5_omni"), Counter()
    inner = tiny.model.model
    inner.visual.register_forward_hook(lambda *_: counts.update(["image"]))
    inner.audio_tower.register_forward_hook(lambda *_: counts.update(["audio"]))
    inner.language_model.norm.register_forward_hook(lambda _, args, out: counts.update(["row"] * len(out)))
    engine, methods = create_engine(tiny.model, tiny.processor), [build_method(tiny, m) for m in ("contrastive", "msa")]
    for _ in range(2):
        prompts = [engine.prepare_prompt(make_user_turn(make_image(0), make_audio(seed), QUESTION)) for seed in (0, 1)]
        branches = [Branch(frozenset(keep)) for keep in (("vision", "audio"), ("audio",), ("vision",))]
        engine.generate(
            Request(one, PREFILL_ONLY, method, branch=branch)
            for one in prompts
            for method in methods
            for branch in branches
        )
    # Each time: two full prompts, the two clips alone, the image alone, and at most one shared prefix.
    assert (counts["image"], counts["audio"]) == (1, 2) and counts["row"] in (2 * 5, 2 * 6)


@pytest.mark.parametrize("family", FAMILIES)
def test_prompts_that_share_a_prefix_or_are_equal_give_what_each_gives_alone(family):
    tiny = build(family)
    media_part = make_image if "image" in tiny.kinds else make_audio
    prefixes = [[make_text("dog " * count), media_part(seed)] for count, seed in ((30, 0), (30, 1), (45, 0))]
    conversations = [
        make_user_turn(*prefix, make_text("cat " * count), QUESTION) for prefix in prefixes for count in (1, 4, 1)
    ]
    outputs = run_requests(tiny, conversations, FORCED, output_logits="all")
    for conversation, output in zip(conversations, outputs, strict=True):
        oracle.assert_same_distribution(
            torch.stack(output.logits), oracle.Oracle(tiny, conversation).compute_plain([5, 6, 7])
        )


def count_decoder_tokens(tiny):
    counts = []
    tiny.model.get_decoder().norm.register_forward_hook(lambda _, args, out: counts.append(out[..., 0].numel()))
    return counts


def test_a_shared_prefix_is_prefilled_once():
    tiny = build_uncached("qwen2_5_omni")
    conversations = [
        make_user_turn(make_text("dog " * 200), make_image(), make_text(ending))
        for ending in ("cat", "cow", "cat", "dog")
    ]
    counts = count_decoder_tokens(tiny)
    run_requests(tiny, conversations, PREFILL_ONLY)
    length = omnisteer.prepare(tiny.processor, conversations[0])["input_ids"].shape[1]
    assert length < sum(counts) < length + 30


def test_generate_shares_the_prefix_of_its_branches_and_returns_the_plain_cache():
    tiny = build_uncached("qwen2_5_omni")
    inputs = omnisteer.prepare(tiny.processor, make_user_turn(make_text("dog " * 200), make_audio(), QUESTION))
    settings = {"max_new_tokens": 1, "return_dict_in_generate": True}
    expected, counts = tiny.model.generate(**inputs, **settings).cache, count_decoder_tokens(tiny)
    actual = omnisteer.wrap(tiny.model, "aad", processor=tiny.processor).generate(**inputs, **settings).cache
    assert sum(counts) < 1.5 * inputs["input_ids"].shape[1]
    torch.testing.assert_close(actual.layers[-1].keys, expected.layers[-1].keys, atol=1e-4, rtol=0)


def test_prefetched_inputs_equal_prepared_ones_and_a_bad_conversation_fails_alone():
    tiny = build("gemma4")
    conversations, broken = (
        build_conversations(tiny),
        make_user_turn({"type": "image", "image": "nowhere.png"}, QUESTION),
    )
    batches = prefetch_inputs(tiny.processor, [conversations, [broken, conversations[0]]])
    first, (failing, last) = next(batches), next(batches)
    with pytest.raises(omnisteer.OmnisteerError, match="nowhere.png"):
        failing.result()
    for conversation, future in zip([*conversations, conversations[0]], [*first, last], strict=True):
        torch.testing.assert_close(dict(future.result()), dict(omnisteer.prepare(tiny.processor, conversation)))


def test_the_encoder_cache_is_bounded_and_distinguishes_permuted_inputs():
    calls = []

    def encode(values):
        calls.append(values)
        return values * 2

    cache, one = EncoderCache(max_bytes=2 * 64 * 4), torch.arange(64.0)
    swapped = torch.cat([one[[1, 0]], one[2:]])  # Every partial sum is the same.
    for values in (one, one.clone(), swapped, one + 1, one + 2, one + 3, one + 3, one + 1):
        assert torch.equal(cache.call("encoder", encode, values), values * 2)
        cache.evict()
    assert len(calls) == 6
