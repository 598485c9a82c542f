"""Train the router's head on scripts/router_data, and write it to omnisteer/assets/router.

    python scripts/train_router.py

A model wrote and labelled the data. In questions.tsv, a label lists the modalities that the question needs. In
affixes.tsv, it gives the role of a sentence that does not change a question's label. In templates.tsv, it says
whether a question needs the modality of the phrase from phrases.tsv that fills its slot (single), the other two
(ignore) or all three. Training is seeded.
"""

import csv
import random
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import batched, chain
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from omnisteer.methods import router
from omnisteer.methods.router_encoder import ENCODER_ID, SentenceEncoder

DATA_DIRECTORY = Path(__file__).parent / "router_data"
WIDTH = 192
EPOCH_COUNT = 12
BATCH_SIZE = 96

type Example = tuple[list[str], frozenset[str]]  # A question's sentences, and the modalities that it needs.
type Features = Mapping[str, torch.Tensor]  # Each sentence's token features.


def read_rows(name: str) -> list[dict[str, str]]:
    with (DATA_DIRECTORY / name).open(encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))


def build_example(text: str, label: str) -> Example:
    return router.split_sentences(text), router.ALL_MODALITIES if label == "all" else frozenset(label.split("+"))


def encode_sentences(encoder: SentenceEncoder, sentences: Iterable[str]) -> Features:
    features = {}
    for batch in batched(sorted(set(sentences)), 16, strict=False):
        features.update(zip(batch, encoder.encode(encoder.tokenize(batch)), strict=True))
    return features


def expand_templates() -> list[tuple[str, str]]:
    """Fill a few templates with each phrase, and return the questions with their labels."""
    phrases, templates = read_rows("phrases.tsv"), read_rows("templates.tsv")
    questions = []
    for phrase in phrases:
        modality, slot = phrase["label"], phrase["slot"]
        labels = {"single": modality, "ignore": "+".join(router.ALL_MODALITIES - {modality}), "all": "all"}
        others = [row["text"] for row in phrases if row["slot"] == slot and row["label"] != modality]
        candidates = [
            row for row in templates if row["language"] == phrase["language"] and f"{{{slot}}}" in row["text"]
        ]
        for template in random.sample(candidates, (len(candidates) + 1) // 2):
            text = template["text"].format(**{slot: phrase["text"]}, other=random.choice(others))
            questions.append((text[0].upper() + text[1:], labels[template["label"]]))
    return questions


def remove_formatting(sentence: str) -> str:
    """Return `sentence` as it is often typed: in lower case, without its opening and closing punctuation."""
    return sentence.lower().strip("¿¡?.!。？！؟। ")


def load_data() -> tuple[list[Example], dict[str, list[str]]]:
    """Return the training examples, and the affixes by role."""
    random.seed(0)
    generated = [build_example(*question) for question in expand_templates()]
    examples = [build_example(row["text"], row["label"]) for row in read_rows("questions.tsv")]
    unformatted = [([*map(remove_formatting, sentences)], label) for sentences, label in examples]
    affixes = defaultdict(list)
    for row in read_rows("affixes.tsv"):
        affixes[row["label"]] += router.split_sentences(row["text"])
    return generated + examples + unformatted, affixes


def augment_example(example: Example, examples: Sequence[Example], affixes: Mapping[str, list[str]]) -> Example:
    """Randomly add a second question and affixes. The head ignores the order of sentences."""
    sentences, label = list(example[0]), example[1]
    if sentences[-1].endswith((".", "。")) and random.random() < 0.3:
        sentences.append(random.choice(affixes["followup"]))
    if len(label) == 1 and random.random() < 0.06:
        sentences.append(random.choice(affixes["remark"]))
    if len(label) == 1 and random.random() < 0.15:
        other_sentences, other_label = random.choice(examples)
        if other_label != router.ALL_MODALITIES:
            sentences += other_sentences
            label = label if label <= other_label else router.ALL_MODALITIES
    for role in ("preamble", "instruction"):
        if random.random() < 0.2:
            sentences += random.sample(affixes[role], random.choice((1, 1, 2, 3)))
    return sentences, label


def train_head(
    examples: Sequence[Example], affixes: Mapping[str, list[str]], features: Features
) -> dict[str, torch.Tensor]:
    random.seed(0)
    torch.manual_seed(0)
    std, mean = torch.std_mean(torch.cat(list(features.values())), 0)
    standardized = {sentence: (tokens - mean) / std for sentence, tokens in features.items()}
    shapes = {
        "token": (len(mean), WIDTH),
        "sentence": (len(mean), WIDTH),
        "hidden": (2 * WIDTH, WIDTH),
        "output": (WIDTH, len(router.CLASSES)),
    }
    head = dict(torch.nn.ModuleDict({key: torch.nn.Linear(*shape) for key, shape in shapes.items()}).named_parameters())
    optimizer = torch.optim.AdamW(head.values(), weight_decay=0.1, fused=True)
    step_count = EPOCH_COUNT * (len(examples) // BATCH_SIZE + 1)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, step_count, pct_start=0.1)
    for _ in range(EPOCH_COUNT):
        for batch in batched(random.sample(examples, len(examples)), BATCH_SIZE, strict=False):
            questions, labels = zip(*(augment_example(example, examples, affixes) for example in batch), strict=True)
            masks = F.dropout(torch.ones(sum(map(len, questions)), len(mean)), 0.3)  # One mask for each sentence.
            inputs = [standardized[text] * mask for text, mask in zip(chain(*questions), masks, strict=True)]
            lengths = torch.tensor([len(question) for question in questions])
            pooled = torch.segment_reduce(router.pool_sentences(head, inputs), "max", lengths=lengths)
            targets = torch.tensor([router.CLASSES.index(label) for label in labels])
            logits = router.compute_logits(head, F.dropout(pooled, 0.2))
            F.cross_entropy(logits, targets, label_smoothing=0.02).backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    weights = {name: parameter.detach() for name, parameter in head.items()}
    for name in ("token", "sentence"):  # Fold the standardization into the input layers.
        weights[f"{name}.weight"] /= std
        weights[f"{name}.bias"] -= weights[f"{name}.weight"] @ mean
    return weights


def main() -> None:
    examples, affixes = load_data()
    encoder = SentenceEncoder.download()
    features = encode_sentences(encoder, chain(*(sentences for sentences, _ in examples), *affixes.values()))
    save_head(train_head(examples, affixes, features), encoder)


def save_head(head: Mapping[str, torch.Tensor], encoder: SentenceEncoder) -> None:
    tensors = {name: tensor.half() for name, tensor in head.items()} | {"probe": router.compute_probe(encoder)}
    save_file(tensors, router.HEAD_PATH, {"format_version": router.FORMAT_VERSION, "encoder": ENCODER_ID})


if __name__ == "__main__":
    main()
