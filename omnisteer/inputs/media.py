"""Decodes images, audio and videos from local files or bytes. Nothing here opens a URL."""

import io
import os
import warnings
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import av
import numpy as np
import pillow_heif
from av.container import InputContainer
from PIL import Image, ImageOps, UnidentifiedImageError

from omnisteer.errors import OmnisteerError

Source = str | os.PathLike[str] | bytes | BinaryIO

MAX_PIXELS = 80_000_000  # Of an image or of one video frame.
MAX_SECONDS = 30 * 60

# Only self-contained formats: a playlist would make FFmpeg open other files, and EPS would run Ghostscript.
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "PPM")
_FFMPEG_OPTIONS = {
    "format_whitelist": "wav,mp3,aac,flac,ogg,aiff,mov,matroska,avi,asf,flv,mpeg,mpegts,gif",
    "protocol_whitelist": "none",
}
_RELIABLE_DURATION_FORMATS = ("mov", "matroska", "flac", "aiff")  # FFmpeg's format names.

pillow_heif.register_heif_opener()


def is_file_source(source: Any) -> bool:
    return isinstance(source, str | os.PathLike | bytes) or hasattr(source, "read")


def unwrap_file_record(source: Any) -> Any:
    """The file of an undecoded `datasets` value, {"bytes": ..., "path": ...}. Any other source is returned as it is."""
    if not isinstance(source, Mapping):
        return source
    if not (file := source.get("bytes") or source.get("path")):
        raise OmnisteerError(f'A media dict needs "bytes" or "path", and this one has the keys {list(source)!r:.80}.')
    return file


def load_image(source: Source | Image.Image) -> Image.Image:
    """The image as a viewer shows it: upright, 8-bit RGB, with white behind anything transparent."""
    if isinstance(source, Image.Image):
        return _convert_to_rgb(source)
    with _open_image(source) as image:
        return _convert_to_rgb(image)


def load_audio(source: Source, rate: int) -> np.ndarray:
    """An audio file or a soundtrack, as mono float32 samples at `rate` Hz."""
    with _open_file(source) as file:
        _scan_stream(file, "audio")
        with _open_container(file) as container:
            # Channels are averaged here, because FFmpeg's own downmix is 3 dB louder and can pass 1.0.
            resampler = av.AudioResampler(format="flt", rate=rate)
            chunks = [np.zeros(0, np.float32)]
            for frame in _append_flush_frame(container.decode(_find_stream(container, "audio"))):
                for chunk in resampler.resample(frame):
                    chunks.append(chunk.to_ndarray().reshape(chunk.samples, -1).mean(axis=1, dtype=np.float32))
        samples = np.concatenate(chunks)
        if not samples.size or not np.isfinite(samples).all():
            raise _MediaError("holds no usable sound. Export it again.")
        return samples


def resample_audio(samples: np.ndarray, source_rate: int, rate: int) -> np.ndarray:
    """Mono float32 samples at `rate`, through the resampler that `load_audio` uses."""
    if len(samples) > (MAX_SECONDS + 1) * source_rate:
        raise OmnisteerError(
            f"At sampling_rate={source_rate}, the audio exceeds the limit of {MAX_SECONDS // 60} minutes."
        )
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples)[None], format="flt", layout="mono")
    frame.sample_rate = source_rate
    resampler = av.AudioResampler(format="flt", rate=rate)
    chunks = [chunk.to_ndarray()[0] for chunk in (*resampler.resample(frame), *resampler.resample(None))]
    return np.concatenate(chunks or [np.zeros(1, np.float32)])


def load_video(
    source: Source,
    *,
    fps: float = 2.0,
    max_frames: int = 64,
    max_side: int = 1024,
    size: tuple[int, int] | None = None,
    choose: Callable[[dict[str, Any]], Sequence[int]] | None = None,
) -> tuple[np.ndarray, dict[str, Any]]:
    """Upright uint8 frames [T, H, W, 3], and the fields of transformers' `VideoMetadata`.

    Frames are spread over the whole video: `fps` a second, but `max_frames` at most. To follow a processor's own
    rule instead, pass `choose`, which turns the metadata into frame indices. Only the chosen frames are held, each
    scaled down to `max_side`, or resized to the upright (height, width) `size`. Frame i is what shows at
    i / metadata["fps"] seconds, even if the frame rate varies.
    """
    if fps <= 0 or max_frames < 1 or max_side < 1:
        raise OmnisteerError("fps, max_frames and max_side must be above zero.")
    with _open_file(source) as file:
        track = _scan_stream(file, "video")
        with _open_container(file) as container:
            stream = _find_stream(container, "video")
            stream.codec_context.thread_type = "AUTO"
            metadata: dict[str, Any] = {
                "total_num_frames": track.packets,
                "fps": track.packets / track.seconds,
                "duration": track.seconds,
                "width": stream.codec_context.width,
                "height": stream.codec_context.height,
                "video_backend": "pyav",
            }
            count = max(1, min(round(track.seconds * fps), max_frames, track.packets))
            selected = choose(dict(metadata)) if choose else np.arange(count) * track.packets // count
            indices = sorted(int(index) for index in selected)
            scale = min(1.0, max_side / max(stream.codec_context.width, stream.codec_context.height))
            width, height = (
                max(1, round(stream.codec_context.width * scale)),
                max(1, round(stream.codec_context.height * scale)),
            )
            timestamps = [track.start + (index + 0.5) / metadata["fps"] for index in indices]
            video: np.ndarray = np.empty(0, np.uint8)
            for index, frame in enumerate(_decode_frames_at(container, stream, track, timestamps)):
                quarter_turns = round(frame.rotation / 90)
                if size:
                    height, width = size[::-1] if quarter_turns % 2 else size
                pixels = np.rot90(frame.to_ndarray(format="rgb24", width=width, height=height), quarter_turns)
                if index == 0:  # Preallocated, since stacking a list would hold every frame twice.
                    video = np.empty((len(indices), *pixels.shape), np.uint8)
                video[index] = pixels
    return video, metadata | {"frames_indices": indices, "height": video.shape[1], "width": video.shape[2]}


