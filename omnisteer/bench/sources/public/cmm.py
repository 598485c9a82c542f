"""CMM, The Curse of Multi-Modalities (arXiv 2410.12787): yes or no questions that probe hallucination."""

import re
from collections.abc import Iterator

from omnisteer.bench.samples import Part, Sample
from omnisteer.bench.sources.release import Release, parse_answer_text

HUB = "DAMO-NLP-SG/CMM"
_OPTIONS = ("Yes", "No")
_MEASURES = ("perception accuracy", "hallucination resistance")  # Accuracy where the answer is yes, and no.
# It would contradict the request for an option's letter.
_OWN_INSTRUCTION = re.compile(r"(?<=\?)[^?]*\byes\b[^?]*\bno\b[^?]*$", re.IGNORECASE)


def read(release: Release) -> Iterator[Sample]:
    groups: dict[str, str] = {}  # By resolved media path. The questions on one sample share a file.
    for row in release.read_rows(*release.find_tables("all_data_final_reorg.json")):
        video, audio = row.get_text("video_path"), row.get_text("audio_path")
        parts = [Part("video", release.find_media(video))] if video else []
        parts += [Part("audio", release.find_media(audio))] if audio else []
        group = next((groups[part.value] for part in parts if part.value in groups), video or audio)
        groups |= {part.value: group for part in parts}
        answer = parse_answer_text(row, "answer", _OPTIONS)
        sub_category, measure = row.require_text("sub_category"), _MEASURES[answer]
        yield Sample(
            id=str(row.number),
            task="cmm",
            parts=tuple(parts),
            question=_OWN_INSTRUCTION.sub("", row.require_text("question")),
            group=group,
            options=_OPTIONS,
            answer=answer,
            tags={
                "measure": (measure,),
                "sub_category": (sub_category,),
                "sub_category and measure": (f"{sub_category}: {measure}",),
                "granularity and measure": (f"{sub_category}, {row.require_text('granularity')}: {measure}",),
            },
        )
