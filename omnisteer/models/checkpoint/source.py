"""The location of a checkpoint's files, and what `load` records about them on the model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from transformers.utils import resolve_revision

from omnisteer.compat.transformers import find_checkpoint_file
from omnisteer.errors import OmnisteerError

_ATTRIBUTE = "_omnisteer_load_info"


@dataclass(frozen=True)
class Source:
    """A local directory, or a hub repository pinned to one commit."""

    name: str
    revision: str | None = None

    @classmethod
    def resolve(cls, name: str | Path, revision: str | None = None) -> Source:
        if (directory := Path(name).expanduser()).is_dir():
            reject_revision(name, revision)
            return cls(str(directory))
        return cls(str(name), resolve_revision(str(name), revision))

    @property
    def commit(self) -> str | None:
        return getattr(self.revision, "resolved", None)

    def find_file(self, filename: str) -> Path | None:
        """The local path of `filename`, downloaded if necessary, or None if the checkpoint has no such file."""
        path = find_checkpoint_file(self.name, filename, self.revision)
        return Path(path) if path else None

    def may_have_file(self, filename: str) -> bool:
        """Also True if the hub is unreachable and its cache has no record of whether `filename` exists."""
        if self.find_file(filename):
            return True
        if Path(self.name).is_dir():
            return False
        return try_to_load_from_cache(self.name, filename, revision=self.commit or self.revision) is None


def reject_revision(name: str | Path, revision: str | None) -> None:
    if revision not in (None, "main"):
        raise OmnisteerError(f"revision={revision!r} applies only to a hub id, and {name} is not one. Omit revision.")


@dataclass(frozen=True)
class LoadInfo:
    """Kept on the model, because transformers records neither the commit nor the processor."""

    revision: str | None = None
    processor: Any = None


def set_load_info(model: Any, info: LoadInfo) -> None:
    setattr(model, _ATTRIBUTE, info)


def get_load_info(model: Any) -> LoadInfo:
    """Also finds it through `wrap`, PEFT and `torch.compile`. Empty for a model that `load` did not return."""
    return getattr(model, _ATTRIBUTE, LoadInfo())
