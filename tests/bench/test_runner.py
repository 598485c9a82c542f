"""Storing, resuming and refusing, with a scripted model. test_workers.py does the same with real processes."""

import errno
import json
import os
from dataclasses import replace
from unittest.mock import Mock

import pytest

from omnisteer.bench import run_directory
from omnisteer.bench.backends.base import ModeOutput, SampleResult
from omnisteer.bench.results import read_records, read_results
from omnisteer.bench.runner import Run
from omnisteer.bench.samples import Part, Sample
from omnisteer.bench.sources import load_samples
from omnisteer.diagnostics.verdicts import Verdict
from omnisteer.errors import OmnisteerError

LABELS = {"image": "dog", "audio": "cat", "text": "cow"}
SUITE = load_samples([Sample(f"s{n}", "conflict", (Part("text", "x"),), "Which?", str(n), LABELS) for n in range(20)])


class ScriptedBackend:
    """Its replies name the rest of the batch, so any change in the batches shows."""

    description, notes, batch_size = {}, (), 4

    def __init__(self, modes=("plain",), weights="w", failing=(), stop_after=None, settings=None):
        self.identity = {"weights": weights}
        self.modes = {mode: {"settings": settings or {}, "control": False} for mode in modes}
        self.failing, self.stop_after, self.calls = failing, stop_after, []

    def run_jobs(self, jobs):
        for job in jobs:
            if len(self.calls) == self.stop_after:
                raise KeyboardInterrupt
            self.calls.append(([sample.id for sample in job.samples], list(job.modes)))
            succeeded = [sample.id for sample in job.samples if sample.id not in self.failing]
            outputs = {
                mode: ModeOutput(f"A {'dog' if mode == 'plain' else 'cat'}, with {succeeded}.") for mode in job.modes
            }
            yield [
                SampleResult(s.id, outputs) if s.id in succeeded else SampleResult(s.id, error="broken")
                for s in job.samples
            ]


def run_benchmark(directory, model=None, suite=SUITE, **options):
    model = model or ScriptedBackend()
    Run(suite, {"model": "scripted"}, progress=False, **options).execute(directory, lambda: model)
    return model


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.name != "run.lock"}


def read_run(directory):
    return read_results(directory), list(read_records(directory))


@pytest.fixture
def expected(tmp_path):
    run_benchmark(tmp_path / "expected")
    return read_run(tmp_path / "expected")


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "run"


def test_run_writes_results_records_and_identity(expected, tmp_path):
    results, records = expected
    assert [record.sample for record in records] == list(SUITE.samples)
    assert results["modes"]["plain"]["tasks"]["conflict"]["verdicts"]["BIAS_IMAGE"]["value"] == 1
    assert {"weights", "data_fingerprint", "seed", "judge", "versions"} <= results["run"].keys()
    assert "<html" in (tmp_path / "expected" / "report.html").read_text()


def test_interrupted_run_resumes_with_the_pending_batches(directory, expected):
    with pytest.raises(KeyboardInterrupt):
        run_benchmark(directory, ScriptedBackend(stop_after=3))
    assert len(run_benchmark(directory).calls) == 2
    assert read_run(directory) == expected
    assert run_benchmark(directory).calls == []


@pytest.mark.parametrize("retained", [0, 0.01, 0.33, 0.5, 0.99])
def test_truncated_journal_resumes_with_the_same_batches(directory, expected, retained):
    run_benchmark(directory)
    for path in directory.rglob("*.jsonl"):
        path.write_bytes(path.read_bytes()[: int(path.stat().st_size * retained)] + b"\0\xff")
    assert run_benchmark(directory).calls
    assert read_run(directory) == expected


def test_failed_sample_is_recorded_and_retried(directory, expected):
    run_benchmark(directory, ScriptedBackend(failing={"s5"}))
    results, records = read_run(directory)
    assert (results["samples"], results["failures"]) == (19, [{"id": "s5", "error": "broken"}])
    assert (records[5].error, records[5].answers) == ("broken", {})
    assert run_benchmark(directory).calls == [(["s4", "s5", "s6", "s7"], ["plain"])]
    assert read_run(directory) == expected


def test_run_raises_with_the_cause_if_every_sample_fails(directory):
    with pytest.raises(OmnisteerError, match="Every sample failed.*broken"):
        run_benchmark(directory, ScriptedBackend(failing={sample.id for sample in SUITE.samples}))


def test_added_mode_runs_alone_and_keeps_stored_modes(directory):
    run_benchmark(directory, ScriptedBackend(["plain", "first"]))
    assert {tuple(modes) for _, modes in run_benchmark(directory, ScriptedBackend(["plain", "second"])).calls} == {
        ("second",)
    }
    assert list(read_results(directory)["modes"]) == ["plain", "first", "second"]


def test_incomplete_mode_is_reported_and_omitted(directory):
    with pytest.raises(KeyboardInterrupt):
        run_benchmark(directory, ScriptedBackend(["plain", "abandoned"], stop_after=2))
    run_benchmark(directory)
    results = read_results(directory)
    assert (list(results["modes"]), results["samples"]) == (["plain"], 20)
    assert any("abandoned" in note for note in results["notes"])


