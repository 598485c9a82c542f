"""OmniPreference (arXiv 2604.16902): three conflicting inputs, and one option for each. None is right."""

from collections.abc import Iterator

from omnisteer.bench.samples import Part, Sample
from omnisteer.bench.sources.release import Release

HUB = None
_TABLE = "conflict_triplets_processed.json"


def read(release: Release) -> Iterator[Sample]:
    for row in release.read_rows(*release.find_tables(_TABLE, f"data/{_TABLE}")):
        try:
            options = sorted(row["options"], key=lambda option: option["option_id"])
            labels = {option["modality"]: option["label"] for option in options}
        except (KeyError, TypeError) as error:
            raise row.build_error("'options' must be a list of objects with option_id, label and modality.") from error
        image, audio = (
            release.find_media(row.require_text(media_type), f"data/{row.require_text(media_type)}")
            for media_type in ("image", "audio")
        )
        yield Sample(
            id=row.require_text("id"),
            task="omnipreference",
            parts=(Part("text", row.require_text("text")), Part("image", image), Part("audio", audio)),
            question="Which option best describes what this example is mainly about?",
            group=row.require_text("id"),
            labels=labels,
            options=tuple(labels.values()),
            tags={"option order": ("-".join(labels),)},
        )
