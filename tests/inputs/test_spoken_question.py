"""An audio part with `"evidence": False` belongs to the question, and stays in every branch."""

import pytest
import torch

import omnisteer
from tests.oracle import STEPS, append_tokens, assert_same_distribution, encode, generate, get_reply
from tests.tiny import FAMILIES, build, make_audio, make_evidence, make_image, make_user_turn, make_video

SPOKEN = make_audio(3) | {"evidence": False}


@torch.no_grad()
def run_plain(tiny, parts, reply):
    inputs = append_tokens(encode(tiny, make_user_turn(*parts)), reply[:-1])
    return tiny.model(**inputs, use_cache=False).logits[0, -STEPS:]


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in ("qwen2_5_vl", "smolvlm")])
def test_the_question_stays_in_the_branches_without_audio_evidence(family):
    tiny = build(family)
    images = [make_image()] if "image" in tiny.kinds else []
    inputs = omnisteer.prepare(tiny.processor, make_user_turn(*images, make_audio(0), make_evidence(), SPOKEN))
    for mode, options, branch in (
        ("aad", {}, [*images, make_evidence()]),
        ("contrastive", {"anchor": "text", "beta": 0}, [make_evidence()]),
    ):
        output = generate(tiny, inputs, "wrapper", mode, options)
        full = run_plain(tiny, [*images, make_audio(0), make_evidence(), make_audio(3)], get_reply(output))
        side = run_plain(tiny, [*branch, make_audio(3)], get_reply(output))
        assert_same_distribution(
            torch.cat(output.scores), 1.5 * full - 0.5 * side if mode == "aad" else 1.5 * side - 0.5 * full
        )


def test_a_spoken_question_is_no_evidence_in_a_mixed_batch():
    tiny = build("qwen2_5_omni")
    rows = [
        make_user_turn(make_image(), SPOKEN),
        make_user_turn(SPOKEN, make_audio(0)),
        make_user_turn(make_audio(6), make_image(1)),
    ]
    output = generate(tiny, omnisteer.prepare(tiny.processor, rows), "wrapper", "aad", {}, output_steering=True)
    assert [trace.modalities for trace in output.steering] == [{"vision"}, {"audio"}, {"vision", "audio"}]
    reply = get_reply(output, 1)
    expected = 1.5 * run_plain(tiny, [make_audio(3), make_audio(0)], reply) - 0.5 * run_plain(
        tiny, [make_audio(3)], reply
    )
    assert_same_distribution(torch.stack(output.scores)[:, 1], expected)


def test_an_interleaved_soundtrack_is_removed_and_the_question_is_preserved():
    tiny = build("qwen2_5_omni")
    inputs = omnisteer.prepare(
        tiny.processor, make_user_turn(make_video() | {"soundtrack": make_audio(0)["audio"]}, SPOKEN)
    )
    output = generate(tiny, inputs, "wrapper", "aad", {})
    reply, muted = get_reply(output), omnisteer.prepare(tiny.processor, make_user_turn(make_video(), make_audio(3)))
    with torch.no_grad():
        full, side = (tiny.model(**append_tokens(one, reply[:-1])).logits[0, -STEPS:] for one in (inputs, muted))
    assert_same_distribution(torch.cat(output.scores), 1.5 * full - 0.5 * side)


def test_an_image_cannot_be_part_of_the_question():
    with pytest.raises(omnisteer.OmnisteerError, match="evidence"):
        omnisteer.prepare(build("gemma4").processor, make_user_turn(make_image() | {"evidence": False}))
