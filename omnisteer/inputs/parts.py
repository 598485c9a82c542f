"""Validates one content part of a conversation, and loads its media."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from omnisteer.errors import OmnisteerError
from omnisteer.inputs import audio, chat, media
from omnisteer.inputs.chat import Part
from omnisteer.inputs.options import MEDIA_KEYS, CallOptions, check_names, get_segment, merge_media_options
from omnisteer.inputs.video import Video, load_rgb_image, open_video

_SOURCE_OPTIONS = {"image": (), "audio": ("sampling_rate",), "video": ("soundtrack", "video_metadata")}


def load_part(call: CallOptions, part: Any) -> Part:
    """The part with an image, audio samples or a `Video`. Keys whose value is None count as absent."""
    media_type = part.get("type") if isinstance(part, Mapping) else None
    if media_type not in ("text", *MEDIA_KEYS):
        raise OmnisteerError(
            f'Each part is a dict whose "type" is text, image, audio or video, not {media_type or part!r:.80}.'
        )
    part = {name: value for name, value in part.items() if value is not None}
    if media_type == "text":
        if not isinstance(part.get("text"), str):
            raise OmnisteerError('A text part is {"type": "text", "text": "..."}, with a string.')
        check_names(part, ("type", "text", "evidence"), "key of a text part")
        return part
    if media_type not in chat.get_supported_media_types(call.processor):
        raise OmnisteerError(f"This model cannot take {media_type}. Leave it out, or choose a model that can.")
    source = _get_source(part, media_type)
    explicit = {name: value for name, value in part.items() if name in MEDIA_KEYS[media_type]}
    options = merge_media_options(call.media_options[media_type], explicit)
    if media_type == "image":
        is_array = isinstance(source, np.ndarray | torch.Tensor)
        return {"type": "image", "image": source if is_array else load_rgb_image(source), **options}
    if media_type == "audio":
        samples = audio.load_samples(call.processor, source, part.get("sampling_rate"))
        segment = get_segment(options, "audio", len(samples) / chat.get_sampling_rate(call.processor))
        role = {} if part.get("evidence", True) else {"evidence": False}
        return {"type": "audio", "audio": audio.slice_samples(call.processor, samples, *segment), **role}
    if not isinstance(source, Video):
        source = media.unwrap_file_record(source)
        source = open_video(call.processor, source, options, part.get("soundtrack"), part.get("video_metadata"))
    return {"type": "video", "video": source}


def _get_source(part: Part, media_type: str) -> Any:
    source_keys = (media_type, "path", "url")
    valid_keys = ("type", "evidence", *source_keys, *MEDIA_KEYS[media_type], *_SOURCE_OPTIONS[media_type])
    check_names(part, valid_keys, f"key of a part of type {media_type}")
    if media_type != "audio" and not part.get("evidence", True):
        raise OmnisteerError(
            f'Only text and audio can be part of the question. Remove "evidence" from the {media_type}.'
        )
    keys = [key for key in source_keys if key in part]
    if not keys:
        raise OmnisteerError(
            f'This {media_type} part has no source. Write {{"type": "{media_type}", "{media_type}": path}}.'
        )
    if len(keys) > 1:
        raise OmnisteerError(f"This {media_type} part has more than one source: {' and '.join(keys)}. Keep one.")
    source = part[keys[0]]
    if isinstance(source, str) and "://" in source[:10]:
        raise OmnisteerError(f"prepare fetches nothing. Download {source:.80} and pass its path or its bytes.")
    return source
