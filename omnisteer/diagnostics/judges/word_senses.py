"""Selects a word's WordNet senses in a domain, and measures their distance from a label."""

import heapq
from collections.abc import Iterable, Sequence
from functools import lru_cache

from omnisteer.diagnostics.judges import lexicon
from omnisteer.diagnostics.judges.lexicon import Kind, Link, get_kind, get_linked, get_part_of_speech, get_senses

# The cost of each link, and the maximum distance at which a sense still names the label exactly.
_OBJECT_COSTS = {Link.NARROWER: 0.05, Link.SPECIES: 0.4, Link.FORM: 0.8, Link.SIGN: 1.0}
_EMOTION_COSTS = {Link.NARROWER: 0.3, Link.FORM: 0.3, Link.SIGN: 1.0, Link.SIMILAR: 1.0}
_MAX_DISTANCE, _MAX_EXACT_EMOTION_DISTANCE = 2.0, 1.35
# For hypernyms: the maximum steps up from the label, and the minimum depth below "entity".
_HYPERNYM_LIMITS = {Kind.ANIMAL: (5, 9), Kind.INSTRUMENT: (3, 7), Kind.FEELING: (1, 5), Kind.SCENE: (2, 6)}
_COMMON_WORD_COUNT = 30  # Occurrences in WordNet's tagged corpus.


def _get_first_senses(senses: Iterable[int]) -> dict[str, int]:
    return {get_part_of_speech(sense): sense for sense in reversed(list(senses))}


def is_rare(word: str) -> bool:
    """Return whether `word` is too rare in the tagged corpus for its counts to exclude a sense."""
    return sum(get_senses(word).values()) < 2 * _COMMON_WORD_COUNT


def is_adjective(word: str) -> bool:
    """Return whether the most frequent sense of `word` is an adjective."""
    counts = get_senses(word)
    return bool(counts) and get_part_of_speech(max(counts, key=counts.__getitem__)) == "a"


@lru_cache(maxsize=1 << 16)
def get_common_senses(phrase: str, domain: Kind = Kind.SCENE) -> tuple[int, ...]:
    """Return the senses of `phrase` that are first, frequent, or in `domain`. "Crease" is never a dagger."""
    counts = get_senses(phrase)
    total, first_senses = sum(counts.values()), _get_first_senses(counts).values()
    max_noun_count = max((count for sense, count in counts.items() if get_part_of_speech(sense) == "n"), default=0)

    def is_common(sense: int, count: int) -> bool:
        if count > 0.2 * total or sense in first_senses and count + 1 > 0.08 * total:
            return True
        is_in_domain = get_kind(sense) == domain != Kind.SCENE and total < _COMMON_WORD_COUNT
        return is_in_domain and (count > 0 or max_noun_count < 3 or domain == Kind.FEELING)

    return tuple(sense for sense, count in counts.items() if is_common(sense, count))


def get_domain_senses(phrase: str, domain: Kind) -> tuple[int, ...]:
    """Return what the label `phrase` means as an animal, an instrument or an emotion, according to `domain`."""
    counts = get_senses(phrase)
    if domain != Kind.FEELING:
        # One sense only, since the second sense of "cat" includes lions. The number of links breaks ties.
        candidates = [sense for sense in counts if get_kind(sense) == domain]
        return tuple(sorted(candidates, key=lambda sense: (-counts[sense], -len(lexicon.get_links(sense))))[:1])
    # "Angry" and "anger" are one label, so take the noun and its adjectives whichever was given.
    forms = [form for sense in get_common_senses(phrase, domain) for form in get_linked(sense, Link.FORM)]
    nouns = [sense for sense in (*counts, *forms) if get_kind(sense) == domain and get_part_of_speech(sense) == "n"][:2]
    nouns = [noun for noun in nouns if 4 * counts.get(noun, 0) >= counts.get(nouns[0], 0)]
    adjectives = [form for noun in nouns for form in get_linked(noun, Link.FORM) if get_part_of_speech(form) == "a"]
    first_senses = _get_first_senses(get_common_senses(phrase)).values()
    own_senses = [sense for sense in first_senses if get_part_of_speech(sense) == "a" or get_kind(sense) == domain]
    return (*nouns, *adjectives, *own_senses) if nouns else ()


