from contextlib import ExitStack

import openai
import pytest

from tests.serving.loopback import run_server
from tests.tiny import build


@pytest.fixture
def tiny():
    return build("gemma4")


@pytest.fixture
def start_server(tiny, monkeypatch):
    """Starts a real server on loopback, and returns the official client for it."""
    monkeypatch.delenv("OMNISTEER_SERVER_KEY", raising=False)
    with ExitStack() as stack:

        def start(tiny=tiny, **options):
            url = stack.enter_context(run_server(tiny.model, tiny.processor, **options))
            return stack.enter_context(openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=300))

        yield start
