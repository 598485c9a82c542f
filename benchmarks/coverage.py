"""The false positive rate and the power of `compare_modes`, on the bundled samples with simulated replies.

python -m benchmarks.coverage [--runs 500] [--size 1 --size 4] [--seed 0] [--breakdowns]
"""

import argparse
from collections.abc import Sequence
from time import process_time
from typing import Any

import numpy as np

from omnisteer.bench.conclusions import iterate_comparisons
from omnisteer.bench.results import compare_modes
from omnisteer.bench.samples import Sample
from omnisteer.bench.sources import load_samples
from tests.bench.simulation import drop_tags, generate_records

DEPENDENCE: dict[str, dict[str, Any]] = {
    "independent": {},
    "image file": {"factors": ["image"]},
    "audio file": {"factors": ["audio"]},
    "mixed": {"factors": ["image", "audio", "text", "group"], "correlation": 0.9},
}
GAINS = {"all tasks": dict.fromkeys(("both", "agree", "hear", "see"), 0.3), "both": {"both": 0.3}}
POWER_SIZE = 4


def measure_rates(samples: Sequence[Sample], runs: int, random: np.random.Generator, **options: Any) -> str:
    """The share of runs with each conclusion, and with any significant metric."""
    start_time, outcomes, significant_count = process_time(), [], 0
    for _ in range(runs):
        summary = compare_modes(generate_records(samples, random, **options), "steered")
        outcomes.append(summary["conclusion"]["outcome"])
        significant_count += any(
            each.change["outcome"] != "not shown" for each in iterate_comparisons(summary["tasks"])
        )
    return (
        f"helped {outcomes.count('helped') / runs:.1%}, hurt {outcomes.count('hurt') / runs:.1%}, "
        f"any metric {significant_count / runs:.1%} ({(process_time() - start_time) / runs:.3f} s a run)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=500)
    parser.add_argument("--size", type=float, action="append", help="Repeatable. By default 1, 4 and 65.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--breakdowns", action="store_true", help="Also test the breakdowns, which is slower.")
    arguments = parser.parse_args()
    random = np.random.default_rng(arguments.seed)
    for size in arguments.size or (1, POWER_SIZE, 65):
        samples = load_samples("bundled", size=size, seed=arguments.seed).samples
        samples = samples if arguments.breakdowns else drop_tags(samples)
        effects: dict[str, dict[str, float]] = {"no effect": {}}
        if size == POWER_SIZE:
            effects |= {f"+30 on {name}": gains for name, gains in GAINS.items()}
        for effect, gains in effects.items():
            for dependence, options in DEPENDENCE.items():
                rates = measure_rates(samples, arguments.runs, random, gains=gains, **options)
                print(f"{len(samples)} samples, {effect}, {dependence}: {rates}", flush=True)


if __name__ == "__main__":
    main()
