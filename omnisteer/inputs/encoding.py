"""Runs the processor on decoded conversations, with the per-part settings that its own arguments cannot express.

Each override is set on a shallow copy, so the caller's processor is unchanged.
"""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import BatchFeature
from transformers.processing_utils import OmniModalProcessorMixin

from omnisteer.compat.overrides import override_attributes
from omnisteer.compat.transformers import set_conversation_audio, wrap_media_processing, wrap_video_preprocessing
from omnisteer.errors import OmnisteerError
from omnisteer.inputs import chat
from omnisteer.inputs.chat import Conversation, Part
from omnisteer.inputs.media_cache import get_media_cache, process_once
from omnisteer.inputs.options import PIXEL_KEYS
from omnisteer.inputs.prompt_options import get_prompt_options
from omnisteer.inputs.resizing import (
    PatchGrid,
    compute_size,
    get_patch_grid,
    get_tile_area,
    resize_frames,
    uses_patch_grid,
)
from omnisteer.inputs.video import load_rgb_image

_CHUNK_TEMPORAL_PATCHES = 8


def interleaves_soundtracks(processor: Any) -> bool:
    return isinstance(processor, OmniModalProcessorMixin)


def count_tokens(processor: Any, conversation: Conversation, processor_kwargs: Mapping[str, Any]) -> int:
    return int(encode_conversations(processor, [conversation], processor_kwargs)["attention_mask"].sum())


def encode_conversations(
    processor: Any, conversations: Sequence[Conversation], processor_kwargs: Mapping[str, Any]
) -> BatchFeature:
    processor, options = copy.copy(processor), dict(processor_kwargs)
    conversations = [[_merge_split_tokens(processor, turn) for turn in turns] for turns in conversations]
    parts = [part for conversation in conversations for part in chat.get_parts(conversation)]
    images = [part for part in parts if part["type"] == "image"]
    if any(image.keys() & PIXEL_KEYS for image in images):
        if max(image.get("max_pixels", math.inf) for image in images) <= (get_tile_area(processor) or 0):
            processor.image_processor = copy.copy(processor.image_processor)
            processor.image_processor.do_image_splitting = False
        if grid := get_patch_grid(processor, "image", options):
            processor.image_processor = copy.copy(processor.image_processor)
            processor.image_processor.do_resize = False
        conversations = [chat.map_parts(turns, partial(_resize_image, grid=grid)) for turns in conversations]
    if videos := [part for part in parts if part["type"] == "video"]:
        options |= {"do_sample_frames": False, "video_metadata": [video["metadata"] for video in videos]}
        if cache := get_media_cache(processor):
            components = (chat.get_media_processor(processor, media_type) for media_type in ("video", "audio"))
            settings = repr([getattr(one, "__dict__", None) for one in components]), [one["fps"] for one in videos]
            wrap_media_processing(processor, partial(process_once, cache, settings))
        if uses_patch_grid(processor.video_processor):
            processor.video_processor = copy.copy(processor.video_processor)
            wrap_video_preprocessing(processor.video_processor, _preprocess_in_chunks)
        if interleaves_soundtracks(processor):
            _set_frame_rates(processor, [video["fps"] for video in videos])
    if has_soundtracks := any("soundtrack" in video for video in videos):
        _set_soundtracks(processor, parts)
    texts = [part["text"] for part in parts if part["type"] == "text"]
    sanitize = chat.has_special_token_text(
        processor, "\n".join([*texts, str(get_prompt_options(processor).template_variables)])
    )
    if sanitize and interleaves_soundtracks(processor):
        # It would count the placeholder names in the user's text.
        override_attributes(processor, validate_inputs=lambda **_: None)
    inputs = chat.encode(processor, conversations, sanitize=sanitize, **options)
    if has_soundtracks:
        inputs["use_audio_in_video"] = True
    return inputs


