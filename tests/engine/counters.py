"""Counts the work that a model does, with hooks on its own modules."""

from collections import Counter
from functools import partial

from omnisteer.models.adapters import create_adapter

MAIN_FAMILIES = ("qwen2_5_omni", "qwen3_omni_moe", "gemma4")


def count_work(tiny):
    """A live counter of prefilled "tokens" (with padding), decoded "rows", and each encoder's calls, by its name."""
    counts = Counter()

    def count_tokens(_, args, kwargs):
        embeds = kwargs["inputs_embeds"]
        counts["tokens" if embeds.shape[1] > 1 else "rows"] += embeds[..., 0].numel()

    def count_call(name, *_):
        counts[name] += 1

    adapter = create_adapter(tiny.model, tiny.processor)
    tiny.model.get_submodule(adapter.decoder_path).register_forward_pre_hook(count_tokens, with_kwargs=True)
    for path in (path for path in adapter.encoder_paths if "embed" not in path):
        name = "audio" if "audio" in path else "vision"
        tiny.model.get_submodule(path).register_forward_pre_hook(partial(count_call, name))
    return counts
