"""Loads the text model (the thinker) of a Qwen-Omni checkpoint without its speech model (the talker)."""

import copy
import logging
import re
from typing import Any

from transformers import AutoModelForMultimodalLM

from omnisteer.compat.transformers import is_multimodal_lm_config

_TALKER_PREFIXES = ("talker.", "token2wav.", "code2wav.")
# Matches the prefix in a module path or in a regular expression for one, but not in "thinker.*".
_THINKER_PREFIX = re.compile(r"^thinker$|thinker\\?\.(?![*+?])")
_MAX_NEW_TOKENS = 1024  # The default of `thinker_max_new_tokens` in the top class's generate().


def has_thinker(config: Any) -> bool:
    """Whether `config` is that of a top class whose thinker is a multimodal model by itself."""
    thinker_config = getattr(config, "thinker_config", None)
    return hasattr(config, "enable_audio_output") and is_multimodal_lm_config(thinker_config)


def load_thinker(name: str, config: Any, *, device_map: Any, **kwargs: Any) -> Any:
    """`config` is the top class's. transformers removes the "thinker." prefix from the checkpoint's keys."""
    thinker_config = copy.deepcopy(config.thinker_config)
    thinker_config.dtype = config.dtype or thinker_config.dtype
    if quantization_config := getattr(config, "quantization_config", None):
        thinker_config.quantization_config = remove_thinker_prefix(quantization_config)
    logger = logging.getLogger("transformers.modeling_utils")
    logger.addFilter(_filter_load_report)
    try:
        model = AutoModelForMultimodalLM.from_pretrained(
            name, config=thinker_config, device_map=remove_thinker_prefix(device_map), **kwargs
        )
    finally:
        logger.removeFilter(_filter_load_report)
    generation_config = model.generation_config
    for key in [key for key in vars(generation_config) if key.startswith(("thinker_", "talker_", "token2wav_"))]:
        value = vars(generation_config).pop(key)
        if key.startswith("thinker_"):
            setattr(generation_config, key.removeprefix("thinker_"), value)
    if generation_config.max_new_tokens is None and generation_config.max_length is None:
        generation_config.max_new_tokens = _MAX_NEW_TOKENS
    return model


def remove_thinker_prefix(value: Any) -> Any:
    """Rewrite the top class's module paths, anywhere in nested containers, as the thinker's."""
    if isinstance(value, str):
        return _THINKER_PREFIX.sub("", value)
    if isinstance(value, dict):
        return {remove_thinker_prefix(key): remove_thinker_prefix(item) for key, item in value.items()}
    if isinstance(value, list | set | tuple):
        return type(value)(map(remove_thinker_prefix, value))
    return value


def _filter_load_report(record: logging.LogRecord) -> bool:
    """Drop the table of unexpected keys if it lists only the talker's weights."""
    rows = [line for line in record.getMessage().splitlines() if " | " in line][1:]
    return not rows or not all(row.startswith(_TALKER_PREFIXES) for row in rows)
