"""The file that `omnisteer tune` writes and `wrap` takes: a mode and its options, for one model."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from omnisteer.errors import OmnisteerError
from omnisteer.models.identity import describe_mismatch, get_accepted_fingerprints

FILE_NAME = "tuned.json"
FORMAT, FORMAT_VERSION = "omnisteer.tuned", 1
_MAX_FILE_BYTES = 2**16


@dataclass(frozen=True)
class Tuned:
    mode: str
    options: Mapping[str, Any]
    model_name: str
    fingerprint: str

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, "format_version": FORMAT_VERSION, **asdict(self)}

    def check_model(self, model: Any) -> None:
        if self.fingerprint not in (accepted := get_accepted_fingerprints(model)):
            raise OmnisteerError(
                f"These settings were tuned for another model ({self.model_name}): "
                f"{describe_mismatch(self.fingerprint, accepted[0])}. "
                "Run `omnisteer tune` on this one, or name a mode instead."
            )

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Tuned:
        """From the file, or from the directory that holds it."""
        remedy = f"Give the {FILE_NAME} that `omnisteer tune` wrote."
        try:
            path = Path(path).expanduser()
            with (path / FILE_NAME if path.is_dir() else path).open("rb") as file:
                stored = json.loads(file.read(_MAX_FILE_BYTES))
        except (OSError, ValueError, TypeError, RecursionError) as error:
            raise OmnisteerError(f"Cannot read tuned settings from {path}: {error}. {remedy}") from error
        if not isinstance(stored, dict) or stored.get("format") != FORMAT:
            raise OmnisteerError(f"{path} does not hold tuned settings. {remedy}")
        if (version := stored.get("format_version")) != FORMAT_VERSION:
            raise OmnisteerError(
                f"{path} has format version {version!r}, and this omnisteer reads version {FORMAT_VERSION}. "
                "Use the release that wrote it, or tune again."
            )
        field_types = {"mode": str, "options": dict, "model_name": str, "fingerprint": str}
        if invalid := [name for name, cls in field_types.items() if not isinstance(stored.get(name), cls)]:
            raise OmnisteerError(f"{path} is damaged: it has no valid {invalid[0]!r}. {remedy}")
        return cls(**{name: stored[name] for name in field_types})
