"""Optimized baselines: one forward pass per branch, and a sequential loop over samples.

They use a method's formula, so they generate the same tokens, but no part of the engine.
"""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import CompileConfig, DynamicCache, StaticCache

import omnisteer
from omnisteer.bench.batches import get_omissions
from omnisteer.bench.prompts import build_conversation
from omnisteer.bench.samples import Sample
from omnisteer.diagnostics.sensitivity import OMISSIONS
from omnisteer.inputs.chat import MODALITY_OF
from omnisteer.methods import Branch, Method, Step
from omnisteer.methods.plausibility import mask_implausible

Job = tuple[Any, int, list[set[str]]]  # A conversation, its max_new_tokens and its omissions.


def get_modalities(part: dict[str, Any]) -> set[str]:
    if part["type"] == "text":
        return {"text"} if part.get("evidence") else set()
    return {MODALITY_OF[part["type"]], *(["audio"] if part.get("soundtrack") else [])}


def ablate_part(part: dict[str, Any], keep: frozenset[str]) -> list[dict[str, Any]]:
    """What remains of `part` with only the modalities in `keep`. A soundtrack is that of the video's own file."""
    if get_modalities(part) <= keep:
        return [part]
    if not get_modalities(part) & keep:
        return []
    return [part | {"soundtrack": False} if "vision" in keep else {"type": "audio", "audio": part["video"]}]


def ablate_conversation(conversation: Any, branch: Branch) -> Any:
    """The single-turn conversation without the modalities that `branch` omits."""
    (turn,) = conversation
    *parts, question = [ablated for part in turn["content"] for ablated in ablate_part(part, branch.keep)]
    if branch.ask:
        question = {"type": "text", "text": f"{question['text']}\n{branch.ask}"}
    return [{**turn, "content": [*parts, question]}]


