"""The models that are timed, and prompts for them."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf
from PIL import Image

import omnisteer
from tests.media_files import write_video
from tests.tiny import families

SHAPES = ("qwen2.5-omni-7b", "qwen3-omni-30b-a3b", "gemma-4-e4b")
_QUESTION = "Describe what you see and what you hear, in as much detail as you can."
_VIDEO_QUESTIONS = ("What is seen?", "What is heard?", "Which comes first?", "Which is the loudest?", "Who moves?")


def build_model(name: str) -> tuple[Any, Any]:
    """ "pocket", a checkpoint, one of SHAPES with random weights on a GPU, or `tiny:FAMILY` from the tests."""
    if name.startswith("tiny:"):
        from tests.tiny import build_uncached

        tiny = build_uncached(name.removeprefix("tiny:"))
        return tiny.model.to("cuda" if torch.cuda.is_available() else "cpu"), tiny.processor
    if name not in SHAPES:
        return omnisteer.load(name)
    model_class, config, processor = build_real_config(name)
    with torch.device("cuda"):
        model = model_class._from_config(config, dtype=torch.bfloat16).eval()
    for parameter_name, weight in model.get_decoder().named_parameters():
        if ".mlp." in parameter_name:  # transformers leaves some experts and routers uninitialized.
            torch.nn.init.normal_(weight, std=0.02)
    model.generation_config.pad_token_id = processor.tokenizer.pad_token_id
    return model, processor


def build_real_config(name: str) -> tuple[Any, Any, Any]:
    """The published sizes, with the tokenizer of the tests, so that nothing is downloaded."""
    if name == "qwen2.5-omni-7b":  # The config's defaults are the 7B thinker's decoder and audio encoder.
        tiny_model, processor = families.build_qwen2_5_omni()
        processor.image_processor = hf.Qwen2VLImageProcessor()
        processor.video_processor = hf.Qwen2VLVideoProcessor()
        processor.feature_extractor = hf.WhisperFeatureExtractor(feature_size=128, chunk_length=300)
        rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
        sizes: dict[str, Any] = {
            "text_config": {"rope_parameters": rope, "tie_word_embeddings": False},
            "vision_config": {"hidden_size": 1280},
        }
    elif name == "qwen3-omni-30b-a3b":  # The config's defaults are the thinker's encoders.
        tiny_model, processor = families.build_qwen3_omni_moe()
        processor.image_processor = hf.Qwen2VLImageProcessor(patch_size=16)
        processor.video_processor = hf.Qwen2VLVideoProcessor(patch_size=16)
        processor.feature_extractor = hf.WhisperFeatureExtractor(feature_size=128)
        rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [24, 20, 20]}
        attention = {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "rope_parameters": rope}
        experts = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
        sizes = {
            "text_config": {"vocab_size": 152_064, "hidden_size": 2048, "num_hidden_layers": 48} | attention | experts,
            "vision_config": {"out_hidden_size": 2048},
            "audio_config": {"output_dim": 2048},
        }
    else:
        tiny_model, tiny_processor = families.build_gemma4()
        processor = hf.Gemma4Processor(
            hf.Gemma4AudioFeatureExtractor(),
            hf.Gemma4ImageProcessor(),
            tiny_processor.tokenizer,
            hf.Gemma4VideoProcessor(),
            chat_template=tiny_processor.chat_template,
        )
        widths = {"hidden_size": 2560, "intermediate_size": 10240, "num_key_value_heads": 2}
        depths = {"num_hidden_layers": 42, "num_kv_shared_layers": 18, "final_logit_softcapping": 30.0}
        sizes = {"text_config": widths | depths, "vision_config": {"use_clipped_linears": True}, "audio_config": {}}
    tokens = {
        key: value for key, value in tiny_model.config.to_dict().items() if "_token_i" in key and value is not None
    }
    return type(tiny_model), type(tiny_model.config)(**sizes, **tokens), processor


def build_conversation(processor: Any, seed: int, *, long: bool = False) -> list[dict[str, Any]]:
    """One image and 5 s of audio. With `long`, 60 s of audio and video, or of images if video is unsupported."""
    random = np.random.default_rng(seed)

    def build_frames(count: int, side: int) -> np.ndarray:
        return random.integers(0, 256, (count, side // 28, side // 28, 3), np.uint8).repeat(28, 1).repeat(28, 2)

    def build_audio(seconds: int) -> dict[str, Any]:
        return {"type": "audio", "audio": random.normal(0, 0.1, seconds * 16_000).astype(np.float32)}

    if not long:
        parts = [{"type": "image", "image": Image.fromarray(build_frames(1, 448)[0])}, build_audio(5)]
    elif hasattr(processor, "video_processor"):
        parts = [{"type": "video", "video": build_frames(120, 224)}, *(build_audio(10) for _ in range(6))]
    else:
        parts = [
            *({"type": "image", "image": Image.fromarray(frame)} for frame in build_frames(30, 224)),
            build_audio(60),
        ]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": _QUESTION}]}]


def write_video_questions(directory: Path, video_count: int, seconds: int) -> Path:
    """Write videos with sound, and return the path of a table with five multiple-choice questions on each."""
    rows = ["video,question,options,answer"]
    for index in range(video_count):
        write_video(directory / f"{index}.mp4", frames=10 * seconds + index, size=(224, 224))
        rows += [f"{index}.mp4,{question},dog|cat|cow|frog,A" for question in _VIDEO_QUESTIONS]
    (table := directory / "questions.csv").write_text("\n".join(rows))
    return table


def build_subspaces(model: Any) -> omnisteer.Subspaces:
    """Random subspaces, since their values do not affect the time."""
    hidden_size = model.config.get_text_config().hidden_size
    random = torch.randn(3, hidden_size, min(64, hidden_size // 4), generator=torch.Generator().manual_seed(0))
    return omnisteer.Subspaces(*torch.linalg.qr(random).Q)


def build_greedy_options(token_count: int) -> dict[str, Any]:
    return {"max_new_tokens": token_count, "min_new_tokens": token_count, "do_sample": False}
