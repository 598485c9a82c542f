"""The command that repeats a run, derived from its results.json."""

import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any

from omnisteer.bench.batches import BATCH_SIZE
from omnisteer.bench.report.grids import Json, get_nested
from omnisteer.bench.results import Record
from omnisteer.bench.tasks import Recipe
from omnisteer.diagnostics.sensitivity import DELTA, GAMMA

_DEFAULTS = {"size": Recipe.size, "judge": "default", "batch_size": BATCH_SIZE, "delta": DELTA, "gamma": GAMMA}
_FLAGS = {"tasks": "task", "orders": "order", "instructions": "instruction", "columns": "column"}
_FIRST_RELEASE_DEFAULTS = {"tasks": ["conflict", "both", "agree", "hear", "see"], "orders": ["image-audio-text"]}
_STORED_MEDIA = re.compile(r"[/\\]media[/\\]\d{5,}\.\w+$")
_PROMPT_OPTIONS = ("system_prompt", "template_variable", "fps", "max_frames", "max_pixels")
_OPTIONS = (
    "plugin",
    "model",
    "revision",
    "peft_adapter",
    "dtype",
    "engine",
    "quantization",
    "kv_cache_dtype",
    *_PROMPT_OPTIONS,
    "data",
    *_FLAGS,
    "limit",
    "max_new_tokens",
    *_DEFAULTS,
    "seed",
    "baseline",
    "timed_samples",
)


def format_bench_command(results: Json, records: Sequence[Record] = ()) -> str:
    """`records` tell a stored set, which takes no --order, from the labelled media that it was built from."""
    options = get_run_options(results)
    if _has_first_release_defaults(results, records):
        options = _FIRST_RELEASE_DEFAULTS | options
    modes = {name: _format_mode(name, mode) for name, mode in results["modes"].items()}
    if "baseline" in options:
        options["baseline"] = modes[options["baseline"]]
    words = ["omnisteer", "bench"]
    for name in filter(options.__contains__, _OPTIONS):
        words += _format_option(_FLAGS.get(name, name.replace("_", "-")), options[name])
    return shlex.join([*words, *_format_option("mode", list(modes.values())), "--out", "repeat"])


def get_run_options(results: Json) -> dict[str, Any]:
    """The options of `omnisteer bench` in which the run departs from the defaults."""
    run, plain = dict(results["run"]), get_nested(results, "modes", "plain", "tasks") or {}
    run["judge"] = re.sub(r"^default-v\d+$", "default", run.get("judge", "default"))
    run["baseline"] = None if run.get("baseline") == "plain" else run.get("baseline")
    run["timed_samples"] = get_nested(results, "timings", "samples")
    run["delta"] = next((task["delta"] for task in results.get("dependency", {}).values()), None)
    run["gamma"] = next(
        (task["low_sensitivity"]["gamma"] for task in plain.values() if get_nested(task, "low_sensitivity")), None
    )
    run["dtype"] = run.get("dtype", "").removeprefix("torch.") or None
    if not re.fullmatch("[0-9a-f]{40}", run.get("revision") or ""):  # The pocket model's names two repositories.
        run["revision"] = None
    run |= run.get("prompt_options", {})
    run["template_variable"] = [
        f"{name}={json.dumps(value)}" for name, value in run.get("template_variables", {}).items()
    ]
    return {name: run[name] for name in _OPTIONS if run.get(name) not in (None, [], {}, _DEFAULTS.get(name))}


def format_option_value(value: Any) -> list[str]:
    """One argument for each occurrence of a repeatable option."""
    if isinstance(value, dict):
        value = [f"{key}={item if isinstance(item, str | int) else ','.join(item)}" for key, item in value.items()]
    return list(map(str, value if isinstance(value, list) else [value]))


def _has_first_release_defaults(results: Json, records: Sequence[Record]) -> bool:
    """Whether release 0.1.0 began the run, from labelled media. It recorded neither its default tasks nor its order."""
    run, tags = results["run"], get_nested(results, "modes", "plain", "tasks", "conflict", "by") or {}
    is_first_release = "modalities" not in run and ("device" in run or "baseline" not in run)
    is_generated = {"domain", "image_form", "instruction"} <= tags.keys() and run["data"] != "tri-pvp"
    is_stored_set = any(_STORED_MEDIA.search(part.value) for record in records[:1] for part in record.sample.parts)
    has_its_orders = bool(run.get("orders")) or list(tags.get("order", ())) == _FIRST_RELEASE_DEFAULTS["orders"]
    return is_first_release and is_generated and has_its_orders and not is_stored_set


def _format_option(flag: str, value: Any) -> list[str]:
    return [word for item in format_option_value(value) for word in (f"--{flag}", item)]


def _format_mode(name: str, mode: Json) -> str:
    """A model that was wrapped in Python is named by its bare mode, so the options that text can hold are added."""
    if not mode["settings"] or ":" in name:
        return name
    from omnisteer.methods import MODES, Method  # Imports torch.

    method = MODES.get(name, Method)  # A plugin may not be loaded. Its defaults are then unknown.
    defaults = {field.name: field.default for field in fields(method)}
    changed = [
        f"{key}={value}"
        for key, value in mode["settings"].items()
        if isinstance(value, float | int | str | None)
        and key not in method.file_options
        and (key not in mode.get("content", ()) or Path(str(value)).exists())
        and value != defaults.get(key, MISSING)
    ]
    return f"{name}:{','.join(changed)}" if changed else name
