"""The base class of methods. A method names the branches that it needs and combines tensors, without a model."""

import math
import os
import re
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from numbers import Real
from typing import Any, ClassVar

import torch

from omnisteer.errors import OmnisteerError
from omnisteer.methods.context import ModelContext
from omnisteer.modalities import Evidence

_TOP_TOKEN_COUNT = 32


@dataclass(frozen=True)
class Branch:
    """The prompt with only some of its evidence kept.

    Attributes:
        keep: The modalities that stay in the prompt.
        pixel_transform: Maps each of the processor's pixel tensors to one of the same shape. It must be hashable and
            deterministic, as a module-level function or a frozen dataclass is: equal branches run only once.
        ask: A line appended to the last user turn.
        mute_audio: Replaces the audio with silence of the same length.
        tag: Tells apart branches with the same prompt, so that a `LayerMethod` can edit them differently.
    """

    keep: Evidence
    pixel_transform: Callable[[torch.Tensor], torch.Tensor] | None = None
    ask: str = ""
    mute_audio: bool = False
    tag: Hashable = None


@dataclass(frozen=True)
class Query:
    """A question that is answered greedily, once for each request, before decoding starts.

    Attributes:
        words: Candidate first words of the answer, whose log-probabilities are returned.
        max_new_tokens: The token limit of the answer, after any reasoning trace.
    """

    branch: Branch
    words: tuple[str, ...] = ()
    max_new_tokens: int = 1


@dataclass(frozen=True, eq=False)
class QueryResult:
    """The plain model's answer to a `Query`, from the token at which the answer starts.

    Attributes:
        step_log_probs: The distribution before each of `token_ids`, [tokens, vocabulary].
        word_log_probs: The log-probability that the answer starts with each of the query's words, [words].
        token_ids: The greedy answer, with its end-of-sequence token if it reached one.
    """

    step_log_probs: torch.Tensor
    word_log_probs: torch.Tensor
    token_ids: Sequence[int]
    text: str
    decode_token: Callable[[int], str]

    @property
    def log_probs(self) -> torch.Tensor:
        """The distribution of the answer's first token, [vocabulary]."""
        return self.step_log_probs[0]

    @cached_property
    def token_log_probs(self) -> list[float]:
        return self.step_log_probs[range(len(self.token_ids)), list(self.token_ids)].tolist()

    @cached_property
    def top_words(self) -> dict[str, float]:
        """The probabilities of the likeliest first tokens, pooled over letter case and spaces, in descending order."""
        probabilities, token_ids = self.log_probs.exp().topk(min(_TOP_TOKEN_COUNT, len(self.log_probs)))
        pooled: Counter[str] = Counter()
        for token_id, probability in zip(token_ids.tolist(), probabilities.tolist(), strict=True):
            pooled[self.decode_token(token_id).casefold()] += probability
        return dict(pooled.most_common())


@dataclass(frozen=True)
class RequestContext:
    """What is known of one request before its reply starts. `can_ask` is False for a prompt of embeddings."""

    present: Evidence
    focus: Evidence
    results: Mapping[Query, QueryResult]
    can_ask: bool = True


@dataclass(frozen=True)
class Step:
    """Float32 logits, each [rows, positions, vocabulary], of rows that hold the same evidence."""

    present: Evidence
    logits: Mapping[Branch, torch.Tensor]
    answers: Mapping[Query, torch.Tensor]  # Each [rows, 1, words].
    focus: Evidence = frozenset()  # What `Method.focus` gave for these rows.

    @property
    def full(self) -> torch.Tensor:
        return self.logits[Branch(self.present)]

    def only(self, *modalities: str) -> torch.Tensor:
        return self.logits[Branch(frozenset(modalities))]

    def without(self, *modalities: str) -> torch.Tensor:
        return self.logits[Branch(self.present.difference(modalities))]


