"""SmolVLM2's vision encoder and decoder with Whisper's encoder, in transformers' usual multimodal layout."""

from typing import Any

import torch
from huggingface_hub.dataclasses import strict
from torch import nn
from transformers import AutoConfig, AutoModel, Cache, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.configuration_utils import SubConfigSpec
from transformers.modeling_outputs import (
    BaseModelOutputWithPooling,
    MultimodalBaseModelOutputWithPast,
    MultimodalCausalLMOutputWithPast,
)
from transformers.modeling_utils import slice_logits_to_keep
from transformers.models.siglip.modeling_siglip import SiglipVisionConfig, SiglipVisionModel
from transformers.models.smolvlm.modeling_smolvlm import SmolVLMConnector
from transformers.models.whisper.modeling_whisper import WhisperConfig, WhisperEncoder
from transformers.utils.generic import can_return_tuple

from omnisteer.compat.transformers import CapabilitiesMixin, RowExpansionMixin, build_from_config
from omnisteer.errors import OmnisteerError


@strict
class PocketConfig(PreTrainedConfig):
    model_type = "omnisteer_pocket"
    sub_configs_defaults = {
        "text_config": SubConfigSpec(config_class=AutoConfig, model_type="llama"),
        "vision_config": SubConfigSpec(config_class=SiglipVisionConfig),
        "audio_config": SubConfigSpec(config_class=WhisperConfig),
    }

    text_config: Any = None
    vision_config: Any = None
    audio_config: Any = None
    image_token_id: int = 49190
    audio_token_id: int = 49191
    scale_factor: int = 4  # An image token covers this many patches each way.
    audio_feature_layer: int = 3  # Early layers keep the timbre that the last one, which is about words, drops.
    projector_width: int = 256
    projector_heads: int = 8
    tie_word_embeddings: bool = False


class PocketAudioProjector(nn.Module):
    """Attention pooling of a window's frames, [windows, frames, features], into one token each, [windows, hidden]."""

    def __init__(self, config: PocketConfig) -> None:
        super().__init__()
        features, projector_size = 2 * config.audio_config.d_model, config.projector_width
        self.frame = nn.Linear(features, projector_size)
        self.attention = nn.Linear(projector_size, config.projector_heads)
        self.mix = nn.Linear(projector_size, projector_size)
        self.out = nn.Linear(projector_size, config.text_config.hidden_size)

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        frames = nn.functional.gelu(self.frame(frames))
        weights = self.attention(frames).softmax(dim=1)
        pooled = (frames.unflatten(-1, (weights.shape[-1], -1)) * weights[..., None]).sum(dim=1).flatten(1)
        return self.out(nn.functional.gelu(self.mix(pooled)))


class PocketPreTrainedModel(CapabilitiesMixin, PreTrainedModel):
    config: PocketConfig
    base_model_prefix = "model"
    input_modalities = ("image", "audio", "text")  # type: ignore[assignment]


