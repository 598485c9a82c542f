"""The adapter for any model. A family's subclass overrides only what differs."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary, proxy

from torch import nn
from transformers import AutoProcessor, PreTrainedConfig

from omnisteer.errors import OmnisteerError
from omnisteer.inputs import chat
from omnisteer.modalities import MODALITY_OF
from omnisteer.models.adapters import structure
from omnisteer.models.checkpoint.source import get_load_info
from omnisteer.models.prompting.editor import PromptEditor
from omnisteer.models.prompting.reply_format import ReplyFormat
from omnisteer.protocols import Model, Processor

_loaded_processors: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()
_prompt_editors: WeakKeyDictionary[Any, tuple[str, PromptEditor]] = WeakKeyDictionary()


class Adapter:
    """Says where a model's decoder and head are, and which tokens and inputs belong to which modality."""

    steps_together = True  # False gives each branch its own decoding step: slower, for models that padding disturbs.

    def __init__(self, model: Model, processor: Processor | None = None) -> None:
        self.model: Any = model
        self.generation_model_path = structure.find_generation_model(model)
        self.generation_model = model.get_submodule(self.generation_model_path)
        self.explicit_processor = processor

    @cached_property
    def head_path(self) -> str:
        """Like the other paths, relative to `generation_model`."""
        return structure.find_head(self.generation_model)

    @cached_property
    def decoder_path(self) -> str:
        return structure.find_decoder(self.generation_model)

    @cached_property
    def layers_path(self) -> str:
        """The `ModuleList` of the decoder's layers, which layer methods hook."""
        return structure.find_layers(self.generation_model, self.decoder_path)

    @cached_property
    def encoder_paths(self) -> list[str]:
        """These modules run once for each input, however many branches hold it."""
        return list(structure.find_encoders(self.generation_model, self.decoder_path, self.head_path))

    @property
    def head(self) -> Any:
        return self.generation_model.get_submodule(self.head_path)

    @cached_property
    def placeholders(self) -> dict[int, str]:
        """The modality of each token that an encoder's output replaces."""
        placeholders: dict[int, str] = {}
        for media_type, modality in MODALITY_OF.items() if self.encoder_paths else ():
            if (
                getattr(self.generation_model.config, f"{modality}_config", True) is None
            ):  # This checkpoint has no such encoder.
                continue
            tokens = list(_iter_configured_tokens(self.generation_model.config, media_type))
            if self.explicit_processor is not None and media_type in chat.get_supported_media_types(
                self.explicit_processor
            ):
                tokens = [chat.get_placeholder_id(self.explicit_processor, media_type), *tokens]
            placeholders |= dict.fromkeys([token for token in tokens if token is not None][:1], modality)
        return placeholders

    @cached_property
    def modalities(self) -> frozenset[str]:
        """What the model takes. A bare language model takes whatever its owner has embedded."""
        return frozenset({"text", *(self.placeholders or MODALITY_OF).values()})

    @cached_property
    def shared_length_limit(self) -> float:
        """Past this many tokens, a row's result depends on the longest row of its batch, as under LongRoPE."""
        config = self.generation_model.config.get_text_config()
        # Inkling and Llama 4 scale attention by a token's place in the padded cache, once that reaches a floor.
        if floor := getattr(config, "log_scaling_n_floor", None) or getattr(config, "floor_scale", None):
            return floor - 1
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            return rope["original_max_position_embeddings"]
        return config.max_position_embeddings if rope.get("rope_type") == "dynamic" else math.inf

    @cached_property
    def context_length(self) -> float:
        """The maximum length of a prompt and its reply, in tokens."""
        config = self.generation_model.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        length = getattr(config, "max_position_embeddings", None) or math.inf
        if rope.get("rope_type") in ("yarn", "dynamic", "linear"):  # The usual way to extend a context.
            return max(length, int(rope.get("factor") or 1) * rope.get("original_max_position_embeddings", length))
        return length

    @property
    def reply_format(self) -> ReplyFormat:
        return self.prompt_editor.reply_format if self.placeholders else ReplyFormat(None)

    @property
    def processor(self) -> Processor:
        """The one given, or else the checkpoint's."""
        if self.explicit_processor is not None:
            return self.explicit_processor
        if self.head not in _loaded_processors:
            _loaded_processors[self.head] = _load_processor(self.model)
        return _loaded_processors[self.head]

    @property
    def prompt_editor(self) -> PromptEditor:
        processor = self.processor
        learned_for = f"{processor.chat_template}{self.placeholders}"
        if _prompt_editors.get(processor, ("",))[0] != learned_for:
            _prompt_editors[processor] = learned_for, PromptEditor(proxy(processor), self.placeholders)
        return _prompt_editors[processor][1]

    def complete_inputs(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        """The processor's output, with any argument that the model needs besides and that the tokens imply."""
        return inputs

    def without(self, ids: Sequence[int], modalities: Collection[str]) -> list[int]:
        """One unpadded row's tokens, as they would be had "vision", "audio" or both been left out."""
        return self.prompt_editor.remove_modalities(ids, modalities)

    def inputs_without(self, inputs: Mapping[str, Any], modalities: Collection[str]) -> dict[str, Any]:
        """The model's inputs, less those that carry these modalities."""
        removed_names = self.prompt_editor.get_input_names(modalities) - self.prompt_editor.get_input_names(
            self.modalities.difference(modalities)
        )
        retained = {key: value for key, value in inputs.items() if key not in removed_names}
        if encoded := retained.get("mm_encoder_outputs"):
            retained["mm_encoder_outputs"] = {k: v for k, v in encoded.items() if MODALITY_OF[k] not in modalities}
        return retained


def _iter_configured_tokens(config: PreTrainedConfig, media_type: str) -> Iterator[int | None]:
    for name in (f"{media_type}_token_id", f"{media_type}_token_index"):
        yield getattr(config, name, None)
    for inner in vars(config).values():
        if isinstance(inner, PreTrainedConfig):
            yield from _iter_configured_tokens(inner, media_type)


def _load_processor(model: Any) -> Any:
    if (processor := get_load_info(model).processor) is not None:  # It has the revision and the prompt options.
        return processor
    fix = "Pass it yourself, as in wrap(model, processor=processor)."
    if not (name := model.config.name_or_path):
        raise OmnisteerError(f"This model was not loaded from a checkpoint, so its processor cannot be found. {fix}")
    try:
        return AutoProcessor.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise OmnisteerError(f"Cannot load the processor of {name}: {error} {fix}") from error
