"""`omnisteer check`."""

from typing import Any

import click

from omnisteer.cli._options import loading_options


@click.command()
@click.argument("model")
@loading_options
def command(model: str, loading: dict[str, Any]) -> None:
    """Check that MODEL is steered exactly.

    Each branch is compared with the unmodified model on the ablated prompt.
    """
    from omnisteer import check
    from omnisteer.models.loading import load

    report = check(*load(model, **loading))
    click.echo(report)
    if not report.exact:
        raise SystemExit(1)
