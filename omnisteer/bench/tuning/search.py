"""The settings that `tune` tries, and what each costs and gains."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from omnisteer.bench.metrics import PLAIN, ChoiceMetrics, ConflictMetrics, LongReplyMetrics, Metric, ReferenceMetrics
from omnisteer.bench.mode_specs import ModeSpec, parse_modes
from omnisteer.bench.results import Record
from omnisteer.bench.samples import Sample
from omnisteer.bench.summary import group_by_task
from omnisteer.diagnostics.verdicts import Verdict
from omnisteer.errors import OmnisteerError
from omnisteer.methods import MODES, Method, get_method_class

_TOLERANCE = 1e-6


@dataclass(frozen=True)
class Trial:
    """One setting's metrics on one half of the data, in the form of results.json."""

    name: str  # As `omnisteer bench --mode` takes it.
    gap: Metric | None  # None if the data has no conflict.
    accuracy: Mapping[str, Metric]  # By task.
    hallucination: Metric | None
    repetition: Metric | None = None  # In long replies.
    error_rate: Metric | None = None  # Over every question with a right answer. Only set if there is no gap.

    @property
    def objective(self) -> Metric:
        """The metric that `tune` minimizes."""
        return self.gap or self.error_rate or {}

    @property
    def objective_name(self) -> str:
        return "gap" if self.gap else "error rate"

    @property
    def losses(self) -> dict[str, float]:
        """What the setting costs against the plain model. A gap can also be closed by following no input at all."""
        losses = {f"accuracy on {task}": -_get_change(metric) for task, metric in self.accuracy.items()}
        rates = {"hallucination": self.hallucination, "repetition": self.repetition}
        return losses | {name: _get_change(metric) for name, metric in rates.items() if metric}

    @property
    def loss(self) -> float:
        return max(self.losses.values())

    def fits_budget(self, budget: float) -> bool:
        return self.loss <= budget + _TOLERANCE


def list_tunable_modes() -> list[str]:
    return [mode for mode, method in MODES.items() if method.tuning_grid and not method.is_control]


def list_candidates(modes: Sequence[str | Method]) -> dict[str, ModeSpec]:
    """Plain, and then the `tuning_grid` of each of `modes`, or of all. A mode with options is tried as written."""
    specs = parse_modes([setting for mode in modes or list_tunable_modes() for setting in _expand_tuning_grid(mode)])
    for name, spec in specs.items():
        if spec.instance is not None and MODES.get(spec.mode) is not type(spec.instance):
            raise OmnisteerError(f"tuned.json stores {spec.mode} by name. Apply omnisteer.register_method to it.")
        has_files = any(spec.options.get(option) is not None for option in MODES[spec.mode].file_options)
        is_storable = all(isinstance(value, str | int | float | None) for value in spec.options.values())
        if MODES[spec.mode].is_control or has_files or not is_storable:
            raise OmnisteerError(
                f"{name} cannot be tuned: tune takes no control, and only numbers and strings as options. "
                f"Choose from: {', '.join(list_tunable_modes())}."
            )
    return specs


def measure_trial(records: Sequence[Record], name: str) -> Trial:
    """The gap is over every open conflict or, if there is none, over the choices that have no right answer."""
    records = [
        record
        for record in records
        if not record.error and all(record.answers[mode].has_answer for mode in (name, PLAIN))
    ]
    check_tuning_samples([record.sample for record in records], "that the model could answer")
    bias = {}
    if conflicts := [record for record in records if record.sample.scorer == "verdict"]:
        bias = ConflictMetrics(conflicts, name).compute_headline()
    elif conflicts := [record for record in records if record.sample.options and record.sample.answer is None]:
        bias = ChoiceMetrics(conflicts, name).compute_headline()
    if conflicts and "gap" not in bias:
        raise OmnisteerError("No conflict holds all the modalities that the others do. Tune on one task at a time.")
    scored = [record for record in records if record.sample.has_right_answer]
    by_task = group_by_task(scored)
    accuracy = {
        task: ReferenceMetrics(members, name).compute_headline()["accuracy"] for task, members in by_task.items()
    }
    long_records = [record for record in records if record.sample.scorer == "comparison"]
    return Trial(
        name,
        bias.get("gap"),
        accuracy,
        bias.get("verdicts", {}).get(Verdict.HALLUCINATION),
        LongReplyMetrics(long_records, name).compute_headline()["repetition"] if long_records else None,
        None if conflicts else ReferenceMetrics(scored, name).estimate_error_rate(),
    )


def check_tuning_samples(samples: Sequence[Sample], location: str) -> None:
    """Raise unless one of `samples` has a right answer. `location` names them in the message."""
    if not any(sample.has_right_answer for sample in samples):
        raise OmnisteerError(
            f"Tuning needs samples with a right answer, to measure accuracy, and there is none {location}. "
            "Add some, or pass a directory of labelled media."
        )


def select_best_trial(trials: Sequence[Trial], budget: float) -> Trial:
    """The lowest objective within `budget`. The first trial is the plain model's, and wins a tie."""
    plain, *others = trials
    better = [
        each for each in others if each.fits_budget(budget) and each.objective["value"] < plain.objective["value"]
    ]
    return min(better, key=lambda trial: (trial.objective["value"], trial.loss), default=plain)


def _expand_tuning_grid(mode: str | Method) -> Iterator[str | Method]:
    if not isinstance(mode, str):
        yield mode
        return
    mode = mode.strip()
    grid = {} if ":" in mode else get_method_class(mode).tuning_grid
    for values in product(*grid.values()):
        options = [f"{name}={value}" for name, value in zip(grid, values, strict=True) if value is not None]
        yield f"{mode}:{','.join(options)}" if options else mode


def _get_change(metric: Metric) -> float:
    return metric["change"]["value"] if "change" in metric else 0.0
