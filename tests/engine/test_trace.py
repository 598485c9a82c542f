"""`output_steering=True` against the oracle's logits."""

import pytest

import omnisteer
from tests.oracle import Oracle
from tests.tiny import QUESTION, build, make_image, make_user_turn


@pytest.mark.parametrize("family", ["qwen2_5_omni", "gemma4"])
@pytest.mark.parametrize("settings", [{}, {"num_beams": 3, "num_return_sequences": 2}], ids=["greedy", "beams"])
def test_the_trace_counts_the_steps_at_which_the_top_token_changed(family, settings):
    tiny = build(family)
    conversations, options = [tiny.conversation(), make_user_turn(make_image(), QUESTION)], {"alpha": 1.0, "beta": 0.01}
    steered = omnisteer.wrap(tiny.model, "contrastive", processor=tiny.processor, **options)
    inputs = omnisteer.prepare(tiny.processor, conversations)
    output = steered.generate(**inputs, max_new_tokens=6, output_steering=True, **settings)
    assert output.sequences.equal(steered.generate(**inputs, max_new_tokens=6, **settings))
    copy_count, oracle = len(output.steering) // 2, Oracle(tiny, conversations[0])
    for trace, reply in zip(output.steering[:copy_count], output.sequences[:, -6:].tolist(), strict=False):
        expected = (
            oracle.compute_scores(reply, "contrastive", **options).argmax(-1) != oracle.compute_plain(reply).argmax(-1)
        ).sum()
        assert (trace.mode, trace.applied, trace.modalities) == ("contrastive", True, {"vision", "audio", "text"})
        assert trace.changed_token_count == expected > 0
    last = output.steering[-1]
    assert (last.applied, last.modalities, last.changed_token_count) == (False, {"vision"}, 0)
