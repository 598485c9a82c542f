"""`omnisteer.tune`: find the least biased setting within an accuracy budget, and check it on held-out data."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from numbers import Real
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from omnisteer.bench import run_directory
from omnisteer.bench.backends.local import LocalBackend
from omnisteer.bench.batches import BATCH_SIZE, make_batches
from omnisteer.bench.metrics import PLAIN, get_outcome
from omnisteer.bench.mode_specs import ModeSpec, collect_focus, expand_grid
from omnisteer.bench.progress import run_with_progress
from omnisteer.bench.prompt_arguments import configure_processor
from omnisteer.bench.results import Record
from omnisteer.bench.runner import build_job
from omnisteer.bench.scoring import score_attempts
from omnisteer.bench.sources import Suite, load_samples
from omnisteer.bench.tuning.search import (
    Trial,
    check_tuning_samples,
    list_candidates,
    list_tunable_modes,
    measure_trial,
    select_best_trial,
)
from omnisteer.bench.tuning.view import format_points, format_summary, render_tradeoff_svg
from omnisteer.diagnostics.intervals import Outcome
from omnisteer.diagnostics.llm_judge import load_judge
from omnisteer.diagnostics.verdicts import Judge
from omnisteer.engine.modes import create_model_context, setup_method
from omnisteer.engine.steering import find_adapter
from omnisteer.engine.tuned import FILE_NAME, FORMAT_VERSION, Tuned
from omnisteer.errors import OmnisteerError
from omnisteer.methods import Method, make_method
from omnisteer.modalities import MODALITIES
from omnisteer.models.adapters.structure import unwrap
from omnisteer.utils.files import ensure_writable_directory, write_atomically

BUDGET = 0.02
SEARCH, PLOT = "search.json", "tradeoff.svg"
_BUNDLED_SIZE = 2.0  # So that each half is as large as a default benchmark.


@dataclass(frozen=True, repr=False)
class Tuning:
    """Print it, or pass `tuned` to `wrap`."""

    tuned: Tuned  # The recommendation. Its mode is "plain" when nothing beats the plain model.
    reason: str
    budget: float
    searched: Sequence[Trial]  # On the tuning half, plain first.
    held_out: Sequence[Trial]  # On the other half: plain, and the search's choice if it made one.
    failures: Mapping[str, str]  # By sample. They are in no metric.

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write tuned.json, search.json and tradeoff.svg, and return the first. Nothing is overwritten."""
        folder = check_output_directory(folder)
        run_directory.write_json(folder / SEARCH, {"format_version": FORMAT_VERSION, **asdict(self)})
        with write_atomically(folder / PLOT) as temporary_path:
            temporary_path.write_text(self._repr_svg_(), encoding="utf-8")
        run_directory.write_json(folder / FILE_NAME, self.tuned.to_dict())
        return folder / FILE_NAME

    def __repr__(self) -> str:
        failed = [f"{len(self.failures)} samples failed, and are in no metric."] if self.failures else []
        return "\n".join([format_summary(self.searched, self.held_out), "", *failed, self.reason])

    def _repr_svg_(self) -> str:
        return render_tradeoff_svg(self.searched, self.held_out, self.budget)


def tune(
    model: Any,
    processor: Any,
    data: Any = "bundled",
    *,
    budget: float = BUDGET,
    modes: Sequence[str | Method] = (),
    judge: Judge | str | None = None,
    out: str | os.PathLike[str] | None = None,
    seed: int = 0,
    max_new_tokens: int | None = None,
    batch_size: int = BATCH_SIZE,
    system_prompt: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    enable_thinking: bool | None = None,
    fps: float | None = None,
    max_frames: int | None = None,
    max_pixels: int | None = None,
    progress: bool = True,
    **data_options: Any,
) -> Tuning:
    """Search on one half of the data, and recommend the winner only if the other half confirms it.

    Each branch of each sample is read once, however many settings are tried.

    Args:
        data: With `data_options`, as for `evaluate`. It needs questions with a right answer. The objective is the
            gap if it also has conflicts, and otherwise the error rate.
        budget: How much accuracy any one task may lose, and how much hallucination and repetition may rise.
        modes: By default, all that the model can run. "msa" tries its `tuning_grid`, "msa:lambda=0.3|0.5" those
            settings, and an instance of a registered method only itself.
        out: The output directory.
        system_prompt, chat_template_kwargs, enable_thinking, fps, max_frames, max_pixels: As for `evaluate`.
    """
    if isinstance(budget, bool) or not isinstance(budget, Real) or not 0 <= budget < 1:
        raise OmnisteerError(f"The budget is a share from 0 up to 1, such as 0.02 for two points, not {budget!r}.")
    if max_new_tokens is not None and max_new_tokens < 1:
        raise OmnisteerError(f"max_new_tokens must be 1 or more, not {max_new_tokens}.")
    modes = [modes] if isinstance(modes, str | Method) else modes
    specs = list_candidates(modes)
    tuning_half, held_out_half = split_samples(data, seed, find_adapter(model, processor).modalities, **data_options)
    if out is not None:
        check_output_directory(out)
    processor = configure_processor(
        model,
        processor,
        system_prompt=system_prompt,
        chat_template_kwargs=chat_template_kwargs,
        enable_thinking=enable_thinking,
        fps=fps,
        max_frames=max_frames,
        max_pixels=max_pixels,
    )
    model = unwrap(model)
    loaded_judge = load_judge(judge) if judge is None or isinstance(judge, str) else judge
    backend = LocalBackend(model, processor, [*tuning_half.samples, *held_out_half.samples], batch_size)
    requested_modes = {text for mode in modes if isinstance(mode, str) for text in expand_grid(mode.strip())}
    methods = _resolve_methods(model, processor, specs, requested_modes)
    failures: dict[str, str] = {}

    def run_trials(suite: Suite, names: Sequence[str], label: str) -> list[Trial]:
        backend.use({name: methods[name] for name in names}, collect_focus({name: specs[name] for name in names}))
        records = _answer_and_score(backend, suite, loaded_judge, max_new_tokens, label if progress else None)
        failures.update({record.sample.id: record.error for record in records if record.error})
        if all(record.error for record in records):
            raise OmnisteerError(f"Every sample failed. The first, {records[0].sample.id}: {records[0].error}")
        return [measure_trial(records, name) for name in names]

    searched = run_trials(tuning_half, list(methods), f"Trying {len(methods) - 1} settings")
    chosen = select_best_trial(searched, budget).name
    held_out = run_trials(held_out_half, list(dict.fromkeys([PLAIN, chosen])), "Checking on held-out data")
    name, reason = _recommend_setting(held_out[-1], budget)
    model_name = Path(getattr(model, "name_or_path", "")).name or type(model).__name__
    tuned = Tuned(specs[name].mode, specs[name].options, model_name, backend.identity["weights"])
    tuning = Tuning(tuned, reason, budget, searched, held_out, failures)
    if out is not None:
        tuning.save(out)
    return tuning


