import pytest

from omnisteer.diagnostics.matching import compute_repetition, matches_reference


@pytest.mark.parametrize(
    ("reply", "reference", "expected"),
    [
        ("It was taken in OSLO.", "Oslo", True),
        ("Sao Paulo", "São Paulo", True),
        ("The total is 1,420.00 dollars.", "$1420", True),
        ("Three.", "3", True),
        ("Beatles", "The Beatles", True),
        ("这是一只狗。", "狗", True),
        ("यह कुत्ता है", "कुत्ता", True),
        ("यह कुत्ती है", "कुत्ता", False),
        ("4200", "420", False),
        ("420.5", "420", False),
        ("-5", "5", False),
        ("A caterpillar", "cat", False),
        ("It isn't Oslo.", "Oslo", False),
        ("York, in New England", "New York", False),
        ("", "Oslo", False),
        ("anything", "+", False),
    ],
)
def test_matches_reference(reply, reference, expected):
    assert matches_reference(reply, [reference]) == expected


@pytest.mark.parametrize(("text", "expected"), [("", 0), ("It is a dog.", 0), ("Dog, dog, dog, dog, dog, dog.", 0.75)])
def test_compute_repetition(text, expected):
    assert compute_repetition(text) == expected
