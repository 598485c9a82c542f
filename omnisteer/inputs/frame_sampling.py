"""Selects each video's frames and resolution, so that the prompt fits the context and memory stays bounded."""

import math
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from omnisteer.errors import OmnisteerError
from omnisteer.inputs import chat
from omnisteer.inputs.encoding import count_tokens
from omnisteer.inputs.media_cache import decode_once
from omnisteer.inputs.prompt_options import get_prompt_options
from omnisteer.inputs.resizing import Size, compute_size, get_patch_grid, resize_frames
from omnisteer.inputs.video import DEFAULT_FPS, Video

_MAX_VIDEO_TOKENS = 24_576  # Per prompt, for a patch-grid processor. Their pixel values take 0.5 to 0.6 GB.
_MAX_REPLY_TOKENS = 4096  # Reserved in the context, up to a quarter of it.
_MARKER_TOKENS = 16  # An upper estimate of the begin and end tokens of one video's windows.
_PROBE_FRAMES = 4
# The limits for a processor that states none:
_DEFAULT_MAX_FRAMES, _MAX_FRAMES_WITH_FPS = 64, 768
_MAX_SIDE, _MAX_DECODED_PIXELS = 1024, 2**27


@dataclass(frozen=True)
class FramePlan:
    indices: Sequence[int]
    fps: float | None  # The rate of the selected frames.
    size: Size


