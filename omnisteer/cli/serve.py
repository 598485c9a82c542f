"""`omnisteer serve`."""

import copy
import logging
import signal
import threading
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from omnisteer.cli._engines import EngineCommand, open_model
from omnisteer.cli._options import model_options
from omnisteer.errors import OmnisteerError
from omnisteer.serving.limits import Limits


def _build_limit_option(name: str, minimum: int, help_text: str) -> Any:
    default = getattr(Limits, name.replace("-", "_"))
    return click.option(f"--{name}", type=click.IntRange(minimum), default=default, show_default=True, help=help_text)


@click.command(cls=EngineCommand)
@model_options
@click.option("--mode", help="For requests that name none, such as contrastive:alpha=1. [default: that of wrap]")
@click.option("--fixed-mode", is_flag=True, help="Refuse requests that choose another mode or set its options.")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes a free one.")
@click.option(
    "--allow-folder",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Let requests name media and calibration files in this directory.",
)
@click.option("--allow-host", multiple=True, metavar="HOST[:PORT]", help="Fetch media from this host. Repeatable.")
@click.option("--allow-calibration", is_flag=True, help="Let a request start a calibration.")
@_build_limit_option("max-body-mb", 1, "The largest request, and the most that its media may be.")
@_build_limit_option("max-prompt-tokens", 1, "The longest prompt, with its media.")
@_build_limit_option("max-tokens", 1, "The longest reply.")
@_build_limit_option("max-sequences", 1, "The sequences in the running batch: one for each branch of each reply.")
@_build_limit_option("max-batch-tokens", 1, "The tokens that the running batch's KV cache may grow to.")
@_build_limit_option("max-queue", 0, "The requests accepted beyond --max-sequences. Others get status 429.")
def command(
    model: str,
    mode: str | None,
    fixed_mode: bool,
    host: str,
    port: int,
    allow_folder: Path | None,
    allow_host: tuple[str, ...],
    allow_calibration: bool,
    loading: dict[str, Any],
    vllm_options: dict[str, Any] | None,
    **limit_values: int,
) -> None:
    """Serve a steered model through OpenAI's chat API.

    A request chooses its mode with the model's name, as in pocket:contrastive, or with "mode" in its body. If
    OMNISTEER_SERVER_KEY is set, every request must send it as its API key.
    """
    if not all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise OmnisteerError("Serving needs the serve extra. Run: pip install fastapi uvicorn prometheus-client")
    from omnisteer.engine.modes import DEFAULT_MODE, create_model_context
    from omnisteer.serving.access import Access
    from omnisteer.serving.model_registry import ServedModelRegistry, parse_mode
    from omnisteer.serving.server import Listener, create_builtin_engine

    if vllm_options is not None and _is_explicit("max_batch_tokens"):
        raise OmnisteerError("--max-batch-tokens does not apply to vLLM. Use --gpu-memory-utilization.")
    limits, mode = Limits(**limit_values), DEFAULT_MODE if mode is None else mode
    default, access = parse_mode(mode), Access(allow_folder, allow_host)
    listener = Listener(host, port)
    with listener.socket, open_model(model, loading, vllm_options) as (loaded_model, processor):
        if vllm_options is None:
            engine = create_builtin_engine(loaded_model, processor, limits)
        else:
            engine, limits = _create_vllm_engine(loaded_model, processor, limits)
        engine.check_method(default.create_method())
        _configure_logging()
        registry = ServedModelRegistry(
            create_model_context(loaded_model, processor),
            name=model,
            default=default,
            access=access,
            allow_calibration=allow_calibration,
            fixed_mode=fixed_mode,
        )
        if not listener.is_local and not listener.key:
            click.echo("Anyone who reaches this address can use the model. Set OMNISTEER_SERVER_KEY.", err=True)
        server = listener.create_server(engine, registry, limits)
        # uvicorn raises the signal again after its shutdown, and the default handler would exit with an error status.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, server.handle_exit)
        click.echo(f"Serving {model} with mode {mode} at {listener.url}")
        with suppress(KeyboardInterrupt):
            server.run([listener.socket])


def _create_vllm_engine(model: Any, processor: Any, limits: Limits) -> tuple[Any, Limits]:
    """The engine inside `use_vllm`. By default the server accepts as many requests as vLLM runs at a time."""
    from omnisteer.engine.steering import create_request_engine

    engine: Any = create_request_engine(model, copy.deepcopy(processor))
    max_sequences = engine.client.config.scheduler_config.max_num_seqs * engine.client.rank_count
    return engine, limits if _is_explicit("max_sequences") else replace(limits, max_sequences=max_sequences)


def _is_explicit(parameter_name: str) -> bool:
    return click.get_current_context().get_parameter_source(parameter_name) != click.core.ParameterSource.DEFAULT


def _configure_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    for logger in map(logging.getLogger, ("omnisteer.serving", "uvicorn")):
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.INFO)
