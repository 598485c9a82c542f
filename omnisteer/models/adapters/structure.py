"""Finds a model's parts from its structure, not from its name."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from omnisteer.compat.modules import unwrap_compiled
from omnisteer.errors import OmnisteerError, UnsupportedError
from omnisteer.protocols import Model


def get_wrapper_state(model: Any) -> Any:
    """What `wrap` left on `model`, or None for any other model."""
    return getattr(unwrap_compiled(model), "__dict__", {}).get("_omnisteer")


def unwrap(model: Any) -> Any:
    """The model that was passed to `wrap`, if `model` is its result. Any other model is returned as it is."""
    steering = get_wrapper_state(model)
    return model if steering is None else steering.adapter.model


def find_generation_model(model: Model) -> str:
    """The path of the module that runs the library's decoding loop: often the model, else its thinker or its llm."""
    if not isinstance(model, nn.Module):
        raise OmnisteerError(f"Expected a transformers model, not {type(model).__name__}. Try omnisteer.load(name).")
    generative: list[Any] = [named for named in model.named_modules() if isinstance(named[1], GenerationMixin)]
    if not generative:
        raise UnsupportedError(
            f"{type(model).__name__} cannot generate text. Load the checkpoint with AutoModelForMultimodalLM."
        )
    for path, module in generative:
        delegates = type(module).generate is not GenerationMixin.generate and any(
            isinstance(inner, GenerationMixin) for inner in list(module.modules())[1:]
        )
        if not delegates:
            if module.config.is_encoder_decoder:
                raise UnsupportedError(
                    f"{type(module).__name__} is an encoder-decoder model; only decoders are steered."
                )
            return path
    raise AssertionError("the innermost generative module hands over to none")


def find_head(generation_model: Any) -> str:
    owners: list[Any] = [module for module in generation_model.modules() if isinstance(module, GenerationMixin)]
    for head in (owner.get_output_embeddings() for owner in owners):
        if head is not None:
            return _get_module_path(generation_model, head)
    raise UnsupportedError(
        f"{type(generation_model).__name__} has no output embeddings. Register an adapter that sets head_path."
    )


def find_decoder(generation_model: Any) -> str:
    """The module that holds the token embeddings beside the stack of layers."""
    return _get_module_path(generation_model, generation_model.get_input_embeddings()).rpartition(".")[0]


def find_layers(generation_model: nn.Module, decoder_path: str) -> str:
    """The path of the decoder's stack of layers: the list of modules that holds the most parameters."""
    modules = generation_model.get_submodule(decoder_path).children()
    stacks = [module for module in modules if isinstance(module, nn.ModuleList)]
    if not stacks:
        raise UnsupportedError(
            f"{type(generation_model).__name__} has no list of layers. Register an adapter that sets layers_path."
        )
    return _get_module_path(generation_model, max(stacks, key=lambda stack: sum(p.numel() for p in stack.parameters())))


def find_attention_modules(layer: nn.Module) -> list[nn.Module]:
    """The softmax attention modules of a decoder `layer`. A recurrent or feed-forward layer has none."""
    return [module for module in layer.modules() if vars(module).keys() >= {"config", "is_causal"}]


def find_encoders(generation_model: nn.Module, decoder_path: str, head_path: str) -> Iterator[str]:
    """The modules that turn media into features: all that is off the way from the tokens to the logits."""

    def visit(path: str, module: nn.Module) -> Iterator[str]:
        for name, child in module.named_children():
            child_path = f"{path}.{name}".lstrip(".")
            if f"{decoder_path}.".startswith(f"{child_path}."):
                yield from visit(child_path, child)
            elif isinstance(child, PreTrainedModel):
                yield child_path
            elif any(isinstance(inner, PreTrainedModel) for inner in child.modules()):
                yield from visit(child_path, child)
            elif child_path != head_path and not f"{path}.".startswith(f"{decoder_path}."):
                yield child_path

    return visit("", generation_model)


def _get_module_path(generation_model: nn.Module, target: nn.Module) -> str:
    return next(path for path, module in generation_model.named_modules() if module is target)
