"""Gives a family's model weights under which every part of a prompt moves the logits."""

import copy
import functools
from dataclasses import dataclass
from typing import Any

import torch

from tests.tiny import families
from tests.tiny.content import QUESTION, make_audio, make_evidence, make_image, make_user_turn

LISTED = (
    "qwen2_5_omni",
    "qwen3_omni_moe",
    "gemma3n",
    "gemma4",
    "gemma4_unified",
    "phi4_multimodal",
    "nemotron_h_omni",
    "inkling",
)
UNLISTED = ("apertus1p5", "dots3_note", "muse_spark", "qwen2_audio", "qwen2_5_vl", "smolvlm")
FAMILIES = LISTED + UNLISTED  # Qwen's are the thinkers.
TOP_CLASSES = ("qwen2_5_omni_top", "qwen3_omni_moe_top")
_LOGIT_STD = 2.0  # Of the logits: wide enough that a plausibility mask keeps some tokens and drops others.


@dataclass
class Tiny:
    family: str
    model: Any
    processor: Any

    @property
    def tokenizer(self):
        return self.processor.tokenizer

    @property
    def kinds(self):
        """The types of part that the model takes, besides text."""
        processor_attributes = {
            "image": ["image_processor"],
            "video": ["video_processor"],
            "audio": ["feature_extractor", "audio_processor"],
        }
        return {
            media_type
            for media_type, names in processor_attributes.items()
            if any(hasattr(self.processor, name) for name in names)
        }

    def conversation(self, seed=0):
        """An image, audio and text evidence, as far as the model takes them, and then the question."""
        media = [part for part in (make_image(seed), make_audio(seed)) if part["type"] in self.kinds]
        return make_user_turn(*media, make_evidence(seed), QUESTION)

    def encode(self, conversations, **options):
        """The ordinary processor's output for a conversation or a list of them. All text counts as the question."""
        return self.processor.apply_chat_template(
            copy.deepcopy(conversations),  # The processor edits what it is given.
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs={"padding": True, **options},
        )

    def save(self, directory):
        """Write a checkpoint and return `directory`."""
        self.model.save_pretrained(directory)
        self.tokenizer.backend_tokenizer.no_padding()  # Or the last call's padding is saved as the default.
        self.processor.save_pretrained(directory)
        if hasattr(self.model, "speaker_map"):
            torch.save(self.model.speaker_map, directory / "spk_dict.pt")
        return directory


@functools.cache
def build(family, seed=0):
    """A model that tests share, so leave it as you found it."""
    return build_uncached(family, seed)


@torch.no_grad()
def build_uncached(family, seed=0):
    """A model of your own, to cast, offload or train."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model, processor = getattr(families, f"build_{family}")()
        tiny = Tiny(family, model.eval(), processor)
        text_model = getattr(model, "thinker", model)
        torch.manual_seed(seed)
        _randomize_weights(text_model)
        _scale_head(text_model, tiny.tokenizer)
        for name, weight in model.named_parameters():
            if name.startswith("talker.") and ".mlp." in name:  # The library leaves Qwen3's experts uninitialised.
                weight.normal_(0, 0.02)
    for owner in (model, text_model):
        owner.generation_config.pad_token_id = tiny.tokenizer.pad_token_id
        owner.generation_config.eos_token_id = tiny.tokenizer.eos_token_id
    return tiny


def get_head(model):
    return next(module for name, module in model.named_modules() if name.rpartition(".")[2] == "lm_head")


def build_subspaces(hidden=families.HIDDEN, rank=12, seed=0):
    """Hand-built subspaces, which need no calibration."""
    import omnisteer

    bases = torch.linalg.qr(torch.randn(3, hidden, rank, generator=torch.Generator().manual_seed(seed))).Q
    return omnisteer.Subspaces(vision=bases[0], audio=bases[1], text=bases[2])


def _randomize_weights(model):
    """The library's initial weights are so small that nothing but the last token reaches the logits."""
    for module in model.modules():
        is_convolution = isinstance(module, torch.nn.modules.conv._ConvNd)
        for weight in module.parameters(recurse=False):
            if weight.ndim >= 2:
                fan_in = weight[0].numel() if is_convolution else weight.shape[-1]
                weight.copy_(torch.randn_like(weight) / fan_in**0.5)
    for attention in model.modules():
        # With normalised queries the scale is the family's own: too sharp for fp32 in Gemma, and flat in Inkling.
        gain = getattr(getattr(attention, "q_norm", None), "weight", None)
        if gain is not None and hasattr(attention, "scaling"):
            gain *= 1.5 / attention.scaling / len(gain) ** 0.5


def _scale_head(model, tokenizer):
    head, table = get_head(model).weight, model.get_input_embeddings().weight
    if head is table:
        # A tied head would only repeat the last token.
        final_gain = model.get_decoder().norm.weight
        final_gain *= _LOGIT_STD * torch.where(torch.rand_like(final_gain) < 0.5, -1, 1)
    else:
        config = model.config.get_text_config()
        table *= families.HIDDEN**0.5
        head *= _LOGIT_STD * getattr(config, "logits_mup_width_multiplier", 1) / getattr(config, "output_multiplier", 1)
    head[tokenizer.pad_token_id :] /= 16  # So that greedy replies hold no special token, and never end early.
