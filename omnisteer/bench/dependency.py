"""The check that a data set needs both modalities, with a model as the rater."""

from dataclasses import replace
from typing import Any

from omnisteer.bench.backends.base import Job
from omnisteer.bench.backends.local import LocalBackend
from omnisteer.bench.batches import BATCH_SIZE, get_media_modalities, make_batches
from omnisteer.bench.progress import run_with_progress
from omnisteer.bench.samples import Sample
from omnisteer.bench.sources import Suite
from omnisteer.diagnostics.sensitivity import compute_dependency_margin
from omnisteer.engine.modes import get_focus, get_method
from omnisteer.errors import OmnisteerError
from omnisteer.models.adapters.structure import unwrap


def select_ratable_samples(suite: Suite) -> list[Sample]:
    """The questions that have a right option, vision and audio."""
    samples = [
        sample for sample in suite.samples if sample.answer is not None and len(get_media_modalities(sample)) == 2
    ]
    if not samples:
        raise OmnisteerError(f"{suite.name} has no multiple-choice question with both vision and audio to rate.")
    return samples


def compute_dependency_margins(
    model: Any, processor: Any, suite: Suite, *, batch_size: int = BATCH_SIZE, progress: bool = True
) -> dict[str, float]:
    """By sample id: P(right | both modalities) less the best P(right | a subset of them).

    A question needs both modalities if its margin is at least delta. Only `ratable` questions have one, and only if the
    model gave their option logits under every omission.
    """
    # Renaming the task makes `omissions` cover the built-in single-modality tasks too.
    samples = [replace(sample, task="rated") for sample in select_ratable_samples(suite)]
    rater = LocalBackend(unwrap(model), processor, samples, batch_size)
    rater.use({"rater": get_method(model)}, {"rater": get_focus(model)})
    jobs = [Job(batch, ["rater"], 1, lets_traces_finish=True) for batch in make_batches(samples, batch_size)]
    answers = {sample.id: sample.answer for sample in samples if sample.answer is not None}
    margins = {}
    for attempts in run_with_progress(rater, jobs, "Samples" if progress else None):
        for attempt in attempts:
            if attempt.error:
                raise OmnisteerError(f"Sample {attempt.id} cannot be rated: {attempt.error}")
            margin = compute_dependency_margin(attempt.outputs["rater"].logits, answers[attempt.id])
            if margin is not None:
                margins[attempt.id] = margin
    if not margins:
        raise OmnisteerError(
            f"The dependency check is unavailable: the model gave option logits for none of the {len(samples)} "
            "questions. Switch thinking off, or use a rater that answers without a reasoning trace."
        )
    return margins
