"""The numbers behind the page's charts. The templates draw them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np

from omnisteer.bench.report.grids import OMISSIONS, Json, get_nested
from omnisteer.bench.results import Record

BINS = 20
_CORNERS = ((1, -1), (-1, -1), (1, 1), (-1, 1))
VERDICT_NAMES = {
    "BIAS_IMAGE": "image",
    "BIAS_AUDIO": "audio",
    "BIAS_TEXT": "text",
    "BIAS_IMAGE_AUDIO": "image and audio",
    "BIAS_IMAGE_TEXT": "image and text",
    "BIAS_AUDIO_TEXT": "audio and text",
    "NO_BIAS": "no bias",
    "HALLUCINATION": "hallucination",
}


@dataclass(frozen=True)
class Axis:
    """Maps values to a chart's coordinates."""

    ticks: Sequence[float]
    start: float
    end: float

    @classmethod
    def from_intervals(cls, metrics: Sequence[Json], start: float, end: float) -> Axis:
        """Round ticks that hold every metric's interval."""
        low, high = min(metric["low"] for metric in metrics), max(metric["high"] for metric in metrics)
        step = next(step for step in (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, math.inf) if (high - low) / step <= 5)
        first = math.floor(low / step)
        return cls([tick * step for tick in range(first, max(math.ceil(high / step), first + 1) + 1)], start, end)

    def __call__(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + share * (self.end - self.start), 1)

    def format_points(self, other: Axis, curve: Sequence[Json], *keys: str) -> str:
        """SVG points for a metric by layer. With two keys it goes out along one and back along the other."""
        segments = [[f"{self(layer)},{other(metric[key])}" for layer, metric in enumerate(curve)] for key in keys]
        return " ".join(segments[0] + [point for segment in segments[1:] for point in reversed(segment)])


def has_verdict(modes: Json, verdict: str) -> bool:
    return any(
        get_nested(task, "verdicts", verdict, "value") for mode in modes.values() for task in mode["tasks"].values()
    )


def build_layer_axis(layers: int, start: float, end: float) -> Axis:
    last = max(layers - 1, 1)
    return Axis(sorted({round(last * share) for share in (0, 0.25, 0.5, 0.75, 1)}), start, end)


def collect_cms_points(modes: Json, task: str) -> dict[str, list[dict[str, Any]]]:
    """For each omission, a point for each mode. Modes keep their number from one panel to the next."""
    panels: dict[str, list[dict[str, Any]]] = {}
    for omission, title in OMISSIONS.items():
        for number, (name, mode) in enumerate(modes.items()):
            accuracy, cms = (
                get_nested(mode["tasks"], task, "accuracy"),
                get_nested(mode["tasks"], task, "sensitivity", omission, "CMS"),
            )
            if accuracy and cms:
                point = {"name": name, "number": number, "control": mode["control"], "accuracy": accuracy, "cms": cms}
                panels.setdefault(title, []).append(point)
    return panels


def compute_label_positions(points: Sequence[Json], x: Axis, y: Axis) -> Iterator[tuple[Json, tuple[float, float]]]:
    """Where each point's number goes: the nearest corner that hides no point and no other number."""
    centres = [(x(point["cms"]["value"]), y(point["accuracy"]["value"])) for point in points]
    occupied = list(centres)
    for point, (left, top) in zip(points, centres, strict=True):
        corners = ((left + distance * dx, top + distance * dy) for distance in count(13, 12) for dx, dy in _CORNERS)
        occupied.append(next(corner for corner in corners if all(math.dist(corner, other) > 16 for other in occupied)))
        yield point, occupied[-1]


def compute_lad_histograms(records: Sequence[Record], task: str) -> dict[str, dict[str, dict[str, Any]]]:
    """By mode and then omission: each bin's share of the samples, over LAD's range of 0 to 2."""
    values: dict[str, dict[str, list[float | None]]] = {}
    for record in records:
        for mode, answer in record.answers.items() if record.sample.task == task else ():
            for omission, lad in answer.lad.items():
                values.setdefault(mode, {}).setdefault(omission, []).append(lad)
    return {
        mode: {omission: _build_histogram(lads) for omission, lads in by_omission.items()}
        for mode, by_omission in values.items()
    }


def _build_histogram(lads: Sequence[float | None]) -> dict[str, Any]:
    defined = np.clip([lad for lad in lads if lad is not None], 0, 2)
    counts = np.histogram(defined, BINS, range=(0, 2))[0]
    return {
        "counts": counts.tolist(),
        "shares": (counts / len(lads)).tolist(),
        "median": float(np.median(defined)) if len(defined) else None,
        "undefined": len(lads) - len(defined),
    }
