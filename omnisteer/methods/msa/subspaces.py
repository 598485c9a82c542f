"""MSA's calibration: an orthonormal basis for each modality, and the file that holds them."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from omnisteer.errors import OmnisteerError
from omnisteer.modalities import MODALITIES
from omnisteer.utils.files import write_atomically

FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False, repr=False)
class Subspaces:
    """Each basis is [hidden, k], or None for a modality that the model does not take.

    Calibrated subspaces carry their model's fingerprint, and fit that model alone. Hand-built ones carry none, and
    fit any model of their width.
    """

    vision: torch.Tensor | None = None
    audio: torch.Tensor | None = None
    text: torch.Tensor | None = None
    fingerprint: str | None = None
    model_name: str | None = None

    def __post_init__(self) -> None:
        for modality, matrix in self.bases.items():
            basis = torch.as_tensor(matrix).detach().to("cpu", torch.float32, copy=True).contiguous()
            if basis.ndim != 2 or not basis.numel() or not basis.isfinite().all():
                raise OmnisteerError(
                    f"The {modality} basis must be a finite [hidden, k] matrix, not {list(basis.shape)}."
                )
            check_rank(basis.shape[1], basis.shape[0])
            object.__setattr__(self, modality, basis)
        if self.text is None or len(self.bases) < 2:
            raise OmnisteerError("Subspaces need a text basis, and a vision or an audio one, or both.")
        if any(len(basis) != self.width for basis in self.bases.values()):
            raise OmnisteerError(f"The bases must all have one row for each hidden feature, but they are {self}.")

    def __repr__(self) -> str:
        return f"Subspaces({', '.join(f'{name}={list(basis.shape)}' for name, basis in self.bases.items())})"

    @property
    def bases(self) -> dict[str, torch.Tensor]:
        return {modality: basis for modality in MODALITIES if (basis := getattr(self, modality)) is not None}

    @property
    def width(self) -> int:
        return len(self.bases["text"])

    @property
    def rank(self) -> int:
        return min(basis.shape[1] for basis in self.bases.values())

    @cached_property
    def digest(self) -> str:
        contents = b"".join(name.encode() + basis.numpy().tobytes() for name, basis in self.bases.items())
        return hashlib.sha256(contents).hexdigest()[:16]

    @classmethod
    def fit(cls, states: Mapping[str, torch.Tensor], rank: int) -> Subspaces:
        """The top right singular vectors of each modality's centred hidden states, [prompts, hidden]."""
        bases = {}
        for modality, hidden in states.items():
            centred = hidden.double().cpu() - hidden.double().cpu().mean(0)
            _, values, vectors = torch.linalg.svd(centred, full_matrices=False)
            numerical_rank = int((values > 1e-5 * values[0] + 1e-6 * hidden.norm().item()).sum())
            if numerical_rank < rank:
                raise OmnisteerError(
                    f"The {len(hidden)} {modality} anchors span only {numerical_rank} directions, and the rank is "
                    f"{rank}. Give at least {rank + 1} anchors that differ, or lower the rank."
                )
            top = vectors[:rank].T
            bases[modality] = top * top.gather(0, top.abs().argmax(0, keepdim=True)).sign()  # The same sign each time.
        return cls(vision=bases.get("vision"), audio=bases.get("audio"), text=bases.get("text"))

    def save(self, path: str | Path) -> None:
        """Write a safetensors file atomically."""
        identity = {"fingerprint": self.fingerprint, "model_name": self.model_name}
        metadata = {"format": "omnisteer.subspaces", "format_version": str(FORMAT_VERSION)}
        with write_atomically(Path(path)) as temporary_path:
            metadata |= {key: value for key, value in identity.items() if value}
            temporary_path.write_bytes(save(self.bases, metadata))

    @classmethod
    def load(cls, path: str | Path) -> Subspaces:
        remedy = "Make one with omnisteer.calibrate(...).save(path), or with `omnisteer calibrate`."
        try:
            with safe_open(path, "pt") as file:
                metadata, names = file.metadata() or {}, file.keys()
                bases = {name: file.get_tensor(name) for name in MODALITIES if name in names}
        except (OSError, SafetensorError) as error:
            raise OmnisteerError(f"Cannot read subspaces from {path}: {error}. {remedy}") from error
        if metadata.get("format") != "omnisteer.subspaces":
            raise OmnisteerError(f"{path} is a safetensors file, but not one of subspaces. {remedy}")
        if (version := metadata.get("format_version")) != str(FORMAT_VERSION):
            raise OmnisteerError(
                f"{path} has format version {version}, which is newer than this omnisteer. Upgrade it."
            )
        return cls(**bases, fingerprint=metadata.get("fingerprint"), model_name=metadata.get("model_name"))


def check_rank(rank: int, hidden_size: int) -> None:
    if isinstance(rank, bool) or not isinstance(rank, int) or not 0 < rank < hidden_size:
        raise OmnisteerError(
            f"The rank must be an integer from 1 to {hidden_size - 1}, not {rank!r}: at the hidden size, "
            f"{hidden_size}, every projection is the whole state. Try {max(1, min(64, hidden_size // 4))}."
        )
