"""The identity of a method: its version, its options and, for a user's class, its code."""

import hashlib
import inspect
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cached_property, partial
from numbers import Number
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from omnisteer.methods import Method
from omnisteer.methods.msa.subspaces import Subspaces
from omnisteer.methods.plugins import LIBRARY_DIRECTORIES
from omnisteer.utils.hashing import hash_json

_HASHED_SPECIAL_METHODS = ("__post_init__", "__call__")
_NUMERIC_TYPES = (Number, np.ndarray, torch.Tensor)
# By id: a list, dict or set that a method's code refers to, and its description at first use.
_container_snapshots: dict[int, tuple[Any, Any]] = {}


def describe_method(method: Method) -> dict[str, Any]:
    """A mode's entry in run.json.

    "code" is a digest of a user's class. "content" has a digest for each option that holds a file, a tensor or any
    other object that "settings" cannot represent.
    """
    user_classes = [cls for cls in type(method).__mro__[:-1] if get_package(cls) != "omnisteer"]
    user_packages = {get_package(cls) for cls in user_classes}
    content = {}
    # The public attributes that a hand-written __init__ sets are options too.
    attributes = [name for name in vars(method) if name[0] != "_" and not hasattr(type(method), name)]
    extra_names = (
        set(attributes).difference(method.get_option_names()) if any(map(has_own_init, user_classes)) else set()
    )
    for name in (*method.get_option_names(), *sorted(extra_names)):
        value = getattr(method, name)
        serialized = _Serializer(user_packages, hash_directories=True).serialize(value)
        if name in extra_names or json.dumps(serialized) != json.dumps(value, default=_get_display_name, skipkeys=True):
            content[name] = hash_json(serialized)
    return {
        "settings": json.loads(json.dumps(method.settings(), default=_get_display_name, skipkeys=True)),
        "control": method.is_control,
        "version": method.version,
        "code": hash_json(_Serializer(user_packages).serialize(type(method))) if user_classes else None,
        "content": content,
    }


def format_mode(method: Method) -> str:
    """`method` as `--mode` takes it, with the numbers, strings and paths that differ from their defaults."""
    values = {field.name: (getattr(method, field.name), field.default) for field in fields(method) if field.init}
    changed = [
        f"{name}={value}"
        for name, (value, default) in values.items()
        if isinstance(value, Number | str | os.PathLike | None) and value != default
    ]
    return f"{method.name}:{','.join(changed)}" if changed else method.name


def format_options(options: Mapping[str, Any]) -> str:
    """`options` as keyword arguments on one line. A tensor is shown as its shape, and a module as its class."""

    def format_value(value: Any) -> str:
        if isinstance(value, torch.Tensor | np.ndarray):
            return f"<{type(value).__name__} {list(value.shape)}>"
        return f"<{type(value).__name__}>" if isinstance(value, torch.nn.Module) else f"{value!r:.120}"

    return ", ".join(f"{name}={' '.join(format_value(value).splitlines())}" for name, value in options.items())


