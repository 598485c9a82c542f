"""Checks and times the GPU path: `python -m benchmarks.gpu [--only PART] [--family NAME] [--model NAME]`.

First compares CUDA graph replay with eager decoding on every small family. Then prints speed ratios on models of
published shapes with random bfloat16 weights. Exits with status 1 if anything differs or fails.
"""

import argparse
import gc
import os
import subprocess
import sys
import traceback
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks import speed
from tests.tiny import FAMILIES

_DEFAULT_ROWS = {"qwen2.5-omni-7b": (*speed.MAIN_ROWS, "memory"), "qwen3-omni-30b-a3b": ("contrastive",)}
_REQUIRED_GIB = {"qwen2.5-omni-7b": 30, "qwen3-omni-30b-a3b": 68}
_CHECK_TIMEOUT_SECONDS = 240


def run_replay_check(family: str) -> bool:
    """Runs in a subprocess, since a CUDA error breaks the rest of its process."""
    command = [sys.executable, "-m", "benchmarks.replay_check", family]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    try:
        process = subprocess.run(
            command, capture_output=True, text=True, env=environment, timeout=_CHECK_TIMEOUT_SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        print(f"FAILED {family}: no result within {_CHECK_TIMEOUT_SECONDS} s", flush=True)
        return False
    if process.returncode:
        print(f"{family} exited with status {process.returncode}:\n{process.stderr}", file=sys.stderr)
    print(process.stdout, end="", flush=True)
    return not process.returncode


def print_ratios(model_name: str, rows: Sequence[str], repeats: int, token_count: int) -> bool:
    """Returns whether every row ran. A failing row does not stop the others."""
    print(f"{model_name} on {speed.describe_device()}, {token_count} new tokens", flush=True)
    gc.collect()
    torch.cuda.empty_cache()
    required_gib = _REQUIRED_GIB.get(model_name)
    if required_gib and torch.cuda.mem_get_info()[0] < required_gib * 2**30:
        print(f"  skipped: it needs {required_gib} GiB of free GPU memory")
        return True
    benchmark, passed = None, True
    for row in rows:
        try:
            benchmark = benchmark or speed.SpeedBenchmark(model_name, repeats, token_count)
            for line in benchmark.measure_row(row):
                print(" ", line, flush=True)
        except Exception:
            traceback.print_exc()
            passed = False
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    speed.add_arguments(parser)
    parser.add_argument("--only", action="append", choices=("replay", *speed.ROWS), help="a part to run")
    parser.add_argument("--family", action="append", choices=FAMILIES, help="a small family to check")
    parser.add_argument("--allow-cpu", action="store_true", help="run without a GPU, and so without any capture")
    arguments = parser.parse_args()
    if not (speed.HAS_GPU or arguments.allow_cpu):
        parser.error("no CUDA device is available. To time a CPU, run python -m benchmarks.speed.")
    results = []
    if not arguments.only or "replay" in arguments.only:
        print("Graph replay against eager decoding: largest logit error, and replayed steps", flush=True)
        with ThreadPoolExecutor(os.cpu_count()) as executor:
            results += executor.map(run_replay_check, arguments.family or FAMILIES)
    for model_name in arguments.model or (_DEFAULT_ROWS if speed.HAS_GPU else ["pocket"]):
        parts = arguments.only or _DEFAULT_ROWS.get(model_name, speed.MAIN_ROWS)
        if rows := [part for part in parts if part != "replay"]:
            results.append(print_ratios(model_name, rows, arguments.repeats, arguments.tokens))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
