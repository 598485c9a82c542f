"""Qwen2.5-Omni's real classes, wired by hand so that the bias is known.

A picture's colour and a clip's pitch name an animal. One attention head copies the labels of the inputs that the model
heeds to the last position, and the head reads them out.
"""

import copy

import torch
from PIL import Image

from tests.media_files import write_sound
from tests.tiny import HIDDEN, build_uncached

ANIMALS = ("dog", "cat", "cow")
_HERTZ = (300, 1200, 4000)
# Places in the hidden state.
_ALWAYS, _SPOKEN = 0, 1
_SHOWN = {"image": slice(2, 5), "audio": slice(5, 8), "text": slice(8, 11)}
_LABELS, _COPIED = slice(2, 11), slice(16, 25)


def write_animal_image(directory, animal, number=0):
    colour = [10 + number] * 3
    colour[ANIMALS.index(animal)] = 250
    directory.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (56, 56), tuple(colour)).save(path := directory / f"{animal}{number}.png")
    return path


def write_animal_audio(directory, animal, number=0):
    return write_sound(directory / f"{animal}{number}.wav", 0.3, hertz=_HERTZ[ANIMALS.index(animal)] + number)


def write_media(directory):
    """A folder of labelled media with all four forms."""
    for animal in ANIMALS:
        for number, (write, form) in enumerate(
            [
                (write_animal_image, "image"),
                (write_animal_image, "card"),
                (write_animal_audio, "audio"),
                (write_animal_audio, "speech"),
            ]
            * 2
        ):
            write(directory / "animal" / animal / form, animal, number)
    return directory


@torch.no_grad()
def build_planted_model(*heeds, last_wins=False, grid=False, faint=None):
    """A model that names the animal in the inputs that it `heeds`.

    With `grid` it gives a letter instead: A to D stand for (picture, sound) = dog dog, dog cat, cat dog, cat cat.
    A picture of the `faint` animal convinces it less than any other input.
    """
    tiny = build_uncached("qwen2_5_omni")
    model, decoder = tiny.model, tiny.model.get_decoder()
    for name, weight in [*decoder.named_parameters(), *model.lm_head.named_parameters()]:
        weight.fill_("norm" in name)
    table, head, attention = decoder.embed_tokens.weight, model.lm_head.weight, decoder.layers[0].self_attn

    def get_token_id(text):
        (only,) = tiny.tokenizer.encode(text)
        return only

    table[:, _ALWAYS] = HIDDEN**0.5  # So that normalising changes little.
    for index, animal in enumerate(ANIMALS):
        table[get_token_id(f" {animal}"), _SHOWN["text"].start + index] = 1
    model.get_encoder("image").register_forward_hook(_make_label_hook("image", _detect_color), with_kwargs=True)
    model.get_encoder("audio").register_forward_hook(_make_label_hook("audio", _detect_pitch), with_kwargs=True)

    # Rotary pair 7 barely turns, so it scores content. Pair 5 turns slowly, and scores nearness.
    attention.q_proj.weight[7, _ALWAYS] = attention.q_proj.weight[5, _ALWAYS] = 1
    for modality in heeds:
        attention.k_proj.weight[7, _SHOWN[modality]] = 100
    attention.k_proj.weight[5 + 8, _ALWAYS] = -40 * last_wins
    attention.v_proj.weight[:9, _LABELS] = attention.o_proj.weight[_COPIED, :9] = torch.eye(9)

    words = "ABCD" if grid else ANIMALS
    for position, word in enumerate(words):
        for modality in heeds:
            index = {"image": position // 2, "audio": position % 2}[modality] if grid else position
            strength = 21 if (modality, word) == ("image", faint) else 30
            head[get_token_id(word), _COPIED.start - _LABELS.start + _SHOWN[modality].start + index] = strength
        head[get_token_id(word), _ALWAYS] = 3 - position / 1000
        table[get_token_id(word), _SPOKEN] = 1
    head[tiny.tokenizer.eos_token_id, _SPOKEN] = 100
    return model, tiny.processor


def _detect_color(pixels):
    return pixels.view(len(pixels), 3, -1).mean((0, 2)).argmax()


def _detect_pitch(mel):
    return torch.bucketize(mel.reshape(128, -1).mean(1).argmax(), torch.tensor([30, 80]))


def _make_label_hook(modality, recognise):
    def replace_output(_module, args, kwargs, output):
        output = copy.copy(output)
        field = "pooler_output" if modality == "image" else "last_hidden_state"
        features = torch.zeros_like(output[field])
        features[..., _ALWAYS] = HIDDEN**0.5
        features[..., _SHOWN[modality].start + recognise([*args, *kwargs.values()][0])] = 1
        output[field] = features
        return output

    return replace_output
