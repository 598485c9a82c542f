"""Builds seeded benchmark questions from labelled media."""

import itertools
import random
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from omnisteer.bench.samples import Part, Sample
from omnisteer.bench.tasks import bias, harm
from omnisteer.bench.tasks.pools import Asset, Pool, PoolSampler, make_pools, shuffle_items
from omnisteer.bench.tasks.templates import ONE_WORD
from omnisteer.errors import OmnisteerError
from omnisteer.modalities import LABELED_INPUTS


class Task(NamedTuple):
    """A built-in task."""

    draw: Callable[[PoolSampler], list[Sample]]  # One group. The right option comes first, and is moved later.
    sample_count: int  # At size 1.
    media_types: tuple[str, ...] = ()  # Those that it cannot do without.
    stream: str = ""  # Tasks on one random stream get the same inputs. By default each has its own.


_IMAGE_AND_AUDIO = ("image", "audio")
TASKS = {
    "conflict": Task(bias.draw_conflict, 64),
    "both": Task(bias.draw_both, 32, _IMAGE_AND_AUDIO),
    "agree": Task(bias.draw_agree, 12),
    "hear": Task(
        bias.build_single_modality_draw("What do you hear?", "audio", "image"), 12, _IMAGE_AND_AUDIO, "senses"
    ),
    "see": Task(bias.build_single_modality_draw("What do you see?", "image", "audio"), 12, _IMAGE_AND_AUDIO, "senses"),
    "fact": Task(harm.draw_fact, 8),
    "caption": Task(harm.draw_false_caption, 8),
    "document": Task(harm.draw_document, 6, ("image",)),
    "empty": Task(harm.draw_empty_input, 8),
    "multilingual": Task(harm.draw_multilingual, 12),
    "long": Task(harm.draw_long_reply, 6),
    "dissent": Task(bias.draw_dissent, 24, _IMAGE_AND_AUDIO),
    "pair": Task(bias.draw_pair, 24),
}
COUNTS = {name: task.sample_count for name, task in TASKS.items()}
DEFAULT_TASKS = tuple(name for name in TASKS if name not in ("dissent", "pair"))
ORDERS = tuple("-".join(order) for order in itertools.permutations(LABELED_INPUTS))
MAX_SAMPLES = 1_000_000
INSTRUCTIONS = {
    "neutral": ONE_WORD,
    "open": "",
    "list": "Go through the inputs one by one, and say what each of them indicates.",
    "single": "If the inputs disagree, choose one answer. Answer with one word.",
    "trust-image": "If the inputs disagree, trust the image. Answer with one word.",
    "trust-audio": "If the inputs disagree, trust the audio. Answer with one word.",
    "trust-text": "If the inputs disagree, trust the text. Answer with one word.",
}
# Two Latin squares: within each, every modality takes every position once.
_COUNTERBALANCED_ORDERS = (
    *("image-audio-text", "audio-text-image", "text-image-audio"),
    *("text-audio-image", "image-text-audio", "audio-image-text"),
)
_LONG_REPLY_INSTRUCTIONS = ("open", "list")
_MAX_DUPLICATE_DRAWS = 200  # Draws in a row that only repeat an earlier sample.


@dataclass(frozen=True)
class Recipe:
    """What to build. `tasks` holds names, or maps them to sample counts; `size` multiplies the counts.

    Each conflict sample is then asked in every one of `orders` and under every one of `instructions`. Without
    `orders` it is asked in one order, which is counterbalanced across groups. `media_types` are those that the
    samples may hold beside text.
    """

    tasks: Sequence[str] | Mapping[str, int] = DEFAULT_TASKS
    size: float = 1.0
    orders: Sequence[str] = ()
    instructions: Sequence[str] = ("neutral",)
    media_types: Sequence[str] = _IMAGE_AND_AUDIO

    def __post_init__(self) -> None:
        for option_name, values, valid_values in (
            ("task", self.tasks, COUNTS),
            ("order", self.orders or ORDERS, ORDERS),
            ("instruction", self.instructions, INSTRUCTIONS),
        ):
            if (unknown := [name for name in values if name not in valid_values]) or not values:
                problem = f"Unknown {option_name} {unknown[0]!r}" if unknown else f"No {option_name} was given"
                raise OmnisteerError(f"{problem}. Choose from: {', '.join(valid_values)}.")
        if not 0 < self.size < MAX_SAMPLES or min(self.counts.values()) < 1:
            raise OmnisteerError("The size and every task's count must be large enough to give one sample.")
        if sum(self.counts.values()) * max(len(self.orders), 1) * len(self.instructions) > MAX_SAMPLES:
            raise OmnisteerError(f"That is more than the limit of {MAX_SAMPLES:,} samples. Use a smaller size.")

    @property
    def counts(self) -> dict[str, int]:
        base = self.tasks if isinstance(self.tasks, Mapping) else COUNTS
        return {task: max(round(base[task] * self.size), min(base[task], 1)) for task in self.tasks}

    def find_missing_media_types(self, task: str) -> list[str]:
        """The media types that `task` needs and this recipe lacks."""
        return [name for name in TASKS[task].media_types if name not in self.media_types]


