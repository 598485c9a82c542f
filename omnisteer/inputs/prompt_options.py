"""Defaults for building prompts. A processor carries them, so they apply wherever that processor is used."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

from omnisteer.errors import OmnisteerError

_ATTRIBUTE = "_omnisteer_prompt_options"


@dataclass(frozen=True, kw_only=True)
class PromptOptions:
    """The defaults of `prepare`. Its keyword arguments and the keys of a content part override them.

    Attributes:
        system_prompt: Prepended to each conversation that has no system message.
        template_variables: Passed to the chat template, such as `{"enable_thinking": False}`.
        fps: Frames sampled per second of video.
        max_frames: Maximum number of frames per video.
        max_pixels: Maximum area of an image or a video frame.
        context_length: The model's maximum sequence length in tokens. Videos are downsampled to fit it.
    """

    system_prompt: str | None = None
    template_variables: Mapping[str, Any] = field(default_factory=dict, hash=False)
    fps: float | None = None
    max_frames: int | None = None
    max_pixels: int | None = None
    context_length: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.system_prompt, str | None):
            raise OmnisteerError(f"system_prompt must be a string, not {self.system_prompt!r:.80}.")
        variables = {} if self.template_variables is None else self.template_variables
        if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
            raise OmnisteerError(f"template_variables must map variable names to values, not {variables!r:.80}.")
        object.__setattr__(self, "template_variables", copy.deepcopy(dict(variables)))
        check_positive("fps", self.fps)
        for name in ("max_frames", "max_pixels", "context_length"):
            check_positive(name, getattr(self, name), integer=True)

    def to_dict(self) -> dict[str, Any]:
        """The fields that are set. `PromptOptions(**options.to_dict())` equals `options`."""
        values = {entry.name: copy.deepcopy(getattr(self, entry.name)) for entry in fields(self)}
        return {name: value for name, value in values.items() if value not in (None, {})}


def check_positive(name: str, value: Any, *, integer: bool = False) -> None:
    """Raise unless `value` is None or a finite number above zero."""
    is_number = isinstance(value, Integral if integer else Real) and not isinstance(value, bool)
    if value is not None and not (is_number and 0 < value < math.inf):
        raise OmnisteerError(f"{name} must be a positive {'integer' if integer else 'number'}, not {value!r:.80}.")


def merge_template_variables(variables: Mapping[str, Any] | None, enable_thinking: bool | None) -> dict[str, Any]:
    """A validated copy of `variables`, the argument `chat_template_kwargs`, with `enable_thinking` if that is set."""
    merged = dict(PromptOptions(template_variables=variables or {}).template_variables)
    if not isinstance(enable_thinking, bool | None):
        raise OmnisteerError(f"enable_thinking must be True, False or None, not {enable_thinking!r}.")
    if enable_thinking is not None and merged.setdefault("enable_thinking", enable_thinking) != enable_thinking:
        raise OmnisteerError(f"enable_thinking={enable_thinking} contradicts chat_template_kwargs. Pass only one.")
    return merged


def get_prompt_options(processor: Any) -> PromptOptions:
    """The options that `processor` carries, or empty options."""
    return getattr(processor, _ATTRIBUTE, None) or PromptOptions()


def attach_prompt_options[Processor](processor: Processor, options: PromptOptions) -> Processor:
    """A shallow copy of `processor` that carries `options` in place of any earlier ones."""
    configured = copy.copy(processor)
    setattr(configured, _ATTRIBUTE, options)
    return configured
