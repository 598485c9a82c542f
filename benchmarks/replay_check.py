"""Compares CUDA graph replay with eager decoding on one small model: `python -m benchmarks.replay_check FAMILY`.

Without a GPU, the step runs in the graph's buffers but is not captured.
"""

import argparse
import gc
import logging
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from logging.handlers import BufferingHandler
from typing import Any
from unittest.mock import patch

import torch

import omnisteer
from omnisteer.engine.cuda_graphs import graph_runner
from tests import oracle
from tests.tiny import FAMILIES, build_uncached

# For these, falling back to eager decoding is a failure.
CAPTURED_FAMILIES = {"qwen2_5_omni", "qwen3_omni_moe", "gemma3n", "gemma4", "gemma4_unified", "phi4_multimodal"}
_TOLERANCE = 1e-3  # In logits, in float32.
_GENERATE_OPTIONS = {"min_new_tokens": 12, "max_new_tokens": 12, "return_dict_in_generate": True, "output_logits": True}


class ReplayCheck:
    def __init__(self, family: str, attention: str | None) -> None:
        self.tiny = build_uncached(family)
        self.model = self.tiny.model.to("cuda" if torch.cuda.is_available() else "cpu")
        if attention:
            self.model.set_attn_implementation(attention)
        options = oracle.get_mode_options(self.tiny, "contrastive")
        self.steered = omnisteer.wrap(self.model, "contrastive", processor=self.tiny.processor, **options)
        self.inputs = [
            omnisteer.prepare(self.tiny.processor, self.tiny.conversation(seed)).to(self.model.device)
            for seed in range(4)
        ]

    def generate(self, index: int, **options: Any) -> Any:
        return self.steered.generate(**self.inputs[index], **_GENERATE_OPTIONS, **options)

    def generate_in_threads(self) -> list[Any]:
        with ThreadPoolExecutor(4) as executor:
            return list(executor.map(self.generate, [0, 1, 2, 3] * 2))

    def build_cases(self, compiled: bool) -> dict[str, Callable[[], list[Any]]]:
        if compiled:
            return {"compiled": lambda: [self.generate(index, cache_implementation="static") for index in (0, 1)]}
        return {
            "greedy": lambda: [self.generate(0)],
            "sampling": lambda: [self.generate(1, do_sample=True, num_return_sequences=5)],
            "reuse": lambda: [self.generate(2)],  # The graph of "greedy", after its call's memory has been freed.
            "beams": lambda: [self.generate(2, num_beams=3)],
            "threads": self.generate_in_threads,
        }

    def compare_with_eager(self, run_case: Callable[[], list[Any]]) -> tuple[float, int]:
        """The largest logit error, and the number of replayed steps. Raises AssertionError on a mismatch."""
        with patch.object(graph_runner, "can_record", return_value=False):
            torch.manual_seed(0)
            expected_outputs = run_case()
        gc.collect()
        torch.cuda.empty_cache()
        with (
            patch.object(graph_runner, "can_record", return_value=True),
            nullcontext() if self.model.device.type == "cuda" else patch.object(graph_runner, "record", _skip_capture),
            patch.object(
                graph_runner.CUDAGraphRunner, "step", autospec=True, side_effect=graph_runner.CUDAGraphRunner.step
            ) as step,
        ):
            torch.manual_seed(0)
            actual_outputs = run_case()
        errors = []
        for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
            actual_logits, expected_logits = torch.stack(actual.logits), torch.stack(expected.logits)
            torch.testing.assert_close(actual_logits, expected_logits, atol=_TOLERANCE, rtol=0)
            torch.testing.assert_close(actual.sequences, expected.sequences)
            errors.append(float((actual_logits - expected_logits)[expected_logits.isfinite()].abs().max()))
        return max(errors), len(step.call_args_list)


def _skip_capture(run: Any, device: torch.device, guarded: bool = True) -> Any:
    return run


def check_family(family: str, attention: str | None = None, compiled: bool = False) -> bool:
    """Print the result of each case, and return whether all passed."""
    check, log = ReplayCheck(family, attention), BufferingHandler(sys.maxsize)
    logger = logging.getLogger(graph_runner.__name__)
    results, step_counts, passed = [], [], True
    with (
        patch.multiple(logger, handlers=[log], propagate=False, isEnabledFor=lambda level: True),
        patch.object(graph_runner, "acquire_graph", wraps=graph_runner.acquire_graph) as take_over,
    ):
        for name, run_case in check.build_cases(compiled).items():
            try:
                error, step_count = check.compare_with_eager(run_case)
            except Exception:
                traceback.print_exc()
                results.append(f"{name} FAILED")
                passed = False
                continue
            results.append(f"{name} {error:.0e} ({step_count} replays)")
            step_counts.append(step_count)
    reasons = sorted({record.getMessage() for record in log.buffer})
    if not take_over.called:
        reasons.append("Decoding without CUDA graphs: the branches of this model run in separate forward passes.")
    passed &= all(step_counts) or (bool(reasons) and family not in CAPTURED_FAMILIES)
    label = f"{family} with {attention} attention" if attention else family
    print(f"{'ok' if passed else 'FAILED'} {label}: {', '.join(results)}", *reasons, sep="\n    ")
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=FAMILIES)
    parser.add_argument("--attention", help="an attn_implementation, such as eager or flash_attention_2")
    parser.add_argument("--compiled", action="store_true", help="check the compiled step instead")
    sys.exit(not check_family(**vars(parser.parse_args())))


if __name__ == "__main__":
    main()
