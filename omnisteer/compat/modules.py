"""Copies of a model that share its weights, so that nothing done to a copy touches the user's model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any

from torch import nn

from omnisteer.compat.module_views import get_view_source
from omnisteer.compat.overrides import override_attributes

_HOOKS = [name for name, value in vars(nn.Module()).items() if "forward" in name and isinstance(value, dict)]


def shallow_copy_module[M: nn.Module](module: M, *, path: str | None = None) -> M:
    """Copy every submodule, or only those along a dotted `path`. Parameters and buffers stay the same objects."""
    module = get_view_source(module)
    copy = object.__new__(type(module))
    state = vars(copy)
    state.update(vars(module))
    state.pop("_compiled_call_impl", None)  # Bound to the original.
    for name in _HOOKS:
        state[name] = state[name].copy()
    for name in ("forward", "_old_forward", "generate"):  # accelerate and PEFT set these on the instance.
        if name in state:
            state[name] = _rebind_function(state[name], module, copy)
    if path is None:
        state["_modules"] = {
            name: None if child is None else shallow_copy_module(child) for name, child in module._modules.items()
        }
    else:
        state["_modules"] = module._modules.copy()
        if path:
            name, _, rest = path.partition(".")
            state["_modules"][name] = shallow_copy_module(module.get_submodule(name), path=rest)
    return copy


@contextmanager
def intercept_module_call(module: nn.Module, call: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile, calling this copy calls `call(run, *args, **kwargs)`, where `run` is the module with its hooks."""
    override_attributes(module, _call_impl=partial(call, module._call_impl))
    try:
        yield
    finally:
        del vars(module)["_call_impl"]


def _rebind_function(function: Any, original: nn.Module, copy: nn.Module) -> Any:
    function = getattr(function, "_torchdynamo_orig_callable", function)
    if isinstance(function, MethodType) and get_view_source(function.__self__) is original:
        return MethodType(function.__func__, copy)
    if isinstance(function, partial) and function.args and get_view_source(function.args[0]) is original:
        rebound = partial(function.func, copy, *function.args[1:], **function.keywords)
        vars(rebound).update(vars(function))
        return rebound
    return function


def unwrap_compiled(model: Any) -> Any:
    """The module that was passed to `torch.compile`, or `model` itself."""
    return getattr(model, "_modules", {}).get("_orig_mod", model)


def get_forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """The forward hooks and forward pre-hooks of `module` itself."""
    return [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
