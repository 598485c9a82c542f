"""PEFT adapters: a checkpoint that holds only an adapter, and Phi-4's per-modality LoRAs."""

import json
from pathlib import Path
from typing import Any

from transformers.utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME, is_peft_available

from omnisteer.errors import OmnisteerError
from omnisteer.models.checkpoint.source import Source
from omnisteer.models.checkpoint.thinker import remove_thinker_prefix

NO_ADAPTER = "none"
_PHI4_ADAPTERS = {"vision-lora": "prompts with an image, with or without audio", "speech-lora": "audio without images"}


def find_base_checkpoint(source: Source) -> Source | None:
    """The base model's checkpoint if `source` holds a PEFT adapter and no full weights, else None."""
    if (path := source.find_file(ADAPTER_CONFIG_NAME)) is None:
        return None
    _require_peft(source.name)
    if Path(source.name).is_dir() and any(Path(source.name).glob("model*.safetensors")):
        return None  # from_pretrained loads an adapter that is stored beside its base weights.
    adapter_config = json.loads(path.read_bytes())
    if not (base_name := adapter_config.get("base_model_name_or_path")):
        raise OmnisteerError(
            f"{path} has no base_model_name_or_path. Load the base model with peft_adapter={source.name!r}."
        )
    return Source.resolve(base_name, None if Path(base_name).is_dir() else adapter_config.get("revision"))


def select_adapter(source: Source, config: Any, peft_adapter: str | Path | None) -> Path | None:
    """The local directory of `peft_adapter`, which is a subdirectory of `source`, a directory or a hub id."""
    if peft_adapter is None:
        candidates = _PHI4_ADAPTERS if config.model_type == "phi4_multimodal" else {}
        if bundled := [name for name in candidates if source.may_have_file(f"{name}/{ADAPTER_CONFIG_NAME}")]:
            choices = "; ".join(f"{name!r} for {_PHI4_ADAPTERS[name]}" for name in bundled)
            raise OmnisteerError(
                f"{source.name} needs one of its LoRA adapters to read media, and all branches of a prompt must use "
                f"the same one. Set peft_adapter (--peft-adapter) to {choices}; or {NO_ADAPTER!r} for the base weights."
            )
    if peft_adapter in (None, NO_ADAPTER):
        return None
    is_relative = not Path(peft_adapter).is_absolute() and ".." not in Path(peft_adapter).parts
    if peft_adapter in _PHI4_ADAPTERS or (is_relative and source.find_file(f"{peft_adapter}/{ADAPTER_CONFIG_NAME}")):
        return download_adapter(source, f"{peft_adapter}/")
    return download_adapter(Source.resolve(peft_adapter))


def download_adapter(source: Source, prefix: str = "") -> Path:
    _require_peft(source.name)
    for filename in (ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME):
        if (path := source.find_file(prefix + filename)) is None:
            raise OmnisteerError(f"{source.name} has no {prefix}{filename}. Give a PEFT adapter saved as safetensors.")
    return Path(str(path)).parent


def attach_adapter(model: Any, directory: Path, base: Source) -> None:
    """Load and activate the adapter. It may have been trained on Qwen's top class or on its thinker."""
    from peft import PeftConfig

    peft_config: Any = PeftConfig.from_pretrained(str(directory))
    if not hasattr(model, "thinker"):
        for name in ("target_modules", "exclude_modules", "modules_to_save", "rank_pattern", "alpha_pattern"):
            if value := getattr(peft_config, name, None):
                setattr(peft_config, name, remove_thinker_prefix(value))
    # save_pretrained writes only the adapter, and these two fields lead back to the base weights.
    peft_config.base_model_name_or_path, peft_config.revision = base.name, base.commit
    if missing_keys := model.load_adapter(str(directory), peft_config=peft_config).missing_keys:
        raise OmnisteerError(
            f"The adapter in {directory} does not fit {type(model).__name__}: it lacks {len(missing_keys)} weights, "
            f"such as {min(missing_keys)}. Merge it into the model that it was trained on, and load the result."
        )


def _require_peft(name: str) -> None:
    if not is_peft_available():
        raise OmnisteerError(f"{name} uses a PEFT adapter, which needs the peft package. Run: pip install peft")