def has_sound(source: Source) -> bool:
    """Whether a video or audio file has an audio track."""
    with _open_file(source) as file, _open_container(file) as container:
        return bool(container.streams.audio)


def check_media(media_type: str, source: Source) -> None:
    """Refuse an "image", "audio" or "video" that is missing, broken, cut short or too big, decoding little of it."""
    if media_type == "image":
        with _open_image(source) as image:
            image.draft(None, (1, 1))  # A JPEG is then decoded at an eighth of its size.
            image.load()
    elif media_type in ("audio", "video"):
        with _open_file(source) as file:
            _scan_stream(file, media_type)
    else:
        raise OmnisteerError(f"Unknown media type {media_type!r}. Use image, audio or video.")


class _MediaError(Exception):
    """The rest of a sentence that starts with the file's name."""


@contextmanager
def _open_file(source: Source) -> Iterator[BinaryIO]:
    """The source as a seekable file. Whatever goes wrong while it is open is reported under its name."""
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else getattr(source, "name", "The media data")
    try:
        if isinstance(source, bytes):
            yield io.BytesIO(source)
        elif not isinstance(source, str | os.PathLike):
            yield source if source.seekable() else io.BytesIO(source.read())
        elif "://" in name or name.startswith("data:"):
            name = name[:100]
            raise _MediaError("is a URL. Download it, and give the path of the file.")
        elif not Path(source).is_file():
            raise _MediaError("is not a file." if Path(source).exists() else "does not exist. Check the path.")
        else:
            with Path(source).open("rb") as file:
                yield file
    except _MediaError as error:
        raise OmnisteerError(f"{name} {error}") from None
    except OmnisteerError:
        raise
    except (av.FFmpegError, OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:  # Pillow raises most.
        cause = getattr(error, "strerror", None) or error
        raise OmnisteerError(f"{name} cannot be read ({cause}). Copy or export it again.") from error


@contextmanager
def _open_image(source: Source) -> Iterator[Image.Image]:
    size_message = f"has more than {MAX_PIXELS // 10**6} megapixels, which is the limit. Scale it down."
    with _open_file(source) as file:
        try:
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                image = Image.open(file, formats=_IMAGE_FORMATS)
        except Image.DecompressionBombError:
            raise _MediaError(size_message) from None
        except UnidentifiedImageError:
            raise _MediaError(
                f"is damaged or is not an image. Save it as one of {', '.join(_IMAGE_FORMATS)}."
            ) from None
        if image.width * image.height > MAX_PIXELS:
            raise _MediaError(size_message)
        yield image


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255, which gives white or black.
        values = np.asarray(image, dtype=np.float32)
        peak = values.max()
        white = 65535 if image.mode.startswith("I;16") or peak > 255 else 255 if peak > 1 else 1
        image = Image.fromarray((values * (255 / white)).clip(0, 255).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _open_container(file: BinaryIO) -> InputContainer:
    file.seek(0)
    try:
        return av.open(file, "r", container_options=_FFMPEG_OPTIONS)
    except (av.FFmpegError, OSError) as error:
        raise _MediaError(
            "is damaged, cut short, or no sound or video file. Export it as WAV, FLAC, MP3, M4A, Ogg, MP4 or WebM."
        ) from error


def _find_stream(container: InputContainer, media_type: str) -> Any:
    for stream in container.streams:
        if stream.type == media_type and not stream.disposition & av.stream.Disposition.attached_pic:
            if stream.codec_context is None:
                raise _MediaError(
                    f"has {media_type} in a codec that FFmpeg cannot decode. Export it in another format."
                )
            return stream
    raise _MediaError(
        "has no sound. Use a file with an audio track." if media_type == "audio" else "has no video track."
    )


@dataclass
class _Track:
    """What one stream's packets say about it. Times are in seconds."""

    start: float
    seconds: float
    packets: int
    keyframes: list[float]


def _scan_stream(file: BinaryIO, media_type: str) -> _Track:
    """Walk a stream's packets, decoding only the first. FFmpeg alone would take a cut file for a short one."""
    duration_message = f"lasts more than {MAX_SECONDS // 60} minutes, which is the limit. Cut it into shorter clips."
    with _open_container(file) as container:
        stream = _find_stream(container, media_type)
        if media_type == "video" and stream.codec_context.width * stream.codec_context.height > MAX_PIXELS:
            raise _MediaError(f"has frames of more than {MAX_PIXELS // 10**6} megapixels. Scale it down.")
        format_name = container.format.name.split(",")[0]
        declared = (container.duration or 0) / av.time_base if _has_reliable_duration(file, format_name) else 0.0
        if declared > MAX_SECONDS + 1:
            raise _MediaError(duration_message)
        start, end, container_end, packets, keyframes, decoded = np.inf, 0.0, 0.0, 0, [], False
        for packet in container.demux():
            stamp = packet.dts if packet.pts is None else packet.pts
            if not packet.size or stamp is None:
                continue
            begins, ends = float(stamp * packet.time_base), float((stamp + (packet.duration or 0)) * packet.time_base)
            container_end = max(container_end, ends)
            if packet.stream_index != stream.index:
                continue
            decoded = decoded or bool(packet.decode())
            if packet.is_corrupt and format_name == "mov":
                raise _MediaError("is cut short. Copy or export it again.")
            if not packet.is_discard:
                start, end, packets = min(start, begins), max(end, ends), packets + 1
                if media_type == "video" and packet.is_keyframe:
                    keyframes.append(begins)
            if end - start > MAX_SECONDS + 1:
                raise _MediaError(duration_message)
        if not packets or not (decoded or stream.decode(None)):
            raise _MediaError(f"holds no {media_type} data. Export it again.")
    if container_end < declared - max(0.25, 0.01 * declared):
        raise _MediaError(f"is cut short: it holds {container_end:.1f} s of {declared:.1f} s. Copy or export it again.")
    if _is_truncated(file, format_name):
        raise _MediaError("is cut short. Copy or export it again.")
    return _Track(start, max(end - start, 1e-3), packets, sorted(keyframes))


def _has_reliable_duration(file: BinaryIO, format_name: str) -> bool:
    """An MP3 does only if its first frame counts the others. Otherwise FFmpeg guesses from the bit rate."""
    if format_name != "mp3":
        return format_name in _RELIABLE_DURATION_FORMATS
    position = file.tell()  # FFmpeg is reading this file.
    file.seek(0)
    header = file.read(10)
    tag_size = sum(byte << 7 * index for index, byte in enumerate(reversed(header[6:])))
    file.seek(10 + tag_size if header.startswith(b"ID3") else 0)
    first_frame = file.read(64)
    file.seek(position)
    return any(mark in first_frame for mark in (b"Xing", b"Info", b"VBRI"))


def _is_truncated(file: BinaryIO, format_name: str) -> bool:
    """For the formats whose length FFmpeg takes from the file's size: does the framing promise more bytes?"""
    size = file.seek(0, os.SEEK_END)
    if format_name in ("wav", "avi"):
        file.seek(0)
        header = file.read(28)
        declared_size = int.from_bytes(header[20:28] if header.startswith(b"RF64") else header[4:8], "little")
        return size < declared_size < 0x7FFF0000  # Programs that write to a pipe put a huge number here.
    if format_name == "ogg":
        file.seek(max(0, size - 2**16))
        page = file.read().rpartition(b"OggS\0")[2]
        return len(page) < 22 or len(page) < 22 + page[21] + sum(page[22 : 22 + page[21]])
    return False


def _append_flush_frame(frames: Iterator[Any]) -> Iterator[Any]:
    yield from frames
    yield None  # Flushes a resampler.


def _decode_frames_at(
    container: InputContainer, stream: Any, track: _Track, timestamps: list[float]
) -> Iterator[av.VideoFrame]:
    """The frame displayed at each of the ascending timestamps."""
    seeks_exactly = container.format.name.startswith(("mov", "matroska"))
    frames = container.decode(stream)
    current_frame = next_frame = next(frames)
    for timestamp in timestamps:
        keyframe = track.keyframes[bisect_right(track.keyframes, timestamp) - 1] if track.keyframes else 0.0
        if seeks_exactly and next_frame is not None and next_frame.time + 1 < keyframe <= timestamp:
            container.seek(round(keyframe / stream.time_base), stream=stream)
            frames = container.decode(stream)
            next_frame = next(frames, None)
        while next_frame is not None and (next_frame.time or 0) <= timestamp:
            current_frame, next_frame = next_frame, next(frames, None)
        yield current_frame
