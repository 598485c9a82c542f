"""Combines the pretrained models from the hub with a directory's weights."""

import math
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForMultimodalLM, AutoProcessor, GenerationConfig, SiglipVisionConfig
from transformers.utils import logging

from omnisteer.errors import OmnisteerError
from omnisteer.models.checkpoint.source import LoadInfo, set_load_info
from omnisteer.models.pocket.modeling import PocketAudioProjector, PocketConfig, PocketForConditionalGeneration
from omnisteer.models.pocket.processing import WINDOW_SECONDS, PocketProcessor
from omnisteer.models.pocket.storage import REBUILD, SHIPPED, WEIGHTS, Manifest, read_manifest, read_weights

PROJECTOR = "model.audio_projector."
_WHISPER_FRAMES_PER_SECOND = 50

AutoConfig.register(PocketConfig.model_type, PocketConfig)
AutoModelForMultimodalLM.register(PocketConfig, PocketForConditionalGeneration)
AutoProcessor.register(PocketConfig, PocketProcessor)


def load_pocket(directory: Path | None = None) -> tuple[PocketForConditionalGeneration, PocketProcessor]:
    """Load the shipped pocket model, or the one that scripts/build_pocket.py wrote to `directory`, in float32."""
    directory = SHIPPED if directory is None else Path(directory).resolve()
    model, processor = assemble(read_manifest(directory), read_weights(directory))
    model.name_or_path = model.config.name_or_path = str(directory)
    return model, processor


def assemble(
    manifest: Manifest, trained_weights: dict[str, torch.Tensor] | None
) -> tuple[PocketForConditionalGeneration, PocketProcessor]:
    """Build the model. Without joining weights, the decoder is the backbone's and the projector is untrained."""
    try:
        processor = PocketProcessor.from_manifest(manifest)
        config = _build_config(manifest, processor)
        paths = {
            name: hf_hub_download(name, "model.safetensors") for name in (manifest.backbone, manifest.audio_encoder)
        }
        state = _load_pretrained_weights(paths, manifest, config)
    except OSError as error:
        raise OmnisteerError(
            f"The pocket model needs {manifest.backbone} and {manifest.audio_encoder} from the Hugging Face hub, "
            f"once. Check the connection and HF_HUB_OFFLINE. The hub client said: {error}"
        ) from error
    state |= PocketAudioProjector(config).state_dict(prefix=PROJECTOR)
    if trained_weights is not None:
        _merge_weights(state, trained_weights, manifest)
    progress_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        model = PocketForConditionalGeneration.from_pretrained(
            None, config=config, state_dict=state, dtype=torch.float32
        )
    finally:
        if progress_enabled:
            logging.enable_progress_bar()
    tokenizer = processor.tokenizer
    model.generation_config = GenerationConfig(
        bos_token_id=tokenizer.bos_token_id, eos_token_id=tokenizer.eos_token_id, pad_token_id=tokenizer.pad_token_id
    )
    # The hub cache stores a file under snapshots/COMMIT/.
    set_load_info(model, LoadInfo(", ".join(f"{name}@{Path(path).parent.name}" for name, path in paths.items())))
    return model, processor


def _build_config(manifest: Manifest, processor: PocketProcessor) -> PocketConfig:
    # The raw file, since SmolVLM2's own top-level config has a padding id outside its vocabulary, and warns.
    backbone, _ = PocketConfig.get_config_dict(manifest.backbone)
    audio_config = AutoConfig.from_pretrained(
        manifest.audio_encoder, max_source_positions=WINDOW_SECONDS * _WHISPER_FRAMES_PER_SECOND
    )
    return PocketConfig(
        text_config=backbone["text_config"],
        # SmolVLM2's encoder is SigLIP's, with extra handling for the tiles of a large image, which is not needed.
        vision_config=SiglipVisionConfig.from_dict(
            {name: backbone["vision_config"][name] for name in ("hidden_size", "num_attention_heads", "patch_size")}
            | {"image_size": manifest.image_side, "vision_use_head": False}
        ),
        audio_config=audio_config,
        scale_factor=backbone["scale_factor"],
        image_token_id=processor.image_token_id,
        audio_token_id=processor.audio_token_id,
    )


def _load_pretrained_weights(
    paths: dict[str, str], manifest: Manifest, config: PocketConfig
) -> dict[str, torch.Tensor]:
    backbone = load_file(paths[manifest.backbone])
    whisper = load_file(paths[manifest.audio_encoder])
    state = {name.replace("model.text_model.", "model.language_model."): tensor for name, tensor in backbone.items()}
    for name, tensor in whisper.items():
        if name.startswith("model.encoder."):
            state[name.replace("model.encoder.", "model.audio_tower.")] = tensor
    positions = "model.audio_tower.embed_positions.weight"
    state[positions] = state[positions][: config.audio_config.max_source_positions]
    positions = "model.vision_model.embeddings.position_embedding.weight"
    state[positions] = _resize_grid(state[positions], manifest.image_side // config.vision_config.patch_size)
    return state


def _resize_grid(table: torch.Tensor, side: int) -> torch.Tensor:
    """Interpolate patch positions, [patches, width]. SmolVLM2's nearest-neighbour lookup is far less accurate."""
    grid = table.double().T.unflatten(1, (math.isqrt(len(table)), -1))
    return torch.nn.functional.interpolate(grid[None], size=side, mode="bicubic")[0].flatten(1).T.float().contiguous()


def _merge_weights(
    state: dict[str, torch.Tensor], trained_weights: dict[str, torch.Tensor], manifest: Manifest
) -> None:
    """Load the projector, and merge each low-rank pair, NAME.up @ NAME.down, into NAME.weight."""
    try:
        for name in state:
            if name.startswith(PROJECTOR):
                state[name] = trained_weights[name].view_as(state[name])
        for layer in (name.removesuffix(".up") for name in trained_weights if name.endswith(".up")):
            # In float64, so that the weights, and with them the fingerprint, are the same on every machine.
            update = trained_weights[f"{layer}.up"].double() @ trained_weights[f"{layer}.down"].double()
            state[f"{layer}.weight"] = (state[f"{layer}.weight"] + update).float()
    except (KeyError, RuntimeError) as error:
        raise OmnisteerError(f"{WEIGHTS} does not fit {manifest.backbone}: {error}. {REBUILD}") from error
