"""What steering must give, worked out with the plain model on conversations that really lack a part.

The oracle takes only MAD's question and VCD's noise from omnisteer. Each formula is written out again, and each branch
is one uncached forward pass over the ordinary processor's output.
"""

from collections import Counter

import torch
from scipy.spatial.distance import jensenshannon
from transformers import BatchFeature, GenerationMixin, LlamaConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

import omnisteer
from omnisteer.methods import mad
from omnisteer.methods.vcd import add_noise
from tests.tiny import build_subspaces, make_text
from tests.tiny.models import get_head

TOLERANCE = 1e-3
STEPS = 5
SCORED = {"max_new_tokens": STEPS, "return_dict_in_generate": True, "output_scores": True}
ROUTES = ("wrapper", "processor")
_EVERYTHING = frozenset({"vision", "audio", "text"})
_MEDIA = {"image": "vision", "video": "vision", "audio": "audio"}
_DEFAULT_BETA = {"balanced": 0.1, "contrastive": 0.1, "vcd": 0.1}


def _get_modality(part):
    return "text" if part.get("evidence") else _MEDIA.get(part["type"])


def _map_parts(conversation, change):
    """Replace each part by the list of parts that `change` gives for it."""
    return [turn | {"content": [new for part in turn["content"] for new in change(part)]} for turn in conversation]


def _drop_key(part, key):
    return {name: value for name, value in part.items() if name != key}


def remove_evidence_marks(conversation):
    """The conversation as the ordinary processor sees it, in which all text is the question."""
    return _map_parts(conversation, lambda part: [_drop_key(part, "evidence")])


def select_modalities(conversation, modalities):
    """The conversation with the other modalities' parts left out. A video's `sound` counts as audio."""

    def select_part(part):
        if "sound" in part and not {"vision", "audio"} <= modalities:
            both = [_drop_key(part, "sound"), {"type": "audio", "audio": part["sound"]}]
            return [half for half in both if _get_modality(half) in modalities]
        return [part] if _get_modality(part) in {None, *modalities} else []

    return _map_parts(conversation, select_part)


def encode(tiny, conversation, **options):
    """The ordinary processor's output. Qwen interleaves a video with its `sound`; elsewhere the clip follows it."""
    sounding = [part for turn in conversation for part in turn["content"] if "sound" in part]
    if sounding and hasattr(tiny.processor, "_resolve_audio_from_video"):
        (part,) = sounding
        prompt = tiny.processor.apply_chat_template(conversation, add_generation_prompt=True)
        media = {"videos": [part["video"]], "audio": [part["sound"]], "audio_from_video_indices": [0]}
        inputs = tiny.processor(text=prompt, load_audio_from_video=True, return_tensors="pt", **media, **options)
        return BatchFeature({**inputs, "use_audio_in_video": True})

    def split(part):
        return [_drop_key(part, "sound"), {"type": "audio", "audio": part["sound"]}] if "sound" in part else [part]

    return tiny.encode(_map_parts(conversation, split), **options)


def append_tokens(inputs, tokens):
    """One row of inputs with text tokens after it."""
    prompt, tail = inputs["input_ids"], torch.tensor([tokens], dtype=torch.long)
    tails = {name: torch.zeros_like(tail) for name in inputs if name.endswith("token_type_ids")}
    tails |= {"input_ids": tail, "attention_mask": torch.ones_like(tail)}
    return {**inputs, **{name: torch.cat([inputs[name], end.to(prompt)], 1) for name, end in tails.items()}}