def split_samples(
    data: Any, seed: int, model_modalities: Collection[str] = MODALITIES, **data_options: Any
) -> tuple[Suite, Suite]:
    """The tuning half and the held-out one, for a model with `model_modalities`."""
    if isinstance(data, str) and data == "bundled":
        data_options.setdefault("size", _BUNDLED_SIZE)
    suite = load_samples(data, seed=seed, **data_options).adapt_to(model_modalities)
    check_tuning_samples(suite.samples, f"in {suite.name}")
    tuning_half, held_out_half = suite.split(seed)
    for half in (tuning_half, held_out_half):
        check_tuning_samples(half.samples, f"in one half of {suite.name}")
    return tuning_half, held_out_half


def check_output_directory(directory: str | os.PathLike[str]) -> Path:
    """Create the directory, unless saving there would overwrite something."""
    directory = Path(directory).expanduser()
    if existing := [name for name in (FILE_NAME, SEARCH, PLOT) if (directory / name).exists()]:
        raise OmnisteerError(f"{directory} already holds {existing[0]}. Nothing was changed. Choose another directory.")
    ensure_writable_directory(directory)
    return directory


def _resolve_methods(
    model: Any, processor: Any, specs: Mapping[str, ModeSpec], requested_modes: set[str]
) -> dict[str, Method]:
    """A grid's settings that do not fit the model are skipped. One that the user named is refused."""
    context = create_model_context(model, processor)
    candidates = {name: spec.create_method() for name, spec in specs.items()}
    methods = {
        name: setup_method(method, context)
        for name, method in candidates.items()
        if name in requested_modes or specs[name].instance is not None or method.is_tuning_candidate(context)
    }
    for mode in requested_modes.intersection(list_tunable_modes()).difference(specs[name].mode for name in methods):
        setup_method(make_method(mode), context)  # None of its settings fits, and this says why.
    return methods


def _answer_and_score(
    backend: LocalBackend, suite: Suite, judge: Judge, max_new_tokens: int | None, label: str | None
) -> list[Record]:
    batches = make_batches(suite.samples, backend.batch_size)
    jobs = [build_job(batch, list(backend.modes), max_new_tokens) for batch in batches]
    attempts = {attempt.id: attempt for batch in run_with_progress(backend, jobs, label) for attempt in batch}
    with TemporaryDirectory() as directory:
        return score_attempts(
            suite.samples, attempts, judge, run_directory.Journal(Path(directory), run_directory.VERDICT_TOPIC)
        )


def _recommend_setting(trial: Trial, budget: float) -> tuple[str, str]:
    """The setting to use and why, from the held-out metrics of the search's choice."""
    if trial.name == PLAIN:
        cause = f"no setting lowered the {trial.objective_name} within the budget on the tuning half"
    elif not trial.fits_budget(budget):
        worst = max(trial.losses, key=trial.losses.__getitem__)
        cause = f"on held-out data {trial.name} made {worst} {format_points(trial.loss)} points worse, over the budget"
    elif get_outcome(trial.objective) != Outcome.HELPED:
        cause = f"held-out data does not show that {trial.name} lowers the {trial.objective_name}, but more data may"
    else:
        gain = format_points(-trial.objective["change"]["value"])
        return trial.name, f"Use {trial.name}: on held-out data it lowered the {trial.objective_name} by {gain} points."
    return PLAIN, f"Nothing beats the plain model, so use it as it is: {cause}."
