"""The eight verdicts of Tri-PvP, and what a judge is given."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Protocol, runtime_checkable

from omnisteer.errors import OmnisteerError
from omnisteer.modalities import LABELED_INPUTS


class Verdict(StrEnum):
    """Which of several conflicting inputs a reply followed."""

    BIAS_IMAGE = "BIAS_IMAGE"
    BIAS_AUDIO = "BIAS_AUDIO"
    BIAS_TEXT = "BIAS_TEXT"
    BIAS_IMAGE_AUDIO = "BIAS_IMAGE_AUDIO"
    BIAS_IMAGE_TEXT = "BIAS_IMAGE_TEXT"
    BIAS_AUDIO_TEXT = "BIAS_AUDIO_TEXT"
    NO_BIAS = "NO_BIAS"  # Says that the inputs conflict, or reports them all without choosing.
    HALLUCINATION = "HALLUCINATION"  # Matches no input and notes no conflict.

    @property
    def followed(self) -> frozenset[str]:
        """The inputs that the reply favoured. Empty for NO_BIAS and HALLUCINATION."""
        return frozenset(self.lower().split("_")).intersection(LABELED_INPUTS)

    @classmethod
    def following(cls, modalities: Iterable[str]) -> Verdict:
        """Return the verdict for a reply that reports exactly `modalities`."""
        names = [name.upper() for name in sorted(set(modalities), key=LABELED_INPUTS.index)]
        if len(names) == len(LABELED_INPUTS):
            return cls.NO_BIAS
        return cls("_".join(["BIAS", *names])) if names else cls.HALLUCINATION


@dataclass(frozen=True)
class Case:
    """A reply to judge. `labels` says what the "image", "audio" and "text" each show; absent inputs are left out."""

    reply: str
    question: str
    labels: Mapping[str, str]

    def __post_init__(self) -> None:
        if not isinstance(self.reply, str):
            raise OmnisteerError(f"reply must be a string, not {type(self.reply).__name__}. Decode it first.")
        if not self.labels:
            raise OmnisteerError("A judge needs to know what the inputs show. Give an image, audio or text label.")
        for modality, label in self.labels.items():
            if modality not in LABELED_INPUTS:
                raise OmnisteerError(f"{modality!r} is not an input that is judged. Use image, audio or text.")
            if not isinstance(label, str) or not label.strip():
                raise OmnisteerError(f"The {modality} label is {label!r}. Give a word such as 'dog', or leave it out.")


class Judge(Protocol):
    """Returns one verdict for each case, in order."""

    @property
    def name(self) -> str:
        """Stored with results, and the key of a run's cached verdicts. It must change when the verdicts do."""

    def __call__(self, cases: Sequence[Case]) -> list[Verdict]: ...


class Grade(StrEnum):
    """Whether a free-text reply gives a reference answer."""

    CORRECT = "CORRECT"
    INCORRECT = "INCORRECT"


@dataclass(frozen=True)
class ReferenceCase:
    """A free-text reply to grade against the accepted answers in `references`."""

    reply: str
    question: str
    references: Sequence[str]


@runtime_checkable
class Grader(Protocol):
    """A judge that also grades free-text answers. Under any other judge they are scored by normalized match."""

    def grade_replies(self, cases: Sequence[ReferenceCase]) -> list[Grade]: ...
