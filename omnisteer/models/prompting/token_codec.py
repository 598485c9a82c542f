"""Token ids as a string that regular expressions can edit: text is itself, and a special token is one character."""

import re
import threading
from collections.abc import Collection, Mapping, Sequence
from itertools import groupby
from typing import Any

from omnisteer.errors import UnsupportedError

# Lone surrogates, which no decoded text can hold. The first few are left for callers' own marks.
FREE_MARKS = "\ud800\ud801\ud802\ud803"
_FIRST, _LAST = 0xD800 + len(FREE_MARKS), 0xDFFF
SPECIAL = "[\ud800-\udfff]"
_TEXT_RUNS = re.compile(f"({SPECIAL}+)")


class TokenCodec:
    """Converts between ids and spelled text. Untouched stretches get back exactly the ids that they came from."""

    def __init__(self, tokenizer: Any, placeholders: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._placeholders = set(placeholders)
        added = tokenizer.added_tokens_decoder
        self._special = {token for token, entry in added.items() if entry.special} | self._placeholders
        self._anchor = min(placeholders)
        self._characters: dict[int, str] = {}
        self._tokens: dict[str, int] = {}
        self._first_of_shape: dict[str, str] = {}
        self._shapes = dict.fromkeys(map(ord, "123456789"), "0")
        self._lock = threading.Lock()  # A fast tokenizer reconfigures itself on each call.

    def get_character(self, token: int) -> str:
        if token not in self._characters:
            with self._lock:
                character = chr(_FIRST + len(self._tokens))
                if ord(character) > _LAST:
                    raise UnsupportedError("The prompts use more than 2,000 different special tokens.")
                self._tokens[character] = token
                if token not in self._placeholders:
                    shape = re.sub(r"\d+", "0", self._get_token_name(token))
                    self._shapes[ord(character)] = self._first_of_shape.setdefault(shape, character)
                self._characters.setdefault(token, character)
        return self._characters[token]

    def mask_numbers(self, text: str) -> str:
        """The same text with numbers blanked, in tokens too: 00:17 is like 00:00, and <row_2> like <row_1>."""
        return text.translate(self._shapes)

    def to_text(self, ids: Sequence[int]) -> tuple[str, dict[str, list[int]]]:
        """The spelled text, and the ids of each stretch between special tokens."""
        segments, ids_by_text = [], {}
        for is_special, group in groupby(ids, self._special.__contains__):
            tokens = list(group)
            if is_special:
                segments.append("".join(map(self.get_character, tokens)))
            else:
                # Behind a special token, since some decoders drop a space at the very start.
                decoded = self._tokenizer.decode([self._anchor, *tokens], clean_up_tokenization_spaces=False)
                segments.append(decoded[len(self._get_token_name(self._anchor)) :])
                ids_by_text[segments[-1]] = tokens
        return "".join(segments), ids_by_text

    def normalize(self, rendered: str) -> str:
        """Spell a chat template's output."""
        return self.to_text(self.encode(self._get_token_name(self._anchor) + rendered)[1:])[0]

    def to_ids(self, text: str, ids_by_text: Mapping[str, list[int]]) -> list[int]:
        """The inverse of `spell`. A stretch that has changed is tokenised between its neighbours, as at first."""
        segments, ids = _TEXT_RUNS.split(text), list[int]()
        for index, segment in enumerate(segments):
            if index % 2:
                ids += map(self._tokens.__getitem__, segment)
            elif segment in ids_by_text:
                ids += ids_by_text[segment]
            elif segment:
                after = [self._tokens[following[0]] for following in segments[index + 1 : index + 2]]
                ids += self._encode_between(ids[-1:], segment, after)
        return ids

    def encode(self, text: str, **options: Any) -> list[int]:
        with self._lock:
            return self._tokenizer.encode(text, add_special_tokens=False, **options)

    def _encode_between(self, before: list[int], text: str, after: list[int]) -> list[int]:
        ids = self.encode("".join([*map(self._get_token_name, before), text, *map(self._get_token_name, after)]))
        ids = ids[len(before) : len(ids) - len(after)]
        # The name of a special token inside a stretch was text, and stays text.
        return ids if self._special.isdisjoint(ids) else self.encode(text, split_special_tokens=True)

    def _get_token_name(self, token: int) -> str:
        return self._tokenizer.convert_ids_to_tokens(token)
