"""`omnisteer filter`: keep the questions that need both modalities."""

from pathlib import Path
from typing import Any

import click

from omnisteer.cli._options import data_options, model_options
from omnisteer.cli._outputs import OUTPUT_DIRECTORY
from omnisteer.errors import OmnisteerError
from omnisteer.utils.files import check_writable
from omnisteer.utils.text import escape_control_characters


@click.command()
@click.option("--out", required=True, type=OUTPUT_DIRECTORY, help="A new or empty directory for the set.")
@model_options
@data_options
@click.option("--delta", type=click.FloatRange(0, 1), help="The margin that a question must reach. [default: 0.2]")
@click.option("--batch-size", type=click.IntRange(1), help="Samples at a time. [default: 16]")
def command(
    out: Path,
    model: str,
    loading: dict[str, Any],
    data: str,
    delta: float | None,
    batch_size: int | None,
    **selection: Any,
) -> None:
    """Keep the multiple-choice questions that --model answers better with both modalities than with any subset.

    Run the stored set with `omnisteer bench --data OUT`, on another model: the rater's own accuracy and
    sensitivity on it are high by construction.
    """
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise OmnisteerError(f"{out} already holds something. Choose a new or empty directory.")
    check_writable(out.resolve().parent)  # The set is staged beside `out`, then renamed.
    from omnisteer.bench.batches import BATCH_SIZE
    from omnisteer.bench.dependency import compute_dependency_margins, select_ratable_samples
    from omnisteer.bench.sources import load_samples, save_suite
    from omnisteer.diagnostics.intervals import estimate_mean
    from omnisteer.diagnostics.sensitivity import DELTA
    from omnisteer.models.loading import load

    delta = DELTA if delta is None else delta
    suite = load_samples(data, **selection)
    rated = select_ratable_samples(suite)
    out.mkdir(parents=True, exist_ok=True)
    model_and_processor = load(model, **loading)
    margins = compute_dependency_margins(*model_and_processor, suite, batch_size=batch_size or BATCH_SIZE)
    rated = [sample for sample in rated if sample.id in margins]
    retained = [sample for sample in rated if margins[sample.id] >= delta]
    if not retained:
        raise OmnisteerError(
            f"None of the {len(rated)} questions reaches delta = {delta}; the best margin is "
            f"{max(margins.values()):.3f}. Lower --delta, or use a stronger model."
        )
    save_suite(suite.subset(retained), out)
    fraction = estimate_mean([margins[sample.id] >= delta for sample in rated], [sample.group for sample in rated])
    click.echo(
        f"{len(retained)} of {len(rated)} questions need both modalities at delta = {delta}: "
        f"{fraction.value:.1%} [{fraction.low:.1%}, {fraction.high:.1%}]."
    )
    if unrated_count := len(suite.samples) - len(rated):
        click.echo(f"{unrated_count} more samples lack a right option, an image or audio, and were not rated.")
    click.echo(escape_control_characters(f"Stored in {out}."))
