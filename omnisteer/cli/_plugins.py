"""Makes a user's methods available to a command: `--plugin FILE`, and the mode that was saved with `--model`."""

import functools
import traceback
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from omnisteer.utils.text import escape_control_characters

SAVED_MODE = "saved"
_PATHS_KEY = "omnisteer.plugins"


def add_plugin_option(command: click.Command) -> None:
    """Give `command`, or each command of a group, `--plugin` and the mode "saved"."""
    if isinstance(command, click.Group):
        for subcommand in command.commands.values():
            add_plugin_option(subcommand)
        return
    callback = command.callback
    assert callback is not None

    @functools.wraps(callback)
    def invoke(plugins: tuple[str, ...], **parameters: Any) -> Any:
        context = click.get_current_context()
        context.meta[_PATHS_KEY] = [Path(path).resolve() for path in plugins]
        for path in plugins:
            from omnisteer.methods.plugins import load_plugin

            load_plugin(path)
        return callback(**parameters | _register_saved_mode(context))

    command.callback = invoke
    command.params.append(
        click.Option(
            ["--plugin", "plugins"],
            multiple=True,
            type=click.Path(exists=True, dir_okay=False),
            help="A Python file to import first, which registers methods or adapters. Repeatable.",
        )
    )


def is_raised_in_plugin(error: Exception, context: click.Context) -> bool:
    """Whether the traceback of `error` passes through one of the command's `--plugin` files."""
    paths = {Path(frame.filename).resolve() for frame in traceback.extract_tb(error.__traceback__)}
    return not paths.isdisjoint(context.meta.get(_PATHS_KEY, ()))


def _register_saved_mode(context: click.Context) -> dict[str, Any]:
    """Register the steering saved in `--model` if the command needs it. Returns the parameters that this changes."""
    model, name = context.params.get("model"), "modes" if "modes" in context.params else "mode"
    if model in (None, "pocket") or "://" in str(model) or name not in context.params or context.info_name == "tune":
        return {}
    is_default = context.get_parameter_source(name) is ParameterSource.DEFAULT
    modes = context.params["modes"] if name == "modes" else [context.params["mode"]]
    if not (is_default or any(mode.strip().partition(":")[0] == SAVED_MODE for mode in modes)):
        return {}
    from omnisteer.engine.steering_config import find_steering_config
    from omnisteer.methods.registry import register_preset

    if (config := find_steering_config(str(model), context.params.get("revision"))) is None:
        return {}
    context.with_resource(register_preset(SAVED_MODE, config.method))
    message = f"The mode {SAVED_MODE!r} is the steering saved in {model}: {config.format_arguments()}."
    if ignored := config.get_common_options():
        message += f" Only omnisteer.load applies {' and '.join(ignored)}."
    click.echo(escape_control_characters(message), err=True)
    return {name: (SAVED_MODE,) if name == "modes" else SAVED_MODE} if is_default else {}
