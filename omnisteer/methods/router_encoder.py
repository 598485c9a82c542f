"""The router's frozen BERT encoder, as a function of the checkpoint's tensors.

Constructing a transformers model would import transformers, and would change torch's global state while other threads
decode.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from tokenizers import Tokenizer

ENCODER_ID = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
FEATURE_LAYERS = (3, 9)  # Indices into transformers' `hidden_states`. Later layers are not run.
_HEAD_COUNT = 12


@dataclass(frozen=True)
class SentenceEncoder:
    """Computes token features on the CPU in float32. It has no mutable state, so threads can share it."""

    tokenizer: Tokenizer
    weights: dict[str, torch.Tensor]

    @classmethod
    def download(cls) -> Self:
        """Load `ENCODER_ID` from the Hugging Face cache, and download it if it is missing."""
        tokenizer = Tokenizer.from_file(hf_hub_download(ENCODER_ID, "tokenizer.json"))
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return cls(tokenizer, load_file(hf_hub_download(ENCODER_ID, "model.safetensors")))

    def tokenize(self, sentences: Sequence[str]) -> list[list[int]]:
        """Return each sentence's token ids, with its start and end tokens."""
        return [self.tokenizer.encode(sentence).ids for sentence in sentences]

    def encode(self, token_ids: Sequence[list[int]]) -> tuple[torch.Tensor, ...]:
        """Return each sentence's concatenated `FEATURE_LAYERS`, [seq_len, feature_size].

        The sentences are packed into one sequence with a block-diagonal attention mask.
        """
        lengths = [len(ids) for ids in token_ids]
        rows = [(token, position, index) for index, ids in enumerate(token_ids) for position, token in enumerate(ids)]
        input_ids, position_ids, sentence_ids = torch.tensor(rows, device="cpu").T
        mask = sentence_ids[:, None] == sentence_ids
        embeddings = (
            self.weights["embeddings.word_embeddings.weight"][input_ids]
            + self.weights["embeddings.position_embeddings.weight"][position_ids]
            + self.weights["embeddings.token_type_embeddings.weight"][0]
        )
        hidden_states = [self._apply_layer_norm("embeddings", embeddings)]
        for index in range(max(FEATURE_LAYERS)):
            hidden_states.append(self._apply_layer(f"encoder.layer.{index}", hidden_states[-1], mask))
        return torch.cat([hidden_states[index] for index in FEATURE_LAYERS], -1).split(lengths)

    def _apply_layer(self, prefix: str, hidden: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        query, key, value = (
            self._apply_linear(f"{prefix}.attention.self.{name}", hidden)
            .view(1, len(hidden), _HEAD_COUNT, -1)
            .transpose(1, 2)
            for name in ("query", "key", "value")
        )
        context = F.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).reshape(hidden.shape)
        hidden = hidden + self._apply_linear(f"{prefix}.attention.output.dense", context)
        hidden = self._apply_layer_norm(f"{prefix}.attention.output", hidden)
        intermediate = F.gelu(self._apply_linear(f"{prefix}.intermediate.dense", hidden))
        hidden = hidden + self._apply_linear(f"{prefix}.output.dense", intermediate)
        return self._apply_layer_norm(f"{prefix}.output", hidden)

    def _apply_linear(self, prefix: str, hidden: torch.Tensor) -> torch.Tensor:
        return F.linear(hidden, self.weights[f"{prefix}.weight"], self.weights[f"{prefix}.bias"])

    def _apply_layer_norm(self, prefix: str, hidden: torch.Tensor) -> torch.Tensor:
        weight, bias = self.weights[f"{prefix}.LayerNorm.weight"], self.weights[f"{prefix}.LayerNorm.bias"]
        return F.layer_norm(hidden, weight.shape, weight, bias, eps=1e-12)
