"""One function a family, giving its real model class and its real processor at a small size.

Each keeps what makes its family hard: sliding windows shorter than a prompt, shared caches, recurrent layers, experts.
"""

import torch
import transformers as hf

from tests.tiny import chat
from tests.tiny.content import make_audio

HIDDEN = 64
_WINDOW = 24
_MIXED_LAYERS = ["sliding_attention", "full_attention"] * 2
_MROPE = {"rope_type": "default", "rope_theta": 10_000.0, "mrope_section": [2, 3, 3]}
_QWEN_SIZE = {"shortest_edge": 56 * 56, "longest_edge": 112 * 112}
_WHISPER = {"d_model": 32, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 32}


def _build_layer_config(hidden_size, layer_count, head_count, **overrides):
    sizes = {"hidden_size": hidden_size, "intermediate_size": 2 * hidden_size}
    return sizes | {"num_hidden_layers": layer_count, "num_attention_heads": head_count} | overrides


def _build_encoder_config(**overrides):
    return _build_layer_config(32, 1, 2) | overrides


def _get_token_ids(tokenizer, names):
    return {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in names.split()}


def _build_decoder_config(tokenizer, **overrides):
    vocabulary = {"vocab_size": len(tokenizer), **_get_token_ids(tokenizer, "pad bos eos")}
    return _build_layer_config(HIDDEN, 2, 4, num_key_value_heads=2) | vocabulary | overrides


def _build_chatml_tokenizer(*unnamed, **named):
    return chat.build_tokenizer("qwen", "<|im_end|>", "<|im_start|>", *unnamed, **named)


def _build_qwen_omni_processor(processor_class, patch, default_system):
    tokenizer = _build_chatml_tokenizer(
        audio_token="<|AUDIO|>",
        audio_bos_token="<|audio_bos|>",
        audio_eos_token="<|audio_eos|>",
        image_token="<|IMAGE|>",
        video_token="<|VIDEO|>",
        vision_bos_token="<|vision_bos|>",
        vision_eos_token="<|vision_eos|>",
    )
    template = chat.build_chatml_template(
        default_system,
        audio="<|audio_bos|><|AUDIO|><|audio_eos|>",
        image="<|vision_bos|><|IMAGE|><|vision_eos|>",
        video="<|vision_bos|><|VIDEO|><|vision_eos|>",
    )
    processor = processor_class(
        image_processor=hf.Qwen2VLImageProcessor(patch_size=patch, size=dict(_QWEN_SIZE)),
        video_processor=hf.Qwen2VLVideoProcessor(patch_size=patch, size=dict(_QWEN_SIZE)),
        feature_extractor=hf.WhisperFeatureExtractor(feature_size=128, chunk_length=10),
        tokenizer=tokenizer,
        chat_template=template,
    )
    return processor, tokenizer


def _get_qwen_omni_token_ids(tokenizer):
    return _get_token_ids(tokenizer, "image video audio") | {
        "vision_start_token_id": tokenizer.vision_bos_token_id,
        "audio_start_token_id": tokenizer.audio_bos_token_id,
        "audio_end_token_id": tokenizer.audio_eos_token_id,
    }


def _build_qwen_vision_config(**overrides):
    return {
        "depth": 2,
        "num_heads": 2,
        "hidden_size": 32,
        "intermediate_size": 32,
        "out_hidden_size": HIDDEN,
    } | overrides


def build_qwen2_5_omni():
    processor, tokenizer = _build_qwen_omni_processor(hf.Qwen2_5OmniProcessor, 14, default_system=True)
    config = hf.Qwen2_5OmniThinkerConfig(
        text_config=_build_decoder_config(tokenizer, rope_parameters=dict(_MROPE), tie_word_embeddings=False),
        vision_config=_build_qwen_vision_config(fullatt_block_indexes=[1]),
        audio_config=_WHISPER | {"output_dim": HIDDEN},
        **_get_qwen_omni_token_ids(tokenizer),
    )
    return hf.Qwen2_5OmniThinkerForConditionalGeneration(config), processor


