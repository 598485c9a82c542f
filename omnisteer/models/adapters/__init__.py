"""Adapters: what the engine must know about a model. They know no method."""

from collections.abc import Callable
from typing import Any

from omnisteer.models.adapters.base import Adapter
from omnisteer.models.adapters.qwen_omni import QwenOmni
from omnisteer.models.adapters.structure import find_generation_model

__all__ = ["ADAPTERS", "Adapter", "create_adapter", "register_adapter"]

ADAPTERS: dict[str, type[Adapter]] = {
    "qwen2_5_omni_thinker": QwenOmni,
    "qwen3_omni_moe_thinker": QwenOmni,
}


def register_adapter[A: type[Adapter]](model_type: str) -> Callable[[A], A]:
    """Use the decorated subclass of Adapter for models whose config has this `model_type`."""

    def register(adapter: A) -> A:
        ADAPTERS[model_type] = adapter
        return adapter

    return register


def create_adapter(model: Any, processor: Any = None) -> Adapter:
    path = find_generation_model(model)
    generation_model = model.get_submodule(path)
    types = [getattr(getattr(owner, "config", None), "model_type", None) for owner in (model, generation_model)]
    return next((ADAPTERS[name] for name in types if name in ADAPTERS), Adapter)(model, processor)
