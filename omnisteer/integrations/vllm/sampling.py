"""Translates a request's sampling settings into vLLM's."""

import math
from collections.abc import Iterable
from typing import Any

import transformers

from omnisteer.engine.request import SamplingParams
from omnisteer.engine.sampler import OccurrencePenalty, PlausibilityMask
from omnisteer.errors import UnsupportedError

_MAX_BIASED_TOKENS = 1024  # A longer logit_bias raises in vLLM's worker, which ends the engine.


def build_sampling_options(params: SamplingParams, processors: Iterable[Any], *, do_sample: bool) -> dict[str, Any]:
    """The arguments of vLLM's `SamplingParams` that do what these logits `processors` do on the transformers engine."""
    seed = None if params.seed is None else params.seed % 2**63  # The worker stores it as an int64.
    options: dict[str, Any] = {"temperature": float(do_sample), "seed": seed, "logit_bias": {}}
    for processor in processors:
        match processor:
            case PlausibilityMask():  # The worker applies it.
                pass
            case OccurrencePenalty():
                options |= {"presence_penalty": params.presence_penalty, "frequency_penalty": params.frequency_penalty}
            case transformers.RepetitionPenaltyLogitsProcessor():
                options["repetition_penalty"] = processor.penalty
            case transformers.TemperatureLogitsWarper():
                options["temperature"] = processor.temperature
            case transformers.TopKLogitsWarper():
                options["top_k"] = processor.top_k
            case transformers.TopPLogitsWarper():
                options["top_p"] = max(processor.top_p, 1e-9)  # vLLM refuses 0, which keeps the top token.
            case transformers.MinPLogitsWarper():
                options["min_p"] = processor.min_p
            case transformers.SuppressTokensLogitsProcessor():
                options["logit_bias"] |= dict.fromkeys(processor.suppress_tokens.tolist(), -math.inf)
            case _:
                raise UnsupportedError(
                    f"vLLM has no equivalent of {type(processor).__name__}. Remove its setting from the request or "
                    "the generation config, or use the transformers engine."
                )
    if (count := len(options["logit_bias"])) > _MAX_BIASED_TOKENS:
        raise UnsupportedError(f"vLLM biases or suppresses at most {_MAX_BIASED_TOKENS} tokens, not {count}.")
    return options
