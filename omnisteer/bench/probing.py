"""Runs layer-wise probes over a suite's conflicts, and lays them out as probes.json."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched, combinations
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import track

from omnisteer.bench import run_directory
from omnisteer.bench.batches import BATCH_SIZE, make_batches
from omnisteer.bench.metrics import to_metric
from omnisteer.bench.mode_specs import build_methods, collect_focus, parse_modes
from omnisteer.bench.prompts import build_conversation
from omnisteer.bench.report import report_path, write_report
from omnisteer.bench.report.runs import PROBES
from omnisteer.bench.results import RESULTS, VERSION, parse_versioned
from omnisteer.bench.runner import LONG_REPLY, SHORT_REPLY
from omnisteer.bench.samples import Sample
from omnisteer.bench.sources import Suite, load_samples
from omnisteer.diagnostics import intervals
from omnisteer.diagnostics.geometry import subspace_energy, subspace_overlap
from omnisteer.diagnostics.llm_judge import load_judge
from omnisteer.diagnostics.probes import Probe, probe_verdicts
from omnisteer.diagnostics.verdicts import Case, Judge
from omnisteer.engine.engine import Engine
from omnisteer.engine.modes import create_model_context, get_focus, get_method
from omnisteer.engine.request import Request, SamplingParams
from omnisteer.engine.steering import create_engine, find_adapter
from omnisteer.errors import OmnisteerError
from omnisteer.methods import Method
from omnisteer.methods.msa.calibration import resolve_subspaces
from omnisteer.methods.msa.subspaces import Subspaces
from omnisteer.methods.steering_vector import DIRECTIONS_FILENAME, save_directions
from omnisteer.modalities import MODALITIES, MODALITY_OF, Evidence
from omnisteer.models.adapters.structure import unwrap
from omnisteer.models.identity import compute_fingerprint

ALL = "all conditions"
BUNDLED_SIZE = 4  # At size 1 a condition has too few triples to hold any out.


class ProbeResults(dict[str, Any]):
    """The content of probes.json.

    Attributes:
        directions: For each modality that has a probe, the plain mode's `Probe.directions` over all conditions.
    """

    directions: dict[str, torch.Tensor]


@dataclass
class _ProbeInputs:
    """The hidden states and the replies for each sample."""

    samples: list[Sample]
    layers: torch.Tensor  # [samples, layers + 1, hidden]
    hidden: torch.Tensor  # [samples, hidden]
    replies: dict[str, list[str]]


def load_conflict_samples(
    data: Any = "bundled", model_modalities: Collection[str] = MODALITIES, **options: Any
) -> Suite:
    """The open questions of `load_samples(data, **options)`: only they have verdicts to probe."""
    if not isinstance(data, Suite):
        options.setdefault("tasks", ("conflict",))
    if isinstance(data, str) and data == "bundled":
        options.setdefault("size", BUNDLED_SIZE)
    suite = load_samples(data, **options).adapt_to(model_modalities)
    if not (samples := [sample for sample in suite.samples if sample.scorer == "verdict"]):
        raise OmnisteerError(f"{suite.name} has no open questions. Probes need conflicting inputs with their labels.")
    return suite.subset(samples)


def probe(
    model: Any,
    processor: Any,
    data: Any = "bundled",
    *,
    modes: Sequence[str | Method] = (),
    judge: Judge | str | None = None,
    seed: int = 0,
    max_new_tokens: int | None = None,
    batch_size: int = BATCH_SIZE,
    progress: bool = True,
    **data_options: Any,
) -> ProbeResults:
    """The content of probes.json, for the plain model, for a wrapped model's mode and for any other `modes`.

    Every mode is probed on the plain model's states, with its own replies as the target.
    """
    if min(batch_size, 1 if max_new_tokens is None else max_new_tokens) < 1:
        raise OmnisteerError("batch_size and max_new_tokens must be 1 or more.")
    suite = load_conflict_samples(data, find_adapter(model, processor).modalities, seed=seed, **data_options)
    model, wrapped, wrapped_focus = unwrap(model), get_method(model), get_focus(model)
    specs = parse_modes(["plain", *([modes] if isinstance(modes, str | Method) else modes)], seed=seed)
    methods = build_methods(specs, model, processor)
    methods[wrapped.name], focus = wrapped, collect_focus(specs) | {wrapped.name: wrapped_focus}
    judge = load_judge(judge) if judge is None or isinstance(judge, str) else judge

    def track_progress(steps: Sequence[Any], title: str) -> Iterable[Any]:
        return track(steps, title, console=Console(stderr=True), disable=not progress)

    batches = make_batches(suite.samples, batch_size)
    inputs = _collect_probe_inputs(
        create_engine(model, processor),
        track_progress(batches, "Reading"),
        len(suite.samples),
        methods,
        focus,
        max_new_tokens,
    )
    verdicts = {
        name: judge([Case(reply, s.question, s.labels) for reply, s in zip(replies, inputs.samples, strict=True)])
        for name, replies in inputs.replies.items()
    }
    conditions = _index_by_condition(inputs.samples)
    curves: dict[str, dict[str, Any]] = {name: {} for name in methods}
    directions = {}
    for condition, rows in track_progress(list(conditions.items()), "Probing"):
        states = inputs.layers if len(rows) == len(inputs.samples) else inputs.layers[rows]
        groups = [inputs.samples[row].group for row in rows]
        for name in methods:
            fitted = probe_verdicts(states, [verdicts[name][row] for row in rows], groups, seed)
            curves[name][condition] = {modality: _serialize_probe(one) for modality, one in fitted.items()}
            for modality, one in fitted.items() if name == "plain" and states is inputs.layers else ():
                if one.directions is not None:
                    directions[MODALITY_OF.get(modality, modality)] = one.directions

    notes, geometry = [], None
    try:
        subspaces = _get_subspaces(model, processor, methods.values())
    except OmnisteerError as error:
        notes.append(f"Subspace energy and overlap are left out. {error}")
    else:
        geometry = _compute_geometry(subspaces, inputs, conditions)
    run = {
        "model": getattr(model, "name_or_path", "") or type(model).__name__,
        "weights": compute_fingerprint(model),
        "data": suite.name,
        "data_fingerprint": suite.fingerprint[:16],
        "judge": judge.name,
        "seed": seed,
    }
    results = ProbeResults(version=VERSION, run=run, samples=len(inputs.samples), notes=notes)
    results |= {"modes": curves, "geometry": geometry}
    results.directions = directions
    return results


def check_same_model(directory: Path, weights: str) -> None:
    """Raise if `directory` holds results of a model with other `weights`, since its report describes one model."""
    for path in filter(Path.is_file, (directory / name for name in (run_directory.MANIFEST, RESULTS, PROBES))):
        stored = parse_versioned(path.read_bytes(), path)
        if stored.get("identity", stored["run"]).get("weights") != weights:
            raise OmnisteerError(
                f"{directory} holds a run of {stored['run']['model']}, whose weights differ. "
                "Nothing was changed. Name that model, or choose another --out directory."
            )


def save_probes(probes: Mapping[str, Any], folder: str | os.PathLike[str]) -> Path:
    """Write probes.json and the directions into a run's directory or a new one, and return its refreshed report."""
    folder = Path(folder).expanduser()
    with run_directory.lock_directory(folder):
        check_same_model(folder, probes["run"]["weights"])
        run_directory.write_json(folder / PROBES, probes)
        if isinstance(probes, ProbeResults):
            save_directions(folder / DIRECTIONS_FILENAME, probes.directions, probes["run"]["weights"])
        return write_report(folder, report_path(folder))


