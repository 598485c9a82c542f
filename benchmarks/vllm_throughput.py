"""Steered against plain throughput on vLLM: `python -m benchmarks.vllm_throughput --model NAME [vLLM options]`.

Each mode answers the same prompts, all sent at once, with empty caches and a fixed number of tokens. A prompt holds an
image and 5 s of audio. Media are preprocessed beforehand. The ratio is a mode's time over plain's.
"""

import argparse
import time
from collections.abc import Sequence
from typing import Any

from benchmarks.subjects import build_conversation
from omnisteer.bench.mode_specs import build_methods, parse_modes
from omnisteer.cli._engines import open_model
from omnisteer.engine.request import Request, SamplingParams
from omnisteer.engine.steering import create_request_engine
from omnisteer.integrations.vllm import parse_vllm_arguments
from omnisteer.methods import Method

_DEFAULT_MODES = ("msa", "contrastive", "balanced", "aad", "mad", "cad")
_WARMUP_REQUEST_COUNT = 2


def measure_seconds(model: Any, processor: Any, method: Method, request_count: int, token_count: int) -> float:
    """The time until `request_count` requests have `token_count` tokens each."""
    engine = create_request_engine(model, processor)  # A new engine shares no cache entries with earlier ones.
    sampling = SamplingParams(max_new_tokens=token_count, generation_options={"eos_token_id": []})
    prompts = [engine.prepare_prompt(build_conversation(processor, seed)) for seed in range(request_count)]
    start_time = time.perf_counter()
    outputs = engine.generate(Request(prompt, sampling, method) for prompt in prompts)
    seconds = time.perf_counter() - start_time
    assert all(len(output.token_ids) == token_count for output in outputs)
    return seconds


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="Qwen/Qwen2.5-Omni-7B")
    parser.add_argument("--mode", action="append", help=f"Repeatable. Default: {', '.join(_DEFAULT_MODES)}.")
    parser.add_argument("--requests", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=128)
    options, vllm_arguments = parser.parse_known_args(arguments)
    specs = parse_modes(options.mode or _DEFAULT_MODES)
    with open_model(options.model, {}, parse_vllm_arguments(vllm_arguments)) as (model, processor):
        seconds = {}
        print(f"{options.model}: {options.requests} requests of {options.tokens} tokens")
        for name, method in build_methods(specs, model, processor).items():
            measure_seconds(model, processor, method, _WARMUP_REQUEST_COUNT, 2)
            seconds[name] = measure_seconds(model, processor, method, options.requests, options.tokens)
            rate, ratio = options.requests * options.tokens / seconds[name], seconds[name] / seconds["plain"]
            print(f"{name:<24}{rate:10.1f} tokens/s{ratio:8.2f}x plain's time", flush=True)


if __name__ == "__main__":
    main()
