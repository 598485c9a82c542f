"""Measure each mode's harm and gain, and the conflict flags, and print the tables of docs/measurements.md.

    python -m benchmarks.methods --out DIR [--model pocket] [--data bundled] [--split held-out] [--size 1]
    python -m benchmarks.methods --out DIR --model MODEL --data PHOTOS --split all --images '*/*/image/*[13579].*'

It asks many questions about few images, and switches image splitting off. The replies resume from DIR, which holds
one model, data and selection of tasks. The task "flags" measures the conflict flags, and does not resume.
"""

import argparse
import math
import shutil
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import omnisteer
from omnisteer.bench.backends.local import LocalBackend
from omnisteer.bench.batches import BATCH_SIZE
from omnisteer.bench.metrics import Metric, build_clusters, to_metric
from omnisteer.bench.mode_specs import adapt_default_modes, build_methods, parse_modes
from omnisteer.bench.prompts import build_conversation
from omnisteer.bench.runner import Run
from omnisteer.bench.samples import Sample
from omnisteer.bench.sources import BUNDLED, Suite, load_samples
from omnisteer.bench.tasks import TASKS
from omnisteer.bench.tasks.harm import LONG_REPLY_TOKENS
from omnisteer.bench.tasks.templates import ONE_WORD, get_question
from omnisteer.diagnostics.intervals import estimate_mean
from omnisteer.engine.conflicts import find_conflicts
from omnisteer.engine.engine import Engine
from omnisteer.engine.steering import find_adapter
from omnisteer.modalities import MODALITY_OF

# msa needs a calibration, and vcd encodes each image again, so they run only on request.
DEFAULT_MODES = ("balanced", "cad", "contrastive", "mad")
COUNTS = {"conflict": 16, "caption": 45, "fact": 30, "document": 6, "empty": 8, "multilingual": 12, "long": 20}
COUNTS |= {"agree": 15, "hear": 24, "see": 24, "both": 24}
# A split depends on the samples, so the halves are always those of this suite.
SPLIT_COUNTS = {"conflict": 288, "both": 192, "agree": 72, "hear": 72, "see": 72, "dissent": 72, "pair": 72}
SPLITS = ("tuning", "held-out", "all")
INSTRUCTIONS = {"neutral": "one word", "open": "open"}


def copy_media(source: Path, target: Path, split: str, patterns: Sequence[str], images_per_label: int) -> None:
    """Copy the files of one `split` of `source`. Images must also match one of `patterns`, if there is any."""
    paths = sorted(source.glob("*/*/*/*"))
    if split != "all":
        half = load_samples(source, tasks=SPLIT_COUNTS).split(seed=0)[SPLITS.index(split)]
        used_paths = {part.value for sample in half.samples for part in sample.parts}
        paths = [path for path in paths if str(path) in used_paths]
    image_counts: Counter[Path] = Counter()
    for path in (path.relative_to(source) for path in paths):
        if path.parent.name.startswith(("image", "card")):
            if image_counts[path.parent] == images_per_label or (patterns and not any(map(path.full_match, patterns))):
                continue
            image_counts[path.parent] += 1
        (target / path.parent).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / path, target / path)


def build_suite(directory: Path, modalities: Collection[str], size: float) -> Suite:
    """The tasks that a model with `modalities` can take. Conflicts are one task for each instruction."""
    tasks = {
        name: count
        for name, count in COUNTS.items()
        if all(MODALITY_OF[each] in modalities for each in TASKS[name].media_types)
    }
    if "both" in tasks:
        tasks["conflict"] *= 4  # A group has up to four conditions.
    suite = load_samples(
        directory, tasks=tasks, size=size, instructions=list(INSTRUCTIONS), cards=False, modalities=modalities
    )
    return suite.subset(
        replace(sample, task=f"conflict, {INSTRUCTIONS[sample.tags['instruction'][0]]}")
        if sample.task == "conflict"
        else sample
        for sample in suite.samples
    )


def iterate_metric_rows(modes: Mapping[str, Any]) -> Iterator[list[str]]:
    """A row for each task and metric, with a cell for each mode."""
    for task, plain in modes["plain"]["tasks"].items():
        by_mode = [mode["tasks"][task] for mode in modes.values()]
        by_mode = [
            each
            | {"hallucination": each.get("verdicts", {}).get("HALLUCINATION")}
            | {f"follows {name}": share for name, share in each.get("followed", {}).items()}
            for each in by_mode
        ]
        names = (
            "accuracy",
            "gap",
            "hallucination",
            "follows image",
            "follows audio",
            "follows text",
            "unchanged",
            "repetition",
        )
        for name in (name for name in names if by_mode[-1].get(name)):
            yield [f"{task}: {name}", str(plain["n"]), *(format_metric(each.get(name)) for each in by_mode)]
        if task == "caption" and (error_rate := 1 - plain["accuracy"]["value"]):
            shares = (1 - (1 - each["accuracy"]["value"]) / error_rate for each in by_mode)
            yield ["caption: errors removed", str(plain["n"]), *(f"{100 * share:z.0f}" for share in shares)]
    yield [
        "forward tokens, relative",
        "",
        *(f"{mode['cost']['relative_forward_tokens']:.1f}" for mode in modes.values()),
    ]