def infer_domain(names_by_label: Sequence[Sequence[str]]) -> Kind:
    """Return the domain of most labels. Beside "dog", a "crane" is a bird; beside "rain", "wind" is no instrument."""

    def score_name(name: str, domain: Kind) -> float:
        phrases = [name] if get_senses(name) else name.split()
        pairs = [(sense, phrase) for phrase in phrases for sense in get_domain_senses(phrase, domain)]
        return max(
            (
                1.0 if sense in (*get_common_senses(phrase), next(iter(get_senses(phrase)), None)) else 0.45
                for sense, phrase in pairs
            ),
            default=0,
        )

    scores = {
        domain: sum(max((score_name(name, domain) for name in names), default=0) for names in names_by_label)
        for domain in (Kind.ANIMAL, Kind.INSTRUMENT, Kind.FEELING)
    }
    domain = max(scores, key=scores.__getitem__)
    return domain if scores[domain] >= 0.46 * len(names_by_label) else Kind.SCENE


def get_label_senses(label: str, domain: Kind) -> tuple[int, ...]:
    """Return the senses that `label` has among labels of `domain`."""
    if domain != Kind.SCENE and (domain_senses := get_domain_senses(label, domain)):
        return domain_senses
    counts = get_senses(label) or get_senses(label.replace(" ", ""))
    first_senses = _get_first_senses(counts)
    if domain == Kind.FEELING and "a" in first_senses:
        return (first_senses["a"],)
    if "n" in first_senses and not label.endswith("ing"):
        first_senses = {"n": first_senses["n"]}
    physical = [sense for sense in counts if get_kind(sense) == Kind.SCENE]
    common = [sense for sense in get_common_senses(label) if get_part_of_speech(sense) == "n"]
    return (*first_senses.values(), *physical[:1], *(sense for sense in (*common, *physical) if counts[sense]))


def get_hypernyms(label: str, domain: Kind) -> set[int]:
    """Return the senses that are broader than `label` in `domain`."""
    return {ancestor for sense in get_label_senses(label, domain) for ancestor in lexicon.get_ancestors(sense)}


def is_synonym(emotion: str, label: str) -> bool:
    """Return whether `label` names `emotion` exactly."""
    related = _expand_label(emotion, Kind.FEELING)
    return any(related[sense][0] for sense in get_label_senses(label, Kind.FEELING) if sense in related)


def find_relation(phrase: str, label: str, domain: Kind, *, allow_hypernym: bool) -> tuple[bool, float] | None:
    """Return whether `phrase` names `label` exactly, and at what distance, or None if the two are unrelated."""
    if domain == Kind.FEELING and lexicon.get_root(phrase) == lexicon.get_root(label):
        return True, 0.0
    related, counts = _expand_label(label, domain), get_senses(phrase)
    plausible = [*list(counts)[:2], *[sense for sense in counts if get_kind(sense) == Kind.SCENE][:1]]
    relations = []
    for sense in counts.keys() & related.keys() - (set() if allow_hypernym else get_hypernyms(label, domain)):
        is_call = domain == Kind.ANIMAL != get_kind(sense)  # Among animals, "roar" means the lion's.
        if sense in get_common_senses(phrase, domain) or is_call and is_rare(phrase):
            relations.append(related[sense])
        elif is_rare(phrase) and related[sense] == (True, 0.0) and (sense in plausible or counts[sense]):
            relations.append((False, 0.0))  # A synonym in a secondary sense: "bike" for bicycle.
    return min(relations, key=lambda relation: (not relation[0], relation[1]), default=None)


