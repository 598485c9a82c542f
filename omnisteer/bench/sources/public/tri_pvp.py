"""Tri-PvP (arXiv 2609.06011): three conflicting inputs, each triple in up to four matched conditions.

Only text_propositional, text_label, image_perceptual and audio_perceptual are known to be its columns. The other
names follow their pattern, and a column mapping corrects them.
"""

import itertools
import re
from collections.abc import Iterator

from omnisteer.bench.samples import Part, Sample
from omnisteer.bench.sources.cells import cache_embedded_media, get_media_path
from omnisteer.bench.sources.release import Release
from omnisteer.bench.tasks import build_conflict_variants
from omnisteer.bench.tasks.pools import build_condition_tags
from omnisteer.bench.tasks.templates import get_question
from omnisteer.modalities import LABELED_INPUTS
from omnisteer.utils.tables import Row

HUB = "ModaSense/emotion"
_FORMS = ("perceptual", "propositional")


def read(release: Release) -> Iterator[Sample]:
    triples = itertools.count(1)
    for table in release.find_tables("**/*.parquet"):
        location = f"{release.origin}/{release.get_relative_path(table)}".lower()
        domains = re.findall("animal|emotion|environment|music", location)
        for row in release.read_rows(table):
            domain = row.get_text("domain").lower() or (domains[-1] if domains else "unknown")
            for sample in _build_conditions(release, row, domain, f"{domain}-{next(triples):04}"):
                yield from build_conflict_variants(sample, release.recipe)


def _build_conditions(release: Release, row: Row, domain: str, triple: str) -> Iterator[Sample]:
    labels = {modality: row.require_text(f"{modality}_label").lower() for modality in LABELED_INPUTS}
    files: dict[str, dict[str, str]] = {"image": {}, "audio": {}}
    for media_type, form in itertools.product(files, _FORMS):
        column = f"{media_type}_{form}"
        if form == "perceptual" or column in row:
            embedded = cache_embedded_media(row, column)
            files[media_type][form] = str(
                embedded or release.find_media(get_media_path(row, column) or row.require_text(column))
            )
        else:
            release.absent[f"{domain}: {form} {media_type}"] = f"There is no column {column!r}. Map one to that name."
    if "question" not in row:
        release.absent["the paper's questions"] = "There is no column 'question', so omnisteer's own are asked."
    for (image_form, image), (audio_form, audio) in itertools.product(files["image"].items(), files["audio"].items()):
        yield Sample(
            id=f"{triple}/{image_form}+{audio_form}",
            task="conflict",
            parts=(Part("image", image), Part("audio", audio), Part("text", row.require_text("text_propositional"))),
            question=row.get_text("question") or get_question(domain),
            group=triple,
            labels=labels,
            tags={"domain": (domain,), **build_condition_tags(image_form, audio_form)},
        )