@dataclass(frozen=True, kw_only=True)
class Method:
    """A decoding method. Its fields are the options of `wrap`. `present` is always the evidence in a row's prompt."""

    name: ClassVar[str]  # By default the class name in snake case.
    version: ClassVar[int] = 1  # Increment when the output changes, so that stored replies are not resumed.
    is_control: ClassVar[bool] = False
    uses_branches: ClassVar[bool] = True
    reads_question: ClassVar[bool] = False  # Whether `focus` is called.
    control: ClassVar[str | None] = None  # The mode that a benchmark adds as its control, with the options they share.
    edits_layers: ClassVar[bool] = False  # True for a `LayerMethod`, which needs an engine that can hook the decoder.
    tuning_grid: ClassVar[Mapping[str, Sequence[Any]]] = {}  # The values that `tune` tries. The first wins a tie.
    file_options: ClassVar[Mapping[str, Callable[[Any], Any]]] = {}  # The loader of each option that may be a path.
    modality_option: ClassVar[str | None] = None  # The option that determines `needs`, for error messages.

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if (hooks := vars(cls).keys() & {"edit_layer", "attention_bias"}) and not cls.edits_layers:
            raise OmnisteerError(f"{cls.__name__} defines {min(hooks)}. Subclass omnisteer.methods.LayerMethod.")
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", cls.__name__).lower()

    def setup(self, model: ModelContext) -> Method:
        """The method that runs on `model`, with its artifacts loaded, checked or calibrated.

        Return `self` or `dataclasses.replace(self, ...)`. It is called again on its own result when that is passed
        to `wrap` or loaded from a directory, and must then keep the artifacts that are already there.
        """
        return self

    def check_model(self, model: ModelContext) -> None:
        """Raise if `model` has changed since `setup`. It runs at each `generate` and `forward`, so it must be cheap."""

    def is_tuning_candidate(self, model: ModelContext) -> bool:
        """Whether `tune` tries this point of `tuning_grid` on `model`. It is called before `setup`."""
        return self.needs() <= model.modalities

    def needs(self) -> Evidence:
        """The modalities that a model must take for this method to make sense."""
        return frozenset()

    def applies(self, present: Evidence) -> bool:
        """Whether such a row is steered. Any other is decoded plainly, without a mask."""
        return True

    def branches(self, present: Evidence) -> tuple[Branch, ...]:
        """The branches that `combine` reads, besides the full prompt."""
        return ()

    def queries(self, present: Evidence) -> tuple[Query, ...]:
        return ()

    def focus(self, question: str, present: Evidence) -> Evidence:
        """The modalities that a question, the text of the last user turn, asks about."""
        return present

    def specialize(self, context: RequestContext) -> Method:
        """The method that decodes one request, given the results of its queries. It holds that request's state.

        Only the returned method's branches are decoded, so `Plain()` drops them all. That method's queries and
        `specialize` run in turn, until one returns itself.
        """
        return self

    @property
    def edits_hidden(self) -> bool:
        return type(self).steer_hidden is not Method.steer_hidden

    def steer_hidden(self, hidden: torch.Tensor, present: Evidence) -> torch.Tensor:
        """Change the full prompt's input to the head, [rows, positions, hidden]."""
        return hidden

    def combine(self, step: Step) -> torch.Tensor:
        """The steered logits, [rows, positions, vocabulary], before any mask."""
        return step.full

    def margin(self, step: Step) -> torch.Tensor | None:
        """Each token's plausibility, shaped like the logits: those below zero are masked. None masks nothing."""
        return None

    @classmethod
    def get_option_names(cls) -> tuple[str, ...]:
        return tuple(field.name for field in fields(cls))

    @classmethod
    def get_file_loaders(cls) -> dict[str, Callable[[Any], Any]]:
        """`file_options`, and every option annotated as a `Path`. A server restricts the paths that these may take."""
        return {field.name: os.fspath for field in fields(cls) if "Path" in str(field.type)} | dict(cls.file_options)

    def settings(self) -> dict[str, Any]:
        """The options, as JSON can hold them."""
        return {name: getattr(self, name) for name in self.get_option_names()}

    def _check_range(self, option: str, low: float, high: float = math.inf, *, integer: bool = False) -> None:
        value = getattr(self, option)
        is_number = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
        if not is_number or not low <= value <= high or (integer and value != int(value)):
            bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
            raise OmnisteerError(f"{option} must be {'an integer' if integer else 'a number'} {bounds}, not {value!r}.")
        object.__setattr__(self, option, int(value) if integer else float(value))

    def _check_choice(self, option: str, choices: tuple[str, ...]) -> None:
        if (value := getattr(self, option)) not in choices:
            raise OmnisteerError(f"{option} must be one of {', '.join(choices)}, not {value!r}.")


@dataclass(frozen=True, kw_only=True)
class Plain(Method):
    """The model as it is."""

    name = "plain"
    uses_branches = False

    def applies(self, present: Evidence) -> bool:
        return False