def sample_videos(
    processor: Any, videos: Sequence[Video], processor_kwargs: Mapping[str, Any], count_other_tokens: Callable[[], int]
) -> list[chat.Part]:
    """Decode the videos of one prompt. If they exceed the token budget, the largest are downsampled first."""
    samplers = [_FrameSampler(processor, video, processor_kwargs) for video in videos]
    context_length = get_context_length(processor)
    is_capped = samplers[0].grid and not any("total_pixels" in video.options for video in videos)
    budget = _MAX_VIDEO_TOKENS if is_capped else None
    other_tokens = 0
    if context_length:
        other_tokens = count_other_tokens() + _MARKER_TOKENS * len(videos)
        available = context_length - min(_MAX_REPLY_TOKENS, context_length // 4) - other_tokens
        budget = min(budget or available, available)

    def count_video_tokens(max_tokens: int) -> int:
        return sum(sampler.count_tokens(sampler.plan_frames(max_tokens)) for sampler in samplers)

    if budget is None:
        return [sampler.decode(sampler.full_plan) for sampler in samplers]
    max_tokens = max(0, bisect_right(range(budget + 1), budget, key=count_video_tokens) - 1)
    video_tokens = count_video_tokens(max_tokens)
    if context_length and video_tokens + other_tokens >= context_length:
        raise OmnisteerError(
            f"The prompt needs about {video_tokens + other_tokens} tokens ({video_tokens} for video frames and "
            f"{other_tokens} for audio, images and text), and the model's context length is {context_length}. "
            "Select a segment with video_start and video_end, or lower fps, num_frames or the frame size."
        )
    return [sampler.decode(sampler.plan_frames(max_tokens)) for sampler in samplers]


def get_context_length(processor: Any) -> int | None:
    """From the processor's `PromptOptions`, or else from its tokenizer, whose default of 1e30 means unknown."""
    length = get_prompt_options(processor).context_length or processor.tokenizer.model_max_length
    return int(length) if length < 10**9 else None


class _FrameSampler:
    """Plans and decodes one video."""

    def __init__(self, processor: Any, video: Video, processor_kwargs: Mapping[str, Any]) -> None:
        self._processor, self._video, self._options = processor, video, video.options
        self._processor_kwargs = processor_kwargs
        self.grid = get_patch_grid(processor, "video", processor_kwargs)
        self._step = self.grid.frames_per_token if self.grid else 1
        self._min_frames = min(
            video.frame_count, math.ceil(video.options.get("min_frames", 1) / self._step) * self._step
        )
        self.full_plan = self._select_frames()

    def plan_frames(self, max_tokens: int) -> FramePlan:
        """Lower the resolution to the processor's minimum, then the frame rate, then the resolution further.

        Explicit options are kept, so the result can exceed `max_tokens`.
        """
        plan = self.full_plan
        if self.count_tokens(plan) <= max_tokens:
            return plan
        if not self._options.keys() & {"fps", "num_frames"}:
            min_size = self._compute_size(len(plan.indices), self.grid.min_pixels) if self.grid else plan.size
            step_tokens = self.count_tokens(FramePlan(range(self._step), None, min_size))
            frame_count = max(self._min_frames, max_tokens // step_tokens * self._step)
            plan = self._spread_frames(frame_count) if frame_count < len(plan.indices) else plan
        if self.grid is None:
            return plan
        area_limit = max_tokens // math.ceil(len(plan.indices) / self._step) * self.grid.token_side**2
        return replace(plan, size=self._compute_size(len(plan.indices), area_limit))

    def count_tokens(self, plan: FramePlan) -> int:
        if self.grid is None:
            return len(plan.indices) * self._tokens_per_frame
        return math.ceil(len(plan.indices) / self._step) * max(1, math.prod(plan.size) // self.grid.token_side**2)

    def decode(self, plan: FramePlan) -> chat.Part:
        options = self._video.first_frame, tuple(plan.indices), plan.size, self.grid
        return self._build_part(decode_once(self._video.source, options, lambda: self._read_frames(plan)), plan)

    def _read_frames(self, plan: FramePlan) -> np.ndarray:
        frames = resize_frames(self._video.read_frames(plan.indices, plan.size), plan.size, self.grid)
        # Channels first is the processor's own layout, which saves it a copy.
        return np.ascontiguousarray(frames.transpose(0, 3, 1, 2)) if self.grid else frames

    def _build_part(self, frames: np.ndarray, plan: FramePlan) -> chat.Part:
        metadata = dict(self._video.metadata)
        indices = [metadata["frames_indices"][index] for index in plan.indices]
        metadata |= {"frames_indices": indices, "height": plan.size[0], "width": plan.size[1]}
        return {"type": "video", "video": frames, "metadata": metadata, "fps": plan.fps}

    @cached_property
    def _tokens_per_frame(self) -> int:
        """Measured on blank frames with the last timestamps, since a processor may write text around each frame."""
        plan = replace(self.full_plan, indices=self.full_plan.indices[-_PROBE_FRAMES:])
        part = self._build_part(np.zeros((len(plan.indices), *plan.size, 3), np.uint8), plan)
        with_video, without_video = (
            count_tokens(
                self._processor, [chat.build_user_turn(*parts, chat.build_text_part("?"))], self._processor_kwargs
            )
            for parts in ([part], [])
        )
        return max(1, math.ceil((with_video - without_video) / len(plan.indices)))

    def _select_frames(self) -> FramePlan:
        video, options, video_processor = self._video, self._options, self._processor.video_processor
        if "num_frames" in options:
            return self._spread_frames(max(1, round(options["num_frames"] / self._step)) * self._step)
        max_frames = video.frame_count
        if "fps" not in options and options.get("do_sample_frames", video_processor.do_sample_frames):
            plan = self._apply_processor_rule()
        elif video.is_file or "fps" in options:
            plan = self._sample_at_rate(options.get("fps", DEFAULT_FPS))
            if video.is_file:
                fallback = _MAX_FRAMES_WITH_FPS if "fps" in options else _DEFAULT_MAX_FRAMES
                max_frames = max(self._min_frames, getattr(video_processor, "max_frames", None) or fallback)
        else:
            plan = self._spread_frames(video.frame_count)
        max_frames = options.get("max_frames", max_frames)
        if max_frames < video.frame_count:
            max_frames = max_frames // self._step * self._step or max_frames
        min_frames = self._min_frames if "min_frames" in options else 1
        frame_count = min(max(len(plan.indices), min_frames), max_frames)
        return plan if frame_count == len(plan.indices) else self._spread_frames(frame_count)

    def _apply_processor_rule(self) -> FramePlan:
        video, video_processor = self._video, self._processor.video_processor
        frame_count = getattr(video_processor, "num_frames", None) or 0
        if video.fps is None or (frame_count > video.frame_count and not video_processor.fps):
            return self._spread_frames(frame_count or video.frame_count)
        metadata = replace(video.metadata, total_num_frames=video.frame_count, fps=video.fps, frames_indices=None)
        indices = sorted(int(index) for index in video_processor.sample_frames(metadata))
        return FramePlan(indices, len(indices) / video.duration, self._compute_size(len(indices)))

    def _sample_at_rate(self, fps: float) -> FramePlan:
        video = self._video
        frame_count = max(1, round(video.duration * fps))
        if frame_count >= video.frame_count:
            return self._spread_frames(video.frame_count)
        stride = video.frame_count / video.duration / fps
        indices = [min(round(index * stride), video.frame_count - 1) for index in range(frame_count)]
        return FramePlan(indices, fps, self._compute_size(frame_count))

    def _spread_frames(self, frame_count: int) -> FramePlan:
        """`frame_count` evenly spaced frames, or every frame of a video that has fewer."""
        video = self._video
        frame_count = min(frame_count, video.frame_count)
        indices = [index * video.frame_count // frame_count for index in range(frame_count)]
        fps = video.fps if frame_count == video.frame_count else frame_count / video.duration
        return FramePlan(indices, fps, self._compute_size(frame_count))

    def _compute_size(self, frame_count: int, area_limit: float = math.inf) -> Size:
        size, total_pixels = self._video.size, self.grid.total_pixels if self.grid else math.inf
        if self.grid is None and self._video.is_file:
            total_pixels = _MAX_DECODED_PIXELS
            scale = min(1, _MAX_SIDE / max(size))
            size = max(1, round(size[0] * scale)), max(1, round(size[1] * scale))
        area_limit = min(
            area_limit, self._options.get("total_pixels", total_pixels) / math.ceil(frame_count / self._step)
        )
        return compute_size(size, self._options, self.grid, area_limit)
