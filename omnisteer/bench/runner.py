"""Runs a benchmark into an output directory, and resumes from the replies that are stored there."""

import hashlib
import inspect
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import distributions
from pathlib import Path
from time import perf_counter
from typing import Any

from rich.console import Console

from omnisteer.bench import run_directory
from omnisteer.bench.backends.base import EvaluationBackend, Job, ModeOutput, SampleResult
from omnisteer.bench.batches import make_batches
from omnisteer.bench.metrics import PLAIN
from omnisteer.bench.progress import run_with_progress
from omnisteer.bench.report import write_report
from omnisteer.bench.results import REPLIES, REPORT, RESULTS, VERSION, Record
from omnisteer.bench.resuming import (
    find_differences,
    find_manifest_differences,
    find_reply_differences,
    get_unverified_modes,
    normalize_json,
    raise_on_differences,
)
from omnisteer.bench.run_directory import MANIFEST, REPLY_TOPIC, VERDICT_TOPIC, Journal
from omnisteer.bench.samples import Sample
from omnisteer.bench.scoring import score_attempts
from omnisteer.bench.sources import Suite, load_samples
from omnisteer.bench.summary import summarize_run
from omnisteer.bench.workers import SINGLE_PROCESS, Workers
from omnisteer.diagnostics.judges.default import DefaultJudge
from omnisteer.diagnostics.sensitivity import DELTA, GAMMA
from omnisteer.diagnostics.verdicts import Judge
from omnisteer.errors import OmnisteerError
from omnisteer.modalities import MODALITIES
from omnisteer.utils.files import write_atomically
from omnisteer.utils.text import escape_control_characters

SHORT_REPLY, LONG_REPLY = 128, 1024  # In tokens.
_SHARED_STORAGE = "Every node must see the same --out directory, on a shared file system."
_DATA_CAUSES = (
    "the samples depend on the media, --task, --order, --size and --limit; the defaults of release 0.1.0 were "
    "--task conflict --task both --task agree --task hear --task see --order image-audio-text"
)

type _PendingJob = tuple[int, list[str], bool]  # A batch's index, its missing modes, and whether it failed before.


