"""A steered `forward`: logits before any plausibility mask, so that every reply has a finite score."""

import inspect
from typing import Any

import torch
from transformers.modeling_outputs import CausalLMOutputWithPast

from omnisteer.engine.engine import Engine
from omnisteer.engine.prompts import mark_evidence
from omnisteer.engine.runner.model_runner import ModelRunner
from omnisteer.engine.steering import Steering
from omnisteer.integrations.transformers import multi_turn


def forward(generation_model: Any, steering: Steering, *args: Any, **kwargs: Any) -> Any:
    names = list(inspect.signature(type(generation_model).forward).parameters)[1:]
    inputs = dict(zip(names, args, strict=False)) | kwargs
    cache = inputs.pop("cache", inputs.pop("past_key_values", None))
    labels, keep, use_cache = inputs.pop("labels", None), inputs.pop("logits_to_keep", 0), inputs.pop("use_cache", None)
    evidence, focus = inputs.pop("evidence", None), inputs.pop("focus", None)
    as_tuple = inputs.pop("return_dict", None) is False
    loss_options = {name: inputs.pop(name) for name in ("num_items_in_batch", "shift_labels") if name in inputs}
    options = {name: on for name in list(inputs) if name.startswith("output_") and (on := inputs.pop(name))}

    new = 0  # How many of the last tokens are not in the cache; 0 for all.
    if multi_turn.get_cached_length(cache):
        full_inputs = multi_turn.prepend_history(inputs, cache)
        new, inputs = inputs["input_ids"].shape[1], full_inputs
    inputs = mark_evidence(steering.adapter, inputs, evidence)
    positions = slice(-keep, None) if isinstance(keep, int) else keep
    session = multi_turn.resume_session(steering, inputs, cache, focus, new_turn=False) if new and not options else None
    if session is not None:
        reply_ids = inputs["input_ids"][:, session.prompts.mask.shape[1] :]
        logits, outputs = session.advance(reply_ids, position_count=new).logits[:, positions], CausalLMOutputWithPast()
    else:
        engine = Engine(ModelRunner(steering.adapter))
        session = multi_turn.start_session(
            engine, steering, inputs, cache, focus, forward_options=options, keep_all_positions=True
        )
        logits = session.compute_prompt_logits(torch.arange(session.prompts.mask.shape[1])[-new:][positions])
        outputs = session.scheduler.model_outputs
        engine.encoder_cache.clear()

    loss = None
    if labels is not None:
        loss = generation_model.loss_function(logits=logits, labels=labels, vocab_size=logits.shape[-1], **loss_options)
    if use_cache is None:
        use_cache = getattr(generation_model.config.get_text_config(), "use_cache", False)
    cache = multi_turn.export_cache(session, cache) if use_cache or cache is not None else None
    result = type(outputs)(**{**outputs, "loss": loss, "logits": logits, "cache": cache})
    return result.to_tuple() if as_tuple else result
