"""Activation addition (Turner et al., arXiv 2308.10248), and the file of the layer-wise probes' directions."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from omnisteer.errors import OmnisteerError
from omnisteer.methods.base import Method
from omnisteer.methods.context import ModelContext
from omnisteer.methods.layers import TOKEN_ROLES, LayerContext, LayerMethod, get_role_index
from omnisteer.modalities import MODALITIES, MODALITY_OF
from omnisteer.utils.files import write_atomically

DIRECTIONS_FILENAME = "probe_directions.safetensors"
_FORMAT, _FORMAT_VERSION = "omnisteer.probe_directions", "1"


@dataclass(frozen=True, kw_only=True, eq=False)
class SteeringVector(LayerMethod):
    """h = h + scale * direction, at the output of one layer.

    Attributes:
        direction: A tensor [hidden], or [layers + 1, hidden] with a row for each layer. Or the path of a safetensors
            file that holds one, or of the output directory of `omnisteer probe`.
        modality: Selects the probe of "vision", "audio" or "text", or the file's tensor of that name.
        layer: 0 is the embeddings, as in the probes' curves. By default the middle layer.
        positions: The roles of the tokens that are edited, joined by "+", or "all".
    """

    name = "steering_vector"
    uses_branches = False

    direction: torch.Tensor | Path | str | None = None
    modality: str | None = None
    layer: int | None = None
    scale: float = 1.0
    positions: str = "prompt_end+reply"

    def __post_init__(self) -> None:
        if not isinstance(self.direction, torch.Tensor | Path | str | None):
            raise OmnisteerError(f"direction must be a tensor or a path, not {self.direction!r:.80}.")
        if self.modality is not None:
            self._check_choice("modality", (*MODALITIES, "image"))
        if self.layer is not None:
            self._check_range("layer", 0, integer=True)
        self._check_range("scale", -1e6, 1e6)
        for role in self._get_roles():
            get_role_index(role)

    def setup(self, model: ModelContext) -> Method:
        (layer,) = self.resolve_layers(model.layer_count)
        if (direction := self.direction) is None:
            raise OmnisteerError(
                "Mode 'steering_vector' needs direction: a tensor, a safetensors file, or the output directory of "
                "`omnisteer probe`."
            )
        if not isinstance(direction, torch.Tensor):
            direction = _load_direction(Path(direction).expanduser(), self.modality, layer, model)
        if direction.shape not in ((model.hidden_size,), (model.layer_count + 1, model.hidden_size)):
            raise OmnisteerError(
                f"direction has the shape {list(direction.shape)}. This model needs [{model.hidden_size}], or "
                f"[{model.layer_count + 1}, {model.hidden_size}] with a row for the embeddings and for each layer."
            )
        if not direction.isfinite().all():
            raise OmnisteerError("direction holds NaN or infinite values. Give a finite tensor.")
        return replace(self, direction=direction, layer=layer)

    def select_layers(self, layer_count: int) -> Iterable[int]:
        return [layer_count // 2 if self.layer is None else self.layer]

    def edit_layer(self, hidden: torch.Tensor, context: LayerContext) -> torch.Tensor:
        assert isinstance(self.direction, torch.Tensor)
        direction = self.direction[context.layer] if self.direction.ndim == 2 else self.direction
        return hidden + context.get_mask(*self._get_roles()) * (self.scale * direction.to(hidden.device))

    def settings(self) -> dict[str, Any]:
        if not isinstance(self.direction, torch.Tensor):
            return super().settings() | {"direction": self.direction and str(self.direction)}
        digest = hashlib.sha256(self.direction.detach().float().cpu().numpy().tobytes()).hexdigest()
        return super().settings() | {"direction": digest[:16]}

    def _get_roles(self) -> Iterable[str]:
        return TOKEN_ROLES if self.positions == "all" else str(self.positions).split("+")


def save_directions(path: Path, directions: Mapping[str, torch.Tensor], fingerprint: str) -> None:
    """Write the probes' `directions`, [layers + 1, hidden] for each modality, of the model with `fingerprint`."""
    metadata = {"format": _FORMAT, "format_version": _FORMAT_VERSION, "fingerprint": fingerprint}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(save(dict(directions), metadata))


def _load_direction(path: Path, modality: str | None, layer: int, model: ModelContext) -> torch.Tensor:
    path = path / DIRECTIONS_FILENAME if path.is_dir() else path
    name = MODALITY_OF.get(modality or "", modality)
    try:
        with safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            name = names[0] if name is None and len(names) == 1 else name
            direction = file.get_tensor(name).clone() if name in names else None
    except (OSError, SafetensorError) as error:
        raise OmnisteerError(
            f"Cannot read direction={path}: {error}. Give a safetensors file, or run `omnisteer probe --out DIRECTORY`."
        ) from error
    is_probe = metadata.get("format") == _FORMAT
    if is_probe and (version := metadata.get("format_version")) != _FORMAT_VERSION:
        raise OmnisteerError(f"{path} has format version {version}, which is newer than this omnisteer. Upgrade it.")
    if direction is None:
        raise OmnisteerError(
            f"{path} has no direction for modality={modality!r}. It holds: {', '.join(names) or 'none'}."
            + " A probe is skipped if too few replies follow its modality, or too few do not." * is_probe
        )
    if not is_probe:
        return direction
    if mismatch := model.describe_mismatch(metadata.get("fingerprint", "")):
        raise OmnisteerError(f"{path} belongs to another model: {mismatch}. Run `omnisteer probe` on this one.")
    if layer == model.layer_count or not direction[layer].any():
        cause = "reads the output of the final norm" if layer == model.layer_count else "found no direction"
        raise OmnisteerError(f"The probe of layer={layer} {cause}. Choose a layer from 1 to {model.layer_count - 1}.")
    return direction[layer]
