"""OmniBench (arXiv 2409.15272): four-way questions on an image and an audio file."""

from collections.abc import Iterator

from omnisteer.bench.samples import Part, Sample
from omnisteer.bench.sources.cells import cache_embedded_media
from omnisteer.bench.sources.release import Release, parse_answer_text, read_options
from omnisteer.utils.tables import Row

HUB = "m-a-p/OmniBench"


def read(release: Release) -> Iterator[Sample]:
    for row in release.read_rows(
        *release.find_tables("data/*.parquet", "*.parquet", "dataset/batch-*.jsonl", "*.jsonl")
    ):
        is_legacy_layout = "options" not in row and "option" in row
        options = read_options(row, "option" if is_legacy_layout else "options")
        yield Sample(
            id=row.require_text("index"),
            task="omnibench",
            parts=(
                Part("image", _resolve_media(release, row, "image")),
                Part("audio", _resolve_media(release, row, "audio")),
            ),
            question=row.require_text("question"),
            group=row.get_text("image_path") or row.require_text("index"),
            options=options,
            answer=parse_answer_text(row, "correct answer" if "correct answer" in row else "answer", options),
            tags={
                "task type": (row.require_text("task type"),),
                "audio type": (row.require_text("audio type").lower(),),
            },
        )


def _resolve_media(release: Release, row: Row, media_type: str) -> str:
    if embedded := cache_embedded_media(row, media_type):
        return str(embedded)
    return release.find_media(f"mm_data/{media_type}/{row.require_text(f'{media_type}_path')}")
