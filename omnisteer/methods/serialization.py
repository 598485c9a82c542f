"""Converts a method to JSON data and named tensors, and back. Decoding imports nothing and unpickles nothing."""

import inspect
import math
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from omnisteer.compat.modules import get_forward_hooks
from omnisteer.errors import OmnisteerError
from omnisteer.methods.base import Method
from omnisteer.methods.identity import get_package, has_own_init
from omnisteer.methods.msa.subspaces import Subspaces
from omnisteer.methods.registry import get_method_class, make_method

_COLLECTIONS = {cls.__name__: cls for cls in (list, tuple, set, frozenset)}
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_FUNCTIONS = {  # Activations that a module holds as attributes.
    name: function
    for name, function in vars(nn.functional).items()
    if name[0] != "_"
    and inspect.isroutine(function)
    and (inspect.isbuiltin(function) or function.__module__ == nn.functional.__name__)
}


def encode_method(method: Method) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """JSON data for `method`'s options and other instance attributes, and the tensors that it refers to by key."""
    cls = type(method)
    codec, loaders = _Codec(cls, {}), cls.file_options
    options, attributes = {}, {}
    for name in (field.name for field in fields(cls) if field.init):
        value = getattr(method, name)
        is_file = name in loaders and isinstance(value, str | os.PathLike)
        options[name] = codec.encode(loaders[name](value) if is_file else value, name)
    for name, value in vars(method).items():
        if name not in options and not isinstance(getattr(cls, name, None), cached_property):
            # __post_init__ or setup recomputes the others, but nothing would restore a hand-written __init__'s.
            is_required = _has_custom_init(cls) or isinstance(value, nn.Module)
            with suppress(*(() if is_required else (OmnisteerError,))):
                attributes[name] = codec.encode(value, name)
    return {"mode": method.name, "version": method.version, "options": options, "attributes": attributes}, codec.tensors


