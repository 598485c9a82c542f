"""Splits the samples into batches that depend on the data alone.

A row's rounding depends on the other rows of its batch. With fixed batches, neither the point at which a run resumed
nor the number of workers changes a metric.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import batched, groupby

from omnisteer.bench.samples import Sample
from omnisteer.bench.tasks import is_builtin_sample
from omnisteer.diagnostics.sensitivity import OMISSIONS

BATCH_SIZE = 16
VLLM_BATCH_SIZE = 128  # vLLM's scheduler decides how many of them run at once.

# One modality answers these built-in tasks by design, so their sensitivity is not measured.
_SINGLE_MODALITY_TASKS = ("agree", "hear", "see", "multilingual")
_COST_RANKS = {"video": 0, "image": 1, "audio": 2}  # The costliest media lead the sort key.
_MODALITY_BY_MEDIA_TYPE = {"image": "vision", "video": "vision", "audio": "audio"}


def get_media_modalities(sample: Sample) -> set[str]:
    """Which of vision and audio a sample holds."""
    modalities = {_MODALITY_BY_MEDIA_TYPE[part.kind] for part in sample.parts if part.kind != "text"}
    return modalities | {"audio" for part in sample.parts if part.soundtrack}


def get_omissions(sample: Sample) -> tuple[str, ...]:
    """The omissions at which a sample's sensitivity is measured."""
    if sample.answer is None or (sample.task in _SINGLE_MODALITY_TASKS and is_builtin_sample(sample)):
        return ()
    return tuple(name for name, omitted in OMISSIONS.items() if get_media_modalities(sample).issuperset(omitted))


def make_batches(samples: Sequence[Sample], size: int) -> list[list[Sample]]:
    """Batches whose samples need the same omissions, with samples that share a media file adjacent."""
    file_indices: dict[str, int] = {}
    sort_keys = {}
    for sample in samples:
        media = sorted((part for part in sample.parts if part.kind != "text"), key=lambda part: _COST_RANKS[part.kind])
        sort_keys[sample.id] = [file_indices.setdefault(part.value, len(file_indices)) for part in media]
    partitions = defaultdict(list)
    for sample in sorted(samples, key=lambda sample: sort_keys[sample.id]):
        partitions[bool(sample.options), sample.long_reply, sample.compared_tokens, get_omissions(sample)].append(
            sample
        )
    batches = [batch for partition in partitions.values() for batch in _split_between_videos(partition, size)]
    return sorted(batches, key=lambda batch: sort_keys[batch[0].id])


def _split_between_videos(samples: Sequence[Sample], size: int) -> list[list[Sample]]:
    """Batches of at most `size`. The questions on one video share its prefill, so they stay together if they fit."""
    batches: list[list[Sample]] = []
    for _, questions in groupby(
        samples, lambda one: [part.value for part in one.parts if part.kind == "video"] or one.id
    ):
        for chunk in batched(questions, size, strict=False):
            if not batches or len(batches[-1]) + len(chunk) > size:
                batches.append([])
            batches[-1] += chunk
    return batches
