"""Turns a sample into the conversation that a model gets."""

from string import ascii_uppercase
from typing import Any

from omnisteer.bench.samples import Part, Sample


def build_conversation(sample: Sample) -> list[dict[str, Any]]:
    """One user turn in transformers' chat format: the evidence in the sample's order, then the question."""
    content = [*map(_build_part, sample.parts), {"type": "text", "text": format_question(sample)}]
    return [{"role": "user", "content": content}]


def format_question(sample: Sample) -> str:
    """The question as it is asked, with its lettered options if it has any."""
    if not sample.options:
        return sample.question
    choices = "\n".join(f"{letter}. {option}" for letter, option in zip(ascii_uppercase, sample.options, strict=False))
    return f"Question: {sample.question}\nChoices:\n{choices}\nAnswer with the letter."


def _build_part(part: Part) -> dict[str, Any]:
    content: dict[str, Any] = {"type": part.kind, part.kind: part.value}
    if part.kind == "text":
        content["evidence"] = True
    if part.soundtrack:
        content["soundtrack"] = True
    return content
