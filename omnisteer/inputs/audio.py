"""Loads audio at the processor's sampling rate, and splits it into windows that the processor does not truncate."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from omnisteer.errors import OmnisteerError
from omnisteer.inputs import chat, media
from omnisteer.inputs.media_cache import decode_once
from omnisteer.inputs.prompt_options import check_positive

_MIN_SECONDS = 0.1  # Shorter audio yields no token, or an error, in some feature extractors.
_COMMON_WINDOW_SECONDS = 30


@dataclass
class _WindowBounds:
    """What probing has established about one feature extractor."""

    untruncated_seconds: int = 3
    is_maximum: bool = False


_window_bounds: WeakKeyDictionary[Any, _WindowBounds] = WeakKeyDictionary()


def load_samples(processor: Any, source: Any, source_rate: Any = None) -> np.ndarray:
    """Mono float32 samples at the processor's rate. A bare array without `source_rate` is already at that rate."""
    if "audio" not in chat.get_supported_media_types(processor):
        raise OmnisteerError("This model cannot take audio. Leave it out, or choose a model that can.")
    rate = chat.get_sampling_rate(processor)
    source, embedded_rate = _unpack_audio(source)
    if source_rate is not None and (media.is_file_source(source) or embedded_rate not in (None, source_rate)):
        raise OmnisteerError(f"This audio states its own sampling rate. Remove sampling_rate={source_rate!r:.80}.")
    if media.is_file_source(source):
        return decode_once(source, ("audio", rate), lambda: media.load_audio(source, rate)).copy()
    source_rate = source_rate if embedded_rate is None else embedded_rate
    check_positive("sampling_rate", source_rate)
    try:
        samples = source.detach().cpu().numpy() if torch.is_tensor(source) else np.asarray(source)
    except (ValueError, TypeError) as error:
        raise OmnisteerError(f"Cannot convert the audio to an array of samples: {error}") from error
    if source_rate is not None:
        samples = _convert_to_mono_float(samples)
    if samples.ndim != 1 or not samples.size or samples.dtype.kind != "f":
        raise OmnisteerError(
            f"An audio array must hold mono floats at {rate} Hz, not {samples.dtype} {list(samples.shape)}. "
            "Pass a file, or (samples, sampling_rate) with floats or 8-, 16- or 32-bit PCM."
        )
    if not np.isfinite(samples).all():
        raise OmnisteerError("The audio holds NaN or infinite samples. Replace them, as numpy.nan_to_num does.")
    samples = samples.astype(np.float32, copy=False)
    return samples if source_rate in (None, rate) else media.resample_audio(samples, round(source_rate), rate)


def is_decoded_audio(source: Any) -> bool:
    """Whether `source` is a `datasets` audio dict or a torchcodec `AudioDecoder`."""
    return source.get("array") is not None if isinstance(source, Mapping) else hasattr(source, "get_all_samples")


def slice_samples(processor: Any, samples: np.ndarray, start: float, end: float) -> np.ndarray:
    """The samples from `start` to `end` seconds. `end` may be infinite."""
    rate = chat.get_sampling_rate(processor)
    return samples[round(start * rate) : round(min(end * rate, len(samples)))]


def split_windows(
    processor: Any, samples: np.ndarray, split_points: Sequence[int] = ()
) -> list[tuple[int, np.ndarray]]:
    """(offset, samples) for consecutive windows of similar length. A very short window is padded with silence.

    A window ends at one of the `split_points`, which are sample offsets, whenever one is within reach.
    """
    max_length = _get_max_window_length(processor, len(samples))
    offsets = [0]
    while (remaining := len(samples) - offsets[-1]) > max_length:
        start = offsets[-1]
        target = start + math.ceil(remaining / math.ceil(remaining / max_length))
        candidates = [point for point in split_points if start < point <= start + max_length]
        offsets.append(min((abs(point - target), point) for point in candidates or [target])[1])
    min_length = round(_MIN_SECONDS * chat.get_sampling_rate(processor))
    return [
        (offset, window if len(window) >= min_length else np.pad(window, (0, min_length - len(window))))
        for offset, window in zip(offsets, np.split(samples, offsets[1:]), strict=True)
    ]


def build_audio_parts(processor: Any, samples: np.ndarray) -> list[chat.Part]:
    """One audio part for each window."""
    return [{"type": "audio", "audio": window} for _, window in split_windows(processor, samples)]


def _unpack_audio(source: Any) -> tuple[Any, Any]:
    """(samples or file, sampling rate or None)."""
    if is_decoded_audio(source):
        if not isinstance(source, Mapping):
            decoded = source.get_all_samples()
            return decoded.data, decoded.sample_rate
        if source.get("sampling_rate") is None:
            raise OmnisteerError('An audio dict with an "array" also needs its "sampling_rate".')
        return source["array"], source["sampling_rate"]
    if isinstance(source, tuple | list) and len(source) == 2:
        for samples, rate in (source, source[::-1]):  # Gradio and scipy put the rate first.
            if isinstance(rate, Real) and not isinstance(samples, Real):
                return samples, rate
    return media.unwrap_file_record(source), None


def _convert_to_mono_float(samples: np.ndarray) -> np.ndarray:
    if samples.dtype == np.uint8:
        samples = samples / np.float32(128) - 1
    elif samples.dtype in (np.int8, np.int16, np.int32):
        samples = samples / np.float32(-np.iinfo(samples.dtype).min)
    has_channels = samples.ndim == 2 and samples.size and samples.dtype.kind == "f"
    return samples.mean(axis=int(np.argmin(samples.shape))) if has_channels else samples


def _get_max_window_length(processor: Any, sample_count: int) -> int:
    """The processor's window in samples, or a length of at least `sample_count` if that many are not truncated."""
    extractor, rate = chat.get_media_processor(processor, "audio"), chat.get_sampling_rate(processor)
    bounds = _window_bounds.setdefault(extractor, _WindowBounds())
    seconds = math.ceil(sample_count / rate)
    if seconds > bounds.untruncated_seconds and not bounds.is_maximum:
        if not _is_truncated(processor, seconds):
            bounds.untruncated_seconds = max(seconds, bounds.untruncated_seconds)
            return seconds * rate
        window = getattr(extractor, "n_samples", _COMMON_WINDOW_SECONDS * rate) // rate
        if _is_truncated(processor, window) or not _is_truncated(processor, window + 1):
            window = bisect_left(range(1, seconds), True, key=lambda length: _is_truncated(processor, length))
        bounds.untruncated_seconds, bounds.is_maximum = max(1, window), True
    return bounds.untruncated_seconds * rate


def _is_truncated(processor: Any, seconds: int) -> bool:
    """Processors truncate without an error. Truncation shows as a final quarter second that changes no output."""
    rate = chat.get_sampling_rate(processor)
    silence, noise = np.zeros((2, seconds * rate), np.float32)
    noise[-(rate // 4) :] = np.random.default_rng(0).uniform(-0.5, 0.5, rate // 4)
    with chat.suppress_warnings():
        first, second = (
            chat.encode(processor, [[chat.build_user_turn({"type": "audio", "audio": samples})]])
            for samples in (silence, noise)
        )
    return all(torch.equal(value, second[name]) for name, value in first.items() if torch.is_tensor(value))
