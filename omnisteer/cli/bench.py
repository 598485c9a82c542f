"""`omnisteer bench`: measure a model's bias, plain and steered."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from omnisteer.bench.tasks import INSTRUCTIONS, ORDERS
from omnisteer.cli._engines import EngineCommand, open_model
from omnisteer.cli._options import data_options, model_options
from omnisteer.cli._outputs import OUTPUT_DIRECTORY
from omnisteer.errors import OmnisteerError
from omnisteer.inputs.prompt_options import PromptOptions
from omnisteer.utils.text import escape_control_characters

if TYPE_CHECKING:
    from omnisteer.bench.backends.base import EvaluationBackend
    from omnisteer.bench.sources import Suite
    from omnisteer.bench.workers import Workers


@click.command(cls=EngineCommand)
@click.option("--out", required=True, type=OUTPUT_DIRECTORY, help="The run's directory. Repeat to resume.")
@click.option("--overwrite", is_flag=True, help="Discard the run stored in --out and start again.")
@model_options
@click.option(
    "--mode",
    "modes",
    multiple=True,
    metavar="NAME[:OPTION=VALUE,...]",
    help="Repeatable, such as aad:alpha=1, or the grid 'aad:alpha=1|2'. Plain always runs. [default: the main modes]",
)
@click.option("--baseline", default="plain", show_default=True, help="The mode that the others are compared with.")
@click.option(
    "--timed-samples", type=click.IntRange(0), default=0, help="Then time each mode alone on this many samples."
)
@data_options
@click.option("--size", default=1.0, help="For labelled media: multiplies the number of samples.")
@click.option("--order", "orders", multiple=True, type=click.Choice([*ORDERS, "all"]), help="Repeatable.")
@click.option("--instruction", "instructions", multiple=True, type=click.Choice(list(INSTRUCTIONS)), help="Repeatable.")
@click.option("--judge", help="A chat model's hub id or directory, or URL#MODEL. [default: the offline judge]")
@click.option("--max-new-tokens", type=click.IntRange(1), help="[default: 128, or 1024 where sentences are asked for]")
@click.option("--batch-size", type=click.IntRange(1), help="Samples at a time. [default: 16, or 128 on vLLM]")
@click.option("--delta", type=click.FloatRange(0, 1), help="The margin at which a question needs both modalities.")
@click.option("--gamma", type=click.FloatRange(0, 1), help="The shift up to which a model's sensitivity is low.")
@click.option("--concurrency", type=click.IntRange(1), default=4, show_default=True, help="For served models.")
@click.option("--requests-per-minute", type=click.FloatRange(0, min_open=True), help="For served models.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    default=300.0,
    show_default=True,
    help="Seconds that a served model may take over a reply.",
)
def command(
    out: Path,
    model: str,
    overwrite: bool,
    loading: dict[str, Any],
    vllm_options: dict[str, Any] | None,
    modes: tuple[str, ...],
    baseline: str,
    timed_samples: int,
    data: str,
    seed: int,
    judge: str | None,
    max_new_tokens: int | None,
    batch_size: int | None,
    delta: float | None,
    gamma: float | None,
    concurrency: int,
    requests_per_minute: float | None,
    timeout: float,
    **selection: Any,
) -> None:
    """Measure which input a model follows, and whether each mode helps.

    Prints a table, and leaves results.json, replies.jsonl and report.html in the --out directory. --model may also be
    an OpenAI-compatible endpoint, as URL#MODEL. Under `accelerate launch`, the processes share the work.
    """
    from rich.console import Console

    from omnisteer.bench.report import build_summary
    from omnisteer.bench.results import REPORT
    from omnisteer.bench.runner import Run
    from omnisteer.bench.sources import load_samples
    from omnisteer.bench.workers import init_workers
    from omnisteer.diagnostics.llm_judge import load_judge
    from omnisteer.integrations.openai_client import is_endpoint

    selection = {name: value for name, value in selection.items() if value not in (None, (), {})}
    suite = load_samples(data, seed=seed, **selection)
    limits: dict[str, Any] = {"concurrency": concurrency, "requests_per_minute": requests_per_minute}
    thresholds = {name: value for name, value in (("delta", delta), ("gamma", gamma)) if value is not None}
    prompt_options = PromptOptions(
        template_variables=loading.get("chat_template_kwargs", {}),
        **{name: loading.get(name) for name in ("system_prompt", "fps", "max_frames", "max_pixels")},
    )
    recorded = {"peft_adapter": loading.get("peft_adapter"), "prompt_options": prompt_options.to_dict()}
    with init_workers() as workers:
        if vllm_options is not None and (is_endpoint(model) or workers.count > 1):
            raise OmnisteerError("--engine vllm takes a checkpoint and no launcher. Use --data-parallel-size.")
        if is_endpoint(model):
            if {*modes, baseline} - {"plain"} or workers.count > 1:
                raise OmnisteerError(
                    "A served model runs as it is, from one process: steering needs its logits. "
                    "Omit --mode, --baseline and the launcher, or name a local model."
                )
            local_only = [name for name in loading if name not in ("system_prompt", "chat_template_kwargs")]
            if local_only := local_only + ["batch_size"] * bool(batch_size) + ["timed_samples"] * bool(timed_samples):
                flags = ", ".join(f"--{name.replace('_', '-')}" for name in local_only)
                raise OmnisteerError(f"{flags} cannot apply to a served model. Configure the server instead.")
            model, load = _build_served_loader(model, suite, prompt_options, limits | {"timeout": timeout})
        else:
            loading.setdefault("device_map", workers.device)
            load = _build_local_loader(
                model, loading, vllm_options, suite, modes, baseline.strip(), seed, batch_size, workers
            )
        run = Run(
            suite,
            {"model": model, **selection, **{name: value for name, value in recorded.items() if value}},
            load_judge(judge if workers.is_main else None, **limits),
            seed,
            max_new_tokens,
            workers=workers,
            overwrite=overwrite,
            baseline=baseline.strip(),
            timed_samples=timed_samples,
            **thresholds,  # type: ignore[arg-type]
        )
        finished = run.execute(out, load)
    if finished:
        results, _ = finished
        Console().print(build_summary(results))
        click.echo(escape_control_characters(f"Report: {out / REPORT}"))
        if failures := results["failures"]:
            raise OmnisteerError(
                f"{len(failures)} of {len(failures) + results['samples']} samples failed, and are in no metric. "
                "Repeat the command to try them again."
            )


def _build_served_loader(
    address: str, suite: Suite, prompt_options: PromptOptions, limits: dict[str, Any]
) -> tuple[str, Callable[[], EvaluationBackend]]:
    from omnisteer.bench.backends.served import ServedBackend
    from omnisteer.integrations.openai_client import Endpoint

    endpoint = Endpoint.from_spec(address, **limits)
    served = ServedBackend(endpoint, prompt_options)
    return endpoint.name, lambda: served


def _build_local_loader(
    name: str,
    loading: dict[str, Any],
    vllm_options: dict[str, Any] | None,
    suite: Suite,
    modes: tuple[str, ...],
    baseline: str,
    seed: int,
    batch_size: int | None,
    workers: Workers,
) -> Callable[[], EvaluationBackend]:
    from omnisteer.bench.batches import BATCH_SIZE, VLLM_BATCH_SIZE, get_omissions
    from omnisteer.bench.mode_specs import adapt_default_modes, build_methods, collect_focus, parse_modes

    parse_modes(modes, baseline=baseline)  # Before the model loads.

    def load() -> EvaluationBackend:
        from omnisteer.bench.backends.local import LocalBackend
        from omnisteer.engine.steering import find_adapter

        model, processor = click.get_current_context().with_resource(open_model(name, loading, vllm_options))
        modalities = find_adapter(model, processor).modalities
        samples = suite.adapt_to(modalities).samples
        specs = parse_modes(modes, seed=seed, with_control=any(map(get_omissions, samples)), baseline=baseline)
        specs, notes = adapt_default_modes(specs, modalities)
        local = LocalBackend(
            model, processor, samples, batch_size or (BATCH_SIZE if vllm_options is None else VLLM_BATCH_SIZE)
        )
        local.use(build_methods(specs, model, processor, workers), collect_focus(specs))
        local.notes = [*local.notes, *notes]
        return local

    return load
