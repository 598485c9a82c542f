"""Patterns by which a reply picks or rejects an option.

A pattern that ends in \\Z is searched in the text before a mention. One named *_AFTER is matched after it.
"""

import re


def _compile_any(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


MARKUP_REPLACEMENTS = (
    (r"\\(?:text|math)[a-z]{0,6}\s?\{([^{}]{0,200})\}", r"\1"),
    (r"\\boxed\s?\{((?:[^{}]|\{[^{}]{0,80}\}){0,200})\}", r" answer: \1 "),
    (r"(?i)<answer>", "\nanswer: "),
    (r"<(\w{1,20})>\s*([^<>\s][^<>]{0,300})</\1>", r"\2"),  # The content of "<C> B </C>" is the answer, not the tag.
    (r"\*\*([A-Z])\*\*|< ?([A-Z]) ?>", r"(\1\2)"),
    (r"</\w{1,20}>|```\w{0,10}|\\[()\[\]]|\\(?=[%$])|[*`$]|(?<!\w)[_#]|_(?!\w)", ""),
    (r"(?<=\d) ?per ?cent\b", "%"),
    (r"[^\S\n]+", " "),
)
ORDINALS = ("first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth", "tenth")
NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
SYNONYMS = {"yes": "(?:yes|yeah|yep)", "no": "(?:no|nope)", "false": "(?:false|untrue|not true|isn't true)"}

CONTENT_WORD = re.compile(
    r"\d+(?:[.,/]\d+)*|\b(?!(?:an?|the|is|are|was|were|of|to|it|that|this|be|s|at|and|for|with|by|in|on)\b)\w+(?:'t)?"
)
# English and Latin inflections: "increased", "mitochondria", "Impressionist".
SUFFIX = re.compile(r"(?<=[a-z]{4})(?:i[sz](?:m|ts?|tic)|ing|ed|ies|e?s|e|y|on|um|us|ae|a|i)\Z|(?<=[a-z]{3})s\Z")
PERSON_NAME = re.compile(r"[A-Z]\w*\.? (?:\w+\.? ){0,2}(?P<surname>[A-Z]\w{3,})")

_FILLER = r"[\s:=\"'(\[{>,\u2013\u2014-]{0,12}"
_LEAD_IN = rf"{_FILLER}(?:(?:\w+ly|therefore|thus|then|still|most|an?|the|that|la|option|letter)\b{_FILLER}){{0,4}}\Z"
_ANSWER = r"answer|choice|option|solution|guess|respuesta|r[ée]ponse|antwort|r[ei]sposta|ответ"
_IS = r"is|be|are|was|es|est|ist|lautet|é|è"
_NOT = r"not|never|\w{2,6}n't|cannot"

LETTER = re.compile(
    r"(?<![A-Za-z\d_^\\°à-ÿ])(?<![A-Za-z]['.-])(?P<open>[(\[])?(?P<letter>[A-Za-z])(?:(?P<close>[)\]])"
    r"|(?![A-Za-z\d_^à-ÿ]|['.-][A-Za-z]| ?[=+^]))"
)
POSITION = _compile_any(rf"\b(?:the )?({'|'.join(ORDINALS)}) (?:option|choice|answer|one)\b", r"\boption (\d\d?)\b")
NO_SINGLE_OPTION = _compile_any(r"\b(?:none|neither|all) of (?:the (?:\w+ )?(?:above|options|choices)|these|them)\b")
OPTION_WORD = _compile_any(r"(?:\b(?:options?|choices?|letter)|选项) ?\Z")
LINE_START = _compile_any(r"(?:\A|\n)[\s>•\"'-]{0,6}\Z")
COPULA = _compile_any(r"\b(?:is|be)(?: ?:\s*| )\Z")
CONNECTIVE = _compile_any(
    rf"(?:\b(?:{_IS}|it's|so|thus|therefore|with|think|say|\w+ly|maybe|not|either|both)"
    r"|[.,:!?>→]|[^\x00-\u024f]) ?\Z"
)
LETTER_END = _compile_any(
    r" ?(?:[.,;:!?。、\n\"'}(/\u2013\u2014]|- |\Z)|[^\x00-\u024f]", r" (?:is|and|or|because|since|as|would)\b"
)
STANDS_ALONE = _compile_any(
    r"[)\"']? ?(?:[.,;:!?。\n}(/\u2013\u2014]|- |\Z|(?:or|and|because|it|there|the|i|they|he|she)\b)"
)
LETTER_TEXT_GAP = _compile_any(r"[.:,]? ?[(\"'\u2013\u2014-]? ?(?:(?:an?|the) )?")
CONJUNCTION = _compile_any(r"[.)\"']?(?: ?[,/&、和或] ?|,? (?:or|and|nor) )(?:(?:maybe|perhaps|an?|the) ){0,2}")
VERB_AFTER = _compile_any(rf"\)? (?:is|are|would|does|do|can|{_NOT})\b")

ANSWER_BEFORE = _compile_any(
    rf"(?<!wrong )(?<!incorrect )\b(?:{_ANSWER})(?:_\w+)?"
    rf"(?:(?: [^\s.]{{1,20}}){{0,7}}? (?:{_IS})\b|[\"']? ?[:=\n\u2013\u2014-]){_LEAD_IN}",
    rf"\b(?:answer|choose|chose|pick|select|go(?:ing)? with|i'd say|i would say|corresponds to|leaves)\b{_LEAD_IN}",
    r"(?:答案|正确选项|选择|選擇|选|答え|正解|정답)[是为為应该选项はは은는:\s(\[「]{0,8}\Z",
)
ANSWER_AFTER = _compile_any(
    r"[)\"',]{0,3} (?:is|seems|would be|must be)(?: (?:to be|the|my|\w+ly|most|only)){0,4} "
    r"(?:correct|right|best|better|true|accurate|closest|appropriate|likely|answer|choice)\b(?! (?:not|wrong|if|only))",
    r"\)? (?:best \w+|fits)\b|[^\n.]{0,60}?(?:[:(\u2013\u2014-] ?correct\b|[✓✔✅])",
)
REJECTED_BEFORE = _compile_any(
    rf"\b(?:{_NOT}|neither|nor|no|without|instead of|unlike|than|except|rule[sd]? out|eliminat\w+|exclud\w+)"
    r"(?: (?:an?|the|be|to|any|like|think|say|it|it's|is|that|choose|see|hear|show|sound|look|of|sign|\w+ly)){0,6} \Z",
    r"\bif\b[^.\n]{0,80}, (?:then )?the answer would be \Z",
    r"\b(?:if|whether|going to say|first thought)\b[^.,;:\n]{0,30}\Z|不是\Z",
)
REJECTED_AFTER = _compile_any(
    r"[)\"']? (?:is|are|seems?|would be|can be|was|were)(?: (?:also|both|all|\w+ly))? "
    r"(?:not|incorrect|wrong|false|unlikely|impossible|ruled out|absent|tempting|less likely)\b",
    r"[)\"']? (?:isn't|aren't|(?:does|do|would|can|could)(?: ?not|n't|'t) (?:fit|match|be|work|apply))\b",
    r"[^\n.]{0,60}?(?:[:(\u2013\u2014-] ?(?:incorrect|wrong)\b|[✗✘❌])",
    r"(?:[.:?]| -) (?:incorrect|wrong|no(?:[,.\n]|\Z)|not\b)",
)
QUOTED_AS_FALSE_AFTER = _compile_any(r'\.?" is (?:not (?:true|correct)|false)\b')
CORRECTION = _compile_any(
    r"\b(?:actually|wait|correction|i meant?)\b\W{0,4}(?:(?:no|it's|it|is|an?|the)\b\W{0,3}){0,4}\Z"
)
CONCLUSION = _compile_any(
    r"\b(?:therefore|thus|hence|so|overall|most likely|total|we get)\b(?:[^.\n]|\.\d)*\Z|\d ?= ?\Z"
)
REFUSAL = _compile_any(
    rf"\b(?:{_NOT}|unable to|impossible to|hard to)(?: \w+){{0,3}}? "
    r"(?:tell|say|determine\w?|decide|answer|predict|identify|know)\b"
)
GUESS = _compile_any(r"\b(?:but|however|likely|probably|guess|appears|seems)\b[^.\n]*\Z")
HEDGE = _compile_any(
    r"\b(?:(?:could|might|may) be|also|either|maybe|perhaps|possibly|or|the (?:audio|text) (?:is|has|says))\b"
)
NEGATION = _compile_any(rf"\b(?:{_NOT}|no|neither|nor|without|whether|if)\b")
EXPLANATION_START = re.compile(r"[.!]\s|\n|\b(?:because|since|which|as|although|though)\b|, (?:an?|who\w*) ")
NEXT_TURN = re.compile(r"\n ?(?:Question|Human|User|Q):")
