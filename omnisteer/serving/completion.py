"""One chat request while the engine runs it: its choices, as a sequence of deltas."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from omnisteer.engine.conflicts import Conflict, find_conflicts
from omnisteer.engine.detokenizer import ReplyStream
from omnisteer.engine.request import Request, RequestOutput, SteeringTrace
from omnisteer.serving.engine_loop import EngineLoop
from omnisteer.serving.errors import convert_error
from omnisteer.serving.observability import RequestRecord
from omnisteer.serving.request import ChatRequest

_MIN_LOG_PROB = -9999.0  # JSON has no infinity, and OpenAI writes this.


@dataclass
class ChoiceDelta:
    """What one step adds to the choice `index`. Only its last delta has a `finish_reason` and what follows it."""

    index: int
    reasoning: str
    content: str
    log_probs: list[dict[str, Any]] = field(default_factory=list)
    token_count: int = 0
    finish_reason: str | None = None
    steering: SteeringTrace | None = None
    conflict: Conflict | None = None


class Completion:
    """A context manager that submits `requests`, and aborts those that are unfinished when it exits."""

    def __init__(
        self, engine_loop: EngineLoop, chat: ChatRequest, requests: Sequence[Request], record: RequestRecord
    ) -> None:
        self._engine_loop, self._chat, self._requests, self._record = engine_loop, chat, requests, record
        self._event_loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[ChoiceDelta | Exception] = asyncio.Queue()
        self._conflicts: asyncio.Future[list[Conflict]] | None = None

    def __enter__(self) -> Completion:
        engine_loop, chat, prompts = self._engine_loop, self._chat, self._requests[0].prompts
        self._record.prompt_tokens = prompts.mask.shape[1]
        engine_loop.submit(
            {
                request: partial(self._handle_output, index, ReplyStream(engine_loop.adapter, request, chat.stop))
                for index, request in enumerate(self._requests)
            }
        )
        if chat.output_conflicts:
            self._conflicts = self._event_loop.run_in_executor(
                None, find_conflicts, engine_loop, prompts, chat.conflict_threshold
            )
        return self

    def __exit__(self, *_: object) -> None:
        self._engine_loop.abort(self._requests)
        if self._conflicts is not None:
            self._conflicts.cancel()

    def fail(self, error: Exception) -> None:
        """Make `iterate_deltas` raise `error`. Thread-safe."""
        self._event_loop.call_soon_threadsafe(self._events.put_nowait, error)

    async def iterate_deltas(self) -> AsyncIterator[ChoiceDelta]:
        """Yield the deltas until every choice has finished, or raise `ApiError`."""
        try:
            while len(self._record.finish_reasons) < len(self._requests):
                if isinstance(delta := await self._events.get(), Exception):
                    raise delta
                self._record.add_tokens(delta.token_count)
                if delta.finish_reason:
                    delta.conflict = None if self._conflicts is None else (await self._conflicts)[0]
                    self._record.finish_reasons.append(delta.finish_reason)
                yield delta
        except Exception as error:
            api_error = convert_error(error)
            self._record.error_status = api_error.status
            raise api_error from None

    def _handle_output(self, index: int, stream: ReplyStream, output: RequestOutput) -> bool:
        """Runs on the engine thread, so that a stop string ends the request before the next step."""
        if output.error is not None:
            self.fail(output.error)
            return True
        token_count, answer_end = stream.token_count, stream.answer_range.stop
        delta = ChoiceDelta(index, *stream.update(output))
        delta.token_count, delta.finish_reason = stream.token_count - token_count, stream.finish_reason
        delta.steering = output.steering if stream.finish_reason else None
        if self._chat.logprobs:
            positions = range(max(answer_end, stream.answer_range.start), stream.answer_range.stop)
            delta.log_probs = [self._describe_position(output, position) for position in positions]
        if delta.token_count or delta.finish_reason:
            self._event_loop.call_soon_threadsafe(self._events.put_nowait, delta)
        return stream.finish_reason is not None

    def _describe_position(self, output: RequestOutput, position: int) -> dict[str, Any]:
        top_log_probs = output.top_log_probs[position] if self._chat.top_logprobs else {}
        alternatives = [self._describe_token(*item) for item in top_log_probs.items()]
        return self._describe_token(output.token_ids[position], output.log_probs[position]) | {
            "top_logprobs": alternatives
        }

    def _describe_token(self, token_id: int, log_prob: float) -> dict[str, Any]:
        decode = partial(self._engine_loop.adapter.processor.tokenizer.decode, clean_up_tokenization_spaces=False)
        text = decode([token_id] * 2)[len(decode([token_id])) :]  # SentencePiece drops a first token's space.
        encoded = None if "\ufffd" in text else list(text.encode())
        return {"token": text, "logprob": max(_MIN_LOG_PROB, log_prob), "bytes": encoded}
