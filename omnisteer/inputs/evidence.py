"""Records which of a prompt's positions are evidence, where the model's own inputs cannot."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import dropwhile, islice
from typing import Any

import torch
from transformers import BatchFeature

from omnisteer.compat.torch import DisableTorchFunctionSubclass, tree_leaves, tree_map_only
from omnisteer.errors import OmnisteerError

Spans = Sequence[Mapping[str, Sequence[Sequence[int]]]]
_spans: ContextVar[Spans | None] = ContextVar("evidence_spans", default=None)
_REORDERS_ROWS = {"flip", "flipud", "roll", "gather", "index_select", "take_along_dim", "__reversed__"}


@dataclass(frozen=True)
class Mark:
    """One row's tokens as `prepare` made them.

    Attributes:
        without_text: The tokens without the row's text evidence, if it has any.
        question_audio: The float32 samples of each audio part that belongs to the question.
        without_audio: The same row without its other audio. Set only beside `question_audio`.
    """

    tokens: tuple[int, ...]
    without_text: tuple[int, ...] | None = None
    question_audio: tuple[bytes, ...] = ()
    without_audio: Mark | None = None

    @property
    def is_empty(self) -> bool:
        return self.without_text is None and not self.question_audio

    def extend(self, tokens: Sequence[int]) -> Mark:
        """The mark of this row followed by `tokens`."""
        without_text = None if self.without_text is None else (*self.without_text, *tokens)
        without_audio = self.without_audio and self.without_audio.extend(tokens)
        return Mark((*self.tokens, *tokens), without_text, self.question_audio, without_audio)


class MarkedIds(torch.Tensor):
    """Token ids that carry their text evidence through every tensor operation that returns integers.

    A row is matched with its mark by its tokens, so rows may be sliced, stacked, padded and appended to.

    Attributes:
        marks: Those of all rows that this tensor was made from.
        is_ordered: Whether row i still belongs to mark i. That decides between rows whose tokens are equal.
    """

    marks: tuple[Mark, ...] = ()
    is_ordered = False

    @classmethod
    def from_ids(cls, ids: torch.Tensor, marks: Sequence[Mark], is_ordered: bool = True) -> MarkedIds:
        marked = ids.as_subclass(cls)
        marked.marks, marked.is_ordered = tuple(marks), is_ordered
        return marked

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            outputs = result if isinstance(result, tuple) else [result]
            if not (outputs and all(map(_can_hold_ids, outputs))) or (name := func.__name__) in (
                "__get__",
                "as_subclass",
            ):
                return cls._mark_attribute(func, args, result)
            marks, is_ordered = _collect_marks(name, args, kwargs or {}, result)
            if isinstance(result, tuple) and is_ordered and sum(map(_count_rows, result)) == len(marks):
                remaining = iter(marks)
                return type(result)(cls.from_ids(part, list(islice(remaining, _count_rows(part)))) for part in result)
            return tree_map_only(torch.Tensor, lambda ids: cls.from_ids(ids, marks, is_ordered), result)

    @classmethod
    def _mark_attribute(cls, func: Any, args: Any, result: Any) -> Any:
        is_view = getattr(getattr(func, "__self__", None), "__name__", "") in ("T", "mT", "data")
        return cls.from_ids(result, args[0].marks, args[0].is_ordered) if is_view and _can_hold_ids(result) else result

    def __deepcopy__(self, memo: Any) -> Any:
        return self.clone()


torch.serialization.add_safe_globals([MarkedIds, Mark, BatchFeature])


def find_row_marks(ids: torch.Tensor, rows: Sequence[list[int]], pad_token_id: int | None) -> list[Mark]:
    """The mark of each of the unpadded `rows` of `ids`."""
    if not isinstance(ids, MarkedIds) or all(mark.is_empty for mark in ids.marks):
        return [Mark(tuple(row)) for row in rows]
    # A row that was stacked with marked ones has its padding in its mark.
    marks = [Mark(_strip_padding(mark.tokens, pad_token_id)) if mark.is_empty else mark for mark in ids.marks]
    results = []
    for index, row in enumerate(rows):
        matches = {mark for mark in marks if mark.tokens and tuple(row[: len(mark.tokens)]) == mark.tokens}
        length = max((len(mark.tokens) for mark in matches), default=0)
        matches = {mark for mark in matches if len(mark.tokens) == length}
        if ids.is_ordered and len(marks) == len(rows) and marks[index] in matches:
            matches = {marks[index]}
        if len(matches) != 1:
            cause = (
                "has the tokens of several rows with different evidence"
                if matches
                else "no longer starts with the tokens that omnisteer.prepare gave it"
            )
            raise OmnisteerError(
                f"Row {index} {cause}, so its text evidence cannot be found. Prepare the conversation again, "
                "or pass the text as evidence=."
            )
        results.append(matches.pop().extend(row[length:]))
    return results


def _can_hold_ids(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim > 0 and value.dtype in (torch.int64, torch.int32)


def _count_rows(ids: torch.Tensor) -> int:
    return ids.numel() // max(1, ids.shape[-1])


def _collect_marks(name: str, args: Any, kwargs: Mapping[str, Any], result: Any) -> tuple[list[Mark], bool]:
    """The marks of an operation's result, and whether they are in the order of its rows."""
    operands = [leaf for leaf in tree_leaves((args, kwargs)) if _can_hold_ids(leaf) and leaf is not kwargs.get("out")]
    marked = [operand for operand in operands if isinstance(operand, MarkedIds)]
    marks = [mark for operand in marked for mark in operand.marks]
    is_ordered = name not in _REORDERS_ROWS and all(operand.is_ordered for operand in marked)
    if name == "__getitem__" and marked and marked[0] is args[0] and args[0].ndim == 2:
        row_index = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
        if is_ordered and len(marks) == len(args[0]) and getattr(row_index, "ndim", 1) < 2:
            rows = torch.arange(len(marks), device=args[0].device)[row_index].flatten().tolist()
            return [marks[row] for row in rows], True
        return marks, False
    if len(operands) > 1 and torch.is_tensor(result) and _count_rows(result) == sum(map(_count_rows, operands)):
        # Rows are stacked. Those of an ordinary tensor have no text evidence.
        marks = [
            mark
            for operand in operands
            for mark in getattr(operand, "marks", None)
            or [Mark(tuple(row)) for row in operand.reshape(-1, operand.shape[-1]).tolist()]
        ]
    return marks, is_ordered


def _strip_padding(tokens: tuple[int, ...], pad_token_id: int | None) -> tuple[int, ...]:
    for _ in range(2):
        tokens = tuple(dropwhile(lambda token: token == pad_token_id, tokens))[::-1]
    return tokens


@contextmanager
def evidence_spans(rows: Spans) -> Iterator[None]:
    """Say where the evidence is in `inputs_embeds`, for a model that ends in `llm.generate(inputs_embeds=...)`.

    One dict a row, such as {"vision": [(3, 69)], "audio": [(70, 97)]}. A span is half-open, counts padding, and takes
    in the part's begin and end markers: all that would be gone had the part been left out.
    """
    token = _spans.set([rows] if isinstance(rows, Mapping) else rows)
    try:
        yield
    finally:
        _spans.reset(token)


def get_evidence_spans() -> Spans | None:
    return _spans.get()
