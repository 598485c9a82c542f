"""The thread that owns the engine. Other threads submit requests, which join the running batch at the next step."""

import queue
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from omnisteer.engine.base import BaseEngine
from omnisteer.engine.engine import build_query_request, build_query_result
from omnisteer.engine.prompts import Prompts
from omnisteer.engine.request import Request, RequestOutput
from omnisteer.methods import Query, QueryResult

# Called on the engine thread after each step of a request. It returns True to abort the request.
type OutputCallback = Callable[[RequestOutput], bool]


class EngineLoop:
    """Runs `engine` between `start` and `stop`. Its public methods are thread-safe.

    Attributes:
        running_count: The unfinished requests that have a token.
        waiting_count: The other unfinished requests.
    """

    def __init__(self, engine: BaseEngine) -> None:
        self.adapter, self._engine = engine.adapter, engine
        self.running_count = self.waiting_count = 0
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._active: dict[Request, tuple[RequestOutput, OutputCallback]] = {}
        self._thread = threading.Thread(target=self._run, name="omnisteer-engine", daemon=True)
        self._has_step_failed = False

    @property
    def is_healthy(self) -> bool:
        """False if the thread or the engine has ended, or if the last step failed as a whole."""
        return self._thread.is_alive() and not self._has_step_failed and self._engine.is_healthy

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """End the thread after its current step."""
        self._commands.put(None)
        self._thread.join()

    def submit(self, callbacks: Mapping[Request, OutputCallback]) -> None:
        """Add these requests before one step, so that they share their prefill."""
        self._commands.put(partial(self._add_requests, callbacks))

    def abort(self, requests: Iterable[Request]) -> None:
        """Drop those of `requests` that have not finished."""
        self._commands.put(partial(self._abort_requests, requests))

    def run_queries(self, prompts: Prompts, queries: Sequence[tuple[int, Query]]) -> list[QueryResult | None]:
        """As `Engine.run_queries`, in the running batch. It blocks only the calling thread."""
        requests = [build_query_request(prompts, row, query.branch, query) for row, query in queries]
        finished: queue.SimpleQueue[RequestOutput] = queue.SimpleQueue()

        def collect_output(output: RequestOutput) -> bool:
            if output.finish_reason:
                finished.put(output)
            return False

        self.submit(dict.fromkeys(requests, collect_output))
        outputs = {output.request: output for output in (finished.get() for _ in requests)}
        if error := next((output.error for output in outputs.values() if output.error), None):
            raise error
        pairs = zip(queries, requests, strict=True)
        return [build_query_result(self.adapter, query, outputs[request]) for (_, query), request in pairs]

    def _run(self) -> None:
        while True:
            self.running_count = sum(bool(output.token_ids) for output, _ in self._active.values())
            self.waiting_count = len(self._active) - self.running_count
            if self._engine.has_unfinished_requests and self._commands.empty():
                self._step()
            elif (command := self._commands.get()) is None:
                return self._abort_requests(list(self._active))
            else:
                command()

    def _step(self) -> None:
        try:
            outputs, self._has_step_failed = self._engine.step(), False
        except Exception as error:
            self._has_step_failed = True
            outputs = [_build_failed_output(request, error) for request in self._active]
        for output in outputs:
            if output.request in self._active:
                self._dispatch_output(output)

    def _dispatch_output(self, output: RequestOutput) -> None:
        _, callback = self._active[output.request]
        try:
            should_abort = callback(output)
        except Exception as error:
            should_abort = True
            callback(_build_failed_output(output.request, error))
        if should_abort or output.finish_reason:
            self._abort_requests([output.request])

    def _add_requests(self, callbacks: Mapping[Request, OutputCallback]) -> None:
        for request, callback in callbacks.items():
            try:
                self._active[request] = self._engine.add_request(request), callback
            except Exception as error:  # A user's method can raise anything.
                callback(_build_failed_output(request, error))

    def _abort_requests(self, requests: Iterable[Request]) -> None:
        for output, _ in (self._active.pop(request) for request in requests if request in self._active):
            if output.finish_reason is None:
                self._engine.abort(output)


def _build_failed_output(request: Request, error: Exception) -> RequestOutput:
    return RequestOutput(request, finish_reason="error", error=error)
