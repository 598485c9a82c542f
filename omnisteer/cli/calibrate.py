"""`omnisteer calibrate`."""

from pathlib import Path
from typing import Any

import click

from omnisteer.cli._options import model_options
from omnisteer.cli._outputs import OUTPUT_FILE
from omnisteer.utils.text import escape_control_characters


@click.command()
@model_options
@click.option(
    "--data",
    type=click.Path(path_type=Path),
    help="A directory of vision/*, audio/* and text.txt. By default, the bundled anchors.",
)
@click.option("--rank", type=click.IntRange(1), default=64, show_default=True, help="Directions for each modality.")
@click.option("--out", type=OUTPUT_FILE, required=True, help="The file to write.")
def command(model: str, data: Path | None, rank: int, out: Path, loading: dict[str, Any]) -> None:
    """Find a model's modality subspaces, for mode msa.

    Use them with --mode msa:subspaces=FILE. Under `accelerate launch`, the processes share the anchors.
    """
    from omnisteer import Subspaces, calibrate
    from omnisteer.bench.workers import init_workers
    from omnisteer.methods.msa.anchors import load_anchor_conversations
    from omnisteer.models.loading import load

    load_anchor_conversations(data)  # A broken file stops the run before the model loads.
    if out.exists():
        Subspaces.load(out)  # Only an earlier calibration may be replaced.
    with init_workers() as workers:
        loading.setdefault("device_map", workers.device)
        subspaces = calibrate(*load(model, **loading), data=data, rank=rank)
    if workers.is_main:
        subspaces.save(out)
        click.echo(escape_control_characters(f"Wrote {subspaces} to {out}"))
