"""Computes each modality's subspace in a model, and caches the result."""

import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from omnisteer.errors import OmnisteerError
from omnisteer.methods.context import CalibrationRequiredError, ModelContext
from omnisteer.methods.msa.anchors import AnchorData, load_anchor_conversations
from omnisteer.methods.msa.subspaces import Subspaces, check_rank
from omnisteer.utils.cache import get_cache_directory
from omnisteer.utils.files import WriteError

SHIPPED_NAME = "subspaces.safetensors"  # A checkpoint directory may include its own calibration under this name.
DEFAULT_RANK = 64


def calibrate(model: ModelContext, data: AnchorData, rank: int, *, use_prompt_options: bool = True) -> Subspaces:
    """Fit subspaces of `rank` to the head's inputs on the anchors in `data`. See `omnisteer.calibrate`."""
    check_rank(rank, model.hidden_size)
    if not model.accepts_conversations:
        raise OmnisteerError(
            "This model embeds its own media, so omnisteer cannot run anchors through it. Collect the head's input on "
            "single-modality prompts, and pass subspaces=Subspaces.fit({'vision': ..., 'text': ...}, rank)."
        )
    anchors = {name: prompts for name, prompts in load_anchor_conversations(data).items() if name in model.modalities}
    for modality in ("text", *(anchors.keys() - {"text"} or model.modalities)):
        if (count := len(anchors.get(modality, ()))) <= rank:
            raise OmnisteerError(
                f"Rank {rank} needs at least {rank + 1} {modality} anchors, and there are {count}. "
                "Add anchors, or lower the rank."
            )
    states = {
        modality: model.collect_head_inputs(conversations, modality=modality, use_prompt_options=use_prompt_options)
        for modality, conversations in anchors.items()
    }
    return replace(Subspaces.fit(states, rank), fingerprint=model.fingerprints[0], model_name=model.model_name)


def get_default_rank(model: ModelContext) -> int:
    return min(DEFAULT_RANK, model.hidden_size // 4)


def resolve_subspaces(model: ModelContext, source: Any, rank: int | None) -> Subspaces:
    """The subspaces or the file in `source`, checked against the model. For None, the model's default subspaces."""
    if rank is not None:
        check_rank(rank, model.hidden_size)
    if source is None:
        # A lower rank uses the first columns of the default rank, so one calibration serves them all.
        stored_rank = max(rank or 0, get_default_rank(model))
        if (key := (Subspaces, stored_rank)) not in model.artifacts:
            model.artifacts[key] = _load_or_calibrate(model, stored_rank)
        return model.artifacts[key]
    if not isinstance(source, Subspaces | str | Path):
        raise OmnisteerError(f"subspaces must be omnisteer.Subspaces or the path of their file, not {type(source)}.")
    subspaces = source if isinstance(source, Subspaces) else Subspaces.load(source)
    remedy = "Calibrate this model, or leave subspaces out."
    if subspaces.width != model.hidden_size:
        raise OmnisteerError(
            f"These subspaces are for a hidden size of {subspaces.width}, not {model.hidden_size}. {remedy}"
        )
    if subspaces.fingerprint:
        if cause := model.describe_mismatch(subspaces.fingerprint):
            model_name = f" ({subspaces.model_name})" if subspaces.model_name else ""
            raise OmnisteerError(f"These subspaces were made for another model{model_name}: {cause}. {remedy}")
        if subspaces.fingerprint != model.fingerprints[0]:
            subspaces = replace(subspaces, fingerprint=model.fingerprints[0])
    if rank is not None and rank > subspaces.rank:
        raise OmnisteerError(f"These subspaces have rank {subspaces.rank}, not {rank}. Lower it, or calibrate again.")
    return subspaces


def _load_or_calibrate(model: ModelContext, rank: int) -> Subspaces:
    # Workers calibrate all together or not at all, and each node may have a cache of its own.
    if stored := model.get_shared_value(_load_stored_subspaces(model, rank)):
        return stored
    if not model.allows_calibration:
        raise CalibrationRequiredError(f"This mode needs a calibration of rank {rank}, and none is stored.")
    subspaces = calibrate(model, None, rank, use_prompt_options=False)  # The cache key does not cover the options.
    try:
        subspaces.save(_get_cache_path(subspaces.fingerprint, subspaces.rank))
    except WriteError as error:
        warnings.warn(
            f"The calibration was not cached ({error.__cause__}). Set OMNISTEER_CACHE to a writable directory.",
            stacklevel=2,
        )
    return subspaces


def _load_stored_subspaces(model: ModelContext, rank: int) -> Subspaces | None:
    """The default subspaces, if the checkpoint directory or the cache holds them."""
    shipped_paths = [model.checkpoint_directory / SHIPPED_NAME] if model.checkpoint_directory else []
    for path in (*shipped_paths, *(_get_cache_path(fingerprint, rank) for fingerprint in model.fingerprints)):
        with suppress(OmnisteerError):  # A missing or damaged file is recomputed.
            subspaces = Subspaces.load(path)
            if subspaces.fingerprint in model.fingerprints and subspaces.rank == rank:
                return replace(subspaces, fingerprint=model.fingerprints[0])
    return None


def _get_cache_path(model_fingerprint: str | None, rank: int) -> Path:
    return get_cache_directory() / "subspaces" / f"{model_fingerprint}-{rank}.safetensors"
