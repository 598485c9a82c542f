"""`--engine`, and the options that pass through to vLLM."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import click

from omnisteer.errors import OmnisteerError


class EngineCommand(click.Command):
    """Adds `--engine`. The callback gets `vllm_options`, which is None for the transformers engine."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        help_text = "vllm also takes the options of vLLM's engine, such as --tensor-parallel-size."
        choices = click.Choice(["transformers", "vllm"])
        self.params.append(
            click.Option(["--engine"], type=choices, default="transformers", show_default=True, help=help_text)
        )

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.ignore_unknown_options = ctx.allow_extra_args = "--engine=vllm" in [*args, *map("=".join, pairwise(args))]
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        ctx.params["vllm_options"] = None
        if ctx.params.pop("engine") == "vllm":
            from omnisteer.integrations.vllm import parse_vllm_arguments

            if ctx.params["device_map"]:
                raise OmnisteerError("--device-map does not apply to vLLM. Use --tensor-parallel-size.")
            ctx.params["vllm_options"] = parse_vllm_arguments(ctx.args)
        elif ctx.args:
            raise click.UsageError(f"Got unexpected extra arguments ({' '.join(ctx.args)})", ctx)
        return super().invoke(ctx)


@contextmanager
def open_model(name: str, loading: Mapping[str, Any], vllm_options: Mapping[str, Any] | None) -> Iterator[Any]:
    """Yield (model, processor). With `vllm_options`, the model's requests run on vLLM until the block ends."""
    from omnisteer.integrations.vllm import use_vllm
    from omnisteer.models.loading import load

    if vllm_options is None:
        yield load(name, **loading)
        return
    model, processor = load(name, **{"dtype": "auto", **loading, "device_map": "cpu"})
    options = {**vllm_options, "trust_remote_code": loading.get("trust_remote_code", False)}
    with use_vllm(model, processor, options, verify_weights=False):
        yield model, processor
