"""Writes small sound and video files whose content is known."""

import struct
from fractions import Fraction

import av
import numpy as np
import soundfile


def synthesize_tone(seconds, rate, hertz=440.0):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def _add_sound(container, stream, samples, rate, layout):
    channels = av.AudioLayout(layout).nb_channels
    for start in range(0, len(samples), 4096):
        chunk = np.repeat(samples[start : start + 4096], channels)[None]
        frame = av.AudioFrame.from_ndarray(chunk, format="flt", layout=layout)
        frame.sample_rate, frame.pts, frame.time_base = rate, start, Fraction(1, rate)
        container.mux(stream.encode(frame))
    container.mux(stream.encode(None))


def write_sound(path, seconds=1.0, rate=16000, codec="pcm_s16le", layout="mono", hertz=440.0, options=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    if codec == "libmp3lame" and not options:  # PyAV's encoder fails on stereo clips of some lengths.
        soundfile.write(
            path, np.tile(synthesize_tone(seconds, rate, hertz)[:, None], av.AudioLayout(layout).nb_channels), rate
        )
        return path
    with av.open(str(path), "w", options=options or {}) as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        _add_sound(container, stream, synthesize_tone(seconds, rate, hertz), rate, layout)
    return path


def write_video(path, frames=20, fps=10, sound=True, codec="libx264", size=(64, 48), options=None, rotation=0):
    """Frame i is grey at level 12 * (i % 20), with a white top left corner."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=options or {}) as container:
        video = container.add_stream(codec, rate=fps)
        video.codec_context.width, video.codec_context.height, video.codec_context.gop_size = *size, 12
        audio = container.add_stream("aac", rate=16000, layout="mono") if sound else None
        for index in range(frames):
            frame_image = np.full((size[1], size[0], 3), 12 * (index % 20), np.uint8)
            frame_image[:16, :16] = 255
            container.mux(video.encode(av.VideoFrame.from_ndarray(frame_image, format="rgb24")))
        container.mux(video.encode(None))
        if audio:
            _add_sound(container, audio, synthesize_tone(frames / fps, 16000), 16000, "mono")
    if rotation:  # Into the MP4 track header's matrix, which PyAV 15 cannot write.
        data = bytearray(path.read_bytes())
        cos, sin = (round(65536 * side(np.radians(rotation))) for side in (np.cos, np.sin))
        struct.pack_into(">5i", data, data.index(b"tkhd") + 44, cos, -sin, 0, sin, cos)
        path.write_bytes(data)
    return path
