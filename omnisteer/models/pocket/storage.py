"""The directory that holds a pocket model: a manifest, and the weights that join its two pretrained halves."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from omnisteer.errors import OmnisteerError

SHIPPED = Path(__file__).parents[2] / "assets" / "pocket"
FORMAT_VERSION = 1
MANIFEST = "pocket.json"
WEIGHTS = "joining.safetensors"
REBUILD = "Rebuild the directory with scripts/build_pocket.py."


@dataclass(frozen=True)
class Manifest:
    """What the joining weights were built for."""

    backbone: str  # The hub id of a SmolVLM2 model.
    audio_encoder: str  # The hub id of a Whisper model.
    image_side: int
    labels: dict[str, list[str]]  # By domain.


def is_pocket_directory(path: str | Path) -> bool:
    """Whether `path` is a directory written by scripts/build_pocket.py."""
    return (Path(path) / MANIFEST).is_file()


def read_manifest(directory: Path) -> Manifest:
    path = directory / MANIFEST
    try:
        fields = dict(json.loads(path.read_bytes()))
        version = fields.pop("format_version", None)
        if version == FORMAT_VERSION:
            return Manifest(**fields)
    except (OSError, ValueError, TypeError) as error:
        raise OmnisteerError(f"Cannot read {path}: {error}. {REBUILD}") from error
    raise OmnisteerError(f"{path} has format version {version}, and this omnisteer reads {FORMAT_VERSION}. {REBUILD}")


def read_weights(directory: Path) -> dict[str, torch.Tensor]:
    try:
        return {name: tensor.float() for name, tensor in load_file(directory / WEIGHTS).items()}
    except (OSError, SafetensorError) as error:
        raise OmnisteerError(f"Cannot read {directory / WEIGHTS}: {error}. {REBUILD}") from error


def write_directory(directory: Path, manifest: Manifest, weights: dict[str, torch.Tensor]) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    half_weights = {name: tensor.detach().half().contiguous() for name, tensor in weights.items()}
    save_file(half_weights, directory / WEIGHTS, metadata={"format_version": str(FORMAT_VERSION)})
    fields = {"format_version": FORMAT_VERSION, **asdict(manifest)}
    (directory / MANIFEST).write_text(json.dumps(fields, indent=1) + "\n", encoding="utf-8")
    # This is where AutoProcessor looks, so it finds the processor from the model's `name_or_path`.
    (directory / "processor_config.json").write_text('{"processor_class": "PocketProcessor"}\n', encoding="utf-8")
