"""From a mode's name and options to a method that fits a model."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from omnisteer.engine.conflicts import ConflictOptions
from omnisteer.engine.model_context import AdapterContext
from omnisteer.engine.steering import Steering, find_adapter, get_steering
from omnisteer.engine.steering_config import SteeringConfig
from omnisteer.engine.tuned import Tuned
from omnisteer.engine.verification import verify
from omnisteer.errors import OmnisteerError
from omnisteer.methods import DEFAULT_MODE, Evidence, Method, Plain, make_method
from omnisteer.protocols import Model, Processor


def build_steering(
    model: Model,
    processor: Processor | None,
    mode: str | Method | SteeringConfig | None,
    *,
    tuned: Any = None,
    **options: Any,
) -> Steering:
    """The steering for `wrap`'s arguments."""
    if tuned is not None:
        if mode is not None or options.keys() - {"focus", *vars(ConflictOptions())}:
            raise OmnisteerError("Tuned settings hold the mode and its options. Leave those out, or leave out `tuned`.")
        tuned = tuned if isinstance(tuned, Tuned) else Tuned.load(tuned)
        tuned.check_model(find_adapter(model, processor).model)
        mode, options = tuned.mode, {**tuned.options, **options}
    config = SteeringConfig(DEFAULT_MODE if mode is None else mode, **options)
    context = create_model_context(model, processor)
    steering = Steering(context.adapter, setup_method(config.method, context), config.conflicts)
    (steering.focus,) = steering.resolve_focus(config.focus, 1)
    return steering


def create_model_context(
    model: Model,
    processor: Processor | None,
    *,
    allows_calibration: bool = True,
    gather: Callable[[Any], list[Any]] | None = None,
) -> AdapterContext:
    """A context for `setup_method`. Methods that share one also share its fingerprints and calibrations."""
    return AdapterContext(find_adapter(model, processor), allows_calibration=allows_calibration, gather=gather)


def setup_method(method: Method, context: AdapterContext) -> Method:
    """Check that `method` can run on the model, call its `setup`, and move its tensors and modules to the device."""
    if missing := method.needs() - context.modalities:
        raise OmnisteerError(
            f"Mode {method.name!r} needs {' and '.join(sorted(missing))}, which "
            f"{type(context.adapter.generation_model).__name__} cannot take. Choose another "
            f"{method.modality_option or 'mode'}: it takes {' and '.join(sorted(context.modalities))}."
        )
    if method.uses_branches:
        verify(context.adapter)
    if not isinstance(result := method.setup(context), Method):
        raise TypeError(f"{type(method).__name__}.setup must return a Method, such as self, not {result!r:.80}.")
    return move_to_device(result, context.device)


def resolve_method(model: Model, processor: Processor | None, mode: str | Method, **options: Any) -> Method:
    """The method that `wrap` would use, after its `setup`."""
    return build_steering(model, processor, mode, **options).method


def get_focus(model: Model) -> Evidence | None:
    """The `focus` with which `model` was wrapped, if any."""
    steering = get_steering(model)
    return steering.focus if steering else None


def get_method(model: Model) -> Method:
    """A wrapped model's method, and `Plain` for any other."""
    steering = get_steering(model)
    return Plain() if steering is None else steering.method


def infer_focus(model: Model, question: str) -> Evidence:
    """The modalities that `question` is taken to be about: every modality of `model` when in doubt.

    Args:
        model: A wrapped model, whose own `focus` or router decides. Any other model gets the default mode's router.
        question: The text of the last user turn, without text evidence.
    """
    if not isinstance(question, str):
        raise OmnisteerError(f"question must be a string, not {question!r:.80}.")
    steering, modalities = get_steering(model), find_adapter(model).modalities
    if steering is not None and steering.focus:
        return steering.focus & modalities or modalities
    method = steering.method if steering and steering.method.reads_question else make_method(DEFAULT_MODE)
    return method.focus(question, modalities)


def move_to_device(method: Method, device: torch.device) -> Method:
    """Modules and parameters move in place, so that an optimizer that holds them still updates the method."""
    for name, value in list(vars(method).items()):
        if isinstance(value, nn.Module):
            value.to(device)
        elif isinstance(value, nn.Parameter):
            value.data = value.data.to(device)
        elif isinstance(value, torch.Tensor) and value.device != device:
            method = copy.copy(method)
            vars(method)[name] = value.to(device)
    return method
