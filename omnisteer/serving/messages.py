"""From OpenAI's messages to a conversation for `prepare`."""

import io
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from omnisteer.errors import OmnisteerError
from omnisteer.inputs import chat, media
from omnisteer.inputs.chat import Conversation, Part
from omnisteer.inputs.options import parse_call_options
from omnisteer.inputs.parts import load_part
from omnisteer.serving.access import Access, decode_base64
from omnisteer.serving.errors import ApiError
from omnisteer.serving.request import IGNORED_PART_KEYS, InputAudioPart, Message, TextPart


def fetch_media(messages: Sequence[Message], access: Access, max_bytes: int) -> Conversation:
    """The conversation with each media part's bytes. This may block on the network, and needs no model."""
    turns = []
    for turn, message in enumerate(messages):
        parts: list[Part] = []
        for index, part in enumerate(message.content):
            if isinstance(part, TextPart):
                parts.append(part.model_dump(exclude_defaults=True, exclude=IGNORED_PART_KEYS))
                continue
            with _attribute_errors(turn, index):
                if isinstance(part, InputAudioPart):
                    media_type, content = "audio", decode_base64(part.input_audio.data)
                else:
                    media_type = part.type.removesuffix("_url")
                    content = access.read(getattr(part, part.type).url, max_bytes)
            max_bytes -= len(content)
            options = part.model_dump(exclude={"type", part.type, *IGNORED_PART_KEYS}, exclude_none=True)
            parts.append({"type": media_type, media_type: io.BytesIO(content), **options})
        turns.append({"role": "system" if message.role == "developer" else message.role, "content": parts})
    return turns


def decode_media(conversation: Conversation, processor: Any) -> Conversation:
    """Load the media. Small files can decode to large arrays, so the per-file limits apply to the request's total."""
    call = parse_call_options(processor, {})
    pixels, seconds = 0, 0.0
    turns = []
    for turn, message in enumerate(conversation):
        parts = []
        for index, part in enumerate(message["content"]):
            with _attribute_errors(turn, index):
                parts.append(loaded := load_part(call, part))
                if "image" in loaded:
                    pixels += loaded["image"].width * loaded["image"].height
                elif "audio" in loaded:
                    seconds += len(loaded["audio"]) / chat.get_sampling_rate(processor)
                elif "video" in loaded:
                    pixels += math.prod(loaded["video"].size)
                    seconds += loaded["video"].duration
                if pixels > media.MAX_PIXELS or seconds > media.MAX_SECONDS:
                    raise ApiError(
                        f"A request may hold {media.MAX_PIXELS // 10**6} megapixels and {media.MAX_SECONDS // 60} "
                        "minutes of audio and video in all. Send less."
                    )
        turns.append({**message, "content": parts})
    return turns


@contextmanager
def _attribute_errors(turn: int, index: int) -> Iterator[None]:
    try:
        yield
    except OmnisteerError as error:
        cause = error if isinstance(error, ApiError) else ApiError(str(error))
        param = f"messages[{turn}].content[{index}]"
        raise ApiError(f"{param}: {cause}", status=cause.status, param=param, code=cause.code) from None
