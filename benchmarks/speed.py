"""Prints speed ratios with their times: `python -m benchmarks.speed [--model NAME] [--only ROW] [--tokens N]`.

The default model is the pocket model on a CPU, and the shape of Qwen2.5-Omni-7B on a GPU. On a CPU, each ratio is given
against the stock baseline and against the same baseline with omnisteer's CPU kernel.
"""

import argparse
import copy
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

import omnisteer
from benchmarks import subjects
from benchmarks.baselines import MultiPass, build_jobs, run_sequential_loop
from benchmarks.timing import measure_interleaved, measure_peak_bytes, measure_time
from omnisteer.bench.sources import load_samples
from omnisteer.engine.cuda_graphs import graph_runner
from omnisteer.engine.modes import get_method, resolve_method
from omnisteer.engine.runner import cpu_kernels
from omnisteer.inputs.chat import get_supported_media_types

HAS_GPU = torch.cuda.is_available()
BATCH_SIZE = 32 if HAS_GPU else 8
MAIN_ROWS = ("contrastive", "batch", "msa", "four_branches")
ROWS = (*MAIN_ROWS, "memory", "balanced", "compiled", "harness", "video", "scaling", "start")
_LOOP_STRIDE = 6  # The loop shares nothing between samples, so it is timed on every sixth and scaled up.
_STEERED = "omnisteer"


class SpeedBenchmark:
    """Each `measure_*` method yields the output lines of one of ROWS."""

    def __init__(self, model_name: str, repeats: int, token_count: int) -> None:
        self.model, self.processor = subjects.build_model(model_name)
        self.repeats, self.token_count = repeats, token_count
        self.baseline_models = {"": self.model}  # By the suffix of their label.
        if not HAS_GPU:
            weights = {id(tensor): tensor for tensor in (*self.model.parameters(), *self.model.buffers())}
            cpu_kernels.patch_cpu_linear_layers(patched_model := copy.deepcopy(self.model, weights))
            self.baseline_models[" with the same kernel"] = patched_model
            self._bind_generate(self._wrap_model("contrastive"), 1, max_new_tokens=2, min_new_tokens=2)()  # Warm-up.

    def measure_row(self, row: str) -> Iterator[str]:
        return getattr(self, f"measure_{row}")()

    def measure_contrastive(self) -> Iterator[str]:
        return self._compare_with_passes("contrastive", 1)

    def measure_batch(self) -> Iterator[str]:
        return self._compare_with_passes("contrastive", BATCH_SIZE)

    def measure_four_branches(self) -> Iterator[str]:
        return self._compare_with_passes("mad", 1)

    def measure_msa(self) -> Iterator[str]:
        return self._compare_with_plain("msa")

    def measure_balanced(self) -> Iterator[str]:
        """The question is about both inputs, so `balanced` returns the plain reply."""
        self._bind_generate(self._wrap_model("balanced"), 1, max_new_tokens=2, min_new_tokens=2)()  # Loads the router.
        return self._compare_with_plain("balanced")

    def measure_compiled(self) -> Iterator[str]:
        return self._compare_with_plain("contrastive", cache_implementation="static")

    def measure_harness(self) -> Iterator[str]:
        return self._compare_with_loop("bundled", _LOOP_STRIDE)

    def measure_video(self) -> Iterator[str]:
        if "video" not in get_supported_media_types(self.processor):
            yield "five questions on each video: this model takes no video. Try --model tiny:qwen2_5_omni."
            return
        with tempfile.TemporaryDirectory() as directory:
            table = subjects.write_video_questions(Path(directory), video_count=3, seconds=10)
            yield from (f"five questions on each video, {line}" for line in self._compare_with_loop(table, 5))

    def measure_scaling(self) -> Iterator[str]:
        steered = self._wrap_model("contrastive")
        evaluate = partial(omnisteer.evaluate, steered, self.processor, modes=[], tasks=["conflict"], progress=False)
        (small_seconds, small_bytes), (large_seconds, large_bytes) = (
            measure_time(partial(measure_peak_bytes, partial(evaluate, size=size))) for size in (0.5, 5)
        )
        yield (
            f"ten times the samples: {large_seconds / small_seconds:.2f}x the time ({large_seconds:.1f} s against "
            f"{small_seconds:.1f} s), {large_bytes / small_bytes:.2f}x the peak memory"
        )

    def measure_memory(self) -> Iterator[str]:
        steered = self._wrap_model("contrastive")
        for batch_size in (1, BATCH_SIZE):
            graph_runner.clear_graphs()  # The steered peak includes the capture, and the plain peak includes no graph.
            plain_bytes, steered_bytes = (
                measure_peak_bytes(self._bind_generate(model, batch_size)) for model in (self.model, steered)
            )
            yield (
                f"peak memory of contrastive, batch size {batch_size}: {steered_bytes / plain_bytes:.2f}x plain "
                f"({steered_bytes / 2**20:.0f} MiB against {plain_bytes / 2**20:.0f} MiB)"
            )

    def measure_start(self) -> Iterator[str]:
        command = partial(subprocess.check_output, [sys.executable, "-m", "omnisteer", "--help"])
        yield f"omnisteer --help: {measure_interleaved({'help': command}, 5)[0]['help']:.2f} s"

    def _compare_with_loop(self, data: Any, stride: int) -> Iterator[str]:
        steered, samples = self._wrap_model("msa"), load_samples(data).samples
        methods = {mode: resolve_method(self.model, self.processor, mode) for mode in ("plain", "contrastive")}
        methods["msa"] = get_method(steered)
        jobs = build_jobs(samples, 8)
        # evaluate() also runs the control for CMS, judges the replies and writes the report.
        evaluate = partial(
            omnisteer.evaluate, steered, self.processor, data, modes=["contrastive"], max_new_tokens=8, progress=False
        )
        loops = {
            f"loop{suffix}": partial(run_sequential_loop, model, self.processor, methods, jobs[::stride])
            for suffix, model in self.baseline_models.items()
        }
        evaluate(limit=4)  # Warm-up.
        times, results = measure_interleaved({**loops, _STEERED: evaluate}, 1)
        for name in loops:
            times[name] *= len(jobs) / len(jobs[::stride])
        records = {record.sample.id: record for record in results[_STEERED].records}
        matches = [
            records[sample.id].answers[mode].reply == reply
            for mode, replies in results["loop"].items()
            for sample, reply in zip(samples[::stride], replies, strict=True)
        ]
        yield f"benchmark of {len(jobs)} samples: {_format_speedups(times)}; {sum(matches)}/{len(matches)} same replies"

    def _compare_with_passes(self, mode: str, batch_size: int) -> Iterator[str]:
        steered, baselines = self._wrap_model(mode), {}
        for suffix, model in self.baseline_models.items():
            passes = MultiPass(model, self.processor, get_method(steered), self._build_conversations(batch_size))
            baselines[f"{len(passes.branches)} passes{suffix}"] = partial(passes.generate, self.token_count)
        generate = self._bind_generate(steered, batch_size)
        summary, results = self._compare_functions(baselines, generate)
        prefix_matches = (results[next(iter(baselines))] == results[_STEERED]).cumprod(1)
        yield (
            f"{mode}, batch size {batch_size}: {summary}; "
            f"{int(prefix_matches.sum())}/{prefix_matches.numel()} tokens precede the first difference"
        )

    def _compare_with_plain(self, mode: str, **options: Any) -> Iterator[str]:
        baselines = {
            f"plain{suffix}": self._bind_generate(model, 1, **options) for suffix, model in self.baseline_models.items()
        }
        generate = self._bind_generate(self._wrap_model(mode), 1, **options)
        summary, results = self._compare_functions(baselines, generate)
        reply = "the plain reply" if results["plain"].equal(results[_STEERED]) else "another reply"
        yield f"{mode}{' with a static cache' if options else ''}, batch size 1, {reply}: {summary}"

    def _compare_functions(
        self, baselines: Mapping[str, Callable[[], Any]], generate: Callable[[], Any]
    ) -> tuple[str, dict[str, Any]]:
        functions = {**baselines, _STEERED: generate}
        graph_runner.clear_graphs()
        if HAS_GPU:  # Kernels are loaded or planned per shape. The baselines pay for that before the steered call.
            warmup_times, _ = measure_interleaved(functions, 1)
        times, results = measure_interleaved(functions, self.repeats)
        first_call = f"; first call {warmup_times[_STEERED] - times[_STEERED]:+.2f} s" if HAS_GPU else ""
        return _format_speedups(times) + first_call, results

    def _wrap_model(self, mode: str) -> Any:
        options = {"subspaces": subjects.build_subspaces(self.model)} if mode == "msa" else {}
        return omnisteer.wrap(self.model, mode, processor=self.processor, **options)

    def _build_conversations(self, batch_size: int) -> list[Any]:
        return [subjects.build_conversation(self.processor, seed) for seed in range(batch_size)]

    def _bind_generate(self, model: Any, batch_size: int, **options: Any) -> Callable[[], torch.Tensor]:
        inputs = omnisteer.prepare(self.processor, self._build_conversations(batch_size))
        inputs = inputs.to(model.device, dtype=model.dtype)
        options = subjects.build_greedy_options(self.token_count) | options
        return lambda: model.generate(**inputs, **options)[:, -self.token_count :]


