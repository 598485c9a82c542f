"""Python files that register methods or adapters, as `--plugin FILE` names them."""

import os
import sys
import sysconfig
from collections.abc import Iterable
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path

from omnisteer.errors import OmnisteerError
from omnisteer.methods.base import Method
from omnisteer.methods.registry import is_builtin
from omnisteer.utils.hashing import hash_json

LIBRARY_DIRECTORIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_loaded_paths: dict[str, None] = {}  # An ordered set.


def load_plugin(path: str | os.PathLike[str]) -> None:
    """Import the Python file at `path`, once. It may import the modules beside it. Its exceptions propagate."""
    path = Path(path).expanduser().resolve()
    if path.suffix != ".py" or not path.is_file():
        raise OmnisteerError(f"The plugin {path} is not a Python file. Give a .py file that calls register_method.")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # Last, so that its files shadow no library.
    # It takes its own name if that is free, so that importing it elsewhere does not run it again.
    importable = find_spec(path.stem) if path.stem.isidentifier() and path.stem != "__main__" else None
    has_own_name = importable is not None and Path(importable.origin or "").resolve() == path
    name = path.stem if has_own_name else f"omnisteer_plugin_{hash_json(str(path))}"
    if name not in sys.modules:
        spec = spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    _loaded_paths[str(path)] = None


def get_plugin_paths(methods: Iterable[Method]) -> list[str]:
    """The `--plugin` files that repeat a run of `methods`: those loaded, and the user's modules that define them.

    A script's own file is left out, since importing it would run the script.
    """
    names = (type(method).__module__ for method in methods if not is_builtin(type(method)))
    files = (getattr(sys.modules.get(name), "__file__", None) for name in names if name != "__main__")
    paths = (str(Path(file).resolve()) for file in files if file and not file.startswith(LIBRARY_DIRECTORIES))
    return list(dict.fromkeys([*_loaded_paths, *paths]))
