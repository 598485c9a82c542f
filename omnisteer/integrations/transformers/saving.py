"""Saves a wrapped model with its steering and its processor."""

import inspect
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from omnisteer.engine.steering_config import SteeringConfig
from omnisteer.errors import OmnisteerError
from omnisteer.models.checkpoint.processor_files import save_processor

_HUB_ARGUMENTS = ("repo_id", "commit_message", "private", "create_pr", "token")


def save_pretrained(steered: Any, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
    """The class's own `save_pretrained`, which takes `args` and `kwargs`, plus the steering and the processor."""
    repository = {name: kwargs.pop(name) for name in _HUB_ARGUMENTS if name in kwargs and kwargs.get("push_to_hub")}
    push_to_hub, save_weights = kwargs.pop("push_to_hub", False), type(steered).save_pretrained
    arguments = inspect.signature(save_weights).bind(steered, save_directory, *args, **kwargs).arguments
    if is_main_process := arguments.get("is_main_process", True):
        SteeringConfig.from_model(steered).save_pretrained(save_directory)  # First, since it may refuse an option.
        processor = None
        with suppress(OmnisteerError):  # A model that was built in code may have no processor.
            processor = steered._omnisteer.adapter.processor
        if processor is not None:
            save_processor(processor, Path(save_directory))
    result = save_weights(steered, save_directory, *args, **kwargs)
    if push_to_hub and is_main_process:  # The class's method would upload only the files that it wrote itself.
        steered.push_to_hub(**{"repo_id": Path(save_directory).name} | repository)
    return result
