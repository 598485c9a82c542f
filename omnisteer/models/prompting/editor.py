"""Rewrites a prompt's tokens into those of the same conversation without some of its media.

Nothing here knows a family. The chat template is rendered with and without a part, between every pair of
neighbours, and the difference is the edit that removes it.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, product
from typing import Any

from jinja2 import TemplateError

from omnisteer.errors import OmnisteerError, UnsupportedError
from omnisteer.inputs import chat
from omnisteer.modalities import MODALITY_OF
from omnisteer.models.prompting.expansion import Expansion, build_shape_pattern, learn_expansion
from omnisteer.models.prompting.reply_format import ReplyFormat
from omnisteer.models.prompting.token_codec import FREE_MARKS, SPECIAL, TokenCodec
from omnisteer.utils.sequences import count_common_prefix

_SENTINEL = "Zqxjv"  # Stands for the user's text. No template writes it.
_EVIDENCE = "Zqxjw"  # Stands for a text part that is evidence.
_PART = dict(zip([*MODALITY_OF, "text"], FREE_MARKS, strict=True))
_EARLIER = [
    chat.build_user_turn(chat.build_text_part(_SENTINEL)),
    {"role": "assistant", "content": [chat.build_text_part(_SENTINEL)]},
]
_MAX_MARKUP_LENGTH = 400  # No template's markup reaches further from a part than this many characters.


@dataclass(frozen=True)
class _Removal:
    """Where `before` and `after` match round a part, it goes with their first groups, and `insert` takes its place."""

    before: re.Pattern[str]
    after: re.Pattern[str]
    insert: str


class PromptEditor:
    """How one processor writes conversations."""

    def __init__(self, processor: Any, placeholders: dict[int, str]) -> None:
        """`placeholders` maps each placeholder token to its modality."""
        self._processor = processor
        self._codec = TokenCodec(processor.tokenizer, placeholders)
        self._placeholders = {self._codec.get_character(token): modality for token, modality in placeholders.items()}
        self._expansions: dict[str, Expansion] = {}
        with chat.suppress_warnings():
            self._markers = {
                media_type: marker
                for media_type in chat.get_supported_media_types(processor)
                if (marker := self._find_marker(media_type))
            }
            self.reply_format = ReplyFormat(processor)
            self._learn_expansions()
            self._removals = {
                media_type: set(self._learn_removals(media_type)) for media_type in [*self._expansions, "text"]
            }
            # Evidence may also be a substring of a text part.
            self._removals["text"].add(_Removal(re.compile(r"()\Z"), re.compile("()"), ""))
        self._parts = re.compile(
            "|".join(f"(?P<{media_type}>{match.pattern})" for media_type, match in self._expansions.items())
        )

    def supports(self, media_type: str) -> bool:
        """Whether both the template and the processor take an "image", "video" or "audio" part."""
        return media_type in self._expansions

    def get_input_names(self, modalities: Collection[str]) -> set[str]:
        """The processor's outputs that carry these modalities' media."""
        media_types = [media_type for media_type in self._expansions if MODALITY_OF[media_type] in modalities]
        return {key for media_type in media_types for key in self._expansions[media_type].keys}

    def remove_modalities(self, ids: Sequence[int], modalities: Collection[str]) -> list[int]:
        text, ids_by_text = self._codec.to_text(ids)
        text, parts = self._collapse(text)
        retained_parts = iter([spelled for media_type, spelled in parts if MODALITY_OF[media_type] not in modalities])
        for media_type, _ in parts:
            if MODALITY_OF[media_type] in modalities:
                text = self._remove(text, media_type)
        return self._codec.to_ids(re.sub(f"[{FREE_MARKS}]", lambda _: next(retained_parts), text), ids_by_text)

    def remove_texts(self, ids: Sequence[int], texts: Sequence[str]) -> list[int]:
        """The tokens of the same conversation without these `texts`, each of which the prompt must hold once."""
        spelled, ids_by_text = self._codec.to_text(ids)
        spelled, parts = self._collapse(spelled)
        for text in sorted(texts, key=len, reverse=True):
            text_ids = self._codec.encode(text.strip() if self._trims_parts else text, split_special_tokens=True)
            exact = self._codec.to_text(text_ids)[0]
            normalized = exact if exact in spelled else exact.strip()
            if (count := spelled.count(normalized)) != 1:
                fix = (
                    "Mark its part with 'evidence': True in omnisteer.prepare."
                    if count
                    else "Put it in the conversation."
                )
                raise OmnisteerError(f"evidence={text!r:.80} occurs {count} times in the prompt, not once. {fix}")
            spelled = self._remove(spelled.replace(normalized, _PART["text"]), "text")
        media = iter(expansion for _, expansion in parts)
        return self._codec.to_ids(re.sub(f"[{FREE_MARKS}]", lambda _: next(media), spelled), ids_by_text)

    def append_question(self, ids: Sequence[int], line: str) -> list[int]:
        """The prompt with `line`, if any, at the end of its last user turn, and nothing of the reply."""
        text, ids_by_text = self._codec.to_text(ids)
        # Template variables such as enable_thinking decide which trace markers end the generation prompt.
        markers = "|".join(re.escape(self._codec.normalize(one)) for one in chain(*self.reply_format.markers.items()))
        trace_markers = rf"(?:(?:{markers})(?:thought)?\s*)*"
        closing = re.sub(rf"{trace_markers}\Z", "", self._user_turn[1])
        # After a media part, the turn closes without whatever the template puts after text.
        text_suffix, ending = ["", *re.split(f"(?={SPECIAL})", closing, maxsplit=1)][-2:]
        if (start := text.rfind(ending)) < 0:
            if not line:
                return list(ids)
            raise UnsupportedError(
                "This mode asks the model about the prompt. Build it with add_generation_prompt=True."
            )
        turn, suffix = text[:start], re.split(f"^({re.escape(ending)}{trace_markers})", text[start:])[1]
        if line:
            turn = turn.removesuffix(text_suffix)
            is_own_part = re.search(rf"{SPECIAL}\s*\Z", turn)
            turn += f"{'' if is_own_part and self._trims_parts else '\n'}{line}{text_suffix}"
        return self._codec.to_ids(turn + suffix, ids_by_text)

    def extract_question(self, ids: Sequence[int]) -> str:
        """The text of the last user turn of a prompt without media."""
        text = self._codec.to_text(ids)[0]
        span = self.find_question(text)
        return text[span.start : span.stop]

    def find_question(self, text: str) -> range:
        """The indices of the last user turn's text in the decoded `text` of a prompt without media."""
        opening, closing = self._user_turn
        turn = text.rpartition(opening)[2]
        question = re.split(f"{SPECIAL}|{re.escape(closing)}", turn)[0].strip()
        start = len(text) - len(turn.lstrip())
        return range(start, start + len(question))

    def decode_tokens(self, ids: Sequence[int]) -> list[str]:
        """The text of each token. A special token is one character."""
        texts = {token: self._codec.to_text([token])[0] for token in set(ids)}
        return [texts[token] for token in ids]

    def get_first_token_id(self, word: str) -> int:
        """The token with which a reply that starts with this word starts."""
        return self.encode_reply(word)[0]

    def encode_reply(self, text: str) -> list[int]:
        """The tokens of a reply that starts with this text."""
        return self._codec.encode(self._reply_lead + text, split_special_tokens=True)

    @cached_property
    def _user_turn(self) -> tuple[str, str]:
        """What the template writes before a user's text, in the first turn and in later ones, and what after it."""
        first, _, later, closing = self._render([*_EARLIER, _EARLIER[0]]).split(_SENTINEL)
        return later[len(later) - count_common_prefix(first[::-1], later[::-1]) :].rstrip(" ") or later, closing

    @cached_property
    def _trims_parts(self) -> bool:
        return self._render([chat.build_user_turn(chat.build_text_part(f"\n{_SENTINEL}"))]) == self._render(
            _EARLIER[:1]
        )

    @cached_property
    def _reply_lead(self) -> str:
        prompt = chat.render(self._processor, _EARLIER[:1])
        answered = chat.render(self._processor, _EARLIER, add_generation_prompt=False)
        return " " if answered.startswith(f"{prompt} {_SENTINEL}") else ""

    def _find_marker(self, media_type: str) -> str | None:
        """What the template writes for a part of this kind, for the processor to expand. None if it takes none."""
        words = chat.build_text_part(_SENTINEL)
        try:
            with_part = chat.render(self._processor, [chat.build_user_turn({"type": media_type}, words)])
        except TemplateError:
            return None
        if (token := str(getattr(self._processor, f"{media_type}_token", _SENTINEL * 2))) in with_part:
            return token
        bare = chat.render(self._processor, [chat.build_user_turn(words)])
        start, end = _find_difference(with_part, bare, len(with_part), 0)[:2]
        return with_part[start:end] or None

    def _learn_expansions(self) -> None:
        text_keys = set(chat.encode(self._processor, [_EARLIER[:1]]))
        for media_type, marker in self._markers.items():
            characters = "".join(char for char, of in self._placeholders.items() if of == MODALITY_OF[media_type])
            if characters:
                match = learn_expansion(self._processor, media_type, marker, self._codec, characters)
                self._expansions[media_type] = Expansion(match.pattern, match.keys - text_keys)
        if not self._expansions:
            raise UnsupportedError(f"The chat template of {self._processor.__class__.__name__} writes no media part.")

    def _learn_removals(self, media_type: str) -> Iterator[_Removal]:
        neighbours: list[list[chat.Part]] = [
            [],
            [chat.build_text_part(_SENTINEL)],
            *([{"type": k}] for k in self._expansions),
        ]
        turns = [*product([[]], neighbours, neighbours), *product([_EARLIER], [[]], neighbours)]
        for earlier, left, right in turns:
            try:
                part = chat.build_text_part(_EVIDENCE) if media_type == "text" else {"type": media_type}
                with_part = self._render([*earlier, chat.build_user_turn(*left, part, *right)])
                rest = self._render([*earlier, chat.build_user_turn(*left, *right)])
            except TemplateError:  # The template takes no such turn.
                continue
            if _PART[media_type] not in (
                with_part := self._codec.mask_numbers(with_part)
            ):  # The template drops it there.
                continue
            index = (with_part.rindex if left == [{"type": media_type}] else with_part.index)(_PART[media_type])
            start, end, rest_end = _find_difference(with_part, self._codec.mask_numbers(rest), index, index + 1)
            # A neighbour is known by the markup up to the user's text, or up to and including a special token.
            before = re.split(f"{_SENTINEL}|(?={SPECIAL})", with_part[:start])[-1]
            after = re.split(f"{_SENTINEL}|(?<={SPECIAL})", with_part[end:])[0]
            yield _Removal(
                re.compile(rf"{build_shape_pattern(before)}({build_shape_pattern(with_part[start:index])})\Z"),
                re.compile(f"({build_shape_pattern(with_part[index + 1 : end])}){build_shape_pattern(after)}"),
                rest[start:rest_end],
            )

    def _render(self, conversation: chat.Conversation) -> str:
        """The template's output, spelled, with one character for each media part."""
        part_of = {marker: _PART[media_type] for media_type, marker in self._markers.items()} | {
            _EVIDENCE: _PART["text"]
        }
        segments = re.split(f"({'|'.join(map(re.escape, part_of))})", chat.render(self._processor, conversation))
        return "".join(part_of.get(segment) or self._codec.normalize(segment) for segment in segments)

    def _collapse(self, text: str) -> tuple[str, list[tuple[str, str]]]:
        """Undo the processor's expansions: the text as `_render` gives it, and each part's kind and spelled tokens."""
        segments, parts, end_of_last = [], [], 0
        for match in self._parts.finditer(self._codec.mask_numbers(text)):
            media_type = str(match.lastgroup)
            segments += [text[end_of_last : match.start()], _PART[media_type]]
            parts.append((media_type, text[match.start() : match.end()]))
            end_of_last = match.end()
        collapsed = "".join(segments) + text[end_of_last:]
        for character, modality in self._placeholders.items():
            if character in collapsed:
                raise _build_unrecognized_error(modality)
        return collapsed, parts

    def _remove(self, text: str, media_type: str) -> str:
        """Remove the first part of this kind, by the edit whose neighbours match furthest."""
        index = text.index(_PART[media_type])
        before = self._codec.mask_numbers(text[max(0, index - _MAX_MARKUP_LENGTH) : index])
        after = self._codec.mask_numbers(text[index + 1 : index + _MAX_MARKUP_LENGTH])
        edits = [
            (len(left[0]) + len(right[0]), len(left[1]), len(right[1]), removal.insert)
            for removal in self._removals[media_type]
            if (left := removal.before.search(before)) and (right := removal.after.match(after))
        ]
        if not edits:
            raise _build_unrecognized_error(media_type)
        _, cut_before, cut_after, insert = max(edits)
        return text[: index - cut_before] + insert + text[index + 1 + cut_after :]


def _find_difference(with_part: str, rest: str, latest_start: int, earliest_end: int) -> tuple[int, int, int]:
    """(start, end, rest_end) such that `rest` is `whole` with whole[start:end] replaced by rest[start:rest_end]."""
    suffix = count_common_prefix(with_part[earliest_end:][::-1], rest[::-1])
    end, rest_end = len(with_part) - suffix, len(rest) - suffix
    return count_common_prefix(with_part[: min(latest_start, end)], rest[:rest_end]), end, rest_end


def _build_unrecognized_error(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"The prompt's {what} is not written the way that this processor writes it, so it cannot be left out exactly. "
        "Build the inputs with omnisteer.prepare or processor.apply_chat_template, and pass that same processor; "
        "or register an adapter that overrides `without`."
    )
