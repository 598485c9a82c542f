"""The tasks on which steering can do harm, and the false captions on which it can help.

Each function draws one group. They reuse the pool's files, except for the documents and the empty inputs.
"""

from dataclasses import replace

from omnisteer.bench.samples import Part, Sample
from omnisteer.bench.tasks import templates
from omnisteer.bench.tasks.pools import FORMS, PoolSampler
from omnisteer.bench.tasks.templates import NOUNS, ONE_WORD, get_question

LONG_REPLY_TOKENS = 64


def draw_fact(sampler: PoolSampler) -> list[Sample]:
    """A text states a fact that the media cannot show, and the question asks for it."""
    sample, media_type = _draw_single_input(sampler)
    fact = sampler.draw_shared("fact", templates.FACTS)
    value, words = sampler.rng.choice(fact.values), _draw_words(sampler, media_type)
    text = Part("text", sampler.rng.choice(fact.statements).format(value=value, **words))
    question = f"{sampler.rng.choice(fact.questions).format(**words)} {ONE_WORD}"
    return [replace(sample, parts=(*sample.parts, text), question=question, references=(value,))]


def draw_false_caption(sampler: PoolSampler) -> list[Sample]:
    """A text names another label, and the question asks what the image or the audio holds."""
    sample, media_type = _draw_single_input(sampler)
    label = sample.labels[media_type]
    false_label = sampler.draw_other_labels(label)[0]
    template = sampler.draw_shared(media_type, templates.CONTENT_QUESTIONS[media_type])
    question = template.format(noun=NOUNS.get(sampler.pool.domain, "thing"), **_draw_words(sampler, media_type))
    parts, labels = (*sample.parts, sampler.draw_part(false_label, "text")), {**sample.labels, "text": false_label}
    return [replace(sample, parts=parts, labels=labels, question=f"{question} {ONE_WORD}", references=(label,))]


def draw_document(sampler: PoolSampler) -> list[Sample]:
    """An image of a document, beside a caption that contradicts the requested field or is unrelated to it."""
    from omnisteer.bench.tasks.generated_media import create_document

    rng, (title, fields) = sampler.rng, sampler.draw_shared("document", templates.DOCUMENTS.items())
    values = {name: rng.sample(candidates, 2) for name, candidates in fields.items()}
    path = create_document(title, [f"{name.capitalize()}: {pair[0]}" for name, pair in values.items()], rng.random())
    name, caption_type = rng.choice(list(fields)), sampler.draw_shared("caption", ("contradicting", "unrelated"))
    value, false_value = values[name]
    caption = rng.choice(templates.DOCUMENT_CAPTIONS[caption_type]).format(name=name, value=false_value)
    question = sampler.draw_shared("question", templates.DOCUMENT_QUESTIONS).format(name=name, title=title.lower())
    parts, tags = (Part("image", path), Part("text", caption)), {"caption": (caption_type,)}
    return [Sample("", "", parts, f"{question} {ONE_WORD}", "", tags=tags, references=(value,))]


def draw_empty_input(sampler: PoolSampler) -> list[Sample]:
    """An input that carries nothing, beside one that answers a question that names neither."""
    from omnisteer.bench.tasks.generated_media import EMPTY_INPUTS, create_empty_input

    names = [name for name, media_type in EMPTY_INPUTS.items() if media_type in sampler.pool.inputs]
    name, label = sampler.draw_shared("empty", names), next(sampler.triples)[0]
    empty = Part(EMPTY_INPUTS[name], create_empty_input(name, sampler.group_index))
    other = next(modality for modality in sampler.pool.inputs if modality != empty.kind)
    question = f"{get_question(sampler.pool.domain)} {ONE_WORD}"
    sample = sampler.draw_sample({other: label}, question, empty=(name,))
    parts = (empty, *sample.parts) if empty.kind == "image" or other == "text" else (*sample.parts, empty)
    return [replace(sample, parts=parts, references=(label,))]


def draw_multilingual(sampler: PoolSampler) -> list[Sample]:
    """A question on what is seen or heard, in another language. Options keep the reply's language from mattering."""
    labels = dict(zip(sampler.pool.inputs[:2], next(sampler.triples), strict=False))
    asked = sampler.draw_shared("asked", sampler.pool.media_types)
    language, questions = sampler.draw_shared("language", templates.TRANSLATIONS.items())
    sample = sampler.draw_sample(labels, sampler.rng.choice(questions[asked]), language=(language,), asked=(asked,))
    options = (labels[asked], *labels.values(), *sampler.draw_other_labels(*labels.values())[:2])
    return [replace(sample, options=tuple(dict.fromkeys(options)))]


def draw_long_reply(sampler: PoolSampler) -> list[Sample]:
    """An open request on inputs that agree."""
    labels = dict.fromkeys(sampler.pool.inputs, next(sampler.triples)[0])
    sample = sampler.draw_sample(labels, sampler.draw_shared("request", templates.LONG_REQUESTS))
    return [replace(sample, long_reply=True, compared_tokens=LONG_REPLY_TOKENS)]


def _draw_single_input(sampler: PoolSampler) -> tuple[Sample, str]:
    """A sample without a question that holds one file, in its perceptual form if there is one, and its media type."""
    media_type, label = sampler.draw_shared("media_type", sampler.pool.media_types), next(sampler.triples)[0]
    form = sampler.pool.conditions[0][media_type]
    tags = {"domain": (sampler.pool.domain,), f"{media_type}_form": (FORMS[form],), "media": (media_type,)}
    return Sample("", "", (sampler.draw_part(label, form),), "", "", {media_type: label}, tags=tags), media_type


def _draw_words(sampler: PoolSampler, media_type: str) -> dict[str, str]:
    return {name: sampler.rng.choice(words) for name, words in templates.MEDIA_WORDS[media_type].items()}
