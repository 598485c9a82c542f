"""Tiny checkpoints with the traits of the published ones that the plain fixtures lack.

- Qwen-Omni: the top class, which speaks by default. Its generation config has no `eos_token_id`, and neither has the
  config of Qwen3's thinker.
- Gemma 4: the processor samples 32 frames and takes 30 s of audio, and the template prints a system message's
  content as it is, so that a list of parts appears as its repr.
- All: a small context, and a generation config with sampling and a repetition penalty.
"""

import json

import torch
from peft import LoraConfig, get_peft_model
from transformers import GenerationConfig

from tests.tiny.models import TOP_CLASSES, build_uncached

PUBLISHED = (*TOP_CLASSES, "gemma4")
CONTEXT_LENGTH = 4096
SAMPLING = {"do_sample": True, "top_k": 20, "repetition_penalty": 1.05}
_GEMMA4_SYSTEM_TURN = (
    r"{% if enable_thinking or messages[0].role == 'system' %}{{ '<|turn>system\n' }}"
    r"{% if enable_thinking %}{{ 'Think.\n' }}{% endif %}"
    "{% if messages[0].role == 'system' %}{{ messages[0].content | trim }}{% endif %}"
    r"{{ '<turn|>\n' }}{% endif %}"
    "{% for message in messages if not (message.role == 'system' and message is sameas messages[0]) %}"
)


def build_published(family, context_length=CONTEXT_LENGTH):
    """A new `Tiny` of a family in PUBLISHED. Its `save` writes the checkpoint."""
    tiny = build_uncached(family)
    model, processor = tiny.model, tiny.processor
    text_model = getattr(model, "thinker", model)
    text_config = text_model.config.get_text_config()
    text_config.max_position_embeddings = context_length
    if family == "gemma4":
        processor.video_processor.do_sample_frames, processor.video_processor.num_frames = True, 32
        processor.audio_seq_length = 30_000 // processor.audio_ms_per_token
        processor.chat_template = processor.chat_template.replace("{% for message in messages %}", _GEMMA4_SYSTEM_TURN)
        model.generation_config.update(**SAMPLING)
    else:
        model.generation_config = GenerationConfig(talker_max_new_tokens=4096, **SAMPLING)
        text_model.generation_config = GenerationConfig()
        text_config.eos_token_id = text_config.pad_token_id = None
        if family == "qwen2_5_omni_top":
            text_model.config.eos_token_id = tiny.tokenizer.eos_token_id
    return tiny


def save_published(family, directory, *, speakers=True, context_length=CONTEXT_LENGTH):
    """With `speakers=False`, Qwen2.5-Omni lacks spk_dict.pt, as after fine-tuning."""
    build_published(family, context_length).save(directory)
    if not speakers:
        (directory / "spk_dict.pt").unlink()
    return directory


def save_lora(model, directory, target_modules, *, base=None, seed=0):
    """Add a random LoRA to `model` and save it alone. Returns the PEFT model."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        peft_model = get_peft_model(model, LoraConfig(r=2, target_modules=target_modules, init_lora_weights=False))
    peft_model.save_pretrained(directory, save_embedding_layers=False)
    path = directory / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": base and str(base)}))
    return peft_model.eval()
