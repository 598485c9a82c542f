"""The lmms-eval plugin. lmms-eval imports this file at every start, whichever model it runs, so it loads nothing."""

from typing import Any


def create_manifest() -> Any:
    """The `lmms_eval.models` entry point."""
    from lmms_eval.models.registry_v2 import ModelManifest

    return ModelManifest(model_id="omnisteer", chat_class_path="omnisteer.integrations.lmms_eval.model.SteeredModel")
