"""The shipped labels, and the words that state them and ask for them."""

import random

from omnisteer.bench.synthesis import format_sentence

# Each label's emoji, by domain.
EMOJI = {
    "animal": {
        "cat": ("🐈", "🐱"),
        "cow": ("🐄", "🐮"),
        "crow": ("🐦\u200d⬛",),
        "dog": ("🐕", "🐶"),
        "duck": ("🦆",),
        "frog": ("🐸",),
        "horse": ("🐎", "🐴"),
        "pig": ("🐖", "🐷"),
        "rooster": ("🐓",),
        "sheep": ("🐑", "🐏"),
    },
    "environment": {
        "fire": ("🔥",),
        "rain": ("🌧", "☔"),
        "sea waves": ("🌊",),
        "snow": ("❄", "☃"),
        "thunderstorm": ("⛈", "🌩"),
        "wind": ("🌬",),
    },
    "music": {
        "drums": ("🥁",),
        "flute": ("🪈",),
        "guitar": ("🎸",),
        "piano": ("🎹",),
        "saxophone": ("🎷",),
        "trumpet": ("🎺",),
        "violin": ("🎻",),
    },
}

# The benchmark's sentences. Training leaves out every variant from `_TRAINED_VARIANTS` on.
BENCH_VARIANTS = (0, 1, 3)
_TRAINED_VARIANTS = 3
HELD_OUT_VARIANT = 3
_MORE_STATEMENTS = (
    "{label}.",
    "Tell me about the {label}, please.",
    "The {label} came up in our talk.",
    "Yesterday he wrote about the {label}.",
    "You cannot miss the {label} now.",
    "Well, that must be the {label} again.",
)

_QUESTIONS = {
    "animal": ("Which animal is it?", "What animal is this?", "What is the animal?", "Which animal is present?"),
    "environment": (
        "Which natural phenomenon is it?",
        "What is happening outside?",
        "What is the environment like?",
        "Which kind of weather or nature is it?",
        "What is going on in the surroundings?",
    ),
    "music": ("Which instrument is it?", "What instrument is this?", "Which musical instrument is being played?"),
}
_ANY_DOMAIN = ("What is it?", "What is this about?", "Which one is there?")
_ABOUT = {
    "image": ("What do you see?", "What is in the image?", "What does the picture show?"),
    "audio": ("What do you hear?", "What is in the audio?", "What is the sound?"),
    "text": ("What does the text say?", "What is the text about?"),
}
LONG_QUESTIONS = (
    "Describe it in detail.",
    "Tell me a short story about it.",
    "Explain what you know about it.",
    "Write two sentences about this.",
    "Why might someone find this interesting?",
)


def training_statement(label: str, domain: str, rng: random.Random) -> str:
    if rng.random() < 0.55:
        return format_sentence(label, domain, rng.randrange(_TRAINED_VARIANTS))
    return rng.choice(_MORE_STATEMENTS).format(label=label).capitalize()


def short_question(domain: str, modalities: list[str], rng: random.Random) -> str:
    """Ask for the label. A question names a modality only when the prompt has it."""
    draw = rng.random()
    if draw < 0.25:
        return rng.choice(_ABOUT[rng.choice(modalities)])
    return rng.choice(_QUESTIONS.get(domain, _ANY_DOMAIN) if draw < 0.9 else _ANY_DOMAIN)


def plain_question(domain: str) -> str:
    return f"{_QUESTIONS.get(domain, _ANY_DOMAIN)[0]} Answer with one word."