@torch.inference_mode()
def _collect_probe_inputs(
    engine: Engine,
    batches: Iterable[list[Sample]],
    count: int,
    methods: Mapping[str, Method],
    focus: Mapping[str, Evidence | None],
    max_new_tokens: int | None,
) -> _ProbeInputs:
    inputs = _ProbeInputs([], torch.empty(0), torch.empty(0), {name: [] for name in methods})
    for batch in batches:
        sampling = SamplingParams.from_limit(max_new_tokens, LONG_REPLY if batch[0].long_reply else SHORT_REPLY)
        try:
            prompts = [engine.prepare_prompt(build_conversation(sample)) for sample in batch]
            requests = [Request(one, SamplingParams(max_new_tokens=0), output_hidden_states=True) for one in prompts]
            requests += [
                Request(one, sampling, methods[name], focus=focus[name]) for name in methods for one in prompts
            ]
            states, *replies = batched(engine.generate(requests), len(batch), strict=True)
        except torch.OutOfMemoryError as error:
            raise OmnisteerError(f"A batch of {len(batch)} does not fit in memory. Lower the batch size.") from error
        layers = torch.stack([output.hidden_states for output in states if output.hidden_states is not None])
        hidden = torch.stack([output.head_input for output in states if output.head_input is not None])
        if not inputs.samples:
            inputs.layers, inputs.hidden = (torch.empty(count, *t.shape[1:], dtype=t.dtype) for t in (layers, hidden))
        rows = slice(len(inputs.samples), len(inputs.samples) + len(batch))
        inputs.layers[rows], inputs.hidden[rows] = layers, hidden
        inputs.samples += batch
        for name, outputs in zip(methods, replies, strict=True):
            inputs.replies[name] += [output.text for output in outputs]
    return inputs


