"""Replaces a processor's audio features with those of a zero waveform."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from omnisteer.errors import UnsupportedError
from omnisteer.inputs import chat

_TOLERANCE = 1e-4


def mute_features(processor: Any, features: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """`features`, the audio tensors of the `processor`'s output, for silence of the same length. Padding stays zero."""
    part = chat.build_synthetic_part(processor, "audio", 1)
    with chat.suppress_warnings():
        noise, silence = (
            chat.encode(processor, [[chat.build_user_turn({**part, "audio": samples})]])
            for samples in (part["audio"], np.zeros_like(part["audio"]))
        )
    muted = {}
    for name, tensor in features.items():
        values = silence[name][silence[name] != 0].float()
        # An extractor that centers each clip maps silence to zero, plus a rounding error that it then amplifies.
        if not len(values) or noise[name].float().mean().abs() < _TOLERANCE:
            values = torch.zeros(1)
        if values.max() - values.min() > _TOLERANCE:
            raise UnsupportedError(f"This mode mutes the audio, and the processor's {name} of silence is not constant.")
        muted[name] = torch.zeros_like(tensor).masked_fill(tensor != 0, float(values[0]))
    return muted
