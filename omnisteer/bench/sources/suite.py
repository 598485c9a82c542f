"""A checked set of samples: its identity, its halves and its subsets."""

import hashlib
import heapq
import json
import random
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from omnisteer.bench.samples import Sample
from omnisteer.bench.sources.files import check_all
from omnisteer.errors import OmnisteerError
from omnisteer.modalities import MODALITIES

# Stored only if they are set, so that other samples keep their fingerprints.
_OPTIONAL_FIELDS = ("references", "compared_tokens")


@dataclass(frozen=True)
class Material:
    """What a source has read, before any limit or check."""

    name: str
    samples: Sequence[Sample]
    absent: Mapping[str, str] = field(default_factory=dict)
    credits: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    locations: Mapping[str, str] = field(default_factory=dict)  # By sample id: the row to name in an error.


@dataclass(frozen=True)
class Suite:
    """Samples whose media have been checked. `load_samples` makes one, and `subset` a smaller one."""

    name: str
    samples: tuple[Sample, ...] = field(repr=False)
    absent: Mapping[str, str]  # What there was no honest material for, and why.
    digests: Mapping[str, str] = field(repr=False)  # By path: the file's SHA-256.
    credits: Mapping[str, Mapping[str, str]] = field(repr=False)  # By path: its row of CREDITS.csv.
    # For labelled media: builds the same tasks for the keyword argument `modalities`.
    rebuild: Callable[..., Suite] | None = field(default=None, repr=False, compare=False)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the samples, their media's bytes and their sources, wherever the files lie."""
        digest = hashlib.sha256()
        for sample in self.samples:
            record = sample_record(sample, self.digests) | {"sources": sorted(self._get_sources(sample))}
            digest.update(json.dumps(record, sort_keys=True).encode())
        return digest.hexdigest()

    def subset(self, samples: Iterable[Sample]) -> Suite:
        """The suite with only these of its samples."""
        return replace(self, samples=tuple(samples), rebuild=None)

    def adapt_to(self, modalities: Collection[str]) -> Suite:
        """Tasks built from labelled media, rebuilt for a model with these `modalities`. Other data is unchanged."""
        return self.rebuild(modalities=modalities) if self.rebuild and set(MODALITIES) - set(modalities) else self

    def split(self, seed: int = 0) -> tuple[Suite, Suite]:
        """A tuning and a reporting half, which share no group, no media file and no source recording."""
        clusters = self._find_clusters()
        if len(clusters) < 2:
            raise OmnisteerError(
                f"{self.name} cannot be split in two, because shared files or groups link all of its samples. "
                "Add media from other recordings: two for each label and form are enough."
            )
        rng = random.Random(f"{seed}/split")
        rng.shuffle(clusters)
        surplus: Counter[object] = Counter()  # Of the tuning half, by task, and by task and domain.
        tuning: set[str] = set()
        for index, cluster in enumerate(sorted(clusters, key=len, reverse=True)):
            strata = Counter(key for sample in cluster for key in (sample.task, (sample.task, _get_domain(sample))))
            imbalance = sum(surplus[key] * count for key, count in strata.items())
            to_tuning = imbalance < 0 if imbalance else rng.random() < 0.5
            if index == 1:  # Neither half stays empty.
                to_tuning = not tuning
            surplus.update({key: count if to_tuning else -count for key, count in strata.items()})
            tuning.update(sample.group for sample in cluster if to_tuning)
        return (
            self.subset(sample for sample in self.samples if sample.group in tuning),
            self.subset(sample for sample in self.samples if sample.group not in tuning),
        )

    def _get_sources(self, sample: Sample) -> set[str]:
        paths = [part.value for part in sample.parts if part.kind != "text"]
        recordings = {f"recording {group}" for path in paths if (group := self.credits.get(path, {}).get("group"))}
        return recordings | {f"file {self.digests[path]}" for path in paths}

    def _find_clusters(self) -> list[list[Sample]]:
        """The samples that a chain of shared groups and sources links."""
        from scipy.cluster.hierarchy import DisjointSet

        components = DisjointSet(f"group {sample.group}" for sample in self.samples)
        for sample in self.samples:
            for source in self._get_sources(sample):
                components.add(source)
                components.merge(f"group {sample.group}", source)
        clusters: dict[str, list[Sample]] = {}
        for sample in self.samples:
            clusters.setdefault(components[f"group {sample.group}"], []).append(sample)
        return list(clusters.values())


