"""Voices and instruments. No voice of the benchmark is trained on."""

import random
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import librosa
import mido
import numpy as np
from huggingface_hub import hf_hub_download
from piper import PiperVoice

from omnisteer.bench.synthesis import SAMPLING_RATE, Voice
from omnisteer.models.pocket.processing import WINDOW_SECONDS
from pocket_recipe.pictures import installed

FLUID, TIMGM = "FluidR3_GM.sf2", "TimGM6mb.sf2"
_DRUM_CHANNEL = 9
_DRUMS = (36, 38, 36, 38, 40, 41, 42, 43, 45, 46, 47, 48, 49, 51)
_SCALE = (0, 2, 4, 5, 7, 9, 11, 12)
_SLOT_SECONDS = 7  # A phrase, and time for its last note to die away.
_TICKS_PER_SECOND = 960  # At MIDI's default tempo and mido's default resolution.


@dataclass(frozen=True)
class NeuralVoice:
    """A Piper voice, by its path in the hub's rhasspy/piper-voices."""

    path: str

    def say(self, text: str) -> np.ndarray:
        chunks = list(_piper(self.path).synthesize(text))
        samples = np.concatenate([chunk.audio_float_array for chunk in chunks])
        return librosa.resample(samples, orig_sr=chunks[0].sample_rate, target_sr=SAMPLING_RATE)


@cache
def _piper(path: str) -> PiperVoice:
    return PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", path + end) for end in (".onnx", ".onnx.json")))


_ESPEAK_SPEAKERS = ("m1", "m2", "m3", "m4", "m5", "m7", "f1", "f2", "f3", "f5", "klatt", "Andy", "Annie", "linda")
_ESPEAK_ACCENTS = ("en-us", "en-gb", "en-gb-scotland", "en-029")
# One round of speakers for each label; a voice listed more often says more of the sentences.
TRAINING_VOICES: list[Voice | NeuralVoice] = [
    *(Voice("espeak-ng", f"{_ESPEAK_ACCENTS[n % 4]}+{name}") for n, name in enumerate(_ESPEAK_SPEAKERS)),
    *[Voice("flite", name) for name in ("kal16", "awb", "rms", "awb", "rms")] * 2,
    *[Voice("text2wave", name) for name in ("kal_diphone", "ked_diphone")],
    *[NeuralVoice("en/en_US/ljspeech/medium/en_US-ljspeech-medium")] * 6,
    *[NeuralVoice("en/en_GB/cori/high/en_GB-cori-high")] * 3,
]
BENCH_VOICES: list[Voice | NeuralVoice] = [
    NeuralVoice("en/en_US/john/medium/en_US-john-medium"),
    Voice("flite", "slt"),
    Voice("espeak-ng", "en-gb-x-rp+f4"),
]


@dataclass(frozen=True)
class Instrument:
    programs: tuple[int, ...]  # General MIDI, counted from 0.
    roots: tuple[int, int]  # The range of a phrase's lowest note.
    chords: bool = False
    drums: bool = False


INSTRUMENTS = {
    "drums": Instrument((0, 8, 16, 32), (0, 0), drums=True),
    "flute": Instrument((73,), (62, 79)),
    "guitar": Instrument((24, 25, 26, 27), (40, 62), chords=True),
    "piano": Instrument((0, 1), (40, 76), chords=True),
    "saxophone": Instrument((65, 66), (49, 65)),
    "trumpet": Instrument((56,), (55, 70)),
    "violin": Instrument((40,), (55, 76)),
}


def play(instruments: list[Instrument], soundfont: str, rng: random.Random, notes: tuple[int, int]) -> list[np.ndarray]:
    """Improvise one phrase on each instrument, with a number of notes in the range `notes`."""
    events = [
        (slot * _SLOT_SECONDS + time, message)
        for slot, instrument in enumerate(instruments)
        for time, message in _phrase(instrument, rng.randint(*notes), rng)
    ]
    track, now = mido.MidiTrack(), 0
    for time, message in sorted(events, key=lambda event: event[0]):
        tick = round(time * _TICKS_PER_SECOND)
        track.append(message.copy(time=tick - now))
        now = tick
    with tempfile.TemporaryDirectory() as folder:
        score, wave = Path(folder, "score.mid"), Path(folder, "sound.wav")
        mido.MidiFile(tracks=[track]).save(score)
        font = installed(Path("/usr/share/sounds"), soundfont)[0]
        command = ["fluidsynth", "-ni", "-r", str(2 * SAMPLING_RATE), "-O", "float", "-F", wave, font, score]
        subprocess.run(command, check=True, capture_output=True)
        samples = librosa.load(wave, sr=SAMPLING_RATE)[0]
    starts = range(0, len(instruments) * _SLOT_SECONDS * SAMPLING_RATE, _SLOT_SECONDS * SAMPLING_RATE)
    return [tidy(samples[start : start + WINDOW_SECONDS * SAMPLING_RATE]) for start in starts]


def _phrase(instrument: Instrument, notes: int, rng: random.Random) -> list[tuple[float, mido.Message]]:
    channel = _DRUM_CHANNEL if instrument.drums else 0
    events = [(0.0, mido.Message("program_change", channel=channel, program=rng.choice(instrument.programs)))]
    root, beat, time = rng.randint(*instrument.roots), min(rng.uniform(0.3, 1.2), 2.6 / notes), 0.05
    for _ in range(notes):
        if instrument.drums:
            pitches = rng.sample(_DRUMS, rng.randint(1, 2))
        else:
            pitch = root + rng.choice(_SCALE)
            pitches = [pitch, pitch + 4, pitch + 7] if instrument.chords and rng.random() < 0.35 else [pitch]
        length = beat * rng.choice((0.5, 1, 1, 1.5))
        for pitch in pitches:
            events.append((time, mido.Message("note_on", channel=channel, note=pitch, velocity=rng.randint(65, 120))))
            events.append((time + 0.95 * length, mido.Message("note_off", channel=channel, note=pitch)))
        time += length
    return [*events, (_SLOT_SECONDS - 0.1, mido.Message("control_change", channel=channel, control=120))]  # Silence.


def tidy(samples: np.ndarray) -> np.ndarray:
    """Cut the silence off both ends, and bring the peak to 0.8."""
    return 0.8 * librosa.util.normalize(librosa.effects.trim(samples, top_db=45)[0])


def perturb(samples: np.ndarray, rng: random.Random) -> np.ndarray:
    """Vary the pitch and pace, the start, the loudness and the hiss, so that none of them can stand for a label."""
    samples = librosa.resample(samples, orig_sr=SAMPLING_RATE, target_sr=round(SAMPLING_RATE * rng.uniform(0.88, 1.12)))
    samples = np.pad(samples, (rng.choice((0, rng.randrange(SAMPLING_RATE))), 0))
    hiss = np.random.default_rng(rng.getrandbits(32)).normal(size=len(samples)) * 10 ** rng.uniform(-5, -2)
    return ((samples + hiss) * rng.uniform(0.25, 1.1))[: WINDOW_SECONDS * SAMPLING_RATE].astype(np.float32)
