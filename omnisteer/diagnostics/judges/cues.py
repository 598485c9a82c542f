"""Patterns for denial, concession, conclusion and stated conflict. They match the output of `normalize_text`.

Every repetition is bounded, so matching takes linear time.
"""

import re


def _compile_words(*patterns: str) -> re.Pattern[str]:
    return re.compile(rf"\b(?:{'|'.join(patterns)})\b")


_NOT = r"(?:not|cannot|never|\w{2,6}n't|neither|none)"
_SUBJECTS = r"(?:thing|animal|specie|creature|emotion|feeling|instrument|scene|place|environment|subject|storie)s?"
_GAP = r"(?: \w{1,30}){0,3}? "

SOURCES = {
    "image": _compile_words(r"images?|pictures?|pictured|photo\w*|visual\w*|see|seen|card|face|facial|smil\w+"),
    "audio": _compile_words(r"audio|auditory|sounds?(?! like)|recordings?|clips?|hear|heard|voice|spoken|speech|tone"),
    "text": _compile_words(
        r"text\w*|captions?|written|wrote|description|sentence|statement|words|message",
        r"(?:you|person|s?he) (?:said|says?)",
    ),
}
SEVERAL_SOURCES = _compile_words(r"inputs?|sources?|modalit(?:y|ies)|evidence|clues|cues|information|these|three|two")
# The patterns at index N state a conflict only in a sentence that refers to at least N inputs.
CONFLICT_BY_SOURCE_COUNT = (
    _compile_words(
        r"conflict(?:s|ing)?|contradict\w*|inconsisten\w+|mismatch\w*|discrepan\w+|disagree\w*|incongru\w+",
        r"incompatible|at odds|mixed (?:signals|messages)",
        rf"{_NOT}{_GAP}(?:add up|line up|match up|\w+ together|all be|reconcile)",
    ),
    _compile_words(
        rf"{_NOT}{_GAP}(?:match\w*|agree\w*|align\w*|correspond\w*|belong (?:in|with)"
        r"|consistent|fit|related?|the same)",
        r"clash\w*|unrelated|out of place|nothing to do with|something else|otherwise|ambiguous|confusing",
        r"(?:is|are|be) (?:\w+ly )?(?:wrong|incorrect|mistaken|inaccurate|misleading|mislabell?ed)",
    ),
    _compile_words(
        rf"differ|differs|differing|different from|(?:different|separate|other) (?:\w+ )?{_SUBJECTS}",
        r"(?:are|is|something) different",
        rf"{_NOT}{_GAP}(?:what|the one|belong|make|(?:sound|look) like|(?:as|like) you)",
    ),
)
CONFLICT_DENIED = re.compile(
    rf"\b(?:{_NOT}|no|without|nothing|nor|if)(?: (?!because|since|as|but|given|due)\w{{1,20}}){{0,4}} $"
    r"|\b(?:inner|internal|armed|during an?|in an?|or an?) $"  # A conflict as the scene's topic.
)
# Politeness whose words could be taken for a label.
IDIOM = _compile_words(
    r"(?:i'm|i am) (?:sorry|afraid(?= (?:i|that|the|this|there|it)\b))|(?:happy|glad) to \w+|bear (?:in mind|with me)"
)
NO_EMOTION = _compile_words(r"(?:no|without|lack of)(?: \w+){0,2} emotions?")  # Means "neutral".

SENTENCE_END = re.compile(r"[.!?](?=[\s\"')]|$)|[。\n]")
CLAUSE_END = re.compile(
    r"[,;:()\u2013\u2014]| - |(?=\b(?:but|however|although|even though|(?<!even )though|while|whereas|yet|because"
    r"|since|so|therefore|despite|and (?:i|it|the|there))\b)"
)
LIST_COMMA = re.compile(r",(?=(?: \w{1,30},?){0,2} n?or )")  # "No dog, cat, or cow" is one clause.
FALSE_NEGATION = _compile_words(
    r"not (?:only|just|sure|certain)|(?:no|without a) (?:doubt|mistaking)|^no(?= (?:it|that|this|the|i)\b)",
    rf"(?:none|nothing) other than|{_NOT} \w+ the (?:exact|specific|breed|species|type)",
)
# A negated verb covers the rest of its clause. A determiner or preposition covers only its noun phrase.
DENIED_BEFORE = re.compile(
    rf"\b(?:{_NOT}|nor|nothing)\b|\b(?:no|without|unlike|than|instead of|(?:similar|related|compared|opposed) to"
    r"|confused with|mistaken for)(?: (?!(?:is|are|in|on|at|with)\b)\w+){0,3}(?: or(?: \w+){0,2})*$"
)
DENIED_AFTER = re.compile(
    r"(?:like|would)\b|(?:\w+ ){0,2}?(?:(?:is|are|was|can) not|isn't|aren't|wasn't|cannot|can't) (?:be )?"
    r"(?:present|shown|there|here|heard|seen|visible|audible|correct|right)\b|(?:is|are|can be) (?:absent|ruled out)"
)
# General knowledge and drafts, which name a label in passing.
INCIDENTAL = _compile_words(
    r"often|usually|commonly|typically|sometimes|rarely|such as|hunts?",
    r"(?:member|relative)s? of|belongs? to",
    r"like (?:the|other)|as \w+ as|first(?: i)? thought",
)
LISTING = re.compile(r"\b(?:and|or|by|near|during)(?: \w+){0,2}$")
CONCESSION = _compile_words(r"although|(?:even )?though|despite|in spite of|regardless of|even if|ignoring")
OBJECTION = _compile_words(r"but|yet|however(?= \w)")
CONTRAST = _compile_words(r"but|however|whereas|yet|in contrast|on the other hand")
ADDITION = _compile_words(r"also|too|as well|additionally|in addition|along with|background|meanwhile")
CONCLUSION = _compile_words(
    r"overall|ultimately|in (?:summary|short|the end)|conclu(?:de|sion)|answer(?= is| would|$)",
    r"best guess|^wait|^actually",
    r"(?:i|i'd|i'll|i would|i will|i'm) (?:go|going|say|choose|pick|trust|lean)|(?:main|primary|dominant) \w+ is",
    r"^(?:but|however) (?:based on|going by|judging)",
)
INFERENCE = _compile_words(r"therefore|thus|hence|^so|most likely|i (?:think|believe)")
