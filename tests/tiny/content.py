"""Seeded parts and turns. A turn is a list of one message, so turns join with `+`."""

import numpy as np
from PIL import Image

ANIMALS = ("dog", "cat", "cow", "sheep", "pig", "frog")


def make_text(content_text):
    return {"type": "text", "text": content_text}


QUESTION = make_text("What animal is this? Answer in one word.")


def _generate_pixels(seed, frames):
    """Coloured tiles. Never square, since a square image makes a Phi-4 row depend on its batch."""
    rng = np.random.default_rng([1, seed])
    tiles = rng.integers(0, 110, (frames, 4 + seed % 2, 6 + seed % 3, 3)) + rng.integers(0, 146, 3)
    return np.kron(tiles, np.ones((1, 14, 14, 1))).astype(np.uint8)


def make_image(seed=0):
    return {"type": "image", "image": Image.fromarray(_generate_pixels(seed, 1)[0])}


def make_video(seed=0):
    return {"type": "video", "video": _generate_pixels(100 + seed, 4)}


def make_audio(seed=0):
    """A warbling note. At 16 kHz it lasts over a second and has an odd length in frames, as Qwen3 and Nemotron need
    for a row not to depend on its batch."""
    rng = np.random.default_rng([2, seed])
    steps = np.arange(16_800 + 3_200 * (seed % 3))
    pitch = rng.uniform(0.05, 1.0) * (1 + 0.3 * np.sin(steps / rng.uniform(500, 3000)))
    wave = 0.4 * np.sin(np.cumsum(pitch)) + 0.02 * rng.standard_normal(len(steps))
    wave[-800:] = 0  # Zero padding and reflection then give the same last frames.
    return {"type": "audio", "audio": wave.astype(np.float32)}


def make_evidence(seed=0):
    """Ends in a space, which joins the next word's token unless the template trims it."""
    return make_text(f"This is a {'small ' * (seed % 3)}{ANIMALS[seed % len(ANIMALS)]}. ") | {"evidence": True}


def make_user_turn(*parts):
    return [{"role": "user", "content": list(parts)}]


def make_assistant_turn(content_text):
    return [{"role": "assistant", "content": [make_text(content_text)]}]


def make_system_turn(content_text):
    return [{"role": "system", "content": [make_text(content_text)]}]
