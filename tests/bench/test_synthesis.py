import shutil

import numpy as np
import pytest
import soundfile
from PIL import Image

from omnisteer.bench.synthesis import CARD_SIDE, Voice, draw_card, format_sentence, synthesize_speech
from omnisteer.errors import OmnisteerError

needs_engine = pytest.mark.skipif(not (shutil.which("espeak-ng") or shutil.which("flite")), reason="no speech engine")


@pytest.mark.parametrize(
    ("label", "domain", "variant", "expected"),
    [
        ("dog", "animal", 0, "This is a dog."),
        ("owl", "Animal", 1, "There is an owl here."),
        ("walrus", "animal", 0, "This is a walrus."),
        ("crickets", "animal", 2, "The animals are crickets."),
        ("rain", "environment", 0, "This is rain."),
        ("thunderstorm", "environment", 1, "There is a thunderstorm outside."),
        ("sea_waves", "environment", 1, "There are sea waves outside."),
        ("drums", "music", 0, "These are drums."),
        ("drums", "music", 2, "The instrument is the drums."),
        ("ukulele", "music", 0, "This is a ukulele."),
        ("anger", "emotion", 0, "The emotion is anger."),
        ("{a}", "vehicle", 3, "The subject is {a}."),
    ],
)
def test_sentences_are_grammatical(label, domain, variant, expected):
    assert format_sentence(label, domain, variant) == expected


@pytest.mark.parametrize("text", ["This is a dog.", "There is a hippopotamus wallowing here, " * 3])
def test_cards_differ_and_keep_their_text_inside_the_edges(tmp_path, text):
    cards = set()
    for variant in range(4):
        draw_card(text, tmp_path / "card.png", variant)
        pixels = np.asarray(Image.open(tmp_path / "card.png"))
        inked = np.argwhere((pixels != pixels[0, 0]).any(-1))
        assert len(inked) > 1000 and inked.min() > 8 and inked.max() < CARD_SIDE - 8
        cards.add(pixels.tobytes())
    assert len(cards) == 4


@pytest.mark.parametrize(("text", "message"), [("This is a 犬.", "cannot draw '犬'"), ("w" * 80, "does not fit")])
def test_an_unreadable_card_is_refused(tmp_path, text, message):
    with pytest.raises(OmnisteerError, match=message):
        draw_card(text, tmp_path / "card.png", 0)


@needs_engine
def test_voices_differ_and_a_leading_dash_is_text(tmp_path):
    clips = set()
    for variant in range(3):
        synthesize_speech("--help this dog.", tmp_path / "speech.wav", variant)
        samples, rate = soundfile.read(tmp_path / "speech.wav")
        assert rate == 16_000 and 0.5 < len(samples) / rate < 5 and np.abs(samples).max() > 0.05
        clips.add(samples.tobytes())
    assert len(clips) == 3


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="no espeak-ng")
def test_a_missing_voice_is_named():
    with pytest.raises(OmnisteerError, match="voice zzzz"):
        Voice("espeak-ng", "zzzz").synthesize("Hello.")


def test_no_engine_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(OmnisteerError, match="Install espeak-ng or flite"):
        synthesize_speech("This is a dog.", tmp_path / "speech.wav", 0)