def _format_speedups(times: Mapping[str, float]) -> str:
    speedups = [
        f"{seconds / times[_STEERED]:.2f}x the speed of {name} ({seconds:.3f} s)"
        for name, seconds in times.items()
        if name != _STEERED
    ]
    return f"{times[_STEERED]:.3f} s, {', '.join(speedups)}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shapes = ", ".join(subjects.SHAPES)
    parser.add_argument("--model", action="append", help=f"pocket, a checkpoint, tiny:FAMILY, or one of {shapes}")
    parser.add_argument("--repeats", type=int, default=3 if HAS_GPU else 1, help="timed runs per median")
    parser.add_argument("--tokens", type=int, default=64 if HAS_GPU else 96, help="new tokens per prompt")


def describe_device() -> str:
    device = torch.cuda.get_device_name() if HAS_GPU else f"{torch.get_num_threads()} CPU threads"
    return f"{device}, torch {torch.__version__}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--only", action="append", choices=ROWS, help=f"default: {', '.join(MAIN_ROWS)}")
    arguments = parser.parse_args()
    for model_name in arguments.model or [subjects.SHAPES[0] if HAS_GPU else "pocket"]:
        print(f"{model_name} on {describe_device()}, {arguments.tokens} new tokens")
        benchmark = SpeedBenchmark(model_name, arguments.repeats, arguments.tokens)
        for row in arguments.only or MAIN_ROWS:
            for line in benchmark.measure_row(row):
                print(" ", line, flush=True)


if __name__ == "__main__":
    main()