class _Serializer:
    """Converts a value to JSON data that changes with its content, and is equal across processes.

    Functions are represented by their bytecode: notebook and `exec` code has no source file, and a file that was
    edited after its import does not describe the code that runs. Library code is represented by its name.
    """

    def __init__(self, user_packages: Set[str], *, hash_directories: bool = False) -> None:
        self._user_packages, self._hash_directories = user_packages, hash_directories
        self._visited: dict[int, Any] = {}

    def serialize(self, value: Any) -> Any:
        match value:
            case str() | os.PathLike():
                return _hash_files(value, self._hash_directories) or os.fspath(value)
            case None | int() | float():
                return value
            case Number() | bytes() | Enum() | range() | torch.dtype():
                return repr(value)
            case torch.Tensor() if not value.is_meta:
                data = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
                return [str(value.dtype), list(value.shape), hashlib.sha256(data.data).hexdigest()]
            case np.ndarray():
                return [str(value.dtype), list(value.shape), hashlib.sha256(value.tobytes()).hexdigest()]
            case Subspaces():
                return value.digest
        if id(value) in self._visited:
            return "<cycle>"
        self._visited[id(value)] = value
        try:
            return self._serialize_composite(value)
        finally:
            if not isinstance(value, type | FunctionType):  # Code is expanded once.
                del self._visited[id(value)]

    def _serialize_composite(self, value: Any) -> Any:
        match value:
            case Mapping():
                return {str(key): self.serialize(item) for key, item in value.items()}
            case list() | tuple():
                return [self.serialize(item) for item in value]
            case Set():
                return sorted(map(self.serialize, value), key=json.dumps)
            case CodeType():
                return [value.co_code.hex(), value.co_names, self.serialize(value.co_consts)]
            case property() | cached_property():
                return self.serialize(value.fget if isinstance(value, property) else value.func)
            case partial():
                return self.serialize([value.func, value.args, value.keywords])
            case MethodType():
                return self.serialize([value.__func__, value.__self__])
            case type():
                return self._serialize_class(value)
            case torch.nn.Module():
                submodules = [[type(module), _get_numeric_attributes(module)] for module in value.modules()]
                return self.serialize([submodules, value.state_dict()])
            case ModuleType():
                return value.__name__
            case _ if inspect.getattr_static(value, "__wrapped__", None) is not None and not self._is_user_code(value):
                return self.serialize(value.__wrapped__)
            case FunctionType() if self._is_user_code(value):
                return self._serialize_function(value)
            case _ if inspect.isroutine(value):
                return value.__name__
            case _ if is_dataclass(value):
                return self.serialize([type(value), {f.name: getattr(value, f.name) for f in fields(value)}])
            case _ if isinstance(value, SimpleNamespace) or self._is_user_code(type(value)):
                return self.serialize([type(value), getattr(value, "__dict__", None)])
        return [re.sub(r"0x[0-9a-f]+", "", repr(value)), self.serialize(_get_numeric_attributes(value))]

    def _serialize_class(self, cls: type) -> Any:
        if not self._is_user_code(cls):
            return cls.version if issubclass(cls, Method) else cls.__name__
        special_methods = _HASHED_SPECIAL_METHODS + (("__init__",) if has_own_init(cls) else ())
        members = {
            name: self._serialize_reference(member)
            for name, member in vars(cls).items()
            if not name.startswith("__") or name in special_methods
        }
        return [members, self.serialize(cls.__bases__)]

    def _serialize_function(self, function: FunctionType) -> Any:
        names = sorted({name for name in _iter_referenced_names(function.__code__) if not name.startswith("__")})
        references = {name: function.__globals__[name] for name in names if name in function.__globals__}
        for module_name, module in list(references.items()):
            if isinstance(module, ModuleType) and self._is_user_code(module):
                references |= {f"{module_name}.{name}": vars(module)[name] for name in names if name in vars(module)}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # An empty cell.
                references[name] = cell.cell_contents
        code = self.serialize([function.__code__, function.__defaults__, function.__kwdefaults__])
        return [code, {name: self._serialize_reference(value) for name, value in references.items()}]

    def _serialize_reference(self, value: Any) -> Any:
        """A method may append to a log or fill a cache as it runs, which must not change its identity."""
        if not isinstance(value, list | dict | set):
            return self.serialize(value)
        if id(value) not in _container_snapshots:
            _container_snapshots[id(value)] = value, self.serialize(value)
        return _container_snapshots[id(value)][1]

    def _is_user_code(self, value: Any) -> bool:
        if not isinstance(value, type | FunctionType | ModuleType):
            return False
        package = get_package(value)
        if package in self._user_packages:
            return True
        path = getattr(sys.modules.get(package), "__file__", None) or ""
        return not (package in {"omnisteer", *sys.stdlib_module_names} or path.startswith(LIBRARY_DIRECTORIES))


def has_own_init(cls: type) -> bool:
    return "__init__" in vars(cls) and "__dataclass_fields__" not in vars(cls)


def _get_numeric_attributes(value: Any) -> dict[str, Any]:
    """Hyperparameters and fitted arrays, such as those of a scikit-learn estimator."""
    attributes = getattr(value, "__dict__", {}).items()
    return {name: item for name, item in attributes if name[0] != "_" and isinstance(item, _NUMERIC_TYPES)}


def get_package(value: Any) -> str:
    module_name = value.__name__ if isinstance(value, ModuleType) else value.__module__
    return (module_name or "builtins").partition(".")[0]


def _iter_referenced_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_referenced_names(constant)


def _hash_files(value: str | os.PathLike[str], hash_directories: bool) -> list[str]:
    """Digests of the file that `value` names, or of the files directly in that directory; otherwise empty."""
    path = Path(os.path.expanduser(value))  # noqa: PTH111 (Path.expanduser raises on text such as "~word")
    # A bare word such as anchor="audio" is not a path, even if the working directory has a subdirectory of that name.
    is_path = not isinstance(value, str) or (os.sep in value and bool(path.name))
    paths = sorted(path.iterdir()) if hash_directories and is_path and path.is_dir() else [path]
    digests = []
    for file_path in filter(Path.is_file, paths):
        with file_path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digests


def _get_display_name(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    return os.fspath(value) if isinstance(value, os.PathLike) else f"<{type(value).__name__}>"
