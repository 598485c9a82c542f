"""`omnisteer tune`: find the mode and settings that suit a model."""

from pathlib import Path
from typing import Any

import click

from omnisteer.cli._options import data_options, model_options
from omnisteer.cli._outputs import OUTPUT_DIRECTORY
from omnisteer.utils.text import escape_control_characters


@click.command()
@click.option("--out", required=True, type=OUTPUT_DIRECTORY, help="The directory for the results.")
@model_options
@click.option(
    "--mode",
    "modes",
    multiple=True,
    metavar="NAME[:OPTION=VALUE,...]",
    help="Repeatable. A bare name tries its own grid, and 'aad:alpha=1|2' yours. [default: every mode that fits]",
)
@click.option(
    "--budget",
    type=click.FloatRange(0, 1, max_open=True),
    help="The share of accuracy that any task may lose. [default: 0.02, which is two points]",
)
@data_options
@click.option("--size", type=float, help="For labelled media: multiplies the samples. [default: 1, or 2 for bundled]")
@click.option("--judge", help="A chat model's hub id or directory, or URL#MODEL. [default: the offline judge]")
@click.option("--max-new-tokens", type=click.IntRange(1), help="[default: 128, or 1024 where sentences are asked for]")
@click.option("--batch-size", type=click.IntRange(1), help="Samples at a time. [default: 16]")
def command(
    out: Path,
    model: str,
    loading: dict[str, Any],
    modes: tuple[str, ...],
    data: str,
    seed: int,
    **options: Any,
) -> None:
    """Find the least biased setting within an accuracy budget.

    Searches on one half of the data and checks the winner on the other. Leaves tuned.json, for wrap(model, tuned=...),
    search.json and tradeoff.svg in the --out directory.
    """
    from omnisteer.bench.tuning import PLOT, check_output_directory, split_samples, tune
    from omnisteer.bench.tuning.search import list_candidates
    from omnisteer.models.loading import load

    options = {name: value for name, value in options.items() if value not in (None, (), {})}
    selection = {name: options[name] for name in ("columns", "tasks", "limit", "size") if name in options}
    # Validate the arguments before loading the model.
    list_candidates(modes)
    split_samples(data, seed, **selection)
    check_output_directory(out)
    loaded = load(model, **loading)
    tuning = tune(*loaded, data, modes=modes, seed=seed, **options)
    click.echo(escape_control_characters(repr(tuning)))
    saved = tuning.save(out)
    click.echo(
        escape_control_characters(
            f"Plot: {saved.with_name(PLOT)}\nTo use it: omnisteer.wrap(model, tuned={str(saved)!r})"
        )
    )
