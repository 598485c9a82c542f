"""Validates a judge against a human annotator: a sheet of replies to label, and agreement metrics."""

import csv
import hashlib
import json
import os
import random
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

import numpy as np
from scipy.stats import beta

from omnisteer.diagnostics.judges.reasoning import strip_reasoning
from omnisteer.diagnostics.verdicts import Case, Verdict
from omnisteer.errors import OmnisteerError
from omnisteer.modalities import LABELED_INPUTS
from omnisteer.utils.tables import Row, read_rows
from omnisteer.utils.text import escape_control_characters

FORMAT_VERSION = "v1"  # Prefixes every row's id, which spreadsheets preserve.
_MAX_CELL_CHARS = 30_000  # Excel holds 32,767 characters.
_BOOTSTRAP_DRAWS = 4000
_QUANTILES = (0.025, 0.975)


@dataclass(frozen=True)
class Judged:
    """A case with the judge's verdict. The `id` must be unique, such as "msa/" and the sample's id."""

    id: str
    case: Case
    verdict: Verdict
    stratum: Hashable = None  # Such as (mode, domain, condition, verdict).


@dataclass(frozen=True)
class Estimate:
    """A metric with its 95% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Agreement:
    labelled: int
    agreement: Estimate  # On the labelled rows, where rare strata weigh as much as common ones.
    kappa: Estimate | None  # Cohen's. None if both gave one and the same verdict throughout.
    run_agreement: Estimate | None  # With each stratum at its share of the run. None if one has no labelled row.
    confusion: Mapping[tuple[Verdict, Verdict], int]  # (the judge's, the person's) -> rows


def draw_sample(judged: Sequence[Judged], size: int = 200, seed: int = 0) -> list[Judged]:
    """Return up to `size` cases of `judged`, allocated evenly over the strata and shuffled with `seed`."""
    if size < 1 or not judged:
        raise OmnisteerError(f"Cannot sample size={size} from {len(judged)} judged replies. Both must be 1 or more.")
    generator = random.Random(seed)
    shuffled = sorted(_index_by_sheet_id(judged).values(), key=lambda item: item.id)
    generator.shuffle(shuffled)
    strata: dict[Hashable, list[Judged]] = defaultdict(list)
    for item in shuffled:
        strata[item.stratum].append(item)
    sample: list[Judged] = []
    for round_items in zip_longest(*strata.values()):
        sample += filter(None, round_items)
        if len(sample) >= size:
            break
    return generator.sample(sample[:size], min(size, len(sample)))


def write_sheet(path: str | os.PathLike[str], sample: Sequence[Judged]) -> None:
    """Write `sample` to the CSV file `path` with an empty `verdict` column, omitting judge's verdict and stratum."""
    rows = [
        [key, item.case.question, *(item.case.labels.get(name, "") for name in LABELED_INPUTS)]
        + [strip_reasoning(item.case.reply), ""]
        for key, item in _index_by_sheet_id(sample).items()
    ]
    try:
        # The byte-order mark is how Excel knows UTF-8.
        with Path(path).open("x", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
            writer = csv.writer(file, quoting=csv.QUOTE_ALL)
            writer.writerow(["id", "question", *LABELED_INPUTS, "reply", "verdict"])
            writer.writerows([_escape_cell(cell) for cell in row] for row in rows)
    except FileExistsError:
        raise OmnisteerError(f"{path} exists, and may hold someone's labels. Choose another name.") from None
    except OSError as error:
        raise OmnisteerError(f"{path} cannot be written ({error.strerror}). Choose another path.") from error


def read_sheet(path: str | os.PathLike[str], judged: Sequence[Judged]) -> dict[str, Verdict]:
    """Return the verdicts in the table `path`, by id in `judged`. Rows may be sorted, deleted or left blank."""
    judged_by_id = _index_by_sheet_id(judged)
    labels: dict[str, Verdict] = {}
    for row in read_rows(path, required=("id", "verdict")):
        if not row.get_text("verdict"):
            continue
        if not (item := judged_by_id.get(row.require_text("id").lower())):
            raise row.build_error(
                f"the id {row.get_text('id')[:40]!r} is not in this run. Give the run that the sheet came from."
            )
        verdict = _read_verdict(row)
        if absent := verdict.followed - set(item.case.labels):
            raise row.build_error(f"{verdict} cannot be, as this sample has no {min(absent)}. Correct the verdict.")
        if labels.setdefault(item.id, verdict) != verdict:
            raise row.build_error("an earlier row gives this id another verdict. Remove one of them.")
    if not labels:
        raise OmnisteerError(f"{path} has no verdicts yet. Fill in its verdict column, and save it as CSV or XLSX.")
    return labels


def measure_agreement(judged: Sequence[Judged], labels: Mapping[str, Verdict]) -> Agreement:
    """Compare the judge with a person's `labels`. `judged` is the whole run, whose strata give the weights."""
    labelled = [item for item in _index_by_sheet_id(judged).values() if item.id in labels]
    if not labels or len(labelled) < len(labels):
        raise OmnisteerError("The labels are empty or from another run. Read them with read_sheet, from this run.")
    confusion = Counter((Verdict(item.verdict), Verdict(labels[item.id])) for item in labelled)
    agrees = np.array([item.verdict == labels[item.id] for item in labelled])
    run_counts, sample_counts = Counter(item.stratum for item in judged), Counter(item.stratum for item in labelled)
    weights = np.array([run_counts[item.stratum] / sample_counts[item.stratum] for item in labelled])
    return Agreement(
        labelled=len(labelled),
        agreement=_estimate_proportion(agrees, np.ones(len(agrees))),
        kappa=_estimate_kappa(confusion),
        run_agreement=_estimate_proportion(agrees, weights) if len(sample_counts) == len(run_counts) else None,
        confusion=dict(confusion),
    )


def _index_by_sheet_id(judged: Sequence[Judged]) -> dict[str, Judged]:
    """Key `judged` by a hash that hides the mode and covers the reply, so that another run's sheet is detected."""
    if duplicates := [name for name, count in Counter(item.id for item in judged).items() if count > 1]:
        raise OmnisteerError(f"Two judged replies have the id {duplicates[0]!r}. Give each its own.")
    contents = (json.dumps([item.id, item.case.reply, sorted(item.case.labels.items())]) for item in judged)
    keys = (f"{FORMAT_VERSION}-{hashlib.sha256(content.encode()).hexdigest()[:12]}" for content in contents)
    return dict(zip(keys, judged, strict=True))


def _escape_cell(cell: str) -> str:
    cell = escape_control_characters(cell.replace("\r\n", "\n"))
    if len(cell) > _MAX_CELL_CHARS:
        cell = f"{cell[: _MAX_CELL_CHARS // 2]} [middle left out] {cell[-_MAX_CELL_CHARS // 2 :]}"
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _read_verdict(row: Row) -> Verdict:
    """A verdict's name in any case and spacing, or just the inputs that were followed: "image + audio"."""
    words = set(re.findall(r"[^\W_]+", row.get_text("verdict").lower())) - {"bias", "and"}
    if words and words <= set(LABELED_INPUTS):
        return Verdict.following(words)
    if (name := re.sub(r"[\W_]+", "_", row.get_text("verdict")).strip("_").upper()) in Verdict.__members__:
        return Verdict(name)
    raise row.build_error(f"{row.get_text('verdict')[:40]!r} is not a verdict. Use one of {', '.join(Verdict)}.")


def _estimate_proportion(matches: np.ndarray, weights: np.ndarray) -> Estimate:
    """Return the weighted proportion of `matches`, with a Jeffreys interval at Kish's effective sample size."""
    value, size = float(np.average(matches, weights=weights)), weights.sum() ** 2 / (weights**2).sum()
    low, high = beta.ppf(_QUANTILES, value * size + 0.5, (1 - value) * size + 0.5)
    return Estimate(value, min(value, float(low)), max(value, float(high)))


def _estimate_kappa(confusion: Mapping[tuple[Verdict, Verdict], int]) -> Estimate | None:
    """Return Cohen's kappa with a Bayesian bootstrap interval. The prior keeps it non-empty at perfect agreement."""
    verdicts = sorted({verdict for pair in confusion for verdict in pair})
    if len(verdicts) < 2:
        return None

    def compute_kappa(proportions: np.ndarray) -> np.ndarray:
        chance = (proportions.sum(-1) * proportions.sum(-2)).sum(-1)
        return (np.trace(proportions, axis1=-2, axis2=-1) - chance) / (1 - chance)

    table = np.array([[confusion.get((judge, person), 0) for person in verdicts] for judge in verdicts])
    identity = np.eye(len(verdicts))
    prior = 0.5 * identity / identity.sum() + 0.5 * (1 - identity) / (1 - identity).sum()
    draws = np.random.default_rng(0).dirichlet((table + prior).ravel(), _BOOTSTRAP_DRAWS).reshape(-1, *table.shape)
    value, (low, high) = float(compute_kappa(table / table.sum())), np.quantile(compute_kappa(draws), _QUANTILES)
    return Estimate(value, min(value, float(low)), max(value, float(high)))
