"""`prepare`: from conversations to tensors that both the plain and the steered model take."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from jinja2 import TemplateError
from transformers import BatchFeature

from omnisteer.errors import OmnisteerError
from omnisteer.inputs import chat
from omnisteer.inputs.chat import Conversation, Part
from omnisteer.inputs.encoding import encode_conversations
from omnisteer.inputs.evidence import Mark, MarkedIds
from omnisteer.inputs.layout import expand_media
from omnisteer.inputs.options import CallOptions, parse_call_options
from omnisteer.inputs.parts import load_part
from omnisteer.inputs.prompt_options import get_prompt_options


def prepare(processor: Any, conversation: Conversation | Sequence[Conversation], **options: Any) -> BatchFeature:
    """Tokenise one conversation or a list of them, with the generation prompt, padded on the left.

    Parts are those of transformers' chat format. Media are local paths, bytes, PIL images or arrays, and a bare array
    of audio is already at the processor's rate. A text part with `"evidence": True` is text evidence; all other text
    is the question. An audio part with `"evidence": False` is a spoken question, which stays in every branch.
    A video part with `"soundtrack": True`, or an array there, includes its audio.

    Videos are downsampled to fit the model's context, and long audio is split into the processor's windows.

    Args:
        **options: Media options such as `fps`, `max_frames`, `max_pixels` and `use_audio_in_video`, which a part's
            keys override; variables of the chat template such as `enable_thinking`, also as `chat_template_kwargs`;
            `system_prompt`; `context_length`; and the processor's own arguments, such as `do_image_splitting`.
            They override the processor's `PromptOptions`. Any other name raises `OmnisteerError`.
    """
    if not hasattr(processor, "tokenizer") or not hasattr(processor, "apply_chat_template"):
        raise OmnisteerError(f"prepare takes a model's processor first, not {type(processor).__name__}.")
    is_batch = isinstance(conversation, Sequence) and conversation and isinstance(conversation[0], list | tuple)
    conversations: Any = conversation if is_batch else [conversation]
    try:
        return _build_inputs(parse_call_options(processor, options), conversations)
    except OmnisteerError:
        raise
    except TemplateError as error:
        raise OmnisteerError(f"The model's chat template refuses this conversation: {error}") from error
    except (ValueError, TypeError) as error:
        raise OmnisteerError(f"The model's processor refuses this conversation: {error}") from error


def _build_inputs(call: CallOptions, conversations: Sequence[Any]) -> BatchFeature:
    video_metadata = _iterate_metadata(call.video_metadata)
    rows = [expand_media(call, _load_conversation(call, turns, video_metadata)) for turns in conversations]
    if next(video_metadata, None) is not None:
        raise OmnisteerError("video_metadata has more entries than the conversations have videos.")
    encode = partial(encode_conversations, call.processor, processor_kwargs=call.processor_kwargs)
    # The variants come first, so that only one set of pixel values is held at a time.
    marks = [_build_mark(row, lambda turns: _get_unpadded_ids(encode([turns]))[0]) for row in rows]
    inputs = encode(rows)
    if not all(mark.is_empty for mark in marks):
        marks = [replace(mark, tokens=tokens) for mark, tokens in zip(marks, _get_unpadded_ids(inputs), strict=True)]
        inputs["input_ids"] = MarkedIds.from_ids(inputs["input_ids"], marks)
    return inputs


def _build_mark(turns: Conversation, tokenize: Callable[[Conversation], tuple[int, ...]]) -> Mark:
    """The mark of `turns`, without its `tokens`. Each variant is encoded by the real template and tokenizer."""

    def tokenize_without_text(turns: Conversation) -> tuple[int, ...] | None:
        stripped = chat.map_parts(turns, lambda part: [] if part.get("evidence") else [part])
        return tokenize(stripped) if any(part.get("evidence") for part in chat.get_parts(turns)) else None

    def remove_audio_evidence(part: Part) -> list[Part]:
        is_removed = part["type"] == "audio" and not _is_question_audio(part)
        return [] if is_removed else [{name: value for name, value in part.items() if name != "soundtrack"}]

    clips = tuple(part["audio"].tobytes() for part in chat.get_parts(turns) if _is_question_audio(part))
    muted = chat.map_parts(turns, remove_audio_evidence)
    without_audio = Mark(tokenize(muted), tokenize_without_text(muted)) if clips else None
    return Mark((), tokenize_without_text(turns), clips, without_audio)


def _is_question_audio(part: Part) -> bool:
    return part["type"] == "audio" and part.get("evidence") is False


def _load_conversation(call: CallOptions, conversation: Any, video_metadata: Iterator[Any]) -> Conversation:
    if not isinstance(conversation, list | tuple) or not conversation:
        raise OmnisteerError('A conversation is a list of turns, such as [{"role": "user", "content": [parts]}].')
    turns = []
    for turn in conversation:
        if not isinstance(turn, Mapping) or not isinstance(turn.get("role"), str):
            raise OmnisteerError('Each turn is a dict, such as {"role": "user", "content": [parts]}.')
        content = turn.get("content") or []
        turns.append(
            {**turn, "content": content if isinstance(content, str) else _load_parts(call, content, video_metadata)}
        )
    system_prompt = get_prompt_options(call.processor).system_prompt
    if system_prompt is not None and not any(turn["role"] in ("system", "developer") for turn in turns):
        turns.insert(0, {"role": "system", "content": system_prompt})
    for media_type in {part["type"] for part in chat.get_parts(turns)} - {"text"}:
        _check_rendered(call.processor, turns, media_type)
    return turns


def _load_parts(call: CallOptions, content: Any, video_metadata: Iterator[Any]) -> list[Part]:
    parts: list[Part] = []
    for part in content:
        if isinstance(part, Mapping) and part.get("type") == "video":
            part = {"video_metadata": next(video_metadata, None), **part}
        # With load_audio_from_video, transformers marks a soundtrack's position by an audio part without a source.
        follows_soundtrack = parts and parts[-1]["type"] == "video" and parts[-1]["video"].soundtrack is not None
        if not (
            follows_soundtrack and isinstance(part, Mapping) and part.keys() == {"type"} and part["type"] == "audio"
        ):
            parts.append(load_part(call, part))
    return parts


def _iterate_metadata(video_metadata: Any) -> Iterator[Any]:
    """The entries of the `video_metadata` option, which is one entry or a possibly nested list."""
    if isinstance(video_metadata, list | tuple):
        for entry in video_metadata:
            yield from _iterate_metadata(entry)
    elif video_metadata is not None:
        yield video_metadata


def _check_rendered(processor: Any, turns: Conversation, media_type: str) -> None:
    others = chat.map_parts(turns, lambda part: [] if part["type"] == media_type else [part])
    if chat.render(processor, turns) == chat.render(processor, others):
        raise OmnisteerError(
            f"This model's chat template ignores {media_type} parts. Leave them out, or fix the template."
        )


def _get_unpadded_ids(inputs: BatchFeature) -> list[tuple[int, ...]]:
    return [
        tuple(ids[mask.bool()].tolist())
        for ids, mask in zip(inputs["input_ids"], inputs["attention_mask"], strict=True)
    ]
