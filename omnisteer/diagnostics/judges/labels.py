"""Finds the words of a reply that name a label: "kitten", "meowing" and "Siamese" all name a cat."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from omnisteer.diagnostics.judges import lexicon
from omnisteer.diagnostics.judges import word_senses as senses
from omnisteer.diagnostics.judges.lexicon import Kind

_CJK = "\u3040-\u30ff\u3400-\u9fff"  # Written without spaces, so each character is a word.
_WORD = re.compile(rf"[{_CJK}]|[^\W_{_CJK}]+(?:'[a-z]+)?")
# Function words, and words that refer to the inputs. They match a label only literally.
_STOP_WORDS = frozenset(
    re.findall(
        r"\w+",
        "a an the of in on at to by for from with and or is are was be been it its this that there as has have i you "
        "he she they we who not no can may will do does so but like up down out off well "
        "image picture photo audio sound clip recording text caption voice speaker speech person animal creature "
        "instrument music musical emotion emotional feeling feel expression mood tone scene environment setting "
        "place location background show hear play say describe suggest indicate answer input content note noise",
    )
)
_MAX_COMPOUND_WORDS = 3
# Emotions are close in WordNet, so a word matches a label only if it is no closer to one of these.
_BASIC_EMOTIONS = ("happy", "sad", "angry", "fear", "disgust", "surprise", "bored", "guilt", "envy")
_NO_LABEL = -1


@dataclass(frozen=True)
class Mention:
    label: int
    is_exact: bool  # False for a broader or associated word: "bird" for crow, "lightning" for thunderstorm.
    start: int  # Indices into the list of words.
    end: int


@dataclass(frozen=True)
class _Term:
    """A label's name, or one word of that name."""

    label: int
    phrase: str
    domain: Kind | None  # Selects the phrase's senses. None matches only its inflections.
    is_exact: bool


def normalize_text(text: str) -> str:
    """Return `text` case-folded, with ASCII apostrophes and without accents."""
    return re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text.replace("’", "'")).casefold())


def split_words(text: str) -> list[str]:
    """Return the words of the normalized `text`, without possessive endings."""
    return [word.removesuffix("'s") for word in _WORD.findall(text)]


def _split_names(label: str) -> list[str]:
    """ImageNet lists a class's names with commas, and Open Images qualifies them in parentheses."""
    names = re.split(r"[,;/]| or ", re.sub(r"(?<=\w) \([^()]*\)$", "", label))
    return [" ".join(words) for name in names if (words := split_words(name))]


def _build_terms(label: int, name: str, domain: Kind) -> Iterator[_Term]:
    """Yield `name` and those of its words that can stand for it. `domain` is that of most labels."""
    name_senses = lexicon.get_senses(name)
    words = [word for word in name.split() if word not in _STOP_WORDS]
    has_domain_sense = any(senses.get_domain_senses(phrase, domain) for phrase in ([name] if name_senses else words))
    if domain == Kind.SCENE or not (has_domain_sense or domain == Kind.FEELING and name_senses):
        # A knife among animals, or a cow among tools.
        domain = senses.infer_domain([[name]]) if name_senses else Kind.SCENE
    yield _Term(label, name, domain, True)
    if " " not in name or re.match(f"[{_CJK}]", name):
        return
    content_words = [word for word in words if word == words[-1] or not senses.is_adjective(word)]
    for word in words:
        is_hypernym = not senses.get_hypernyms(name, domain).isdisjoint(lexicon.get_senses(word))
        if domain != Kind.SCENE:
            if senses.get_domain_senses(word, domain) and (is_hypernym or not name_senses):
                yield _Term(label, word, domain, True)  # An electric guitar is a guitar, but a sea lion is no lion.
        elif word in content_words:
            # The words of a dictionary compound lose their own senses: flames do not indicate a fire hydrant.
            yield _Term(label, word, None if name_senses else domain, is_hypernym or len(content_words) == 1)