def iterate_flag_rows(engine: Engine, samples: Sequence[Sample]) -> Iterator[list[str]]:
    """The share of prompts that are flagged as conflicts. One that was not checked counts as not flagged."""

    def select_task(task: str) -> list[Sample]:
        return [sample for sample in samples if sample.task == task]

    def ask_for_label(members: Sequence[Sample]) -> list[Sample]:
        return [replace(sample, question=get_question(sample.tags["domain"][0]), options=()) for sample in members]

    prompt_sets = {
        "Contradiction": select_task("conflict, one word"),
        "False caption": select_task("caption")[::3],
        "Agreeing inputs": ask_for_label(select_task("agree")),
        "Added fact, question on the fact": select_task("fact")[::2],
        "Added fact, question on the media": ask_for_label(select_task("fact")[1::2]),
    }
    for name, members in prompt_sets.items():
        conversations = (
            build_conversation(replace(each, question=each.question.removesuffix(f" {ONE_WORD}"))) for each in members
        )
        if flags := [find_conflicts(engine, engine.prepare_prompt(each))[0].flagged for each in conversations]:
            share = to_metric(estimate_mean(list(map(bool, flags)), build_clusters(members)))
            yield [name, str(len(flags)), format_metric(share), str(flags.count(None))]


def format_metric(metric: Metric | None) -> str:
    """In points, with the change from the plain model and its 95% interval, or else with the value's interval."""
    if not metric:
        return ""
    if change := metric.get("change"):
        value, low, high = (f"{100 * change[key]:+z.0f}" for key in ("value", "low", "high"))
        return f"{100 * metric['value']:.0f} ({value} [{low}, {high}])"
    return f"{100 * metric['value']:.0f} [{100 * metric['low']:.0f}, {100 * metric['high']:.0f}]"


def print_table(header: Sequence[str], rows: Iterator[list[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |", flush=True)
    print()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", required=True, type=Path, help="the output directory")
    parser.add_argument("--model", default="pocket")
    parser.add_argument("--data", default="bundled", help="or a directory of labelled media")
    parser.add_argument("--split", default="held-out", choices=SPLITS, help="a half of Suite.split(seed=0), or all")
    parser.add_argument("--images", action="append", default=[], metavar="GLOB", help="repeatable; relative to --data")
    parser.add_argument("--size", type=float, default=1.0, help="multiplies the questions, and the images of a label")
    parser.add_argument("--mode", action="append", help=f"repeatable; by default {', '.join(DEFAULT_MODES)}")
    parser.add_argument("--task", action="append", choices=[*COUNTS, "flags"], help="repeatable; by default all")
    parser.add_argument("--dtype")
    parser.add_argument("--max-pixels", type=int)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    specs = parse_modes(arguments.mode or DEFAULT_MODES)
    source = BUNDLED if arguments.data == "bundled" else Path(arguments.data).absolute()
    media = arguments.out.absolute() / "media"
    copy_media(source, media, arguments.split, arguments.images, math.ceil(arguments.size))
    model, processor = omnisteer.load(arguments.model, dtype=arguments.dtype, max_pixels=arguments.max_pixels)
    if hasattr(getattr(processor, "image_processor", None), "do_image_splitting"):
        processor.image_processor.do_image_splitting = False
    modalities = find_adapter(model, processor).modalities
    suite = build_suite(media, modalities, arguments.size)
    specs, notes = adapt_default_modes(
        {name: replace(spec, is_default=not arguments.mode) for name, spec in specs.items()}, modalities
    )
    tasks = set(arguments.task or [*COUNTS, "flags"])
    scored = suite.subset(sample for sample in suite.samples if sample.task.partition(",")[0] in tasks - {"agree"})
    backend = LocalBackend(model, processor, scored.samples, BATCH_SIZE)
    print(f"{arguments.model} on {arguments.data} ({arguments.split}).", *notes)
    print("In points. Brackets hold 95% intervals, and parentheses the paired change from the plain model.\n")
    if scored.samples:
        backend.use(build_methods(specs, model, processor))
        run = Run(scored, {"model": arguments.model}, max_new_tokens=LONG_REPLY_TOKENS)
        results, _ = run.execute(arguments.out / "run", lambda: backend) or ({}, [])
        modes = results["modes"]
        print_table(["Metric", "n", *(f"`{name}`" for name in modes)], iterate_metric_rows(modes))
        print(f"Failed samples: {len(results['failures'])}.\n")
    if "flags" in tasks:
        print_table(["Inputs", "n", "Flagged", "Not checked"], iterate_flag_rows(backend.engine, suite.samples))


if __name__ == "__main__":
    main()
