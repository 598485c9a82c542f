import json
from pathlib import Path
from string import ascii_uppercase

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omnisteer.diagnostics.judges.choice import parse_choice
from omnisteer.errors import OmnisteerError


@pytest.mark.parametrize(("split", "min_accuracy"), [("tuning", 0.99), ("held_out", 0.97), ("held_out_2", 0.96)])
def test_accuracy_on_labelled_replies(split, min_accuracy):
    path = Path(__file__).with_name("replies") / f"choices_{split}.jsonl"
    rows = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
    mismatches = [row for row in rows if parse_choice(row["reply"], row["options"]) != row["choice"]]
    assert len(mismatches) <= (1 - min_accuracy) * len(rows), mismatches


@pytest.mark.parametrize("form", ["{}", "({})", "The answer is {}.", "**{}**", "Option {}", '{{"answer": "{}"}}'])
def test_every_letter_is_parsed(form):
    options = [f"thing {number}" for number in range(26)]
    assert [parse_choice(form.format(letter), options) for letter in ascii_uppercase] == list(range(26))


@pytest.mark.parametrize("reply", ["", "I notice a dog.", "Not sure", "No idea.", "A or B", "A bird.", "C", "A. No"])
def test_reply_without_a_choice_gives_none(reply):
    assert parse_choice(reply, ["Yes", "No"]) is None


@pytest.mark.parametrize(("reply", "options"), [(None, ["a", "b"]), ("A", ["a"]), ("A", "ab"), ("A", ["a"] * 27)])
def test_invalid_arguments_are_rejected(reply, options):
    with pytest.raises(OmnisteerError):
        parse_choice(reply, options)


@settings(derandomize=True, deadline=None)
@given(st.text(), st.lists(st.text(), min_size=2, max_size=5))
def test_any_text_gives_an_option_or_none(reply, options):
    assert parse_choice(reply, options) in (None, *range(len(options)))


@pytest.mark.parametrize("fragment", ["A. dog\n", "A or ", "_", "\\boxed{", "1", "word. "])
def test_answer_is_found_after_repetitive_text(fragment):
    """A pattern that backtracks would hang here."""
    assert parse_choice(fragment * (8_000 // len(fragment)) + "\nThe answer is B.", ["dog", "cat", "11"]) == 1


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("<B>", 1),
        ("<C> B </C>", 1),
        ("<B></B>", 1),
        ("<b>cow</b>", 2),
        ("The options are: A. dog B. cat C. cow D. sheep. The one that bleats is: D", 3),
        ("Of (A) dog, (B) cat, (C) cow and (D) sheep, the woolly one is: D\nIt bleats.", 3),
        ("A. dog\nB. cat\nC. cow\nD. sheep\nD", 3),
        ("A. dog\nB. cat\nC. cow\nD. sheep", None),
        ("B. cat\n\nThe reason is: dogs bark.", 1),
    ],
)
def test_tags_and_quoted_options(reply, expected):
    assert parse_choice(reply, ["dog", "cat", "cow", "sheep"]) == expected
