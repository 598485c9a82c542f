"""`omnisteer label`: check a run's judge against a person."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from omnisteer.cli._outputs import OUTPUT_FILE
from omnisteer.errors import OmnisteerError
from omnisteer.utils.text import escape_control_characters

if TYPE_CHECKING:
    from omnisteer.diagnostics.agreement import Agreement, Judged


@click.command()
@click.argument("run", type=click.Path(path_type=Path))
@click.option("--out", type=OUTPUT_FILE, help="Write a CSV sheet of replies to label.")
@click.option("--labels", type=click.Path(path_type=Path), help="Read the labelled sheet, and report the agreement.")
@click.option("--size", type=click.IntRange(1), default=200, show_default=True, help="Rows in the sheet.")
@click.option("--seed", default=0, show_default=True)
def command(run: Path, out: Path | None, labels: Path | None, size: int, seed: int) -> None:
    """Check the judge of the finished run in the directory RUN against a person.

    First draw a sheet with --out. It is stratified by mode, domain, condition and verdict, and shows neither the
    mode nor the judge's verdict. Fill in its verdict column, then pass it as --labels.
    """
    if (out is None) == (labels is None):
        raise OmnisteerError("Give either --out, to draw a sheet, or --labels, to read one that has been filled in.")
    from omnisteer.diagnostics.agreement import draw_sample, measure_agreement, read_sheet, write_sheet
    from omnisteer.diagnostics.verdicts import Verdict

    judged = _read_judged_replies(run)
    if out:
        sample = draw_sample(judged, size, seed)
        write_sheet(out, sample)
        click.echo(escape_control_characters(f"Wrote {len(sample)} of {len(judged)} replies to {out}."))
        click.echo(f"Fill in its verdict column with: {', '.join(Verdict)}. Then pass it as --labels.")
    elif labels:
        _print_agreement(measure_agreement(judged, read_sheet(labels, judged)))


def _read_judged_replies(run: Path) -> list[Judged]:
    from omnisteer.bench.results import read_records
    from omnisteer.diagnostics.agreement import Judged
    from omnisteer.diagnostics.verdicts import Case, Verdict

    judged = []
    for record in read_records(run):
        sample = record.sample
        for mode, answer in record.answers.items():
            if answer.verdict:
                stratum = mode, sample.tags.get("domain"), sample.tags.get("condition"), answer.verdict
                case = Case(answer.reply, sample.question, sample.labels)
                judged.append(Judged(f"{mode}/{sample.id}", case, Verdict(answer.verdict), stratum))
    if not judged:
        raise OmnisteerError(
            f"{run} has only multiple-choice questions, which need no judge. Name a run with conflicts."
        )
    return judged


def _print_agreement(agreement: Agreement) -> None:
    click.echo(f"Labelled rows: {agreement.labelled}")
    for name, metric, style in (
        ("Agreement", agreement.agreement, ".1%"),
        ("Agreement, weighted to the whole run", agreement.run_agreement, ".1%"),
        ("Cohen's kappa", agreement.kappa, ".2f"),
    ):
        if metric:
            click.echo(f"{name}: {metric.value:{style}} [{metric.low:{style}}, {metric.high:{style}}]")
    for (judge, person), count in sorted(agreement.confusion.items(), key=lambda cell: -cell[1]):
        if judge != person:
            click.echo(f"  The judge said {judge} and the person {person}: {count}")