@dataclass(frozen=True)
class Run:
    suite: Suite
    description: Mapping[str, Any]  # The model's and the data's names and options, as the user gave them.
    judge: Judge = field(default_factory=DefaultJudge)
    seed: int = 0
    max_new_tokens: int | None = None  # By default, as the question asks for a short reply or a long one.
    delta: float = DELTA
    gamma: float = GAMMA
    workers: Workers = SINGLE_PROCESS
    progress: bool = True
    overwrite: bool = False  # Delete the files of a stored run and start again.
    baseline: str = PLAIN  # The mode that the others are compared with.
    timed_samples: int = 0  # Afterwards each mode runs alone on this many samples, to measure its time.

    def __post_init__(self) -> None:
        if self.max_new_tokens is not None and self.max_new_tokens < 1:
            raise OmnisteerError(f"max_new_tokens must be 1 or more, not {self.max_new_tokens}.")
        if not isinstance(self.timed_samples, int) or self.timed_samples < 0:
            raise OmnisteerError(f"timed_samples must be an integer of 0 or more, not {self.timed_samples!r}.")
        if not (0 <= self.delta <= 1 and 0 <= self.gamma <= 1):
            raise OmnisteerError("delta and gamma are differences of probabilities. Give values between 0 and 1.")

    def execute(
        self, directory: Path, load: Callable[[], EvaluationBackend]
    ) -> tuple[dict[str, Any], list[Record]] | None:
        """Return the results and the records, or None on any worker but the main one.

        `load` is called after `directory` has been validated, and before anything in it changes.
        """
        workers = self.workers
        with run_directory.lock_directory(directory) if workers.is_main else nullcontext():
            stored = self._read_resumable_manifest(directory) if workers.is_main else None
            workers.broadcast(None)
            backend = load()
            run = self._adapt_suite(backend.description)
            manifest = run._build_manifest(backend)
            # Before any write, so that a refused run changes nothing.
            for worker_manifest in workers.gather(manifest):
                differences = find_manifest_differences(worker_manifest, manifest)
                raise_on_differences(directory, [f"between workers, {difference}" for difference in differences])
            attempts = _read_attempts(directory) if stored else {}
            if stored:
                manifest = run._merge_manifests(directory, stored, manifest, attempts, backend)
            if workers.is_main:
                if self.overwrite:
                    run_directory.delete_outputs(directory)
                run_directory.write_json(directory / MANIFEST, manifest)
            pending_jobs = workers.broadcast(run._find_pending_jobs(attempts, backend))
            if not (directory / MANIFEST).exists():
                raise OmnisteerError(f"Worker {workers.rank} does not find the run in {directory}. {_SHARED_STORAGE}")
            run._run_jobs(directory, backend, pending_jobs)
            workers.broadcast(None)
            return run._write_results(directory, manifest, backend) if workers.is_main else None

    @property
    def _identity(self) -> dict[str, Any]:
        return {"data": self.suite.fingerprint[:16], "seed": self.seed, "max_new_tokens": self.max_new_tokens}

    def _adapt_suite(self, description: Mapping[str, Any]) -> Run:
        """This run on the samples for the model in `description`, which is a backend's or a manifest's."""
        return replace(self, suite=self.suite.adapt_to(description.get("modalities", MODALITIES)))

    def _read_resumable_manifest(self, directory: Path) -> dict[str, Any] | None:
        """The manifest of the run to resume, after the checks that need no model."""
        if self.overwrite:
            run_directory.check_overwritable(directory)
        elif stored := run_directory.read_manifest(directory):
            identity = self._adapt_suite(stored["run"])._identity
            differences = find_differences({key: stored["identity"].get(key) for key in identity}, identity)
            if stored["identity"]["data"] != identity["data"]:
                differences.append(_DATA_CAUSES)
            raise_on_differences(directory, differences)
            for topic in (REPLY_TOPIC, VERDICT_TOPIC):
                deque(Journal(directory, topic), maxlen=0)  # Checks the format version of each entry.
            return stored
        return None

    def _build_manifest(self, backend: EvaluationBackend) -> dict[str, Any]:
        description = {**self.description, "data": self.suite.name, **backend.description, "versions": _get_versions()}
        identity = {**self._identity, **backend.identity}
        return normalize_json({"version": VERSION, "identity": identity, "run": description, "modes": backend.modes})

    def _merge_manifests(
        self,
        directory: Path,
        stored: dict[str, Any],
        current: dict[str, Any],
        attempts: Mapping[str, SampleResult],
        backend: EvaluationBackend,
    ) -> dict[str, Any]:
        """The manifest of the resumed run. Raises if its stored replies would now differ."""
        raise_on_differences(directory, find_manifest_differences(stored, current))
        unverified_modes = get_unverified_modes(stored, current)
        if modes := [mode for mode in unverified_modes if mode in backend.modes]:
            # The stored batch size, since a row's rounding depends on its batch.
            batches = make_batches(self.suite.samples, stored["run"].get("batch_size", backend.batch_size))
            jobs = [build_job(batch, modes, self.max_new_tokens) for batch in batches]
            raise_on_differences(directory, find_reply_differences(jobs, attempts, backend))
        return stored | {
            "identity": current["identity"],
            "modes": stored["modes"] | current["modes"],
            "unverified": [mode for mode in unverified_modes if mode not in backend.modes],
        }

    def _find_pending_jobs(self, attempts: Mapping[str, SampleResult], backend: EvaluationBackend) -> list[_PendingJob]:
        pending_jobs = []
        for index, batch in enumerate(make_batches(self.suite.samples, backend.batch_size)):
            stored = [attempts.get(sample.id, SampleResult(sample.id)) for sample in batch]
            if modes := [mode for mode in backend.modes if any(mode not in attempt.outputs for attempt in stored)]:
                pending_jobs.append((index, modes, any(attempt.error for attempt in stored)))
        return pending_jobs

    def _run_jobs(self, directory: Path, backend: EvaluationBackend, pending_jobs: list[_PendingJob]) -> None:
        batches = make_batches(self.suite.samples, backend.batch_size)
        # A contiguous range of batches, so that few workers encode each media file.
        start, stop = (len(pending_jobs) * (self.workers.rank + end) // self.workers.count for end in (0, 1))
        jobs = [
            build_job(batches[index], modes, self.max_new_tokens, failed_before)
            for index, modes, failed_before in pending_jobs[start:stop]
        ]
        journal = Journal(directory, REPLY_TOPIC, self.workers.rank)
        console = Console(stderr=True, quiet=not self.progress, markup=False, emoji=False, highlight=False)
        done_count = len(self.suite.samples) - sum(len(batches[index]) for index, _, _ in pending_jobs)
        if self.workers.is_main and done_count:
            console.print(f"Resuming: {done_count} of {len(self.suite.samples)} samples are already done.")
        label = "Samples" if self.workers.count == 1 else f"Samples of worker 1 of {self.workers.count}"
        for attempts in run_with_progress(backend, jobs, label if self.workers.is_main else None, console):
            journal.append(map(asdict, attempts))
            for attempt in attempts:
                if attempt.error:
                    console.print(escape_control_characters(f"Sample {attempt.id} failed: {attempt.error}"))

    def _measure_timings(self, backend: Any, records: Sequence[Record]) -> dict[str, Any]:
        """Run each mode alone, with empty caches and without omissions, after one untimed pass."""
        scored = self.suite.subset(record.sample for record in records if not record.error)
        samples = load_samples(scored, limit=self.timed_samples, seed=self.seed).samples
        batches = make_batches([replace(sample, answer=None) for sample in samples], backend.batch_size)
        seconds = {}
        for mode in (PLAIN, *backend.modes):
            backend.clear_caches()
            jobs, start_time = [build_job(batch, [mode], self.max_new_tokens) for batch in batches], perf_counter()
            deque(run_with_progress(backend, jobs, "Timing" if self.progress else None), maxlen=0)
            seconds[mode] = round(perf_counter() - start_time, 4)
        return {"samples": len(samples), "seconds": seconds}

    def _write_results(
        self, directory: Path, manifest: Mapping[str, Any], backend: EvaluationBackend
    ) -> tuple[dict[str, Any], list[Record]]:
        stored = _read_attempts(directory)
        all_attempts = [stored.get(sample.id, SampleResult(sample.id)) for sample in self.suite.samples]
        complete = [attempt for attempt in all_attempts if backend.modes.keys() <= attempt.outputs.keys()]
        failed = [attempt for attempt in all_attempts if not backend.modes.keys() <= attempt.outputs.keys()]
        if missing := [attempt for attempt in failed if not attempt.error]:
            raise OmnisteerError(f"{len(missing)} samples did not reach {directory}. {_SHARED_STORAGE}")
        if not complete:
            raise OmnisteerError(f"Every sample failed. The first, {failed[0].id}: {failed[0].error}")
        # The modes of earlier commands stay in the results.
        complete_modes = set.intersection(*(set(attempt.outputs) for attempt in complete))
        modes = {name: mode for name, mode in manifest["modes"].items() if name in complete_modes}
        attempts = {attempt.id: SampleResult(attempt.id, error=attempt.error) for attempt in failed}
        for attempt in complete:
            attempts[attempt.id] = SampleResult(attempt.id, {name: attempt.outputs[name] for name in modes})
        verdict_journal = Journal(directory, VERDICT_TOPIC, revision=_get_judge_revision(self.judge))
        records = score_attempts(self.suite.samples, attempts, self.judge, verdict_journal)

        notes = list(backend.notes)
        if incomplete_modes := [name for name in manifest["modes"] if name not in modes]:
            notes.append(f"Incomplete, and so omitted: {', '.join(incomplete_modes)}. Name them to finish them.")
        if unverified := [name for name in manifest.get("unverified", ()) if name in modes]:
            notes.append(f"Generated by an earlier release, and not verified: {', '.join(unverified)}.")
        if manifest["run"]["versions"] != _get_versions():
            notes.append(f"The run began with {manifest['run']['versions']} and ended with {_get_versions()}.")
        identity = {key: value for key, value in manifest["identity"].items() if value not in ({}, [])}
        run = {"data_fingerprint": identity.pop("data"), **manifest["run"], **identity, "judge": self.judge.name}
        run["baseline"] = self.baseline
        metrics = summarize_run(records, modes, delta=self.delta, gamma=self.gamma, baseline=self.baseline)
        results = {"version": VERSION, "run": run, "absent": dict(self.suite.absent), **metrics}
        results["notes"] += notes
        if self.timed_samples:
            results["timings"] = self._measure_timings(backend, records)
        results = normalize_json(results)
        write_run_files(directory, results, records)
        return results, records


def build_job(
    batch: Sequence[Sample], modes: Sequence[str], max_new_tokens: int | None, failed_before: bool = False
) -> Job:
    """Without `max_new_tokens`, the budget follows from the reply length that the batch's questions ask for."""
    budget = max_new_tokens or (LONG_REPLY if batch[0].long_reply else SHORT_REPLY)
    budget = min(budget, batch[0].compared_tokens or budget)
    return Job(batch, modes, budget, failed_before, lets_traces_finish=max_new_tokens is None)


def write_run_files(directory: Path, results: Mapping[str, Any], records: Iterable[Record]) -> None:
    """Write replies.jsonl, results.json and report.html, each atomically."""
    with write_atomically(directory / REPLIES) as temporary_path, temporary_path.open("w", encoding="ascii") as file:
        file.writelines(record.to_json() + "\n" for record in records)
    run_directory.write_json(directory / RESULTS, results)
    write_report([directory], directory / REPORT)


def _get_judge_revision(judge: Judge) -> str | None:
    """For a built-in judge, a digest of the code, rubric and lexicon behind its verdicts."""
    if not type(judge).__module__.startswith("omnisteer."):
        return None
    patterns = ["*.*"] if isinstance(judge, DefaultJudge) else ["llm_judge.py", "reasoning.py", "verdicts.py"]
    paths = sorted(path for pattern in patterns for path in Path(inspect.getfile(type(judge))).parent.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:16]


def _read_attempts(directory: Path) -> dict[str, SampleResult]:
    """Each sample's newest output for each mode, and the error of its last attempt."""
    attempts: dict[str, SampleResult] = {}
    for entry in Journal(directory, REPLY_TOPIC):
        earlier = attempts[entry["id"]].outputs if entry["id"] in attempts else {}
        outputs = {mode: ModeOutput(**output) for mode, output in entry["outputs"].items()}
        attempts[entry["id"]] = SampleResult(entry["id"], {**earlier, **outputs}, entry["error"])
    return attempts


def _get_versions() -> dict[str, str]:
    """A checkout that is run in place has no version of its own."""
    packages = ("omnisteer", "transformers", "torch")
    return {name: next((entry.version for entry in distributions(name=name)), "not installed") for name in packages}
