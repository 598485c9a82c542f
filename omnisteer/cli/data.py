"""`omnisteer data`: build and store a conflict benchmark from labelled media."""

from collections import Counter
from pathlib import Path

import click

from omnisteer.bench.tasks import COUNTS, DEFAULT_TASKS, INSTRUCTIONS, ORDERS
from omnisteer.cli._outputs import OUTPUT_DIRECTORY
from omnisteer.errors import OmnisteerError
from omnisteer.utils.text import escape_control_characters


@click.command()
@click.argument("directory")
@click.option("--out", required=True, type=OUTPUT_DIRECTORY, help="A new or empty directory for the set.")
@click.option(
    "--task",
    "tasks",
    multiple=True,
    metavar="NAME[=COUNT]",
    help=f"Repeatable: {', '.join(COUNTS)}. [default: {', '.join(DEFAULT_TASKS)}]",
)
@click.option("--size", default=4.0, show_default=True, help="Multiplies the default counts; 1 is about 180 samples.")
@click.option("--order", "orders", multiple=True, type=click.Choice([*ORDERS, "all"]), help="Repeatable.")
@click.option("--instruction", "instructions", multiple=True, type=click.Choice(list(INSTRUCTIONS)), help="Repeatable.")
@click.option("--speech/--no-speech", default=True, help="Have espeak-ng or flite say labels that have no speech/.")
@click.option("--seed", default=0, show_default=True)
def command(
    directory: str,
    out: Path,
    tasks: tuple[str, ...],
    size: float,
    orders: tuple[str, ...],
    instructions: tuple[str, ...],
    speech: bool,
    seed: int,
) -> None:
    """Build a benchmark from DIRECTORY, laid out as domain/label/{image,audio}/*.

    Cards are drawn and sentences spoken for each label, which gives the four matched conditions. The set holds
    copies of its media, so it can be moved. Run it with `omnisteer bench --data OUT`.
    """
    from omnisteer.bench.sources import load_samples, save_suite

    if directory != "bundled" and not Path(directory).is_dir():
        raise OmnisteerError(f"{directory} is not a directory. Give one laid out as domain/label/{{image,audio}}/*.")
    if not 0 < size < float("inf"):
        raise OmnisteerError(f"--size must be above zero, not {size}.")
    if Path(directory).resolve() in out.resolve().parents:
        raise OmnisteerError(f"{out} lies inside {directory}, where it would be taken for a domain. Put it elsewhere.")
    counts = dict(_parse_task_count(task, size) for task in tasks or DEFAULT_TASKS)
    suite = load_samples(directory, seed=seed, tasks=counts, orders=orders, instructions=instructions, speech=speech)
    save_suite(suite, out)
    lines = [f"Stored {len(suite.samples)} samples in {out} (fingerprint {suite.fingerprint[:12]})."]
    lines += [f"  {task}: {count}" for task, count in Counter(sample.task for sample in suite.samples).items()]
    lines += [f"Absent, {subject}. {reason}" for subject, reason in suite.absent.items()]
    click.echo(escape_control_characters("\n".join(lines)))


def _parse_task_count(task: str, size: float) -> tuple[str, int]:
    name, equals, count = task.partition("=")
    if equals and not count.isdecimal():
        raise OmnisteerError(f"--task {task} has no whole number after '='. Write, for example, conflict=2000.")
    return name, int(count) if equals else round(COUNTS.get(name, 1) * size)