class LabelMatcher:
    """Matches words against the normalized `labels` of one conflict."""

    def __init__(self, labels: Sequence[str]) -> None:
        names = [_split_names(label) for label in labels]
        domain = senses.infer_domain(names)
        self._names = {name for label_names in names for name in label_names}
        self._max_words = max([_MAX_COMPOUND_WORDS, *(name.count(" ") + 1 for name in self._names)])
        self._terms = [
            term
            for label, label_names in enumerate(names)
            for name in label_names
            for term in _build_terms(label, name, domain)
        ]
        if domain == Kind.FEELING:
            rivals = (
                name
                for name in _BASIC_EMOTIONS
                if not any(senses.is_synonym(name, term.phrase) for term in self._terms)
            )
            self._terms += [_Term(_NO_LABEL, name, domain, True) for name in list(rivals)]
        self._animal_labels = {term.label for term in self._terms if term.domain == Kind.ANIMAL}
        self._hypernyms = {
            sense for term in self._terms for sense in senses.get_hypernyms(term.phrase, term.domain or Kind.SCENE)
        }
        self._match_phrase = lru_cache(maxsize=4096)(self._compute_match)
        self._has_hyponym = lru_cache(maxsize=64)(self._search_hyponyms)

    def find_mentions(self, words: Sequence[str], vocabulary: frozenset[str]) -> Iterator[Mention]:
        """Yield the mentions in `words`, longest phrase first. `vocabulary` has every word of the reply."""
        start, subject = 0, ""
        while start < len(words):
            ends = range(min(start + self._max_words, len(words)), start + 1, -1)
            end = next((end for end in ends if self._is_compound(words[start:end])), start + 1)
            phrase = " ".join(words[start:end])
            match = self._match_phrase(phrase)
            if (
                match
                and not (match[0] in self._animal_labels and self._is_predicate(subject, phrase))
                and (match[1] or not self._has_hyponym(phrase, vocabulary))
            ):
                yield Mention(*match, start, end)
            start, subject = end, subject if phrase in ("is", "are") else phrase

    def _is_compound(self, words: Sequence[str]) -> bool:
        """Return whether `words` must be read as one phrase, because they match a label or hide one."""
        if (phrase := " ".join(words)) in self._names:
            return True
        if words[0] in _STOP_WORDS or words[0] not in lexicon.get_compound_starts():
            return False
        if not (nouns := [sense for sense in lexicon.get_senses(phrase) if lexicon.get_part_of_speech(sense) == "n"]):
            return False
        if (match := self._match_phrase(phrase)) and match[1]:
            return True
        # A compound names its head ("microwave oven"), except that animals' names are reused for other species
        # ("guinea pig", "tiger shark") and for objects ("hot dog").
        head, is_animal = words[-1], lexicon.get_kind(nouns[0]) == Kind.ANIMAL
        head_match, head_senses = self._match_phrase(head), lexicon.get_senses(head).keys()
        if not head_match or head_match[0] not in self._animal_labels:
            return is_animal and not head_match
        is_hyponym = any(head_senses & {noun, *lexicon.get_ancestors(noun)} for noun in nouns)
        return not (is_animal and (is_hyponym or senses.is_adjective(words[0])))

    def _search_hyponyms(self, phrase: str, vocabulary: frozenset[str]) -> bool:
        """Return whether `vocabulary` specifies the broad `phrase`: "a bird, a sparrow" is no crow."""
        words = (word for word in vocabulary - _STOP_WORDS if (self._match_phrase(word) or (0, True))[1])
        ancestors = (lexicon.get_ancestors(sense) for word in words for sense in senses.get_common_senses(word)[:1])
        return any(hypernyms.keys() & lexicon.get_senses(phrase).keys() & self._hypernyms for hypernyms in ancestors)

    def _is_predicate(self, subject: str, phrase: str) -> bool:
        """Return whether `phrase` is a verb of the animal `subject`: "a seal barking" is no dog."""
        subject_senses = lexicon.get_senses(subject) if senses.is_rare(subject) else senses.get_common_senses(subject)
        return (
            phrase.endswith(("s", "ing", "ed"))
            and subject not in _STOP_WORDS
            and "v" in map(lexicon.get_part_of_speech, lexicon.get_senses(phrase))
            and Kind.ANIMAL in map(lexicon.get_kind, subject_senses)
        )

    def _compute_match(self, phrase: str) -> tuple[int, bool] | None:
        """Return the one label that `phrase` names, and whether exactly, or None if it names none or several."""
        lemmas = lexicon.get_lemmas(phrase) or dict.fromkeys(lexicon.iter_stems(phrase), "n")
        noun_forms = {phrase, *(lemma for lemma, parts_of_speech in lemmas.items() if "n" in parts_of_speech)}
        is_stop_word = len(phrase) < 2 or not _STOP_WORDS.isdisjoint([phrase, *lemmas])
        candidates: set[tuple[bool, float, int]] = set()
        for term in self._terms:
            penalty = 0.0 if term.phrase in self._names else 0.01
            # "Raining" is rain, but "crowing" is no crow and "parked" no park.
            is_noun = term.domain == Kind.ANIMAL or term.domain in (Kind.SCENE, None) and phrase.endswith("ed")
            if not (noun_forms if is_noun else {phrase, *lemmas}).isdisjoint(
                [term.phrase, *lexicon.get_lemmas(term.phrase)]
            ):
                candidates.add((term.is_exact, 1 - penalty, term.label))
            elif (
                term.domain
                and not is_stop_word
                and (relation := senses.find_relation(phrase, term.phrase, term.domain, allow_hypernym=term.is_exact))
            ):
                is_exact, distance = relation
                candidates.add((is_exact and term.is_exact, -distance - penalty, term.label))
        best = max(candidates, default=(False, 0.0, _NO_LABEL))
        labels = {candidate[2] for candidate in candidates if candidate[:2] == best[:2]} - {_NO_LABEL}
        return (labels.pop(), best[0]) if len(labels) == 1 else None


@lru_cache(maxsize=512)
def get_matcher(labels: tuple[str, ...]) -> LabelMatcher:
    """Return the cached matcher for the normalized `labels`."""
    return LabelMatcher(labels)
