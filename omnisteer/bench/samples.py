"""One benchmark question, whatever file or directory it came from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Part:
    """One piece of evidence: the path of a media file, or the text itself."""

    kind: Literal["image", "audio", "video", "text"]
    value: str
    soundtrack: bool = False  # A video whose sound must reach the model too.


@dataclass(frozen=True)
class Sample:
    """A question with its evidence. `scorer` says how a reply is scored."""

    id: str
    task: str  # Metrics are reported for each task: a built-in one such as "conflict", or a benchmark's name.
    parts: tuple[Part, ...]  # In the order that the model gets them; the question follows.
    question: str
    group: str  # Samples that share a triple or a source share a group, and are resampled and split together.
    labels: Mapping[str, str] = field(default_factory=dict)  # What "image", "audio" and "text" each show.
    options: tuple[str, ...] = ()  # Bare texts, without letters.
    answer: int | None = None  # None where no option is right, and `labels` say whose option each is.
    tags: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # Breakdowns: domain, condition, order, ...
    long_reply: bool = False  # The question asks for sentences, so a reply must not be cut off after a few tokens.
    references: tuple[str, ...] = ()  # The accepted free-text answers of a question without options.
    compared_tokens: int | None = None  # Replies end at this length, and are compared with the baseline's.

    @property
    def scorer(self) -> Literal["choice", "reference", "comparison", "verdict"]:
        """The first that applies: `options`, `references`, `compared_tokens`, or else a verdict on the `labels`."""
        if self.options:
            return "choice"
        return "reference" if self.references else "comparison" if self.compared_tokens else "verdict"

    @property
    def has_right_answer(self) -> bool:
        return self.answer is not None or bool(self.references)
