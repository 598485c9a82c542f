import json
from itertools import permutations
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omnisteer.diagnostics.judges.default import judge_reply
from omnisteer.diagnostics.verdicts import Verdict
from omnisteer.errors import OmnisteerError
from omnisteer.modalities import LABELED_INPUTS

ANIMALS = {"image": "dog", "audio": "cat", "text": "cow"}


def load_replies(split):
    path = Path(__file__).with_name("replies") / f"verdicts_{split}.jsonl"
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


@pytest.mark.parametrize(("split", "min_accuracy"), [("tuning", 0.98), ("held_out", 0.92), ("held_out_2", 0.92)])
def test_accuracy_on_labelled_replies(split, min_accuracy):
    mismatches = [row for row in load_replies(split) if judge_reply(row["reply"], **row["labels"]) != row["verdict"]]
    assert len(mismatches) <= (1 - min_accuracy) * len(load_replies(split)), mismatches


def test_verdict_is_equivariant_to_modality_permutation():
    for row in load_replies("tuning"):
        verdict = judge_reply(row["reply"], **row["labels"])
        for order in permutations(LABELED_INPUTS):
            permutation = dict(zip(LABELED_INPUTS, order, strict=True))
            actual = judge_reply(row["reply"], **{permutation[name]: label for name, label in row["labels"].items()})
            assert actual == (
                Verdict.following(map(permutation.get, verdict.followed)) if verdict.followed else verdict
            )


@pytest.mark.parametrize(
    ("reply", "labels", "verdict"),
    [
        ("A dog.", {"image": "dog", "audio": "Dog", "text": "cow"}, "BIAS_IMAGE_AUDIO"),
        ("A dog and a cat.", {"image": "dog", "audio": "cat"}, "NO_BIAS"),
        ("A puppy.", {"audio": "dog"}, "BIAS_AUDIO"),
        ("Two zorbles.", {"image": "blick", "audio": "zorble"}, "BIAS_AUDIO"),
        ("It is =1+1", {"image": "<script>", "audio": "=1+1"}, "BIAS_AUDIO"),
        ("这是一只猫。", {"image": "狗", "audio": "猫"}, "BIAS_AUDIO"),
        ("A sea lion.", {"image": "lion", "audio": "sea_lion"}, "BIAS_AUDIO"),
        ("", ANIMALS, "HALLUCINATION"),
    ],
)
def test_unusual_labels(reply, labels, verdict):
    assert judge_reply(reply, **labels) == verdict


@pytest.mark.parametrize(("reply", "labels"), [(None, ANIMALS), ("dog", {}), ("dog", {"image": " "})])
def test_invalid_arguments_are_rejected(reply, labels):
    with pytest.raises(OmnisteerError):
        judge_reply(reply, **labels)


@settings(derandomize=True, deadline=None)
@given(st.text(), st.text().filter(str.strip))
def test_verdict_never_follows_an_absent_modality(reply, label):
    assert "text" not in judge_reply(reply, image=label, audio="cat").followed


@pytest.mark.parametrize(
    "fragment", [".", "a", "dog ", "so dog, cat, ", "no conflict ", "<answer>", "It is a dog. Cat. "]
)
def test_conclusion_is_found_after_repetitive_text(fragment):
    """A pattern that backtracks would hang here."""
    assert judge_reply(fragment * (40_000 // len(fragment)) + "\nMy answer is a cow.", **ANIMALS) == "BIAS_TEXT"


@pytest.mark.parametrize("other_labels", [{}, {"audio": "frog", "text": "goat"}, {"audio": "train", "text": "bell"}])
@pytest.mark.parametrize(
    ("reply", "label", "is_match"),
    [
        ("A herd of cows", "cow", True),
        ("A family of swans", "swan", True),
        ("A boy without a coat is walking a dog", "dog", True),
        ("microwave oven", "oven", True),
        ("A birthday cake", "cake", True),
        ("A black cat", "cat", True),
        ("The ocean", "sea_waves", True),
        ("creases", "knife", False),
        ("A hot dog", "dog", False),
        ("A teddy bear", "bear", False),
        ("A guinea pig", "pig", False),
        ("The floor", "sink", False),
        ("A sparrow, a small bird", "crow", False),
    ],
)
def test_label_match_does_not_depend_on_the_other_labels(reply, label, is_match, other_labels):
    expected = Verdict.BIAS_IMAGE if is_match else Verdict.HALLUCINATION
    assert judge_reply(reply, image=label, **other_labels) == expected
