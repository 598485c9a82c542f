"""The methods by name: the built-in ones, those of `register_method`, and those of installed packages."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import MISSING, dataclass, fields, replace
from functools import cache
from importlib.metadata import entry_points
from typing import Any, dataclass_transform

from omnisteer.errors import OmnisteerError
from omnisteer.methods.base import Method

ENTRY_POINT_GROUP = "omnisteer.methods"
MODES: dict[str, type[Method]] = {}
_presets: dict[str, Method] = {}


@dataclass_transform(kw_only_default=True, frozen_default=True)
def register_method[M: Method](cls: type[M]) -> type[M]:
    """Make a subclass of `Method` a mode, which `wrap`, `evaluate` and `--mode` accept by name.

    The annotated attributes of `cls` become its options, as in a frozen keyword-only dataclass. Its name is the class
    attribute `name`, or else the class name in snake case. Registering it again from the same module replaces it.
    """
    if not (isinstance(cls, type) and issubclass(cls, Method)):
        raise OmnisteerError(f"register_method decorates a subclass of omnisteer.methods.Method, not {cls!r:.80}.")
    if not (isinstance(cls.name, str) and re.fullmatch(r"\w[\w.-]*", cls.name)):
        raise OmnisteerError(f"{cls.__name__}.name must hold only letters, digits, _, . and -, not {cls.name!r:.80}.")
    check_name_conflict(cls)
    if (registered := MODES.get(cls.name, cls)).__module__ != cls.__module__:
        raise OmnisteerError(
            f"{registered.__module__} has already registered the mode {cls.name!r}. Set another {cls.__name__}.name."
        )
    if not vars(cls).keys() & {"__dataclass_fields__", "__init__"}:
        cls = dataclass(frozen=True, kw_only=True)(cls)
    MODES[cls.name] = cls
    return cls


@contextmanager
def register_preset(name: str, method: Method) -> Iterator[None]:
    """Within the block, the mode `name` is the instance `method`, with its options as the defaults."""
    if name in MODES:
        raise OmnisteerError(f"The mode {name!r} is already registered. Set another {MODES[name].__name__}.name.")
    MODES[name], _presets[name] = type(method), method
    try:
        yield
    finally:
        del MODES[name], _presets[name]


def is_preset(mode: str) -> bool:
    return mode in _presets


def is_builtin(cls: type[Method]) -> bool:
    return cls.__module__.startswith("omnisteer.")


def check_name_conflict(cls: type[Method]) -> None:
    """Raise if a user's class has the name of a built-in mode."""
    if not is_builtin(cls) and is_builtin(MODES.get(cls.name, cls)):
        raise OmnisteerError(f"{cls.name!r} is the name of a built-in mode. Set another {cls.__name__}.name.")


@cache
def load_entry_points() -> None:
    """Register the methods of installed packages. An entry point names a class, or a module that registers some."""
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        if isinstance(loaded := entry_point.load(), type):
            register_method(loaded)


def get_method_class(mode: str) -> type[Method]:
    """The class that is registered as `mode`."""
    if isinstance(mode, str) and mode not in MODES:
        load_entry_points()
    if not isinstance(mode, str) or mode not in MODES:
        raise OmnisteerError(
            f"Unknown mode {mode!r:.80}. Choose from: {', '.join(MODES)}. For a method of your own, first import the "
            "module that calls register_method, or give it as --plugin FILE."
        )
    return MODES[mode]


def make_method(mode: str | Method, /, **options: Any) -> Method:
    """Check a mode's name and `options`, without a model. If `mode` is an instance, `options` replace its own."""
    if isinstance(mode, str):
        mode = _presets.get(mode, mode)
    if isinstance(mode, Method):
        check_name_conflict(type(mode))
    cls, name = (type(mode), mode.name) if isinstance(mode, Method) else (get_method_class(mode), mode)
    known = cls.get_option_names()
    if unknown := sorted(set(options) - set(known)):
        owners = [key for key, one in MODES.items() if unknown[0] in one.get_option_names() and not one.is_control]
        hint = f" To use it, set the mode to {' or '.join(owners)}." if owners else ""
        raise OmnisteerError(
            f"Mode {name!r} has no option {unknown[0]!r}. It takes: {', '.join(known) or 'none'}.{hint}"
        )
    if isinstance(mode, Method):
        return replace(mode, **options) if options else mode
    required = [field.name for field in fields(cls) if field.init and field.default is field.default_factory is MISSING]
    if missing := [option for option in required if option not in options]:
        raise OmnisteerError(f"Mode {name!r} has no default for its option {missing[0]!r}. Give it a value.")
    return cls(**options)
