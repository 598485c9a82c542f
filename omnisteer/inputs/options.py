"""Validates the keys of content parts and the keyword arguments of `prepare`, and routes each to its consumer."""

import inspect
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from numbers import Real
from typing import Any

from omnisteer.errors import OmnisteerError
from omnisteer.inputs import chat, media
from omnisteer.inputs.prompt_options import attach_prompt_options, check_positive, get_prompt_options

MediaOptions = dict[str, Any]

PIXEL_KEYS = ("min_pixels", "max_pixels", "resized_height", "resized_width")
_FRAME_COUNT_KEYS = ("num_frames", "min_frames", "max_frames")
_ALIASES = {"nframes": "num_frames", "load_audio_from_video": "use_audio_in_video"}
_FLAGS = ("use_audio_in_video", "do_sample_frames")
MEDIA_KEYS = {
    "image": PIXEL_KEYS,
    "audio": ("audio_start", "audio_end"),
    "video": (
        *(*PIXEL_KEYS, *_FRAME_COUNT_KEYS, *_FLAGS, *_ALIASES),
        *("fps", "sample_fps", "total_pixels", "video_start", "video_end"),
    ),
}
MEDIA_OPTION_NAMES = {name for names in MEDIA_KEYS.values() for name in names}
_RANGES = (("min_pixels", "max_pixels"), ("min_frames", "max_frames"), ("num_frames", "max_frames"))
# The inherited options that each key replaces.
_SUPERSEDED = {
    "fps": ("num_frames",),
    "num_frames": ("fps", "min_frames"),
    "min_pixels": ("resized_height", "resized_width"),
    "max_pixels": ("resized_height", "resized_width"),
}
# Arguments of apply_chat_template that prepare always sets.
_FIXED_ARGUMENTS = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
_KWARGS_GROUPS = {"image": "images_kwargs", "audio": "audio_kwargs", "video": "videos_kwargs", "text": "text_kwargs"}


@dataclass(frozen=True)
class CallOptions:
    processor: Any  # Carries this call's system prompt, template variables and context length.
    media_options: dict[str, MediaOptions]  # By media type.
    video_metadata: Any
    processor_kwargs: dict[str, Any]


def parse_call_options(processor: Any, options: Mapping[str, Any]) -> CallOptions:
    """Split the keyword arguments of `prepare`. They override the processor's `PromptOptions`."""
    options = dict(options)
    options = {**(options.pop("processor_kwargs", None) or {}), **options}
    for name, value in _FIXED_ARGUMENTS.items():
        if (actual := options.pop(name, value)) != value:
            raise OmnisteerError(f"prepare always uses {name}={value!r}, not {actual!r}. Call the processor directly.")
    defaults = get_prompt_options(processor)
    overrides = _pop_keys(options, ("system_prompt", "context_length"))
    variables = options.pop("chat_template_kwargs", None) or {}
    if not isinstance(variables, Mapping):
        raise OmnisteerError(f"chat_template_kwargs must map variable names to values, not {variables!r:.80}.")
    variable_names = chat.get_template_variable_names(processor)
    variables = {**variables, **{name: options.pop(name) for name in variable_names & options.keys()}}
    if variables or overrides:
        overrides["template_variables"] = {**defaults.template_variables, **variables}
        processor = attach_prompt_options(processor, replace(defaults, **overrides))
    chat.get_template_variables(processor)  # Raises for an unread variable, before any media is decoded.

    groups = {name: dict(values) for name, values in _pop_keys(options, _KWARGS_GROUPS.values()).items()}
    video_metadata = groups.get("videos_kwargs", {}).pop("video_metadata", options.pop("video_metadata", None))
    shared = _pop_keys(options, MEDIA_OPTION_NAMES)
    media_options = {}
    for media_type, names in MEDIA_KEYS.items():
        inherited = {name: value for name, value in defaults.to_dict().items() if name in names}
        explicit = {name: value for name, value in shared.items() if name in names}
        explicit |= _pop_keys(groups.get(_KWARGS_GROUPS[media_type], {}), names)
        media_options[media_type] = merge_media_options(inherited, explicit)

    valid_names = _get_processor_option_names(processor)
    for name, values in groups.items():
        check_names(values, valid_names[name], f"key of {name}")
    check_names(
        options,
        {*MEDIA_OPTION_NAMES, *variable_names, *(name for names in valid_names.values() for name in names)},
        "option of prepare",
        f" Neither {type(processor).__name__} nor its chat template reads it.",
    )
    return CallOptions(processor, media_options, video_metadata, options | groups)


