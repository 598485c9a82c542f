"""Shrinks media to data: URLs that a page can hold."""

import base64
import io

import soundfile
from PIL import Image

from omnisteer.inputs import media

SIDE = 240
SECONDS = 10
FRAMES = 4
_SAMPLE_RATE = 16_000


def encode_image(path: str) -> dict[str, str]:
    return {"image": _encode_webp(media.load_image(path))}


def encode_audio(path: str) -> dict[str, str]:
    """MP3, which every browser plays."""
    samples = media.load_audio(path, _SAMPLE_RATE)
    file = io.BytesIO()
    excerpt = samples[: SECONDS * _SAMPLE_RATE].clip(-1, 1)
    soundfile.write(file, excerpt, _SAMPLE_RATE, format="MP3", bitrate_mode="CONSTANT", compression_level=0.85)
    truncation_note = (
        {"note": f"The first {SECONDS} s of {len(samples) / _SAMPLE_RATE:.0f} s"} if len(excerpt) < len(samples) else {}
    )
    return {"audio": _build_data_url("audio/mpeg", file), **truncation_note}


def encode_video(path: str) -> dict[str, str]:
    """A video as a few frames, two abreast."""
    frames, _ = media.load_video(path, fps=1000, max_frames=FRAMES, max_side=SIDE // 2)
    height, width = frames.shape[1:3]
    contact_sheet = Image.new("RGB", (2 * width, (len(frames) + 1) // 2 * height))
    for index, frame in enumerate(frames):
        contact_sheet.paste(Image.fromarray(frame), (index % 2 * width, index // 2 * height))
    return {"image": _encode_webp(contact_sheet), "note": "Stills from the video"}


def _encode_webp(image: Image.Image) -> str:
    image.thumbnail((SIDE, SIDE))
    file = io.BytesIO()
    image.save(file, "WEBP", quality=70)
    return _build_data_url("image/webp", file)


def _build_data_url(mime_type: str, file: io.BytesIO) -> str:
    return f"data:{mime_type};base64,{base64.b64encode(file.getvalue()).decode()}"
