"""Views of a model's modules. They share all state with the originals, and refuse the hooks of users."""

from collections.abc import Callable, Iterator, MutableMapping
from functools import cache
from typing import Any

from torch import nn

from omnisteer.errors import UnsupportedError

_HOOK_METHODS = [
    f"register_{kind}hook" for kind in ("forward_", "forward_pre_", "backward_", "full_backward_", "full_backward_pre_")
]
# Their hooks serve features such as `output_hidden_states` and `enable_input_require_grads`.
_LIBRARIES = ("transformers.", "peft.", "accelerate.", "torch.")

_Views = dict[nn.Module, nn.Module]  # By source, so that a module has one view.


def refuse_submodule_hooks(model_copy: nn.Module) -> None:
    """Replace the children of `model_copy` by views. Views of their descendants are created on access."""
    model_copy._modules.update(_ChildViews(model_copy._modules, {}))


def get_view_source(value: Any) -> Any:
    """The module of which `value` is a view, or `value` itself."""
    return value._view_source if getattr(type(value), "_is_view", False) else value


def _get_view(value: Any, views: _Views) -> Any:
    if not isinstance(value, nn.Module):
        return value
    if (source := get_view_source(value)) not in views:
        source_class: Any = type(source)
        view = views[source] = object.__new__(_create_view_class(source_class))
        for name, attribute in (("__dict__", vars(source)), ("_view_source", source), ("_views", views)):
            object.__setattr__(view, name, attribute)
    return views[source]


class _ChildViews(MutableMapping[str, Any]):
    def __init__(self, children: dict[str, Any], views: _Views) -> None:
        self._children, self._views = children, views

    def __getitem__(self, name: str) -> Any:
        return _get_view(self._children[name], self._views)

    def __setitem__(self, name: str, child: Any) -> None:
        self._children[name] = get_view_source(child)

    def __delitem__(self, name: str) -> None:
        del self._children[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._children)

    def __len__(self) -> int:
        return len(self._children)


@cache
def _create_view_class(cls: Any) -> type[nn.Module]:
    members = {
        "__slots__": ("_view_source", "_views"),
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__class__": property(lambda _: cls),  # A slice of a ModuleList is built from it.
        "__getattr__": lambda self, name: _get_view(cls.__getattr__(self, name), self._views),
        "__reduce_ex__": lambda self, _: (_get_view, (self._view_source, {})),
        "_is_view": True,
        "_modules": property(
            lambda self: _ChildViews(vars(self)["_modules"], self._views),
            lambda self, children: vars(self).update(_modules={k: get_view_source(v) for k, v in children.items()}),
        ),
    }
    return type(cls)(cls.__name__, (cls,), members | {name: _guard_registration(name) for name in _HOOK_METHODS})


def _guard_registration(name: str) -> Callable[..., Any]:
    def register_hook(view: Any, hook: Any, *args: Any, **kwargs: Any) -> Any:
        if not (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith(_LIBRARIES):
            raise UnsupportedError(
                f"{name} on a wrapped model's {type(view).__name__} would also change the plain model, which shares "
                "its submodules. To steer at a layer, subclass omnisteer.methods.LayerMethod. To hook both models, "
                "register the hook on omnisteer.unwrap(model)."
            )
        return getattr(view._view_source, name)(hook, *args, **kwargs)

    return register_hook
