"""Turns a branch's processor output into a vLLM prompt.

vLLM's own preprocessing is bypassed, so both engines read the same tokens, pixels and audio features. Each run of
placeholder tokens is one multimodal item, identified by its content: branches that share it encode it once.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from transformers import BatchFeature
from vllm.inputs import mm_input, tokens_input
from vllm.multimodal.hasher import MultiModalHasher
from vllm.multimodal.inputs import MultiModalKwargsItems, PlaceholderRange

from omnisteer.compat.transformers import compute_position_ids
from omnisteer.errors import UnsupportedError
from omnisteer.models.adapters import Adapter

type _Inputs = Mapping[str, Any]


def _convert_qwen_omni(inputs: _Inputs) -> Iterator[tuple[str, Any]]:
    yield from ((name, inputs[name]) for name in inputs if name.startswith("pixel_values") or name.endswith("_thw"))
    if "pixel_values_videos" in inputs:
        yield "second_per_grid_ts", torch.as_tensor(inputs["video_second_per_grid"])
    if "input_features" in inputs:
        mask = inputs["feature_attention_mask"].bool()
        yield "input_audio_features", inputs["input_features"].mT[mask].T
        yield "audio_feature_lengths", mask.sum(1)
        yield "feature_attention_mask", [row[row] for row in mask]


def _convert_gemma4(inputs: _Inputs) -> Iterator[tuple[str, Any]]:
    if "pixel_values" in inputs:
        yield "pixel_values", inputs["pixel_values"]
        yield "pixel_position_ids", inputs["image_position_ids"]
    if "pixel_values_videos" in inputs:  # Timestamps separate the frames, so each is an item.
        frames = inputs["pixel_values_videos"].flatten(0, -3)
        yield "pixel_values_videos", frames
        yield "pixel_position_ids_videos", inputs["video_position_ids"].flatten(0, -3)
        yield "video_frame_counts", torch.ones(len(frames), dtype=torch.long)
    if "input_features" in inputs:
        masks = inputs["input_features_mask"].bool()
        yield "input_features_padded", [row[mask] for row, mask in zip(inputs["input_features"], masks, strict=True)]
        yield "input_features_mask", [mask[mask] for mask in masks]


def _convert_smolvlm(inputs: _Inputs) -> Iterator[tuple[str, Any]]:
    if "pixel_values" in inputs:  # Each tile or frame is an item.
        masks = inputs["pixel_attention_mask"].flatten(0, 1).bool()
        is_tile = masks.flatten(1).any(1)
        yield "pixel_values", inputs["pixel_values"].flatten(0, 1)[is_tile]
        yield "pixel_attention_mask", masks[is_tile]
        yield "num_patches", torch.ones(int(is_tile.sum()), dtype=torch.long)


# By `model_type`: the processor's media tensors, under the names and in the layouts of vLLM's model.
CONVERTERS: dict[str, Callable[[_Inputs], Iterator[tuple[str, Any]]]] = {
    "gemma4": _convert_gemma4,
    "qwen2_5_omni_thinker": _convert_qwen_omni,
    "qwen3_omni_moe_thinker": _convert_qwen_omni,
    "smolvlm": _convert_smolvlm,
}


@dataclass(frozen=True)
class BranchPrompt:
    """One branch as vLLM takes it.

    Attributes:
        media: The items, their hashes and their placeholder ranges, each by media type.
        positions: transformers' position ids, for a video that is interleaved with its soundtrack. vLLM's differ.
    """

    token_ids: list[int]
    salt: str
    media: tuple[Any, dict[str, list[str]], dict[str, list[PlaceholderRange]]] | None
    positions: list[list[int]] | None

    def to_engine_input(self, reply_ids: Sequence[int]) -> Any:
        """The prompt, followed by the tokens of the reply so far."""
        token_ids = [*self.token_ids, *reply_ids]
        if self.media is None:
            return tokens_input(token_ids, cache_salt=self.salt)
        return mm_input(token_ids, *self.media, cache_salt=self.salt)


def build_branch_prompt(adapter: Adapter, mm_processor: Any, inputs: _Inputs, salt: str) -> BranchPrompt:
    """Convert the model's `inputs` for one prompt.

    Args:
        mm_processor: vLLM's, which declares the fields of an item.
        salt: Only prompts with the same salt share entries of vLLM's prefix and encoder caches.
    """
    config = adapter.generation_model.config
    token_ids = inputs["input_ids"][0][inputs["attention_mask"][0].bool()].tolist()
    ranges = _find_placeholder_ranges(token_ids, _get_media_types(adapter))
    if not ranges:
        return BranchPrompt(token_ids, salt, None, None)
    for media_type in ranges:  # vLLM may not have loaded the encoder of such a type.
        if not mm_processor.info.ctx.get_mm_config().get_limit_per_prompt(media_type):
            raise UnsupportedError(f"The prompt holds {media_type}, for which vLLM's limit_mm_per_prompt is 0.")
    tensors = BatchFeature(dict(CONVERTERS[config.model_type](inputs)))
    items = MultiModalKwargsItems.from_hf_inputs(tensors, mm_processor._get_mm_fields_config(tensors, {}))
    item_counts, range_counts = ({name: len(one[name]) for name in one} for one in (items, ranges))
    if item_counts != range_counts:
        raise UnsupportedError(
            f"The inputs hold the media {item_counts}, but the prompt has placeholders for {range_counts}."
        )
    hashes = {
        name: [MultiModalHasher.hash_kwargs("blake3", salt=salt, **item.get_data()) for item in items[name]]
        for name in items
    }
    positions = None
    if inputs.get("use_audio_in_video"):
        positions = compute_position_ids(adapter.generation_model, inputs)[-3:, 0, -len(token_ids) :].long().tolist()
    return BranchPrompt(token_ids, salt, (items, hashes, ranges), positions)


def _get_media_types(adapter: Adapter) -> dict[int, str]:
    video_token_id = getattr(adapter.generation_model.config, "video_token_id", None)
    return {
        token_id: "audio" if modality == "audio" else "video" if token_id == video_token_id else "image"
        for token_id, modality in adapter.placeholders.items()
    }


def _find_placeholder_ranges(token_ids: list[int], media_types: Mapping[int, str]) -> dict[str, list[PlaceholderRange]]:
    """A run that interleaves a video with its soundtrack gives each of them a mask over the same range."""
    ranges, offset = defaultdict(list), 0
    for is_media, group in groupby(token_ids, media_types.__contains__):
        run = list(group)
        for token_id in dict.fromkeys(run) if is_media else ():
            is_embed = torch.tensor(run) == token_id
            ranges[media_types[token_id]].append(
                PlaceholderRange(offset, len(run), None if is_embed.all() else is_embed)
            )
        offset += len(run)
    return dict(ranges)
