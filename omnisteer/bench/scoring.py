"""Scores the modes' outputs: a verdict, a choice or a free-text match, and each sample's sensitivity."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from itertools import batched
from typing import Any, cast

from omnisteer.bench.backends.base import ModeOutput, SampleResult
from omnisteer.bench.results import Answer, Record
from omnisteer.bench.run_directory import Journal
from omnisteer.bench.samples import Sample
from omnisteer.diagnostics.judges.choice import parse_choice
from omnisteer.diagnostics.matching import matches_reference
from omnisteer.diagnostics.sensitivity import FULL, compute_lad, is_retained
from omnisteer.diagnostics.verdicts import Case, Grade, Grader, Judge, ReferenceCase, Verdict

_CASES_AT_ONCE = 32


def score_attempts(
    samples: Sequence[Sample], attempts: Mapping[str, SampleResult], judge: Judge, journal: Journal
) -> list[Record]:
    """`journal` keeps the verdicts as they come, so that no judge is asked twice about a reply."""
    pairs = [(sample, output) for sample in samples for output in attempts[sample.id].outputs.values()]
    cases = [case for sample, output in pairs if output.has_answer and (case := _build_case(sample, output, judge))]
    verdicts = {entry["case"]: entry["verdict"] for entry in journal if entry["judge"] == judge.name}
    for case_type in (Case, ReferenceCase):
        pending = {key: case for case in cases if type(case) is case_type and (key := _hash_case(case)) not in verdicts}
        for keys in batched(pending, _CASES_AT_ONCE, strict=False):
            run_judge: Any = judge if case_type is Case else cast(Grader, judge).grade_replies
            judged = dict(zip(keys, map(str, run_judge([pending[key] for key in keys])), strict=True))
            journal.append({"judge": judge.name, "case": key, "verdict": verdict} for key, verdict in judged.items())
            verdicts |= judged

    def score_output(sample: Sample, output: ModeOutput) -> Answer:
        unscored = Answer(
            output.reply,
            output.truncated,
            reasoning=output.reasoning,
            has_answer=output.has_answer,
            forward_tokens=output.forward_tokens,
            steering=output.steering,
        )
        if not output.has_answer:
            return unscored
        if sample.options:
            return _score_choice(sample, output, unscored)
        case = _build_case(sample, output, judge)
        verdict = verdicts[_hash_case(case)] if case else None
        if sample.references:
            return replace(unscored, correct=_is_correct(sample, output.reply, verdict))
        return replace(unscored, verdict=verdict)

    def build_record(sample: Sample, attempt: SampleResult) -> Record:
        answers = {mode: score_output(sample, output) for mode, output in attempt.outputs.items()}
        prompt = next((output.prompt for output in attempt.outputs.values() if output.prompt), "")
        return Record(sample, answers, attempt.error, prompt)

    return [build_record(sample, attempts[sample.id]) for sample in samples]


def _score_choice(sample: Sample, output: ModeOutput, unscored: Answer) -> Answer:
    choice = parse_choice(output.reply, sample.options)
    pairs = {view: (output.logits[FULL], logits) for view, logits in output.logits.items() if view != FULL}
    return replace(
        unscored,
        choice=choice,
        correct=None if sample.answer is None else choice == sample.answer,
        logits=output.logits,
        lad={view: compute_lad(*pair) for view, pair in pairs.items()},
        retained={view: is_retained(*pair) for view, pair in pairs.items()},
    )


def _is_correct(sample: Sample, reply: str, verdict: str | None) -> bool:
    """Score a free-text `reply`. `verdict` is the judge's output for the case of `_build_case`, if there is one."""
    if verdict in (None, Verdict.NO_BIAS):
        return matches_reference(reply, sample.references)
    if verdict in Grade:
        return verdict == Grade.CORRECT
    followed = Verdict(verdict).followed
    return bool(followed) and all(sample.labels.get(modality) in sample.references for modality in followed)


def _build_case(sample: Sample, output: ModeOutput, judge: Judge) -> Case | ReferenceCase | None:
    """What `judge` is asked. A reference that is an input's label gets a verdict, so that its synonyms count."""
    if sample.scorer == "verdict" or set(sample.references) & set(sample.labels.values()):
        return Case(output.reply, sample.question, sample.labels)
    if sample.references and isinstance(judge, Grader):
        return ReferenceCase(output.reply, sample.question, sample.references)
    return None


def _hash_case(case: Case | ReferenceCase) -> str:
    return hashlib.sha256(json.dumps(asdict(case), sort_keys=True).encode()).hexdigest()[:24]
