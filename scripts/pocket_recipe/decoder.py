"""Teaches the decoder, through a low-rank update, to answer with a label or a letter.

Every prompt has one input, or several that agree. None has a conflict or two labels, so which input wins a
conflict is not taught.
"""

import random
from dataclasses import dataclass, replace
from string import ascii_uppercase
from typing import Any

import torch
from rich.progress import Progress
from torch import nn
from transformers.modeling_outputs import BaseModelOutputWithPooling

from omnisteer.bench.prompts import format_question
from omnisteer.bench.samples import Sample
from omnisteer.models.pocket.modeling import PocketForConditionalGeneration
from omnisteer.models.pocket.processing import PocketProcessor
from pocket_recipe.labels import LONG_QUESTIONS, short_question, training_statement

_RANK, _BATCH, _RATE = 8, 12, 2e-3
_MICRO_BATCH = 4  # Prompts of like length go together, which saves padding.
_LONG_REPLIES, _LONG_TOKENS = 48, 24
_MODALITIES = ("image", "audio", "text")


@dataclass(frozen=True)
class Lesson:
    """What there is to show of one label."""

    domain: str
    label: str
    images: dict[str, torch.Tensor]  # By form, [n, tokens, hidden].
    word: torch.Tensor  # What the projector aims at for its sounds.


@dataclass(frozen=True)
class _Example:
    prompt: list[int]
    reply: list[int]
    image: torch.Tensor | None
    audio: torch.Tensor | None


