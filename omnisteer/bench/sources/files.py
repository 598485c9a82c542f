"""Finds, checks and caches the media files that samples name."""

import hashlib
from collections.abc import Callable, Iterable
from functools import lru_cache
from pathlib import Path, PurePosixPath

from omnisteer.bench.samples import Part
from omnisteer.errors import OmnisteerError
from omnisteer.inputs.media import check_media
from omnisteer.utils.cache import get_cached_path
from omnisteer.utils.tables import format_cell


def cache_media_file(name: str, write: Callable[[Path], object]) -> Path:
    """Return the path of the cache entry `name`. If it is missing, `write` creates it atomically."""
    return get_cached_path(f"media/{name}", write)


def cache_bytes(content: bytes, name: str) -> Path:
    """Write `content` to the cache and return its path. The suffix of `name` is kept for MIME type detection."""
    suffix = PurePosixPath(name).suffix.lower()
    name = f"embedded/{hashlib.sha256(content).hexdigest()}{suffix if suffix[1:].isalnum() else ''}"
    return cache_media_file(name, lambda path: path.write_bytes(content))


def join_relative_path(directory: Path, relative_path: str) -> Path:
    """Return `directory / relative_path`. Raise `OmnisteerError` if that is outside `directory`."""
    path = PurePosixPath(relative_path.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or ":" in relative_path[:2]:
        raise OmnisteerError(
            f"The path {relative_path!r} is outside {directory}. Use paths relative to that directory."
        )
    return directory / path


def find_path_ignoring_case(path: Path) -> Path | None:
    """Return the one existing path that equals `path` ignoring case and Unicode normalization, or None."""
    if path.exists():
        return path
    parent = find_path_ignoring_case(path.parent) if path.parent != path else None
    if parent is None or not parent.is_dir():
        return None
    matches = _index_directory(parent, parent.stat().st_mtime_ns).get(format_cell(path.name).casefold(), [])
    return matches[0] if len(matches) == 1 else None


@lru_cache(maxsize=64)
def _index_directory(directory: Path, file_version: int) -> dict[str, list[Path]]:
    entries: dict[str, list[Path]] = {}
    for entry in directory.iterdir():
        entries.setdefault(format_cell(entry.name).casefold(), []).append(entry)
    return entries


def compute_checked_digest(part: Part) -> str:
    """Validate the media file of `part` and return its SHA-256. An unchanged file is read only once."""
    if not Path(part.value).is_file():
        check_media(part.kind, part.value)  # Raises an error that names the cause.
    status = Path(part.value).stat()
    return _compute_checked_digest(part, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@lru_cache(maxsize=2**20)
def _compute_checked_digest(part: Part, *file_version: int) -> str:
    check_media(part.kind, part.value)
    if part.soundtrack:
        check_media("audio", part.value)
    with Path(part.value).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_all(parts: Iterable[tuple[Part, str]]) -> dict[str, str]:
    """Return the digest of each file in `parts`, which are (part, location) pairs. One error lists all failures."""
    digests, errors = {}, {}
    for part, location in parts:
        if part.kind != "text" and part.value not in errors:
            try:
                digests[part.value] = compute_checked_digest(part)
            except OmnisteerError as error:
                errors[part.value] = f"{location}: {error}" if location else str(error)
    if errors:
        messages = list(errors.values())[:5]
        summary = [f"... and {len(errors) - len(messages)} more files."] if len(errors) > len(messages) else []
        raise OmnisteerError("\n".join(messages + summary))
    return digests
