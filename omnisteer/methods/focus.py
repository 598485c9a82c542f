"""The focus of a question: the modalities that it is about."""

from typing import Any

from omnisteer.errors import OmnisteerError
from omnisteer.modalities import MODALITIES, MODALITY_OF, Evidence


def format_focus(focus: Evidence) -> str:
    """`focus` as text that `parse_focus` reads."""
    return "+".join(name for name in MODALITIES if name in focus)


def parse_focus(focus: Any) -> Evidence | None:
    """The modalities of a user's `focus`: a name, a collection of names, "all", or None to infer them."""
    if focus is None:
        return None
    names = MODALITIES if focus == "all" else focus.split("+") if isinstance(focus, str) else focus
    if isinstance(names, list | tuple | set | frozenset) and all(isinstance(name, str) for name in names):
        modalities = frozenset(MODALITY_OF.get(name, name) for name in names)
        if modalities and modalities <= set(MODALITIES):
            return modalities
    raise OmnisteerError(f"focus must be one or more of {', '.join(MODALITIES)}, or 'all', not {focus!r:.80}.")
