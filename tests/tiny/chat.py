"""Tokenizers and chat templates with the seams of real ones: the tokens beside a part change when it is left out."""

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import TokenizersBackend

from tests.tiny.content import ANIMALS

_SENTENCES = """
    What Which animal is this it Answer in with one word This a an the The small You are helpful assistant Assistant
    user User system model audio Audio video Video both Both image text picture sound question and or of to yes no
    Yes No A B C D 1 2 3
"""
_WORDS = (*_SENTENCES.split(), *ANIMALS)
_TOKEN_TEXTS = (*_WORDS, *(f" {word}" for word in _WORDS), "\n\n", "\n\n\n", "\n\n\n\n", ".\n", ".\n\n", "?\n", ".This")
# As in Qwen and Llama 3, a word takes one mark or space before it, and a mark takes the line ends after it.
_WORD_WITH_NEIGHBOURS = r"[^\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+\n*|\s*\n+|\s+(?!\S)|\s+"


def _build_merges(alphabet, token_texts):
    """Merges that grow each piece from its left. They are written out, since a trainer breaks ties as it likes."""
    pairs = dict.fromkeys(
        (token_text[:end], token_text[end]) for token_text in token_texts for end in range(1, len(token_text))
    )
    vocabulary = dict.fromkeys([*alphabet, *(left + right for left, right in pairs)])
    # The longest first, so that a word which has begun goes on growing.
    return {token: index for index, token in enumerate(vocabulary)}, sorted(pairs, key=lambda pair: -len(pair[0]))


def _build_byte_level(split):
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    token_texts = [byte_level.pre_tokenize_str(token_text)[0][0] for token_text in _TOKEN_TEXTS]
    backend = Tokenizer(models.BPE(*_build_merges(sorted(byte_level.alphabet()), token_texts), ignore_merges=True))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([split, byte_level]), decoders.ByteLevel()
    return backend


def _build_sentencepiece():
    alphabet = [*(f"<0x{byte:02X}>" for byte in range(256)), "\n", "▁", *map(chr, range(33, 127))]
    backend = Tokenizer(
        models.BPE(*_build_merges(alphabet, [p.replace(" ", "▁") for p in _TOKEN_TEXTS]), byte_fallback=True)
    )
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return backend


_STYLES = {
    "qwen": lambda: _build_byte_level(pre_tokenizers.Split(Regex(_WORD_WITH_NEIGHBOURS), "isolated")),
    "gpt2": lambda: _build_byte_level(
        pre_tokenizers.Split(Regex(r" ?\p{L}+| ?\p{N}+| ?[^\s\w]+|\s+(?!\S)|\s+"), "isolated")
    ),
    "sentencepiece": _build_sentencepiece,
}


def build_tokenizer(style, end, *unnamed, **named):
    """Special tokens follow the ordinary ones: padding, `end`, then the others in the order given."""
    backend = _STYLES[style]()
    backend.add_special_tokens(["<pad>", end, *unnamed, *named.values()])
    inputs = ["input_ids", "attention_mask"]
    return TokenizersBackend(
        tokenizer_object=backend,
        pad_token="<pad>",
        eos_token=end,
        padding_side="left",
        model_input_names=inputs,
        **named,
    )


def _build_template(opening, header, footer, reply, markup, words="part.text"):
    """Every argument but `markup` is a Jinja expression."""
    media = "".join(
        f"{{% elif part.type == '{media_type}' %}}{{{{ {tokens!r} }}}}" for media_type, tokens in markup.items()
    )
    return (
        f"{{{{ {opening} }}}}"
        "{% for message in messages %}"
        "{% set parts = message.content %}"
        "{% set parts = [{'type': 'text', 'text': parts}] if parts is string else parts %}"
        f"{{{{ {header} }}}}"
        f"{{% for part in parts %}}{{% if part.type == 'text' %}}{{{{ {words} }}}}{media}{{% endif %}}{{% endfor %}}"
        f"{{{{ {footer!r} }}}}"
        "{% endfor %}"
        f"{{% if add_generation_prompt %}}{{{{ {reply!r} }}}}{{% endif %}}"
    )


def build_chatml_template(default_system=False, **markup):
    """Qwen's format. Texts are joined as they are."""
    default = r"'<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n' if messages[0].role != 'system' else ''"
    header = r"'<|im_start|>' + message.role + '\n'"
    return _build_template(
        default if default_system else "''", header, "<|im_end|>\n", "<|im_start|>assistant\n", markup
    )


def build_gemma_template(start, end, **markup):
    """Gemma's format. It opens with <bos>, trims each text, and calls the assistant `model`."""
    header = rf"'{start}' + message.role | replace('assistant', 'model') + '\n'"
    return _build_template("bos_token", header, f"{end}\n", f"{start}model\n", markup, words="part.text | trim")


def build_phi_template(**markup):
    """Phi's format, in which the role is a special token and nothing separates it from the first part."""
    return _build_template("''", "'<|' + message.role + '|>'", "<|end|>", "<|assistant|>", markup)


def build_smol_template(**markup):
    """SmolVLM's format: `User:` before an image, and `User: ` before anything else."""
    header = "message.role | capitalize + (':' if parts[0].type == 'image' else ': ')"
    return _build_template("'<|im_start|>'", header, "<end_of_utterance>\n", "Assistant:", markup)
