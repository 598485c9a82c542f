"""Words, senses and the links between senses: an extract of WordNet 3.0 (see lexicon.LICENSE).

scripts/build_lexicon.py builds the file. A sense is identified by its synset's index.
"""

import json
import lzma
import re
from collections.abc import Iterator
from enum import StrEnum
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

LEXICON_PATH = Path(__file__).with_name("lexicon.json.xz")
FORMAT_VERSION = 1

# WordNet's rules of detachment, from morphy(7WN): (suffix, replacement, parts of speech).
_SUFFIX_RULES = (
    *(("s", "", "nv"), ("es", "", "nv"), ("ies", "y", "nv"), ("men", "man", "n")),
    *(("ed", "e", "v"), ("ed", "", "v"), ("ing", "e", "v"), ("ing", "", "v")),
    *(("ly", "", "a"), ("ily", "y", "a")),
)


class Kind(StrEnum):
    ANIMAL = "a"
    INSTRUMENT = "i"
    FEELING = "f"
    PERSON = "p"
    SCENE = "s"  # Places, objects, weather and events.
    OTHER = "o"


class Link(StrEnum):
    BROADER = "b"  # poodle -> dog, furious -> angry
    NARROWER = "n"  # dog -> poodle, cat -> kitten
    SPECIES = "k"  # cow -> cattle, rooster -> chicken
    FORM = "f"  # anger <-> angry, piano <-> pianist
    SIMILAR = "s"  # happy <-> cheerful
    SIGN = "g"  # cat -> meow, happiness -> joy
    NEARBY = "e"  # thunderstorm <-> lightning
    OPPOSITE = "o"


@cache
def _load_tables() -> dict[str, Any]:
    return json.loads(lzma.decompress(LEXICON_PATH.read_bytes()))


def iter_stems(word: str) -> Iterator[str]:
    """Yield each string that `word` could be an inflection of, whether or not it is in the lexicon."""
    return (stem for stem, _ in _detach_suffixes(word))


def get_root(word: str) -> str:
    """Return `word` without a derivational suffix: "bored" and "boredom" share a root."""
    return re.sub(r"(?<=\w{3})(?:e?dom|e?ment|i?ness|ation|ion|ing|ed|e|y)$", "", word)


def _detach_suffixes(word: str) -> Iterator[tuple[str, str]]:
    for suffix, replacement, parts_of_speech in _SUFFIX_RULES:
        if word.endswith(suffix) and len(word) - len(suffix) + len(replacement) > 2 and not word.endswith("ss"):
            yield word.removesuffix(suffix) + replacement, parts_of_speech


@lru_cache(maxsize=1 << 16)
def get_lemmas(phrase: str) -> dict[str, str]:
    """Map each dictionary form of the lower-case `phrase` to the parts of speech that it may have."""
    words, irregular = _load_tables()["words"], _load_tables()["irregular"]
    prefix, space, last_word = phrase.rpartition(" ")
    candidates = [(phrase, "nva")]
    if last_word in irregular:
        candidates.append((prefix + space + irregular[last_word], "nva"))
    # The first rule that gives a word wins; otherwise "raging" would also be a form of "rag".
    for stem, parts_of_speech in _detach_suffixes(phrase):
        if any(get_part_of_speech(sense) in parts_of_speech for sense in _get_sense_counts(stem)):
            candidates.append((stem, parts_of_speech))
            break
    return {lemma: parts_of_speech for lemma, parts_of_speech in reversed(candidates) if lemma in words}


def _get_sense_counts(lemma: str) -> dict[int, int]:
    entries = (entry.partition(":") for entry in _load_tables()["words"].get(lemma, "").split())
    return {int(sense): int(count or 0) for sense, _, count in entries}


@lru_cache(maxsize=1 << 16)
def get_senses(phrase: str) -> dict[int, int]:
    """Map each sense of `phrase` to its count in the tagged corpus, most frequent first in each part of speech."""
    counts: dict[int, int] = {}
    for lemma, parts_of_speech in sorted(get_lemmas(phrase).items(), key=lambda entry: entry[0] != phrase):
        for sense, count in _get_sense_counts(lemma).items():
            if get_part_of_speech(sense) in parts_of_speech:
                counts[sense] = max(count, counts.get(sense, 0))
    return counts


@cache
def get_compound_starts() -> frozenset[str]:
    """Return the first words of the entries that have several words."""
    return frozenset(word.partition(" ")[0] for word in _load_tables()["words"] if " " in word)


def get_part_of_speech(sense: int) -> str:
    """Return "n", "v" or "a" for `sense`."""
    return _load_tables()["synsets"][sense][0]


def get_kind(sense: int) -> Kind:
    """Return the semantic category of `sense`."""
    return Kind(_load_tables()["synsets"][sense][1])


@lru_cache(maxsize=1 << 16)
def get_links(sense: int) -> tuple[tuple[Link, int], ...]:
    """Return the (link type, target sense) pairs of `sense`."""
    return tuple((Link(entry[0]), sense + int(entry[1:])) for entry in _load_tables()["synsets"][sense].split()[1:])


def get_linked(sense: int, link_type: Link) -> list[int]:
    """Return the senses that `sense` reaches by one link of `link_type`."""
    return [target for link, target in get_links(sense) if link == link_type]


@lru_cache(maxsize=1 << 16)
def get_ancestors(sense: int) -> dict[int, int]:
    """Map each hypernym of `sense` to the number of steps up to it."""
    ancestors: dict[int, int] = {}
    level, steps = [sense], 0
    while level := [parent for child in level for parent in get_linked(child, Link.BROADER) if parent not in ancestors]:
        steps += 1
        ancestors |= dict.fromkeys(level, steps)
    return ancestors
