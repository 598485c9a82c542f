"""`omnisteer.load`: a model and its processor, with any steering that was saved beside them."""

from pathlib import Path
from typing import Any

from omnisteer.engine.steering_config import find_steering_config
from omnisteer.errors import OmnisteerError
from omnisteer.integrations.transformers.wrapper import wrap
from omnisteer.models import loading

_PLAIN_HINT = "load(..., steered=False) gives the plain model."


def load(name: str | Path, *, steered: bool = True, **options: Any) -> tuple[Any, Any]:
    """Load "pocket", a hub id or a directory, and return (model, processor).

    The model's `generate` returns text tokens and stops at the end of the turn. A checkpoint that holds only a PEFT
    adapter is loaded on top of its base model. Weights are read from safetensors only, and a checkpoint's own code
    runs only with `trust_remote_code`. A wrapped model that was saved with `save_pretrained` comes back steered.

    Args:
        steered: False ignores any saved steering.
        device_map: As in `from_pretrained`. By default a GPU is used if there is one.
        dtype: By default the checkpoint's own on a GPU, and float32 on a CPU.
        revision: A branch, tag or commit of a hub repository.
        speech: For Qwen-Omni, return the top class with its talker instead of the thinker. Its `generate` takes
            `thinker_max_new_tokens` and returns (tokens, waveform).
        peft_adapter: A PEFT adapter to activate: a subdirectory of the checkpoint, such as Phi-4's "vision-lora", a
            directory or a hub id. "none" loads Phi-4 without its adapters.
        trust_remote_code: Run the Python code that comes with the checkpoint.
        system_prompt: Prepended to each conversation that has no system message. The processor carries this and the
            following arguments as the defaults of `prepare`.
        chat_template_kwargs: Variables for the chat template.
        enable_thinking: Shorthand for the template variable of that name.
        fps: Frames sampled per second of video.
        max_frames: Maximum number of frames per video.
        max_pixels: Maximum area of an image or a video frame.
    """
    try:
        config = find_steering_config(name, options.get("revision")) if steered else None
    except OmnisteerError as error:
        raise OmnisteerError(f"{error} {_PLAIN_HINT}") from error
    model, processor = loading.load(name, **options)
    try:
        return model if config is None else wrap(model, config, processor=processor), processor
    except OmnisteerError as error:
        raise type(error)(
            f"The steering saved in {name} does not fit the loaded model. {error} {_PLAIN_HINT}"
        ) from error
