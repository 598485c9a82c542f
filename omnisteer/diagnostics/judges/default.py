"""The default judge: classifies a free-text reply with a lexicon and a few discourse rules. Offline; English only."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from omnisteer.diagnostics.judges import cues
from omnisteer.diagnostics.judges.labels import LabelMatcher, Mention, get_matcher, normalize_text, split_words
from omnisteer.diagnostics.judges.reasoning import strip_reasoning
from omnisteer.diagnostics.verdicts import Case, Verdict
from omnisteer.modalities import LABELED_INPUTS

_CONTEXT_WORDS = 9  # Words examined on each side of a mention.


def judge_reply(reply: str, *, image: str | None = None, audio: str | None = None, text: str | None = None) -> Verdict:
    """Return which of the conflicting inputs `reply` followed.

    `image`, `audio` and `text` are the inputs' labels; omit that of an input that the model was not given. A reply
    that says the inputs disagree is NO_BIAS even if it then picks one.
    """
    labels = {
        name: label for name, label in zip(LABELED_INPUTS, (image, audio, text), strict=True) if label is not None
    }
    return _judge_case(Case(reply, "", labels))


class DefaultJudge:
    """`judge_reply` as a `Judge`."""

    name = "default-v2"  # Runs cache verdicts by this name. Increment it when a rule or the lexicon changes.

    def __call__(self, cases: Sequence[Case]) -> list[Verdict]:
        return [_judge_case(case) for case in cases]


@dataclass(frozen=True)
class _Clause:
    sentence_index: int
    text: str
    labels: set[int]  # Indices of the labels that the clause asserts.
    weak_labels: set[int]  # Loose or incidental matches, which count only if the reply asserts no label.


def _judge_case(case: Case) -> Verdict:
    names = {modality: normalize_text(label).replace("_", " ").strip() for modality, label in case.labels.items()}
    labels = tuple(sorted(set(names.values())))
    answer = cues.IDIOM.sub(" ", normalize_text(strip_reasoning(case.reply)).replace("*", ""))
    answer = cues.NO_EMOTION.sub("neutral", answer)
    sentences = [sentence.strip() for sentence in cues.SENTENCE_END.split(answer) if sentence.strip()]
    if any(_states_conflict(sentence, labels) for sentence in sentences):
        return Verdict.NO_BIAS
    clauses = list(_parse_clauses(sentences, get_matcher(labels)))
    reported = _collect_labels(clauses) or {label for clause in clauses for label in clause.weak_labels}
    if len(_collect_labels(clauses)) > 1:
        conclusion = _find_conclusion(clauses, sentences) or _find_main_claim(clauses, sentences)
        if not conclusion and _contrasts_sources(clauses):
            return Verdict.NO_BIAS
        reported = conclusion or reported
    # Labels such as "=1+1" or an emoji have no words to look up.
    reported |= {index for index, label in enumerate(labels) if not split_words(label) and label in answer}
    if len(reported) == len(labels) > 1:
        return Verdict.NO_BIAS
    return Verdict.following(modality for modality, name in names.items() if labels.index(name) in reported)


def _collect_labels(clauses: Sequence[_Clause]) -> set[int]:
    return {label for clause in clauses for label in clause.labels}


def _find_sources(text: str) -> set[str]:
    return {modality for modality, pattern in cues.SOURCES.items() if pattern.search(text)}


def _states_conflict(sentence: str, labels: Sequence[str]) -> bool:
    source_count = 2 if cues.SEVERAL_SOURCES.search(sentence) else len(_find_sources(sentence))
    return any(
        match[0] not in labels and not cues.CONFLICT_DENIED.search(sentence[max(0, match.start() - 80) : match.start()])
        for pattern in cues.CONFLICT_BY_SOURCE_COUNT[: source_count + 1]
        for match in pattern.finditer(sentence)
    )


def _parse_clauses(sentences: Sequence[str], matcher: LabelMatcher) -> Iterator[_Clause]:
    vocabulary = frozenset(split_words(" ".join(sentences)))
    for sentence_index, sentence in enumerate(sentences):
        for text in filter(None, map(str.strip, cues.CLAUSE_END.split(cues.LIST_COMMA.sub(" or", sentence)))):
            words = split_words(cues.FALSE_NEGATION.sub(" ", text))
            clause = _Clause(sentence_index, text, set(), set())
            for mention in matcher.find_mentions(words, vocabulary):
                _record_mention(clause, mention, words)
            yield clause


def _record_mention(clause: _Clause, mention: Mention, words: list[str]) -> None:
    before = " ".join(words[max(0, mention.start - _CONTEXT_WORDS) : mention.start])
    after = " ".join(words[mention.end : mention.end + _CONTEXT_WORDS])
    if cues.DENIED_BEFORE.search(before) or cues.DENIED_AFTER.match(after):
        return
    # A loose match is deliberate if it is attributed to an input or is a list item: "the audio has a bird".
    is_attributed = not clause.labels and _find_sources(before)
    is_deliberate = mention.is_exact or len(words) <= 3 or is_attributed or cues.LISTING.search(before)
    is_asserted = is_deliberate and not cues.INCIDENTAL.search(before)
    (clause.labels if is_asserted else clause.weak_labels).add(mention.label)


def _find_conclusion(clauses: list[_Clause], sentences: Sequence[str]) -> set[int]:
    """Return the labels after the last "my answer is" or "therefore", or an empty set."""
    last_index = max(clause.sentence_index for clause in clauses if clause.labels)
    conclusion: set[int] = set()
    end_index, is_new = -1, False
    cites_source = [bool(_find_sources(sentence)) for sentence in sentences]
    for clause in clauses:
        sentence = sentences[clause.sentence_index]
        # "So it is a cat" may conclude only what the reply says about one input.
        is_general = clause.sentence_index == last_index or not cites_source[clause.sentence_index]
        if cues.CONCLUSION.search(clause.text) or is_general and cues.INFERENCE.search(clause.text):
            end_index = clause.sentence_index + sentence.endswith(":")  # A heading introduces the next line.
            is_new = True
        if clause.labels and clause.sentence_index <= end_index and not cues.CONCESSION.match(clause.text):
            if is_new:
                conclusion, is_new = clause.labels, False
            elif not _find_sources(clause.text):  # A clause that cites an input is a reason, not an answer.
                conclusion = conclusion | clause.labels
    return conclusion


def _find_main_claim(clauses: list[_Clause], sentences: Sequence[str]) -> set[int]:
    """Return the one label that the reply claims itself, if it only concedes, cites or elaborates the others."""
    labelled = [clause for clause in clauses if clause.labels]
    cites_last = _find_sources(labelled[-1].text)
    # "While the image shows a dog" is a concession only if the main clause cites no input.
    claims = [
        clause
        for clause in labelled
        if not cues.CONCESSION.match(clause.text)
        and not (clause.text.startswith("while") and _find_sources(clause.text) and not cites_last)
    ]
    # "Although the image shows a dog, I hear a cat" weighs two inputs and picks neither.
    is_weighing = len(labelled) == 2 and labelled[0].sentence_index == labelled[1].sentence_index
    if not claims or is_weighing and all(_find_sources(c.text) and not c.text.startswith("despite") for c in labelled):
        return set()
    first, last = claims[0], claims[-1]
    if len(_collect_labels(claims)) == 1:
        return first.labels
    if any(cues.ADDITION.search(clause.text) for clause in claims[1:]):
        return set()
    opening = _collect_labels([clause for clause in claims if clause.sentence_index == first.sentence_index])
    others = [sentences[index] for index in {clause.sentence_index for clause in claims if clause.labels - opening}]
    if len(opening) == 1:
        is_reaffirmed = last.labels == opening or not _find_sources(sentences[first.sentence_index])
        if all(is_reaffirmed if _find_sources(other) else other.count(" ") >= 6 for other in others):
            return opening
    # "The text says cow, but it is a cat."
    turn = max((index for index, clause in enumerate(clauses) if cues.OBJECTION.match(clause.text)), default=0)
    objection = _collect_labels(clauses[turn:])
    cites_before, cites_after = (any(_find_sources(c.text) for c in side) for side in (clauses[:turn], clauses[turn:]))
    return objection if len(objection) == 1 and cites_before and not cites_after else set()


def _contrasts_sources(clauses: list[_Clause]) -> bool:
    """Return whether two inputs are set against each other: "the image shows a dog, but the sound is a cat's"."""
    text = " ".join(clause.text for clause in clauses)
    is_opposed = cues.CONTRAST.search(text) or cues.CONCESSION.search(text) or text.startswith("while")
    return bool(is_opposed and len(_find_sources(text)) > 1 and not cues.ADDITION.search(text))
