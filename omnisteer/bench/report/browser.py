"""The data of the page's sample browser, kept within a size that a browser opens at once."""

import json
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any

from omnisteer.bench.report import thumbnails
from omnisteer.bench.report.grids import OMISSIONS, get_baseline
from omnisteer.bench.report.rows import classify_change, format_result
from omnisteer.bench.report.runs import Run
from omnisteer.bench.results import Answer
from omnisteer.bench.samples import Part, Sample
from omnisteer.errors import OmnisteerError
from omnisteer.utils.text import escape_control_characters

TEXT_BYTES = 3_000_000
MEDIA_BYTES = 8_000_000
MAX_VIDEOS = 40  # Small in the page, but slow to decode.
MAX_TEXT_LENGTH = 1200
MAX_PROMPT_LENGTH = 4000


@dataclass
class _Entry:
    """One sample, with its answers in every run that has it."""

    sample: Sample
    answers: dict[str, Answer] = field(default_factory=dict)
    changes: dict[str, str | None] = field(default_factory=dict)  # By mode: "fixed", "broken" or None.
    prompts: dict[str, str] = field(default_factory=dict)  # From each distinct prompt to its first run's prefix.
    errors: list[str] = field(default_factory=list)


def build_browser_data(runs: Sequence[Run]) -> dict[str, Any]:
    """`samples`, the `assets` that they point into, and sentences on what was `left_out`."""
    entries, assets = _merge_records(runs), _Assets()
    samples: list[dict[str, Any]] = []
    id_counts: Counter[str] = Counter()
    size = 0
    for entry in _sample_stratified(entries):
        samples.append(_serialize_entry(entry, assets))
        id_counts[sample_id := samples[-1]["id"]] += 1  # Different runs can use one id for different samples.
        samples[-1]["key"] = sample_id if id_counts[sample_id] == 1 else f"{sample_id} #{id_counts[sample_id]}"
        size += len(json.dumps(samples[-1]))
        if size > TEXT_BYTES:
            break

    left_out = []
    if len(samples) < len(entries):
        left_out.append(
            f"This page holds {len(samples):,} of the {len(entries):,} samples, drawn evenly from every task and "
            "kind of result, so they are not in proportion. The metrics use them all, and replies.jsonl has them all."
        )
    if assets.unread:
        left_out.append(f"Media files that could not be read where the run found them: {assets.unread:,}.")
    if assets.skipped:
        left_out.append(f"Media files left out of the later samples, to keep the page small: {assets.skipped:,}.")
    return {"samples": samples, "assets": assets.embedded, "left_out": left_out}


def _merge_records(runs: Sequence[Run]) -> list[_Entry]:
    entries: dict[object, _Entry] = {}
    for run in runs:
        prefix, baseline = f"{run.name}: " if len(runs) > 1 else "", get_baseline(run.modes)
        for record in run.records:
            sample = record.sample
            key = (
                sample.id,
                sample.parts,
                sample.question,
                sample.options,
                sample.answer,
                sample.references,
                *sample.labels.items(),
            )
            entry = entries.setdefault(key, _Entry(sample))
            for mode, answer in record.answers.items():
                entry.answers[prefix + mode] = answer
                entry.changes[prefix + mode] = classify_change(answer, record.answers.get(baseline))
            if record.prompt:
                entry.prompts.setdefault(record.prompt, prefix)
            entry.errors += [prefix + record.error] if record.error else []
    return list(entries.values())


def _sample_stratified(entries: Sequence[_Entry]) -> Iterator[_Entry]:
    """Each task and kind of result in turn, so that rare ones are in the page however early it fills up."""
    strata: dict[object, list[_Entry]] = {}
    for entry in entries:
        results = [format_result(entry.sample, answer) for answer in entry.answers.values()]
        key = entry.sample.task, *results[:1], len(set(results)), frozenset(entry.changes.values())
        strata.setdefault(key, []).append(entry)
    for stratum in strata.values():
        random.Random(0).shuffle(stratum)
    for entry_round in zip_longest(*strata.values()):
        yield from filter(None, entry_round)


def _serialize_entry(entry: _Entry, assets: _Assets) -> dict[str, Any]:
    sample = entry.sample
    parts = [
        {
            "kind": part.kind,
            "label": _format_text(sample.labels.get("image" if part.kind == "video" else part.kind, "")),
        }
        | ({"text": _format_text(part.value)} if part.kind == "text" else {"assets": assets.get_indices(part)})
        for part in sample.parts
    ]
    answers = [
        {
            "mode": _format_text(mode),
            "reply": _format_text(answer.reply),
            "truncated": answer.truncated,
            "result": _format_text(format_result(sample, answer)),
            "change": entry.changes[mode],
            "lad": {OMISSIONS[name]: round(lad, 4) for name, lad in answer.lad.items() if lad is not None},
            "reasoning": _format_text(answer.reasoning),
            "steering": answer.steering,
        }
        for mode, answer in entry.answers.items()
    ]
    return {
        "id": _format_text(sample.id),
        "task": _format_text(sample.task),
        "tags": [[_format_text(tag), _format_text(value)] for tag, values in sample.tags.items() for value in values],
        "question": _format_text(sample.question),
        "options": list(map(_format_text, sample.options)),
        "answer": sample.answer,
        "parts": parts,
        "answers": answers,
        "prompts": [[_format_text(run), _format_text(text, MAX_PROMPT_LENGTH)] for text, run in entry.prompts.items()],
        "references": list(map(_format_text, sample.references)),
        "errors": list(map(_format_text, entry.errors)),
    }


def _format_text(text: str, max_length: int = MAX_TEXT_LENGTH) -> str:
    """A long text keeps both ends, since a reply's answer often comes last."""
    if (excess_length := len(text) - max_length) > 0:
        text = f"{text[: max_length // 2]} […{excess_length:,} characters left out…] {text[-max_length // 2 :]}"
    return escape_control_characters(text)


class _Assets:
    """Each image or audio file once, however many samples use it."""

    def __init__(self) -> None:
        self.embedded: list[dict[str, str]] = []
        self.unread = self.skipped = 0
        self._indices: dict[tuple[str, str], int] = {}
        self._bytes = self._videos = 0

    def get_indices(self, part: Part) -> list[int]:
        """Indices into `embedded`."""
        return [
            self._get_index(kind, part.value)
            for kind in ((part.kind, "soundtrack") if part.soundtrack else (part.kind,))
        ]

    def _get_index(self, kind: str, path: str) -> int:
        if (kind, path) not in self._indices:
            self._indices[kind, path] = len(self.embedded)
            self.embedded.append({"name": _format_text(Path(path).name), **self._encode_thumbnail(kind, path)})
        return self._indices[kind, path]

    def _encode_thumbnail(self, kind: str, path: str) -> dict[str, str]:
        self._videos += kind == "video"
        if self._bytes > MEDIA_BYTES or (kind in ("video", "soundtrack") and self._videos > MAX_VIDEOS):
            self.skipped += kind != "soundtrack"
            return {"note": "Left out, to keep the page small"}
        try:
            asset = {"image": thumbnails.encode_image, "video": thumbnails.encode_video}.get(
                kind, thumbnails.encode_audio
            )(path)
        except OmnisteerError:
            self.unread += kind != "soundtrack"
            return {"note": "Could not be read"}
        self._bytes += sum(map(len, asset.values()))
        return asset