def sample_record(sample: Sample, names: Mapping[str, str]) -> dict[str, Any]:
    """The sample as JSON data, with each media path replaced by its entry in `names`."""
    parts = [vars(part) | {"value": part.value if part.kind == "text" else names[part.value]} for part in sample.parts]
    record = asdict(replace(sample, parts=(), labels=dict(sample.labels), tags=dict(sample.tags))) | {"parts": parts}
    return {name: value for name, value in record.items() if value or name not in _OPTIONAL_FIELDS}


def make_suite(material: Material, limit: int | None, seed: int) -> Suite:
    """Apply the limit, then check the samples that are left and every file of theirs."""
    if not material.samples:
        reasons = "".join(f"\n{what}: {why}" for what, why in material.absent.items())
        raise OmnisteerError(f"{material.name} gives no samples.{reasons or ' Add rows to it.'}")

    def get_location(sample: Sample) -> str:
        return material.locations.get(sample.id, f"Sample {sample.id!r}")

    ids = Counter(sample.id for sample in material.samples)
    for sample in material.samples:
        problem = "another sample has the same id. Make ids unique." if ids[sample.id] > 1 else _find_problem(sample)
        if problem:
            raise OmnisteerError(f"{get_location(sample)}: {problem}")
    samples = [_make_paths_absolute(sample) for sample in _apply_limit(material.samples, limit, seed)]
    digests = check_all((part, get_location(sample)) for sample in samples for part in sample.parts)
    credits = {path: material.credits[path] for path in digests if path in material.credits}
    return Suite(material.name, tuple(samples), dict(material.absent), digests, credits)


def _find_problem(sample: Sample) -> str | None:
    if not sample.parts:
        return "it has no evidence. Give it an image, audio, a video or a text."
    if not sample.question.strip():
        return "its question is empty. Fill it in."
    if unknown := sample.labels.keys() - {"image", "audio", "text"}:
        return f"it has a label for {min(unknown)!r}. Labels are for image, audio and text."
    if any(isinstance(values, str) for values in sample.tags.values()):
        return "a tag is a bare string. Give each tag a tuple of values."
    if isinstance(sample.references, str) or not all(
        isinstance(each, str) and each.strip() for each in sample.references
    ):
        return "its references must be a tuple of non-empty strings."
    if sum(map(bool, (sample.options, sample.references, sample.compared_tokens))) > 1:
        return "it sets more than one of options, references and compared_tokens. Keep one."
    if not sample.options:
        scored = (sample.scorer != "verdict" or len(sample.labels) >= 2) and sample.answer is None
        return None if scored else "it cannot be scored. Give an answer, or labels for two inputs or more."
    if not 2 <= len(sample.options) <= len(ascii_uppercase):
        return f"it has {len(sample.options)} options. Give it 2 to {len(ascii_uppercase)}."
    if sample.answer is None:
        scored = len(sample.labels) >= 2 and set(sample.labels.values()) <= set(sample.options)
        return None if scored else "it has no answer. Give one, or label each input with one of the options."
    return None if 0 <= sample.answer < len(sample.options) else "its answer is none of its options. Correct it."


def _make_paths_absolute(sample: Sample) -> Sample:
    parts = [
        part
        if part.kind == "text" or "://" in str(part.value)
        else replace(part, value=str(Path(part.value).absolute()))
        for part in sample.parts
    ]
    return replace(sample, parts=tuple(parts))


def _get_domain(sample: Sample) -> tuple[str, ...]:
    return tuple(sample.tags.get("domain", ()))


def _apply_limit(samples: Sequence[Sample], limit: int | None, seed: int) -> Sequence[Sample]:
    """The start of one seeded queue of groups, in which every task comes once and then in proportion to its size."""
    if limit is None or limit >= len(samples):
        return samples
    groups: dict[str, list[Sample]] = {}
    for sample in samples:
        groups.setdefault(sample.group, []).append(sample)
    tasks: dict[str, dict[tuple[str, ...], list[list[Sample]]]] = {sample.task: {} for sample in samples}
    for group in random.Random(f"{seed}/limit").sample(list(groups.values()), len(groups)):
        tasks[group[0].task].setdefault(_get_domain(group[0]), []).append(group)
    queues = [_interleave(list(domains.values())) for domains in tasks.values()]
    selected: list[Sample] = []
    for group in _interleave(queues):
        if len(selected) + len(group) > limit:
            selected = selected or group[:limit]
            break
        selected += group
    ids = {sample.id for sample in selected}
    return [sample for sample in samples if sample.id in ids]


def _interleave(queues: list[list[list[Sample]]]) -> list[list[Sample]]:
    """Merge queues so that at any point each has advanced by about the same share."""
    ranked_queues = ([(index / len(queue), group) for index, group in enumerate(queue)] for queue in queues)
    return [group for _, group in heapq.merge(*ranked_queues, key=lambda item: item[0])]
