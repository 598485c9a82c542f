"""CAD's coefficients, against values worked by hand and against the oracle."""

import pytest
import torch
from scipy.spatial.distance import jensenshannon

from omnisteer.methods import Branch, RequestContext, Step, make_method
from tests.methods.scripted import build_result
from tests.oracle import ROUTES, Oracle, assert_exact, generate, get_reply
from tests.tiny import QUESTION, build, make_audio, make_image, make_user_turn

PRESENT = frozenset({"vision", "audio"})
BRANCHES = [Branch(frozenset(keep)) for keep in ({"audio"}, {"vision"}, PRESENT, ())]


def compute_coefficients(relevance, audio, video, joint, **options):
    """Of the audio, video, joint and text branches. Each answer is the probabilities of dog, cat and cow."""
    method = make_method("cad", **options)
    modality_query, *queries = method.queries(PRESENT)
    modality_result = build_result({"dog": 1}, word_probabilities=relevance)
    answers = dict(zip(BRANCHES, (audio, video, joint), strict=False))
    results = {q: build_result(dict(zip(("dog", "cat", "cow"), answers[q.branch], strict=True))) for q in queries}
    decoder = method.specialize(RequestContext(PRESENT, PRESENT, {modality_query: modality_result, **results}))
    logits = dict(zip(BRANCHES, torch.eye(4)[:, None, None], strict=True))
    step = Step(PRESENT, logits, {modality_query: modality_result.word_log_probs[None, None]})
    return decoder.combine(step).flatten().tolist()


@pytest.mark.parametrize(
    ("audio", "video", "joint", "unreliability"),
    [
        ((0.9, 0.1, 0), (0.6, 0, 0.4), (0.6, 0.4, 0), 0),
        ((0.9, 0.1, 0), (0.6, 0, 0.4), (0, 1, 0), 0.5 * 0.2),
        ((0.9, 0.1, 0), (0, 0.8, 0.2), (0, 1, 0), 0.7 * 0.8 - 0.5 * 0.6),
        ((0.9, 0.1, 0), (0, 0.8, 0.2), (1, 0, 0), 0),
        ((0.9, 0.1, 0), (0, 0.8, 0.2), (0, 0, 1), 0.7 * 0.8),
        ((0.5, 0.4, 0.1), (0.5, 0.4, 0.1), (0.4, 0.5, 0.1), 0),
    ],
    ids=["all agree", "joint differs", "follows the weaker", "follows the stronger", "third answer", "low conflict"],
)
def test_transfer_from_the_joint_coefficient(audio, video, joint, unreliability):
    mixture = [0.7 * p_audio + 0.5 * p_video for p_audio, p_video in zip(audio, video, strict=True)]
    conflict = (1 / 1.2) * (jensenshannon(audio, video, 2) ** 2 + jensenshannon(joint, mixture, 2) ** 2) / 2
    amount = 0.5 * conflict * unreliability * 3
    expected = [1.75 + amount * 1.75 / 3, 1.25 + amount * 1.25 / 3, 3 - amount, -2]
    assert compute_coefficients((0.5, 0.3, 0.2), audio, video, joint, lambda_=0.5) == pytest.approx(expected, abs=1e-3)


def test_transfer_is_split_equally_if_neither_coefficient_is_positive():
    audio, video, joint, _ = compute_coefficients((0.1, 0.1, 0.8), (1, 0, 0), (0, 1, 0), (0, 0, 1))
    assert [audio, video, joint] == pytest.approx([-0.75 + 2.7, -0.75 + 2.7, 6 - 5.4], abs=1e-3)


@pytest.mark.parametrize("route", ROUTES)
def test_transfer_matches_the_oracle(route):
    tiny, options = build("gemma4"), {"lambda_": 40.0}
    oracle = Oracle(tiny, make_user_turn(make_image(3), make_audio(3), QUESTION))
    output = generate(tiny, oracle.get_inputs(), route, "cad", options)
    assert_exact(output, oracle, "cad", options)
    assert (oracle.compute_cad(get_reply(output), **options) - oracle.compute_mad(get_reply(output))).std() > 0.01