class Oracle:
    """For one conversation. Every result is [len(reply), vocabulary]: the step before each token of the reply."""

    def __init__(self, tiny, conversation, **processor_options):
        self.tiny, self.conversation, self.processor_options = tiny, conversation, processor_options
        self.model = getattr(tiny.model, "thinker", tiny.model)
        parts = [part for turn in conversation for part in turn["content"]]
        self.present = {_get_modality(part) for part in parts} - {None} | {"audio" for part in parts if "sound" in part}
        self._inputs, self._plain = {}, {}

    def get_inputs(self, keep=_EVERYTHING):
        keep = frozenset(keep) & frozenset(self.present)
        if keep not in self._inputs:
            self._inputs[keep] = self._encode(select_modalities(self.conversation, keep))
        return self._inputs[keep]

    def _encode(self, conversation):
        return encode(self.tiny, conversation, **self.processor_options)

    @torch.no_grad()
    def _run(self, inputs, reply):
        return self.model(**append_tokens(inputs, reply[:-1]), use_cache=False).logits[0, -len(reply) :].float()

    def compute_plain(self, reply, keep=_EVERYTHING):
        key = tuple(reply), frozenset(keep) & frozenset(self.present)
        if key not in self._plain:
            self._plain[key] = self._run(self.get_inputs(keep), reply)
        return self._plain[key].clone()

    def compute_activated(self, reply, subspaces, change):
        """With `change(projections)` added to the head's input at each step. The projections come weakest first."""
        bases = [getattr(subspaces, name) for name in sorted(self.present | {"text"})]
        if len(bases) == 1:
            return self.compute_plain(reply)

        def add_projections(state):
            projections = sorted((basis @ (basis.T @ state.float()) for basis in bases), key=torch.norm)
            return (state + change(projections)).to(state)

        def steer(head, arguments):
            states = arguments[0].clone()
            states[0, -len(reply) :] = torch.stack([add_projections(state) for state in states[0, -len(reply) :]])
            return (states,)

        with get_head(self.model).register_forward_pre_hook(steer):
            return self._run(self.get_inputs(), reply)

    def compute_msa(self, reply, subspaces, lambda_=0.5, boosted=0, suppressed=-1):
        return self.compute_activated(reply, subspaces, lambda p: lambda_ * p[boosted] - (1 - lambda_) * p[suppressed])

    def compute_msa_reverse(self, reply, **options):
        return self.compute_msa(reply, boosted=-1, suppressed=0, **options)

    def compute_msa_equal(self, reply, subspaces, lambda_=0.5):
        return self.compute_activated(reply, subspaces, lambda p: lambda_ * sum(p) / len(p))

    def compute_contrastive(self, reply, alpha=0.5, anchor="audio"):
        if anchor not in self.present:
            return self.compute_plain(reply)
        return (1 + alpha) * self.compute_plain(reply, {anchor}) - alpha * self.compute_plain(reply)

    def compute_aad(self, reply, alpha=0.5):
        return (1 + alpha) * self.compute_plain(reply) - alpha * self.compute_plain(reply, _EVERYTHING - {"audio"})

    def compute_vcd(self, reply, alpha=1.0, noise=500):
        noised = {name: add_noise(x, noise) if "pixel_values" in name else x for name, x in self.get_inputs().items()}
        return (1 + alpha) * self.compute_plain(reply) - alpha * self._run(noised, reply)

    def compute_balanced(self, reply, focus, alpha=1.0, threshold=0):
        """The override, which a `threshold` of 0 always applies. Random weights give no decisive answer."""
        assert threshold == 0
        followed = {focus} if focus in self.present else self.present
        return (1 - alpha) * self.compute_plain(reply) + alpha * self.compute_plain(reply, followed)

    def compute_cad(self, reply, gamma=2.5, lambda_=1.0):
        if not {"vision", "audio"} <= self.present:
            return self.compute_mad(reply, gamma)
        r_a, r_v, r_av = self._compute_modality_needs().tolist()
        keeps = {"a": {"audio", "text"}, "v": {"vision", "text"}, "av": _EVERYTHING, "t": {"text"}}
        c = {"a": 1 - gamma * (r_av - r_a), "v": 1 - gamma * (r_av - r_v), "av": 2 + 2 * gamma * r_av}
        c["t"] = -gamma * (r_a + r_v)
        relevance = {"a": r_a + r_av, "v": r_v + r_av}
        p = {name: self.compute_plain([0], keeps[name])[0].double().softmax(-1) for name in ("a", "v", "av")}
        p_mix = sum(relevance[name] * p[name] for name in "av") / sum(relevance.values())
        gate = 1 - abs(relevance["a"] - relevance["v"]) / sum(relevance.values())
        conflict = gate * (jensenshannon(p["a"], p["v"], base=2) ** 2 + jensenshannon(p["av"], p_mix, base=2) ** 2) / 2
        ranked = {name: self._rank_words(p[name]) for name in p}
        top = {name: ranked[name][0][0] for name in p}
        q = {name: relevance[name] * (ranked[name][0][1] - ranked[name][1][1]) for name in "av"}
        unreliability = {
            (True, True, True): 0,
            (True, False, False): min(q.values()),
            (False, True, False): max(0, q["v"] - q["a"]),
            (False, False, True): max(0, q["a"] - q["v"]),
            (False, False, False): max(q.values()),
        }[top["a"] == top["v"], top["av"] == top["a"], top["av"] == top["v"]]
        if conflict > 0.05:
            amount = float(lambda_ * conflict * unreliability * c["av"])
            parts = {name: max(c[name], 0) for name in "av"} if max(c["a"], c["v"]) > 0 else {"a": 1, "v": 1}
            c |= {name: c[name] + amount * parts[name] / sum(parts.values()) for name in "av"}
            c["av"] -= amount
        return sum(c[name] * self.compute_plain(reply, keep) for name, keep in keeps.items())

    def _rank_words(self, probabilities):
        """(word, probability) in descending order, pooled over the spellings among the 32 likeliest tokens."""
        words = Counter()
        for token in probabilities.argsort(descending=True)[:32].tolist():
            words["".join(self.tiny.tokenizer.decode([token]).casefold().split())] += float(probabilities[token])
        return words.most_common()

    def compute_mad(self, reply, gamma=2.5):
        if not self.present - {"text"}:
            return self.compute_plain(reply)
        w_a, w_v, w_av = self._compute_modality_needs()
        both, seen, heard, read = (
            self.compute_plain(reply, {"text", *senses}) for senses in (["vision", "audio"], ["vision"], ["audio"], [])
        )
        return (
            (2 + 2 * gamma * w_av) * both
            + (1 - gamma * (w_av - w_v)) * seen
            + (1 - gamma * (w_av - w_a)) * heard
            - gamma * (w_v + w_a) * read
        )

    def _compute_modality_needs(self):
        """The model's own probabilities for `audio`, `video` and `both`, asked on a new line of the last turn."""
        *earlier, last = self.conversation
        *parts, final = last["content"]
        if final["type"] == "text" and not final.get("evidence"):
            parts.append(make_text(f"{final['text']}\n{mad.QUESTION}"))
        else:
            parts += [final, make_text(f"\n{mad.QUESTION}")]
        inputs = self._encode([*earlier, last | {"content": parts}])
        tokenizer = self.tiny.tokenizer
        space = " " if tokenizer.decode(inputs["input_ids"][0, -1]).endswith(":") else ""  # As in `Assistant: both`.
        words = [tokenizer.encode(space + word, add_special_tokens=False)[0] for word in ("audio", "video", "both")]
        return self._run(inputs, [0])[0, words].softmax(-1)

    def compute_logits(self, reply, mode, **options):
        """Before any mask. A token that the model itself never gives stays impossible."""
        logits = getattr(self, f"compute_{mode}")(reply, **_drop_key(options, "beta"))
        return logits.masked_fill(logits.isnan(), -torch.inf)

    def compute_scores(self, reply, mode, **options):
        """After the plausibility mask."""
        logits = self.compute_logits(reply, mode, **options)
        beta = options.get("beta", _DEFAULT_BETA.get(mode, 0))
        needs = {"contrastive": options.get("anchor", "audio"), "vcd": "vision"}.get(mode, options.get("focus"))
        if not beta or needs not in self.present or (mode == "balanced" and len(self.present) < 2):
            return logits
        judges = [_EVERYTHING, {needs}] if mode == "balanced" else [_EVERYTHING]
        probabilities = torch.stack([self.compute_plain(reply, keep).softmax(-1) for keep in judges])
        return logits.masked_fill((probabilities < beta * probabilities.amax(-1, keepdim=True)).all(0), -torch.inf)


