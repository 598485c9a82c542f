"""Short answers from single inputs: how decisive each is, and whether one is evidence against another.

`balanced` and the conflict score both use these definitions. Each quantity is relative to the prior, which is the
model's answer without evidence, or to another input's answer, so that no model needs calibration.
"""

import re
from collections import Counter
from itertools import takewhile

from omnisteer.methods.base import Branch, Query, QueryResult

# Open replies start with the same words whatever the inputs hold, and differ in wording where the inputs agree.
ONE_WORD_INSTRUCTION = "Answer with one word."
_MAX_ANSWER_TOKENS = 8
_CANDIDATE_COUNT = 512
_MAX_EXPECTED_RANK = 320
_ARTICLES = ("a", "an", "the")
_MAX_PROBABILITY = 1 - 1e-6
_MIN_PROBABILITY = 1e-12
_MIN_SYNONYM_PROBABILITY = 0.005
_MAX_UNCERTAINTY_RATIO = 20  # An answer's uncertainty is 1 - decisiveness.
_MIN_UNCERTAINTY = 0.005


def build_answer_query(*modalities: str) -> Query:
    """The query for a one-word answer from these modalities alone. With none, its result is the prior."""
    return Query(Branch(frozenset(modalities), ask=ONE_WORD_INSTRUCTION), max_new_tokens=_MAX_ANSWER_TOKENS)


def split_words(text: str) -> frozenset[str]:
    """Case-folded words, without articles and plural endings. The option letter "A" is a word.

    Each character outside ASCII is a word of its own, because some scripts have no spaces.
    """
    words = re.findall(r"[a-zA-Z]+|\d+|[^\W\d_]", re.sub(r"^\W*A (?=\w)", "", text))
    words = [word if len(word) == 1 and word.isascii() else word.casefold() for word in words]
    return frozenset(word.removesuffix("s") if len(word) > 3 else word for word in words if word not in _ARTICLES)


class Answer:
    """One branch's greedy answer, from its first content token to its first punctuation mark or line break.

    Attributes:
        decisiveness: (p - p_prior) / (1 - p_prior), or 0 if that is negative. p is the answer's probability in its
            own branch, and p_prior in the branch without evidence. So a confident guess, such as "yes", scores low.
        is_expected: Whether the answer starts with one of the prior's 320 likeliest words. "Dog" is expected for
            "Which animal is it?", and "Maria" is not. Only expected answers can oppose each other.
    """

    def __init__(self, result: QueryResult, prior: Answer | None = None) -> None:
        tokens = [result.decode_token(token_id).casefold() for token_id in result.token_ids]
        start = next((index for index in range(len(tokens)) if _is_content_start(tokens, index)), len(tokens))
        self._tokens = list(takewhile(_is_content, tokens[start:]))
        self._candidates = [_pool_candidates(result, start + index) for index in range(len(self._tokens))]
        self._prior = prior or self
        self.text = result.text
        self.words = split_words(re.split(r"[.,!。](?!\d)", result.text)[0])
        self.prior_probability = self._prior.get_probability(self)
        self.decisiveness = max(0.0, 1 - (1 - self.get_probability(self)) / (1 - self.prior_probability))
        self.is_expected = self._prior._get_rank(self) < _MAX_EXPECTED_RANK

    def get_probability(self, other: Answer) -> float:
        """An upper bound on this branch's probability of `other`: it ends at the token where the two diverge."""
        probability = 1.0 if self._tokens and other._tokens else 0.0
        for candidates, token, other_token in zip(self._candidates, self._tokens, other._tokens, strict=False):
            probability *= candidates.get(other_token, min(candidates.values()))
            if token != other_token:
                break
        return min(max(probability, _MIN_PROBABILITY), _MAX_PROBABILITY)

    def compute_bayes_factor(self, other: Answer) -> float:
        """The factor by which this input multiplies the prior odds of its own answer against `other`."""
        odds = self.get_probability(self) / self.get_probability(other)
        return odds * other.prior_probability / self.prior_probability

    def opposes(self, other: Answer) -> bool:
        """Whether this is a credible answer, from an input that is evidence against `other`."""
        is_same = self.words <= other.words or other.words <= self.words  # "Dog" and "a dog barking".
        is_off_topic = not (self.is_expected and other.is_expected)
        # An overconfident model reads a blank image with a decisiveness of 0.5, but a caption with 0.999.
        is_outclassed = 1 - self.decisiveness > _MAX_UNCERTAINTY_RATIO * max(1 - other.decisiveness, _MIN_UNCERTAINTY)
        is_compatible = self.compute_bayes_factor(other) <= 1 or self._has_synonym(other)
        return not (is_same or is_off_topic or is_outclassed or is_compatible)

    def _has_synonym(self, other: Answer) -> bool:
        """Whether `other` is a likely second choice ("pug", then "dog"), other than a letter, a digit, yes or no."""
        return (
            self._get_rank(other) == 1
            and self.get_probability(other) >= _MIN_SYNONYM_PROBABILITY
            and len(other._tokens[0]) > 1
            and self._prior._get_rank(other) > 1
        )

    def _get_rank(self, other: Answer) -> int:
        """The index of the first token of `other` among this branch's candidates, or their maximum count."""
        candidates = list(self._candidates[0]) if self._tokens and other._tokens else []
        return candidates.index(other._tokens[0]) if candidates and other._tokens[0] in candidates else _CANDIDATE_COUNT


def _pool_candidates(result: QueryResult, index: int) -> dict[str, float]:
    """The probabilities of the likeliest tokens at `index`, pooled over letter case and spaces, in descending order."""
    log_probs = result.step_log_probs[index]
    probabilities, token_ids = log_probs.exp().topk(min(_CANDIDATE_COUNT, len(log_probs)))
    pooled: Counter[str] = Counter()
    for token_id, probability in zip(token_ids.tolist(), probabilities.tolist(), strict=True):
        pooled[result.decode_token(token_id).casefold()] += probability
    return dict(pooled.most_common())


def _is_content(token: str) -> bool:
    """False for whitespace, for the end of a phrase, and for a special token such as `<|im_end|>`."""
    return bool(token) and token[0] not in ".,!。<"


def _is_content_start(tokens: list[str], index: int) -> bool:
    """False for an article and for leading symbols. A byte of a multi-byte character decodes to U+FFFD."""
    is_article = tokens[index] in _ARTICLES and "".join(tokens[index + 1 : index + 2]).isalnum()
    return not is_article and re.search(r"[^\W_]|\ufffd", tokens[index]) is not None
