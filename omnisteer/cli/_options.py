"""Options that several commands share."""

import functools
import json
from collections.abc import Callable
from typing import Any

import click

_LOAD_ARGUMENTS = (
    *("revision", "peft_adapter", "device_map", "dtype", "trust_remote_code"),
    *("system_prompt", "fps", "max_frames", "max_pixels"),
)
# As a string, "False" would be true in a template.
_PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}


def _compose[Command: Callable[..., Any]](*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _parse_columns(_context: click.Context, _option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    columns: dict[str, str] = {}
    for pair in pairs:
        role, _, name = pair.partition("=")
        if not name or role in columns:
            raise click.BadParameter(f"{pair!r}. Give each role once, as in question=Prompt or options=A,B,C,D.")
        columns[role] = name
    return columns


def _parse_template_variables(pairs: tuple[str, ...], thinking: bool | None) -> dict[str, Any]:
    variables: dict[str, Any] = {} if thinking is None else {"enable_thinking": thinking}
    for pair in pairs:
        name, separator, text = pair.partition("=")
        if not (separator and name.isidentifier()) or name in variables:
            raise click.BadParameter(
                f"{pair!r}. Give each variable once, as NAME=VALUE. --thinking and --no-thinking set enable_thinking.",
                param_hint="--template-variable",
            )
        try:
            variables[name] = json.loads(_PYTHON_LITERALS.get(text, text))
        except ValueError:
            variables[name] = text
    return variables


def _group_loading_options(command: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(command)
    def invoke(template_variables: tuple[str, ...], thinking: bool | None, **parameters: Any) -> Any:
        values = {name: parameters.pop(name) for name in _LOAD_ARGUMENTS}
        values["chat_template_kwargs"] = _parse_template_variables(template_variables, thinking) or None
        loading = {name: value for name, value in values.items() if value is not None and value is not False}
        return command(loading=loading, **parameters)

    return invoke


# Passes `loading`: a dict of the keyword arguments of omnisteer.load that the user set.
loading_options = _compose(
    click.option("--revision", help="A branch, tag or commit of a hub repository."),
    click.option("--peft-adapter", metavar="NAME", help="A PEFT adapter to activate, such as Phi-4's vision-lora."),
    click.option("--device-map", help="Where the weights go: cpu, cuda:0, or auto to spread them over devices."),
    click.option("--dtype", type=click.Choice(["auto", "float32", "bfloat16", "float16"]), help="The weights' type."),
    click.option("--trust-remote-code", is_flag=True, help="Run the Python code that comes with the checkpoint."),
    click.option("--system-prompt", help="Prepended to each conversation that has no system message."),
    click.option(
        "--template-variable",
        "template_variables",
        multiple=True,
        metavar="NAME=VALUE",
        help="A variable for the chat template. VALUE is parsed as JSON if possible. Repeatable.",
    ),
    click.option("--thinking/--no-thinking", default=None, help="Sets enable_thinking. [default: the template's]"),
    click.option("--fps", type=click.FloatRange(0, min_open=True), help="Frames sampled per second of video."),
    click.option("--max-frames", type=click.IntRange(1), help="Maximum number of frames per video."),
    click.option("--max-pixels", type=click.IntRange(1), help="Maximum area of an image or a video frame."),
    _group_loading_options,
)

model_options = _compose(
    click.option("--model", default="pocket", show_default=True, help="A hub id, a directory, or pocket."),
    loading_options,
)

# Passes data, columns, tasks, limit and seed: arguments of load_samples.
data_options = _compose(
    click.option(
        "--data",
        default="bundled",
        show_default=True,
        help="A directory of labelled media, a stored set, a table file, or a public benchmark as NAME:DIRECTORY.",
    ),
    click.option(
        "--column",
        "columns",
        multiple=True,
        metavar="ROLE=NAME",
        callback=_parse_columns,
        help="Which column of a table plays a role, such as question=Prompt. Repeatable.",
    ),
    click.option("--task", "tasks", multiple=True, help="Only this task, such as conflict or both. Repeatable."),
    click.option("--limit", type=click.IntRange(1), help="At most this many samples, in whole groups."),
    click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, show_default=True),
)
