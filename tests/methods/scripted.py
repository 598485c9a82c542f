"""Query results with given probabilities, for testing a method's decisions without a model."""

import torch

from omnisteer.methods import QueryResult

_FILLERS = [f"filler{index}" for index in range(600)]
_WORDS = ["dog", "Dog", "cat", "cow", "pug", "yes", "no", "A", "B", "Answer", ":", "The", "$", "4", "9", "."]
VOCABULARY = [*_WORDS, *_FILLERS, "Biscuit", "Oslo"]
PRIOR = {"filler0": 0.2, "filler1": 0.2, "dog": 0.1, "cat": 0.1, "cow": 0.1, "pug": 0.01}


def build_result(*steps, word_probabilities=()):
    """Each step maps tokens to probabilities. The fillers share the remainder, and any other token has 1e-9."""
    probabilities = torch.full((len(steps), len(VOCABULARY)), 1e-9, dtype=torch.float64)
    for row, step in zip(probabilities, steps, strict=True):
        row[len(_WORDS) : len(_WORDS) + len(_FILLERS)] = (1 - sum(step.values())) / len(_FILLERS) + 1e-8
        for token, probability in step.items():
            row[VOCABULARY.index(token)] = probability
    token_ids = probabilities.argmax(-1).tolist()
    text = " ".join(VOCABULARY[token_id] for token_id in token_ids)
    word_log_probs = torch.tensor(word_probabilities).log()
    return QueryResult(probabilities.log(), word_log_probs, token_ids, text, VOCABULARY.__getitem__)
