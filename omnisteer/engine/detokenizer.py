"""Turns a growing list of token ids into text that only grows: a reasoning trace, and an answer."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from omnisteer.engine.request import Request, RequestOutput
from omnisteer.methods import Branch
from omnisteer.models.adapters import Adapter


class IncrementalDecoder:
    """Decodes token by token. The bytes of an incomplete character are buffered."""

    def __init__(self, tokenizer: Any, *, skip_special_tokens: bool) -> None:
        self._tokenizer, self._skip_special_tokens = tokenizer, skip_special_tokens
        self._context_ids: list[int] = []  # Already returned. They decide whether a word gets a leading space.
        self._pending_ids: list[int] = []

    def decode(self, token_ids: Sequence[int], *, flush: bool = False) -> str:
        """Append `token_ids`, and return the new text. With `flush`, nothing stays buffered."""
        self._pending_ids += token_ids
        context, text = (
            self._tokenizer.decode(
                ids, skip_special_tokens=self._skip_special_tokens, clean_up_tokenization_spaces=False
            )
            for ids in (self._context_ids, self._context_ids + self._pending_ids)
        )
        if len(text) <= len(context) or (text.endswith("\ufffd") and not flush):
            return ""
        self._context_ids, self._pending_ids = self._pending_ids, []
        return text[len(context) :]


class ReplyStream:
    """Follows one request's output. Stop strings end the answer, and are not looked for in the reasoning trace.

    Attributes:
        finish_reason: "stop" at a stop string, and otherwise that of the output. The caller aborts the request.
        token_count: The tokens read so far, with the end-of-sequence token.
        answer_range: The indices of the answer's tokens so far, without the end-of-sequence token.
    """

    def __init__(self, adapter: Adapter, request: Request, stop: Sequence[str] = ()) -> None:
        reply_format, prompts = adapter.reply_format, request.prompts
        prompt_ids = prompts.get_token_ids(Branch(prompts.present[request.row]))[request.row]
        self._parser, self._stop = reply_format.create_parser(prompt_ids), stop
        markers = {*reply_format.markers, *reply_format.markers.values(), reply_format.header.strip()} - {""}
        # Gemma 4 names the channel after its opening marker.
        self._markers = sorted({*markers, "<|channel>thought"}, key=len, reverse=True)
        self._reasoning_decoder = IncrementalDecoder(reply_format.tokenizer, skip_special_tokens=False)
        self._answer_decoder = IncrementalDecoder(reply_format.tokenizer, skip_special_tokens=True)
        self._reasoning_buffer = self._answer_buffer = ""
        self._is_in_answer = False
        self.reasoning = self.text = ""
        self.finish_reason: str | None = None
        self.token_count, self.answer_range = 0, range(0)

    def update(self, output: RequestOutput) -> tuple[str, str]:
        """Read the new tokens of `output`, and return the new text of the reasoning trace and of the answer."""
        reasoning_length, text_length = len(self.reasoning), len(self.text)
        end = len(output.token_ids) - (output.finish_reason == "stop")
        while self.token_count < end and self.finish_reason is None:
            self._parser.feed(output.token_ids[self.token_count])
            self.token_count += 1
            self._decode_tokens(output.token_ids, flush=False)
        if output.finish_reason and self.finish_reason is None:
            self._parser.finish()
            self._decode_tokens(output.token_ids, flush=True)
            self.token_count, self.finish_reason = len(output.token_ids), self.finish_reason or output.finish_reason
        return self.reasoning[reasoning_length:], self.text[text_length:]

    def _decode_tokens(self, token_ids: Sequence[int], *, flush: bool) -> None:
        parser = self._parser
        if not self._is_in_answer:
            self._is_in_answer = flush or parser.answer_start is not None or not parser.preamble_length
            start = parser.preamble_length if self._is_in_answer else parser.earliest_answer_start
            self._append_reasoning(token_ids[self.answer_range.start : start], flush=self._is_in_answer)
            self.answer_range = range(start, start)
        if self._is_in_answer:
            self._append_answer(token_ids[self.answer_range.stop : self.token_count], flush=flush)
            self.answer_range = range(self.answer_range.start, self.token_count)

    def _append_reasoning(self, token_ids: Sequence[int], *, flush: bool) -> None:
        text = self._reasoning_buffer + self._reasoning_decoder.decode(token_ids, flush=flush)
        end = len(text) if flush else _find_partial_match(text, self._markers)
        ready = re.sub("|".join(map(re.escape, self._markers)), "", text[:end])
        stripped = ready.rstrip()
        self.reasoning, self._reasoning_buffer = (
            (self.reasoning + stripped).lstrip(),
            ready[len(stripped) :] + text[end:],
        )

    def _append_answer(self, token_ids: Sequence[int], *, flush: bool) -> None:
        text = self._answer_buffer + self._answer_decoder.decode(token_ids, flush=flush)
        if self.answer_range.start and not self.text:
            text = text.lstrip()
        if matches := [index for stop in self._stop if (index := text.find(stop)) >= 0]:
            end, self.finish_reason = min(matches), "stop"
        else:
            end = len(text) if flush else _find_partial_match(text, self._stop)
        self.text, self._answer_buffer = self.text + text[:end], text[end:]


def get_end_token_ids(adapter: Adapter) -> list[int]:
    """The end-of-sequence tokens of the generation config and of the tokenizer. Qwen's thinkers configure none."""
    configured = adapter.generation_model.generation_config.eos_token_id
    token_ids = configured if isinstance(configured, list) else [configured]
    return sorted(token for token in {*token_ids, adapter.processor.tokenizer.eos_token_id} if token is not None)


def _find_partial_match(text: str, patterns: Iterable[str]) -> int:
    """The start of the longest suffix of `text` that more text could complete to one of `patterns`."""
    sizes = (size for pattern in patterns for size in range(1, len(pattern)) if text.endswith(pattern[:size]))
    return len(text) - max(sizes, default=0)
