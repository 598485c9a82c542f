"""Qwen2.5-Omni and Qwen3-Omni interleave a video with its soundtrack, between both parts' begin and end tokens."""

from collections.abc import Collection, Mapping, Sequence
from itertools import groupby
from typing import Any

from omnisteer.models.adapters.base import Adapter


class QwenOmni(Adapter):
    def complete_inputs(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        """The processor leaves the flag to the user, and without it the model misplaces the tokens in silence."""
        interleaved = any(self._deinterleave(row) != row for row in inputs["input_ids"].tolist())
        return {**inputs, "use_audio_in_video": True} if interleaved else inputs

    def without(self, ids: Sequence[int], modalities: Collection[str]) -> list[int]:
        return super().without(self._deinterleave(ids), modalities)

    def inputs_without(self, inputs: Mapping[str, Any], modalities: Collection[str]) -> dict[str, Any]:
        return super().inputs_without({k: v for k, v in inputs.items() if k != "use_audio_in_video"}, modalities)

    def _deinterleave(self, ids: Sequence[int]) -> list[int]:
        """The tokens of the same video without sound, followed by its soundtrack as a part of its own."""
        result, start = list(ids), 0
        for is_media, group in groupby(ids, self.placeholders.__contains__):
            run = list(group)
            end = start + len(run)
            if is_media and len({self.placeholders[token] for token in run}) > 1:
                frames = [token for token in run if self.placeholders[token] == "vision"]
                sound = [token for token in run if self.placeholders[token] == "audio"]
                audio_begin, audio_end, vision_end = ids[start - 1], ids[end], ids[end + 1]
                result[start - 1 : end + 2] = [*frames, vision_end, audio_begin, *sound, audio_end]
            start = end
        return result
