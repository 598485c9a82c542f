"""Turns loaded audio and video parts into the sequence of parts that the processor takes without truncation."""

from bisect import bisect_left
from itertools import pairwise
from typing import Any

import numpy as np

from omnisteer.inputs import chat
from omnisteer.inputs.audio import build_audio_parts, split_windows
from omnisteer.inputs.chat import Conversation, Part
from omnisteer.inputs.encoding import count_tokens, interleaves_soundtracks
from omnisteer.inputs.frame_sampling import sample_videos
from omnisteer.inputs.options import CallOptions
from omnisteer.inputs.video import DEFAULT_FPS


def expand_media(call: CallOptions, conversation: Conversation) -> Conversation:
    """Decode each video, add its soundtrack, and split long audio into windows."""
    processor = call.processor

    def get_audio_parts(part: Part) -> list[Part]:
        samples = part["video"].soundtrack if part["type"] == "video" else part["audio"]
        role = {"evidence": False} if "evidence" in part else {}
        return [] if samples is None else [window | role for window in build_audio_parts(processor, samples)]

    def remove_frames(part: Part) -> list[Part]:
        return get_audio_parts(part) if part["type"] in ("audio", "video") else [part]

    def count_other_tokens() -> int:
        return count_tokens(processor, chat.map_parts(conversation, remove_frames), call.processor_kwargs)

    videos = [part["video"] for part in chat.get_parts(conversation) if part["type"] == "video"]
    decoded_parts = iter(sample_videos(processor, videos, call.processor_kwargs, count_other_tokens) if videos else ())
    # Qwen's position ids assume that either every video of a prompt is interleaved or none is.
    interleave = interleaves_soundtracks(processor) and all(video.soundtrack is not None for video in videos)

    def expand_part(part: Part) -> list[Part]:
        if part["type"] != "video":
            return remove_frames(part)
        if interleave:
            return _split_interleaved(processor, next(decoded_parts), part["video"].soundtrack)
        return [next(decoded_parts), *get_audio_parts(part)]

    return chat.map_parts(conversation, expand_part)


def _split_interleaved(processor: Any, part: Part, soundtrack: np.ndarray) -> list[Part]:
    """Consecutive videos, each with one audio window. They are split between temporal patches, to stay in sync."""
    frames, step = part["video"], processor.video_processor.temporal_patch_size
    samples_per_frame = chat.get_sampling_rate(processor) / (part["fps"] or DEFAULT_FPS)
    patch_offsets = [round(index * samples_per_frame) for index in range(0, len(frames), step)]
    windows = split_windows(processor, soundtrack, patch_offsets)
    if len(windows) == 1:
        return [{**part, "soundtrack": windows[0][1]}]
    first_frames = [step * bisect_left(patch_offsets, offset) for offset, _ in windows]
    parts: list[Part] = []
    for (_, samples), (start, end) in zip(windows, pairwise([*first_frames, len(frames)]), strict=True):
        if start < end:
            metadata = part["metadata"] | {"frames_indices": part["metadata"]["frames_indices"][start:end]}
            segment = {"video": frames[start:end], "metadata": metadata, "fps": part["fps"] or DEFAULT_FPS}
            parts.append({"type": "video", **segment, "soundtrack": samples})
        else:
            parts.append({"type": "audio", "audio": samples})
    return parts
