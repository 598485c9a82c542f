"""Rebuild the pocket model's joining weights. docs/pocket.md lists what this needs."""

from pathlib import Path

import click
import numpy as np
import torch
from pocket_recipe.decoder import Lesson, train_decoder
from pocket_recipe.features import Encoder, cached, read_recording
from pocket_recipe.labels import EMOJI
from pocket_recipe.projector import train_projector, word_embedding
from rich.progress import track

from omnisteer.errors import OmnisteerError
from omnisteer.models.pocket.loading import assemble
from omnisteer.models.pocket.storage import Manifest, write_directory

BACKBONES = ("HuggingFaceTB/SmolVLM2-256M-Video-Instruct", "HuggingFaceTB/SmolVLM2-500M-Video-Instruct")
AUDIO_ENCODER = "openai/whisper-base"
IMAGE_SIDE = 384
Recordings = dict[tuple[str, str], list[np.ndarray]]  # By domain and label.


def read_recordings(folder: Path) -> Recordings:
    recordings: Recordings = {}
    for path in sorted(folder.glob("*/*/audio/*")):
        domain, label = (name.lower().replace("_", " ") for name in path.parts[-4:-2])
        if path.is_file() and not any(name.startswith(".") for name in path.parts[-4:]):
            recordings.setdefault((domain, label), []).append(read_recording(path))
    if not recordings:
        raise OmnisteerError(f"{folder} holds no recordings. Lay them out as domain/label/audio/NAME.wav.")
    return recordings


def build(out: Path, backbone: str, recordings: Recordings, steps: int, cache: Path) -> None:
    taught = sorted({(domain, label) for domain in EMOJI for label in EMOJI[domain]} | set(recordings))
    labels = {domain: [label for other, label in taught if other == domain] for domain, _ in taught}
    manifest = Manifest(backbone, AUDIO_ENCODER, IMAGE_SIDE, labels)
    model, processor = assemble(manifest, None)
    words = torch.stack([word_embedding(model, processor, label) for _, label in taught])
    # Much faster where the CPU has instructions for it, and much slower elsewhere.
    dtype = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
    for parameter in model.requires_grad_(False).parameters():
        parameter.data = parameter.data.to(dtype)
    encoder = Encoder(model, processor, manifest, cache)

    def teach_decoder() -> dict[str, torch.Tensor]:
        lessons = [
            Lesson(domain, label, encoder.images(domain, label), word)
            for (domain, label), word in zip(track(taught, "Encoding cards and pictures"), words, strict=True)
        ]
        return train_decoder(model, processor, lessons, steps)

    frames = [
        torch.cat([encoder.synthetic_sounds(*key), *map(encoder.recording, recordings.get(key, []))])
        for key in track(taught, "Encoding sounds")
    ]
    projector = train_projector(model.config, frames, words, dtype)
    write_directory(out, manifest, projector | cached(cache, ("decoder", manifest, steps), teach_decoder))


@click.command(help=__doc__)
@click.option("--out", required=True, type=click.Path(file_okay=False, path_type=Path), help="The folder to write.")
@click.option("--backbone", type=click.Choice(BACKBONES), default=BACKBONES[0], show_default=True)
@click.option(
    "--recordings",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Sounds to learn too, as domain/label/audio/*. New labels are welcome.",
)
@click.option("--steps", type=click.IntRange(1), default=200, show_default=True, help="Of the decoder's update.")
@click.option(
    "--cache",
    type=click.Path(file_okay=False, path_type=Path),
    default="build/pocket-cache",
    show_default=True,
    help="Keeps features and the decoder's update between builds. Empty it after changing the recipe.",
)
def main(out: Path, backbone: str, recordings: Path | None, steps: int, cache: Path) -> None:
    try:
        build(out, backbone, read_recordings(recordings) if recordings else {}, steps, cache)
    except OmnisteerError as error:
        raise click.ClickException(str(error)) from error
    click.echo(f"Wrote {out}. Pass that folder to omnisteer.load, or to --model.")


if __name__ == "__main__":
    main()
