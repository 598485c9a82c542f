"""Content-based identities of a model and a processor. Neither depends on the checkpoint's path."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from numbers import Real
from operator import attrgetter
from typing import Any

import torch
from accelerate.utils import align_module_device

from omnisteer.compat.peft import get_adapter_state, is_adapter_layer
from omnisteer.inputs.prompt_options import get_prompt_options
from omnisteer.models.adapters.structure import find_generation_model, unwrap
from omnisteer.utils.hashing import hash_json

_CHUNK_SIZE = 2**22
# Metadata, and settings that greedy decoding with an explicit max_new_tokens does not read.
_IGNORED_GENERATION_KEYS = {"transformers_version", "max_length", "max_new_tokens", "do_sample", "temperature"}
_IGNORED_GENERATION_KEYS |= {"top_k", "top_p", "min_p", "typical_p", "use_cache", "cache_implementation"}
_IGNORED_GENERATION_KEYS |= {"output_attentions", "output_hidden_states", "output_scores", "return_dict_in_generate"}


def compute_fingerprint(model: Any) -> str:
    """WEIGHTS_DIGEST, or WEIGHTS_DIGEST-ADAPTER_DIGEST for a model with PEFT adapters."""
    return "-".join(filter(None, [_hash_weights(model), hash_adapter_state(model)]))


def get_accepted_fingerprints(model: Any) -> list[str]:
    """The fingerprints that a stored artifact of this model may carry, starting with `fingerprint(model)`.

    Version 0.1.0 stored the weights digest alone. That identifies a model with adapters only if it has just one,
    enabled and at its configured scale.
    """
    current = compute_fingerprint(model)
    layers = [layer for _, layer in _iter_adapter_layers(model)]
    containers = [attrgetter(attribute)(layer) for layer in layers for attribute in layer.adapter_layer_names]
    if len({name for container in containers for name in container}) == 1 and all(map(_has_default_state, layers)):
        return [current, current.partition("-")[0]]
    return [current]


def describe_mismatch(stored_fingerprint: str, current_fingerprint: str) -> str:
    """Which component of two unequal fingerprints differs."""
    if stored_fingerprint.partition("-")[0] != current_fingerprint.partition("-")[0]:
        return "its weights differ"
    return "its active PEFT adapters or their scaling differ"


def hash_adapter_state(model: Any) -> str:
    """A digest of which PEFT adapters are active, merged and how scaled; empty without any. It reads no weights."""
    states = {path: get_adapter_state(layer) for path, layer in _iter_adapter_layers(model)}
    return hash_json(states) if states else ""


def describe_model(model: Any) -> dict[str, Any]:
    """The properties of a model that determine its greedy replies."""
    layers = [layer for _, layer in _iter_adapter_layers(model) if not layer.disable_adapters]
    config = _get_generation_model(model).generation_config.to_diff_dict()
    keys = sorted(key for key in config.keys() - _IGNORED_GENERATION_KEYS if not key.startswith("_"))
    return {
        "weights": compute_fingerprint(model),
        "dtype": str(model.dtype),
        "adapters": sorted({name for layer in layers for name in layer.active_adapters}),
        "generation_config": {key: config[key] if isinstance(config[key], Real) else str(config[key]) for key in keys},
    }


def describe_processor(processor: Any) -> dict[str, Any]:
    """The properties of a processor that determine the model's inputs."""
    tokenizer = getattr(processor, "tokenizer", processor)
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        # Each call of the tokenizer overwrites the backend's padding and truncation.
        vocabulary = json.loads(backend.to_str()) | {"padding": None, "truncation": None}
    else:
        vocabulary = tokenizer.get_vocab()
    return {
        "processor": hash_json(_drop_paths(processor.to_dict()) if hasattr(processor, "to_dict") else None),
        "tokenizer": hash_json([vocabulary, tokenizer.special_tokens_map]),
        "chat_template": hash_json(getattr(processor, "chat_template", None) or tokenizer.chat_template),
        "prompt_options": get_prompt_options(processor).to_dict(),
    }


def _drop_paths(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        str(key): _drop_paths(value) if isinstance(value, Mapping) else value
        for key, value in settings.items()
        if not str(key).endswith("name_or_path")
    }


def _get_generation_model(model: Any) -> Any:
    unwrapped = unwrap(model)
    return unwrapped.get_submodule(find_generation_model(unwrapped))


def _iter_adapter_layers(model: Any) -> Iterator[tuple[str, Any]]:
    for path, module in _get_generation_model(model).named_modules():
        if is_adapter_layer(module):
            yield path, module


def _has_default_state(layer: Any) -> bool:
    return not layer.disable_adapters and all(
        layer.scaling[name] in (alpha / layer.r[name], alpha / layer.r[name] ** 0.5)
        for name, alpha in getattr(layer, "lora_alpha", {}).items()
    )


@torch.no_grad()
def _hash_weights(model: Any) -> str:
    """A digest of every weight, rounded to bfloat16, so that it depends on neither the device nor an upcast."""
    digest = hashlib.sha256()
    for path, module in _get_generation_model(model).named_modules():
        if next(module.parameters(recurse=False), None) is not None:
            with align_module_device(module):  # Fetches offloaded weights.
                for name, weight in module.named_parameters(recurse=False):
                    digest.update(f"{path}.{name}{tuple(weight.shape)}".encode())
                    checksums = [_compute_checksums(chunk) for chunk in weight.flatten().split(_CHUNK_SIZE)]
                    digest.update(torch.cat(checksums).cpu().numpy().data)
    return digest.hexdigest()[:32]


def _compute_checksums(values: torch.Tensor) -> torch.Tensor:
    """Integer sums of the bit patterns, which are exact in any reduction order and fast on any device."""
    bits = values.to(torch.bfloat16).view(torch.int16)
    return torch.nn.functional.pad(bits, (0, -len(bits) % 1024)).view(-1, 1024).sum(1, dtype=torch.int32)