def build_qwen2_5_omni_top():
    """With a talker and a vocoder, which give a real waveform of noise."""
    thinker, processor = build_qwen2_5_omni()
    tokenizer = processor.tokenizer
    spoken_text = {f"tts_text_{mark}_token_id": tokenizer.pad_token_id for mark in ("start", "end", "pad")}
    talker = _build_layer_config(HIDDEN, 1, 4, num_key_value_heads=2, head_dim=16, embedding_size=HIDDEN)
    diffusion = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 16, "emb_dim": 8}
    config = hf.Qwen2_5OmniConfig(
        thinker_config=thinker.config,
        talker_config=talker | spoken_text | _get_qwen_omni_token_ids(tokenizer) | {"rope_parameters": dict(_MROPE)},
        token2wav_config={
            "dit_config": diffusion | {"num_embeds": 8448, "enc_channels": [4, 4, 4, 4, 12]},
            "bigvgan_config": {
                "upsample_initial_channel": 8,
                "upsample_rates": [2, 2],
                "upsample_kernel_sizes": [4, 4],
            },
        },
    )
    model = hf.Qwen2_5OmniForConditionalGeneration(config)
    voice = {"bos_token": tokenizer.pad_token_id, "cond": torch.randn(1, 192), "ref_mel": torch.randn(1, 20, 80)}
    model.speaker_map["Chelsie"] = voice
    return model, processor


def build_qwen3_omni_moe():
    processor, tokenizer = _build_qwen_omni_processor(hf.Qwen3OmniMoeProcessor, 16, default_system=False)
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    config = hf.Qwen3OmniMoeThinkerConfig(
        text_config=_build_decoder_config(tokenizer, num_hidden_layers=3, rope_parameters=dict(_MROPE), **experts),
        vision_config=_build_qwen_vision_config(deepstack_visual_indexes=[0, 1], num_position_embeddings=36),
        audio_config=_WHISPER | {"output_dim": HIDDEN, "downsample_hidden_size": 4},
        position_id_per_seconds=13,
        **_get_qwen_omni_token_ids(tokenizer),
    )
    return hf.Qwen3OmniMoeThinkerForConditionalGeneration(config), processor


def build_qwen3_omni_moe_top():
    """With a talker and a vocoder, which give a real waveform of noise."""
    thinker, processor = build_qwen3_omni_moe()
    tokenizer = processor.tokenizer
    small = _build_layer_config(32, 1, 2, num_key_value_heads=2, head_dim=16)
    experts = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
    codes = 32  # The talker's last 1024 tokens are controls, which are never spoken.
    controls = ("eos_token", "nothink", "think_bos", "think_eos", "pad", "bos")
    talker = {
        "text_config": small
        | experts
        | {"vocab_size": codes + 1024, "shared_expert_intermediate_size": 16, "rope_parameters": dict(_MROPE)},
        "code_predictor_config": small | {"vocab_size": codes, "num_code_groups": 3},
        "num_code_groups": 3,
        "thinker_hidden_size": HIDDEN,
        "accept_hidden_layer": 2,
        "speaker_id": {"ethan": codes + len(controls)},
        "spatial_merge_size": 2,
        "position_id_per_seconds": 13,
        **{f"codec_{name}_id": codes + index for index, name in enumerate(controls)},
        **_get_qwen_omni_token_ids(tokenizer),
    }
    vocoder = {"codebook_size": codes, "num_quantizers": 3, "decoder_dim": 16, "upsample_rates": (2, 2)}
    config = hf.Qwen3OmniMoeConfig(
        thinker_config=thinker.config,
        talker_config=talker,
        code2wav_config=_build_layer_config(32, 1, 2, num_key_value_heads=2) | vocoder,
        **{f"tts_{mark}_token_id": tokenizer.pad_token_id for mark in ("pad", "bos", "eos")},
        **{f"{role}_token_id": tokenizer.vocab[role] for role in ("system", "user", "assistant")},
        **{f"{mark}_token_id": tokenizer.vocab[f"<|{mark}|>"] for mark in ("im_start", "im_end")},
    )
    return hf.Qwen3OmniMoeForConditionalGeneration(config), processor