def _merge_split_tokens(processor: Any, turn: Mapping[str, Any]) -> Mapping[str, Any]:
    """Merge the text parts that the template concatenates into a special token. Sanitizing sees one part at a time."""
    parts = chat.get_parts([turn])
    text_parts = [part for part in parts if part["type"] == "text"]
    if len(text_parts) < 2:
        return turn
    runs = [list(run) for is_text, run in groupby(parts, lambda part: part["type"] == "text") if is_text]
    for run in (*runs, text_parts):  # A template may move the media out from between the texts.
        texts = [part["text"] for part in run]
        token_count = chat.count_special_tokens(processor, "\n".join(texts))
        for text in ("".join(texts), "".join(map(str.strip, texts))):
            if chat.count_special_tokens(processor, text) > token_count:
                merged = _replace_run(parts, run, chat.build_text_part(text))
                if chat.render(processor, [chat.build_user_turn(*merged)]) == chat.render(
                    processor, [chat.build_user_turn(*parts)]
                ):
                    return _merge_split_tokens(processor, {**turn, "content": merged})
    return turn


def _replace_run(parts: list[Part], run: list[Part], replacement: Part) -> list[Part]:
    removed_ids = {id(part) for part in run[1:]}
    return [replacement if part is run[0] else part for part in parts if id(part) not in removed_ids]


def _resize_image(part: Part, grid: PatchGrid | None) -> list[Part]:
    if part["type"] != "image" or not (grid or part.keys() & PIXEL_KEYS):
        return [part]
    frames = np.asarray(load_rgb_image(part["image"]))[None]
    frames = resize_frames(frames, compute_size(frames.shape[1:3], part, grid), grid)
    return [{"type": "image", "image": Image.fromarray(frames[0])}]


def _preprocess_in_chunks(preprocess: Callable[..., Any], videos: list[torch.Tensor], **kwargs: Any) -> BatchFeature:
    """Patchify resized frames into one preallocated tensor. The processor would hold three float copies at once."""
    kwargs |= {"do_resize": False, "cap_pixels_per_frame": False, "return_tensors": "pt"}
    step, side = kwargs["temporal_patch_size"], kwargs["patch_size"]
    grids = torch.tensor([[math.ceil(len(video) / step), *(n // side for n in video.shape[-2:])] for video in videos])
    pixel_values, offset = None, 0
    for video in videos:
        for chunk in video.split(step * _CHUNK_TEMPORAL_PATCHES):
            patches = preprocess(videos=[chunk], **kwargs)["pixel_values_videos"]
            if pixel_values is None:
                pixel_values = patches.new_empty(int(grids.prod(1).sum()), patches.shape[1])
            pixel_values[offset : offset + len(patches)] = patches
            offset += len(patches)
    return BatchFeature({"pixel_values_videos": pixel_values, "video_grid_thw": grids})


def _set_frame_rates(processor: Any, rates: Sequence[float | None]) -> None:
    """Qwen's processors take one `fps` per batch. Set each video's `video_second_per_grid` before it is expanded."""
    replace_video_token, step = processor.replace_video_token, processor.video_processor.temporal_patch_size

    def replace_with_rate(video_inputs: Any, video_idx: int, **kwargs: Any) -> str:
        if fps := rates[video_idx]:
            video_inputs["video_second_per_grid"][video_idx] = step / fps
        return replace_video_token(video_inputs, video_idx, **kwargs)

    override_attributes(processor, replace_video_token=replace_with_rate)


def _set_soundtracks(processor: Any, parts: Sequence[Part]) -> None:
    """Pass the decoded soundtracks, since the processor itself decodes them only with torchcodec."""
    audios: list[np.ndarray] = []
    video_indices: list[int | None] = []
    video_count = 0
    for part in parts:
        if part["type"] == "audio":
            audios.append(part["audio"])
            video_indices.append(None)
        elif part["type"] == "video":
            if "soundtrack" not in part:
                raise OmnisteerError(
                    "One conversation of this batch has a soundtrack for each video, and another has a video without "
                    "one. The model's use_audio_in_video applies to the whole batch, so prepare them separately."
                )
            audios.append(part["soundtrack"])
            video_indices.append(video_count)
            video_count += 1
    pairing = {"audio_from_video_indices": video_indices, "load_audio_from_video": True}
    set_conversation_audio(processor, audios, pairing)