def test_rescoring_reuses_stored_replies_and_verdicts(directory):
    class CountingJudge:
        name, calls = "lenient", 0

        def __call__(self, cases):
            self.calls += len(cases)
            return [Verdict.NO_BIAS] * len(cases)

    run_benchmark(directory)
    first, second = CountingJudge(), CountingJudge()
    assert run_benchmark(directory, judge=first).calls == run_benchmark(directory, judge=second).calls == []
    assert (first.calls, second.calls) == (5, 0)
    assert read_results(directory)["modes"]["plain"]["tasks"]["conflict"]["verdicts"]["NO_BIAS"]["value"] == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed"),
        ({"max_new_tokens": 3}, "max_new_tokens"),
        ({"suite": SUITE.subset(SUITE.samples[1:])}, "data"),
        ({"suite": SUITE.subset(replace(sample, question="What?") for sample in SUITE.samples)}, "data"),
        ({"model": ScriptedBackend(weights="other")}, "weights"),
        ({"model": ScriptedBackend(settings={"alpha": 2})}, "mode plain"),
    ],
)
def test_different_identity_is_refused_without_writes(directory, change, message):
    run_benchmark(directory)
    before = read_files(directory)
    with pytest.raises(OmnisteerError, match=f"different run.*{message}"):
        run_benchmark(directory, **change)
    assert read_files(directory) == before


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("results.json", "mine", "no run that can be resumed"),
        ("run.json", "[]", "damaged"),
        ("run.json", json.dumps({"version": 99}), "format version 99"),
        ("", "a file", "is a file"),
    ],
)
def test_invalid_directory_is_refused_before_the_model_loads(directory, name, text, message):
    (directory / name).parent.mkdir(exist_ok=True)
    (directory / name).write_text(text)
    with pytest.raises(OmnisteerError, match=message):
        Run(SUITE, {}).execute(directory, lambda: pytest.fail("loaded"))
    assert (directory / name).read_text() == text


def test_locked_directory_is_refused(directory):
    with run_directory.lock_directory(directory), pytest.raises(OmnisteerError, match="Another run"):
        run_benchmark(directory)


def test_failed_write_preserves_previous_results(directory, expected, monkeypatch):
    run_benchmark(directory)
    before = read_files(directory)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
        with pytest.raises(OmnisteerError, match="No space left.*repeat the command"):
            run_benchmark(directory)
    assert read_files(directory) == before
    assert run_benchmark(directory).calls == []


def test_unwritable_directory_is_refused_before_the_model_loads(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OmnisteerError, match="Could not write"):
        Run(SUITE, {}).execute(tmp_path / "file" / "run", lambda: pytest.fail("loaded"))


@pytest.mark.parametrize("topic", ["replies", "verdicts"])
def test_journal_entry_of_another_format_version_is_refused(directory, topic):
    run_benchmark(directory)
    (path,) = directory.glob(f"outputs/{topic}-*")
    path.write_text(path.read_text().replace('"version": 1', '"version": 2', 1))
    before = read_files(directory)
    with pytest.raises(OmnisteerError, match="format version 2"):
        run_benchmark(directory)
    assert read_files(directory) == before


def test_overwrite_restarts_and_deletes_only_the_runs_files(directory, expected):
    run_benchmark(directory, ScriptedBackend(["plain", "old"], weights="other"), seed=3)
    user_paths = directory / "notes.txt", directory / "outputs" / "plot.png"
    for path in user_paths:
        path.write_text("user data")
    assert len(run_benchmark(directory, overwrite=True).calls) == 5
    assert read_run(directory) == expected
    assert [path.read_text() for path in user_paths] == ["user data"] * 2


def test_overwrite_keeps_the_run_if_the_model_fails_to_load(directory):
    run_benchmark(directory)
    before = read_files(directory)
    with pytest.raises(OmnisteerError, match="no such model"):
        Run(SUITE, {}, overwrite=True).execute(directory, Mock(side_effect=OmnisteerError("no such model")))
    assert read_files(directory) == before


@pytest.mark.parametrize("name", ["results.json", "run.json", "report.html"])
def test_overwrite_refuses_files_that_omnisteer_did_not_write(directory, name):
    directory.mkdir()
    (directory / name).write_text('{"version": 1}')
    with pytest.raises(OmnisteerError):
        run_benchmark(directory, overwrite=True)
    assert (directory / name).read_text() == '{"version": 1}'


def test_mode_of_an_earlier_generation_version_is_verified_when_next_requested(directory):
    def build_backend(modes, version):
        backend = ScriptedBackend(modes)
        backend.identity["generation_version"] = version
        return backend

    run_benchmark(directory, build_backend(["plain", "other"], 1))
    (path,) = directory.glob("outputs/replies-*")
    path.write_text(path.read_text().replace("A cat", "A cow"))
    assert len(run_benchmark(directory, build_backend(["plain"], 2)).calls) == 1
    assert any("not verified: other" in note for note in read_results(directory)["notes"])
    assert run_benchmark(directory, build_backend(["plain"], 2)).calls == []
    with pytest.raises(OmnisteerError, match="earlier release.*other/s.*A cow.*A cat"):
        run_benchmark(directory, build_backend(["plain", "other"], 2))


@pytest.mark.parametrize("sample_id", ["s0", "s19"])
def test_every_stored_reply_is_verified_if_the_generation_config_has_a_logits_processor(directory, sample_id):
    run_benchmark(directory)
    (path,) = directory.glob("outputs/replies-*")
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(line.replace("dog", "cow") if f'"{sample_id}"' in line else line for line in lines))
    backend, before = ScriptedBackend(), read_files(directory)
    backend.identity |= {"generation_version": 2, "generation_config": {"repetition_penalty": 1.05}}
    with pytest.raises(OmnisteerError, match=f"plain/{sample_id} .*repetition_penalty"):
        run_benchmark(directory, backend)
    assert read_files(directory) == before
