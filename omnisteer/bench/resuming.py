"""Decides whether the replies stored in a run directory are the ones that the current configuration would generate."""

import json
from collections.abc import Mapping, Sequence
from math import isclose
from pathlib import Path
from typing import Any

from omnisteer.bench.backends.base import EvaluationBackend, Job, ModeOutput, SampleResult
from omnisteer.errors import OmnisteerError

# Increment when a change to prompt building, media decoding or generation may change the replies of some model.
# A run of another version resumes only if a sample of its replies is reproduced. A missing version is 1.
GENERATION_VERSION = 2
_REPLY_CAUSES = "possible causes: end tokens, the chat template, reasoning traces, media preparation, the device"
_LOGIT_TOLERANCE = 0.05  # Absolute and relative. It allows for rounding on another device.


def find_differences(stored: Mapping[str, Any], current: Mapping[str, Any], prefix: str = "") -> list[str]:
    """One message for each key whose values differ. A missing key equals None and an empty container."""
    differences = []
    for key in {**stored, **current}:
        old, new = (None if side.get(key) in ({}, []) else side.get(key) for side in (stored, current))
        if isinstance(old, dict | None) and isinstance(new, dict | None):
            differences += find_differences(old or {}, new or {}, f"{prefix}{key}.")
        elif old != new:
            differences.append(f"{prefix}{key} was {old!r:.200} and is now {new!r:.200}")
    return differences


def find_manifest_differences(stored: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """The differences in identity, and in the modes that both manifests have."""
    old, new = stored["identity"], current["identity"]
    if _has_other_generation_version(stored, current):
        # Keys that the stored version did not record are left to `find_reply_differences`.
        # Version 1 had no prompt options; `load` reads context_length from the checkpoint.
        prompt_options = {"context_length": new.get("prompt_options", {}).get("context_length")}
        old = {**new, "prompt_options": prompt_options, **old, "generation_version": new.get("generation_version")}
        if old["weights"] == new["weights"].partition("-")[0]:  # Version 1 stored no digest of the adapter state.
            old["weights"] = new["weights"]
    differences = find_differences(old, new)
    for name in filter(stored["modes"].__contains__, current["modes"]):
        old_mode, new_mode = stored["modes"][name], current["modes"][name]
        if "version" in new_mode and "version" not in old_mode:
            old_mode = {**new_mode, "version": 1, "settings": new_mode["settings"] | old_mode["settings"]}
        else:  # An option that holds a file is compared by content, so the file may move.
            hashed = old_mode.get("content", {}).keys() & new_mode.get("content", {}).keys()
            old_mode = old_mode | {"settings": _omit_keys(old_mode["settings"], hashed)}
            new_mode = new_mode | {"settings": _omit_keys(new_mode["settings"], hashed)}
        differences += find_differences(old_mode, new_mode, f"the mode {name}'s ")
    return differences


def get_unverified_modes(stored: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """The stored modes whose replies come from another generation version, and have not been reproduced since."""
    return list(stored["modes"] if _has_other_generation_version(stored, current) else stored.get("unverified", ()))


def find_reply_differences(
    jobs: Sequence[Job], attempts: Mapping[str, SampleResult], backend: EvaluationBackend
) -> list[str]:
    """Regenerate a sample of the stored batches, and describe the first output that differs from `attempts`.

    `jobs` has each batch with the modes to verify.
    """
    config = backend.identity.get("generation_config", {})
    # A logits processor, such as repetition_penalty, may change any reply, so then every batch is compared.
    options = {key: value for key, value in config.items() if not key.endswith("_token_id")}
    stored_jobs = [job for job in jobs if any(sample.id in attempts for sample in job.samples)]
    for batch in backend.run_jobs(stored_jobs if options else _select_jobs(stored_jobs, attempts)):
        for attempt in batch:
            stored_outputs = attempts.get(attempt.id, SampleResult(attempt.id)).outputs
            if attempt.error and stored_outputs:
                return [f"an earlier release answered sample {attempt.id}, which now fails: {attempt.error}"]
            for mode in filter(stored_outputs.__contains__, attempt.outputs):
                if difference := _compare_outputs(stored_outputs[mode], attempt.outputs[mode]):
                    cause = f"the generation config {options} now applies" if options else _REPLY_CAUSES
                    return [f"an earlier release generated it, and in {mode}/{attempt.id} {difference} ({cause})"]
    return []


def raise_on_differences(directory: Path, differences: Sequence[str]) -> None:
    if differences:
        raise OmnisteerError(
            f"{directory} holds a different run: {'; '.join(differences)}. Nothing was changed. "
            "Repeat the first command, choose another --out directory, or pass --overwrite (overwrite=True) to restart."
        )


def normalize_json(value: Any) -> Any:
    """`value` as it is read back from a JSON file."""
    return json.loads(json.dumps(value, default=str))


def _has_other_generation_version(stored: Mapping[str, Any], current: Mapping[str, Any]) -> bool:
    return stored["identity"].get("generation_version", 1) != current["identity"].get("generation_version", 1)


def _omit_keys(mapping: Mapping[str, Any], keys: set[str]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if key not in keys}


def _select_jobs(jobs: Sequence[Job], attempts: Mapping[str, SampleResult]) -> list[Job]:
    """For each mode, the batches most likely to differ: the longest reply of each prompt structure, and the largest
    file of each media type."""
    best: dict[tuple[Any, ...], tuple[int, int]] = {}  # By criterion: the size, and the negated job index.
    for index, job in enumerate(jobs):
        for sample in job.samples:
            outputs = attempts.get(sample.id, SampleResult(sample.id)).outputs
            for mode in filter(outputs.__contains__, job.modes):
                structure = frozenset((part.kind, part.soundtrack) for part in sample.parts), bool(sample.options)
                sizes: list[tuple[Any, int]] = [(structure, len(outputs[mode].reply))]
                sizes += [(part.kind, Path(part.value).stat().st_size) for part in sample.parts if part.kind != "text"]
                for criterion, size in sizes:
                    best[mode, criterion] = max(best.get((mode, criterion), (-1, 0)), (size, -index))
    return [jobs[index] for index in sorted({-negated_index for _, negated_index in best.values()})]


def _compare_outputs(stored: ModeOutput, current: ModeOutput) -> str | None:
    if (stored.reply, stored.truncated) != (current.reply, current.truncated):
        return f"the reply was {stored.reply!r:.80} and is now {current.reply!r:.80}"
    if stored.logits.keys() != current.logits.keys() or not all(
        isclose(old, new, rel_tol=_LOGIT_TOLERANCE, abs_tol=_LOGIT_TOLERANCE)
        for view in stored.logits
        for old, new in zip(stored.logits[view], current.logits[view], strict=True)
    ):
        return "the option logits differ"
    return None
