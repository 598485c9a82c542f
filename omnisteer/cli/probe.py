"""`omnisteer probe`: at which layer the input that a reply follows can be read."""

import shlex
from pathlib import Path
from typing import Any

import click

from omnisteer.cli._options import data_options, model_options
from omnisteer.cli._outputs import OUTPUT_DIRECTORY
from omnisteer.utils.text import escape_control_characters


@click.command()
@click.option("--out", required=True, type=OUTPUT_DIRECTORY, help="A run's directory, or a new one.")
@model_options
@click.option(
    "--mode", "modes", multiple=True, metavar="NAME[:OPTION=VALUE,...]", help="Repeatable. Plain always runs."
)
@data_options
@click.option("--size", type=float, help="For labelled media: multiplies the samples. [default: 4 if bundled, else 1]")
@click.option("--judge", help="A chat model's hub id or directory, or URL#MODEL. [default: the offline judge]")
@click.option("--max-new-tokens", type=click.IntRange(1), help="[default: 128, or 1024 where sentences are asked for]")
@click.option("--batch-size", type=click.IntRange(1), default=16, show_default=True, help="Samples at a time.")
def command(
    out: Path,
    model: str,
    loading: dict[str, Any],
    modes: tuple[str, ...],
    data: str,
    seed: int,
    judge: str | None,
    max_new_tokens: int | None,
    batch_size: int,
    **selection: Any,
) -> None:
    """Probe each layer for the input that the reply will follow.

    Also measures each modality's subspace energy and the subspaces' overlap. Writes probes.json into the --out
    directory, replacing any earlier one, and adds the curves to that directory's report.
    """
    from rich.console import Console

    from omnisteer.bench import probing, run_directory
    from omnisteer.bench.mode_specs import parse_modes
    from omnisteer.bench.report import probe_table
    from omnisteer.diagnostics.llm_judge import load_judge
    from omnisteer.models.identity import compute_fingerprint
    from omnisteer.models.loading import load

    selection = {name: value for name, value in selection.items() if value not in (None, (), {})}
    probing.load_conflict_samples(data, seed=seed, **selection)  # Before the model loads.
    parse_modes(modes)
    with run_directory.lock_directory(out):
        loaded_judge = load_judge(judge)
        loaded, processor = load(model, **loading)
        probing.check_same_model(out, compute_fingerprint(loaded))
        options: dict[str, Any] = {"seed": seed, "max_new_tokens": max_new_tokens, "batch_size": batch_size}
        probes = probing.probe(loaded, processor, data, modes=modes, judge=loaded_judge, **options, **selection)
    probes["run"] |= {"model": model, "command": _format_command(judge=judge and loaded_judge.name)}
    report = probing.save_probes(probes, out)
    Console().print(probe_table(probes))
    click.echo(escape_control_characters(f"Report: {report}"))


def _format_command(**replaced: Any) -> str:
    """The command with the options that were given. An endpoint's address may hold a key, so it is replaced."""
    context = click.get_current_context()
    words = ["omnisteer", "probe"]
    for option in context.command.params:
        name, flag = str(option.name), option.opts[0]
        if context.get_parameter_source(name) == click.core.ParameterSource.COMMANDLINE or name == "seed":
            value = (context.params | replaced)[name]
            values = map("=".join, value.items()) if isinstance(value, dict) else value if option.multiple else [value]
            if isinstance(value, bool):
                words.append(flag if value else option.secondary_opts[0])
            else:
                words += [word for item in values for word in (flag, str(item))]
    return shlex.join(words)
