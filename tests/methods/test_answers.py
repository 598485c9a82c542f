"""Decisiveness and opposition of short answers, against values worked by hand."""

import pytest

from omnisteer.methods.answers import Answer, split_words
from tests.methods.scripted import PRIOR, build_result


def build_answer(*steps, prior=(PRIOR,)):
    return Answer(build_result(*steps), Answer(build_result(*prior)))


@pytest.mark.parametrize(
    ("steps", "prior", "expected"),
    [
        ([{"dog": 0.4, "Dog": 0.15}, {".": 0.2}], [PRIOR], 0.5),
        ([{"The": 0.3}, {"dog": 0.55}], [PRIOR], 0.5),
        ([{"yes": 0.9, "no": 0.1}], [{"yes": 0.875, "no": 0.125}], 0.2),
        ([{"yes": 0.6, "no": 0.4}], [{"yes": 0.875, "no": 0.125}], 0.0),
        ([{"$": 0.5}, {"4": 0.9}, {"9": 0.2}], [PRIOR], 0.18),
        ([{"Answer": 1}, {":": 1}, {"A": 0.8}], [{"Answer": 1}, {":": 1}, {"B": 0.5, "A": 0.2}], 0.75),
        ([{".": 0.9}], [PRIOR], 0.0),
    ],
    ids=["spellings", "article", "confident prior", "below prior", "number", "shared prefix", "no content"],
)
def test_decisiveness(steps, prior, expected):
    assert build_answer(*steps, prior=prior).decisiveness == pytest.approx(expected, abs=1e-3)


def test_bayes_factor_divides_the_odds_by_the_prior_odds():
    pug, cat = build_answer({"pug": 0.6, "dog": 0.1, "cat": 0.02}), build_answer({"cat": 0.9})
    assert pug.compute_bayes_factor(cat) == pytest.approx((0.6 / 0.02) / (0.01 / 0.1))


@pytest.mark.parametrize(
    ("own", "other", "expected"),
    [
        ([{"dog": 0.8}], [{"cat": 0.9}], True),
        ([{"$": 1}, {"4": 0.8}], [{"$": 1}, {"9": 0.9}], True),
        ([{"A": 0.8, "B": 0.1}], [{"B": 0.9}], True),
        ([{"dog": 0.8}], [{"The": 0.9}, {"Dog": 0.9}], False),
        ([{"pug": 0.8, "dog": 0.1}], [{"dog": 0.9}], False),
        ([{"Biscuit": 0.9}], [{"dog": 0.9}], False),
        ([{"dog": 0.8}], [{"cat": 0.999}], False),
    ],
    ids=["labels", "numbers", "letters", "same word", "synonym", "off topic", "far less certain"],
)
def test_opposes(own, other, expected):
    prior = [PRIOR | {"4": 0.02, "9": 0.02, "A": 0.02, "B": 0.02}]
    assert build_answer(*own, prior=prior).opposes(build_answer(*other, prior=prior)) is expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [("A dog.", {"dog"}), ("Answer: A", {"answer", "A"}), ("The Drums", {"drum"}), ("是狗。", {"是", "狗"})],
)
def test_split_words(text, expected):
    assert split_words(text) == expected
