from hypothesis import given, settings
from hypothesis import strategies as st

from omnisteer.engine.alignment import align_tokens


def test_text_between_two_removed_parts_is_found():
    assert align_tokens([1, 9, 9, 9, 2, 3, 8, 8, 4], [1, 2, 3, 4]) == [0, -1, -1, -1, 1, 2, -1, -1, 3]


def test_a_token_that_changed_at_the_seam_is_not_matched():
    assert align_tokens([1, 9, 9, 2, 3], [1, 7, 3]) == [0, -1, -1, -1, 2]


@settings(derandomize=True, max_examples=100)
@given(st.lists(st.integers(0, 4), max_size=30), st.lists(st.integers(0, 4), max_size=30))
def test_matches_are_equal_tokens_in_order(full, branch):
    matches = [
        (token, position) for token, position in zip(full, align_tokens(full, branch), strict=True) if position >= 0
    ]
    assert all(branch[position] == token for token, position in matches)
    assert [position for _, position in matches] == sorted({position for _, position in matches})
