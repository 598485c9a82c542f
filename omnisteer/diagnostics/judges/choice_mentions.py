"""Finds where a reply names an option: by its letter, its position or its text."""

import re
import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from omnisteer.diagnostics.judges import choice_cues as cues

NO_OPTION = -1  # A letter past the last option, "none of them", or several options at once.
_CONTEXT_CHARS = 120  # Examined on each side of a mention; a fixed window keeps the time linear.


@dataclass(frozen=True)
class Mention:
    option: int
    start: int
    end: int
    has_letter: bool  # Named by its letter or position, which does not happen by chance.
    has_text: bool


def get_before(text: str, position: int) -> str:
    """Return the context window of `text` that ends at `position`."""
    return text[max(0, position - _CONTEXT_CHARS) : position]


def get_after(text: str, position: int) -> str:
    """Return the context window of `text` that starts at `position`."""
    return text[position : position + _CONTEXT_CHARS]


def find_mentions(text: str, options: Sequence[str]) -> list[Mention]:
    """Return the mentions of `options` in `text`, in order. "(B) cat" is one, and so is "A or B", of NO_OPTION."""
    mentions = [*_find_letters(text, options), *_find_texts(text, options)]
    for match in cues.POSITION.finditer(text):  # A bare number is no position: it could count from 0.
        index = cues.ORDINALS.index(match[1].casefold()) if match[1] else int(match[2]) - 1
        if 0 <= index < len(options) and match[2] not in options:
            mentions.append(Mention(index, *match.span(), True, False))
    mentions += [Mention(NO_OPTION, *match.span(), False, True) for match in cues.NO_SINGLE_OPTION.finditer(text)]
    mentions.sort(key=lambda mention: (mention.start, -mention.end))
    return _merge_lists(text, _merge_letters_with_texts(text, mentions))


def _find_letters(text: str, options: Sequence[str]) -> Iterator[Mention]:
    """Distinguish an option's letter from the article, the pronoun, a variable or "vitamin C"."""
    previous_end = -_CONTEXT_CHARS
    for match in cues.LETTER.finditer(text):
        letter, before, after = match["letter"], get_before(text, match.start()), get_after(text, match.end())
        index = string.ascii_lowercase.index(letter.lower())
        option_word = cues.OPTION_WORD.search(before)
        is_announced = option_word or cues.ANSWER_BEFORE.search(before)
        starts_line, is_delimited = cues.LINE_START.search(before), cues.LETTER_END.match(after)
        if letter in "aAI" and not (match["close"] or is_delimited):
            is_option = letter == "A" and (option_word or is_announced and before.endswith(" is "))
        elif index >= len(options):
            is_option = letter.isupper() and is_announced
        elif letter.islower():
            is_option = (is_announced or starts_line) and (match["close"] or is_delimited)
        else:
            is_listed = match.start() - previous_end < 20 and cues.CONJUNCTION.fullmatch(
                text, previous_end, match.start()
            )
            is_marked = match["close"] and (match["open"] or "(" not in before[-30:])
            is_judged = cues.ANSWER_AFTER.match(after) or cues.REJECTED_AFTER.match(after)
            # Where the options are the letters themselves, they label parts of a diagram: "region D".
            is_option = (
                is_announced
                or starts_line
                or is_listed
                or is_marked
                or is_judged
                or options[index].strip("()") == letter
            )
            is_option = is_option or is_delimited and cues.CONNECTIVE.search(before)
        if is_option:
            start, previous_end = match.start() - len(option_word[0] if option_word else ""), match.end()
            yield Mention(index if index < len(options) else NO_OPTION, start, match.end(), True, False)


