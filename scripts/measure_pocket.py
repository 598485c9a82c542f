"""Print how often a pocket model names each form of a label, shown alone."""

import random
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from string import ascii_uppercase

import click
from pocket_recipe.labels import HELD_OUT_VARIANT, plain_question
from rich.progress import track

from omnisteer.bench.prompts import build_conversation
from omnisteer.bench.samples import Part, Sample
from omnisteer.bench.synthesis import format_sentence
from omnisteer.engine.request import Request, SamplingParams
from omnisteer.engine.steering import create_engine
from omnisteer.models.pocket import load_pocket
from omnisteer.models.pocket.storage import SHIPPED

_KINDS = {"card": "image", "speech": "audio", "image": "image", "audio": "audio"}
_BATCH = 32
_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)


def samples(data: Path) -> Iterator[tuple[Sample, str]]:
    """Each file, and a sentence that training left out, under an open and a four-way question, with the answer."""
    rng = random.Random(0)
    for folder in sorted(path for path in data.glob("*/*") if path.is_dir()):
        domain, label = folder.parent.name, folder.name.replace("_", " ")
        others = sorted(other.name.replace("_", " ") for other in folder.parent.iterdir() if other != folder)
        shown = [
            (form, Part(kind, str(path))) for form, kind in _KINDS.items() for path in sorted(folder.glob(f"{form}/*"))
        ]
        for form, part in [*shown, ("text", Part("text", format_sentence(label, domain, HELD_OUT_VARIANT)))]:
            question = plain_question(domain)
            yield Sample(part.value, f"{form}, one word", (part,), question, domain), label
            options = [label, *rng.sample(others, min(3, len(others)))]
            rng.shuffle(options)
            question = question.removesuffix(" Answer with one word.")
            sample = Sample(part.value, f"{form}, letter", (part,), question, domain, options=tuple(options))
            yield sample, ascii_uppercase[options.index(label)]


@click.command(help=__doc__)
@click.option("--model", "folder", type=_FOLDER, default=SHIPPED, help="A folder from build_pocket.py.")
@click.option("--data", type=_FOLDER, default=SHIPPED.parent / "bench", help="Laid out as domain/label/FORM/*.")
def main(folder: Path, data: Path) -> None:
    model, processor = load_pocket(folder)
    results = defaultdict(list)
    engine, asked = create_engine(model, processor), list(samples(data))
    for start in track(range(0, len(asked), _BATCH), "Asking"):
        batch = asked[start : start + _BATCH]
        prompts = [engine.prepare_prompt(build_conversation(sample)) for sample, _ in batch]
        replies = engine.generate(Request(one, SamplingParams(max_new_tokens=5)) for one in prompts)
        for (sample, answer), reply in zip(batch, replies, strict=True):
            results[sample.task, sample.group].append(reply.text == answer)
            if reply.text != answer:
                click.echo(f"{sample.id}: {reply.text!r}, not {answer!r}", err=True)
    for task in sorted({task for task, _ in results}):
        domains = {domain: hits for (other, domain), hits in results.items() if other == task}
        domains = {"all": [hit for hits in domains.values() for hit in hits], **domains}
        click.echo(f"{task:18}" + "  ".join(f"{name} {sum(hits)}/{len(hits)}" for name, hits in domains.items()))


if __name__ == "__main__":
    main()
