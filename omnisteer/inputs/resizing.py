"""Computes and applies the size of an image or of a video's frames."""

import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torchvision.transforms.v2 import InterpolationMode, functional
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from omnisteer.compat.transformers import resolve_media_settings
from omnisteer.inputs import chat
from omnisteer.inputs.options import MediaOptions

Size = tuple[int, int]  # (height, width)


@dataclass(frozen=True)
class PatchGrid:
    """The geometry of a Qwen2-VL image or video processor, whose token count is proportional to the area."""

    token_side: int  # In pixels.
    frames_per_token: int
    min_pixels: int
    max_pixels: int
    total_pixels: float
    do_resize: bool
    resample: Any


def uses_patch_grid(media_processor: Any) -> bool:
    return any(base.__name__.startswith("Qwen2VL") for base in type(media_processor).__mro__)


def get_patch_grid(processor: Any, media_type: str, processor_kwargs: Mapping[str, Any]) -> PatchGrid | None:
    """The effective settings under `processor_kwargs`, or None for any other type of processor."""
    media_processor = chat.get_media_processor(processor, media_type)
    if not uses_patch_grid(media_processor):
        return None
    settings = resolve_media_settings(processor, media_processor, f"{media_type}s_kwargs", processor_kwargs)
    side = settings["patch_size"] * settings["merge_size"]
    return PatchGrid(
        token_side=side,
        frames_per_token=settings["temporal_patch_size"],
        min_pixels=settings["size"]["shortest_edge"],
        max_pixels=settings["size"]["longest_edge"],
        total_pixels=0.9 * settings["max_video_tokens"] * side**2 if settings.get("cap_pixels_per_frame") else math.inf,
        do_resize=settings["do_resize"],
        resample=settings["resample"],
    )


def get_tile_area(processor: Any) -> int | None:
    """The pixels in one tile of a processor that upscales every image and splits it, as SmolVLM's does, or None."""
    image_processor = chat.get_media_processor(processor, "image")
    tile_size = getattr(image_processor, "max_image_size", None)
    return tile_size["longest_edge"] ** 2 if tile_size and getattr(image_processor, "do_image_splitting", 0) else None


def compute_size(size: Size, options: MediaOptions, grid: PatchGrid | None, area_limit: float = math.inf) -> Size:
    """The size under the pixel `options`. `area_limit` lowers it, but overrides no explicit size or `min_pixels`."""
    if "resized_height" in options:
        size = options["resized_height"], options["resized_width"]
        return smart_resize(*size, grid.token_side, grid.token_side**2, sys.maxsize) if grid else size
    min_pixels = options.get("min_pixels", 0)
    max_pixels = max(min_pixels, min(area_limit, options.get("max_pixels", grid.max_pixels if grid else math.inf)), 1)
    if grid is None:
        area = math.prod(size)
        scale = math.sqrt(min(max(area, min_pixels), max_pixels) / area)
        rounding = math.ceil if scale > 1 else math.floor
        return max(1, rounding(size[0] * scale)), max(1, rounding(size[1] * scale))
    if not grid.do_resize:
        return size
    max_pixels = int(max_pixels)
    size = smart_resize(*size, grid.token_side, min(min_pixels or grid.min_pixels, max_pixels), max_pixels)
    # Rounding to whole tokens can cross the opposite bound.
    if min_pixels and "max_pixels" not in options:
        return smart_resize(*size, grid.token_side, min_pixels, sys.maxsize)
    return smart_resize(*size, grid.token_side, 0, max_pixels)


def resize_frames(frames: np.ndarray, size: Size, grid: PatchGrid | None) -> np.ndarray:
    """Resize [T, H, W, C] frames with the interpolation that the processor would use."""
    if frames.shape[1:3] == size:
        return frames
    interpolation = int(grid.resample) if grid else InterpolationMode.BICUBIC
    channels_first = torch.tensor(np.ascontiguousarray(frames)).permute(0, 3, 1, 2)
    return functional.resize(channels_first, list(size), interpolation, antialias=True).permute(0, 2, 3, 1).numpy()
