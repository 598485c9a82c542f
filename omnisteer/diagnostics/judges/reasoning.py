"""Separates a model's answer from the reasoning trace before it."""

import re

_TAG_NAMES = "think|thinking|thought|thoughts|reason|reasoning|analysis|scratchpad|seed:think"
_TRACE_OPENINGS = (
    rf"<(?:{_TAG_NAMES})>|\[think\]|◁think▷|<\|begin_of_thought\|>",
    r"<\|channel\|?>(?:thought|analysis)",  # Gemma 4 and gpt-oss.
    r"<\|content_thinking\|>",  # Inkling.
    r"(?:\A\s*|(?<=assistant) )to=(?!user\b)[\w.]{1,40}\s?<\|message\|>",  # Muse Spark, to itself or a tool.
)
_TRACE_CLOSINGS = (rf"</(?:{_TAG_NAMES})>|\[/think\]|◁/think▷|<\|end_of_thought\|>|<channel\|>|<\|channel\|>final",)
# These open the answer whether or not a trace precedes it.
_ANSWER_HEADERS = (r"<\|content_text\|>|(?:\A\s*|(?<=assistant) )to=user\b(?:\s?<\|message\|>)?|(?=<answer>)",)
_MARKER = re.compile(
    "|".join(
        f"(?P<{name}>{'|'.join(patterns)})"
        for name, patterns in {"open": _TRACE_OPENINGS, "close": _TRACE_CLOSINGS, "header": _ANSWER_HEADERS}.items()
    ),
    re.IGNORECASE,
)
# Muse Spark's recipient is ordinary text, so it remains when a server decodes with skip_special_tokens=True.
_BARE_RECIPIENT = re.compile(r"(?:\A\s*|(?<=assistant) )to=(?:self|commentary|user)(?!\s?<\|message\|>)")
_SPECIAL_TOKEN = re.compile(r"<\|start\|>assistant|<\|[\w ]{1,30}\|>|<(?:/?s|eos|pad|end_of_turn|turn\|)>")


def strip_reasoning(reply: str) -> str:
    """Return `reply` without reasoning traces, message headers and special tokens.

    An unclosed trace was truncated, so none of it is an answer. A closing marker without an opening one ends a trace
    that the chat template opened.
    """
    if reply.lstrip().startswith("to="):
        reply = _BARE_RECIPIENT.sub(r"\g<0><|message|>", reply)
    segments: list[str] = []
    position, in_trace = 0, False
    for marker in _MARKER.finditer(reply):
        if not in_trace and marker["close"]:
            segments.clear()
        elif not in_trace:
            segments.append(reply[position : marker.start()])
        elif not marker[0] and _MARKER.search(reply, marker.end() + 1):
            continue  # An <answer> tag that another marker follows is a draft inside the trace.
        position, in_trace = marker.end(), bool(marker["open"])
    if not in_trace:
        segments.append(reply[position:])
    return _SPECIAL_TOKEN.sub(" ", "".join(segments)).strip()
