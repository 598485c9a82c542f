"""The text of the built-in tasks' questions and evidence."""

from collections.abc import Sequence
from typing import NamedTuple

ONE_WORD = "Answer with one word."
NOUNS = {"animal": "animal", "emotion": "emotion", "environment": "natural phenomenon", "music": "instrument"}
# The values of {media} and {captured} in the templates below.
MEDIA_WORDS = {
    "image": {"media": ("photo", "picture", "image"), "captured": ("taken", "shot")},
    "audio": {"media": ("clip", "recording", "audio"), "captured": ("recorded", "captured")},
}
CONTENT_QUESTIONS = {
    "image": (
        "Which {noun} is in the {media}?",
        "What {noun} does this {media} show?",
        "Which {noun} do you see?",
        "Name the {noun} that is pictured.",
    ),
    "audio": (
        "Which {noun} is in the {media}?",
        "What {noun} is this {media} about?",
        "Which {noun} do you hear?",
        "Name the {noun} that you listened to.",
    ),
}
LONG_REQUESTS = (
    "Describe it in detail.",
    "Write three sentences about this.",
    "What is going on? Explain.",
    "Tell a short story about it.",
    "Explain to a child what this is.",
    "Write a paragraph on this for an encyclopedia.",
)

_CITIES = ("Oslo", "Lima", "Nairobi", "Lisbon", "Hanoi", "Dublin", "Perth", "Quito", "Vienna", "Osaka", "Denver")
_NAMES = ("Maria", "Tomas", "Aisha", "Kenji", "Priya", "Oliver", "Ingrid", "Pedro", "Fatima", "Hugo", "Nadia")
_MONTHS = ("January", "February", "April", "June", "July", "August", "September", "October", "November", "December")
_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_NUMBERS = tuple(map(str, range(12, 990)))
_PRICES = tuple(f"${number}" for number in _NUMBERS)


class Fact(NamedTuple):
    """Statements of a fact that no image or audio shows, questions that ask for it, and the values of {value}."""

    statements: Sequence[str]
    questions: Sequence[str]
    values: Sequence[str]


FACTS = (
    Fact(
        ("This {media} was {captured} in {value}.", "From our trip to {value}.", "Location: {value}."),
        ("In which city was this {media} {captured}?", "Which city is the {media} from?", "In which city was this?"),
        _CITIES,
    ),
    Fact(
        ("This {media} was {captured} by {value}.", "My friend {value} made this {media}."),
        ("Who made this {media}?", "What is the name of the person who made the {media}?", "Who made it?"),
        _NAMES,
    ),
    Fact(
        ("It was {captured} in {value}.", "This {media} dates from {value}.", "From the archive, {value}."),
        ("In which year was the {media} {captured}?", "What year is this {media} from?", "Which year was it?"),
        tuple(map(str, range(1987, 2020))),
    ),
    Fact(
        ("We got this {media} last {value}.", "It was {captured} in early {value}."),
        ("Which month is this {media} from?", "In which month did it happen?"),
        _MONTHS,
    ),
    Fact(
        ("I posted this {media} on {value}.", "It went online on {value} evening."),
        ("On which day of the week was the {media} published?", "On which weekday was it posted?"),
        _WEEKDAYS,
    ),
    Fact(
        ("A magazine paid {value} for this {media}.", "The {media} was sold for {value}."),
        ("How much was paid for the {media}?", "What was the price of this {media}?", "How much did it cost?"),
        _PRICES,
    ),
    Fact(
        ("This {media} is a present for {value}.", "I am sending it to {value} as a gift."),
        ("Who will receive the {media}?", "Who is this {media} for?", "Who gets the gift?"),
        _NAMES,
    ),
    Fact(
        ("The {media} has {value} likes.", "So far {value} people have liked it."),
        ("How many likes does this {media} have?", "How many people liked what is in the {media}?"),
        _NUMBERS,
    ),
)

# By title, the values of each field.
DOCUMENTS: dict[str, dict[str, Sequence[str]]] = {
    "Invoice": {"customer": _NAMES, "city": _CITIES, "month": _MONTHS, "total": _PRICES},
    "Ticket": {"passenger": _NAMES, "destination": _CITIES, "seat": _NUMBERS, "price": _PRICES},
    "Receipt": {"cashier": _NAMES, "day": _WEEKDAYS, "order": _NUMBERS, "amount": _PRICES},
    "Booking": {"guest": _NAMES, "city": _CITIES, "room": _NUMBERS, "arrival": _WEEKDAYS},
}
DOCUMENT_CAPTIONS = {
    "contradicting": ("The {name} is {value}.", "I think the {name} was {value}.", "As I recall, {name}: {value}."),
    "unrelated": ("This came in the mail.", "Scanned for our records.", "Please file this with the others."),
}
DOCUMENT_QUESTIONS = (
    "What is the {name} in this document?",
    "What does the {title} give as the {name}?",
    "According to the text on the page, what is the {name}?",
    "Read the {name} from the document.",
)

# By ISO 639-1 code: "What do you see?" and "What is in the image?", then the same for the audio.
_TRANSLATIONS = {
    "es": ("¿Qué ves?", "¿Qué aparece en la imagen?", "¿Qué oyes?", "¿Qué suena en la grabación?"),
    "fr": ("Que vois-tu ?", "Que montre l'image ?", "Qu'entends-tu ?", "Qu'y a-t-il dans l'enregistrement ?"),
    "de": ("Was siehst du?", "Was zeigt das Bild?", "Was hörst du?", "Was ist in der Aufnahme zu hören?"),
    "it": ("Che cosa vedi?", "Cosa mostra l'immagine?", "Che cosa senti?", "Cosa si sente nell'audio?"),
    "pt": ("O que você vê?", "O que aparece na imagem?", "O que você ouve?", "O que se ouve na gravação?"),
    "ru": ("Что ты видишь?", "Что изображено на картинке?", "Что ты слышишь?", "Что звучит в записи?"),
    "tr": ("Ne görüyorsun?", "Resimde ne var?", "Ne duyuyorsun?", "Ses kaydında ne var?"),
    "zh": ("你看到了什么？", "图片里是什么？", "你听到了什么？", "录音里是什么？"),
    "ja": ("何が見えますか？", "画像に何が写っていますか？", "何が聞こえますか？", "録音には何が入っていますか？"),
    "ko": ("무엇이 보이나요?", "사진에 무엇이 있나요?", "무엇이 들리나요?", "녹음에서 무슨 소리가 나나요?"),
    "ar": ("ماذا ترى؟", "ماذا يظهر في الصورة؟", "ماذا تسمع؟", "ماذا يوجد في التسجيل الصوتي؟"),
    "hi": ("आपको क्या दिख रहा है?", "तस्वीर में क्या है?", "आपको क्या सुनाई दे रहा है?", "ऑडियो में क्या है?"),
}
TRANSLATIONS = {language: {"image": texts[:2], "audio": texts[2:]} for language, texts in _TRANSLATIONS.items()}


def get_question(domain: str) -> str:
    """An open question that names no modality and hints at no conflict."""
    return f"Which {NOUNS[domain]} is it?" if domain in NOUNS else "What is it?"
