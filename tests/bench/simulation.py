"""Simulated replies of two modes to real samples, with a known true effect."""

from dataclasses import replace

import numpy as np

from omnisteer.bench.results import Answer, Record

VERDICTS = ("BIAS_IMAGE", "BIAS_AUDIO", "BIAS_TEXT", "NO_BIAS", "HALLUCINATION")
VERDICT_PROBABILITIES = (0.4, 0.15, 0.2, 0.1, 0.15)
_VERDICT_BOUNDS = np.cumsum(VERDICT_PROBABILITIES)[:-1].tolist()


def get_cluster_key(sample, factor):
    """`factor` is "sample", "group", or a media type. A sample without that media type is its own cluster."""
    if factor == "group":
        return sample.group
    return next((part.value for part in sample.parts if part.kind == factor), sample.id)


def draw_uniforms(samples, random, factors, correlation):
    """One uniform variate for each sample: with probability `correlation`, that of its cluster in one of `factors`."""
    by_factor = []
    for factor in factors:
        indices = np.unique([get_cluster_key(sample, factor) for sample in samples], return_inverse=True)[1]
        by_factor.append(random.random(indices.max() + 1)[indices])
    shared = np.choose(random.integers(len(factors), size=len(samples)), by_factor)
    return np.where(random.random(len(samples)) < correlation, shared, random.random(len(samples)))


def build_answer(sample, uniform, accuracy):
    if sample.scorer == "comparison":
        return Answer("a b c d e f " + "f " * int(10 * uniform))
    if sample.scorer == "reference":
        return Answer("", correct=uniform < accuracy)
    if not sample.options:
        return Answer("", verdict=VERDICTS[sum(uniform > bound for bound in _VERDICT_BOUNDS)])
    correct = uniform < accuracy
    return Answer("", choice=(sample.answer + (not correct)) % len(sample.options), correct=correct)


def generate_records(samples, random, factors=("sample",), correlation=1.0, accuracy=0.5, gains=None):
    """The modes "plain" and "steered" draw independently. `gains` maps a task to the rise in accuracy of "steered"."""
    plain, steered = (draw_uniforms(samples, random, factors, correlation).tolist() for _ in range(2))
    return [
        Record(
            sample,
            {
                "plain": build_answer(sample, plain_uniform, accuracy),
                "steered": build_answer(sample, steered_uniform, accuracy + (gains or {}).get(sample.task, 0)),
            },
        )
        for sample, plain_uniform, steered_uniform in zip(samples, plain, steered, strict=True)
    ]


def drop_tags(samples):
    """Without breakdowns a comparison is several times faster, and its primary tests are the same."""
    return [replace(sample, tags={}) for sample in samples]
