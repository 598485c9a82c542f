"""A batch of prompts: which evidence each row holds, and the model's inputs for any branch of it."""

import copy
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from omnisteer.compat.transformers import compute_attention_mask
from omnisteer.errors import OmnisteerError, UnsupportedError
from omnisteer.inputs import chat
from omnisteer.inputs.evidence import Mark, MarkedIds, Spans, find_row_marks, get_evidence_spans
from omnisteer.inputs.silence import mute_features
from omnisteer.methods import Branch, Evidence
from omnisteer.modalities import MODALITIES
from omnisteer.models.adapters import Adapter

_MEDIA_KEYS = {"vision": "pixel|patch|image|vi[ds]|mm_encoder", "audio": "audio|sound|feature|input_values|mm_encoder"}


class TokenPrompts:
    """A processor's output."""

    def __init__(self, adapter: Adapter, inputs: Mapping[str, Any]) -> None:
        self._adapter = adapter
        self.marks = getattr(inputs["input_ids"], "marks", ())
        ids = inputs["input_ids"].as_subclass(torch.Tensor)
        self.full = dict(adapter.complete_inputs({**inputs, "input_ids": ids}))
        self._rows = _unpad_rows(ids, self.mask)
        pad_token_id = adapter.processor.tokenizer.pad_token_id if self.marks else None
        self._row_marks = find_row_marks(inputs["input_ids"], self._rows, pad_token_id)
        self._branch_rows: dict[Branch, list[list[int]]] = {}
        self._strips_replies = False
        self.present: list[Evidence] = []
        for mark in self._row_marks:
            present = {adapter.placeholders[token] for token in adapter.placeholders.keys() & mark.tokens}
            if mark.without_audio and mark.without_audio.tokens == mark.tokens:  # Its only audio is the question.
                present.remove("audio")
            self.present.append(frozenset(present if mark.without_text is None else {*present, "text"}))

    @property
    def mask(self) -> torch.Tensor:
        return self.full["attention_mask"]

    def get_inputs(self, branch: Branch) -> dict[str, Any]:
        rows = self.get_token_ids(branch)
        dropped = frozenset().union(*self.present) - branch.keep - {"text"}
        if "audio" in dropped and any(mark.question_audio for mark in self._row_marks):
            inputs = self._adapter.inputs_without(self.full, dropped - {"audio"}) | self._question_audio_inputs
            inputs = {name: value for name, value in inputs.items() if value is not None}
        else:
            inputs = self._adapter.inputs_without(self.full, dropped) if dropped else dict(self.full)
        if transform := branch.pixel_transform:
            inputs |= {name: transform(pixels) for name, pixels in self._select_media(inputs, "vision").items()}
        if branch.mute_audio and any("audio" in present & branch.keep for present in self.present):
            if any(mark.question_audio for mark in self._row_marks):
                raise UnsupportedError("This mode mutes all audio, including a spoken question. Ask it as text.")
            inputs |= mute_features(self._adapter.processor, self._select_media(inputs, "audio"))
        if rows == self._rows and not self._strips_replies:
            return inputs
        inputs.pop("position_ids", None)
        old_ids = inputs.pop("input_ids")
        padding_value = old_ids[self.mask == 0][:1].tolist() or [self._adapter.processor.tokenizer.pad_token_id or 0]
        ids = _pad_left([old_ids.new_tensor(row) for row in rows], padding_value[0])
        for name, value in inputs.items():
            if name.endswith("token_type_ids"):
                # A token's type follows from its id, and only text tokens are ever new.
                types = value.new_zeros(int(max(old_ids.max(), ids.max())) + 1)
                types[old_ids] = value
                inputs[name] = types[ids]
        mask = _pad_left([self.mask.new_ones(len(row)) for row in rows], 0)
        return inputs | {"input_ids": ids, "attention_mask": mask}

    def get_token_ids(self, branch: Branch) -> list[list[int]]:
        """Each row's unpadded tokens in the branch."""
        if branch in self._branch_rows:
            return self._branch_rows[branch]
        rows = []
        for mark, present in zip(self._row_marks, self.present, strict=True):
            dropped = present - branch.keep
            if "audio" in dropped and mark.without_audio:
                mark, dropped = mark.without_audio, dropped - {"audio"}
            row = list(mark.without_text or () if "text" in dropped else mark.tokens)
            if dropped := dropped - {"text"}:
                row = self._adapter.without(row, dropped)
            rows.append(
                self._adapter.prompt_editor.append_question(row, branch.ask)
                if branch.ask or self._strips_replies
                else row
            )
        return self._branch_rows.setdefault(branch, rows)

    def strip_replies(self) -> TokenPrompts:
        """The same prompts, each cut after its generation prompt."""
        stripped = copy.copy(self)
        stripped._strips_replies, stripped._branch_rows = True, {}
        return stripped

    @cached_property
    def questions(self) -> list[str]:
        """Each row's last user turn, without its evidence. Empty if part of the question is spoken."""
        rows = zip(self._row_marks, self.get_token_ids(Branch(frozenset())), strict=True)
        return ["" if mark.question_audio else self._adapter.prompt_editor.extract_question(row) for mark, row in rows]

    @cached_property
    def _question_audio_inputs(self) -> dict[str, Any]:
        """The processor's audio outputs for the spoken questions alone. None for one that they do not need."""
        clips = [[np.frombuffer(clip, np.float32).copy() for clip in mark.question_audio] for mark in self._row_marks]
        turns = [chat.build_user_turn(*({"type": "audio", "audio": clip} for clip in row)) for row in clips if row]
        inputs = chat.encode(self._adapter.processor, [[turn] for turn in turns])
        names = self._adapter.prompt_editor.get_input_names({"audio"}) & self.full.keys()
        names |= {name for name in self.full if name.startswith("audio_")}  # Phi-4 has a mask only for several clips.
        names = {name for name in names if not name.endswith("token_type_ids")}
        return {name: inputs[name].to(self.full[name]) if name in inputs else None for name in names}

    def require_media(self) -> None:
        """Most models read placeholders without their media as if nothing were missing."""
        names = [name for name, value in self.full.items() if not isinstance(value, bool)]
        for modality in frozenset().union(*self.present) - {"text"}:
            if not any(re.search(_MEDIA_KEYS[modality], name) for name in names):
                raise UnsupportedError(
                    f"The prompt holds {modality} tokens, but the inputs hold no {modality}. Pass all of the "
                    "processor's output for the whole conversation, even beside a plain model's cache."
                )

    def _select_media(self, inputs: Mapping[str, Any], modality: str) -> dict[str, torch.Tensor]:
        """The pixel or audio tensors of `inputs`, without their masks and sizes."""
        names = self._adapter.prompt_editor.get_input_names({modality})
        names = {name for name in names if torch.is_tensor(inputs.get(name)) and not re.search("mask|size", name)}
        if modality == "vision":  # Its integer tensors are grids and positions. Audio's may be discrete codes.
            names = {name for name in names if inputs[name].is_floating_point()}
        media = {name: inputs[name] for name in names if inputs[name].ndim > 1}
        if not media:
            source = "pixels" if modality == "vision" else "audio features"
            raise UnsupportedError(
                f"This mode transforms {source}. Pass the processor's {source}, not encoder outputs."
            )
        return media


