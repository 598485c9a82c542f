"""Requests that join and leave a running batch: failures, limits and the size of the KV cache."""

from dataclasses import dataclass

import pytest
import torch

import omnisteer
from omnisteer.engine.admission import BatchLimits
from omnisteer.engine.request import Request, SamplingParams
from omnisteer.engine.steering import create_engine
from omnisteer.methods import Method, make_method
from tests.tiny import FAMILIES, QUESTION, build, build_uncached, make_text, make_user_turn


def build_request(engine, conversation, token_count=6, mode="contrastive", **options):
    method = make_method(mode) if isinstance(mode, str) else mode
    return Request(engine.prepare_prompt(conversation), SamplingParams(max_new_tokens=token_count), method, **options)


def run_to_end(engine):
    """The number of requests in each step."""
    batch_sizes = []
    while engine.has_unfinished_requests:
        batch_sizes.append(len(engine.step()))
    return batch_sizes


def assert_equal_to_lone_runs(engine, outputs):
    for output in outputs:
        assert output.token_ids == engine.generate([output.request])[0].token_ids


@pytest.mark.parametrize("hook", ["branches", "specialize", "combine"])
def test_method_that_raises_ends_only_its_request(hook):
    def raise_key_error(*_):
        raise KeyError(hook)

    tiny, method = (
        build("gemma4"),
        dataclass(frozen=True)(type("Failing", (Method,), {"name": "failing", hook: raise_key_error})),
    )
    engine = create_engine(tiny.model, tiny.processor, BatchLimits(64, 10**6))
    outputs = [engine.add_request(build_request(engine, tiny.conversation(0)))]
    engine.step()
    outputs.append(engine.add_request(build_request(engine, tiny.conversation(1))))
    failed = engine.add_request(build_request(engine, tiny.conversation(2), mode=method()))
    outputs.append(engine.add_request(build_request(engine, tiny.conversation(3))))
    run_to_end(engine)
    assert (failed.finish_reason, repr(failed.error)) == ("error", repr(KeyError(hook)))
    assert_equal_to_lone_runs(engine, outputs)
    with pytest.raises(KeyError):
        engine.generate([failed.request])


def test_out_of_memory_ends_only_request_that_cannot_run_alone():
    tiny, failures = build_uncached("gemma4"), []

    def limit_memory(_module, _inputs, hidden):
        is_step = hidden.shape[1] == 1
        if hidden.shape[1] > 300 or (is_step and len(hidden) > 4):
            failures.append(is_step)
            raise torch.OutOfMemoryError

    tiny.model.get_decoder().layers[0].input_layernorm.register_forward_hook(limit_memory)
    engine = create_engine(tiny.model, tiny.processor)
    outputs = [engine.add_request(build_request(engine, tiny.conversation(0)))]
    for _ in range(3):
        engine.step()
    failed = engine.add_request(build_request(engine, make_user_turn(make_text("dog " * 400)), mode="plain"))
    outputs += [engine.add_request(build_request(engine, tiny.conversation(seed))) for seed in (1, 2, 3)]
    run_to_end(engine)
    assert set(failures) == {False, True}
    assert isinstance(failed.error, torch.OutOfMemoryError)
    assert_equal_to_lone_runs(engine, outputs)


@pytest.mark.parametrize(("sequences", "rows_of_tokens", "expected"), [(4, 99, 2), (99, 7, 3), (1, 99, 1), (99, 0, 1)])
def test_batch_is_bounded_by_sequences_and_tokens(sequences, rows_of_tokens, expected):
    tiny = build("gemma4")
    length = omnisteer.prepare(tiny.processor, tiny.conversation())["input_ids"].shape[1] + 2
    engine = create_engine(tiny.model, tiny.processor, BatchLimits(sequences, rows_of_tokens * length))
    outputs = [engine.add_request(build_request(engine, tiny.conversation(), 2)) for _ in range(4)]
    assert max(run_to_end(engine)) == expected
    assert [len(output.token_ids) for output in outputs] == [2] * 4


@pytest.mark.parametrize("family", FAMILIES)
def test_cache_does_not_grow_under_steady_load(family):
    tiny = build(family)
    engine, outputs, lengths = create_engine(tiny.model, tiny.processor), [], []
    prompts = [engine.prepare_prompt(make_user_turn(make_text("dog " * count), QUESTION)) for count in (40, 1)]
    requests = [Request(one, SamplingParams(max_new_tokens=4), output_logits="all") for one in prompts]
    for index in range(4):
        outputs.append(engine.add_request(requests[index > 0]))
        engine.step()
        engine.step()
        lengths.append(max(cache.seq_len for cache, _ in engine._schedulers[0].batch._caches))
    run_to_end(engine)
    assert lengths[-1] <= prompts[1].mask.shape[1] + 4
    expected = torch.stack(engine.generate(requests[1:])[0].logits)
    for output in outputs[1:]:
        torch.testing.assert_close(torch.stack(output.logits), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("mode", ["plain", "contrastive"])
def test_steering_trace_equals_that_of_generate(mode):
    tiny = build("gemma4")
    engine, steered = (
        create_engine(tiny.model, tiny.processor),
        omnisteer.wrap(tiny.model, mode, processor=tiny.processor),
    )
    inputs = omnisteer.prepare(tiny.processor, tiny.conversation())
    (expected,) = steered.generate(**inputs, max_new_tokens=6, output_steering=True).steering
    assert (expected.changed_token_count > 0) == (mode != "plain")
    assert (
        engine.generate([build_request(engine, tiny.conversation(), 6, mode, output_steering=True)])[0].steering
        == expected
    )
