"""Finds where the answer starts in a reply that opens with a reasoning trace or a header."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from jinja2 import TemplateError

from omnisteer.inputs import chat

# Many templates drop earlier turns' traces, and so never show their markers.
TRACE_MARKERS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<seed:think>": "</seed:think>",
    "<|channel>": "<channel|>",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
}
_QUESTION, _REASONING, _ANSWER = "Zqxjv", "Zqxjw", "Zqxjx"  # No template writes these.
_PROMPT_TAIL_LENGTH = 24  # Tokens. A trace that the template opens starts within them.


class ReplyFormat:
    """How one chat template frames the assistant's answer. `processor` is None for a model that gets embeddings.

    Attributes:
        markers: The closing marker of each marker that opens a trace.
        header: What the model must write before its answer, such as ` to=user<|message|>`. Empty for most templates.
    """

    def __init__(self, processor: Any) -> None:
        self.tokenizer = processor and processor.tokenizer
        self.markers, self.header = dict(TRACE_MARKERS), ""
        self._token_texts: dict[int, str] = {}
        if processor is not None:
            with suppress(TemplateError):  # The template takes no assistant turn.
                self._learn_markers(processor)

    def create_parser(self, prompt_ids: Sequence[int]) -> ReplyParser:
        """A parser for the reply to the unpadded `prompt_ids`."""
        tail = "".join(map(self.get_token_text, prompt_ids[-_PROMPT_TAIL_LENGTH:]))
        if self.header and not tail.endswith(_remove_whitespace(self.header)):
            return ReplyParser(self, self.header)
        opened = (closer for opener, closer in self.markers.items() if tail.removesuffix("thought").endswith(opener))
        return ReplyParser(self, next(opened, ""))

    def get_token_text(self, token_id: int) -> str:
        """The token's text without whitespace, which tokenizers attach to either neighbour."""
        if token_id not in self._token_texts:
            text = self.tokenizer.decode([token_id]) if self.tokenizer else str(token_id)
            self._token_texts[token_id] = _remove_whitespace(text)
        return self._token_texts[token_id]

    def _learn_markers(self, processor: Any) -> None:
        question = [chat.build_user_turn(chat.build_text_part(_QUESTION))]

        def render_reply(**fields: str) -> str:
            turn = {"role": "assistant", "content": [chat.build_text_part(_ANSWER)], **fields}
            rendered = chat.render(processor, [*question, turn], add_generation_prompt=False)
            return rendered.partition(_QUESTION)[2].rpartition(_ANSWER)[0]

        before, has_trace, after = render_reply(reasoning_content=_REASONING, thinking=_REASONING).partition(_REASONING)
        generation_prompt, reply_prefix = chat.render(processor, question).partition(_QUESTION)[2], render_reply()
        if has_trace and (opener := re.search(r"(<[^<>]+>|\[[^\[\]]+\])\s*\Z", before)) and after.strip():
            self.markers.setdefault(opener[1], after.strip())
        header = reply_prefix.removeprefix(generation_prompt) if reply_prefix.startswith(generation_prompt) else ""
        is_empty_trace = any(header.rstrip().endswith(closer) for closer in TRACE_MARKERS.values())
        if header.strip() and not is_empty_trace:
            self.header = header


class ReplyParser:
    """Reads a reply token by token.

    Attributes:
        answer_start: The index of the answer's first token, once that is known.
        earliest_answer_start: No token before this index can be the answer's first.
    """

    def __init__(self, reply_format: ReplyFormat, closer: str) -> None:
        self.answer_start: int | None = None
        self.earliest_answer_start = 0
        self._format, self._closer = reply_format, closer
        self._pending_text, self._token_count = "", 0
        self._has_preamble, self._lacks_header = bool(closer), False

    @property
    def is_in_preamble(self) -> bool:
        """Whether a trace or a header is open."""
        return bool(self._closer)

    @property
    def preamble_length(self) -> int:
        """The number of first tokens that are not, or may not be, part of the answer's text."""
        if self.answer_start is not None:
            return self.answer_start
        return 0 if self._lacks_header else self._token_count

    def feed(self, token_id: int) -> None:
        if self.answer_start is not None:
            return
        text = self._format.get_token_text(token_id)
        if not self._token_count and self._closer and self._closer == self._format.header:
            is_marker = token_id in self._format.tokenizer.added_tokens_decoder
            self._lacks_header = not is_marker and not _remove_whitespace(self._closer).startswith(text)
        self._token_count += 1
        self._pending_text += text
        while self._consume_marker():
            self._has_preamble = True
        if self._has_preamble and (self._closer or len(self._pending_text) <= len(text)):
            self.earliest_answer_start = self._token_count - bool(self._pending_text and not self._closer)
        if not self._closer and not any(opener.startswith(self._pending_text) for opener in self._format.markers):
            self.answer_start = self.earliest_answer_start

    def finish(self) -> None:
        """The reply has ended, so text that could have become a marker is the answer."""
        if not self._closer and self.earliest_answer_start < self._token_count:
            self.answer_start = self.earliest_answer_start

    def decode(self, token_ids: Sequence[int]) -> tuple[str, str]:
        """The texts of the preamble, with its markers, and of the answer, from all the `token_ids` that were fed."""
        if (tokenizer := self._format.tokenizer) is None:
            return "", ""
        preamble_ids, answer_ids = token_ids[: self.preamble_length], token_ids[self.preamble_length :]
        return tokenizer.decode(preamble_ids), tokenizer.decode(answer_ids, skip_special_tokens=True).strip()

    def get_closing_token_ids(self) -> list[int]:
        """The tokens that end the open trace or header."""
        return self._format.tokenizer.encode(self._closer, add_special_tokens=False) if self._closer else []

    def _consume_marker(self) -> bool:
        if closer := _remove_whitespace(self._closer):
            _, is_closed, rest = self._pending_text.partition(closer)
            self._pending_text = rest if is_closed else self._pending_text[-len(closer) :]
            self._closer = "" if is_closed else self._closer
            return bool(is_closed)
        opener = next((opener for opener in self._format.markers if self._pending_text.startswith(opener)), None)
        if opener is not None:
            self._closer, self._pending_text = self._format.markers[opener], self._pending_text[len(opener) :]
        return opener is not None


def _remove_whitespace(text: str) -> str:
    return "".join(text.split())