def merge_media_options(inherited: MediaOptions, explicit: Mapping[str, Any]) -> MediaOptions:
    """Validate `explicit`, and add the inherited options that it neither replaces nor contradicts."""
    options: MediaOptions = {}
    for name, value in explicit.items():
        _check_value(name, value)
        if options.setdefault(_ALIASES.get(name, name), value) != value:
            raise OmnisteerError(f"{name}={value!r} contradicts its synonym. Pass only one of them.")
    if {"fps", "num_frames"} <= options.keys():
        raise OmnisteerError("fps and num_frames (nframes) are mutually exclusive. Pass only one of them.")
    if ("resized_height" in options) != ("resized_width" in options):
        raise OmnisteerError("Pass resized_height and resized_width together.")
    area = options.get("resized_height", 0) * options.get("resized_width", 0)
    if max(area, options.get("min_pixels", 0)) > media.MAX_PIXELS:
        raise OmnisteerError(f"min_pixels and resized_height * resized_width must not exceed {media.MAX_PIXELS}.")
    superseded = {name for key in options for name in _SUPERSEDED.get(key, ())}
    merged = {name: value for name, value in inherited.items() if name not in superseded} | options
    for lower, upper in _RANGES:
        if merged.get(lower, 0) > merged.get(upper, math.inf):
            if lower in options and upper in options:
                raise OmnisteerError(f"{lower}={merged[lower]} exceeds {upper}={merged[upper]}.")
            del merged[upper if lower in options else lower]
    return merged


def get_segment(options: MediaOptions, media_type: str, duration: float) -> tuple[float, float]:
    """The (start, end) seconds that `options` select. An end past `duration` is clamped."""
    start, end = options.get(f"{media_type}_start", 0), options.get(f"{media_type}_end", math.inf)
    if start >= end:
        raise OmnisteerError(f"{media_type}_end={end} must be greater than {media_type}_start={start}.")
    if start >= duration:
        raise OmnisteerError(f"{media_type}_start={start} is past the end of the {media_type}, at {duration:.2f} s.")
    return start, min(end, duration)


def check_names(names: Collection[Any], valid_names: Collection[str], description: str, detail: str = "") -> None:
    """Raise for the first of `names` that is not in `valid_names`."""
    for name in names:
        if name not in valid_names:
            matches = get_close_matches(str(name), valid_names, n=1)
            advice = f"Did you mean {matches[0]!r}?" if matches else "Remove it."
            raise OmnisteerError(f"Unknown {description}: {name!r:.80}.{detail} {advice}")


def _check_value(name: str, value: Any) -> None:
    if _ALIASES.get(name, name) in _FLAGS:
        if not isinstance(value, bool):
            raise OmnisteerError(f"{name} must be True or False, not {value!r:.80}.")
    elif name.endswith("_start"):
        if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
            raise OmnisteerError(f"{name} must be a non-negative number of seconds, not {value!r:.80}.")
    else:
        check_positive(name, value, integer=name.endswith("frames") or name.startswith("resized"))


def _pop_keys(options: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Remove `names` from `options`, and return those whose value is not None."""
    return {name: value for name in names if (value := options.pop(name, None)) is not None}


def _get_processor_option_names(processor: Any) -> dict[str, set[str]]:
    """The keyword arguments that the processor reads, by group. It would ignore any other with a log message."""
    annotations = processor.valid_processor_kwargs.__annotations__
    parameters = inspect.signature(processor.__call__).parameters
    names = {
        "processor": {*annotations, *parameters, "common_kwargs"} - {"text", "images", "videos", "audio", "kwargs"}
    }
    for media_type, group in _KWARGS_GROUPS.items():
        component_kwargs = getattr(chat.get_media_processor(processor, media_type), "valid_kwargs", None)
        names[group] = {*annotations[group].__annotations__, *getattr(component_kwargs, "__annotations__", ())}
    return names
