"""Makes each label's training material and runs the frozen encoders over it, once."""

import hashlib
import random
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import librosa
import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from omnisteer.bench.synthesis import SAMPLING_RATE, draw_card
from omnisteer.errors import OmnisteerError
from omnisteer.models.pocket.modeling import PocketForConditionalGeneration
from omnisteer.models.pocket.processing import PocketProcessor
from omnisteer.models.pocket.storage import Manifest
from pocket_recipe import pictures, sounds
from pocket_recipe.labels import EMOJI, training_statement

Tensors = dict[str, torch.Tensor]
_CARDS, _PICTURES, _PHRASES, _TAKES_OF_A_RECORDING = 4, 3, 30, 5


def cached(folder: Path, key: tuple, compute: Callable[[], Tensors]) -> Tensors:
    """Keep a result under its key. The key does not cover the recipe, so empty the folder after changing that."""
    path = folder / f"{key[0]}-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.safetensors"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        save_file({name: tensor.contiguous() for name, tensor in compute().items()}, path.with_suffix(".part"))
        path.with_suffix(".part").replace(path)
    return load_file(path)


def read_recording(path: Path) -> np.ndarray:
    try:
        samples = librosa.load(path, sr=SAMPLING_RATE)[0]
    except Exception as error:  # librosa passes on the errors of whichever decoder it tried.
        raise OmnisteerError(f"Cannot read {path} as sound. Convert it to WAV, FLAC or Ogg, or remove it.") from error
    if not samples.any():
        raise OmnisteerError(f"{path} is empty or silent. Remove it.")
    return samples


@dataclass
class Encoder:
    model: PocketForConditionalGeneration
    processor: PocketProcessor
    manifest: Manifest
    cache: Path

    def images(self, domain: str, label: str) -> Tensors:
        """The decoder's inputs for the label's "card"s and, where it has artwork, "picture"s: [n, tokens, hidden]."""

        def compute() -> Tensors:
            rng, fonts = random.Random(f"images {label}"), pictures.fonts(pictures.TRAINING_FONTS)
            forms: dict[str, list[Image.Image]] = {"card": []}
            with tempfile.TemporaryDirectory() as folder:
                for _ in range(_CARDS):
                    path, text = Path(folder, "card.png"), training_statement(label, domain, rng)
                    draw_card(text, path, rng.randrange(100), rng.choice(fonts))
                    forms["card"].append(Image.open(path).convert("RGB"))
            if glyphs := [glyph for e in EMOJI.get(domain, {}).get(label, ()) if (glyph := pictures.emojione(e))]:
                forms["picture"] = [pictures.stage(glyphs[n % len(glyphs)], rng) for n in range(_PICTURES)]
            return {form: self._see(images) for form, images in forms.items()}

        return cached(self.cache, ("images", self.manifest.backbone, self.manifest.image_side, domain, label), compute)

    def synthetic_sounds(self, domain: str, label: str) -> torch.Tensor:
        """Whisper's frames for the label spoken and, if it is an instrument, played: [n, frames, features]."""

        def compute() -> Tensors:
            rng = random.Random(f"sounds {label}")
            speech = [
                sounds.tidy(voice.synthesize(training_statement(label, domain, rng)))
                for voice in sounds.TRAINING_VOICES
            ]
            clips = speech * 2
            if instrument := sounds.INSTRUMENTS.get(label):
                for soundfont in (sounds.FLUID, sounds.TIMGM):
                    clips += sounds.play([instrument] * _PHRASES, soundfont, rng, notes=(1, 9))
            return {"frames": self._hear([sounds.perturb(clip, rng) for clip in clips])}

        return cached(self.cache, ("sounds", self.manifest.audio_encoder, domain, label), compute)["frames"]

    def recording(self, samples: np.ndarray) -> torch.Tensor:
        """Whisper's frames for a user's recording as it is, and for a few variations of it."""
        digest = hashlib.sha256(samples.tobytes()).hexdigest()

        def compute() -> Tensors:
            rng, window = random.Random(digest), self.processor.feature_extractor.n_samples
            clips = [samples]
            for _ in range(_TAKES_OF_A_RECORDING - 1):
                start = rng.randrange(len(samples))
                clips.append(sounds.perturb(np.roll(samples, -start)[:window], rng))
            return {"frames": self._hear(clips)}

        return cached(self.cache, ("recording", self.manifest.audio_encoder, digest), compute)["frames"]

    @torch.no_grad()
    def _see(self, images: list[Image.Image]) -> torch.Tensor:
        pixels = self.processor.image_processor(images, return_tensors="pt")["pixel_values"]
        return torch.stack(self.model.get_image_features(pixels).pooler_output).half()

    @torch.no_grad()
    def _hear(self, clips: list[np.ndarray]) -> torch.Tensor:
        windows = self.processor(audio=clips, return_tensors="pt")["input_features"]
        return torch.cat([self.model.get_audio_features(few).last_hidden_state for few in windows.split(8)]).half()
