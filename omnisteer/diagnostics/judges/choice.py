"""Parses which option of a multiple-choice question a reply chose."""

import re
import string
import unicodedata
from collections.abc import Sequence

from omnisteer.diagnostics.judges import choice_cues as cues
from omnisteer.diagnostics.judges.choice_mentions import NO_OPTION, Mention, find_mentions, get_after, get_before
from omnisteer.diagnostics.judges.labels import normalize_text
from omnisteer.diagnostics.judges.reasoning import strip_reasoning
from omnisteer.errors import OmnisteerError


def parse_choice(reply: str, options: Sequence[str]) -> int | None:
    """Return the 0-based index of the option that `reply` chose, or None if it chose none or several.

    `options` are the bare texts, which the model saw lettered from A. A stated answer outranks a passing mention,
    and a later one outranks an earlier one.
    """
    if not isinstance(reply, str):
        raise OmnisteerError(f"reply must be a string, not {type(reply).__name__}. Decode it first.")
    if isinstance(options, str) or not 2 <= len(options) <= len(string.ascii_uppercase):
        raise OmnisteerError(f"options must be a list of 2 to 26 texts, lettered A to Z, not {str(options)[:60]}.")
    text = _strip_markup(strip_reasoning(reply))
    option_texts = [_strip_markup(str(option)).strip(" .") for option in options]
    # A model that fails to stop goes on to ask, and answer, a question of its own.
    for candidate in dict.fromkeys([cues.NEXT_TURN.split(text, maxsplit=1)[0], text]):
        if (index := _parse_text(candidate, option_texts)) is not None:
            return None if index == NO_OPTION else index
    return None


def _strip_markup(text: str) -> str:
    """Remove LaTeX, Markdown and tags. A box becomes a stated answer, and a marked letter a parenthesized one."""
    text = unicodedata.normalize("NFKC", text).translate(str.maketrans("’“”−【】", '\'""-[]'))
    for pattern, replacement in cues.MARKUP_REPLACEMENTS:
        text = re.sub(pattern, replacement, text)
    return text.strip()


def _parse_text(text: str, options: Sequence[str]) -> int | None:
    bare = text.strip(" \n.!。\"'()[]:")
    if len(bare) == 1 and 0 <= (index := string.ascii_lowercase.find(bare.lower())) < len(options):
        return index
    for normalize in (str, str.casefold):
        if indices := [
            index for index, option in enumerate(options) if normalize(option) == normalize(text.rstrip(".")) != ""
        ]:
            return indices[0] if len(indices) == 1 else NO_OPTION
    if not (mentions := find_mentions(text, options)):
        return _match_paraphrase(text, options)
    if len(mentions) == 1 and cues.QUOTED_AS_FALSE_AFTER.match(text, mentions[0].end):
        return mentions[0].option  # The question asked which statement is false.
    accepted, stated = _classify_mentions(text, mentions)
    return stated.option if stated else _infer_option(text, accepted)


def _classify_mentions(text: str, mentions: list[Mention]) -> tuple[list[Mention], Mention | None]:
    """Return the `mentions` that the reply does not reject, and the last that it states as its answer."""
    accepted: list[Mention] = []
    stated: Mention | None = None
    for mention in mentions:
        before, after = get_before(text, mention.start), get_after(text, mention.end)
        if cues.REJECTED_BEFORE.search(before) or cues.REJECTED_AFTER.match(after):
            if stated and stated.option == mention.option != NO_OPTION and mention.has_letter:
                stated, accepted = None, []
            continue
        accepted.append(mention)
        # "... is: D" at the end of a line, or a bare letter on the last line.
        is_predicate = cues.COPULA.search(before) and not after.partition("\n")[0].strip(" .)")
        is_last_line = not mention.has_text and before.endswith("\n") and not after.strip(" .)")
        is_stated = (
            mention.has_letter
            and (is_predicate or is_last_line)
            or cues.ANSWER_BEFORE.search(before)
            or cues.ANSWER_AFTER.match(after)
        )
        # An explanation after "The answer is B" may use the words of another option without choosing it.
        is_explanation = stated and stated.has_letter and not mention.has_letter
        if is_stated and not is_explanation or len(accepted) > 1 and cues.CORRECTION.search(before):
            stated = mention
    return accepted, stated


def _infer_option(text: str, mentions: list[Mention]) -> int | None:
    """With no answer stated, return the only option in the first of several subsets of `mentions` that has one."""

    def select(pattern: re.Pattern[str]) -> list[Mention]:
        return [mention for mention in mentions if pattern.search(get_before(text, mention.start))]

    lettered = [mention for mention in mentions if mention.has_letter]
    # "It cannot be determined" is no refusal where it is an option.
    refusals = [match.start() for match in cues.REFUSAL.finditer(text)]
    if not lettered and any(not any(m.start <= start < m.end for m in mentions) for start in refusals):
        mentions = select(cues.GUESS)
    line_starts = select(cues.LINE_START)
    is_list = len({mention.option for mention in line_starts}) > 1
    leading = [] if is_list else [m for m in line_starts if m.has_letter or cues.STANDS_ALONE.match(text, m.end)]
    # The first clause answers if the other options come up only in its explanation.
    end = cues.EXPLANATION_START.search(text)
    opening = [mention for mention in mentions if end and mention.start < end.start()]
    if is_list or cues.HEDGE.search(text):
        opening = []
    for candidates in (mentions, leading, select(cues.CONCLUSION), lettered, opening):
        if len(indices := {mention.option for mention in candidates}) == 1:
            return indices.pop()
    return None


def _match_paraphrase(text: str, options: Sequence[str]) -> int | None:
    """Return the one option of which a sentence has two thirds of the words, and all that distinguish it."""

    def get_stems(phrase: str) -> set[str]:
        return {cues.SUFFIX.sub("", word) for word in cues.CONTENT_WORD.findall(normalize_text(phrase))}

    names = [match["surname"] for option in options if (match := cues.PERSON_NAME.fullmatch(option))]
    option_stems = [get_stems(option) for option in (names if len(set(names)) == len(options) else options)]
    indices = set()
    for sentence in () if cues.REFUSAL.search(text) else re.split(r"[.!?]\s|\n", text):
        sentence_stems = get_stems(sentence)
        for index, stems in enumerate(option_stems):
            rivals = option_stems[:index] + option_stems[index + 1 :]
            shared = stems & sentence_stems
            if (
                3 * len(shared) >= 2 * len(stems)
                and (len(shared) >= 2 or any(stem.isalpha() and len(stem) > 3 for stem in shared))
                and stems.difference(*rivals) <= shared
                and all(shared - rival and not (rival - stems) & sentence_stems for rival in rivals)
                and bool(cues.NEGATION.search(sentence)) == bool(cues.NEGATION.search(options[index]))
            ):
                indices.add(index)
    return indices.pop() if len(indices) == 1 else None
