"""Finds a benchmark's archives and extracts them into the cache."""

import hashlib
import shutil
import tarfile
import zipfile
import zlib
from pathlib import Path

from omnisteer.bench.sources.files import cache_media_file
from omnisteer.errors import OmnisteerError

_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")


def is_archive(path: Path) -> bool:
    """Return whether `path` is a ZIP or tar file, judging by its name."""
    return path.name.lower().endswith(_ARCHIVE_SUFFIXES) and not path.name.startswith(".") and path.is_file()


def find_archives(directory: Path) -> list[Path]:
    """Return the archives in `directory` and its subdirectories."""
    return sorted(filter(is_archive, directory.rglob("*")))


def extract_archive(archive: Path) -> list[Path]:
    """Extract `archive` into the cache, unless it is there already, and return the directories to search.

    These are the extraction directory and, where all members share a top-level directory, that one too.
    """
    status = archive.stat()
    cache_key = hashlib.sha256(bytes(archive.resolve()) + f" {status.st_size} {status.st_mtime_ns}".encode())
    directory = cache_media_file(
        f"unpacked/{cache_key.hexdigest()[:32]}", lambda target: _extract_members(archive, target)
    )
    entries = [entry for entry in directory.iterdir() if not entry.name.startswith((".", "__MACOSX"))]
    return [directory, *entries] if len(entries) == 1 and entries[0].is_dir() else [directory]


def _extract_members(archive: Path, target: Path) -> None:
    def check_disk_space(required_bytes: int) -> None:
        if required_bytes > (free_bytes := shutil.disk_usage(target).free):
            raise OmnisteerError(
                f"{archive} needs {required_bytes >> 20} MB when unpacked, but {target.parents[1]} has "
                f"{free_bytes >> 20} MB free. Free some space, or unpack it beside the archive."
            )

    target.mkdir()
    try:
        if archive.suffix.lower() == ".zip":
            with zipfile.ZipFile(archive) as zip_file:
                check_disk_space(sum(member.file_size for member in zip_file.infolist()))
                zip_file.extractall(target)  # Strips ".." and absolute prefixes, and creates no links.
        else:
            with tarfile.open(archive) as tar_file:
                check_disk_space(sum(member.size for member in tar_file))
                tar_file.extractall(target, filter="data")
    except OmnisteerError:
        raise
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError) as error:
        raise OmnisteerError(f"{archive} cannot be unpacked ({error}). Download it again.") from error
