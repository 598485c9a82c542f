import logging
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from types import SimpleNamespace

import openai
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from tests.serving.chat_helpers import TOKEN_COUNT, create_completion, fetch_reply, generate_expected_text
from tests.tiny import build_uncached, make_text, make_user_turn

LONG_REPLY_TOKENS = 1000


@pytest.fixture
def model_state():
    """A model that counts its forward passes, blocks until `may_continue` is set, and raises `failures`."""
    tiny = build_uncached("gemma4")
    state = SimpleNamespace(tiny=tiny, step_count=0, has_started=Event(), may_continue=Event(), failures={})
    state.may_continue.set()

    def count_step(*_):
        state.step_count += 1
        state.has_started.set()
        assert state.may_continue.wait(30)
        if state.step_count in state.failures:
            raise state.failures[state.step_count]
        time.sleep(0.01)

    tiny.model.get_decoder().norm.register_forward_hook(count_step)
    yield state
    state.may_continue.set()


def get_route(client, path):
    return client.get(str(client.base_url.join(path)), cast_to=str)


def read_metrics(client):
    families = text_string_to_metric_families(get_route(client, "/metrics"))
    samples = (sample for family in families for sample in family.samples)
    return {(sample.name.removeprefix("omnisteer_"), *sample.labels.values()): sample.value for sample in samples}


def wait_until_idle(client, timeout=30):
    deadline = time.monotonic() + timeout
    while (metrics := read_metrics(client))["requests_running",] + metrics["requests_waiting",]:
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_short_request_does_not_wait_for_long_one(start_server, model_state):
    client, expected = start_server(model_state.tiny), generate_expected_text(model_state.tiny, "contrastive")
    with create_completion(client, max_tokens=LONG_REPLY_TOKENS, stream=True):
        assert fetch_reply(client, model="tiny:contrastive", extra_body={"output_conflicts": True}) == expected
        assert read_metrics(client)["requests_running",] >= 1
        assert model_state.step_count < LONG_REPLY_TOKENS / 2


def test_each_request_is_counted_and_logged_without_its_text(start_server, caplog):
    client = start_server()
    with caplog.at_level(logging.INFO, "omnisteer.serving"):
        completion = create_completion(client, messages=make_user_turn(make_text("confidential")))
        with pytest.raises(openai.NotFoundError):
            create_completion(client, model="confidential")
        metrics = read_metrics(client)
    success, failure = (record.getMessage() for record in caplog.records if record.name.startswith("omnisteer.serving"))
    usage = completion.usage
    assert f"id={completion.id} status=200 mode=plain prompt_tokens={usage.prompt_tokens} " in success
    assert "status=404" in failure and "confidential" not in success + failure
    assert metrics["requests_total", "plain", "200"] == metrics["requests_total", "none", "404"] == 1
    assert metrics["completion_tokens_total",] == TOKEN_COUNT
    assert metrics["time_to_first_token_seconds_count",] == 1


def test_health_needs_no_key_and_reports_engine_failure(start_server, monkeypatch):
    monkeypatch.setenv("OMNISTEER_SERVER_KEY", "right-key")
    client = start_server()
    assert "ok" in get_route(client, "/health")
    with pytest.raises(openai.AuthenticationError):
        read_metrics(client)
    monkeypatch.setattr("omnisteer.engine.engine.Engine.step", lambda _: 1 / 0)
    with pytest.raises(openai.InternalServerError):
        create_completion(client.with_options(api_key="right-key"))
    with pytest.raises(openai.InternalServerError, match="503"):
        get_route(client, "/health")


def test_generation_stops_when_a_stream_is_closed(start_server, model_state):
    client = start_server(model_state.tiny)
    with create_completion(client, max_tokens=LONG_REPLY_TOKENS, stream=True) as stream:
        next(stream)
    wait_until_idle(client)
    assert model_state.step_count < LONG_REPLY_TOKENS / 4


def test_generation_stops_when_the_client_times_out(start_server, model_state):
    client = start_server(model_state.tiny)
    create_completion(client, max_tokens=1)
    with pytest.raises(openai.APITimeoutError):
        create_completion(client, max_tokens=LONG_REPLY_TOKENS, timeout=1)
    wait_until_idle(client)
    assert model_state.step_count < LONG_REPLY_TOKENS / 4


def test_full_queue_returns_429_and_disconnected_request_never_runs(start_server, model_state):
    client = start_server(model_state.tiny, max_queue=1, max_sequences=1)
    model_state.may_continue.clear()
    with ThreadPoolExecutor(3) as pool:
        running = pool.submit(create_completion, client)
        assert model_state.has_started.wait(30)
        contenders = [pool.submit(create_completion, client, timeout=2) for _ in range(2)]
        assert {type(contender.exception()) for contender in contenders} == {
            openai.RateLimitError,
            openai.APITimeoutError,
        }
        assert client.models.list().data  # The server answers while the model is busy.
        time.sleep(0.2)
        waiting = pool.submit(create_completion, client)
        time.sleep(0.2)
        model_state.may_continue.set()
        assert running.result().choices[0].message == waiting.result().choices[0].message
    assert model_state.step_count == 2 * TOKEN_COUNT


def test_failure_hides_its_details_and_server_continues(start_server, model_state):
    client = start_server(model_state.tiny)
    model_state.failures = {1: RuntimeError("/private"), 4: RuntimeError("/private"), 5: torch.OutOfMemoryError()}
    with pytest.raises(openai.InternalServerError) as failure:
        create_completion(client)
    assert "private" not in str(failure.value)
    stream = create_completion(client, stream=True)
    with pytest.raises(openai.APIError, match="The request failed"):
        list(stream)
    with pytest.raises(openai.APIStatusError, match="out of memory"):
        create_completion(client)
    assert create_completion(client).usage.completion_tokens == TOKEN_COUNT
