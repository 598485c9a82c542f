"""The log line of each chat request, and the Prometheus metrics. Neither holds any text of a prompt or a reply."""

import logging
import time
from dataclasses import dataclass, field
from uuid import uuid4

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from omnisteer.serving.engine_loop import EngineLoop
from omnisteer.serving.errors import CLIENT_DISCONNECTED

CHAT_PATH = "/v1/chat/completions"
_BUCKET_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)
_logger = logging.getLogger(__name__)


@dataclass
class RequestRecord:
    """What is known of one chat request so far.

    Attributes:
        model: The name that the response gives, with the mode.
        error_status: The status of an error after generation has started. A stream has sent 200 by then.
    """

    id: str = field(default_factory=lambda: f"chatcmpl-{uuid4().hex}")
    start_time: float = field(default_factory=time.monotonic)
    model: str = ""
    mode: str = "none"
    prompt_tokens: int = 0
    completion_tokens: int = 0
    first_token_seconds: float | None = None
    finish_reasons: list[str] = field(default_factory=list)
    error_status: int | None = None

    def add_tokens(self, count: int) -> None:
        self.completion_tokens += count
        if self.first_token_seconds is None:
            self.first_token_seconds = time.monotonic() - self.start_time


class Metrics:
    """The metrics of one server, in `registry`."""

    def __init__(self, engine_loop: EngineLoop) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter("omnisteer_requests", "Chat requests.", ["mode", "status"], registry=registry)
        self._prompt_tokens = Counter("omnisteer_prompt_tokens", "Prompt tokens.", registry=registry)
        self._completion_tokens = Counter("omnisteer_completion_tokens", "Generated tokens.", registry=registry)
        self._first_token, self._duration = (
            Histogram(f"omnisteer_{name}_seconds", description, buckets=_BUCKET_SECONDS, registry=registry)
            for name, description in (
                ("time_to_first_token", "From a request's arrival to its first token."),
                ("request_duration", "From a successful request's arrival to its end."),
            )
        )
        running = Gauge("omnisteer_requests_running", "Choices in the running batch.", registry=registry)
        waiting = Gauge("omnisteer_requests_waiting", "Choices that wait for their first token.", registry=registry)
        running.set_function(lambda: engine_loop.running_count)
        waiting.set_function(lambda: engine_loop.waiting_count)

    def observe_request(self, record: RequestRecord, status: int) -> None:
        """Count and log the request of `record`, which has ended with `status`."""
        seconds = time.monotonic() - record.start_time
        self._requests.labels(record.mode, status).inc()
        self._prompt_tokens.inc(record.prompt_tokens)
        self._completion_tokens.inc(record.completion_tokens)
        if record.first_token_seconds is not None:
            self._first_token.observe(record.first_token_seconds)
        if status == 200:
            self._duration.observe(seconds)
        _logger.info(
            "id=%s status=%d mode=%s prompt_tokens=%d completion_tokens=%d finish_reason=%s seconds=%.3f",
            *(record.id, status, record.mode, record.prompt_tokens, record.completion_tokens),
            *(",".join(record.finish_reasons) or "none", seconds),
        )


class RecordingMiddleware:
    """Gives each chat request a `RequestRecord` in its state, and reports it when the response has ended."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path") != CHAT_PATH:
            return await self._app(scope, receive, send)
        record = scope.setdefault("state", {})["record"] = RequestRecord()
        status, is_complete = 500, False

        async def track_message(message: Message) -> None:
            nonlocal status, is_complete
            status, is_complete = message.get("status", status), "body" in message and not message.get("more_body")
            await send(message)

        try:
            await self._app(scope, receive, track_message)
        finally:
            is_cut_off = status == 200 and not is_complete
            self._metrics.observe_request(
                record, record.error_status or (CLIENT_DISCONNECTED if is_cut_off else status)
            )
