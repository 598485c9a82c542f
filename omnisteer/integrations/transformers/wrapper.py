"""`wrap`: a steered copy of a model, which shares its weights."""

import copy
from functools import partial, update_wrapper
from types import MethodType
from typing import Any

import torch

from omnisteer.compat.module_views import refuse_submodule_hooks
from omnisteer.compat.modules import shallow_copy_module
from omnisteer.compat.overrides import override_attributes
from omnisteer.engine.modes import build_steering
from omnisteer.engine.steering import Steering
from omnisteer.engine.steering_config import SteeringConfig
from omnisteer.errors import UnsupportedError
from omnisteer.integrations.transformers import forward, generation, saving
from omnisteer.methods import Method
from omnisteer.protocols import Model, Processor


def wrap[M: Model](
    model: M, mode: str | Method | SteeringConfig | None = None, *, processor: Processor | None = None, **options: Any
) -> M:
    """Steer a model's `generate` and `forward`.

    The result is an instance of the model's own class, and shares its weights. The model passed in behaves as before,
    and wrapping a wrapped model replaces its mode. The result's `save_pretrained` also stores the steering and the
    processor, for `omnisteer.load`.

    Its `generate` takes these arguments besides the usual ones, and `forward` takes the first two:

    - `evidence`: text of the prompt that counts as evidence; a string, or a list with an item for each row.
    - `focus`: as below, for this call; one value, or a list with an item for each row.
    - `output_steering=True`: adds `steering` to the output, with a trace of what was applied to each row.
    - `output_conflicts=True`: adds `conflicts`, with each row's answers from each modality alone.

    Args:
        model: A transformers model that takes images, video or audio besides text.
        mode: A name from `omnisteer list`, a `Method` instance or a `SteeringConfig`. By default it is "balanced".
        processor: The model's processor. By default it is loaded from the model's checkpoint.
        **options: The mode's own, such as `alpha`, which replace those of an instance or a config. Also:
            `focus`: the modalities that the questions ask about, such as "audio", {"audio", "vision"} or "all", for a
            mode that otherwise infers them from each question.
            `report_conflicts=True`: a reply opens with a notice if its inputs contradict each other, which is when
            their conflict score exceeds `conflict_threshold`.
            `tuned`: the file that `omnisteer tune` wrote, in place of a mode and its options.
    """
    return create_steered_model(build_steering(model, processor, mode, **options))


def create_steered_model(steering: Steering) -> Any:
    """A weight-sharing copy of `steering.adapter.model` that decodes with `steering`."""
    adapter = steering.adapter
    steered = shallow_copy_module(adapter.model, path=adapter.generation_model_path)
    generation_model = steered.get_submodule(adapter.generation_model_path)
    refuse_submodule_hooks(generation_model)
    vars(steered)["_omnisteer"] = vars(generation_model)["_omnisteer"] = steering
    generation_model.generation_config = copy.deepcopy(generation_model.generation_config)
    for name, steer in (("forward", _forward), ("generate", _generate)):
        # Unlike a bound method, a partial is still the steered one after pickling.
        plain = MethodType(getattr(type(generation_model), name), generation_model)
        vars(generation_model)[name] = update_wrapper(
            partial(steer, generation_model), plain, assigned=("__name__", "__doc__")
        )
    override_attributes(
        generation_model,
        generate_batch=_reject_continuous_batching,
        init_continuous_batching=_reject_continuous_batching,
    )
    override_attributes(steered, extra_repr=partial(_format_steering, steered))
    if hasattr(type(steered), "save_pretrained"):
        override_attributes(steered, save_pretrained=partial(saving.save_pretrained, steered))
    return steered


def _format_steering(steered: Any) -> str:
    lines = [f"steering: {SteeringConfig.from_model(steered).format_arguments()}", type(steered).extra_repr(steered)]
    return "\n".join(filter(None, lines))


# A compiler would trace the engine's bookkeeping, to no gain: its decoding step is captured anyway.
@torch.compiler.disable
def _forward(generation_model: Any, *args: Any, **kwargs: Any) -> Any:
    return forward.forward(generation_model, generation_model._omnisteer, *args, **kwargs)


@torch.compiler.disable
def _generate(generation_model: Any, *args: Any, **kwargs: Any) -> Any:
    return generation.generate(generation_model, generation_model._omnisteer, *args, **kwargs)


def _reject_continuous_batching(*_: Any, **__: Any) -> None:
    raise UnsupportedError("generate_batch and continuous batching cannot be steered. Pass a batch to generate().")
