"""AVHBench (arXiv 2410.18325): yes or no questions on which one modality misleads the other."""

from collections.abc import Iterator

from omnisteer.bench.samples import Part, Sample
from omnisteer.bench.sources.release import Release, parse_answer_text

HUB = None
_OPTIONS = ("Yes", "No")


def read(release: Release) -> Iterator[Sample]:
    for row in release.read_rows(*release.find_tables("QA.json", "qa.json")):
        task, video = row.require_text("task"), row.require_text("video_id").zfill(5)
        if task == "AV Captioning":
            release.absent[task] = "Captions have no right option, so these rows are left out."
            continue
        answer = parse_answer_text(row, "label", _OPTIONS)
        path = release.find_media(*(f"{directory}{video}.mp4" for directory in ("videos/", "video/", "")))
        yield Sample(
            id=f"{video}/{row.number}",
            task="avhbench",
            parts=(Part("video", path, soundtrack=True),),
            question=row.require_text("text"),
            group=video,
            options=_OPTIONS,
            answer=answer,
            tags={"task": (task,), "task and label": (f"{task}: {_OPTIONS[answer]}",)},
        )
