"""Keeps the suite away from the user's cache."""

import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    """One cache for the whole run, so that a model is calibrated once."""
    directory = tmp_path_factory.mktemp("omnisteer-cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMNISTEER_CACHE", str(directory))
        yield directory


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """A cache that holds nothing yet, for one test."""
    directory = tmp_path / "omnisteer-cache"
    monkeypatch.setenv("OMNISTEER_CACHE", str(directory))
    return directory


@pytest.fixture
def isolated_modes(monkeypatch):
    """Undoes the test's registrations and plugin imports."""
    from omnisteer.methods import MODES, plugins

    modes, loaded_paths = dict(MODES), {}
    monkeypatch.setattr(plugins, "_loaded_paths", loaded_paths)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    for name, module in list(sys.modules.items()):
        if module is not None and vars(module).get("__file__") in loaded_paths:
            del sys.modules[name]
    MODES.clear()
    MODES.update(modes)


@pytest.fixture
def guidance_plugin(isolated_modes):
    """The module tests/methods/guidance_plugin.py, loaded as a plugin."""
    from omnisteer.methods.plugins import load_plugin

    load_plugin(Path(__file__).parent / "methods" / "guidance_plugin.py")
    return sys.modules["guidance_plugin"]
