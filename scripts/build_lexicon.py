"""Build the default judge's lexicon from WordNet 3.0's database files.

    apt-get install wordnet-base
    python scripts/build_lexicon.py /usr/share/wordnet

The extract keeps common nouns, verbs and adjectives with the links that the judge walks. WordNet has no link from
"kitten" or "meow" to "cat", but its definitions say so; those links are made here, and the definitions left out.
"""

import argparse
import json
import lzma
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from omnisteer.diagnostics.judges.lexicon import FORMAT_VERSION, LEXICON_PATH, Kind, Link, iter_stems

PARTS = {"n": "noun", "v": "verb", "a": "adj"}
POINTERS = {
    "@": Link.BROADER,
    "~": Link.NARROWER,
    "+": Link.FORM,
    "=": Link.FORM,
    "<": Link.FORM,
    "\\": Link.FORM,
    "&": Link.SIMILAR,
    "^": Link.SIMILAR,
    "#p": Link.NEARBY,
    "%p": Link.NEARBY,
    "!": Link.OPPOSITE,
}
# Numbers of the lexicographer files, from lexnames(5WN).
KINDS = {5: Kind.ANIMAL, 12: Kind.FEELING, 37: Kind.FEELING, 18: Kind.PERSON}
KINDS |= dict.fromkeys((6, 11, 14, 15, 17, 19, 20, 22, 27, 43), Kind.SCENE)
AGE_OR_SEX = re.compile(r"\b(?:young|immature|newborn|larval?|male|female)\b")
SOUNDS = (
    ("sound", "audible event"),
    ("utterance", ""),
    ("utter", "express audibly"),
    ("sound", "make a certain noise"),
    ("make noise", ""),
)
NEGATION = re.compile(r"\b(?:not|no|without|free|freedom|lack\w*|absence|devoid|from|than)\b")
GENERIC_WORDS = {
    "animal",
    "mammal",
    "young",
    "male",
    "female",
    "adult",
    "feeling",
    "emotion",
    "emotional state",
    "humour",
}
MAX_DEFINITION_COUNT = 90  # A word that defines more things than this, such as "device", points to none of them.
# Everyday usage that WordNet 3.0 lacks: (a word, part of its definition) -> more words that name it.
EXTRA_SYNONYMS = {
    ("dog", "genus Canis"): "woof doggo lab canine pup",
    ("frog", "amphibians"): "ribbit",
    ("domestic cat", ""): "persian",
    ("neutral", "no personal preference"): "calm emotionless unemotional expressionless impassive indifferent monotone",
    ("happy", "joy"): "smiling smile grinning laughing delighted pleased excited thrilled amused",
    ("sad", "sorrow"): "crying weeping sobbing tears despair disappointed somber",
    ("afraid", "fear"): "anxious anxiety nervous worried petrified",
    ("angry", "anger"): "frustrated frustration hostile",
    ("surprised", ""): "shock shocked aback",
    ("disgust", "strong feelings"): "grossed distaste aversion",
}


@dataclass(eq=False)
class Synset:
    part: str
    kind: Kind
    words: list[str]
    gloss: str
    examples: str
    satellite: bool
    pointers: list[tuple[Link, str]]
    links: dict[tuple[Link, Synset], None] = field(default_factory=dict)  # An ordered set.

    def iter_descendants(self) -> Iterator[Synset]:
        seen, queue = {self}, [self]
        for synset in queue:
            yield synset
            children = [other for link, other in synset.links if link == Link.NARROWER and other not in seen]
            seen.update(children)
            queue += children


def read_lines(path: Path) -> Iterator[str]:
    return (line for line in path.read_text().splitlines() if not line.startswith(" "))


def normalize_word(word: str) -> str:
    return " ".join(re.findall(r"[a-z0-9']+", re.sub(r"\(\w+\)$", "", word).lower()))


def is_negative(synset: Synset) -> bool:
    return bool(re.match(r"un|\w+less", synset.words[0]))


def read_synsets(directory: Path) -> dict[str, Synset]:
    synsets = {}
    for part, name in PARTS.items():
        for line in read_lines(directory / f"data.{name}"):
            head, _, gloss = line.partition(" | ")
            offset, category, shape, count, *rest = head.split()
            end = 2 * int(count, 16)
            pointers = [rest[index : index + 3] for index in range(end + 1, end + 1 + 4 * int(rest[end]), 4)]
            if any(symbol == "@i" for symbol, _, _ in pointers):
                continue  # A named person or place.
            synsets[part + offset] = Synset(
                part,
                KINDS.get(int(category), Kind.OTHER),
                [normalize_word(word) for word in rest[:end:2]],
                *gloss.partition('"')[::2],
                shape == "s",
                [(POINTERS[symbol], pos + target) for symbol, target, pos in pointers if symbol in POINTERS],
            )
    for synset in synsets.values():
        for link, key in synset.pointers:
            if (other := synsets.get(key)) and not (link == Link.SIMILAR and synset.part == "v"):
                if link == Link.SIMILAR and synset.satellite != other.satellite:
                    link = Link.BROADER if synset.satellite else Link.NARROWER
                if link == Link.FORM and is_negative(synset) != is_negative(other) and "a" in synset.part + other.part:
                    continue  # WordNet makes "unhappy" a value of happiness.
                if link == Link.NEARBY and not synset.kind == other.kind == Kind.SCENE:
                    continue
                synset.links[link, other] = None
                if link == Link.FORM:
                    other.links[link, synset] = None
    return synsets


