"""The few things that omnisteer asks of a processor."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

import numpy as np
from jinja2 import TemplateError
from PIL import Image
from transformers import BatchFeature, ProcessorMixin
from transformers.utils import logging

from omnisteer.compat.transformers import find_template_variables, get_audio_processor, resolve_chat_template
from omnisteer.errors import OmnisteerError
from omnisteer.inputs.prompt_options import get_prompt_options
from omnisteer.modalities import MODALITY_OF

Part = dict[str, Any]
Conversation = Sequence[Mapping[str, Any]]


_RESERVED_VARIABLES = {"messages", *inspect.signature(ProcessorMixin.apply_chat_template).parameters} - {
    "tools",
    "documents",
}
_PROBE_TEXT = "Zqxjv"
_content_formats: dict[tuple[str, str], set[type]] = {}  # By (template, role).


def get_supported_media_types(processor: Any) -> list[str]:
    """The media types that the processor can prepare."""
    return [media_type for media_type in MODALITY_OF if get_media_processor(processor, media_type) is not None]


def get_media_processor(processor: Any, media_type: str) -> Any:
    """The processor's component for "image", "video" or "audio", or None."""
    return (
        get_audio_processor(processor) if media_type == "audio" else getattr(processor, f"{media_type}_processor", None)
    )


def get_sampling_rate(processor: Any) -> int:
    return get_audio_processor(processor).sampling_rate


def get_placeholder_id(processor: Any, media_type: str) -> int | None:
    """The token that stands in the prompt wherever an encoder's output will go."""
    for owner in (processor, processor.tokenizer):
        if isinstance(token := getattr(owner, f"{media_type}_token_id", None), int):
            return token
        if (
            token := processor.tokenizer.get_added_vocab().get(str(getattr(owner, f"{media_type}_token", None)))
        ) is not None:
            return token
    return None


def has_special_token_text(processor: Any, text: str) -> bool:
    return count_special_tokens(processor, text) > 0


def count_special_tokens(processor: Any, text: str) -> int:
    return sum(text.count(token.content) for token in _get_added_tokens(processor.tokenizer) if token.special)


@lru_cache(maxsize=2)
def _get_added_tokens(tokenizer: Any) -> list[Any]:
    return list(tokenizer.added_tokens_decoder.values())


def get_template_variable_names(processor: Any) -> set[str]:
    """The variables that the chat template reads and that a caller may set."""
    return (
        find_template_variables(_get_template(processor))
        - _RESERVED_VARIABLES
        - processor.tokenizer.special_tokens_map.keys()
    )


def get_template_variables(processor: Any) -> Mapping[str, Any]:
    """The processor's template variables. Raises for one that the template does not read."""
    variables = get_prompt_options(processor).template_variables
    if variables and (unread := sorted(variables.keys() - get_template_variable_names(processor))):
        raise OmnisteerError(
            f"This model's chat template has no settable variable {unread[0]!r:.80}. Remove it. "
            f"The template reads: {', '.join(sorted(get_template_variable_names(processor))) or 'none'}."
        )
    return variables


def render(processor: Any, conversation: Conversation, *, add_generation_prompt: bool = True) -> str:
    return processor.apply_chat_template(
        [_format_turn(processor, turn) for turn in conversation],
        chat_template=_get_template_argument(processor),
        add_generation_prompt=add_generation_prompt,
        **get_template_variables(processor),
    )


def encode(
    processor: Any, conversations: Sequence[Conversation], *, sanitize: bool = False, **options: Any
) -> BatchFeature:
    """The processor's ordinary output for a batch, padded on the left."""
    return processor.apply_chat_template(
        [[_format_turn(processor, turn) for turn in conversation] for conversation in conversations],
        chat_template=_get_template_argument(processor),
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        sanitize_control_tokens=sanitize or None,
        processor_kwargs={"padding": True, "padding_side": "left", **options},
        **get_template_variables(processor),
    )


def build_user_turn(*parts: Part) -> dict[str, Any]:
    return {"role": "user", "content": list(parts)}


def build_text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def get_parts(conversation: Conversation) -> list[Part]:
    """Every part, in order. String content counts as one text part."""
    contents = (turn.get("content") or [] for turn in conversation)
    return [
        part for content in contents for part in ([build_text_part(content)] if isinstance(content, str) else content)
    ]


def map_parts(conversation: Conversation, expand: Callable[[Part], Sequence[Part]]) -> Conversation:
    """Replace each part by the parts that `expand` returns for it. String content is kept."""
    return [
        turn
        if isinstance(turn["content"], str)
        else {**turn, "content": [result for part in turn["content"] for result in expand(part)]}
        for turn in conversation
    ]


def build_synthetic_part(processor: Any, media_type: str, size: int) -> Part:
    """Seeded noise: an image `size` pixels wide, a video of `size` frames or `size` seconds of audio."""
    random = np.random.default_rng(size)
    if media_type == "audio":
        return {
            "type": media_type,
            media_type: random.uniform(-0.3, 0.3, size * get_sampling_rate(processor)).astype(np.float32),
        }
    if media_type == "video":
        return {"type": media_type, media_type: random.integers(0, 256, (size, 64, 96, 3), np.uint8)}
    return {
        "type": media_type,
        media_type: Image.fromarray(random.integers(0, 256, (size * 3 // 4, size, 3), np.uint8)),
    }


@contextmanager
def suppress_warnings() -> Iterator[None]:
    """Warnings about made-up inputs would only puzzle the user."""
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)


def _format_turn(processor: Any, turn: Mapping[str, Any]) -> dict[str, Any]:
    """A copy with the content in a format that the template supports for this role: a string or a list of parts."""
    is_string = isinstance(turn.get("content"), str)
    formats = _get_content_formats(processor, turn["role"])
    if formats == {list} and is_string:
        return {**turn, "content": get_parts([turn])}
    if formats == {str} and not is_string:
        parts = get_parts([turn])
        if any(part["type"] != "text" for part in parts):
            raise TemplateError(f"it takes only text in a {turn['role']} turn. Move the media to a user turn.")
        return {**turn, "content": "\n".join(part["text"] for part in parts)}
    return dict(turn)


def _get_content_formats(processor: Any, role: str) -> set[type]:
    """Gemma 4 prints the repr of a list in a system turn, and SmolVLM drops a string, both without an error."""
    template = _get_template(processor)
    if (template, role) not in _content_formats:
        formats: set[type] = set()
        question = build_user_turn(build_text_part("?"))
        for content in (_PROBE_TEXT, [build_text_part(_PROBE_TEXT)]):
            turn = {"role": role, "content": content}
            turns = {"user": [turn], "system": [turn, question], "developer": [turn, question]}.get(
                role, [question, turn]
            )
            with suppress(TemplateError, TypeError):
                prompt = processor.apply_chat_template(turns, chat_template=_get_template_argument(processor))
                if _PROBE_TEXT in prompt and repr(_PROBE_TEXT) not in prompt:
                    formats.add(type(content))
        _content_formats[template, role] = formats
    return _content_formats[template, role]


def _get_template(processor: Any) -> str:
    return resolve_chat_template(processor, _get_template_argument(processor))


def _get_template_argument(processor: Any) -> str | None:
    """None for the processor's own template. Phi-4's is on the tokenizer alone once it has been saved."""
    if processor.chat_template:
        return None
    if not processor.tokenizer.chat_template:
        raise OmnisteerError(f"{processor.__class__.__name__} has no chat template. Set processor.chat_template.")
    return processor.tokenizer.chat_template
