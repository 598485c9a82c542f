"""What a finished run leaves for its readers: results.json and replies.jsonl."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from omnisteer.bench.samples import Part, Sample
from omnisteer.errors import OmnisteerError

VERSION = 1
RESULTS = "results.json"
REPLIES = "replies.jsonl"
REPORT = "report.html"


@dataclass(frozen=True)
class Answer:
    """One mode's reply to one sample, and its score."""

    reply: str
    truncated: bool = False  # It reached max_new_tokens.
    verdict: str | None = None
    choice: int | None = None
    correct: bool | None = None
    logits: Mapping[str, list[float]] = field(default_factory=dict)  # Of the options: "full", and each omission.
    lad: Mapping[str, float | None] = field(default_factory=dict)
    retained: Mapping[str, bool] = field(default_factory=dict)
    reasoning: str = ""  # The trace and the header that came before `reply`.
    has_answer: bool = True  # False if the output ended inside its trace. It is then in no metric.
    forward_tokens: int | None = None  # What the reply would need in a run of this mode alone.
    steering: Mapping[str, Any] | None = None  # The fields of the reply's `SteeringTrace`, if one was recorded.


@dataclass(frozen=True)
class Record:
    """A sample with every mode's answer, or with the reason why it failed."""

    sample: Sample
    answers: Mapping[str, Answer]
    error: str | None = None
    prompt: str = ""  # After the chat template, with each run of media tokens collapsed. Empty if not recorded.

    def to_json(self) -> str:
        return json.dumps({"version": VERSION, **asdict(self)})


def read_results(folder: str | Path) -> dict[str, Any]:
    """The metrics of a finished run."""
    path = _get_output_path(folder, RESULTS)
    return parse_versioned(path.read_bytes(), path)


def read_records(folder: str | Path) -> Iterator[Record]:
    """The samples of a finished run with their answers, one at a time."""
    path = _get_output_path(folder, REPLIES)
    with path.open("rb") as lines:
        for line in lines:
            stored = parse_versioned(line, path)
            answers = {mode: Answer(**answer) for mode, answer in stored["answers"].items()}
            yield Record(_parse_sample(stored["sample"]), answers, stored["error"], stored.get("prompt", ""))


def compare_modes(
    records: Iterable[Record],
    mode: str,
    baseline: str = "plain",
    *,
    controls: Sequence[str] | None = None,
    gamma: float | None = None,
) -> dict[str, Any]:
    """Compare `mode` with `baseline` on the same samples. The result has the layout of `results["modes"][mode]`.

    Args:
        records: Failed samples are skipped. Records do not hold a mode's settings, so "settings" is empty.
        controls: The modes that a gain in sensitivity must exceed. By default, the built-in controls in `records`.
        gamma: The threshold of the low-sensitivity check. By default, that of `evaluate`.
    """
    from omnisteer.bench.summary import summarize_mode  # It imports this module, and SciPy.

    return summarize_mode(records, mode, baseline, controls, gamma)


def parse_versioned(text: bytes, path: Path) -> dict[str, Any]:
    """A JSON object that a run wrote, refused unless it has this release's format."""
    try:
        stored = json.loads(text)
        version = stored["version"]
    except (ValueError, KeyError, TypeError) as error:
        raise OmnisteerError(f"{path} is damaged, or omnisteer did not write it. Name a run's directory.") from error
    check_version(version, path)
    return stored


def check_version(version: Any, path: Path) -> None:
    if version != VERSION:
        raise OmnisteerError(
            f"{path} has format version {version}, and this omnisteer reads version {VERSION}. "
            "Use the release that wrote it."
        )


def _get_output_path(folder: str | Path, name: str) -> Path:
    path = Path(folder) / name
    if not path.is_file():
        raise OmnisteerError(f"{folder} has no {name}. Name the --out directory of an `omnisteer bench` that finished.")
    return path


def _parse_sample(stored: dict[str, Any]) -> Sample:
    tuples: dict[str, Any] = {
        "parts": tuple(Part(**part) for part in stored["parts"]),
        "options": tuple(stored["options"]),
        "references": tuple(stored.get("references", ())),
        "tags": {name: tuple(values) for name, values in stored["tags"].items()},
    }
    return Sample(**stored | tuples)
