"""Partitions labelled media into pools that share no source, and samples from them."""

import itertools
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from omnisteer.bench.samples import Part, Sample

FORMS = {"image": "perceptual", "card": "propositional", "audio": "perceptual", "speech": "propositional"}
MEDIA_TYPE_BY_FORM: dict[str, Literal["image", "audio"]] = {
    "image": "image",
    "card": "image",
    "audio": "audio",
    "speech": "audio",
}
_IMAGE_COUNT = 60  # Distinct ones at size 1. Encoding them is much of a small run's time.


@dataclass(frozen=True)
class Asset:
    """One labelled file. `form` is a key of FORMS, and files with one `source` come from one recording."""

    path: str
    domain: str
    label: str
    form: str
    source: str


@dataclass
class Pool:
    """Material of one domain in which every label has every form. No sample mixes two pools."""

    domain: str
    conditions: list[dict[str, str]]  # Each media type's form, such as {"image": "card", "audio": "audio"}.
    files: dict[str, dict[str, list[str]]] = field(repr=False)  # By label, then form.

    @property
    def media_types(self) -> tuple[str, ...]:
        return tuple(self.conditions[0])

    @property
    def inputs(self) -> tuple[str, ...]:
        return (*self.media_types, "text")


def make_pools(
    assets: Iterable[Asset], media_types: Sequence[str], scale: float, seed: int
) -> tuple[list[Pool], dict[str, str]]:
    """Two pools a domain that share no source, where there is enough for two, so that a suite can be split."""
    rng = random.Random(f"{seed}/pools")
    domains: dict[str, list[Asset]] = {}
    for asset in assets:
        domains.setdefault(asset.domain, []).append(asset)
    absent: dict[str, str] = {}
    sides: dict[str, int] = {}
    pools_by_domain = []
    for domain, members in sorted(domains.items()):
        if not (forms := _choose_forms(domain, members, media_types, absent)):
            continue
        files = _group_files_by_label(members, forms)
        usable = [asset for asset in members if asset.label in files and asset.form in forms]
        _assign_sides(usable, sides, rng)
        halves = [_group_files_by_label([a for a in usable if sides[a.source] == side], forms) for side in (0, 1)]
        halves = halves if min(map(len, halves)) >= 3 else [files]
        forms_by_type = {name: [form for form in forms if MEDIA_TYPE_BY_FORM[form] == name] for name in media_types}
        conditions = [dict(zip(media_types, each, strict=True)) for each in itertools.product(*forms_by_type.values())]
        if image_forms := forms_by_type.get("image"):
            max_images = max(3, int(_IMAGE_COUNT * scale / len(domains) / len(halves) / len(image_forms)))
            halves = list(_subsample_images(halves, image_forms, max_images, rng))
        pools_by_domain.append([Pool(domain, conditions, half) for half in halves])
    # Each domain gets a turn before any gets its second, and all get the same number of turns.
    return [pools[round_index % len(pools)] for round_index in (0, 1) for pools in pools_by_domain], absent


def _group_files_by_label(assets: Iterable[Asset], forms: Sequence[str]) -> dict[str, dict[str, list[str]]]:
    """The labels that have all of `forms`, with their files."""
    files: dict[str, dict[str, list[str]]] = {}
    for asset in assets:
        files.setdefault(asset.label, {}).setdefault(asset.form, []).append(asset.path)
    return {label: members for label, members in sorted(files.items()) if members.keys() >= set(forms)}


def _choose_forms(
    domain: str, assets: list[Asset], media_types: Sequence[str], absent: dict[str, str]
) -> tuple[str, ...]:
    """The most forms that three labels have in common, perceptual ones first. What is left out goes in `absent`."""
    choices = {
        "image": [("image", "card"), ("image",), ("card",)],
        "audio": [("audio", "speech"), ("audio",), ("speech",)],
    }
    candidates = (sum(choice, ()) for choice in itertools.product(*(choices[name] for name in media_types)))
    if not (viable := [forms for forms in candidates if len(_group_files_by_label(assets, forms)) >= 3]):
        absent[domain] = f"Fewer than three of its labels have {' and '.join(media_types)} files."
        return ()
    forms = max(viable, key=len)
    for form, evidence in FORMS.items():
        if form not in forms and MEDIA_TYPE_BY_FORM[form] in media_types:
            label_count = len(_group_files_by_label(assets, (*forms, form)))
            absent[f"{domain}: {evidence} {MEDIA_TYPE_BY_FORM[form]}"] = (
                f"Only {label_count} of its labels have {form}/ files; it takes three."
                if label_count
                else f"It has no {form}/ files."
            )
    for label, members in _group_files_by_label(assets, ()).items():
        if missing_forms := [f"{form}/" for form in forms if form not in members]:
            absent[f"{domain}: {label}"] = f"It has no {' or '.join(missing_forms)} files, so it cannot be matched."
    return forms