def _build_pattern(option: str) -> str:
    """Return a pattern for the text of `option` with any spacing, hyphenation, article or plural."""
    option = re.sub(r"^(?:an?|the) (?=\w\w)", "", option.lower())
    if option in cues.NUMBER_WORDS or option in map(str, range(len(cues.NUMBER_WORDS))):
        value = int(option) if option.isdigit() else cues.NUMBER_WORDS.index(option)
        body = rf"(?:{value}(?:\.0+)?|(?<!the )(?<!this )(?<!no ){cues.NUMBER_WORDS[value]}(?! of\b|-))"
    elif option in cues.SYNONYMS:
        body = cues.SYNONYMS[option]
    elif number := re.fullmatch(r"(-?)0?(\d*)\.(?=\d)(\d*?)0*", option):
        body = (
            rf"{number[1]}{number[2] or '0?'}\.{number[3]}0*" if number[3] else rf"{number[1]}{number[2] or 0}(?:\.0+)?"
        )
    else:
        tokens = re.findall(r"\d+|[^\W\d]+|(?<![a-z])-|[^\w\s-]", re.sub(r"(?<=\d),(?=\d{3})", "", option))
        body = r"[\s-]{0,2}".join(",?".join(token) if token.isdigit() else re.escape(token) for token in tokens)
        body += "(?:e?s)?" if re.search(r"[a-z]{3}$", option) else ""
    if re.match(r"-?\.?\d", option):
        return rf"(?<![\w./^-])(?<!\d,){body}(?![a-z\d]|[./]\d|,\d{{3}})"
    return rf"(?<![a-z\d]){body}(?![a-z\d]|'t)"


def _find_texts(text: str, options: Sequence[str]) -> Iterator[Mention]:
    for index, option in enumerate(options):
        if not re.search(r"\w", option) or re.fullmatch(r"\(?[A-Za-z]\)?", option) and option != "I":
            continue
        is_duplicate = sum(other.casefold() == option.casefold() for other in options) > 1
        # A reply may end on "24" for the option "24 m".
        quantity = re.fullmatch(r"(\d[\d.,]*) ?[^\d\s.,]\D{0,20}", option)
        pattern = _build_pattern(option) + (rf"|{_build_pattern(quantity[1])}(?=\.?\Z)" if quantity else "")
        for match in re.finditer(pattern, text, re.IGNORECASE):
            # "No" is an answer only as a word by itself: not in "no idea".
            if option.lower() not in ("no", "i") or cues.STANDS_ALONE.match(text, match.end()):
                yield Mention(NO_OPTION if is_duplicate else index, *match.span(), False, True)


def _merge_letters_with_texts(text: str, mentions: list[Mention]) -> list[Mention]:
    """Merge "(B) cat" and "cat (B)" into one mention each, and drop a mention that overlaps a longer one."""
    merged: list[Mention] = []
    for mention in mentions:
        previous = merged[-1] if merged else None
        if previous and mention.start < previous.end:
            if (mention.start, mention.end) == (previous.start, previous.end) and mention.option != NO_OPTION:
                merged[-1] = replace(previous, option=NO_OPTION)  # "24" for both "24 m" and "24 cm".
        elif previous and _are_adjacent(text, previous, mention):
            letter, words = (previous, mention) if previous.has_letter else (mention, previous)
            # "B. cow", where the cow is C, names two options. In "B. Cows moo, and ..." an explanation has begun.
            is_conflict = words.option not in (letter.option, NO_OPTION) and cues.STANDS_ALONE.match(text, mention.end)
            merged[-1] = Mention(NO_OPTION if is_conflict else letter.option, previous.start, mention.end, True, True)
        else:
            merged.append(mention)
    return merged


def _are_adjacent(text: str, first: Mention, second: Mention) -> bool:
    if first.has_letter == second.has_letter or first.has_text == second.has_text:
        return False
    gap = text[first.end : second.start]
    return (
        bool(cues.LETTER_TEXT_GAP.fullmatch(gap))
        if first.has_letter
        else gap in ("", " ") and text[second.start] == "("
    )


def _merge_lists(text: str, mentions: list[Mention]) -> list[Mention]:
    """Merge "A or B", and quoted options such as "A. dog B. cat", into one mention of NO_OPTION."""
    merged: list[Mention] = []
    for previous, mention in zip([None, *mentions], mentions, strict=False):
        if previous and _continues_list(text, previous, mention):
            option = mention.option if merged[-1].option == mention.option else NO_OPTION
            merged[-1] = replace(merged[-1], option=option, end=mention.end)
        else:
            merged.append(mention)
    return merged


def _continues_list(text: str, first: Mention, second: Mention) -> bool:
    gap, has_verb = text[first.end : second.start], cues.VERB_AFTER.match(text, second.end)
    if (
        first.has_letter
        and first.has_text
        and second.has_letter
        and second.option == first.option + 1
        and gap.isspace()
    ):
        return second.has_text and not has_verb
    # "The answer is B, and C is wrong" names two options but picks one.
    return bool(cues.CONJUNCTION.fullmatch(gap)) and not (
        has_verb and cues.ANSWER_BEFORE.search(get_before(text, first.start))
    )
