"""The private parts of transformers."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from transformers import (
    AutoModelForMultimodalLM,
    Cache,
    GenerationConfig,
    GenerationMixin,
    LogitsProcessor,
    LogitsProcessorList,
)
from transformers.cache_utils import DummyLayer
from transformers.utils import cached_file
from transformers.utils.chat_template_utils import _get_template_variables

from omnisteer.compat.modules import shallow_copy_module
from omnisteer.compat.overrides import override_attributes


def resolve_generation_config(
    model: Any, config: GenerationConfig | None, overrides: Mapping[str, Any]
) -> GenerationConfig:
    """The config with which `model.generate(generation_config=config, **overrides)` would run."""
    return model._prepare_generation_config(config, **overrides)[0]


def build_logits_processors(
    model: Any, config: GenerationConfig, prompt_ids: torch.Tensor, max_new_tokens: int, custom: LogitsProcessor
) -> LogitsProcessorList:
    """The processors that `generate()` applies after `prompt_ids` [1, seq_len], with `custom` as the user's."""
    config = copy.copy(config)
    config.max_length = prompt_ids.shape[1] + max_new_tokens
    model._prepare_special_tokens(config, True, device=prompt_ids.device)
    return model._get_logits_processor(
        config,
        input_ids_seq_length=prompt_ids.shape[1],
        encoder_input_ids=prompt_ids,
        logits_processor=LogitsProcessorList([custom]),
        device=prompt_ids.device,
    )


def get_active_generate_inputs() -> Mapping[str, Any]:
    """The keyword arguments of the outermost `generate()` call on this thread's stack. Empty outside one."""
    code, frame, inputs = inspect.unwrap(GenerationMixin.generate).__code__, inspect.currentframe(), {}
    while frame is not None:
        if frame.f_code is code:
            inputs = frame.f_locals["kwargs"]
        frame = frame.f_back
    return inputs


def validate_model_inputs(model: Any, inputs: Mapping[str, Any]) -> None:
    """Raise ValueError for an input that `model.generate` would reject as unused."""
    model._validate_model_kwargs(dict(inputs))


def compute_position_ids(model: Any, inputs: Mapping[str, Any]) -> torch.Tensor:
    """The `position_ids` with which `generate()` would prefill `inputs`."""
    return model._prepare_position_ids_for_generation(
        inputs.get("input_ids", inputs.get("inputs_embeds")), dict(inputs)
    )


def compute_attention_mask(model: Any, input_ids: torch.Tensor, config: GenerationConfig) -> torch.Tensor:
    """The `attention_mask` that `generate()` infers from the padding in `input_ids`."""
    config = copy.copy(config)
    model._prepare_special_tokens(config, True, device=input_ids.device)
    return model._prepare_attention_mask_for_generation(input_ids, config, {})


def build_cacheless_model(model: Any, forward: Callable[..., Any]) -> Any:
    """A copy of `model` whose `generate()` keeps no cache and calls `forward` with the whole sequences at each step."""

    def prepare_inputs(input_ids: torch.Tensor, inputs_embeds: Any = None, **kwargs: Any) -> dict[str, Any]:
        return {"input_ids": input_ids, "logits_to_keep": 1, "cache": kwargs["cache"]}

    model, empty_cache = shallow_copy_module(model, path=""), Cache(layers=[DummyLayer()])
    override_attributes(empty_cache, get_seq_length=lambda *_: 0)
    override_attributes(
        model,
        forward=forward,
        prepare_inputs_for_generation=prepare_inputs,
        _valid_auto_compile_criteria=lambda *_: False,
        _prepare_cache_for_generation=lambda _, kwargs, *__: kwargs.update(cache=empty_cache),
        _expand_inputs_for_generation=partial(GenerationMixin._expand_inputs_for_generation, model),
        _update_model_kwargs_for_generation=lambda _, kwargs, **__: kwargs,
    )
    return model


class CapabilitiesMixin:
    """Declares that a model supports SDPA, attention backends and full-graph compilation."""

    _supports_sdpa = _supports_attention_backend = _can_compile_fullgraph = True


