"""Carries the branches from one call to the next, on the cache that the user passes along."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import pad
from transformers import Cache

from omnisteer.engine.encoders.encoder_cache import EncoderCache
from omnisteer.engine.engine import Engine
from omnisteer.engine.prefill.prefix_cache import PrefixCache
from omnisteer.engine.prompts import read_prompts
from omnisteer.engine.runner.model_runner import ModelRunner
from omnisteer.engine.session import DecodingSession
from omnisteer.engine.steering import Steering
from omnisteer.errors import OmnisteerError, UnsupportedError
from omnisteer.inputs.evidence import MarkedIds


@dataclass(frozen=True)
class _SavedSession:
    """Immutable: each later call continues from a fork. So copies of the cache can share it."""

    session: DecodingSession
    encoder_cache: EncoderCache
    prefix_cache: PrefixCache

    def __deepcopy__(self, memo: Any) -> _SavedSession:
        return self

    def __reduce__(self) -> Any:
        return type(None), ()  # A saved cache is the plain model's.


def export_cache(session: DecodingSession, cache: Any = None) -> Any:
    """The full prompt's cache, as the plain model would leave it, in the user's object if there is one."""
    rows = session.copy_full_cache()
    if cache is None:
        cache = rows.cache
    else:
        rows.write_to(cache)
    session.scheduler.model_outputs = None
    cache._omnisteer = _SavedSession(session, session.engine.encoder_cache.copy(), session.engine.prefix_cache.copy())
    return cache


def create_engine(steering: Steering, cache: Any, *, keep_prefixes: bool) -> Engine:
    """An engine with the encoder outputs and prefixes that `cache` carries. `keep_prefixes` is for a later turn."""
    engine = Engine(ModelRunner(steering.adapter))
    _restore_caches(engine, cache)
    if keep_prefixes:
        engine.enable_persistent_caches()
    return engine


def _restore_caches(engine: Engine, cache: Any) -> None:
    if saved := getattr(cache, "_omnisteer", None):
        engine.encoder_cache, engine.prefix_cache = saved.encoder_cache.copy(), saved.prefix_cache.copy()


def get_cached_length(cache: Any) -> int:
    if cache is not None and not isinstance(cache, Cache):
        raise UnsupportedError(f"A {type(cache).__name__} cannot be steered. Call generate() with an ordinary cache.")
    return 0 if cache is None else int(cache.get_seq_length())


def prepend_history(inputs: Mapping[str, Any], cache: Any) -> dict[str, Any]:
    """Put the cached tokens back in front of inputs that hold only the new ones."""
    saved, length = getattr(cache, "_omnisteer", None), get_cached_length(cache)
    if saved is None or "input_ids" not in saved.session.prompts.full or inputs.get("input_ids") is None:
        raise UnsupportedError(
            "This cache was not filled by a steered model from input_ids, so the branches cannot go on from it. "
            "Pass the whole conversation to generate()."
        )
    history, ids = saved.session.history[:, :length], inputs["input_ids"]
    if len(history) != len(ids):
        raise UnsupportedError("The cache's rows were changed between calls. Pass the whole conversation, without it.")
    if getattr(ids, "marks", ()):
        raise UnsupportedError("Text evidence cannot be added to a cache by itself. Prepare the whole conversation.")
    full_inputs = {**inputs, "input_ids": torch.cat([history, ids], 1)}
    full_inputs.pop("position_ids", None)
    previous = saved.session.prompts.full
    if full_inputs.get("attention_mask") is None:
        full_inputs["attention_mask"] = pad(
            previous["attention_mask"], (0, length + ids.shape[1] - _get_seq_len(previous)), value=1
        )
    for name, types in inputs.items():
        if name.endswith("token_type_ids") and types is not None and types.shape == ids.shape:
            full_inputs[name] = torch.cat([pad(previous.get(name, history * 0), (0, length))[:, :length], types], 1)
    return full_inputs


def resume_session(
    steering: Steering, inputs: Mapping[str, Any], cache: Any, focus: Any, *, new_turn: bool
) -> DecodingSession | None:
    """The carried session, if these inputs only add text to its conversation."""
    saved = getattr(cache, "_omnisteer", None)
    if saved is None or not get_cached_length(cache) or inputs.get("input_ids") is None:
        return None
    session, ids, mask = saved.session, inputs["input_ids"], inputs.get("attention_mask")
    previous, seq_len = session.prompts.full, _get_seq_len(session.prompts.full)
    method = steering.method
    depends_on_question = any(  # Then what was worked out for the last question does not hold for a new one.
        method.applies(present) and (method.reads_question or method.edits_layers or method.queries(present))
        for present in session.prompts.present
    )
    resumable = (
        session.method is steering.method
        and session.focus == steering.resolve_focus(focus, len(ids))
        and "input_ids" in previous
        and torch.equal(ids[:, :seq_len], previous["input_ids"])
        and not (new_turn and depends_on_question)
        and (mask is None or bool(mask[:, seq_len - 1 :].all()))
        and set(getattr(ids, "marks", ())) <= set(session.prompts.marks)
        and steering.adapter.placeholders.keys().isdisjoint(ids[:, seq_len:].flatten().tolist())
    )
    if not resumable:
        return None
    session = session.fork()
    _restore_caches(session.engine, cache)
    return session


def start_session(
    engine: Engine, steering: Steering, inputs: Mapping[str, Any], cache: Any, focus: Any, **scheduler_options: Any
) -> DecodingSession:
    """Prefill the whole conversation. Media that only the cache has seen are taken from the call that filled it."""
    inputs = {name: value for name, value in inputs.items() if value is not None}
    continues = get_cached_length(cache) > 0
    if continues and (saved := getattr(cache, "_omnisteer", None)) and "input_ids" in inputs:
        previous, ids = saved.session.prompts, inputs["input_ids"]
        for name, value in previous.full.items():
            if name.endswith("token_type_ids"):
                inputs.setdefault(name, pad(value, (0, ids.shape[1] - value.shape[1])))
            elif name not in ("attention_mask", "position_ids", "inputs_embeds"):
                inputs.setdefault(name, value)
        if previous.marks and not getattr(ids, "marks", ()):
            inputs["input_ids"] = MarkedIds.from_ids(ids, previous.marks)
    prompts = read_prompts(steering.adapter, inputs)
    prompts.require_media()
    steering.check_call(prompts)
    try:
        row_focus = steering.resolve_focus(focus, len(prompts.present))
        return DecodingSession(engine, steering.method, prompts, row_focus, **scheduler_options)
    except (ValueError, IndexError) as error:
        if isinstance(error, OmnisteerError) or not continues:
            raise
        raise UnsupportedError(
            f"A cache carried into a turn with new media needs the whole conversation's media too ({error}). "
            "Pass the processor's output for the whole conversation."
        ) from error


def _get_seq_len(inputs: Mapping[str, Any]) -> int:
    return inputs["attention_mask"].shape[1]
