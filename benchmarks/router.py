"""Measure the router's accuracy and latency.

    python benchmarks/router.py [--needs-both FILE] [--errors]

A model wrote and labelled the questions in multilingual.tsv and held_out.tsv, in tests/methods/wordings. The router was
not trained on them. FILE has one question per line, each of which needs both vision and audio.
"""

import argparse
import csv
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.stats import binomtest

from omnisteer.methods.router import ALL_MODALITIES, route_question

WORDINGS_DIRECTORY = Path(__file__).parents[1] / "tests" / "methods" / "wordings"
FORMATS = {
    "plain": "{}",
    "instruction": "{} Answer with one word.",
    "options": "Question: {}\nChoices:\nA. barking\nB. a red car\nC. piano music\nD. a sign\nAnswer with the letter.",
}

type Row = tuple[str, frozenset[str], str]  # The language, the modalities that the question needs, and the question.


def read_wordings(name: str) -> list[Row]:
    """Read a labelled file. A file without a language column has no header and is in English."""
    with (WORDINGS_DIRECTORY / name).open(encoding="utf-8") as file:
        rows = [["en", *row][-3:] for row in csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE)]
    return [
        (language, ALL_MODALITIES if label == "all" else frozenset(label.split("+")), question)
        for language, label, question in rows
        if label != "label"
    ]


def format_rate(outcomes: Sequence[bool]) -> str:
    interval = binomtest(sum(outcomes), len(outcomes)).proportion_ci(method="wilson")
    return (
        f"{sum(outcomes)}/{len(outcomes)} = {np.mean(outcomes):.1%} (95% CI {interval.low:.1%} to {interval.high:.1%})"
    )


def report_wordings(name: str, format_name: str, print_errors: bool) -> None:
    matches, drops = defaultdict(list), []
    for language, expected, question in read_wordings(name):
        actual = route_question(FORMATS[format_name].format(question))
        drops.append(not expected <= actual)
        if len(expected) == 1:
            matches[language].append(actual == expected)
        if print_errors and actual != expected:
            print(f"    expected {sorted(expected)}, got {sorted(actual)}: {question}")
    print(f"{name}, {format_name}")
    print(f"  single modality found: {format_rate([match for group in matches.values() for match in group])}")
    print(f"  by language: {', '.join(f'{key} {sum(group)}/{len(group)}' for key, group in matches.items())}")
    print(f"  needed modality dropped: {format_rate(drops)}")


def report_needs_both(questions: Sequence[str], format_name: str) -> None:
    drops, timings = [], []
    for question in questions:
        start_time, start_cpu_time = time.perf_counter(), time.process_time()
        drops.append(not {"vision", "audio"} <= route_question(FORMATS[format_name].format(question)))
        timings.append((time.perf_counter() - start_time, time.process_time() - start_cpu_time))
    print(f"needs both, {format_name}: vision or audio dropped")
    for name, subset in {"all lines": drops, "odd lines": drops[::2], "even lines": drops[1::2]}.items():
        if subset:
            print(f"  {name}: {format_rate(subset)}")
    for name, seconds in zip(("wall time", "CPU time"), zip(*timings, strict=True), strict=True):
        median, p95, maximum = np.percentile(seconds, (50, 95, 100)) * 1000
        print(f"  {name}: median {median:.1f} ms, 95th percentile {p95:.1f} ms, maximum {maximum:.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--needs-both", type=Path, metavar="FILE", help="also measure the drop rate and the latency")
    parser.add_argument(
        "--formats", nargs="+", choices=FORMATS, default=list(FORMATS), help="prompt formats to measure"
    )
    parser.add_argument("--errors", action="store_true", help="print each misrouted wording")
    arguments = parser.parse_args()
    for format_name in arguments.formats:
        for name in ("multilingual.tsv", "held_out.tsv"):
            report_wordings(name, format_name, arguments.errors)
        if arguments.needs_both:
            lines = arguments.needs_both.read_text(encoding="utf-8").splitlines()
            report_needs_both([line for line in lines if line.strip()], format_name)


if __name__ == "__main__":
    main()
