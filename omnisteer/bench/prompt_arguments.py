"""The keyword arguments of `evaluate` and `tune` that configure prompts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from omnisteer.engine.steering import find_adapter
from omnisteer.inputs.prompt_options import attach_prompt_options, get_prompt_options, merge_template_variables


def configure_processor(
    model: Any,
    processor: Any,
    *,
    chat_template_kwargs: Mapping[str, Any] | None,
    enable_thinking: bool | None,
    **options: Any,
) -> Any:
    """The model's processor, or a copy in which each argument that is not None overrides its `PromptOptions`."""
    processor = find_adapter(model, processor).processor
    variables = merge_template_variables(chat_template_kwargs, enable_thinking)
    current = get_prompt_options(processor)
    overrides = {name: value for name, value in options.items() if value is not None}
    updated = replace(current, template_variables={**current.template_variables, **variables}, **overrides)
    return processor if updated == current else attach_prompt_options(processor, updated)
