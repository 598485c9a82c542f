"""`SteeringConfig`: a mode with its options and artifacts, stored as JSON and safetensors."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load, save

from omnisteer.engine.conflicts import ConflictOptions
from omnisteer.engine.steering import get_steering
from omnisteer.errors import OmnisteerError
from omnisteer.methods import DEFAULT_MODE, Method, make_method
from omnisteer.methods.focus import format_focus, parse_focus
from omnisteer.methods.identity import format_options
from omnisteer.methods.serialization import decode_method, encode_method
from omnisteer.models.checkpoint.source import Source
from omnisteer.models.pocket import is_pocket_directory
from omnisteer.protocols import Model
from omnisteer.utils.files import read_versioned_json, write_atomically

CONFIG_NAME, TENSORS_NAME = "steering_config.json", "steering_tensors.safetensors"
_FORMAT, _FORMAT_VERSION = "omnisteer.steering", 1


class SteeringConfig:
    """The arguments of `wrap` without a model. Pass it to `wrap` as the mode.

    Args:
        mode: A mode's name, a `Method` instance, or another config.
        **options: As for `wrap`: the mode's own, `focus`, `report_conflicts` and `conflict_threshold`. They replace
            those of an instance or a config.
    """

    def __init__(self, mode: str | Method | SteeringConfig = DEFAULT_MODE, **options: Any) -> None:
        if isinstance(mode, SteeringConfig):
            options = mode.get_common_options() | options
            mode = mode.method
        self.focus = parse_focus(options.pop("focus", None))
        self.conflicts = ConflictOptions(**{key: options.pop(key) for key in vars(ConflictOptions()) if key in options})
        self.method: Method = make_method(mode, **options)

    def __repr__(self) -> str:
        return f"SteeringConfig({self.format_arguments()})"

    def format_arguments(self) -> str:
        """The mode and its options as keyword arguments, with tensors and modules abbreviated."""
        options = {name: getattr(self.method, name) for name in self.method.get_option_names()}
        return format_options({"mode": self.method.name} | options | self.get_common_options())

    def get_common_options(self) -> dict[str, Any]:
        """The options that do not belong to the method, where they differ from their defaults."""
        focus = {"focus": format_focus(self.focus)} if self.focus else {}
        defaults = vars(ConflictOptions())
        return focus | {name: value for name, value in vars(self.conflicts).items() if value != defaults[name]}

    @classmethod
    def from_model(cls, model: Model) -> SteeringConfig:
        """The config of a wrapped `model`, with the artifacts that its method loaded or calibrated."""
        if (steering := get_steering(model)) is None:
            raise OmnisteerError(f"This {type(model).__name__} is not steered. Pass the result of omnisteer.wrap.")
        return cls(steering.method, focus=steering.focus, **vars(steering.conflicts))

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        """Write steering_config.json, and steering_tensors.safetensors if the method holds tensors."""
        data, tensors = encode_method(self.method)
        content = save(tensors, {"format": _FORMAT, "format_version": str(_FORMAT_VERSION)}) if tensors else None
        stored = {"format": _FORMAT, "format_version": _FORMAT_VERSION, **data, "wrap": self.get_common_options()}
        stored["tensors_sha256"] = content and hashlib.sha256(content).hexdigest()
        directory = Path(save_directory).expanduser()
        if content:
            with write_atomically(directory / TENSORS_NAME) as temporary_path:
                temporary_path.write_bytes(content)
        with write_atomically(directory / CONFIG_NAME) as temporary_path:
            temporary_path.write_text(json.dumps(stored, indent=2, default=float) + "\n", encoding="utf-8")
        if not content:
            (directory / TENSORS_NAME).unlink(missing_ok=True)

    @classmethod
    def from_pretrained(cls, name: str | os.PathLike[str], *, revision: str | None = None) -> SteeringConfig:
        """Read a config from a directory or a hub id. It runs no code, so a user's method must be registered first."""
        if (config := find_steering_config(name, revision)) is None:
            raise OmnisteerError(f"Cannot find {CONFIG_NAME} in {name}. Give a directory or a hub id that holds one.")
        return config


def find_steering_config(name: str | os.PathLike[str], revision: str | None = None) -> SteeringConfig | None:
    """The config that the checkpoint `name` holds. None if it has none or does not exist."""
    if str(name) == "pocket" or is_pocket_directory(str(name)):
        return None
    try:
        source = Source.resolve(str(name), revision)
        path = source.find_file(CONFIG_NAME)
    except OSError, ValueError:
        return None
    if path is None:
        return None
    stored = read_versioned_json(path, _FORMAT, _FORMAT_VERSION)
    try:
        tensors = {}
        if stored["tensors_sha256"]:
            content = tensors_path.read_bytes() if (tensors_path := source.find_file(TENSORS_NAME)) else b""
            if hashlib.sha256(content).hexdigest() != stored["tensors_sha256"]:
                raise ValueError(f"{TENSORS_NAME} is missing, or belongs to another config")
            tensors = load(content)
        return SteeringConfig(decode_method(stored, tensors), **stored["wrap"])
    except OmnisteerError as error:
        raise OmnisteerError(f"Cannot restore the steering in {path}. {error}") from error
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError, SafetensorError) as error:
        raise OmnisteerError(f"{path} is damaged: {error!r:.200}. Save it again.") from error
