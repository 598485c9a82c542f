"""WorldSense (arXiv 2502.04326): questions with three or four options on videos of up to some ten minutes."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from omnisteer.bench.samples import Part, Sample
from omnisteer.bench.sources.cells import parse_list_cell, read_tags
from omnisteer.bench.sources.release import Release, parse_answer_letter, read_options
from omnisteer.utils.tables import Row

HUB = "honglyhly/WorldSense"
_BREAKDOWNS = ("duration", "domain", "sub_category", "task_domain", "task_type")


def read(release: Release) -> Iterator[Sample]:
    for row in release.read_rows(*release.find_tables("worldsense_qa.json", "data/*.parquet", "*.parquet")):
        if "question" in row:  # The flat copy, with one row for each question.
            video = PurePosixPath(row.require_text("video_path")).stem
            yield _build_sample(release, row, video, row.require_text("index"))
            continue
        video = row.require_text("video_id")
        for key, question in row.items():
            if re.fullmatch(r"task\d+", key):
                yield _build_sample(release, row.replace_cells(question), video, f"{video}/{key}")


def _build_sample(release: Release, row: Row, video: str, sample_id: str) -> Sample:
    options = read_options(row, "candidates")
    return Sample(
        id=sample_id,
        task="worldsense",
        parts=(Part("video", release.find_media(f"videos/{video}.mp4", f"{video}.mp4"), soundtrack=True),),
        question=row.require_text("question"),
        group=video,
        options=options,
        answer=parse_answer_letter(row, "answer", options),
        tags=read_tags(row, *_BREAKDOWNS) | {"audio_class": tuple(parse_list_cell(row, "audio_class"))},
    )
