"""Turns a label into its propositional forms: a sentence, a card that shows it and a voice that says it."""

import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import librosa
import numpy as np
import soundfile
from PIL import Image, ImageDraw, ImageFont

from omnisteer.errors import OmnisteerError

SAMPLING_RATE = 16_000
CARD_SIDE = 384
_MARGIN = 24

# {a} is the label with its indefinite article, if it takes one; {be} agrees with it in number.
_TEMPLATES = {
    "animal": ("This is {a}.", "There {be} {a} here.", "The animal is {a}.", "It is {a}.", "I found {a} today."),
    "emotion": ("The emotion is {label}.", "The feeling here is {label}.", "The mood is {label}."),
    "environment": ("This is {a}.", "There {be} {a} outside.", "Outside there {be} {a}.", "We noticed {a} today."),
    "music": ("This is {a}.", "Someone is playing the {label}.", "The instrument is {a}.", "She plays the {label}."),
}
_NEUTRAL_TEMPLATES = ("The subject is {label}.", "The topic here is {label}.", "The keyword is {label}.")
# Most labels of weather and surroundings are mass nouns ("rain", "traffic"), so the countable ones are listed.
_COUNTABLE_SURROUNDINGS = (
    "storm", "tornado", "hurricane", "blizzard", "flood", "river", "stream", "waterfall", "forest", "beach", "desert",
    "mountain", "volcano", "earthquake", "avalanche", "city", "street", "crowd", "lake", "ocean", "sea", "wave",
)  # fmt: skip
_PALETTES = (  # Background and foreground.
    ("#ffffff", "#000000"),
    ("#fdf3d8", "#3b2a14"),
    ("#1c2533", "#ffffff"),
    ("#e2eefb", "#12305c"),
    ("#e9e9e9", "#202020"),
    ("#e4f4e0", "#173d17"),
    ("#000000", "#ffe680"),
)


@dataclass(frozen=True)
class Voice:
    """A voice of a command-line speech engine: "flite", "espeak-ng" or Festival's "text2wave"."""

    engine: str
    name: str

    def synthesize(self, text: str) -> np.ndarray:
        """Return the speech as mono samples at `SAMPLING_RATE`."""
        with tempfile.TemporaryDirectory() as directory:
            # The text goes through a file, so that none of it can be taken for an option.
            script, wave = Path(directory, "text.txt"), Path(directory, "speech.wav")
            script.write_text(text + "\n", encoding="utf-8")
            arguments: dict[str, list[str | Path]] = {
                "flite": ["-voice", self.name, "-f", script, "-o", wave],
                "espeak-ng": ["-v", self.name, "-f", script, "-w", wave],
                "text2wave": ["-eval", f"(voice_{self.name})", script, "-o", wave],
            }
            process = subprocess.run([self.engine, *arguments[self.engine]], capture_output=True, text=True)
            if process.returncode or not wave.exists():
                raise OmnisteerError(
                    f"{self.engine} could not synthesize {text!r} in the voice {self.name}: {process.stderr.strip()} "
                    "Check that the voice is installed."
                )
            return librosa.load(wave, sr=SAMPLING_RATE)[0]


_VOICES = (
    Voice("flite", "slt"),
    Voice("espeak-ng", "en-us+m3"),
    Voice("flite", "rms"),
    Voice("espeak-ng", "en-gb+f3"),
    Voice("flite", "awb"),
    Voice("espeak-ng", "en-us+f2"),
)


def format_sentence(label: str, domain: str, variant: int) -> str:
    """State `label` in one of its domain's sentences. Variants wrap around, and 0 is the plainest."""
    label, domain = label.replace("_", " "), domain.lower()
    templates = _TEMPLATES.get(domain, _NEUTRAL_TEMPLATES)
    template = templates[variant % len(templates)]
    word = label.lower()
    plural = word.endswith("s") and not word.endswith(("ss", "us", "is", "rhinoceros"))
    if plural:
        template = template.replace("This is", "These are").replace("It is", "They are")
        template = template.replace("The animal is", "The animals are").replace("is {a}", "is the {label}")
    if plural or (domain == "environment" and not word.endswith(_COUNTABLE_SURROUNDINGS)):
        article = ""
    else:
        article = "an " if word.startswith(tuple("aeiou")) and not word.startswith(("uk", "uni", "eu", "ewe")) else "a "
    return template.format(label=label, a=article + label, be="are" if plural else "is")


def draw_card(text: str, path: Path, variant: int, font: Path | None = None) -> None:
    """Save a square image of `text`. The variant picks the colors and the size; the font defaults to Pillow's."""
    background, foreground = _PALETTES[variant % len(_PALETTES)]
    card = Image.new("RGB", (CARD_SIDE, CARD_SIDE), background)
    draw, max_extent = ImageDraw.Draw(card), CARD_SIDE - 2 * _MARGIN
    for size in range(64 - 6 * (variant % 3), 15, -4):
        loaded_font = ImageFont.truetype(font, size) if font else ImageFont.load_default(size)
        lines = _wrap_text(text, loaded_font, max_extent)
        left, top, right, bottom = draw.multiline_textbbox((0, 0), lines, loaded_font, spacing=size // 4)
        if max(right - left, bottom - top) <= max_extent:
            break
    else:
        raise OmnisteerError(f"{text[:60]!r} does not fit on a card. Use a shorter label.")
    blank = bytes(loaded_font.getmask("\U0010ffff"))
    if missing := [letter for letter in text if not letter.isspace() and bytes(loaded_font.getmask(letter)) == blank]:
        raise OmnisteerError(f"The card's font cannot draw {missing[0]!r} in {text!r}. Spell the label in ASCII.")
    center = (CARD_SIDE / 2, CARD_SIDE / 2)
    draw.multiline_text(center, lines, foreground, loaded_font, anchor="mm", spacing=size // 4, align="center")
    card.save(path)


def synthesize_speech(text: str, path: Path, variant: int) -> None:
    """Save `text` as 16 kHz speech, in the format of the path's suffix. The variant picks an installed voice."""
    voices = [voice for voice in _VOICES if shutil.which(voice.engine)]
    if not voices:
        raise OmnisteerError(
            "No speech engine was found. Install espeak-ng or flite, for example with "
            "`apt install espeak-ng` or `brew install espeak-ng`."
        )
    soundfile.write(path, voices[variant % len(voices)].synthesize(text), SAMPLING_RATE)


def _wrap_text(text: str, loaded_font: ImageFont.FreeTypeFont | ImageFont.ImageFont, width: int) -> str:
    lines: list[str] = []
    for word in text.split():
        if lines and loaded_font.getlength(f"{lines[-1]} {word}") <= width:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return "\n".join(lines)
