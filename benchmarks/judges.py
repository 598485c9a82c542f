"""Measure the choice parser and a judge on the labelled replies in tests/diagnostics/replies.

    python benchmarks/judges.py [--judge SPEC] [--errors]

A model wrote the replies and their labels. The rules were fitted to the tuning sets, so only the held-out accuracy
measures generalization.
"""

import argparse
import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from scipy.stats import binomtest

from omnisteer.diagnostics.judges.choice import parse_choice
from omnisteer.diagnostics.llm_judge import load_judge
from omnisteer.diagnostics.verdicts import Case

REPLIES_DIRECTORY = Path(__file__).parents[1] / "tests" / "diagnostics" / "replies"
QUESTIONS = {
    "animal": "Which animal is this?",
    "emotion": "What is the person feeling?",
    "environment": "What is the scene?",
    "object": "What is it?",
    "music": "Which instrument is played?",
}

Rows = list[dict[str, Any]]


def report_accuracy(
    name: str, key: str, read: Callable[[Rows], Sequence[object]], timed: bool, show_errors: bool
) -> None:
    rows = [json.loads(line) for line in (REPLIES_DIRECTORY / f"{name}.jsonl").read_text(encoding="utf-8").splitlines()]
    mismatches = [(row, actual) for row, actual in zip(rows, read(rows), strict=True) if actual != row[key]]
    correct = len(rows) - len(mismatches)
    low, high = binomtest(correct, len(rows)).proportion_ci(method="wilson")
    line = f"{name:18} {correct}/{len(rows)}  {correct / len(rows):.1%}  (95% interval {low:.1%} to {high:.1%})"
    if timed:
        start = time.process_time()
        read(rows * 10)
        line += f"  {10 * len(rows) / (time.process_time() - start):,.0f} replies a second, warm"
    print(line)
    for row, actual in mismatches if show_errors else ():
        print(f"    {row['reply']!r}: {actual}, labelled {row[key]}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the choice parser and a judge on labelled replies.")
    parser.add_argument(
        "--judge", default="default", help="'default', a chat model's hub id or directory, or URL#MODEL"
    )
    parser.add_argument("--errors", action="store_true", help="list the replies that were misread")
    arguments = parser.parse_args()
    judge = load_judge(arguments.judge)

    def parse_choices(rows: Rows) -> list[int | None]:
        return [parse_choice(row["reply"], row["options"]) for row in rows]

    def judge_replies(rows: Rows) -> Sequence[str]:
        return judge([Case(row["reply"], QUESTIONS[row["domain"]], row["labels"]) for row in rows])

    for split in ("held_out", "held_out_2", "tuning"):
        report_accuracy(f"choices_{split}", "choice", parse_choices, True, arguments.errors)
        report_accuracy(f"verdicts_{split}", "verdict", judge_replies, arguments.judge == "default", arguments.errors)


if __name__ == "__main__":
    main()
