"""Atomic writes, versioned JSON files, and checks of output paths."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

from omnisteer.errors import OmnisteerError


class WriteError(OmnisteerError, OSError):
    """The file system refused a write."""


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Raise an `OSError` in the block as a `WriteError` that names `path`."""
    try:
        yield
    except WriteError:
        raise
    except OSError as error:
        raise WriteError(
            f"Could not write {path}: {error.strerror or error}. Stored files are intact. "
            "Fix that or choose another path, and repeat the command."
        ) from error


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path. The file or directory written there is renamed to `path` if the block succeeds."""
    with translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent, prefix=".partial-") as temporary_directory:
            temporary_path = Path(temporary_directory, path.name)
            yield temporary_path
            if temporary_path.is_file():
                with temporary_path.open("rb+") as file:
                    os.fsync(file.fileno())
            temporary_path.replace(path)


def check_writable(path: Path) -> None:
    """Raise `WriteError` unless `path` can be created or replaced, before any long work. Leaves nothing on disk."""
    resolved = path.resolve()
    existing = next(candidate for candidate in (resolved, *resolved.parents) if os.path.lexists(candidate))
    if existing == resolved and not resolved.is_dir():
        if not resolved.is_file():  # A device or a pipe.
            return
        existing = resolved.parent
    with translate_write_errors(path), TemporaryFile(dir=existing, buffering=0) as file:
        file.write(b"0")  # Also detects a full disk.


def ensure_writable_directory(directory: Path) -> None:
    """Create `directory`, and raise `WriteError` unless files can be written in it."""
    with translate_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
    check_writable(directory)


def read_versioned_json(path: Path, format_name: str, format_version: int) -> dict[str, Any]:
    """The JSON object in `path`, whose "format" and "format_version" must have these values."""
    try:
        stored = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise OmnisteerError(f"Cannot read {path}: {error}. Save it again.") from error
    if not isinstance(stored, dict) or stored.get("format") != format_name:
        raise OmnisteerError(f"{path} is not a file of the format {format_name!r}. Rename or delete it.")
    if (version := stored.get("format_version")) != format_version:
        raise OmnisteerError(
            f"{path} has format version {version!r:.40}, and this omnisteer reads version {format_version}. Upgrade it."
        )
    return stored
