"""Rebuild the bundled benchmark's media and the calibration anchors. docs/pocket.md lists what this needs."""

import random
import shutil
from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np
import soundfile
from PIL import Image
from pocket_recipe import anchors, pictures, sounds
from pocket_recipe.labels import BENCH_VARIANTS, EMOJI
from rich.progress import track

from omnisteer.bench.synthesis import SAMPLING_RATE, draw_card, format_sentence
from omnisteer.errors import OmnisteerError

ASSETS = Path(__file__).parents[1] / "omnisteer" / "assets"
_PICTURES, _PHRASES = 2, 3
_ANCHORS, _ANCHOR_CARDS = 160, 40


def build_label(folder: Path, domain: str, label: str, turn: int) -> None:
    """`turn` rotates the fonts and voices, so that none of them is tied to one sentence."""
    rng, fonts, emoji = random.Random(f"bench {label}"), pictures.fonts(pictures.BENCH_FONTS), EMOJI[domain][label]
    for n, path in zip(range(_PICTURES), _numbered(folder / "image", "webp"), strict=False):
        pictures.stage(pictures.noto(emoji[n % len(emoji)]), rng).save(path, quality=85)
    cards, speeches = _numbered(folder / "card", "png"), _numbered(folder / "speech", "ogg")
    for n, variant in enumerate(BENCH_VARIANTS, start=turn):
        text = format_sentence(label, domain, variant)
        _save_card(text, next(cards), rng.randrange(100), fonts[n % len(fonts)])
        _save_sound(sounds.BENCH_VOICES[n % len(sounds.BENCH_VOICES)].synthesize(text), next(speeches))
    if instrument := sounds.INSTRUMENTS.get(label):
        phrases = sounds.play([instrument] * _PHRASES, sounds.FLUID, rng, notes=(5, 9))
        for phrase, path in zip(phrases, _numbered(folder / "audio", "ogg"), strict=False):
            _save_sound(phrase, path)


def build_anchors(folder: Path) -> None:
    rng = random.Random("anchors")
    texts = iter(anchors.sentences(2 * _ANCHORS + _ANCHOR_CARDS, rng))
    # Shuffled, so that a prefix of the files is as varied as the whole.
    fonts, order = pictures.fonts(pictures.TRAINING_FONTS), rng.sample(range(_ANCHORS), _ANCHORS)
    emoji = rng.sample(anchors.EMOJI, _ANCHORS)
    for n, path in zip(order, _numbered(folder / "vision", "webp"), strict=False):
        if n < _ANCHOR_CARDS:
            _save_card(next(texts), path.with_suffix(".png"), n, rng.choice(fonts))
        else:
            pictures.stage(pictures.noto(emoji[n]), rng).save(path, quality=60)
    phrases = sounds.play(anchors.INSTRUMENTS, sounds.FLUID, rng, notes=(3, 6))
    for n, path in zip(track(order, "Anchors"), _numbered(folder / "audio", "ogg"), strict=False):
        if n < len(phrases):
            _save_sound(phrases[n][: 3 * SAMPLING_RATE], path, compression=1.0)
        else:
            _save_sound(rng.choice(sounds.TRAINING_VOICES).synthesize(next(texts)), path, compression=1.0)
    (folder / "text.txt").write_text("".join(f"{next(texts)}\n" for _ in range(_ANCHORS)), encoding="utf-8")


def _numbered(folder: Path, suffix: str) -> Iterator[Path]:
    folder.mkdir(parents=True)
    return (folder / f"{n:03}.{suffix}" for n in range(1000))


def _save_card(text: str, path: Path, variant: int, font: Path) -> None:
    draw_card(text, path, variant, font)
    Image.open(path).quantize(8).save(path, optimize=True)


def _save_sound(samples: np.ndarray, path: Path, compression: float = 0.8) -> None:
    soundfile.write(path, sounds.tidy(samples), SAMPLING_RATE, compression_level=compression)


@click.command(help=__doc__)
def main() -> None:
    for name in ("bench", "anchors"):
        shutil.rmtree(ASSETS / name, ignore_errors=True)
    labels = [(domain, label) for domain in EMOJI for label in EMOJI[domain]]
    try:
        for turn, (domain, label) in enumerate(track(labels, "Benchmark")):
            build_label(ASSETS / "bench" / domain / label.replace(" ", "_"), domain, label, turn)
        build_anchors(ASSETS / "anchors")
    except OmnisteerError as error:
        raise click.ClickException(str(error)) from error


if __name__ == "__main__":
    main()