def build_gemma3n():
    # The vision embedder owns the ids from <end_of_image>, and the audio embedder those from <end_of_audio>.
    tokenizer = chat.build_tokenizer(
        "sentencepiece",
        "<end_of_turn>",
        "<start_of_turn>",
        bos_token="<bos>",
        boa_token="<start_of_audio>",
        boi_token="<start_of_image>",
        eoi_token="<end_of_image>",
        image_token="<image_soft_token>",
        eoa_token="<end_of_audio>",
        audio_token="<audio_soft_token>",
    )
    markup = {"image": tokenizer.image_token, "audio": tokenizer.audio_token}
    processor = hf.Gemma3nProcessor(
        feature_extractor=hf.Gemma3nAudioFeatureExtractor(),
        image_processor=hf.SiglipImageProcessor(size={"height": 64, "width": 64}),
        tokenizer=tokenizer,
        chat_template=chat.build_gemma_template("<start_of_turn>", "<end_of_turn>", **markup),
        audio_seq_length=40,  # Six seconds at most.
        image_seq_length=16,
    )
    conformer = {"conf_num_hidden_layers": 1, "conf_num_attention_heads": 2, "sscp_conv_channel_size": [4, 4]}
    config = hf.Gemma3nConfig(
        text_config=_build_gemma_decoder_config(
            tokenizer, laurel_rank=4, **_build_per_layer_config(tokenizer.eoi_token_id)
        ),
        vision_config={
            "model_args": {"channel_multiplier": 0.02, "msfa_output_resolution": 4},
            "vocab_offset": tokenizer.eoi_token_id,
            "vocab_size": 2,
        },
        audio_config=conformer | {"hidden_size": 32, "vocab_offset": tokenizer.eoa_token_id, "vocab_size": 2},
        audio_soft_tokens_per_image=processor.audio_seq_length,
        vision_soft_tokens_per_image=processor.image_seq_length,
        **_get_token_ids(tokenizer, "boi image eoi boa audio eoa"),
    )
    return hf.Gemma3nForConditionalGeneration(config), processor


def _build_gemma_decoder_config(tokenizer, **overrides):
    attention = {"head_dim": 16, "sliding_window": _WINDOW, "layer_types": list(_MIXED_LAYERS)}
    return _build_decoder_config(tokenizer, num_hidden_layers=4, final_logit_softcapping=12.0, **attention, **overrides)


def _build_per_layer_config(vocabulary):
    return {"vocab_size_per_layer_input": vocabulary, "hidden_size_per_layer_input": 8, "num_kv_shared_layers": 2}


_GEMMA4_PATCHES = {"patch_size": 4, "pooling_kernel_size": 2}


def _build_gemma4_processor(prefix):
    tokenizer = chat.build_tokenizer(
        "sentencepiece",
        "<turn|>",
        "<|turn>",
        bos_token="<bos>",
        boi_token="<|image>",
        image_token="<|image|>",
        eoi_token="<image|>",
        boa_token="<|audio>",
        audio_token="<|audio|>",
        eoa_token="<audio|>",
        video_token="<|video|>",
    )
    markup = {"image": "\n\n<|image|>\n\n", "video": "\n\n<|video|>\n\n", "audio": "<|audio|>"}
    processor = getattr(hf, f"{prefix}Processor")(
        feature_extractor=getattr(hf, f"{prefix}AudioFeatureExtractor")(),
        image_processor=getattr(hf, f"{prefix}ImageProcessor")(max_soft_tokens=70, **_GEMMA4_PATCHES),
        video_processor=getattr(hf, f"{prefix}VideoProcessor")(do_sample_frames=False, **_GEMMA4_PATCHES),
        tokenizer=tokenizer,
        chat_template=chat.build_gemma_template("<|turn>", "<turn|>", **markup),
        image_seq_length=70,
    )
    return processor, tokenizer, _get_token_ids(tokenizer, "boi image eoi video boa audio")


