"""`omnisteer report`: the HTML report, tables and figures of one run or several."""

from pathlib import Path

import click

from omnisteer.cli._outputs import OUTPUT_FILE
from omnisteer.utils.text import escape_control_characters


@click.command()
@click.argument("runs", metavar="RUN [RUN]...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--out",
    type=OUTPUT_FILE,
    help="A report (.html), a table (.csv, .md, .tex) or a figure (.pdf, .svg). [default for one run: its report]",
)
@click.option(
    "--content",
    type=click.Choice(["accuracy", "verdicts", "probes", "cms", "metrics", "breakdowns", "samples", "cost"]),
    help="Which table or figure. cms is a figure only, and the last four are tables only. [default: the main ones]",
)
def command(runs: tuple[Path, ...], out: Path | None, content: str | None) -> None:
    """Write the report, tables or figures of one run or several.

    Each RUN is the --out directory of `omnisteer bench` or `omnisteer probe`. No model is loaded.
    """
    from omnisteer.bench.report import export, report_path

    if out is None and len(runs) > 1:
        raise click.UsageError("Give --out FILE for the comparison, such as --out compare.html.")
    path = export(runs, out or report_path(runs[0].expanduser()), content)
    click.echo(escape_control_characters(f"Wrote {path}"))