class EmbeddedPrompts:
    """`inputs_embeds`, with the user's spans."""

    marks = ()

    def __init__(self, inputs: Mapping[str, Any], spans: Spans | None) -> None:
        self.full = dict(inputs)
        if spans is None:
            raise UnsupportedError(
                "inputs_embeds do not say which positions hold which modality. Pass input_ids, or make the call "
                "inside `with omnisteer.evidence_spans(...)`."
            )
        if len(spans) != len(self.mask):
            raise OmnisteerError(f"evidence_spans has {len(spans)} rows and the batch {len(self.mask)}. Give one each.")
        self._spans = [{name: self._parse_spans(name, row[name]) for name in row} for row in spans]
        for row in self._spans:
            for one, other in pairwise(sorted(span for spans in row.values() for span in spans)):
                if one[1] > other[0]:
                    raise OmnisteerError(f"The spans {one} and {other} overlap. Give each position one modality.")
        self.present: list[Evidence] = [frozenset(name for name in row if row[name]) for row in self._spans]
        self.questions = [""] * len(spans)  # Embeddings cannot be read.

    @property
    def mask(self) -> torch.Tensor:
        return self.full["attention_mask"]

    def get_inputs(self, branch: Branch) -> dict[str, Any]:
        if branch.pixel_transform or branch.ask or branch.mute_audio:
            raise UnsupportedError("This mode needs pixels, audio or tokens, so it cannot run on inputs_embeds.")
        if all(present <= branch.keep for present in self.present):
            return self.full
        positions = self.get_token_ids(branch)
        rows = [embeds[is_retained] for embeds, is_retained in zip(self.full["inputs_embeds"], positions, strict=True)]
        mask = _pad_left([self.mask.new_ones(len(row)) for row in rows], 0)
        return {"inputs_embeds": _pad_left(rows, 0), "attention_mask": mask}

    def get_token_ids(self, branch: Branch) -> list[list[int]]:
        """Each row's kept positions, which stand in for its tokens."""
        is_retained = self.mask.bool().cpu().clone()
        for index, row in enumerate(self._spans):
            for start, end in (span for name, spans in row.items() if name not in branch.keep for span in spans):
                is_retained[index, start:end] = False
        if not is_retained.any(1).all():
            raise OmnisteerError("The spans cover a whole prompt. Leave the question outside them.")
        return [row.nonzero().flatten().tolist() for row in is_retained]

    def strip_replies(self) -> EmbeddedPrompts:
        """Embeddings do not show where a reply starts."""
        return self

    def require_media(self) -> None:
        """Embeddings hold their media."""

    def _parse_spans(self, name: str, spans: Sequence[Sequence[int]]) -> list[tuple[int, int]]:
        if name not in MODALITIES:
            raise OmnisteerError(f"evidence_spans takes the keys {', '.join(MODALITIES)}, not {name!r}.")
        try:
            pairs = [(int(start), int(end)) for start, end in spans]
        except (TypeError, ValueError) as error:
            raise OmnisteerError(f"The {name} spans must be a list of (start, end) pairs, not {spans!r}.") from error
        if not all(0 <= start < end <= self.mask.shape[1] for start, end in pairs):
            raise OmnisteerError(f"The {name} spans {pairs} must lie within the {self.mask.shape[1]} positions.")
        return pairs


