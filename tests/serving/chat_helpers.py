"""One conversation in both formats, and the reply of `generate()` to it."""

import base64
import io

import soundfile
import torch

import omnisteer
from tests.tiny import QUESTION, build_uncached, make_audio, make_evidence, make_image, make_user_turn

TOKEN_COUNT = 8


def build_model_without_partial_characters():
    """It generates no incomplete character, which would garble its neighbours when a whole reply is decoded."""
    tiny = build_uncached("gemma4")
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(128, 256)]
    tiny.model.generation_config.suppress_tokens = tiny.tokenizer.convert_tokens_to_ids(byte_tokens)
    return tiny


def encode_png(seed=0):
    file = io.BytesIO()
    make_image(seed)["image"].save(file, "PNG")
    return file.getvalue()


def build_image_part(source):
    url = source if isinstance(source, str) else f"data:image/png;base64,{base64.b64encode(source).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def build_audio_part(seed=0):
    file = io.BytesIO()
    soundfile.write(file, make_audio(seed)["audio"], 16_000, format="WAV", subtype="FLOAT")
    return {"type": "input_audio", "input_audio": {"data": base64.b64encode(file.getvalue()).decode(), "format": "wav"}}


def build_messages(seed=0):
    return make_user_turn(build_image_part(encode_png(seed)), build_audio_part(seed), make_evidence(seed), QUESTION)


def create_completion(client, *, model="tiny", **request):
    return client.chat.completions.create(
        **{"model": model, "messages": build_messages(), "max_tokens": TOKEN_COUNT} | request
    )


def fetch_reply(client, **request):
    return create_completion(client, **request).choices[0].message.content


def generate_expected_tokens(tiny, mode, conversation=None, settings=None, **options):
    """[sequences, new tokens], from `wrap` and `generate` alone. For "plain", from the model itself."""
    inputs = omnisteer.prepare(tiny.processor, conversation or tiny.conversation())
    model = tiny.model if mode == "plain" else omnisteer.wrap(tiny.model, mode, processor=tiny.processor, **options)
    with torch.no_grad():
        output = getattr(model, "thinker", model).generate(
            **inputs, **{"max_new_tokens": TOKEN_COUNT} | (settings or {})
        )
    return output[:, inputs["input_ids"].shape[1] :]


def generate_expected_text(tiny, mode, conversation=None, **options):
    return tiny.tokenizer.decode(
        generate_expected_tokens(tiny, mode, conversation, **options)[0], skip_special_tokens=True
    )
