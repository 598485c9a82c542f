"""Explains one reply: what each input says alone, and how much each moved each token."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from rich.console import RenderableType

from omnisteer.diagnostics import explain_view
from omnisteer.engine.conflicts import find_conflicts
from omnisteer.engine.modes import get_focus, get_method
from omnisteer.engine.request import Request, SamplingParams, SteeringTrace
from omnisteer.engine.steering import create_engine
from omnisteer.errors import OmnisteerError
from omnisteer.methods import Branch
from omnisteer.modalities import MODALITIES

FORMAT_VERSION = 1
_DEFAULT_ANSWER_TOKENS = 32


@dataclass(frozen=True)
class Token:
    """One generated token, or the few that together spell one character."""

    text: str
    ids: tuple[int, ...]
    log_probability: float  # Under the model as it was given: steered and masked if it is wrapped.
    effects: Mapping[str, float]  # The plain model's log p with every input, less its log p without this modality.
    steering: float  # `log_probability` less the plain model's.


@dataclass(frozen=True)
class Explanation:
    """Print it, leave it last in a notebook cell, or read its fields."""

    mode: str
    reply: str
    plain_reply: str  # The same as `reply` unless the model is wrapped.
    alone: Mapping[str, str]  # The plain model's reply to the question with only this modality.
    tokens: tuple[Token, ...]
    conflict: float | None  # From 0 to 1. None if it was not checked, as with one modality.
    steering: SteeringTrace | None = None

    @property
    def effects(self) -> dict[str, float]:
        """Each modality's effect on the log-probability of the whole reply, in nats."""
        return {modality: sum(token.effects[modality] for token in self.tokens) for modality in self.alone}

    def to_dict(self) -> dict[str, Any]:
        """Plain data, ready for `json.dumps`. `format_version` changes only if a key is removed or redefined."""
        steering = self.steering and self.steering.to_dict()
        return {"format_version": FORMAT_VERSION, **asdict(self), "steering": steering, "effects": self.effects}

    def __str__(self) -> str:
        return explain_view.render_text(self)

    def __rich__(self) -> RenderableType:
        return explain_view.render_rich(self)

    def _repr_html_(self) -> str:
        return explain_view.render_html(self)


def explain(
    model: Any, processor: Any, conversation: Sequence[Mapping[str, Any]], max_new_tokens: int | None = None
) -> Explanation:
    """Answer one conversation greedily, with a plain or a wrapped model, and say what each input did to the reply.

    The inputs' effects are measured on the plain model, and a wrapped model's steering is an effect of its own.
    Leaving an input out of a wrapped model would mix the two: without its anchor, contrastive decoding is off.

    Args:
        model: A wrapped model is explained with the options that `wrap` was given, including `focus`.
        conversation: A list of turns, as `prepare` takes.
        max_new_tokens: The token limit of each reply. By default 32, after any reasoning trace.
    """
    if max_new_tokens is not None and (not isinstance(max_new_tokens, int) or max_new_tokens < 1):
        raise OmnisteerError(f"max_new_tokens is {max_new_tokens!r}. Pass an integer of 1 or more.")
    if not isinstance(conversation, Sequence) or not all(isinstance(turn, Mapping) for turn in conversation):
        raise OmnisteerError('explain takes one conversation: a list of turns such as {"role": "user", "content": …}.')
    method, engine = get_method(model), create_engine(model, processor)
    prompts = engine.prepare_prompt(conversation)
    (present,) = prompts.present
    if not (modalities := [modality for modality in MODALITIES if modality in present]):
        raise OmnisteerError(
            'There is no evidence to explain. Add an image, audio, a video or a text part with "evidence": True.'
        )

    sampling = SamplingParams.from_limit(max_new_tokens, _DEFAULT_ANSWER_TOKENS)
    steered = Request(prompts, sampling, method, focus=get_focus(model), output_log_probs=True, output_steering=True)
    followers = [
        Request(prompts, sampling, branch=Branch(present - {modality}), leader=steered, output_log_probs=True)
        for modality in ("", *modalities)
    ]
    single_inputs = [Request(prompts, sampling, branch=Branch(frozenset({modality}))) for modality in modalities]
    reply, plain_reply, full, *outputs = engine.generate(
        [steered, Request(prompts, sampling), *followers, *single_inputs]
    )
    ablated = dict(zip(modalities, outputs, strict=False))
    alone = {modality: output.text for modality, output in zip(modalities, outputs[len(modalities) :], strict=True)}
    tokens = tuple(
        Token(
            text,
            tuple(reply.token_ids[span]),
            sum(reply.log_probs[span]),
            {name: sum(full.log_probs[span]) - sum(output.log_probs[span]) for name, output in ablated.items()},
            sum(reply.log_probs[span]) - sum(full.log_probs[span]),
        )
        for text, span in _split_token_texts(engine.adapter.processor.tokenizer, reply.token_ids)
    )
    (conflict,) = find_conflicts(engine, prompts)
    return Explanation(method.name, reply.text, plain_reply.text, alone, tokens, conflict.score, reply.steering)


def _split_token_texts(tokenizer: Any, ids: list[int]) -> Iterator[tuple[str, slice]]:
    """The text that each token adds. A token that ends in the middle of a character is joined to the next."""

    def decode(span: list[int]) -> str:
        return tokenizer.decode(span, clean_up_tokenization_spaces=False)

    # Decoded after the previous span, since some tokenizers drop the space that opens a text.
    context = start = 0
    for end in range(1, len(ids) + 1):
        text = decode(ids[context:end])[len(decode(ids[context:start])) :]
        if end == len(ids) or end - start == 4 or not text.endswith("\ufffd"):  # UTF-8 takes four bytes at most.
            yield text, slice(start, end)
            context, start = start, end