Prompts = TokenPrompts | EmbeddedPrompts


def read_prompts(adapter: Adapter, inputs: Mapping[str, Any]) -> Prompts:
    present_inputs = {name: value for name, value in inputs.items() if value is not None}
    embedded = "inputs_embeds" in present_inputs
    if embedded:
        present_inputs.pop("input_ids", None)
    tokens = present_inputs.get("inputs_embeds", present_inputs.get("input_ids"))
    if not isinstance(tokens, torch.Tensor) or tokens.ndim != 2 + embedded or not tokens.numel():
        raise OmnisteerError(
            "Expected batched input_ids. Use omnisteer.prepare, or the processor's return_tensors='pt'."
        )
    mask = present_inputs.setdefault(
        "attention_mask", torch.ones(tokens.shape[:2], dtype=torch.long, device=tokens.device)
    )
    if not isinstance(mask, torch.Tensor) or mask.shape != tokens.shape[:2]:
        raise UnsupportedError("attention_mask must be the processor's: one 0 or 1 for each token of the prompt.")
    if not embedded and not adapter.placeholders:
        raise UnsupportedError(
            f"{type(adapter.generation_model).__name__} reads text alone. Give it inputs_embeds, inside "
            "omnisteer.evidence_spans."
        )
    return EmbeddedPrompts(present_inputs, get_evidence_spans()) if embedded else TokenPrompts(adapter, present_inputs)


def infer_attention_mask(generation_model: Any, inputs: Mapping[str, Any], config: GenerationConfig) -> dict[str, Any]:
    """With the attention mask that `generate` would infer if there is none. Padding on the right is refused."""
    ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
    if mask is None and torch.is_tensor(ids) and inputs.get("inputs_embeds") is None:
        mask = compute_attention_mask(generation_model, ids, config)
    if torch.is_tensor(mask) and not mask[..., -1:].all():
        raise OmnisteerError("The batch is padded on the right. Use omnisteer.prepare, or padding_side='left'.")
    return dict(inputs) if mask is None else {**inputs, "attention_mask": mask}


def mark_evidence(adapter: Adapter, inputs: Mapping[str, Any], evidence: Any) -> dict[str, Any]:
    """`inputs` with this text of their prompts marked as evidence, in place of any earlier marks.

    Args:
        evidence: A string that every row holds, or a list with an item for each row: a string, a list of strings, or
            None for a row without text evidence. None leaves `inputs` as they are.
    """
    if evidence is None:
        return dict(inputs)
    if not torch.is_tensor(ids := inputs.get("input_ids")) or ids.ndim != 2:
        raise OmnisteerError("evidence= needs batched input_ids. For inputs_embeds, use omnisteer.evidence_spans.")
    mask = torch.ones(ids.shape) if inputs.get("attention_mask") is None else inputs["attention_mask"]
    rows = _unpad_rows(ids.as_subclass(torch.Tensor), mask)
    earlier_marks = [Mark(tuple(row)) for row in rows]
    if any(mark.question_audio for mark in getattr(ids, "marks", ())):
        earlier_marks = find_row_marks(ids, rows, adapter.processor.tokenizer.pad_token_id)
    items = [evidence] * len(ids) if isinstance(evidence, str) else evidence
    if not isinstance(items, list | tuple) or len(items) != len(ids):
        raise OmnisteerError(
            f"evidence must be a string, or a list with an item for each of the {len(ids)} rows, not {evidence!r:.80}. "
            "Give several texts of one row as a nested list."
        )
    marks = []
    for mark, item in zip(earlier_marks, items, strict=True):
        texts = [item] if isinstance(item, str) else item or []
        if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
            raise OmnisteerError(f"An item of evidence must be a string, a list of strings or None, not {item!r:.80}.")
        marks.append(_mark_texts(adapter, mark, [text for text in texts if text.strip()]))
    return {**inputs, "input_ids": MarkedIds.from_ids(ids, marks)}


def _mark_texts(adapter: Adapter, mark: Mark, texts: Sequence[str]) -> Mark:
    without_text = tuple(adapter.prompt_editor.remove_texts(mark.tokens, texts)) if texts else None
    without_audio = mark.without_audio and _mark_texts(adapter, mark.without_audio, texts)
    return Mark(mark.tokens, without_text, mark.question_audio, without_audio)


def _unpad_rows(ids: torch.Tensor, mask: torch.Tensor) -> list[list[int]]:
    return [row[is_token].tolist() for row, is_token in zip(ids.cpu(), mask.cpu().bool(), strict=True)]


def _pad_left(rows: list[torch.Tensor], padding_value: int) -> torch.Tensor:
    return pad_sequence(rows, batch_first=True, padding_value=padding_value, padding_side="left")