class MultiPass:
    """A forward pass for each branch and token, each with its own cache. With one side branch, this is two-pass.

    The branches' inputs are built in advance, an image is encoded once, and the loop has none of generate()'s overhead.
    """

    def __init__(self, model: Any, processor: Any, method: Method, conversations: Any, compiled: bool = False) -> None:
        self.model, self.method, self.compiled = model, method, compiled
        self.present = frozenset().union(*map(get_modalities, conversations[0][0]["content"]))
        self.is_steered = method.applies(self.present)
        self.branches = list(dict.fromkeys([Branch(self.present), *(method.branches(self.present) * self.is_steered)]))
        self.queries = method.queries(self.present) * self.is_steered
        self.focus = method.focus(conversations[0][0]["content"][-1]["text"], self.present)
        self.inputs = {
            branch: omnisteer.prepare(processor, [ablate_conversation(row, branch) for row in conversations]).to(
                model.device, dtype=model.dtype
            )
            for branch in [*self.branches, *(query.branch for query in self.queries)]
        }
        tokenizer = processor.tokenizer
        space = " " * tokenizer.decode(self.inputs[self.branches[0]]["input_ids"][0, -1]).endswith(":")
        self.words = {
            query: [tokenizer.encode(space + word, add_special_tokens=False)[0] for word in query.words]
            for query in self.queries
        }
        self.call = model.get_compiled_call(CompileConfig()) if compiled else model
        self.static_caches: dict[Branch, StaticCache] = {}

    @torch.no_grad()
    def generate(self, new_tokens: int, stop: int | None = None) -> torch.Tensor:
        """Greedy. With `stop` it ends at that token; without, the end token is banned, as by min_new_tokens."""
        self.encoded: dict[str, Any] = {}
        answers = {
            query: self._prefill(query.branch, None)[0].log_softmax(-1)[..., words]
            for query, words in self.words.items()
        }
        logits, states = {}, {}
        for branch in self.branches:
            logits[branch], states[branch] = self._prefill(branch, self._build_cache(branch, new_tokens))
        tokens = []
        while True:
            step = Step(self.present, logits, answers, self.focus)
            scores = self.method.combine(step) if self.is_steered else step.full
            self.first_logits = self.first_logits if tokens else scores[:, 0].clone()
            if stop is None and (end := self.model.generation_config.eos_token_id) is not None:
                scores[..., end] = -torch.inf
            if self.is_steered and (margin := self.method.margin(step)) is not None:
                scores = mask_implausible(scores, margin)
            tokens.append(scores.argmax(-1))
            if len(tokens) == new_tokens or (stop is not None and (tokens[-1] == stop).all()):
                return torch.cat(tokens, 1)
            for branch, state in states.items():
                state["position_ids"] = state["position_ids"][..., -1:] + 1
                if state["attention_mask"] is not None and not self.compiled:
                    state["attention_mask"] = torch.cat([state["attention_mask"], torch.ones_like(tokens[-1])], 1)
                logits[branch] = self.call(input_ids=tokens[-1], use_cache=True, **state).logits.to(
                    torch.float32, copy=True
                )

    def _build_cache(self, branch: Branch, new_tokens: int) -> Any:
        config = self.model.config.get_text_config()
        if not self.compiled:
            return DynamicCache(config=config)
        length = self.inputs[branch]["input_ids"].shape[1] + new_tokens
        cache = self.static_caches.setdefault(branch, StaticCache(config=config, max_cache_len=length))
        cache.reset()
        return cache

    def _prefill(self, branch: Branch, cache: Any) -> tuple[torch.Tensor, dict[str, Any]]:
        inputs = dict(self.inputs[branch])
        positions = self.model._prepare_position_ids_for_generation(inputs["input_ids"], dict(inputs))
        if "vision" in branch.keep:
            if not self.encoded:
                self.encoded = self.model._prepare_multimodal_encoder_kwargs_for_generation(dict(inputs))
            inputs = {name: value for name, value in inputs.items() if not name.startswith("pixel_values")}
            inputs["mm_encoder_outputs"] = dict(self.encoded["mm_encoder_outputs"])
        if self.model._supports_logits_to_keep():
            inputs["logits_to_keep"] = 1
        mask = None if inputs["attention_mask"].all() else inputs["attention_mask"]
        logits = self.model(**inputs, position_ids=positions, cache=cache, use_cache=cache is not None).logits
        return logits[:, -1:].float(), {"cache": cache, "position_ids": positions, "attention_mask": mask}


def build_jobs(samples: Sequence[Sample], max_new_tokens: int) -> list[Job]:
    return [
        (build_conversation(sample), max_new_tokens, [set(OMISSIONS[name]) for name in get_omissions(sample)])
        for sample in samples
    ]


def run_sequential_loop(
    model: Any, processor: Any, methods: dict[str, Method], jobs: list[Job]
) -> dict[str, list[str]]:
    """The benchmark as a loop of plain calls.

    The reply's first logits serve as CMS's full input, so each mode costs one call, and one more for each omission.
    """
    replies: dict[str, list[str]] = {name: [] for name in methods}
    end = processor.tokenizer.eos_token_id
    for conversation, new_tokens, omissions in jobs:
        for name, method in methods.items():
            for omitted in [set(), *omissions]:
                ablated = ablate_conversation(conversation, Branch(frozenset({"vision", "audio", "text"} - omitted)))
                passes = MultiPass(model, processor, method, [ablated])

                def steer_hidden_states(_: Any, arguments: Any, passes: MultiPass = passes) -> Any:
                    return passes.method.steer_hidden(arguments[0], passes.present) if passes.is_steered else None

                with model.lm_head.register_forward_pre_hook(steer_hidden_states):
                    tokens = passes.generate(1 if omitted else new_tokens, stop=end)
                if not omitted:
                    replies[name].append(processor.tokenizer.decode(tokens[0], skip_special_tokens=True).strip())
    return replies