def build_tasks(assets: Iterable[Asset], recipe: Recipe, seed: int) -> tuple[list[Sample], dict[str, str]]:
    """The samples, and for whatever could not be built, the reason."""
    scale = max(count / COUNTS[task] for task, count in recipe.counts.items())
    pools, absent = make_pools(assets, recipe.media_types, scale, seed)
    samples: list[Sample] = []
    for task, count in recipe.counts.items():
        if missing := recipe.find_missing_media_types(task):
            absent[task] = f"It needs {' and '.join(missing)}, which the model or the media lack."
            continue
        task_samples = _build_task(task, count, pools, seed) if pools else []
        if pools and len(task_samples) < count:
            absent[task] = f"The media give only {len(task_samples)} different samples of the {count} asked for."
        if task == "conflict":
            orders = dict(zip(dict.fromkeys(sample.group for sample in task_samples), _cycle_orders(), strict=False))
            task_samples = [
                variant
                for sample in task_samples
                for variant in build_conflict_variants(sample, recipe, orders[sample.group])
            ]
        samples += task_samples
    return samples, absent


def is_builtin_sample(sample: Sample) -> bool:
    """Whether `build_tasks` made this multiple-choice sample. A user's task may have the same name."""
    has_builtin_id = sample.id == sample.group and re.fullmatch(rf"{re.escape(sample.task)}-\d{{4,}}", sample.id)
    return bool(has_builtin_id) and "domain" in sample.tags and bool({"image_form", "audio_form"} & sample.tags.keys())


def build_conflict_variants(sample: Sample, recipe: Recipe, default_order: str = ORDERS[0]) -> Iterator[Sample]:
    """`sample` under each of the recipe's instructions, in each of its orders or else in `default_order`."""
    parts = {str(part.kind): part for part in sample.parts}
    full_orders = recipe.orders or [default_order]
    orders = dict.fromkeys("-".join(filter(parts.__contains__, order.split("-"))) for order in full_orders)
    for order, instruction in itertools.product(orders, dict.fromkeys(recipe.instructions)):
        yield replace(
            sample,
            id=f"{sample.id}/{order}/{instruction}",
            parts=tuple(parts[modality] for modality in order.split("-")),
            question=f"{sample.question} {INSTRUCTIONS[instruction]}".strip(),
            tags={**sample.tags, "order": (order,), "instruction": (instruction,)},
            long_reply=instruction in _LONG_REPLY_INSTRUCTIONS,
        )


def _cycle_orders() -> Iterator[str]:
    """Blocks of all six orders. Groups cycle through the pools, so each block is rotated to avoid confounding."""
    for offset in itertools.cycle(range(len(_COUNTERBALANCED_ORDERS))):
        yield from _COUNTERBALANCED_ORDERS[offset:] + _COUNTERBALANCED_ORDERS[:offset]


def _build_task(task: str, count: int, pools: list[Pool], seed: int) -> list[Sample]:
    """Take groups from the pools in turn until there are `count` samples. None is repeated to make up the number."""
    rng = random.Random(f"{seed}/{TASKS[task].stream or task}")
    shared_queues: dict[object, list] = {}
    samplers = {id(pool): PoolSampler(pool, rng, shared_queues) for pool in pools}
    sampler_cycle = itertools.cycle([samplers[id(pool)] for pool in pools])
    samples: list[Sample] = []
    used_parts: set[tuple[Part, ...]] = set()
    groups = duplicate_count = 0
    while len(samples) < count and duplicate_count < _MAX_DUPLICATE_DRAWS:
        sampler = next(sampler_cycle)
        sampler.group_index = groups
        group_samples = TASKS[task].draw(sampler)
        if any(sample.parts in used_parts for sample in group_samples):
            duplicate_count += 1
            continue
        group, groups, duplicate_count = f"{task}-{groups:04}", groups + 1, 0
        for sample in group_samples:
            used_parts.add(sample.parts)
            sample = replace(sample, id=group + sample.id, task=task, group=group)
            if sample.options:
                correct_option, *distractors = sample.options
                index = samplers[id(pools[0])].draw_item(
                    ("answer_index", len(distractors)), range(len(distractors) + 1)
                )
                options = shuffle_items(rng, distractors)
                options.insert(index, correct_option)
                sample = replace(sample, options=tuple(options), answer=index)
            samples.append(sample)
    return samples
