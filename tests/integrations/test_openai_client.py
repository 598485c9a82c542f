import logging
import sys
import threading
import time
import traceback

import pytest

from omnisteer.errors import OmnisteerError
from omnisteer.integrations.openai_client import Endpoint, EndpointError, _read_key
from tests.chat_server import build_completion, start_chat_server

HELLO = [{"role": "user", "content": "Hello"}]
KEY = "made-up-key-0123456789"


@pytest.fixture(autouse=True)
def no_keys(monkeypatch):
    for name in ("OMNISTEER_API_KEY", "OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)


def test_sends_a_greedy_chat_request_with_the_key(monkeypatch):
    monkeypatch.setenv("OMNISTEER_API_KEY", KEY + "\n")
    with start_chat_server(lambda _: build_completion("Hi")) as server:
        assert Endpoint.from_spec(f"{server.url}/#org/model").complete(HELLO, 7) == "Hi"
    (request,) = server.requests
    assert request.path == "/v1/chat/completions"
    assert request.body == {"model": "org/model", "messages": HELLO, "max_tokens": 7, "temperature": 0}
    assert request.headers["Authorization"] == f"Bearer {KEY}"


def test_key_that_the_server_echoes_reaches_no_error_log_or_reply(monkeypatch, caplog):
    monkeypatch.setenv("OMNISTEER_API_KEY", KEY)
    caplog.set_level(logging.DEBUG)
    answers = iter([(401, {"error": {"message": f"Bad key {KEY}"}}), build_completion(f"Your key is {KEY}")])
    with start_chat_server(lambda _: next(answers)) as server:
        endpoint = Endpoint(server.url, "m")
        with pytest.raises(EndpointError, match="401.*OMNISTEER_API_KEY") as caught:
            endpoint.complete(HELLO, 1)
        reply = endpoint.complete(HELLO, 1)
    assert KEY not in "".join([*traceback.format_exception(caught.value), caplog.text, repr(endpoint), reply])


def test_openai_key_is_sent_to_no_other_host(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    assert _read_key("https://api.openai.com/v1", "OMNISTEER_API_KEY") == KEY
    assert _read_key("https://other.invalid/v1", "OMNISTEER_API_KEY") == ""


@pytest.mark.parametrize("spec", ["http://me:SECRET@127.0.0.1/v1#m", "http://127.0.0.1/v1?key=SECRET#m", "SECRET#m"])
def test_secret_in_the_address_is_refused_and_not_repeated(spec):
    with pytest.raises(OmnisteerError) as caught:
        Endpoint.from_spec(spec)
    assert "SECRET" not in str(caught.value)


def test_retries_count_against_the_rate_limit():
    answers = iter([(429, {}), (503, {}), build_completion("Hi")])
    with start_chat_server(lambda _: next(answers)) as server:
        endpoint = Endpoint(server.url, "m", requests_per_minute=240)
        start = time.monotonic()
        assert endpoint.complete(HELLO, 1) == "Hi"
    assert server.requests[2].time - start >= 0.5


def test_concurrency_is_bounded_and_order_is_preserved():
    together, active, peaks = threading.Barrier(3, timeout=20), [], []

    def handle_request(request):
        active.append(request)
        peaks.append(len(active))
        together.wait()
        active.pop()
        return build_completion(request.body["messages"][0]["content"])

    with start_chat_server(handle_request) as server:
        endpoint = Endpoint(server.url, "m", concurrency=3)
        replies = endpoint.map(lambda text: endpoint.complete([{"role": "user", "content": text}], 1), "abcdefghi")
    assert "".join(replies) == "abcdefghi"
    assert max(peaks) == 3


def test_reasoning_model_gets_the_parameters_it_accepts():
    def handle_request(request):
        for name in ("max_tokens", "temperature"):
            if name in request.body:
                return 400, {"error": {"message": "No.", "param": name, "code": "unsupported_parameter"}}
        return build_completion("Hi")

    with start_chat_server(handle_request) as server:
        endpoint = Endpoint(server.url, "m")
        assert [endpoint.complete(HELLO, 5) for _ in range(2)] == ["Hi", "Hi"]
    assert len(server.requests) == 4
    assert server.requests[-1].body["max_completion_tokens"] == 5


@pytest.mark.parametrize("answer", [(200, {}), (200, {"choices": []}), (200, "<html>"), (307, {}), (404, {})])
def test_anything_but_a_completion_is_an_error(answer):
    with start_chat_server(lambda _: answer) as server, pytest.raises(EndpointError, match="ends in /v1"):
        Endpoint(server.url, "m").complete(HELLO, 1)
    assert len(server.requests) == 1


def test_missing_package_and_missing_model_name_the_fix(monkeypatch):
    with pytest.raises(OmnisteerError, match="#MODEL"):
        Endpoint.from_spec("http://127.0.0.1/v1")
    monkeypatch.setitem(sys.modules, "openai", None)
    with pytest.raises(OmnisteerError, match="pip install openai"):
        Endpoint("http://127.0.0.1/v1", "m")
