"""JointAVBench (arXiv 2512.12772): four-way questions that need a film clip's video and audio together."""

import random
from collections.abc import Iterator

from omnisteer.bench.samples import Part, Sample
from omnisteer.bench.sources.release import Release, parse_answer_text, read_options

HUB = "JointAVBench/JointAVBench"
_SCENES = {
    "single scene": "STL VSSR SPL SOOG SOER SPER MPTI",
    "multiple scenes": "CSA MPO PDP AFA PTG",
    "full": "AVDM MESI CRI",
}


def read(release: Release) -> Iterator[Sample]:
    for row in release.read_rows(*release.find_tables("jointavbench.json")):
        qid, task, options = row.require_text("qid"), row.require_text("task"), read_options(row, "options")
        answer = parse_answer_text(row, "correct_answer", options)
        order = random.Random(qid).sample(range(len(options)), len(options))  # The official script shuffles too.
        # Never videos/<video_name>.mp4: that is the whole film, and the question is about one segment of it.
        video_path = release.find_media(row.get_text("clip_path") or f"videos/{qid}.mp4")
        scenes = tuple(span for span, tasks in _SCENES.items() if task in tasks.split())
        yield Sample(
            id=qid,
            task="jointavbench",
            parts=(Part("video", video_path, soundtrack=True),),
            question=row.require_text("question"),
            group=row.require_text("video_name"),
            options=tuple(options[index] for index in order),
            answer=order.index(answer),
            tags={"task": (task,)} | ({"scenes": scenes} if scenes else {}),
        )
