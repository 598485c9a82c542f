"""Loads a model and its processor by name."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModel, AutoModelForMultimodalLM, AutoProcessor, PreTrainedConfig
from transformers.utils import FEATURE_EXTRACTOR_NAME, PROCESSOR_NAME

from omnisteer.compat.transformers import is_multimodal_lm_config
from omnisteer.errors import OmnisteerError, UnsupportedError
from omnisteer.inputs.prompt_options import PromptOptions, attach_prompt_options, merge_template_variables
from omnisteer.models.checkpoint import peft_adapters
from omnisteer.models.checkpoint.processor_files import apply_stored_options
from omnisteer.models.checkpoint.source import LoadInfo, Source, get_load_info, reject_revision, set_load_info
from omnisteer.models.checkpoint.stop_tokens import set_stop_tokens
from omnisteer.models.checkpoint.thinker import has_thinker, load_thinker
from omnisteer.models.pocket import is_pocket_directory, load_pocket

_PROCESSOR_FILES = (PROCESSOR_NAME, FEATURE_EXTRACTOR_NAME)


def load(
    name: str | Path,
    *,
    device_map: Any = None,
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    speech: bool = False,
    peft_adapter: str | Path | None = None,
    system_prompt: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    enable_thinking: bool | None = None,
    fps: float | None = None,
    max_frames: int | None = None,
    max_pixels: int | None = None,
) -> tuple[Any, Any]:
    """The unsteered model and its processor. `omnisteer.load` documents the arguments."""
    options = PromptOptions(
        system_prompt=system_prompt,
        template_variables=merge_template_variables(chat_template_kwargs, enable_thinking),
        fps=fps,
        max_frames=max_frames,
        max_pixels=max_pixels,
    )
    use_gpu = torch.cuda.is_available() and device_map != "cpu"
    dtype = _parse_dtype(dtype)
    if str(name) == "pocket" or is_pocket_directory(name):
        reject_revision(name, revision)
        if speech or peft_adapter not in (None, peft_adapters.NO_ADAPTER):
            raise OmnisteerError("The pocket model supports neither speech=True nor peft_adapter. Omit them.")
        model, processor = load_pocket(None if str(name) == "pocket" else Path(name))
        device = device_map.get("") if isinstance(device_map, dict) else device_map
        if device in (None, "auto", "balanced", "sequential"):
            device = "cuda" if use_gpu else "cpu"
        torch.nn.Module.to(model, device, dtype if isinstance(dtype, torch.dtype) else None)
        commit = get_revision(model)
    else:
        try:
            source = Source.resolve(name, revision)
            options = apply_stored_options(source, options)
            model, processor = _load_checkpoint(
                source,
                speech=speech,
                peft_adapter=peft_adapter,
                trust_remote_code=trust_remote_code,
                device_map=device_map or ("auto" if use_gpu else None),
                dtype=dtype or ("auto" if use_gpu else torch.float32),
            )
        except OmnisteerError:
            raise
        except (OSError, ValueError, SafetensorError) as error:
            cause = " ".join(str(error).split())
            raise OmnisteerError(
                f"Cannot load {name}. Give 'pocket', a hub id or a checkpoint directory. {cause}"
            ) from error
        commit = source.commit
    text_model = getattr(model, "thinker", model)
    set_stop_tokens(text_model, processor)
    options = replace(options, context_length=_get_context_length(text_model.config))
    processor = attach_prompt_options(processor, options)
    for owner in (model, text_model):
        set_load_info(owner, LoadInfo(commit, processor))
    return model, processor


def get_revision(model: Any) -> str | None:
    """The hub commit that `load` read the model from, or None for a local directory or a model loaded otherwise.

    The pocket model is assembled from two repositories, so its revision is "REPOSITORY@COMMIT, REPOSITORY@COMMIT".
    """
    return get_load_info(model).revision


def _parse_dtype(dtype: str | torch.dtype | None) -> str | torch.dtype | None:
    if not isinstance(dtype, str) or dtype == "auto":
        return dtype
    if not isinstance(parsed := getattr(torch, dtype, None), torch.dtype):
        raise OmnisteerError(f"Unknown dtype {dtype!r}. Choose float32, bfloat16, float16 or auto.")
    return parsed


def _load_checkpoint(
    source: Source, *, speech: bool, peft_adapter: str | Path | None, trust_remote_code: bool, **kwargs: Any
) -> tuple[Any, Any]:
    base = peft_adapters.find_base_checkpoint(source) or source
    config = _load_config(base, trust_remote_code)
    model_class = _find_model_class(base, config, trust_remote_code)
    if speech:
        _check_speech(base, config)
    if base is source:
        adapter_directory = peft_adapters.select_adapter(source, config, peft_adapter)
    elif peft_adapter is None:
        adapter_directory = peft_adapters.download_adapter(source)
    else:
        raise OmnisteerError(f"{source.name} is itself a PEFT adapter. Omit peft_adapter, or load {base.name}.")
    processor = _load_processor(source, base, trust_remote_code)
    kwargs |= {"revision": base.revision, "trust_remote_code": trust_remote_code, "use_safetensors": True}
    if has_thinker(config) and not speech:
        model = load_thinker(base.name, config, **kwargs)
    else:
        model = model_class.from_pretrained(base.name, **kwargs)
    if adapter_directory:
        peft_adapters.attach_adapter(model, adapter_directory, base)
    return model, processor


def _load_config(source: Source, trust_remote_code: bool) -> Any:
    if PreTrainedConfig.get_config_dict(source.name, revision=source.revision)[0].get("model_type") == "phi4mm":
        raise UnsupportedError(
            f"{source.name} holds Phi-4 in its remote-code format (model_type 'phi4mm'). Load the transformers format: "
            "microsoft/Phi-4-multimodal-instruct with revision='refs/pr/70' and peft_adapter='vision-lora'."
        )
    return AutoConfig.from_pretrained(source.name, revision=source.revision, trust_remote_code=trust_remote_code)


def _find_model_class(source: Source, config: Any, trust_remote_code: bool) -> Any:
    if is_multimodal_lm_config(config):
        return AutoModelForMultimodalLM
    for architecture in config.architectures or ():
        model_class: Any = getattr(transformers, architecture, None)
        if hasattr(model_class, "generate") and any(
            media_type in model_class.input_modalities for media_type in ("image", "video", "audio")
        ):
            return model_class
    if trust_remote_code:
        return AutoModel
    raise UnsupportedError(
        f"{source.name} is a {config.model_type} model, which is text-only or writes no text. "
        "Choose one that takes images, video or audio, or 'pocket'."
    )


def _check_speech(source: Source, config: Any) -> None:
    if not (has_thinker(config) and config.enable_audio_output):
        raise UnsupportedError(f"speech=True needs a Qwen-Omni checkpoint with a talker, and {source.name} has none.")
    if config.model_type == "qwen2_5_omni" and not source.find_file("spk_dict.pt"):
        raise OmnisteerError(
            f"speech=True needs the speaker file spk_dict.pt, which {source.name} lacks. "
            "Copy it from the base checkpoint, or omit speech."
        )


def _load_processor(source: Source, base: Source, trust_remote_code: bool) -> Any:
    """An adapter's own processor takes precedence over its base model's."""
    for candidate in (source, base):
        if (trust_remote_code and candidate is base) or any(map(candidate.find_file, _PROCESSOR_FILES)):
            return AutoProcessor.from_pretrained(
                candidate.name, revision=candidate.revision, trust_remote_code=trust_remote_code
            )
    raise OmnisteerError(
        f"{base.name} has no {' or '.join(_PROCESSOR_FILES)}. Save the processor there with processor.save_pretrained."
    )


def _get_context_length(config: Any) -> int | None:
    text_config = config.get_text_config()
    context_length = getattr(text_config, "max_position_embeddings", None)
    rope = getattr(text_config, "rope_parameters", None) or {}
    if context_length and rope.get("rope_type") == "yarn" and rope.get("factor"):
        # Model cards enable YaRN without raising max_position_embeddings.
        original_length = rope.get("original_max_position_embeddings") or context_length
        return max(context_length, int(original_length * rope["factor"]))
    return context_length
