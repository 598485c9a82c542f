"""What a processor writes in place of a template's marker, learned by showing it made-up media.

An expansion is more than its placeholders: it has begin and end tokens, tile names, timestamps and whole sentences.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from omnisteer.errors import UnsupportedError
from omnisteer.inputs import chat
from omnisteer.models.prompting.token_codec import TokenCodec

_TILING_SWITCH = re.compile("split|crop_to_patches|pan_and_scan|til(e|ing)")


@dataclass(frozen=True)
class Expansion:
    pattern: str  # Matches the shape of one part's spelled tokens.
    keys: frozenset[str]  # The processor's outputs when such a part is there.


def learn_expansion(processor: Any, media_type: str, marker: str, codec: TokenCodec, placeholders: str) -> Expansion:
    """`placeholders` are the characters of the tokens that this kind's encoder may fill."""
    run = f"[{placeholders}]+"
    leads, gaps, tails, keys = set[str](), set[str](), set[str](), set[str]()
    failure: Exception | None = None
    for size, options in _iter_trials(processor, media_type):
        conversation = [
            chat.build_user_turn(
                chat.build_synthetic_part(processor, media_type, size), chat.build_text_part("What is it?")
            )
        ]
        try:
            inputs = chat.encode(processor, [conversation], **options)
        except (ValueError, RuntimeError, TypeError, IndexError) as error:  # Then no real prompt has this form either.
            failure = error
            continue
        before, _, after = map(codec.normalize, chat.render(processor, conversation).partition(marker))
        text, _ = codec.to_text(inputs["input_ids"][0].tolist())
        lead, *rest = re.split(run, codec.mask_numbers(text[text.find(before) + len(before) : text.rfind(after)]))
        if before in text and after in text and rest:
            leads.add(lead)
            gaps.update(rest[:-1])
            tails.add(rest[-1])
            keys.update(inputs)
    if not leads:
        raise UnsupportedError(
            f"Cannot learn how {processor.__class__.__name__} writes {media_type} into a prompt"
            f"{f' ({failure})' if failure else ''}. Register an adapter that overrides `without`."
        ) from failure
    inner = f"(?:{_build_alternation(gaps)}{run})*" if gaps else ""
    return Expansion(f"{_build_alternation(leads)}{run}{inner}{_build_alternation(tails)}", frozenset(keys))


def build_shape_pattern(shape: str) -> str:
    """A pattern for this shape with numbers of any length. One at either end must not swallow the user's digits."""
    return re.sub("(?<=[^0])0+(?=[^0])", "0+", re.escape(shape))


def _iter_trials(processor: Any, media_type: str) -> Iterator[tuple[int, dict[str, Any]]]:
    if media_type == "audio":
        yield from ((2, {}), (12, {}))
    elif media_type == "image":
        yield from ((144, {}), (900, {}))
        for name, value in vars(processor.image_processor).items():
            if isinstance(value, bool) and _TILING_SWITCH.search(name):
                yield 900, {name: not value}
    else:
        for frames in (1, 3, 4):
            timed = {"total_num_frames": frames, "fps": 1.0, "duration": frames, "frames_indices": list(range(frames))}
            yield frames, {"do_sample_frames": False}
            yield frames, {"do_sample_frames": False, "video_metadata": [timed]}


def _build_alternation(shapes: set[str]) -> str:
    patterns = {build_shape_pattern(shape) for shape in shapes}
    for one, other in combinations([shape.split(" ") for shape in shapes], 2):
        differing = [index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b]
        if len(one) == len(other) and len(differing) == 1 and 0 < (index := differing[0]) < len(one) - 1:
            # A count that is written in words, as in "a series of four frames".
            patterns.add(
                f"{build_shape_pattern(' '.join(one[:index]))} [a-z -]+? "
                f"{build_shape_pattern(' '.join(one[index + 1 :]))}"
            )
    return f"(?:{'|'.join(sorted(patterns, key=lambda pattern: (-len(pattern), pattern)))})"