def _index_by_condition(samples: Sequence[Sample]) -> dict[str, list[int]]:
    indices: dict[str, list[int]] = {}
    for row, sample in enumerate(samples):
        for condition in sample.tags.get("condition", ()):
            indices.setdefault(condition, []).append(row)
    if [len(rows) for rows in indices.values()] == [len(samples)]:
        return indices
    return {ALL: list(range(len(samples))), **dict(sorted(indices.items()))}


def _serialize_probe(fitted: Probe) -> dict[str, Any]:
    return {name: value for name, value in vars(fitted).items() if name != "directions"} | {
        "accuracy": list(map(to_metric, fitted.accuracy)),
        "control": list(map(to_metric, fitted.control)),
    }


def _get_subspaces(model: Any, processor: Any, methods: Iterable[Method]) -> Subspaces:
    """The subspaces that the run steers with, or else the model's default ones."""
    options = (value for method in methods if not method.is_control for value in vars(method).values())
    used = next((value for value in options if isinstance(value, Subspaces)), None)
    return used or resolve_subspaces(create_model_context(model, processor), None, None)


def _compute_geometry(
    subspaces: Subspaces, inputs: _ProbeInputs, conditions: Mapping[str, list[int]]
) -> dict[str, Any]:
    bases = {modality: basis for modality in MODALITIES if (basis := getattr(subspaces, modality)) is not None}
    shares = {modality: subspace_energy(inputs.hidden, basis).clamp(0, 1) for modality, basis in bases.items()}
    energy = {
        condition: {
            modality: to_metric(intervals.estimate_mean(share[rows], [inputs.samples[row].group for row in rows]))
            for modality, share in shares.items()
        }
        for condition, rows in conditions.items()
    }
    chance = {modality: basis.shape[1] / basis.shape[0] for modality, basis in bases.items()}
    pairs = {"_".join(pair): pair for pair in combinations(bases, 2)}
    return {
        "energy": energy,
        "chance_energy": chance,
        "overlap": {name: subspace_overlap(bases[first], bases[second]) for name, (first, second) in pairs.items()},
        "chance_overlap": {name: max(chance[first], chance[second]) for name, (first, second) in pairs.items()},
    }