class PocketModel(PocketPreTrainedModel):
    """The encoders and the decoder, without the head."""

    def __init__(self, config: PocketConfig) -> None:
        super().__init__(config)
        self.vision_model = build_from_config(SiglipVisionModel, config.vision_config)
        self.connector = SmolVLMConnector(config)
        self.audio_tower = build_from_config(WhisperEncoder, config.audio_config)
        self.audio_projector = PocketAudioProjector(config)
        self.language_model = AutoModel.from_config(config.text_config)
        self.post_init()

    @can_return_tuple
    def get_image_features(self, pixel_values: torch.Tensor, **kwargs: Any) -> BaseModelOutputWithPooling:
        """Encode [images, 3, side, side]. `pooler_output` lists each image's [tokens, hidden]."""
        patches = self.vision_model(pixel_values.to(self.dtype)).last_hidden_state
        return BaseModelOutputWithPooling(last_hidden_state=patches, pooler_output=list(self.connector(patches)))  # type: ignore[arg-type]

    @can_return_tuple
    def get_audio_features(self, input_features: torch.Tensor, **kwargs: Any) -> BaseModelOutputWithPooling:
        """Encode [windows, mels, time]. `pooler_output`, [windows, hidden], is pooled from `last_hidden_state`."""
        encoded = self.audio_tower(input_features.to(self.dtype), output_hidden_states=True)
        frames = torch.cat([encoded.hidden_states[self.config.audio_feature_layer], encoded.last_hidden_state], dim=-1)
        frames = frames.unflatten(1, (-1, 2)).mean(dim=2)  # 25 frames a second are enough, and halve the training.
        return BaseModelOutputWithPooling(last_hidden_state=frames, pooler_output=self.audio_projector(frames))

    @can_return_tuple
    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        pixel_values: torch.Tensor | None = None,
        input_features: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: torch.Tensor | None = None,
        mm_encoder_outputs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> MultimodalBaseModelOutputWithPast:
        if (input_ids is None) == (inputs_embeds is None):
            raise OmnisteerError("Pass exactly one of input_ids and inputs_embeds.")
        embeds = self.get_input_embeddings()(input_ids) if inputs_embeds is None else inputs_embeds
        encoded = dict(mm_encoder_outputs or {})
        if pixel_values is not None:
            encoded["image"] = self.get_image_features(pixel_values, return_dict=True)
        if input_features is not None:
            encoded["audio"] = self.get_audio_features(input_features, return_dict=True)
        if (image := encoded.get("image")) is not None:
            embeds = self._scatter("image", torch.cat(list(image.pooler_output)), input_ids, embeds)
        if (audio := encoded.get("audio")) is not None:
            embeds = self._scatter("audio", audio.pooler_output, input_ids, embeds)
        outputs = self.language_model(
            inputs_embeds=embeds, attention_mask=attention_mask, position_ids=position_ids, cache=cache, **kwargs
        )
        return MultimodalBaseModelOutputWithPast(**outputs, image_outputs=image, audio_outputs=audio)

    def placeholders(self, modality: str, input_ids: torch.Tensor | None, embeds: Any) -> torch.Tensor:
        """Mark the positions that await a modality's features, [batch, length]."""
        token = getattr(self.config, f"{modality}_token_id")
        if input_ids is not None and input_ids.numel():
            return input_ids == token
        return (embeds == self.get_input_embeddings()(torch.tensor(token, device=embeds.device))).all(-1)

    def _scatter(
        self, modality: str, features: torch.Tensor, input_ids: torch.Tensor | None, embeds: torch.Tensor
    ) -> torch.Tensor:
        mask = self.placeholders(modality, input_ids, embeds)
        if mask.sum() != len(features):
            raise OmnisteerError(
                f"The prompt has {int(mask.sum())} {modality} tokens for {len(features)} {modality} features. "
                "Pass the processor's output whole, without truncation."
            )
        return embeds.masked_scatter(mask[..., None], features.to(embeds))


class PocketForConditionalGeneration(RowExpansionMixin, PocketPreTrainedModel, GenerationMixin):
    """The pocket model. Images and audio windows come flat, in the order of their placeholders."""

    def __init__(self, config: PocketConfig) -> None:
        super().__init__(config)
        self.model = PocketModel(config)
        self.lm_head = nn.Linear(config.text_config.hidden_size, config.text_config.vocab_size, bias=False)
        self.post_init()

    def get_image_features(self, pixel_values: torch.Tensor, **kwargs: Any) -> BaseModelOutputWithPooling:
        return self.model.get_image_features(pixel_values, **kwargs)

    def get_audio_features(self, input_features: torch.Tensor, **kwargs: Any) -> BaseModelOutputWithPooling:
        return self.model.get_audio_features(input_features, **kwargs)

    @can_return_tuple
    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        pixel_values: torch.Tensor | None = None,
        input_features: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
        logits_to_keep: int | torch.Tensor = 0,
        mm_encoder_outputs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> MultimodalCausalLMOutputWithPast:
        outputs = self.model(
            input_ids=input_ids,
            pixel_values=pixel_values,
            input_features=input_features,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            inputs_embeds=inputs_embeds,
            mm_encoder_outputs=mm_encoder_outputs,
            return_dict=True,
            **kwargs,
        )
        # Given a strided batch, torch would copy a frozen head's weights for every row.
        logits = self.lm_head(slice_logits_to_keep(outputs.last_hidden_state, logits_to_keep).contiguous())
        loss = None
        if labels is not None:
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=logits.shape[-1], **kwargs)
        return MultimodalCausalLMOutputWithPast(
            loss=loss,
            logits=logits,
            cache=outputs.cache,
            hidden_states=outputs.hidden_states,
            attentions=outputs.attentions,
            image_outputs=outputs.image_outputs,
            audio_outputs=outputs.audio_outputs,
        )

    def expand_inputs(
        self, expand: Any, expand_size: int, input_ids: Any, model_kwargs: dict[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        # The library would repeat each window, where each beam needs its row's whole run of windows.
        windows = model_kwargs.pop("input_features", None)
        if windows is not None:
            counts = self.model.placeholders("audio", input_ids, model_kwargs.get("inputs_embeds")).sum(-1)
        input_ids, model_kwargs = expand(input_ids, **model_kwargs)
        if windows is not None:
            if expand_size > 1:
                windows = torch.cat([row.repeat(expand_size, 1, 1) for row in windows.split(counts.tolist())])
            model_kwargs["input_features"] = windows
        return input_ids, model_kwargs