def build_gemma4():
    processor, tokenizer, ids = _build_gemma4_processor("Gemma4")
    config = hf.Gemma4Config(
        text_config=_build_gemma_decoder_config(
            tokenizer, global_head_dim=32, **_build_per_layer_config(len(tokenizer))
        ),
        vision_config=_build_encoder_config(
            num_key_value_heads=2, head_dim=16, position_embedding_size=140, **_GEMMA4_PATCHES
        ),
        audio_config=_build_encoder_config(output_proj_dims=32, subsampling_conv_channels=[128, 4]),
        eoa_token_index=tokenizer.eoa_token_id,
        **ids,
    )
    return hf.Gemma4ForConditionalGeneration(config), processor


def build_gemma4_unified():
    processor, tokenizer, ids = _build_gemma4_processor("Gemma4Unified")
    config = hf.Gemma4UnifiedConfig(
        text_config=_build_gemma_decoder_config(tokenizer, global_head_dim=32),
        vision_config={"mm_embed_dim": 32, "mm_posemb_size": 70, "output_proj_dims": 32, **_GEMMA4_PATCHES},
        audio_config={},
        eoa_token_index=tokenizer.eoa_token_id,
        **ids,
    )
    return hf.Gemma4UnifiedForConditionalGeneration(config), processor


def build_phi4_multimodal():
    roles = ("<|system|>", "<|user|>", "<|assistant|>")
    tokenizer = chat.build_tokenizer("qwen", "<|end|>", *roles, image_token="<|image|>", audio_token="<|audio|>")
    side, patch = 128, 4  # The processor assumes 32 patches a side.
    processor = hf.Phi4MultimodalProcessor(
        hf.Phi4MultimodalImageProcessor(size={"height": side, "width": side}, patch_size=patch, dynamic_hd=2),
        hf.Phi4MultimodalFeatureExtractor(),
        tokenizer,
        chat_template=chat.build_phi_template(image="<|image|>", audio="<|audio|>"),
    )
    channels = {"ext_pw_out_channel": 32, "depthwise_separable_out_channel": 32, "nemo_conv_channels": 4}
    config = hf.Phi4MultimodalConfig(
        vision_config=_build_encoder_config(num_hidden_layers=2, image_size=side, crop_size=side, patch_size=patch)
        | _get_token_ids(tokenizer, "image"),
        audio_config=_build_encoder_config(num_blocks=1, **channels) | _get_token_ids(tokenizer, "audio"),
        **_build_decoder_config(tokenizer),
    )
    model = hf.Phi4MultimodalForCausalLM(config)
    # A checkpoint holds the mean of each mel bin. Left at zero, every clip sounds the same.
    mels = processor.audio_processor(
        make_audio()["audio"], sampling_rate=16_000, return_tensors="pt"
    ).audio_input_features
    model.model.embed_tokens_extend.audio_embed.encoder.encoder_embedding.global_mean.fill_(mels.mean())
    return model, processor