def read_senses(directory: Path, synsets: dict[str, Synset]) -> dict[str, dict[Synset, int]]:
    """Each word's senses, commonest first within a part of speech, with their counts in the tagged corpus."""
    counts = {}
    for line in read_lines(directory / "cntlist.rev"):
        key, rank, count = line.split()
        word, _, code = key.partition("%")
        counts[word, " nvara"[int(code[0])], int(rank)] = int(count)
    senses: dict[str, dict[Synset, int]] = defaultdict(dict)
    for part, name in PARTS.items():
        for line in read_lines(directory / f"index.{name}"):
            word, _, count, *rest = line.split()
            for position, offset in enumerate(rest[-int(count) :], 1):
                if synset := synsets.get(part + offset):
                    senses[normalize_word(word)][synset] = counts.get((word, part, position), 0)
    return dict(senses)


class WordNet:
    """The database, with the steps that add what the judge needs to it."""

    def __init__(self, directory: Path) -> None:
        by_offset = read_synsets(directory)
        self.synsets = list(by_offset.values())
        self.senses = read_senses(directory, by_offset)
        self.irregular = {
            normalize_word(line.split()[0]): normalize_word(line.split()[1])
            for name in reversed(PARTS.values())
            for line in read_lines(directory / f"{name}.exc")
        }
        self.creatures = self.find_descendants("animal", "living organism")
        for synset in self.synsets:
            if synset.kind == Kind.ANIMAL and synset not in self.creatures:
                synset.kind = Kind.OTHER  # A genus, or a part of the body.
        for synset in self.find_descendants("musical instrument"):
            synset.kind = Kind.INSTRUMENT
        for synset in self.find_descendants("emotional state"):
            synset.kind = Kind.FEELING

    def find_sense(self, word: str, gloss: str = "") -> Synset:
        return next(sense for sense in self.senses[word] if gloss in sense.gloss)

    def find_descendants(self, word: str, gloss: str = "") -> set[Synset]:
        return set(self.find_sense(word, gloss).iter_descendants())

    def iter_noun_senses(self, gloss: str) -> Iterator[dict[Synset, int]]:
        """The noun senses of each word of a definition, unless it is mostly another part of speech."""
        words = re.findall(r"[a-z]+", gloss)
        while words:
            size = 2 if len(words) > 1 and " ".join(words[:2]) in self.senses else 1
            phrase, words = " ".join(words[:size]), words[size:]
            forms = (self.irregular.get(phrase, phrase), *(iter_stems(phrase) if phrase.endswith("s") else ()))
            counts = {sense: count for form in forms for sense, count in self.senses.get(form, {}).items()}
            nouns = {sense: count for sense, count in counts.items() if sense.part == "n"}
            if nouns and len(phrase) > 2 and 4 * (sum(nouns.values()) + 2) > sum(counts.values()):
                yield nouns

    def find_referents(self, gloss: str, kind: Kind) -> list[Synset]:
        """The things of one kind that a definition names. "Animal" or "feeling" says nothing about which one."""
        matches = []
        for nouns in self.iter_noun_senses(gloss):
            candidates = [sense for sense in list(nouns)[:3] if sense.kind == kind]
            if candidates and (kind != Kind.FEELING or 3 * nouns[candidates[0]] >= sum(nouns.values())):
                best = max(candidates, key=lambda sense: (nouns[sense], len(sense.words) * (kind == Kind.ANIMAL)))
                if GENERIC_WORDS.isdisjoint(best.words):
                    matches.append(best)
        return matches

    def link_young(self) -> None:
        """A kitten is a cat, and a cow is cattle."""
        for synset in self.synsets:
            opening = re.split(r"[;(]|\b(?:that|who|with|having|used|for|in|which)\b", synset.gloss)[0]
            if synset.kind == Kind.ANIMAL and AGE_OR_SEX.search(opening) and len(opening.split()) < 16:
                species = [
                    other
                    for other in self.find_referents(opening, Kind.ANIMAL)
                    if other not in synset.iter_descendants()
                ]
                for other in species:
                    other.links[Link.NARROWER if len(species) == 1 else Link.SIGN, synset] = None
                if len(species) == 1 and len(opening.split()) < 6:
                    synset.links[Link.SPECIES, species[0]] = None

    def link_signs(self) -> None:
        """A meow tells of a cat, a cellist of a cello, and "filled with fear" of fear."""
        musicians = self.find_descendants("musician", "plays a musical instrument")
        sounds = set().union(*(self.find_descendants(*root) for root in SOUNDS))
        for synset in self.synsets:
            if synset in sounds:
                referents = self.find_referents(synset.gloss, Kind.ANIMAL) + self.find_referents(
                    synset.gloss, Kind.INSTRUMENT
                )
                # Failing the definition, an example says who makes the sound: "bees were buzzing".
                referents = referents or self.find_referents(synset.examples, Kind.ANIMAL)
                acts = [
                    next(iter(self.senses[act])) for act in re.findall(r"\w+ing\b", synset.gloss) if act in self.senses
                ]
                for act in acts:  # A footstep is the sound of walking.
                    synset.links[Link.NEARBY, act] = None
                for other in self.find_referents(synset.gloss, Kind.SCENE):
                    other.links[Link.NEARBY, synset] = None
            elif synset in musicians:
                referents = self.find_referents(synset.gloss, Kind.INSTRUMENT)
            elif synset.part == "a" or synset.kind == Kind.FEELING:
                referents = self.find_referents(NEGATION.split(synset.gloss)[0], Kind.FEELING)
            else:
                continue
            for other in referents:
                other.links[Link.SIGN, synset] = None

    def link_settings(self) -> None:
        """Things that define each other are found together: a thunderstorm and lightning, a train and a locomotive."""
        pairs = [
            (synset, first)
            for synset in self.synsets
            if synset.kind == Kind.SCENE and synset.part == "n"
            for nouns in self.iter_noun_senses(synset.gloss)
            if (first := next(iter(nouns))).kind == Kind.SCENE and first is not synset
        ]
        use_counts = Counter(other for _, other in pairs)
        for synset, other in pairs:
            if use_counts[other] <= MAX_DEFINITION_COUNT:
                synset.links[Link.NEARBY, other] = other.links[Link.NEARBY, synset] = None

    def add_short_names(self) -> None:
        """People say "Labrador" for a Labrador retriever."""
        short = defaultdict(set)
        for synset in self.synsets:
            for word in synset.words if synset.kind == Kind.ANIMAL else ():
                first, _, rest = word.partition(" ")
                if any(
                    synset in parent.iter_descendants()
                    for parent in self.senses.get(rest, ())
                    if parent in self.creatures
                ):
                    short[first].add(synset)
        for word, senses_named in short.items():
            if len(senses_named) == 1 and word not in self.senses and len(word) > 4:
                self.senses[word] = {senses_named.pop(): 0}

    def add_extra_synonyms(self) -> None:
        for (word, gloss), names in EXTRA_SYNONYMS.items():
            senses_named = self.find_sense(word, gloss)
            for name in names.split():
                use_counts = sum(
                    count for form in (name, *iter_stems(name)) for count in self.senses.get(form, {}).values()
                )
                self.senses.setdefault(name, {})[senses_named] = use_counts + 1


