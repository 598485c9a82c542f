"""Classifies files by suffix: decodable media, and the sidecar files that cameras and editors save beside them."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omnisteer.modalities import MEDIA_TYPE_BY_SUFFIX

_SIDECAR_SUFFIXES = {
    *(".aae", ".xmp", ".dop", ".pp3", ".thm", ".lrv"),  # Photo edits and camera previews.
    *(".asd", ".reapeaks", ".pk", ".pkf", ".sfk", ".cue"),  # Audio editors' analysis files.
    *(".srt", ".vtt", ".lrc", ".lab", ".textgrid"),  # Transcripts.
    *(".txt", ".md", ".csv", ".tsv", ".xlsx", ".json", ".jsonl", ".xml", ".yaml", ".yml"),  # Annotations.
    *(".db", ".ini", ".identifier"),  # Written by Windows.
}
# A file name at the end of a cell, before a URL's query, or quoted in a serialized list; or a data URL.
_MEDIA_REFERENCE = re.compile(
    rf"""\S(?:{"|".join(map(re.escape, MEDIA_TYPE_BY_SUFFIX))})(?:["']\s*[,\]}})]|[?#]\S|[\s"'\]}});,|]*\Z)"""
    r"|\Adata:(?:image|audio|video)/",
    re.IGNORECASE,
)


def is_sidecar(path: Path) -> bool:
    """Return whether `path` holds metadata, or the video half of a Live Photo, rather than media of its own."""
    suffix = path.suffix.lower()
    if suffix == ".mov":
        siblings = (sibling for sibling in path.parent.iterdir() if sibling.stem == path.stem)
        return any(MEDIA_TYPE_BY_SUFFIX.get(sibling.suffix.lower()) == "image" for sibling in siblings)
    return suffix in _SIDECAR_SUFFIXES


def contains_media(value: Any) -> bool:
    """Return whether the cell `value` embeds media or names a media file, at any depth of nesting."""
    if isinstance(value, Mapping):
        return {"array", "sampling_rate"} <= value.keys() or contains_media(list(value.values()))
    if isinstance(value, list | tuple):
        return any(map(contains_media, value))
    return isinstance(value, bytes) or isinstance(value, str) and bool(_MEDIA_REFERENCE.search(value))
