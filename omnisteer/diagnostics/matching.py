"""Text metrics that need no model: normalized match with reference answers, and repetition."""

import re
import unicodedata
from collections.abc import Iterable

_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # In these scripts each character is a token.
_TOKEN = re.compile(rf"(?:(?<![\w-])-)?\d+(?:\.\d+)?|[{_UNSPACED}]|(?:[^\W\d_{_UNSPACED}]|[\u0900-\u0dff])+")
_NUMBER_WORDS = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"),
    *("thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen", "twenty"),
)
_DIGITS = {word: str(number) for number, word in enumerate(_NUMBER_WORDS)}
_ARTICLES = frozenset({"a", "an", "the"})
_NEGATIONS = frozenset({"not", "never", "neither", "nor"})


def tokenize_normalized(text: str) -> list[str]:
    """The words and numbers of `text`, without case, Latin accents, punctuation, and the formatting of numbers."""
    text = re.sub("(?<=[a-z])[\u0300-\u036f]+", "", unicodedata.normalize("NFKD", text).casefold())
    text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", re.sub("n['’]t\\b", " not", unicodedata.normalize("NFC", text)))
    tokens = (token.rstrip("0").rstrip(".") if "." in token else token for token in _TOKEN.findall(text))
    return [_DIGITS.get(token, token) for token in tokens]


def matches_reference(reply: str, references: Iterable[str]) -> bool:
    """Whether `reply` holds one of `references` as whole tokens, not directly after a negation. Ignores articles."""
    reply_tokens = _remove_articles(tokenize_normalized(reply))
    for reference in references:
        if not (tokens := _remove_articles(tokenize_normalized(reference))):
            if reference.strip() == reply.strip():  # Symbols only.
                return True
        elif any(
            reply_tokens[start : start + len(tokens)] == tokens
            and not (start and reply_tokens[start - 1] in _NEGATIONS)
            for start in range(len(reply_tokens))
        ):
            return True
    return False


def compute_repetition(text: str) -> float:
    """The share of the word trigrams of `text` that repeat an earlier one. 0 for under three words."""
    tokens = tokenize_normalized(text)
    trigrams = list(zip(tokens, tokens[1:], tokens[2:], strict=False))
    return 1 - len(set(trigrams)) / len(trigrams) if trigrams else 0.0


def _remove_articles(tokens: list[str]) -> list[str]:
    return [token for token in tokens if token not in _ARTICLES] or tokens
