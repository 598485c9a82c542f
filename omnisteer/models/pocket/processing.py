"""The pocket model's processor and chat template."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from transformers import AutoTokenizer, ProcessorMixin, SiglipImageProcessor, WhisperFeatureExtractor

from omnisteer.compat.transformers import AudioProcessingMixin
from omnisteer.errors import OmnisteerError
from omnisteer.models.pocket.storage import Manifest, is_pocket_directory, read_manifest

WINDOW_SECONDS = 5
IMAGE_TOKEN = "<image>"
AUDIO_TOKEN = "<|reserved_special_token_0|>"  # Spare in SmolVLM2's vocabulary, so no embedding is resized.
_PIXELS_PER_TOKEN = 64  # Patches of 16 pixels, merged 4 by 4.

# SmolVLM2's format, but each part of a prompt brings its own separators. Neighbouring texts then read as lines,
# and leaving a part out changes no token of the others.
CHAT_TEMPLATE = (
    "<|im_start|>"
    "{% for message in messages %}"
    "{{ message.role | capitalize }}:"
    "{% for part in ([{'type': 'text', 'text': message.content}] if message.content is string else message.content) %}"
    "{% if part.type == 'text' %}{{ ' ' + part.text + ('' if message.role == 'assistant' else '\\n') }}"
    f"{{% elif part.type == 'image' %}}{IMAGE_TOKEN}"
    f"{{% elif part.type == 'audio' %}}{AUDIO_TOKEN}"
    "{% else %}{{ raise_exception('The pocket model takes text, image and audio parts, not ' ~ part.type ~ '.') }}"
    "{% endif %}"
    "{% endfor %}"
    "{{ '<end_of_utterance>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


class PocketProcessor(AudioProcessingMixin, ProcessorMixin):
    """Makes `pixel_values`, [images, 3, side, side], and `input_features`, [windows, mels, time]."""

    image_token = IMAGE_TOKEN
    audio_token = AUDIO_TOKEN

    def __init__(
        self, image_processor: Any, feature_extractor: Any, tokenizer: Any, chat_template: str | None = CHAT_TEMPLATE
    ) -> None:
        self.image_token_id, self.audio_token_id = tokenizer.convert_tokens_to_ids([IMAGE_TOKEN, AUDIO_TOKEN])
        super().__init__(image_processor, feature_extractor, tokenizer, chat_template=chat_template)

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> PocketProcessor:
        size = {"height": manifest.image_side, "width": manifest.image_side}
        return cls(
            SiglipImageProcessor(size=size, resample=Image.Resampling.LANCZOS, do_convert_rgb=True),
            WhisperFeatureExtractor(chunk_length=WINDOW_SECONDS),
            AutoTokenizer.from_pretrained(manifest.backbone, padding_side="left"),
        )

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Also reads a directory of joining weights, whose tokenizer is its backbone's."""
        if is_pocket_directory(pretrained_model_name_or_path):
            return cls.from_manifest(read_manifest(Path(pretrained_model_name_or_path)))
        return super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)

    def validate_inputs(
        self, images: Any = None, text: Any = None, videos: Any = None, audio: Any = None, **kwargs: Any
    ) -> None:
        if videos is not None:
            raise OmnisteerError(
                "The pocket model takes no video. Pass a frame as an image and the soundtrack as audio."
            )
        for waveform in audio or ():
            if np.ndim(waveform) != 1 or not len(waveform):
                raise OmnisteerError(
                    f"An audio input has the shape {np.shape(waveform)}. Pass mono samples, at least one."
                )
            if not np.isfinite(np.asarray(waveform)).all():
                raise OmnisteerError("An audio input holds NaN or infinite samples. Replace them with silence.")
        super().validate_inputs(images=images, text=text, audio=audio, **kwargs)

    def replace_image_token(self, image_inputs: dict, image_idx: int, **kwargs: Any) -> str:
        token_count = (image_inputs["pixel_values"][image_idx].shape[-1] // _PIXELS_PER_TOKEN) ** 2
        return f"<fake_token_around_image><global-img>{IMAGE_TOKEN * token_count}<fake_token_around_image>"

    def process_audio(self, audio: Any, **kwargs: Any) -> tuple[Any, list[str]]:
        extractor = self.feature_extractor
        # Equal windows, so that audio just over the limit does not end in a token of near silence.
        windows_by_waveform = [
            np.array_split(np.asarray(waveform), math.ceil(len(waveform) / extractor.n_samples)) for waveform in audio
        ]
        # The caller's padding and truncation are for the text: a window always has its full length.
        features = extractor(
            [window for windows in windows_by_waveform for window in windows],
            sampling_rate=kwargs.get("sampling_rate") or extractor.sampling_rate,
            return_tensors=kwargs.get("return_tensors"),
        )
        return features, [f" Audio:{AUDIO_TOKEN * len(windows)}\n" for windows in windows_by_waveform]
