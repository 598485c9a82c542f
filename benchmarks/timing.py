"""Measures the time and peak memory of functions."""

import ctypes
import gc
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch


def measure_time(function: Callable[[], Any]) -> tuple[float, Any]:
    """The duration of one call in seconds, and its result."""
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    start = time.perf_counter()
    result = function()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def measure_interleaved(
    functions: Mapping[str, Callable[[], Any]], repeats: int
) -> tuple[dict[str, float], dict[str, Any]]:
    """Each function's median time and last result. The order of the functions is reversed in every other repeat."""
    times: dict[str, list[float]] = {name: [] for name in functions}
    results = {}
    for repeat in range(repeats):
        for name in list(functions)[:: -1 if repeat % 2 else 1]:
            seconds, results[name] = measure_time(functions[name])
            times[name].append(seconds)
    return {name: statistics.median(seconds) for name, seconds in times.items()}, results


def measure_peak_bytes(function: Callable[[], Any]) -> int:
    """Peak allocated GPU memory or, without a GPU, peak resident memory on Linux. The weights are included."""
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        function()
        return torch.cuda.max_memory_allocated()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    function()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