def build_nemotron_h_omni():
    markers = ("<img>", "</img>", "<so_start>", "<so_end>")
    tokenizer = _build_chatml_tokenizer(
        *markers, image_token="<image>", video_token="<video>", audio_token="<so_embedding>"
    )
    processor = hf.NemotronH_Omni_Reasoning_V3Processor(
        hf.NemotronH_Omni_Reasoning_V3ImageProcessor(min_num_patches=16, max_num_patches=256),
        hf.NemotronH_Omni_Reasoning_V3VideoProcessor(
            video_target_num_patches=36, norm_mean=[0.5, 0.5, 0.5], norm_std=[0.25, 0.25, 0.25]
        ),
        tokenizer,
        hf.ParakeetFeatureExtractor(),
        chat.build_chatml_template(image="<image>\n", video="<video>\n", audio="<so_embedding>\n"),
    )
    mamba = {"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 4, "chunk_size": 16}
    experts = {"n_routed_experts": 4, "moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 32}
    layers = {"hybrid_override_pattern": "M*E-", "num_hidden_layers": 4}  # Mamba, attention, experts, dense.
    config = hf.NemotronH_Omni_Reasoning_V3_Config(
        text_config=_build_decoder_config(tokenizer, head_dim=16, **layers, **mamba, **experts),
        vision_config=_build_encoder_config(max_img_size=256, video_temporal_patch_size=2),
        audio_config=_build_encoder_config(
            subsampling_conv_channels=4, projection_hidden_size=32, projection_bias=False
        ),
        vision_hidden_size=32,
        projector_hidden_size=32,
        **_get_token_ids(tokenizer, "image video audio"),
    )
    return hf.NemotronH_Omni_Reasoning_V3(config), processor


def build_inkling():
    tokenizer = _build_chatml_tokenizer(
        image_bos_token="<|content_image|>",
        image_token="<|unused_200054|>",
        audio_bos_token="<|content_audio_input|>",
        audio_token="<|unused_200053|>",
    )
    processor = hf.InklingProcessor(
        hf.InklingFeatureExtractor(),
        hf.InklingImageProcessor(size={"height": 20, "width": 20}),
        tokenizer,
        chat.build_chatml_template(
            image="<|content_image|><|unused_200054|>", audio="<|content_audio_input|><|unused_200053|>"
        ),
    )
    window = {"swa_head_dim": 16, "swa_num_attention_heads": 4, "swa_num_key_value_heads": 2}
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "route_scale": 1.0}
    decoder = _build_decoder_config(
        tokenizer, head_dim=16, d_rel=4, rel_extent=48, dense_mlp_idx=1, **window, **experts
    )
    decoder |= {"local_layer_ids": [0], "sliding_window_size": _WINDOW}
    config = hf.InklingConfig(
        text_config=decoder | {"vocab_size": len(tokenizer) + 5, "unpadded_vocab_size": len(tokenizer)},
        vision_config={"patch_size": 20, "num_hidden_layers": 2},
        audio_config={"mel_vocab_size": 16},
        **_get_token_ids(tokenizer, "image_bos image audio_bos audio"),
    )
    return hf.InklingForConditionalGeneration(config), processor


def build_apertus1p5():
    """Media become discrete codes, in a part of the vocabulary that the head does not cover."""
    tokenizer = _build_chatml_tokenizer(
        boi_token="<|img_start|>",
        image_wrapper_token="<|img_token_start|>",
        image_token="<|image|>",
        eol_token="<|img_end_of_row|>",
        eoi_token="<|img_end|>",
        boa_token="<|audio_start|>",
        audio_token="<|audio|>",
        eoa_token="<|audio_end|>",
    )
    processor = hf.Apertus1p5Processor(
        hf.Apertus1p5ImageProcessor(size={"min_pixels": 16 * 16, "max_pixels": 24 * 24}, spatial_factor=4),
        hf.WavTokenizerFeatureExtractor(),
        tokenizer,
        chat.build_chatml_template(image="<|image|>", audio="<|audio|>"),
    )
    text_vocab_size, codes = len(tokenizer), 64
    vision_config_values = {"embed_dim": 8, "latent_channels": 8, "base_channels": 32, "channel_multiplier": [1, 1, 1]}
    audio_config_values = {"model_type": "wavtokenizer_encoder", "num_filters": 2, "hidden_size": 8, "codebook_dim": 8}
    config = hf.Apertus1p5Config(
        text_config=_build_decoder_config(
            tokenizer, vocab_size=text_vocab_size + 2 * codes, output_vocab_size=text_vocab_size
        ),
        vision_config=vision_config_values | {"codebook_size": codes, "num_res_blocks": 1},
        audio_config=audio_config_values | {"codebook_size": codes, "num_lstm_layers": 1},
        image_token_offset=text_vocab_size,
        audio_token_offset=text_vocab_size + codes,
        **_get_token_ids(tokenizer, "image audio"),
    )
    model = hf.Apertus1p5ForConditionalGeneration(config)
    for name, codebook in model.named_buffers():
        if name.endswith("codebook.embed"):
            codebook.copy_(torch.nn.functional.normalize(torch.randn_like(codebook)))
    for name, bias in model.named_parameters():
        if "audio" in name and "bias" in name:  # Or every clip gets the same codes.
            bias.zero_()
    return model, processor


def build_dots3_note():
    """Latent attention, with an indexer that picks fewer keys than a prompt has."""
    image, video, audio_token_text = "<|imgpad|>", "<|video_pad|>", "<|audio_comp_pad|>"
    markers = ("<|img|>", "<|endofimg|>", "<|audio_comp_start|>", "<|audio_comp_end|>")
    tokenizer = _build_chatml_tokenizer(*markers, image_token=image, video_token=video, audio_token=audio_token_text)
    frames = {"patch_size": 14, "temporal_patch_size": 1}
    processor = hf.Dots3NoteProcessor(
        image_processor=hf.Qwen2VLImageProcessor(size=dict(_QWEN_SIZE), **frames),
        video_processor=hf.Qwen3VLVideoProcessor(size=dict(_QWEN_SIZE), do_sample_frames=False, **frames),
        feature_extractor=hf.Dots3NoteFeatureExtractor(chunk_length=5),
        tokenizer=tokenizer,
        chat_template=chat.build_chatml_template(
            image=f"<|img|>{image}<|endofimg|>",
            video=f"<|img|>{video}<|endofimg|>",
            audio=f"<|audio_comp_start|>{audio_token_text}<|audio_comp_end|>",
        ),
    )
    latent = {"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 16, "kv_lora_rank": 16}
    latent |= {"head_dim": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 16}
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    decoder = _build_decoder_config(tokenizer, shared_experts_intermediate_size=32, **latent, **experts)
    decoder |= {f"swa_{name}": value for name, value in latent.items()}
    decoder |= {"layer_types": ["indexed_attention", "sliding_attention"], "sliding_window": _WINDOW}
    config = hf.Dots3NoteConfig(
        text_config=decoder | {"index_topk": 40, "index_head_dim": 16, "index_n_heads": 16},
        vision_config=_build_encoder_config(mlp_layer_types=["dense"], adapter_in_dim=32, adapter_out_dim=HIDDEN),
        audio_config=_build_encoder_config(downsample_hidden_size=4, adapter_input_size=32, adapter_out_dim=HIDDEN),
        **_get_token_ids(tokenizer, "image video audio"),
    )
    return hf.Dots3NoteForConditionalGeneration(config), processor


def build_muse_spark():
    tokenizer = _build_chatml_tokenizer(
        "<|vid_start|>",
        "<|vid_frame_separator|>",
        "<|vid_end|>",
        "<|image_start|>",
        "<|image_end|>",
        "<|soft_audio_start|>",
        "<|soft_audio_end|>",
        image_token="<|patch|>",
        video_token="<|video|>",
        audio_token="<|audio|>",
    )
    processor = hf.MuseSparkProcessor(
        image_processor=hf.MuseGlimmerImageProcessor(max_image_tokens=16),
        video_processor=hf.MuseGlimmerVideoProcessor(
            max_video_frame_tokens=12, do_sample_frames=False, return_metadata=True
        ),
        feature_extractor=hf.MuseSparkFeatureExtractor(),
        tokenizer=tokenizer,
        chat_template=chat.build_chatml_template(image="<|patch|>", video="<|video|>", audio="<|audio|>"),
    )
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "moe_hidden_size": 32}
    config = hf.MuseSparkConfig(
        text_config=_build_decoder_config(
            tokenizer, head_dim=16, sliding_window=_WINDOW, qk_scale_factor=1.5, **experts
        ),
        vision_config=_build_encoder_config(pos_emb_height=4, pos_emb_width=4, max_position_embeddings=16),
        audio_config={"hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1], "out_hidden_size": HIDDEN},
        out_hidden_size=4 * 32,
        projector_hidden_size=32,
        **_get_token_ids(tokenizer, "image video audio"),
    )
    return hf.MuseSparkForConditionalGeneration(config), processor


def build_qwen2_audio():
    """With the processor's own template, which numbers the clips: `Audio 1: `."""
    tokenizer = _build_chatml_tokenizer("<|audio_bos|>", "<|audio_eos|>", audio_token="<|AUDIO|>")
    processor = hf.Qwen2AudioProcessor(hf.WhisperFeatureExtractor(feature_size=128, chunk_length=6), tokenizer)
    config = hf.Qwen2AudioConfig(
        text_config=_build_decoder_config(tokenizer, model_type="qwen2"),
        audio_config=_WHISPER | {"model_type": "qwen2_audio_encoder", "max_source_positions": 300},
        audio_token_index=tokenizer.audio_token_id,
    )
    return hf.Qwen2AudioForConditionalGeneration(config), processor


def build_qwen2_5_vl():
    tokenizer = _build_chatml_tokenizer(
        vision_start_token="<|vision_start|>",
        vision_end_token="<|vision_end|>",
        image_token="<|image_pad|>",
        video_token="<|video_pad|>",
    )
    markup = {media_type: f"<|vision_start|><|{media_type}_pad|><|vision_end|>" for media_type in ("image", "video")}
    processor = hf.Qwen2_5_VLProcessor(
        image_processor=hf.Qwen2VLImageProcessor(size=dict(_QWEN_SIZE)),
        video_processor=hf.Qwen2VLVideoProcessor(size=dict(_QWEN_SIZE)),
        tokenizer=tokenizer,
        chat_template=chat.build_chatml_template(default_system=True, **markup),
    )
    config = hf.Qwen2_5_VLConfig(
        text_config=_build_decoder_config(tokenizer, rope_parameters=dict(_MROPE)),
        vision_config=_build_qwen_vision_config(fullatt_block_indexes=[1]),
        **_get_token_ids(tokenizer, "image video vision_start vision_end"),
    )
    return hf.Qwen2_5_VLForConditionalGeneration(config), processor


def build_smolvlm():
    """Splits an image into tiles, with line ends between their rows."""
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    markers = ("<|im_start|>", "<fake_token_around_image>", "<global-img>")
    tokenizer = chat.build_tokenizer("gpt2", "<end_of_utterance>", *markers, *tiles, image_token="<image>")
    tile = {"longest_edge": 32}
    processor = hf.SmolVLMProcessor(
        image_processor=hf.SmolVLMImageProcessor(size={"longest_edge": 64}, max_image_size=tile),
        video_processor=hf.SmolVLMVideoProcessor(size=tile, max_image_size=tile),
        tokenizer=tokenizer,
        image_seq_len=4,
        chat_template=chat.build_smol_template(image="<image>"),
    )
    config = hf.SmolVLMConfig(
        text_config=_build_decoder_config(tokenizer, model_type="llama"),
        vision_config=_build_encoder_config(image_size=32, patch_size=8),
        **_get_token_ids(tokenizer, "image pad"),
    )
    return hf.SmolVLMForConditionalGeneration(config), processor
