"""`omnisteer list`."""

import importlib
import inspect
from collections.abc import Iterator
from dataclasses import MISSING, fields

import click

from omnisteer.utils.text import escape_control_characters

Rows = Iterator[tuple[str, str]]


def _describe_modes() -> Rows:
    from omnisteer.methods.identity import format_options
    from omnisteer.methods.registry import MODES, load_entry_points

    load_entry_points()
    for name, method in MODES.items():
        options = [
            format_options({field.name: field.default})
            if field.default is not MISSING
            else field.name + " (required)" * (field.default_factory is MISSING)
            for field in fields(method)
            if field.init
        ]
        # A dataclass without a docstring gets its signature as one.
        summary = "" if (method.__doc__ or "").startswith(f"{method.__name__}(") else _get_summary(method)
        yield name, f"{'Control. ' * method.is_control}{summary} [options: {', '.join(options) or 'none'}]".strip()


def _describe_tasks() -> Rows:
    from omnisteer.bench.tasks import COUNTS, DEFAULT_TASKS

    for task, count in COUNTS.items():
        yield task, f"{count} samples at --size 1{'' if task in DEFAULT_TASKS else ', on request'}."


def _describe_benchmarks() -> Rows:
    from omnisteer.bench.sources import public

    yield "bundled", "The labelled media that come with omnisteer, from which the tasks are built."
    for name in public.BENCHMARKS:
        module = importlib.import_module(f"{public.__name__}.{name.replace('-', '_')}")
        yield name, f"{_get_summary(module)} [{f'hub: {module.HUB}' if module.HUB else f'--data {name}:DIRECTORY'}]"


def _get_summary(owner: object) -> str:
    """The first paragraph of the docstring of `owner`."""
    return " ".join(inspect.cleandoc(owner.__doc__ or "").partition("\n\n")[0].split())


_SECTIONS = {
    "modes": ("Modes (--mode NAME:OPTION=VALUE,...)", _describe_modes),
    "tasks": ("Tasks (--task)", _describe_tasks),
    "benchmarks": ("Benchmarks (--data)", _describe_benchmarks),
}


@click.command()
@click.argument("section", required=False, type=click.Choice([*_SECTIONS]))
def command(section: str | None) -> None:
    """List the modes with their options, the tasks and the benchmarks."""
    formatter = click.get_current_context().make_formatter()
    for title, describe in [_SECTIONS[section]] if section else _SECTIONS.values():
        with formatter.section(title):
            formatter.write_dl(describe())
    click.echo(escape_control_characters(formatter.getvalue()), nl=False)
