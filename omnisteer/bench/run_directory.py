"""The directory of a run: its manifest, its lock and its journals."""

import json
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from omnisteer.bench.results import REPLIES, REPORT, RESULTS, VERSION, check_version, parse_versioned
from omnisteer.errors import OmnisteerError
from omnisteer.utils.files import ensure_writable_directory, translate_write_errors, write_atomically

MANIFEST = "run.json"
REPLY_TOPIC, VERDICT_TOPIC = "replies", "verdicts"
_JOURNAL_DIRECTORY = "outputs"


class Journal:
    """An append-only log. Each writer has its own file, so a truncated line affects no other entry."""

    def __init__(self, directory: Path, topic: str, worker: int = 0, revision: str | None = None) -> None:
        """Iteration skips the entries that were appended under another `revision`."""
        self._directory, self._topic, self._revision = directory / _JOURNAL_DIRECTORY, topic, revision
        self._path = self._directory / f"{topic}-{time.time_ns()}-{worker}.jsonl"

    def append(self, entries: Iterable[Mapping[str, Any]]) -> None:
        header = {"version": VERSION, **({"revision": self._revision} if self._revision else {})}
        lines = "".join(json.dumps({**header, **entry}) + "\n" for entry in entries)
        with translate_write_errors(self._path):
            self._directory.mkdir(exist_ok=True)
            with self._path.open("a", encoding="ascii") as file:
                file.write(lines)

    def list_paths(self) -> list[Path]:
        """Every writer's file, oldest first."""
        return sorted(self._directory.glob(f"{self._topic}-*.jsonl"))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Every writer's entries. A truncated line is skipped, so its work is repeated."""
        for path in self.list_paths():
            with path.open("rb") as lines:
                for line in lines:
                    try:
                        entry = json.loads(line)
                    except ValueError:
                        continue
                    if isinstance(entry, dict):
                        check_version(entry.get("version"), path)
                        if entry.get("revision") == self._revision:
                            yield entry


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and hold its lock. The operating system releases the lock of a process that exits."""
    if directory.exists() and not directory.is_dir():
        raise OmnisteerError(f"{directory} is a file. A run needs a new or empty directory.")
    ensure_writable_directory(directory)
    lock = FileLock(directory / "run.lock", blocking=False)
    try:
        lock.acquire()
    except Timeout as error:
        raise OmnisteerError(
            f"Another run is writing to {directory}. Wait for it, or choose another directory."
        ) from error
    try:
        yield
    finally:
        lock.release()


def read_manifest(directory: Path) -> dict[str, Any] | None:
    """The manifest, or None if the directory is free for a new run."""
    path = directory / MANIFEST
    if path.exists():
        return parse_versioned(path.read_bytes(), path)
    for name in (RESULTS, REPLIES, REPORT, _JOURNAL_DIRECTORY):
        if (directory / name).exists():
            raise OmnisteerError(
                f"{directory} holds {name} but no run that can be resumed. Nothing was changed. "
                "Choose another --out directory."
            )
    return None


def check_overwritable(directory: Path) -> None:
    """Raise if `directory` has files with a run's names that omnisteer did not write."""
    stored: dict[str, Any] | None
    if (directory / RESULTS).is_file() and not (directory / MANIFEST).exists():  # As `Report.save` leaves it.
        stored = parse_versioned((directory / RESULTS).read_bytes(), directory / RESULTS)
    else:
        stored = read_manifest(directory)
    if stored and not {"run", "modes"} <= stored.keys():
        raise OmnisteerError(f"omnisteer did not write the files in {directory}. Choose another --out directory.")


def delete_outputs(directory: Path) -> None:
    """Delete a run's journals and results, and no other file. The caller replaces the manifest afterwards."""
    journal_paths = [path for topic in (REPLY_TOPIC, VERDICT_TOPIC) for path in Journal(directory, topic).list_paths()]
    for path in (directory / REPORT, directory / REPLIES, directory / RESULTS, *journal_paths):
        with translate_write_errors(path):
            path.unlink(missing_ok=True)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(content, indent=1, allow_nan=False) + "\n", encoding="ascii")
