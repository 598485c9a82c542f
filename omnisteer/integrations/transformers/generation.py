"""A steered `generate()`. transformers' own loop runs, on a shallow copy whose forward pass is the engine."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import torch
from transformers import EosTokenCriteria, GenerationConfig, GenerationMixin, LogitsProcessorList
from transformers.generation import GenerationMode
from transformers.modeling_outputs import CausalLMOutputWithPast

from omnisteer.compat.torch import tree_map_only
from omnisteer.compat.transformers import build_cacheless_model, resolve_generation_config, validate_model_inputs
from omnisteer.engine.conflicts import ConflictNoticeProcessor, find_conflicts
from omnisteer.engine.prompts import infer_attention_mask, mark_evidence
from omnisteer.engine.sampler import PlausibilityMask
from omnisteer.engine.session import DecodingSession
from omnisteer.engine.steering import Steering
from omnisteer.engine.trace import trace_replies
from omnisteer.engine.verification import verify
from omnisteer.errors import UnsupportedError
from omnisteer.integrations.transformers import multi_turn
from omnisteer.integrations.transformers.finished_rows import UnfinishedRows

_LOOP_ARGUMENTS = {*inspect.signature(GenerationMixin.generate).parameters, *vars(GenerationConfig())}
_LOOP_ARGUMENTS |= {"tokenizer", "assistant_tokenizer", "trust_remote_code"}
_APPENDING_MODES = (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)
_MODES = (*_APPENDING_MODES, GenerationMode.BEAM_SEARCH, GenerationMode.BEAM_SAMPLE)
_UNSUPPORTED_OPTIONS = ("token_healing", "prefill_chunk_size", "assistant_early_exit", "use_mtp", "speculation_type")


def generate(generation_model: Any, steering: Steering, *args: Any, **kwargs: Any) -> Any:
    """`generate(*args, **kwargs)` under `steering`. `omnisteer.wrap` documents the added keyword arguments."""
    kwargs = dict(zip(list(inspect.signature(GenerationMixin.generate).parameters)[1:], args, strict=False)) | kwargs
    if kwargs.get("inputs") is not None:
        kwargs["input_ids"] = kwargs.pop("inputs")
    cache = kwargs.pop("cache", kwargs.pop("past_key_values", None))
    kwargs.pop("logits_to_keep", None)
    evidence, focus = kwargs.pop("evidence", None), kwargs.pop("focus", None)
    output_conflicts, output_steering = kwargs.pop("output_conflicts", False), kwargs.pop("output_steering", False)
    loop_kwargs = {name: value for name, value in kwargs.items() if name in _LOOP_ARGUMENTS}
    inputs = {name: value for name, value in kwargs.items() if name not in loop_kwargs and value is not None}
    if output_conflicts or output_steering:
        loop_kwargs["return_dict_in_generate"] = True
    overrides = {name: value for name, value in loop_kwargs.items() if name in vars(GenerationConfig())}
    config = resolve_generation_config(generation_model, loop_kwargs.get("generation_config"), overrides)
    mode = config.get_generation_mode(loop_kwargs.get("assistant_model"))
    _reject_unsupported_options(config, mode, loop_kwargs)
    validate_model_inputs(generation_model, inputs)

    loop_inputs = {name: inputs[name] for name in ("input_ids", "inputs_embeds", "attention_mask") if name in inputs}
    prompt_length = inputs["input_ids"].shape[-1] if torch.is_tensor(inputs.get("input_ids")) else 0
    mask = inputs.get("attention_mask")
    if multi_turn.get_cached_length(cache) and prompt_length and mask is not None and mask.shape[1] > prompt_length:
        inputs = multi_turn.prepend_history(inputs, cache)
    inputs = mark_evidence(steering.adapter, infer_attention_mask(generation_model, inputs, config), evidence)
    if evidence is not None and inputs["input_ids"].shape[1] == prompt_length:
        loop_inputs["input_ids"] = inputs["input_ids"]  # So that the returned sequences carry the evidence.

    checks_conflicts = output_conflicts or steering.conflicts.report_conflicts
    options = {name: True for name in ("output_attentions", "output_hidden_states") if getattr(config, name)}
    returns_cache = cache is not None or bool(config.return_dict_in_generate and config.use_cache)
    with torch.no_grad():
        session = (
            None
            if options or checks_conflicts
            else multi_turn.resume_session(steering, inputs, cache, focus, new_turn=True)
        )
        keep_prefixes = cache is not None or (returns_cache and steering.method.uses_branches)
        engine = session.engine if session else multi_turn.create_engine(steering, cache, keep_prefixes=keep_prefixes)
        session = session or multi_turn.start_session(engine, steering, inputs, cache, focus, forward_options=options)
    session.max_new_tokens = config.max_new_tokens or config.max_length or math.inf
    engine.runner.should_compile = config.cache_implementation == "static" and not config.disable_compile
    # A resumed session's reply starts with the tokens that the inputs add to its prompt.
    added_ids = inputs["input_ids"][:, session.prompts.mask.shape[1] :] if "inputs_embeds" not in inputs else None
    driver = _LoopDriver(session, config, prompt_length, added_ids, options, is_append=mode in _APPENDING_MODES)
    # Scores, traces and caches cover every row, and the user's own criterion may end rows at other tokens.
    has_own_end = any(isinstance(one, EosTokenCriteria) for one in loop_kwargs.get("stopping_criteria") or ())
    needs_all_rows = returns_cache or config.return_dict_in_generate or options or has_own_end
    if mode in _APPENDING_MODES and config.eos_token_id is not None and not needs_all_rows:
        driver.unfinished_rows = UnfinishedRows(session, config.eos_token_id)
    processors = LogitsProcessorList([*(loop_kwargs.get("logits_processor") or ()), driver.mask])
    try:
        conflicts = []
        if checks_conflicts:
            verify(steering.adapter)
            conflicts = find_conflicts(engine, session.prompts, steering.conflicts.conflict_threshold)
        if steering.conflicts.report_conflicts:
            processors.append(ConflictNoticeProcessor(steering.adapter, session.prompts, conflicts, prompt_length))
        output = type(generation_model).generate(
            build_cacheless_model(generation_model, driver.forward),
            **loop_inputs,
            **loop_kwargs | {"logits_processor": processors},
        )
        if returns_cache:
            cache = multi_turn.export_cache(session, cache)
        if config.return_dict_in_generate:
            output = type(output)(**{**output, "cache": cache})
            if conflicts:
                output.conflicts = conflicts
            if output_steering:
                reply_ids, end_ids = driver.get_reply_ids(output.sequences), config.eos_token_id
                start = reply_ids.shape[1] - (output.sequences.shape[1] - prompt_length)
                end_ids = [] if end_ids is None else torch.as_tensor(end_ids).flatten().tolist()
                output.steering = trace_replies(session, reply_ids, start, end_ids)
        return output
    finally:
        session.close()


class _LoopDriver:
    """Answers the forward calls of transformers' loop from a session. `prompt_length` ids precede each reply."""

    def __init__(
        self,
        session: DecodingSession,
        config: GenerationConfig,
        prompt_length: int,
        added_ids: torch.Tensor | None,
        forward_options: Mapping[str, Any],
        *,
        is_append: bool,
    ) -> None:
        self.mask = PlausibilityMask()
        self.unfinished_rows: UnfinishedRows | None = None
        self._session, self._prompt_length, self._added_ids = session, prompt_length, added_ids
        self._output_names = [name.removeprefix("output_") for name in forward_options]
        self._copy_count = max(config.num_beams, config.num_return_sequences)
        self._is_append, self._step_count = is_append, 0

    def get_reply_ids(self, input_ids: torch.Tensor) -> torch.Tensor:
        """The session's replies [rows, tokens], from the loop's sequences."""
        reply_ids = input_ids.as_subclass(torch.Tensor)[:, self._prompt_length :]
        if self._added_ids is None or not self._added_ids.shape[1]:
            return reply_ids
        added_ids = self._added_ids.as_subclass(torch.Tensor)
        return torch.cat([added_ids.repeat_interleave(len(reply_ids) // len(added_ids), 0), reply_ids], 1)

    def forward(
        self, input_ids: torch.Tensor, cache: Any, logits_to_keep: int, attention_mask: Any = None, **_: Any
    ) -> CausalLMOutputWithPast:
        reply_ids, is_append = self.get_reply_ids(input_ids), self._is_append and self._step_count > 0
        if is_append and self.unfinished_rows is not None:
            steered = self.unfinished_rows.advance(reply_ids, self._step_count)
        else:
            steered = self._session.advance(reply_ids, position_count=logits_to_keep, is_append=is_append)
        self.mask.margin, self.mask.seq_len = steered.margin, input_ids.shape[1]
        outputs = self._session.scheduler.model_outputs
        extras = {
            name: tree_map_only(torch.Tensor, self._expand, getattr(outputs, name)) for name in self._output_names
        }
        self._step_count += 1
        return CausalLMOutputWithPast(logits=steered.logits, cache=cache, **extras)

    def _expand(self, states: torch.Tensor) -> torch.Tensor:
        """The prompt is prefilled once, however many beams or samples continue from it."""
        return states if self._step_count or self._copy_count == 1 else states.repeat_interleave(self._copy_count, 0)


def _reject_unsupported_options(config: GenerationConfig, mode: GenerationMode, loop: dict[str, Any]) -> None:
    drafting = mode == GenerationMode.ASSISTED_GENERATION
    options = {name: getattr(config, name, None) for name in _UNSUPPORTED_OPTIONS} | {
        "custom_generate": loop.get("custom_generate"),
        "guidance_scale": config.guidance_scale not in (None, 1),
        mode.value: mode not in _MODES and not drafting,
        f"cache_implementation={config.cache_implementation!r}": any(
            name in (config.cache_implementation or "") for name in ("offloaded", "quantized", "paged")
        ),
        "output_hidden_states or output_attentions with prompt lookup or an assistant": drafting
        and (config.output_hidden_states or config.output_attentions),
    }
    for option, used in options.items():
        if used:
            raise UnsupportedError(
                f"A steered generate() does not support {option}. Leave it out, or unwrap the model."
            )
