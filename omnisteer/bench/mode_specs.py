"""Modes as `--mode` takes them: `msa`, `contrastive:alpha=1,anchor=vision`, or a grid with `|`."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from typing import Any

from omnisteer.bench.metrics import PLAIN
from omnisteer.bench.workers import SINGLE_PROCESS, Workers
from omnisteer.errors import OmnisteerError
from omnisteer.methods import DEFAULT_BENCHMARK_MODES, DEFAULT_CONTROL, Method, get_method_class, make_method
from omnisteer.methods.focus import parse_focus
from omnisteer.methods.identity import format_mode
from omnisteer.methods.registry import is_preset
from omnisteer.modalities import MODALITIES, Evidence

MAX_GRID_SIZE = 1000
_LITERALS = {"True": True, "true": True, "False": False, "false": False, "None": None}


@dataclass(frozen=True)
class ModeSpec:
    """A mode's name and options. `instance` is set if the user passed a method in place of text."""

    mode: str
    options: dict[str, Any]
    instance: Method | None = None
    is_default: bool = False  # The user did not name it, so it may be adapted to the model.

    @classmethod
    def from_instance(cls, method: Method) -> ModeSpec:
        return cls(method.name, {name: getattr(method, name) for name in method.get_option_names()}, method)

    def create_method(self) -> Method:
        """The method before its `setup`."""
        options = {name: value for name, value in self.options.items() if name != "focus"}
        return make_method(self.mode, **options) if self.instance is None else make_method(self.instance)


def collect_focus(specs: Mapping[str, ModeSpec]) -> dict[str, Evidence | None]:
    """Each mode's `focus` option, which replaces its router."""
    return {name: parse_focus(spec.options.get("focus")) for name, spec in specs.items()}


def build_methods(
    specs: Mapping[str, ModeSpec], model: Any, processor: Any, workers: Workers = SINGLE_PROCESS
) -> dict[str, Method]:
    """Set up the method of each of `specs` for the model."""
    # Not at the top, so that a mistyped mode is refused before transformers is imported.
    from omnisteer.engine.modes import create_model_context, setup_method

    context = create_model_context(model, processor, gather=workers.gather)
    return {name: setup_method(spec.create_method(), context) for name, spec in specs.items()}


def adapt_default_modes(
    specs: Mapping[str, ModeSpec], modalities: Collection[str]
) -> tuple[dict[str, ModeSpec], list[str]]:
    """`specs` for a model with these `modalities`, and a note on each default mode that was changed or omitted."""
    adapted, notes = {}, []
    for name, spec in specs.items():
        method = spec.create_method()
        if not (spec.is_default and (missing := method.needs().difference(modalities))):
            adapted[name] = spec
            continue
        outcome = "it is omitted"
        if option := method.modality_option:
            modality = next(modality for modality in MODALITIES if modality in modalities)
            adapted[f"{name}:{option}={modality}"] = replace(spec, options=spec.options | {option: modality})
            outcome = f"it runs with {option}={modality}"
        notes.append(f"The default mode {name} needs {min(missing)}, which the model does not take, so {outcome}.")
    return adapted, notes


def expand_grid(text: str) -> list[str]:
    """Every combination of the values in `text`, such as "aad:alpha=1|2". Text without a grid is returned as is."""
    mode, _, settings = text.partition(":")
    if "|" not in settings:
        return [text]
    pairs = (setting.partition("=") for setting in settings.split(","))
    axes = [[f"{name.strip()}={value.strip()}" for value in values.split("|")] for name, _, values in pairs]
    if (size := prod(map(len, axes))) > MAX_GRID_SIZE:
        raise OmnisteerError(f"The grid of {mode} has {size:,} settings. The limit is {MAX_GRID_SIZE:,}.")
    return [f"{mode}:{','.join(combination)}" for combination in product(*axes)]


def parse_modes(
    written: Sequence[str | Method], *, seed: int = 0, with_control: bool = False, baseline: str = PLAIN
) -> dict[str, ModeSpec]:
    """Check each mode without a model. Plain comes first. `with_control` adds controls if none is named.

    Without `written`, the default modes are used. `baseline` is added if it is not among them.
    """
    specs: dict[str, ModeSpec] = {}
    for mode in (PLAIN, *(written or DEFAULT_BENCHMARK_MODES)):
        if isinstance(mode, str):
            specs |= {
                text: replace(_parse_mode(text, seed), is_default=not written) for text in expand_grid(mode.strip())
            }
        elif (method := make_method(mode)).name != PLAIN:
            name = format_mode(method)
            if name in specs:  # Instances that differ only in a tensor or a module.
                name += f"#{sum(other.partition('#')[0] == name for other in specs) + 1}"
            specs[name] = ModeSpec.from_instance(method)
    if "|" in baseline:
        raise OmnisteerError(f"baseline must be one setting, not the grid {baseline!r}.")
    if baseline not in specs or specs[baseline].is_default:
        specs[baseline] = _parse_mode(baseline, seed)
    return specs | create_controls(specs, seed) if with_control else specs


def create_controls(specs: Mapping[str, ModeSpec], seed: int) -> dict[str, ModeSpec]:
    """The controls that the methods of `specs` name, or else the default one. Empty if `specs` has a control.

    Each control takes the options that it shares with the first method that names it.
    """
    methods = {name: spec.create_method() for name, spec in specs.items()}
    if any(method.is_control for method in methods.values()):
        return {}
    controls: dict[str, ModeSpec] = {}
    for name, method in methods.items():
        if method.control and all(spec.mode != method.control for spec in controls.values()):
            option_names = get_method_class(method.control).get_option_names()
            options = (ModeSpec.from_instance(method) if is_preset(specs[name].mode) else specs[name]).options
            shared = {option: value for option, value in options.items() if option in option_names}
            suffix = name.removeprefix(specs[name].mode) if len(shared) == len(options) else ""
            controls[method.control + suffix] = ModeSpec(
                method.control, _parse_mode(method.control, seed).options | shared
            )
    return controls or {DEFAULT_CONTROL: _parse_mode(DEFAULT_CONTROL, seed)}


def _parse_mode(text: str, seed: int) -> ModeSpec:
    mode, _, settings = text.partition(":")
    method_class = get_method_class(mode)
    file_loaders = method_class.get_file_loaders()
    options: dict[str, Any] = {}
    for setting in settings.split(",") if settings else ():
        name, _, value = map(str.strip, setting.partition("="))
        name = "lambda_" if name == "lambda" else name
        if not name or not value or name in options:
            raise OmnisteerError(f"Cannot read the mode {text!r}. Give each option once, as in contrastive:alpha=1.")
        options[name] = file_loaders[name](value) if name in file_loaders else _parse_value(value)
    if "seed" in method_class.get_option_names() and not is_preset(mode):
        options.setdefault("seed", seed)
    spec = ModeSpec(mode, options)
    if not spec.create_method().reads_question and "focus" in options:
        raise OmnisteerError(f"Mode {mode!r} does not use focus={options['focus']!r}. Leave it out.")
    parse_focus(options.get("focus"))
    return spec


def _parse_value(value: str) -> float | str | None:
    if value in _LITERALS:
        return _LITERALS[value]
    for number in (int, float):
        with suppress(ValueError):
            return number(value)
    return value