class _LowRank(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.randn(_RANK, layer.in_features) / layer.in_features**0.5)
        self.up = nn.Parameter(torch.zeros(layer.out_features, _RANK))
        self.hook = layer.register_forward_hook(self._add)

    def _add(self, layer: nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
        return output + (inputs[0] @ self.down.to(output).T) @ self.up.to(output).T


class _Teacher:
    def __init__(self, model: PocketForConditionalGeneration, processor: PocketProcessor, lessons: list[Lesson]):
        self.model, self.processor, self.lessons, self.rng = model, processor, lessons, random.Random(0)
        # The features are ready-made, so the processor is asked only once how it spells out each placeholder.
        probe = processor(
            text=processor.image_token + processor.audio_token,
            images=torch.zeros(3, 8, 8),
            audio=torch.zeros(8).numpy(),
            return_text_replacement_offsets=True,
        )
        self.spelled = {span["text"]: span["replacement"] for span in probe["text_replacement_offsets"][0]}

    def short_example(self) -> _Example:
        rng, (lesson, modalities) = self.rng, self._draw()
        question, answer = short_question(lesson.domain, modalities, rng), lesson.label
        if rng.random() < 0.5:
            others = [other for other in self.lessons if other.label != lesson.label]
            alike = [other for other in others if other.domain == lesson.domain]
            options = [
                other.label for other in rng.sample(alike if len(alike) > 3 else others, rng.choice((1, 2, 3, 3, 4)))
            ]
            place = rng.randint(0, len(options))
            options.insert(place, lesson.label)
            question = format_question(Sample("", "", (), question, "", options=tuple(options)))
            answer = ascii_uppercase[place]
        elif rng.random() < 0.75:
            question += rng.choice((" Answer with one word.", " Answer with one word.", " Answer in one word."))
        tokenizer = self.processor.tokenizer
        return self._example(lesson, modalities, question, [*tokenizer.encode(f" {answer}"), tokenizer.eos_token_id])

    @torch.no_grad()
    def long_examples(self) -> list[_Example]:
        """The untouched decoder's own longer replies. Rehearsing them keeps it from answering everything in a word."""
        examples = [self._example(*self._draw(), self.rng.choice(LONG_QUESTIONS), []) for _ in range(_LONG_REPLIES)]
        inputs = self.batch(examples)
        replies = self.model.generate(**inputs, max_new_tokens=_LONG_TOKENS, min_new_tokens=_LONG_TOKENS)
        return [replace(e, reply=r) for e, r in zip(examples, replies[:, -_LONG_TOKENS:].tolist(), strict=True)]

    def batch(self, examples: list[_Example]) -> dict[str, Any]:
        inputs = self.processor.tokenizer.pad(
            {"input_ids": [e.prompt + e.reply for e in examples]}, return_tensors="pt"
        )
        encoded = {}
        for modality in ("image", "audio"):
            if features := [found for e in examples if (found := getattr(e, modality)) is not None]:
                encoded[modality] = BaseModelOutputWithPooling(pooler_output=torch.stack(features))
        return {**inputs, "mm_encoder_outputs": encoded}

    def loss(self, examples: list[_Example]) -> torch.Tensor:
        """The sum over examples. A short reply weighs in full, and a long one as much as one token."""
        longest = max(len(example.reply) for example in examples)
        logits = self.model(**self.batch(examples), logits_to_keep=longest + 1, use_cache=False).logits.float()
        return sum(
            nn.functional.cross_entropy(
                row[-len(e.reply) - 1 : -1],
                torch.tensor(e.reply),
                reduction="mean" if len(e.reply) == _LONG_TOKENS else "sum",
            )
            for row, e in zip(logits, examples, strict=True)
        )

    def _draw(self) -> tuple[Lesson, list[str]]:
        """A label and the modalities that show it, in any order. Each modality comes up equally often."""
        count = self.rng.choices((1, 2, 3), (75, 15, 10))[0]
        return self.rng.choice(self.lessons), self.rng.sample(_MODALITIES, count)

    def _example(self, lesson: Lesson, modalities: list[str], question: str, reply: list[int]) -> _Example:
        image = audio = None
        if "image" in modalities:
            image = self.rng.choice(lesson.images[self.rng.choice(sorted(lesson.images))])
        if "audio" in modalities:  # The projector lands near the word, not on it.
            audio = lesson.word + torch.randn_like(lesson.word) * lesson.word.std() * self.rng.uniform(0, 0.4)
        statement = training_statement(lesson.label, lesson.domain, self.rng)
        parts = [{"type": "text", "text": statement} if kind == "text" else {"type": kind} for kind in modalities]
        turn = {"role": "user", "content": [*parts, {"type": "text", "text": question}]}
        text = self.processor.apply_chat_template([turn], add_generation_prompt=True)
        for token, spelled in self.spelled.items():
            text = text.replace(token, spelled)
        return _Example(self.processor.tokenizer.encode(text), reply, image, audio)


def train_decoder(
    model: PocketForConditionalGeneration, processor: PocketProcessor, lessons: list[Lesson], steps: int
) -> dict[str, torch.Tensor]:
    """Return NAME.up and NAME.down for each query and value projection. The model's weights stay as they are."""
    torch.manual_seed(0)
    teacher = _Teacher(model, processor, lessons)
    rehearsed = teacher.long_examples()
    model.get_decoder().set_attn_implementation("eager")  # On a CPU, its backward pass is the faster.
    updates = {
        name: _LowRank(layer)
        for name, layer in model.named_modules()
        if "language_model" in name and name.endswith(("q_proj", "v_proj"))
    }
    weights = {f"{name}.{half}": p for name, update in updates.items() for half, p in update.named_parameters()}
    optimizer = torch.optim.AdamW(weights.values(), _RATE, betas=(0.9, 0.98), weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 8, 1 - step / steps))
    with Progress() as progress:
        total = 0.0
        for step in progress.track(range(1, steps + 1), description="Training the decoder"):
            examples = [teacher.rng.choice(rehearsed), *(teacher.short_example() for _ in range(_BATCH - 1))]
            examples.sort(key=lambda example: len(example.prompt + example.reply))
            for start in range(0, _BATCH, _MICRO_BATCH):
                loss = teacher.loss(examples[start : start + _MICRO_BATCH]) / _BATCH
                loss.backward()
                total += loss.item()
            nn.utils.clip_grad_norm_(weights.values(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            if step % 10 == 0:
                progress.log(f"step {step}: loss {total / 10:.3f}")
                total = 0.0
    for update in updates.values():
        update.hook.remove()
    return {name: weight.detach() for name, weight in weights.items()}
