"""The `omnisteer` command. Each module of this package that defines `command` is one subcommand."""

import importlib
import pkgutil
from typing import Any

import click

from omnisteer.cli._help import add_help_text, format_examples
from omnisteer.cli._plugins import add_plugin_option, is_raised_in_plugin
from omnisteer.errors import OmnisteerError
from omnisteer.utils.text import escape_control_characters


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (OmnisteerError, OSError) as error:
            if not isinstance(error, OmnisteerError) and is_raised_in_plugin(error, ctx):
                raise
            raise click.ClickException(escape_control_characters(str(error))) from error


@click.group(cls=_Commands, epilog=format_examples(["bench --out runs/first", "report runs/first --out table.tex"]))
@click.version_option(package_name="omnisteer")
def main() -> None:
    """Measure and fix modality bias in omni-modal language models."""


for _module in pkgutil.iter_modules(__path__):
    if _command := getattr(importlib.import_module(f"{__name__}.{_module.name}"), "command", None):
        add_plugin_option(_command)
        add_help_text(_command, _module.name)
        main.add_command(_command, _module.name)
