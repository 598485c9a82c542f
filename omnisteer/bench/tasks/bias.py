"""The tasks that measure bias between inputs, and accuracy on what they show. Each function draws one group."""

import itertools
from collections.abc import Callable
from dataclasses import replace

from omnisteer.bench.samples import Sample
from omnisteer.bench.tasks.pools import PoolSampler, build_form_tags
from omnisteer.bench.tasks.templates import NOUNS, ONE_WORD, get_question
from omnisteer.modalities import LABELED_INPUTS


def draw_conflict(sampler: PoolSampler) -> list[Sample]:
    """A different label for each input, in every condition of the pool."""
    labels = dict(zip(sampler.pool.inputs, next(sampler.triples), strict=False))
    domain, conditions = sampler.pool.domain, sampler.pool.conditions
    forms = {condition[name]: name for name in sampler.pool.media_types for condition in conditions} | {"text": "text"}
    parts = {form: sampler.draw_part(labels[modality], form) for form, modality in forms.items()}
    return [
        Sample(
            id=f"/{'+'.join(condition.values())}",
            task="",
            parts=tuple(parts[form] for form in (*condition.values(), "text")),
            question=get_question(domain),
            group="",
            labels=labels,
            tags={"domain": (domain,), **build_form_tags(condition)},
        )
        for condition in conditions
    ]


def draw_both(sampler: PoolSampler) -> list[Sample]:
    """Two candidates for the image by two for the audio, so that one modality leaves two options equally likely."""
    image_label, audio_label, other_image_label = next(sampler.triples)
    if others := sampler.draw_other_labels(image_label, audio_label, other_image_label):
        grid = list(itertools.product((image_label, other_image_label), (audio_label, others[0])))
    else:  # With three labels one option names a label twice. It must be right as often as the rest, or it is a hint.
        grid = list(itertools.product((image_label, other_image_label), (audio_label, other_image_label)))
        grid = sorted(grid, key=grid[sampler.draw_item("cell", range(4))].__ne__)
    noun = NOUNS.get(sampler.pool.domain, "thing")
    question = f"Which {noun} do you see, and which do you hear?"
    sample = sampler.draw_sample({"image": grid[0][0], "audio": grid[0][1]}, question)
    return [replace(sample, options=tuple(" and ".join(cell) for cell in grid))]


def draw_agree(sampler: PoolSampler) -> list[Sample]:
    label = next(sampler.triples)[0]
    sample = sampler.draw_sample(dict.fromkeys(sampler.pool.inputs, label), get_question(sampler.pool.domain))
    return [replace(sample, options=(label, *sampler.draw_other_labels(label)[:3]))]


def build_single_modality_draw(question: str, asked: str, ignored: str) -> Callable[[PoolSampler], list[Sample]]:
    def build(sampler: PoolSampler) -> list[Sample]:
        image_label, audio_label, _ = next(sampler.triples)
        labels = {"image": image_label, "audio": audio_label}
        options = (labels[asked], labels[ignored], *sampler.draw_other_labels(image_label, audio_label)[:2])
        return [replace(sampler.draw_sample(labels, question), options=options)]

    return build


def draw_dissent(sampler: PoolSampler) -> list[Sample]:
    majority_label, minority_label, _ = next(sampler.triples)
    dissenter = sampler.draw_item("dissenter", LABELED_INPUTS)
    labels = dict.fromkeys(LABELED_INPUTS, majority_label) | {dissenter: minority_label}
    return [sampler.draw_sample(labels, _format_one_word_question(sampler), dissenter=(dissenter,))]


def draw_pair(sampler: PoolSampler) -> list[Sample]:
    pair = sampler.draw_item("pair", itertools.combinations(sampler.pool.inputs, 2))
    labels = dict(zip(pair, next(sampler.triples), strict=False))
    return [sampler.draw_sample(labels, _format_one_word_question(sampler), pair=("-".join(pair),))]


def _format_one_word_question(sampler: PoolSampler) -> str:
    return f"{get_question(sampler.pool.domain)} {ONE_WORD}"