@lru_cache(maxsize=4096)
def _expand_label(label: str, domain: Kind) -> dict[int, tuple[bool, float]]:
    """Map each sense related to `label` to whether it names the label exactly, and to its distance."""
    seeds = get_label_senses(label, domain)
    max_steps, min_depth = _HYPERNYM_LIMITS[domain]
    related: dict[int, tuple[bool, float]] = {}
    for seed in seeds:
        for neighbor in get_linked(seed, Link.NEARBY) if domain == Kind.SCENE and not _is_object(seed) else ():
            related |= dict.fromkeys([neighbor, *get_linked(neighbor, Link.FORM)], (False, 1.5))
        for ancestor, steps in lexicon.get_ancestors(seed).items():
            if get_part_of_speech(seed) == "a":  # "Angry" and "anger" for furious.
                related |= dict.fromkeys([ancestor, *get_linked(ancestor, Link.FORM)], (False, 1.0))
            elif steps <= max_steps and len(lexicon.get_ancestors(ancestor)) >= min_depth:
                related[ancestor] = (False, steps / 2)
    max_exact = _MAX_EXACT_EMOTION_DISTANCE if domain == Kind.FEELING else _MAX_DISTANCE
    return related | {sense: (cost <= max_exact, cost) for sense, cost in _compute_distances(seeds, domain).items()}


def _compute_distances(seeds: Sequence[int], domain: Kind) -> dict[int, float]:
    """Dijkstra's algorithm from `seeds`, up to `_MAX_DISTANCE`."""
    costs = _EMOTION_COSTS if domain == Kind.FEELING else _OBJECT_COSTS
    antonyms = {antonym for seed in seeds for antonym in get_linked(seed, Link.OPPOSITE)}
    distances: dict[int, float] = {}
    queue = [(0.0, False, seed) for seed in sorted(seeds)]
    while queue:
        distance, left_taxonomy, sense = heapq.heappop(queue)
        if sense in distances or sense in antonyms or distance > _MAX_DISTANCE:
            continue
        distances[sense] = distance
        for link, target in lexicon.get_links(sense):
            if (
                link in costs
                and not (link == Link.SPECIES and distance)
                and _can_follow(sense, link, target, domain, left_taxonomy)
            ):
                is_outside = left_taxonomy or link not in (Link.NARROWER, Link.SPECIES)
                heapq.heappush(queue, (distance + costs[link], is_outside, target))
    return distances


def _can_follow(sense: int, link: Link, target: int, domain: Kind, left_taxonomy: bool) -> bool:
    """`left_taxonomy` is whether the path has already left the label's hyponyms, as from "dog" to "bark"."""
    from_verb, target_part = get_part_of_speech(sense) == "v", get_part_of_speech(target)
    if domain == Kind.FEELING:
        if target_part != "a":
            return get_kind(target) == domain and (not from_verb or link == Link.NARROWER)
        # Adjectives of emotion are linked to "good" and "right", which are not emotions.
        is_emotion = domain in map(get_kind, get_linked(target, Link.FORM))
        return not from_verb and (is_emotion or not left_taxonomy or link in (Link.SIGN, Link.NARROWER))
    if left_taxonomy:
        return link == Link.FORM and domain != Kind.SCENE and get_kind(target) in (Kind.SCENE, Kind.OTHER)
    # Verbs derived from animals and objects do not refer to them: to ape, to clock.
    return not (link == Link.FORM and target_part == "v" and domain != Kind.INSTRUMENT and _is_object(sense))


def _is_object(sense: int) -> bool:
    """Return whether `sense` is a creature or a movable artifact, as opposed to a place, a substance or an event."""

    def is_under(*words: str) -> bool:
        return any(lexicon.get_ancestors(sense).keys() & get_senses(word).keys() for word in words)

    return is_under("organism", "artifact") and not is_under("structure", "facility", "way", "vegetation")
