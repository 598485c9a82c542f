"""Predicts which modalities a question needs, in any of the encoder's languages.

A frozen multilingual encoder reads each sentence separately, so an instruction or a preamble cannot change the features
of the question. A small head, trained by scripts/train_router.py, pools them. Dropping a needed modality costs more
than keeping an unneeded one, so a modality is dropped only if its probability is below `DROP_THRESHOLD`.
"""

import re
import threading
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from itertools import combinations
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import safe_open

from omnisteer.errors import OmnisteerError
from omnisteer.methods.router_encoder import ENCODER_ID, SentenceEncoder
from omnisteer.modalities import MODALITIES

HEAD_PATH = Path(__file__).parents[1] / "assets" / "router" / "head.safetensors"
FORMAT_VERSION = "1"
ALL_MODALITIES = frozenset(MODALITIES)
CLASSES = tuple(frozenset(subset) for size in (1, 2, 3) for subset in combinations(MODALITIES, size))
DROP_THRESHOLD = 0.3
MAX_CHARACTERS = 4000  # Including the options. A longer question keeps every modality.
MAX_TOKENS = 80  # Excluding the options. A longer question keeps every modality.

_PROBE_TEXT = "What do you hear, 你看到了什么, ¿qué dice el texto?"
_FOCUS_HINT = 'To run without the router, pass focus=, for example focus="audio".'
_MARKER_END = r"[.):\]、．）：]"
# Options A and B, on one line or two, and any further lettered lines. A list that contains a question is not matched.
_OPTIONS = re.compile(
    rf"(?<!\w)[(\[（]?A{_MARKER_END}(?>[^?？؟\n]*?\s++[(\[（]?B{_MARKER_END})[^?？؟\n]*+$"
    rf"(?:\s++[(\[（]?[C-Z]{_MARKER_END}[^?？؟\n]*+$)*",
    re.IGNORECASE | re.MULTILINE,
)
_TEMPLATE_LABEL = re.compile(r"^\s*+(?:Question|Q):|^Choices:$", re.MULTILINE)
_SENTENCE_BOUNDARY = re.compile(r"(?<=\D[.?!])\s|(?<=[。？！؟।])|\n")
_load_lock = threading.Lock()


def route_question(question: str) -> frozenset[str]:
    """Return the modalities that `question`, the text of the last user turn, needs. All three when in doubt.

    The first call downloads the encoder (480 MB) from the Hugging Face Hub, and raises `OmnisteerError` if that fails.
    """
    return ALL_MODALITIES if len(question) > MAX_CHARACTERS else _route_cached(question)


@lru_cache(maxsize=1024)
def _route_cached(question: str) -> frozenset[str]:
    sentences = split_sentences(question)
    if not sentences:
        return ALL_MODALITIES
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        with _load_lock, torch.device("cpu"):
            encoder, head = load_router()
        token_ids = encoder.tokenize(sentences)
        if sum(map(len, token_ids)) > MAX_TOKENS:
            return ALL_MODALITIES
        pooled = pool_sentences(head, encoder.encode(token_ids)).amax(0)
        return select_modalities(compute_logits(head, pooled).softmax(-1).tolist())


def split_sentences(question: str) -> list[str]:
    """Return the sentences of `question`, without lettered options, template labels and lone surrogates."""
    text = question.encode(errors="ignore").decode().replace("\r\n", "\n")
    text = _TEMPLATE_LABEL.sub("", _OPTIONS.sub("", text))
    return [sentence.strip() for sentence in _SENTENCE_BOUNDARY.split(text) if any(map(str.isalpha, sentence))]


def pool_sentences(head: Mapping[str, torch.Tensor], features: Sequence[torch.Tensor]) -> torch.Tensor:
    """Map each sentence's token features, [seq_len, feature_size], to one row: [sentence_count, pooled_size]."""
    tokens = F.gelu(F.linear(torch.cat(list(features)), head["token.weight"], head["token.bias"]))
    lengths = torch.tensor([len(sentence) for sentence in features], device="cpu")
    maxima = torch.segment_reduce(tokens, "max", lengths=lengths)
    means = torch.stack([sentence.mean(0) for sentence in features])
    return torch.cat([maxima, F.gelu(F.linear(means, head["sentence.weight"], head["sentence.bias"]))], -1)


def compute_logits(head: Mapping[str, torch.Tensor], pooled: torch.Tensor) -> torch.Tensor:
    """Map the maximum of a question's pooled sentences, [..., pooled_size], to logits over `CLASSES`."""
    hidden = F.gelu(F.linear(pooled, head["hidden.weight"], head["hidden.bias"]))
    return F.linear(hidden, head["output.weight"], head["output.bias"])


def select_modalities(probabilities: Sequence[float], threshold: float = DROP_THRESHOLD) -> frozenset[str]:
    """Keep each modality whose marginal probability reaches `threshold`. Never empty for `threshold` <= 1/3."""
    return frozenset(
        modality
        for modality in MODALITIES
        if sum(p for p, subset in zip(probabilities, CLASSES, strict=True) if modality in subset) >= threshold
    )


def compute_probe(encoder: SentenceEncoder) -> torch.Tensor:
    """Return the mean features of a fixed sentence, which identify the tokenizer and the encoder's weights."""
    return encoder.encode(encoder.tokenize([_PROBE_TEXT]))[0].mean(0)


@cache
def load_router() -> tuple[SentenceEncoder, dict[str, torch.Tensor]]:
    """Load the encoder and the head, and check that the head was trained on this encoder."""
    with safe_open(HEAD_PATH, "pt") as file:
        if (version := file.metadata()["format_version"]) != FORMAT_VERSION:
            raise OmnisteerError(
                f"{HEAD_PATH} has format_version {version}, not {FORMAT_VERSION}. Reinstall omnisteer."
            )
        head = {name: tensor.float() for name, tensor in file.get_tensors().items()}
    try:
        encoder = SentenceEncoder.download()
    except Exception as error:  # The Hub client, safetensors and tokenizers share no narrower exception type.
        raise OmnisteerError(f"Cannot load the router's encoder, {ENCODER_ID}: {error}\n{_FOCUS_HINT}") from error
    if not torch.allclose(compute_probe(encoder), head["probe"], atol=0.02):
        raise OmnisteerError(f"{ENCODER_ID} differs from the encoder that the router was trained on. {_FOCUS_HINT}")
    return encoder, head
