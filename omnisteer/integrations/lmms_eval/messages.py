"""From an lmms-eval task's document to a conversation for `prepare`."""

import mimetypes
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from omnisteer.errors import UnsupportedError
from omnisteer.inputs import chat, media
from omnisteer.inputs.audio import is_decoded_audio
from omnisteer.inputs.chat import Conversation, Part
from omnisteer.inputs.options import MEDIA_KEYS
from omnisteer.modalities import MODALITY_OF


def build_conversation(
    doc_to_messages: Callable[..., Any], document: Any, context: str, *, soundtrack: bool
) -> Conversation:
    """With `soundtrack`, each video file includes its audio track, unless the task has an audio part."""
    task = doc_to_messages.__self__  # type: ignore[attr-defined]
    if task.config.doc_to_messages is None:
        # lmms-eval would build these messages itself, and classify the decoded audio of its audio tasks as video.
        visuals = task.doc_to_visual(document) or []
        parts = [_build_part(_infer_media_type(visual), visual, {}) for visual in visuals]
        turns = [chat.build_user_turn(*parts, chat.build_text_part(context))]
    else:
        turns = [
            {"role": message["role"], "content": [_convert_part(part) for part in chat.get_parts([message])]}
            for message in doc_to_messages(document)
        ]
    parts = chat.get_parts(turns)
    if soundtrack and not any(part["type"] == "audio" for part in parts):
        for part in parts:
            if media.is_file_source(part.get("video")):
                part.setdefault("use_audio_in_video", True)
    return turns


def _convert_part(part: Mapping[str, Any]) -> Part:
    """lmms-eval's message schema allows extra keys, which tasks use for their own data."""
    if part["type"] == "text":
        return {name: part[name] for name in ("type", "text", "evidence") if name in part}
    return _build_part(part["type"], part["url"], part)


def _infer_media_type(visual: Any) -> str:
    if isinstance(visual, Image.Image):
        return "image"
    if isinstance(visual, Mapping) and "type" in visual:
        return visual["type"]
    if is_decoded_audio(visual):
        return "audio"
    name = visual.get("path") if isinstance(visual, Mapping) else visual
    media_type = (mimetypes.guess_file_type(name)[0] or "").partition("/")[0] if isinstance(name, str | Path) else None
    if media_type not in MODALITY_OF:
        raise UnsupportedError(f"Cannot infer the media type of {name!r:.100}. Give the task a doc_to_messages.")
    return media_type


def _build_part(media_type: str, source: Any, options: Mapping[str, Any]) -> Part:
    if isinstance(source, Mapping):
        options = {**source, **options}
        if not is_decoded_audio(source):
            source = source.get("bytes") or source.get("url") or source.get("path")
    renamed = {"start_time": f"{media_type}_start", "end_time": f"{media_type}_end"}
    options = {renamed.get(name, name): value for name, value in options.items() if value is not None}
    known_options = {name: options[name] for name in MEDIA_KEYS[media_type] if name in options}
    return {"type": media_type, media_type: source, **known_options}