class RowExpansionMixin:
    """Calls the model's `expand_inputs(expand, expand_size, input_ids, model_kwargs)` to repeat rows for beams."""

    def _expand_inputs_for_generation(
        self: Any, expand_size: int = 1, is_encoder_decoder: bool = False, input_ids: Any = None, **kwargs: Any
    ) -> Any:
        expand = partial(GenerationMixin._expand_inputs_for_generation, self, expand_size, is_encoder_decoder)
        return self.expand_inputs(expand, expand_size, input_ids, kwargs)


class AudioProcessingMixin:
    """Calls the processor's `process_audio(audio, **kwargs)` for the features and each clip's replacement text."""

    def _process_audio(self: Any, audio: Any, **kwargs: Any) -> Any:
        return self.process_audio(audio, **kwargs)


def find_checkpoint_file(name: str, filename: str, revision: str | None) -> str | None:
    """The local path of `filename`, downloaded if necessary. None if it is missing or the hub is unreachable."""
    flags = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    return cached_file(name, filename, revision=revision, **flags)


def is_multimodal_lm_config(config: Any) -> bool:
    """Whether `AutoModelForMultimodalLM` has a class for `config`."""
    return type(config) in AutoModelForMultimodalLM._model_mapping


def build_from_config(model_class: Any, config: Any) -> Any:
    return model_class._from_config(config)


def get_attention_implementation(config: Any) -> str:
    return config._attn_implementation


def set_implementations(config: Any, attention: str | None, experts: str | None) -> None:
    """Select the attention kernel of `config`, and its experts kernel unless `experts` is None."""
    config._attn_implementation = attention
    config._experts_implementation = experts or config._experts_implementation


def set_attention_implementation(config: Any, attention: str) -> None:
    """Select the attention kernel of `config` alone. Its sub-configs keep theirs."""
    config._attn_implementation = {"": attention}


def is_experts_module(module: Any) -> bool:
    """Whether `module` holds experts whose kernel `set_implementations` selects."""
    return hasattr(module, "_apply_gate")


def is_output_capturing_hook(hook: Any) -> bool:
    """Whether transformers installed `hook` to serve `output_hidden_states` and `output_attentions`."""
    return getattr(hook, "__name__", "") == "output_capturing_hook"


def get_audio_processor(processor: Any) -> Any:
    """The feature extractor or audio processor of `processor`, or None."""
    return getattr(processor, "_audio_processor", None)


def resolve_chat_template(processor: Any, chat_template: str | None) -> str:
    return processor._resolve_chat_template(chat_template)


def find_template_variables(chat_template: str) -> set[str]:
    return set(_get_template_variables(chat_template))


def resolve_media_settings(processor: Any, media_processor: Any, group: str, options: Mapping[str, Any]) -> Any:
    """The settings with which `processor(**options)` calls `media_processor`, whose kwargs are called `group`."""
    return media_processor._merge_and_standardize_kwargs(**processor._merge_kwargs(**options)[group])


def wrap_video_preprocessing(video_processor: Any, wrapper: Callable[..., Any]) -> None:
    """Make `video_processor` call `wrapper(preprocess, videos, **settings)` in place of its last stage."""
    override_attributes(video_processor, _preprocess=partial(wrapper, video_processor._preprocess))


def wrap_media_processing(processor: Any, wrapper: Callable[..., Any]) -> None:
    """Make `processor` get the features and replacement texts of videos and audio from `wrapper(process, ...)`."""
    names = ("_process_videos", "_process_audio")
    override_attributes(processor, **{name: partial(wrapper, getattr(processor, name)) for name in names})


def set_conversation_audio(processor: Any, audios: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Make `processor.apply_chat_template` use these `audios` and processor `kwargs` in place of those it collects."""
    collect = processor._multimodal_inputs_from_conversations
    override_attributes(
        processor, _multimodal_inputs_from_conversations=lambda *args: (*collect(*args)[:2], audios, kwargs)
    )
