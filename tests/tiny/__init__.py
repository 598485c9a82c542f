"""Small random-weight models with their real classes and processors, built offline.

    tiny = build("gemma4")
    inputs = tiny.encode(make_user_turn(make_image(), make_audio(), make_evidence(), QUESTION))
    tiny.model.generate(**inputs, max_new_tokens=5)

Random weights prove arithmetic, never quality.
"""

from tests.tiny.content import (
    QUESTION,
    make_assistant_turn,
    make_audio,
    make_evidence,
    make_image,
    make_system_turn,
    make_text,
    make_user_turn,
    make_video,
)
from tests.tiny.families import HIDDEN
from tests.tiny.models import FAMILIES, LISTED, TOP_CLASSES, UNLISTED, Tiny, build, build_subspaces, build_uncached

__all__ = [
    "FAMILIES",
    "HIDDEN",
    "LISTED",
    "QUESTION",
    "TOP_CLASSES",
    "UNLISTED",
    "Tiny",
    "build",
    "build_subspaces",
    "build_uncached",
    "make_assistant_turn",
    "make_audio",
    "make_evidence",
    "make_image",
    "make_system_turn",
    "make_text",
    "make_user_turn",
    "make_video",
]