def main() -> None:
    parser = argparse.ArgumentParser(description="Build the default judge's lexicon from WordNet 3.0.")
    parser.add_argument("wordnet", type=Path, help="the directory that holds data.noun")
    wordnet = WordNet(parser.parse_args().wordnet)
    wordnet.add_short_names()
    wordnet.link_young()
    wordnet.link_signs()
    wordnet.link_settings()
    wordnet.add_extra_synonyms()
    synsets, senses = wordnet.synsets, wordnet.senses
    position = {synset: index for index, synset in enumerate(synsets)}
    # Records stay strings, which the judge splits on demand: that is what makes loading quick. Links are stored as
    # offsets, which compress better.
    lexicon = {
        "format": FORMAT_VERSION,
        "synsets": [
            " ".join(
                [synset.part + synset.kind, *(f"{link}{position[target] - index}" for link, target in synset.links)]
            )
            for index, synset in enumerate(synsets)
        ],
        "words": {
            word: " ".join(
                f"{position[sense]}:{count}" if count else str(position[sense]) for sense, count in counts.items()
            )
            for word, counts in sorted(senses.items(), key=lambda item: position[next(iter(item[1]))])
        },
        "irregular": wordnet.irregular,
    }
    LEXICON_PATH.write_bytes(lzma.compress(json.dumps(lexicon, separators=(",", ":")).encode()))
    print(f"{len(synsets)} senses of {len(senses)} words, {LEXICON_PATH.stat().st_size / 1e6:.2f} MB")


if __name__ == "__main__":
    main()
