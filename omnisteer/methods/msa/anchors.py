"""The single-modality prompts that MSA is calibrated on."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

from omnisteer.errors import OmnisteerError
from omnisteer.inputs.media import check_media
from omnisteer.methods.context import Conversation
from omnisteer.modalities import MEDIA_TYPE_BY_SUFFIX, MODALITIES

BUNDLED = Path(__file__).parents[2] / "assets" / "anchors"
AnchorData = Mapping[str, Sequence[Any]] | str | Path | None
_QUESTIONS = ("What is this?", "Describe it.", "What is it about?", "Name it in one word.", "What can you tell me?")
_ALIASES = {"image": "vision", "images": "vision", "video": "vision", "videos": "vision"}


def load_anchor_conversations(data: AnchorData) -> dict[str, list[Conversation]]:
    """From the bundled anchors, a directory of vision/*, audio/* and text.txt, or a list of items for each modality.

    An item is a path, an image, an array or a sentence, or else a whole conversation.
    """
    items = data if isinstance(data, Mapping) else _read_directory(BUNDLED if data is None else data)
    conversations: dict[str, list[Conversation]] = {}
    for key, anchors in items.items():
        modality = _ALIASES.get(key, key)
        if modality not in MODALITIES or isinstance(anchors, str | Path):
            raise OmnisteerError(
                f"Anchors are given as {{'vision': [...], 'audio': [...], 'text': [...]}}; fix {key!r}."
            )
        for anchor, question in zip(anchors, cycle(_QUESTIONS)):
            is_conversation = isinstance(anchor, list) and anchor and isinstance(anchor[0], Mapping)
            conversation = (
                anchor
                if is_conversation
                else [{"role": "user", "content": [_build_part(modality, anchor), {"type": "text", "text": question}]}]
            )
            conversations.setdefault(modality, []).append(conversation)
    return conversations


def _build_part(modality: str, anchor: Any) -> dict[str, Any]:
    if modality == "text":
        return {"type": "text", "text": anchor, "evidence": True}
    is_file = isinstance(anchor, str | Path)
    is_video = (
        MEDIA_TYPE_BY_SUFFIX.get(Path(anchor).suffix.lower()) == "video" if is_file else getattr(anchor, "ndim", 0) == 4
    )
    media_type = "audio" if modality == "audio" else "video" if is_video else "image"
    if is_file:
        check_media(media_type, anchor)
    return {"type": media_type, media_type: anchor}


def _read_directory(directory: Any) -> dict[str, Sequence[Any]]:
    layout = "a directory that holds text.txt, one sentence a line, and vision/, audio/ or both; or a dict of lists"
    if not isinstance(directory, str | Path) or not Path(directory).is_dir():
        raise OmnisteerError(
            f"The anchors must be {layout}, not {directory if isinstance(directory, str | Path) else type(directory)}."
        )
    items: dict[str, Sequence[Any]] = {}
    for entry in sorted(Path(directory).iterdir()):
        name = entry.name.lower()
        if name == "text.txt":
            try:
                items["text"] = [line.strip() for line in entry.read_text("utf-8-sig").splitlines() if line.strip()]
            except UnicodeDecodeError as error:
                raise OmnisteerError(f"{entry} is not UTF-8 text. Save it as UTF-8.") from error
        elif entry.is_dir() and _ALIASES.get(name, name) in ("vision", "audio"):
            files = sorted(path for path in entry.rglob("[!.]*") if path.is_file())
            items[name] = [path for path in files if path.name.lower() not in ("thumbs.db", "desktop.ini")]
    if not items:
        raise OmnisteerError(f"{directory} holds no anchors. It must be {layout}.")
    return items
