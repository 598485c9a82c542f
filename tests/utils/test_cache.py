"""A read-only or full cache directory costs only the caching."""

import errno
import os
from unittest.mock import Mock

import pytest

import omnisteer
from omnisteer.bench.sources import load_samples
from omnisteer.engine.modes import get_method
from omnisteer.methods.msa import calibration
from omnisteer.utils.cache import get_cached_path
from tests.labelled_media import write_media_directory
from tests.tiny import build, build_subspaces


@pytest.fixture
def unwritable_cache(empty_cache):
    """A file in place of the directory, since permission bits do not restrict root."""
    empty_cache.touch()


def test_entry_is_written_once(empty_cache):
    write = Mock(side_effect=lambda path: path.write_text("content"))
    assert get_cached_path("a/b", write) == get_cached_path("a/b", write) == empty_cache / "a/b"
    assert (write.call_count, os.listdir(empty_cache / "a")) == (1, ["b"])  # noqa: PTH208


def test_cards_are_drawn_without_a_cache(unwritable_cache, tmp_path):
    suite = load_samples(write_media_directory(tmp_path / "media", forms=("image", "audio")), tasks=["conflict"])
    paths = {part.value for sample in suite.samples for part in sample.parts if part.kind == "image"}
    assert any(not path.startswith(str(tmp_path)) for path in paths)


@pytest.mark.parametrize("failure", ["unwritable", "full"])
def test_wrap_calibrates_without_a_cache(failure, empty_cache, request, monkeypatch):
    if failure == "full":
        monkeypatch.setattr(os, "fsync", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
    else:
        request.getfixturevalue("unwritable_cache")
    tiny, expected = build("gemma4"), build_subspaces(rank=16)
    monkeypatch.setattr(calibration, "calibrate", Mock(return_value=expected))
    with pytest.warns(UserWarning, match="not cached"):
        steered = omnisteer.wrap(tiny.model, "msa", processor=tiny.processor)
    assert get_method(steered).subspaces.digest == expected.digest
    assert not [path for path in empty_cache.rglob("*") if path.is_file()]
