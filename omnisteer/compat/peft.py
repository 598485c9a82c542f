"""The state of PEFT's layers, read without importing PEFT."""

from typing import Any


def is_adapter_layer(module: Any) -> bool:
    """Whether `module` is a tuner layer or a `modules_to_save` wrapper."""
    return hasattr(type(module), "adapter_layer_names")


def get_adapter_state(layer: Any) -> list[Any]:
    """The active adapters of `layer` (None if disabled), its merged adapters, and their scaling."""
    active = None if layer.disable_adapters else layer.active_adapters
    return [active, getattr(layer, "merged_adapters", None), getattr(layer, "scaling", None)]
