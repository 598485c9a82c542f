"""`omnisteer explain`: what each input did to one reply."""

import json
from typing import Any

import click

from omnisteer.cli._options import model_options
from omnisteer.errors import OmnisteerError
from omnisteer.modalities import MODALITIES


@click.command()
@click.argument("question")
@click.option("--image", multiple=True, metavar="FILE", help="An image. Repeatable, like the next three.")
@click.option("--video", multiple=True, metavar="FILE", help="A video, with its soundtrack if it has one.")
@click.option("--audio", multiple=True, metavar="FILE", help="An audio file.")
@click.option("--text", multiple=True, help="Text that is evidence, and not part of the question.")
@click.option("--mute", is_flag=True, help="Leave out the videos' soundtracks.")
@model_options
@click.option("--mode", default="plain", metavar="NAME[:OPTION=VALUE,...]", help="Such as contrastive:alpha=1.")
@click.option(
    "--focus",
    multiple=True,
    type=click.Choice([*MODALITIES, "all"]),
    help="What the question is about, for a mode that infers it, such as balanced. Repeatable.",
)
@click.option("--max-new-tokens", type=click.IntRange(1), help="[default: 32, after any reasoning trace]")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
def command(
    question: str,
    model: str,
    mode: str,
    focus: tuple[str, ...],
    mute: bool,
    max_new_tokens: int | None,
    as_json: bool,
    loading: dict[str, Any],
    **evidence: Any,
) -> None:
    """Answer QUESTION, and show what each input says alone and how much it moved each token.

    The model gets the images, videos, audio and texts in that order, and then the question.
    """
    from rich.console import Console

    from omnisteer.bench.prompts import build_conversation
    from omnisteer.bench.samples import Part, Sample
    from omnisteer.inputs import media

    parts = []
    for media_type in ("image", "video", "audio", "text"):
        for value in evidence[media_type]:
            if media_type != "text":
                media.check_media(media_type, value)
            parts.append(Part(media_type, value, media_type == "video" and not mute and media.has_sound(value)))  # type: ignore[arg-type]
    if not parts:
        raise OmnisteerError("There is no evidence to explain. Give --image, --video, --audio or --text.")
    if not question.strip():
        raise OmnisteerError("The question is empty. Ask one, such as 'Which animal is it?'.")

    from omnisteer.bench.mode_specs import parse_modes
    from omnisteer.bench.report.prose import TEST_BED, is_pocket
    from omnisteer.diagnostics.explain import explain
    from omnisteer.integrations.transformers.wrapper import wrap
    from omnisteer.models.loading import load

    spec = parse_modes([mode])[mode.strip()]
    if focus and "focus" in spec.options:
        raise OmnisteerError("The focus is set in both --focus and --mode. Remove one.")
    options = {**spec.options, **({"focus": "all" if "all" in focus else frozenset(focus)} if focus else {})}
    loaded, processor = load(model, **loading)
    steered = wrap(loaded, spec.mode, processor=processor, **options)
    turns = build_conversation(Sample("", "explain", tuple(parts), question, ""))
    explanation = explain(steered, processor, turns, max_new_tokens=max_new_tokens)
    if as_json:
        click.echo(json.dumps(explanation.to_dict(), indent=1))
    else:
        Console().print(explanation)
    if is_pocket({"model": model}):
        click.echo(TEST_BED, err=True)
