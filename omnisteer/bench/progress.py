"""Runs jobs under a progress bar that counts samples."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from omnisteer.bench.backends.base import EvaluationBackend, Job, SampleResult


def run_with_progress(
    backend: EvaluationBackend, jobs: Sequence[Job], label: str | None, console: Console | None = None
) -> Iterator[list[SampleResult]]:
    """Yield the results of each of `jobs`. The bar is drawn on `console` or stderr, unless `label` is None."""
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console or Console(stderr=True), disable=not (jobs and label)) as bar:
        task = bar.add_task(label or "", total=sum(len(job.samples) for job in jobs))
        finished_ids: set[str] = set()  # A set, since the samples of a failed batch run again.

        def mark_finished(*sample_ids: str) -> None:
            finished_ids.update(sample_ids)
            bar.update(task, completed=len(finished_ids))

        for results in backend.run_jobs([replace(job, on_sample_finished=mark_finished) for job in jobs]):
            mark_finished(*(result.id for result in results))
            yield results
