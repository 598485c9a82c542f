"""Creates documents and empty inputs in the media cache. A file's content depends on the arguments alone."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import soundfile
from PIL import Image, ImageDraw, ImageFont

from omnisteer.bench.sources.files import cache_media_file

EMPTY_INPUTS: dict[str, Literal["image", "audio"]] = {
    "silence": "audio",
    "audio noise": "audio",
    "blank image": "image",
    "image noise": "image",
}
_IMAGE_SIZE = 384
_SAMPLING_RATE = 16_000


def create_document(title: str, lines: Sequence[str], tint: float) -> str:
    """Return the path of an image of `title` above `lines`. `tint`, from 0 to 1, shifts the background color."""

    def draw_document(path: Path) -> None:
        image = Image.new("RGB", (_IMAGE_SIZE, _IMAGE_SIZE), (255, 255 - int(8 * tint), 255 - int(997 * tint) % 24))
        canvas = ImageDraw.Draw(image)
        canvas.text((28, 32), title.upper(), "black", ImageFont.load_default(38))
        canvas.line((28, 88, _IMAGE_SIZE - 28, 88), "black", 2)
        canvas.multiline_text((28, 116), "\n".join(lines), "black", ImageFont.load_default(30), spacing=30)
        image.save(path)

    return _create_cached(f"{title} {lines} {tint}", "png", draw_document)


def create_empty_input(name: str, index: int) -> str:
    """Return the path of a file of the type `name`, a key of `EMPTY_INPUTS`.

    Each `index` gives other bytes, so that a shared file does not link the halves of a split.
    """
    random = np.random.RandomState(index)  # Its stream is the same in every NumPy release.

    def write_audio(path: Path) -> None:
        frame_count = _SAMPLING_RATE + index * 7919 % (3 * _SAMPLING_RATE)
        soundfile.write(path, random.normal(0, 0.05 * (name != "silence"), frame_count), _SAMPLING_RATE)

    def write_image(path: Path) -> None:
        shape = _IMAGE_SIZE, _IMAGE_SIZE, 3
        color = random.choice([0, 120, 240]) + np.array(np.unravel_index(index % 16**3, (16,) * 3))
        pixels = np.full(shape, color) if name == "blank image" else random.randint(0, 256, shape)
        Image.fromarray(pixels.astype(np.uint8)).save(path)

    suffix, write = ("wav", write_audio) if EMPTY_INPUTS[name] == "audio" else ("png", write_image)
    return _create_cached(f"{name} {index}", suffix, write)


def _create_cached(description: str, suffix: str, write: Callable[[Path], None]) -> str:
    key = hashlib.sha256(Path(__file__).read_bytes() + description.encode()).hexdigest()[:32]
    return str(cache_media_file(f"generated/{key}.{suffix}", write))
