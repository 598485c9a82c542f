"""Replaces a library's methods on one instance."""

from typing import Any

from omnisteer.errors import UnsupportedError


def override_attributes(instance: Any, **replacements: Any) -> None:
    """Set `replacements` on `instance`. Raises if one replaces nothing, since the library would then never call it."""
    for name in replacements:
        if not hasattr(instance, name):
            raise UnsupportedError(
                f"{type(instance).__name__} has no attribute {name!r}, which omnisteer overrides. Install the library "
                "versions that omnisteer requires."
            )
    vars(instance).update(replacements)
