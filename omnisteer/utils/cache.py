"""The cache directory, which holds only files that can be recomputed."""

import atexit
import functools
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from platformdirs import user_cache_path

from omnisteer.utils.files import WriteError, write_atomically


def get_cache_directory() -> Path:
    return Path(os.environ.get("OMNISTEER_CACHE") or user_cache_path("omnisteer")).absolute()


def get_cached_path(name: str, write: Callable[[Path], object]) -> Path:
    """The cached file or directory `name`, which `write` creates if it is missing.

    If the cache is read-only or full, the entry goes to a temporary directory that lasts as long as the process.
    """
    try:
        return _write_if_missing(get_cache_directory() / name, write)
    except WriteError:
        return _write_if_missing(_get_process_cache_directory() / name, write)


def _write_if_missing(path: Path, write: Callable[[Path], object]) -> Path:
    if not path.exists():
        try:
            with write_atomically(path) as temporary_path:
                write(temporary_path)
        except WriteError:
            if not path.exists():  # Otherwise a concurrent process wrote the entry first.
                raise
    return path


@functools.cache
def _get_process_cache_directory() -> Path:
    directory = tempfile.mkdtemp(prefix="omnisteer-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return Path(directory)
