"""Stores a processor with the prompt options that `load` attached to it."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from omnisteer.errors import OmnisteerError
from omnisteer.inputs.prompt_options import PromptOptions, get_prompt_options
from omnisteer.models.checkpoint.source import Source
from omnisteer.utils.files import read_versioned_json, write_atomically

PROMPT_OPTIONS_NAME = "prompt_options.json"
_FORMAT, _FORMAT_VERSION = "omnisteer.prompt_options", 1


def save_processor(processor: Any, directory: Path) -> None:
    """Write `processor`'s own files, and prompt_options.json if it carries options."""
    if backend := getattr(getattr(processor, "tokenizer", processor), "backend_tokenizer", None):
        backend.no_padding()  # Each call sets its own padding, and the last one's would be saved as the default.
    processor.save_pretrained(directory)
    path = directory / PROMPT_OPTIONS_NAME
    if options := replace(get_prompt_options(processor), context_length=None).to_dict():
        with write_atomically(path) as temporary_path:
            stored = {"format": _FORMAT, "format_version": _FORMAT_VERSION, "options": options}
            temporary_path.write_text(json.dumps(stored, indent=2) + "\n", encoding="utf-8")
    else:
        path.unlink(missing_ok=True)


def apply_stored_options(source: Source, options: PromptOptions) -> PromptOptions:
    """`options`, with the stored value for each one that is not set."""
    if (path := source.find_file(PROMPT_OPTIONS_NAME)) is None:
        return options
    try:
        stored = PromptOptions(**read_versioned_json(path, _FORMAT, _FORMAT_VERSION)["options"])
    except (KeyError, TypeError) as error:
        raise OmnisteerError(f"{path} is damaged: {error!r:.200}. Save the model again, or delete it.") from error
    variables = {**stored.template_variables, **options.template_variables}
    return replace(replace(stored, **options.to_dict()), template_variables=variables)
