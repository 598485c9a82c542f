"""A video part before its frames are decoded: the source, the selected segment and the soundtrack."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers.image_transforms import to_pil_image
from transformers.video_utils import VideoMetadata

from omnisteer.errors import OmnisteerError
from omnisteer.inputs import audio, media
from omnisteer.inputs.media_cache import decode_once
from omnisteer.inputs.options import MediaOptions, get_segment
from omnisteer.inputs.resizing import Size, resize_frames

DEFAULT_FPS = 2.0


@dataclass(frozen=True, eq=False)
class Video:
    source: Any  # A file, or frames as a [T, H, W, C] array.
    first_frame: int  # The source's index of the segment's first frame.
    metadata: VideoMetadata  # Of the segment. `frames_indices` has an entry for each of its frames.
    fps: float | None  # The rate of the segment's frames. None for frames without timing.
    options: MediaOptions
    soundtrack: np.ndarray | None

    @property
    def is_file(self) -> bool:
        return not isinstance(self.source, np.ndarray)

    @property
    def frame_count(self) -> int:
        return len(self.metadata["frames_indices"])

    @property
    def duration(self) -> float:
        return self.frame_count / (self.fps or DEFAULT_FPS)

    @property
    def size(self) -> Size:
        return self.metadata["height"], self.metadata["width"]

    def read_frames(self, indices: Sequence[int], size: Size) -> np.ndarray:
        """The segment's frames at `indices`. Those of a file are downscaled to `size` while they are decoded."""
        source_indices = [self.first_frame + index for index in indices]
        if not self.is_file:
            return self.source[source_indices]
        decode_size = size if math.prod(size) < math.prod(self.size) else self.size
        return media.load_video(self.source, choose=lambda _: source_indices, size=decode_size)[0]


def open_video(processor: Any, source: Any, options: MediaOptions, soundtrack: Any, user_metadata: Any) -> Video:
    """Read the video's timing and soundtrack. `soundtrack` is None, a bool or an audio source."""
    if is_file := media.is_file_source(source):
        if user_metadata is not None or "sample_fps" in options:
            raise OmnisteerError("video_metadata and sample_fps describe frames. For a video file, pass fps.")
        source = source.read() if hasattr(source, "read") and not source.seekable() else source
        probe = partial(media.load_video, source, max_frames=1, max_side=media.MAX_PIXELS)
        metadata = dict(decode_once(source, "metadata", lambda: probe()[1]))
        fps = metadata["fps"] = round(metadata["fps"], 6)
        indices: Sequence[int] = range(metadata["total_num_frames"])
    else:
        source = _stack_frames(source)
        metadata, indices, fps = _describe_frames(source, options, user_metadata)
    if soundtrack is None:
        soundtrack = options.get("use_audio_in_video", False) and (not is_file or media.has_sound(source))
    if soundtrack is True and not is_file:
        raise OmnisteerError(
            'Frames hold no sound. Set the part\'s "soundtrack" to the samples or to False, or pass the video file.'
        )
    samples = (
        None if soundtrack is False else audio.load_samples(processor, source if soundtrack is True else soundtrack)
    )

    first_frame = 0
    if options.keys() & {"video_start", "video_end"}:
        if fps is None:
            raise OmnisteerError("video_start and video_end need the frames' rate. Add sample_fps to the part.")
        start, end = get_segment(options, "video", len(indices) / fps)
        first_frame = min(round(start * fps), len(indices) - 1)
        segment = indices[first_frame : max(first_frame + 1, round(end * fps))]
        indices = [index - segment[0] for index in segment]
        metadata |= {"duration": len(indices) / fps, "total_num_frames": round(len(indices) * metadata["fps"] / fps)}
        if samples is not None:
            samples = audio.slice_samples(processor, samples, start, options.get("video_end", math.inf))
    metadata["frames_indices"] = indices
    return Video(source, first_frame, VideoMetadata(**metadata), fps, options, samples)


def load_rgb_image(source: Any) -> Image.Image:
    """An RGB image from a file, a PIL image or an array."""
    source = media.unwrap_file_record(source)
    if not (media.is_file_source(source) or isinstance(source, Image.Image | np.ndarray | torch.Tensor)):
        raise OmnisteerError(f"An image is a path, bytes, a PIL image or an array, not {type(source).__name__}.")
    return media.load_image(to_pil_image(source) if isinstance(source, np.ndarray | torch.Tensor) else source)


def _stack_frames(source: Any) -> np.ndarray:
    """[T, H, W, C]. Frames of a list that differ in size are resized to the first one's."""
    if isinstance(source, list | tuple) and source:
        if all(isinstance(frame, np.ndarray | torch.Tensor) and frame.shape == source[0].shape for frame in source):
            return _stack_frames(torch.stack(list(source)) if torch.is_tensor(source[0]) else np.stack(source))
        frames = (np.asarray(load_rgb_image(frame))[None] for frame in source)
        first = next(frames)
        return np.concatenate([first, *(resize_frames(frame, first.shape[1:3], None) for frame in frames)])
    array = source.detach().cpu().numpy() if torch.is_tensor(source) else source
    if not isinstance(array, np.ndarray) or array.ndim != 4 or not array.size:
        actual = f"an array of shape {list(array.shape)}" if isinstance(array, np.ndarray) else f"{source!r:.80}"
        raise OmnisteerError(f"A video is a path, bytes, a list of frames or a [T, H, W, C] array, not {actual}.")
    return array.transpose(0, 2, 3, 1) if array.shape[1] in (1, 3) else array


def _describe_frames(
    frames: np.ndarray, options: MediaOptions, user_metadata: Mapping[str, Any] | None
) -> tuple[dict[str, Any], Sequence[int], float | None]:
    """(metadata, each frame's index in the original video, the frames' rate)."""
    frame_count, height, width, _ = frames.shape
    metadata = {"total_num_frames": frame_count, **(user_metadata or {}), "height": height, "width": width}
    indices = metadata.get("frames_indices")
    if indices is None or len(indices) != frame_count:
        indices = range(frame_count)
    if metadata.get("fps"):
        fps = metadata["fps"] * frame_count / metadata["total_num_frames"]
    else:
        fps = metadata["fps"] = options.get("sample_fps", options.get("fps"))
        metadata["duration"] = frame_count / fps if fps else None
    return metadata, [int(index) for index in indices], fps
