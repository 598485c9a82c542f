"""Daily-Omni: four-way questions on everyday videos of 30 or 60 seconds."""

from collections.abc import Iterator
from pathlib import Path

from omnisteer.bench.samples import Part, Sample
from omnisteer.bench.sources.cells import read_tags
from omnisteer.bench.sources.release import Release, parse_answer_letter, read_options
from omnisteer.inputs.media import has_sound

HUB = "liarliar/Daily-Omni"


def read(release: Release) -> Iterator[Sample]:
    for row in release.read_rows(*release.find_tables("qa.json")):
        video_id, options = row.require_text("video_id"), read_options(row, "Choice")
        video = release.find_media(f"Videos/{video_id}/{video_id}_video.mp4")
        parts: tuple[Part, ...] = (Part("video", video, soundtrack=True),)
        if Path(video).is_file() and not has_sound(video):
            parts = (Part("video", video), Part("audio", release.find_media(f"Videos/{video_id}/{video_id}_audio.wav")))
        yield Sample(
            id=f"{video_id}/{row.number}",
            task="daily-omni",
            parts=parts,
            question=row.require_text("Question"),
            group=video_id,
            options=options,
            answer=parse_answer_letter(row, "Answer", options),
            tags=read_tags(row, "type", "video_category", "video_duration"),
        )