def decode_method(data: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> Method:
    """The inverse of `encode_method`. The mode must be registered. Modules come back in evaluation mode."""
    cls = get_method_class(data["mode"])
    if data["version"] != cls.version:
        warnings.warn(
            f"Mode {data['mode']!r} was saved at version {data['version']!r} and is now at version {cls.version}, so "
            "its logits may differ.",
            stacklevel=2,
        )
    codec = _Codec(cls, dict(tensors))
    options = codec.decode_items(data["options"])
    if _has_custom_init(cls):
        method = object.__new__(cls)
        _set_attributes(method, options)
    else:
        method = make_method(data["mode"], **options)
    _set_attributes(method, codec.decode_items(data["attributes"]))
    return method


class _Codec:
    """A JSON scalar stands for itself. Any other value is an object with one key, which names its type."""

    def __init__(self, method_class: type[Method], tensors: dict[str, torch.Tensor]) -> None:
        self._method_class, self.tensors = method_class, tensors

    def encode(self, value: Any, path: str) -> Any:
        """`path` locates `value` in the method. It is the key of a tensor."""
        match value:
            case np.generic():
                return self.encode(value.item(), path)
            case float() if not math.isfinite(value):
                return {"float": str(value)}
            case _ if value is None or type(value) in (bool, int, float, str):
                return value
            case os.PathLike():
                return {"path": str(Path(value).expanduser().absolute())}
            case torch.Tensor():
                key = path if path not in self.tensors else f"{path}#{len(self.tensors)}"
                self.tensors[key] = value.detach().to("cpu", copy=True).contiguous()
                if isinstance(value, nn.Parameter):
                    return {"parameter": [key, value.requires_grad]}
                return {"tensor": key}
            case np.ndarray() if value.dtype.kind in "biuf":
                return {"array": self.encode(torch.from_numpy(value.copy()), path)}
            case _ if type(value) in _COLLECTIONS.values():
                return {type(value).__name__: [self.encode(item, f"{path}.{i}") for i, item in enumerate(value)]}
            case _ if type(value) is dict:
                return {"dict": [[self.encode(k, path), self.encode(v, f"{path}.{k}")] for k, v in value.items()]}
            case Subspaces():
                return {"subspaces": self.encode_items({f.name: getattr(value, f.name) for f in fields(value)}, path)}
            case nn.Module() if _get_class_key(type(value)) in self._module_classes and not get_forward_hooks(value):
                return {"module": self._encode_module(value, path)}
            case _ if name := next((name for name, function in _FUNCTIONS.items() if function is value), None):
                return {"function": name}
        raise OmnisteerError(
            f"Mode {self._method_class.name!r} cannot be saved: {path} is a {type(value).__name__}. Options may hold "
            "numbers, strings, containers, tensors, and modules without hooks whose classes come from torch.nn or from "
            "the method's own package. To save only the weights, call omnisteer.unwrap(model).save_pretrained."
        )

    def encode_items(self, items: Mapping[str, Any], path: str) -> dict[str, Any]:
        return {name: self.encode(value, f"{path}.{name}") for name, value in items.items()}

    def decode(self, data: Any) -> Any:
        match data:
            case None | int() | float() | str():
                return data
            case {"float": text}:
                return float(text)
            case {"path": text}:
                return Path(text)
            case {"tensor": key}:
                return self.tensors[key]
            case {"parameter": [key, requires_grad]}:
                return nn.Parameter(self.tensors[key], requires_grad)
            case {"array": tensor}:
                return self.decode(tensor).numpy()
            case {"dict": pairs}:
                return {self.decode(key): self.decode(value) for key, value in pairs}
            case {"subspaces": items}:
                return Subspaces(**self.decode_items(items))
            case {"module": state}:
                return self._decode_module(state)
            case {"function": name}:
                return _FUNCTIONS[name]
        ((type_name, items),) = data.items()
        return _COLLECTIONS[type_name](map(self.decode, items))

    def decode_items(self, items: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.decode(value) for name, value in items.items()}

    def _encode_module(self, module: nn.Module, path: str) -> dict[str, Any]:
        buffers = dict(module.named_buffers(recurse=False, remove_duplicate=False))
        members = dict(module.named_parameters(recurse=False, remove_duplicate=False)) | {
            name: child for name, child in module.named_modules(remove_duplicate=False) if name and "." not in name
        }
        # dir() also lists the parameters that are None, such as a disabled bias.
        names = {*vars(module), *set(dir(module)).difference(dir(type(module)))} - {*buffers, *members}
        return {
            "class": _get_class_key(type(module)),
            "attributes": self.encode_items({n: getattr(module, n) for n in sorted(names - _MODULE_INTERNALS)}, path),
            "members": self.encode_items(members, path),
            "buffers": self.encode_items(buffers, path),
        }

    def _decode_module(self, state: Mapping[str, Any]) -> nn.Module:
        if (cls := self._module_classes.get(state["class"])) is None:
            raise OmnisteerError(
                f"Mode {self._method_class.name!r} holds a module of the class {state['class']!r:.80}, which is not "
                f"defined. Define or import it in {self._method_class.__module__}."
            )
        module = object.__new__(cls)
        nn.Module.__init__(module)
        _set_attributes(module, self.decode_items(state["attributes"]))
        for name, member in self.decode_items(state["members"]).items():
            (module.add_module if isinstance(member, nn.Module) else module.register_parameter)(name, member)
        for name, buffer in self.decode_items(state["buffers"]).items():
            module.register_buffer(name, buffer)
        return module.eval()

    @cached_property
    def _module_classes(self) -> dict[str, type[nn.Module]]:
        """The classes that stored data may name: those of torch.nn, and those of the packages that the method uses."""
        user_classes = [cls for cls in self._method_class.__mro__[:-1] if get_package(cls) != "omnisteer"]
        imported = [value for cls in user_classes for value in vars(sys.modules.get(cls.__module__, cls)).values()]
        imported_classes = [value for value in imported if isinstance(value, type) and issubclass(value, nn.Module)]
        packages = set(map(get_package, user_classes + imported_classes)) - {"torch", "transformers"}
        return {
            _get_class_key(cls): cls
            for cls in _iter_subclasses(nn.Module)
            if get_package(cls) in packages or getattr(nn, cls.__name__, None) is cls
        }


def _set_attributes(instance: Any, attributes: Mapping[str, Any]) -> None:
    for name in attributes:
        is_internal = isinstance(instance, nn.Module) and name in _MODULE_INTERNALS
        if is_internal or inspect.isroutine(getattr(type(instance), name, None)):
            raise ValueError(f"{type(instance).__name__}.{name} is not a data attribute")
    vars(instance).update(attributes)


def _has_custom_init(cls: type) -> bool:
    return has_own_init(next(base for base in cls.__mro__ if "__init__" in vars(base)))


def _get_class_key(cls: type) -> str:
    """Without the module of a user's class, which differs between a script and its use as a plugin."""
    return f"{cls.__module__}.{cls.__qualname__}" if get_package(cls) == "torch" else cls.__qualname__


def _iter_subclasses(cls: type[nn.Module]) -> Iterator[type[nn.Module]]:
    """`cls` and its descendants."""
    yield cls
    for subclass in cls.__subclasses__():
        yield from _iter_subclasses(subclass)