class OracleModel(PreTrainedModel, GenerationMixin):
    """A model whose logits are the oracle's, so that transformers' own `generate` says what an option must give."""

    def __init__(self, oracles, prompt_length, mode, **options):
        plain = oracles[0].model
        super().__init__(LlamaConfig(vocab_size=oracles[0].compute_plain([0]).shape[-1], use_cache=False))
        self.anchor_for_device = torch.nn.Parameter(torch.zeros(()))
        self.oracles, self.prompt_length, self.mode, self.options = oracles, prompt_length, mode, options
        self.generation_config.pad_token_id = plain.generation_config.pad_token_id
        self.generation_config.eos_token_id = plain.generation_config.eos_token_id

    def forward(self, input_ids, attention_mask=None, **_):
        copies = len(input_ids) // len(self.oracles)
        replies = input_ids[:, self.prompt_length :].tolist()
        rows = [
            self.oracles[row // copies].compute_scores([*reply, 0], self.mode, **self.options)[-1:]
            for row, reply in enumerate(replies)
        ]
        return CausalLMOutput(logits=torch.stack(rows))


def get_mode_options(tiny, mode, **options):
    """Options that need no calibration, and an anchor or a focus that the model can take."""
    if mode.startswith("msa"):
        return {"subspaces": build_subspaces(get_head(tiny.model).in_features)} | options
    if mode == "balanced":
        return {"focus": "audio" if "audio" in tiny.kinds else "vision", "threshold": 0, "alpha": 0.65} | options
    if mode == "steering_vector":
        return {"direction": torch.linspace(-2, 2, get_head(tiny.model).in_features)} | options
    if mode == "contrastive" and "audio" not in tiny.kinds:
        return {"anchor": "vision"} | options
    return options


def generate(tiny, inputs, route, mode, options, **generate_kwargs):
    """Steer by either route, for five greedy steps unless `generate_kwargs` say otherwise."""
    generate_kwargs = SCORED | generate_kwargs
    if route == "wrapper":
        return omnisteer.wrap(tiny.model, mode, processor=tiny.processor, **options).generate(
            **inputs, **generate_kwargs
        )
    mitigate = omnisteer.BiasMitigationProcessor(tiny.model, inputs, mode=mode, processor=tiny.processor, **options)
    generate_kwargs["logits_processor"] = [mitigate, *generate_kwargs.get("logits_processor", ())]
    return tiny.model.generate(**inputs, **generate_kwargs)


def assert_same_distribution(got, expected, tolerance=TOLERANCE):
    """The same tokens are impossible, and the others' log-probabilities agree."""
    got, expected = (logits.float().log_softmax(-1).clamp(min=-1e4) for logits in (got, expected))
    torch.testing.assert_close(got, expected, atol=tolerance, rtol=0)


def get_reply(output, row=0):
    return output.sequences[row, -len(output.scores) :].tolist()


def assert_exact(output, oracle, mode, options, row=0, tolerance=TOLERANCE):
    """A row of a greedy `generate` has the oracle's scores at every step, and its logits where it reports them."""
    reply = get_reply(output, row)
    assert len(reply) > 1
    expected = oracle.compute_scores(reply, mode, **options)
    assert_same_distribution(torch.stack(output.scores)[:, row], expected, tolerance)
    if output.logits is not None:
        assert_same_distribution(
            torch.stack(output.logits)[:, row], oracle.compute_logits(reply, mode, **options), tolerance
        )