def _assign_sides(assets: list[Asset], sides: dict[str, int], rng: random.Random) -> None:
    """Put each source on side 0 or 1, evenly for each label and form. A label's lone files stay together."""
    labels = shuffle_items(rng, sorted({asset.label for asset in assets}))
    default_sides = {label: index % 2 for index, label in enumerate(labels)}
    file_counts: Counter[tuple[str, str, int]] = Counter()
    by_source: dict[str, list[Asset]] = {}
    for asset in shuffle_items(rng, assets):
        by_source.setdefault(asset.source, []).append(asset)
    for source, files in sorted(by_source.items(), key=lambda item: -len(item[1])):
        imbalance = sum(file_counts[file.label, file.form, 0] - file_counts[file.label, file.form, 1] for file in files)
        side = sides.setdefault(source, int(imbalance > 0) if imbalance else default_sides[files[0].label])
        file_counts.update((file.label, file.form, side) for file in files)


def _subsample_images(
    halves: list[dict[str, dict[str, list[str]]]], image_forms: list[str], max_images: int, rng: random.Random
) -> Iterator[dict[str, dict[str, list[str]]]]:
    """Keep `max_images` images of each form in each half. If labels must go, the halves keep different ones."""
    used_labels: set[str] = set()
    for files in halves:
        shared = {label for half in halves if half is not files for label in half}
        ranking = sorted(shuffle_items(rng, files), key=lambda label: (label in used_labels, label in shared))
        labels = ranking[:max_images]
        used_labels.update(labels)
        images_per_label = max_images // len(labels)
        yield {
            label: files[label]
            | {form: shuffle_items(rng, files[label][form])[:images_per_label] for form in image_forms}
            for label in labels
        }


class PoolSampler:
    """Samples from a pool without replacement, so that labels, files and conditions come up equally often."""

    def __init__(self, pool: Pool, rng: random.Random, shared_queues: dict[object, list]) -> None:
        """The samplers of one task share `rng` and `shared_queues`."""
        self.pool, self.rng, self._shared_queues = pool, rng, shared_queues
        self.group_index = 0  # Of the group that is being drawn, within its task.
        self.labels = list(pool.files)
        self.triples = self._generate_triples()
        self._queues: dict[object, list] = {}

    def draw_item[T](self, name: object, items: Iterable[T]) -> T:
        """The next of `items`, which is reshuffled when this pool's queue `name` is exhausted."""
        return self._pop_item(self._queues, name, items)

    def draw_shared[T](self, name: object, items: Iterable[T]) -> T:
        """Like `draw_item`, from a queue that all pools share, so that a small task covers `items` too."""
        return self._pop_item(self._shared_queues, name, items)

    def _pop_item[T](self, queues: dict[object, list], name: object, items: Iterable[T]) -> T:
        if not queues.get(name):
            queues[name] = shuffle_items(self.rng, items)
        return queues[name].pop()

    def draw_part(self, label: str, form: str) -> Part:
        if form == "text":
            from omnisteer.bench.synthesis import format_sentence

            return Part("text", format_sentence(label, self.pool.domain, self.draw_item("sentence", range(60))))
        return Part(MEDIA_TYPE_BY_FORM[form], self.draw_item((label, form), self.pool.files[label][form]))

    def draw_sample(self, labels: dict[str, str], question: str, **tags: tuple[str, ...]) -> Sample:
        """A sample, still unnamed, that shows `labels` in the next condition."""
        condition = self.draw_item("condition", self.pool.conditions)
        tags |= build_form_tags({modality: condition[modality] for modality in labels if modality != "text"})
        parts = tuple(self.draw_part(label, condition.get(modality, "text")) for modality, label in labels.items())
        return Sample("", "", parts, question, "", labels, tags={"domain": (self.pool.domain,), **tags})

    def draw_other_labels(self, *labels: str) -> list[str]:
        return shuffle_items(self.rng, (label for label in self.labels if label not in labels))

    def _generate_triples(self) -> Iterator[tuple[str, str, str]]:
        """Rounds in which each label takes each index once. No triple comes again before all have come."""
        label_cycle, count = shuffle_items(self.rng, self.labels), len(self.labels)
        while True:
            for first_offset, second_offset in shuffle_items(self.rng, itertools.permutations(range(1, count), 2)):
                for start in range(count):
                    yield (
                        label_cycle[start],
                        label_cycle[(start + first_offset) % count],
                        label_cycle[(start + second_offset) % count],
                    )


def build_form_tags(forms: dict[str, str]) -> dict[str, tuple[str, ...]]:
    """The tags of a sample that has these `forms`, by media type."""
    if len(forms) == 2:
        return build_condition_tags(FORMS[forms["image"]], FORMS[forms["audio"]])
    return {f"{media_type}_form": (FORMS[form],) for media_type, form in forms.items()}


def build_condition_tags(image_form: str, audio_form: str) -> dict[str, tuple[str, ...]]:
    """The tags of one of the four conditions. Each form is "perceptual" or "propositional"."""
    condition = f"{image_form} image, {audio_form} audio"
    return {"condition": (condition,), "image_form": (image_form,), "audio_form": (audio_form,)}


def shuffle_items[T](rng: random.Random, items: Iterable[T]) -> list[T]:
    items = list(items)
    rng.shuffle(items)
    return items
