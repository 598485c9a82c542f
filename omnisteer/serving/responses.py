"""A request's deltas in OpenAI's two formats: one object, or a stream of chunks."""

import json
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import asdict
from typing import Any

from omnisteer.serving.completion import ChoiceDelta
from omnisteer.serving.errors import ApiError
from omnisteer.serving.observability import RequestRecord
from omnisteer.serving.request import ChatRequest


async def build_completion(
    chat: ChatRequest, record: RequestRecord, deltas: AsyncIterator[ChoiceDelta]
) -> dict[str, Any]:
    """The `chat.completion` object, once all `deltas` have arrived."""
    deltas_by_choice: list[list[ChoiceDelta]] = [[] for _ in range(chat.n)]
    async for delta in deltas:
        deltas_by_choice[delta.index].append(delta)
    choices = [
        _build_choice(chat, group) | {"message": {"role": "assistant", "refusal": None, **_join_text(group)}}
        for group in deltas_by_choice
    ]
    return _build_header("chat.completion", record) | {"choices": choices, "usage": _build_usage(record)}


async def stream_chunks(
    chat: ChatRequest, record: RequestRecord, first: ChoiceDelta, deltas: AsyncIterator[ChoiceDelta]
) -> AsyncIterator[str]:
    """Server-sent events for the delta `first` and the remaining `deltas`."""
    include_usage = chat.stream_options.include_usage
    header = _build_header("chat.completion.chunk", record) | ({"usage": None} if include_usage else {})
    for index in range(chat.n):
        choice = {"index": index, "delta": {"role": "assistant", "content": ""}, "logprobs": None}
        yield _format_event(header | {"choices": [choice | {"finish_reason": None}]})
    delta: ChoiceDelta | None = first
    try:
        while delta is not None:
            text = {name: value for name, value in _join_text([delta]).items() if value}
            if text or delta.log_probs or delta.finish_reason:
                yield _format_event(header | {"choices": [_build_choice(chat, [delta]) | {"delta": text}]})
            delta = await anext(deltas, None)
        if include_usage:
            yield _format_event(header | {"choices": [], "usage": _build_usage(record)})
    except ApiError as error:
        yield _format_event(error.to_dict())
    yield "data: [DONE]\n\n"


def _join_text(deltas: Sequence[ChoiceDelta]) -> dict[str, str]:
    content, reasoning = "".join(delta.content for delta in deltas), "".join(delta.reasoning for delta in deltas)
    return {"content": content} | ({"reasoning_content": reasoning} if reasoning else {})


def _build_choice(chat: ChatRequest, deltas: Sequence[ChoiceDelta]) -> dict[str, Any]:
    last, log_probs = deltas[-1], [entry for delta in deltas for entry in delta.log_probs]
    choice: dict[str, Any] = {"index": last.index, "finish_reason": last.finish_reason}
    choice["logprobs"] = {"content": log_probs, "refusal": None} if chat.logprobs else None
    if trace := last.steering:
        choice["steering"] = trace.to_dict()
    if last.conflict:
        choice["conflict"] = asdict(last.conflict)
    return choice


def _build_usage(record: RequestRecord) -> dict[str, int]:
    counts = {"prompt_tokens": record.prompt_tokens, "completion_tokens": record.completion_tokens}
    return counts | {"total_tokens": sum(counts.values())}


def _build_header(object_type: str, record: RequestRecord) -> dict[str, Any]:
    return {"id": record.id, "object": object_type, "created": int(time.time()), "model": record.model}


def _format_event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"
