"""The layer methods, written again with torch hooks on the plain model. Each result is from uncached forward passes."""

from contextlib import ExitStack
from unittest import mock

import numpy as np
import torch
from torch.nn import functional

from omnisteer.models.adapters import create_adapter
from tests.oracle import Oracle, append_tokens


class LayerOracle(Oracle):
    def __init__(self, tiny, conversation):
        super().__init__(tiny, conversation)
        decoder = next(
            module
            for module in self.model.modules()
            if any(child is self.model.get_input_embeddings() for child in module.children())
        )
        self.layers, self.prompt_length = decoder.layers, self.get_inputs()["input_ids"].shape[1]
        self.placeholders = create_adapter(tiny.model, tiny.processor).placeholders

    def find_positions(self, reply, modality, inputs=None):
        token_ids = append_tokens(inputs or self.get_inputs(), reply[:-1])["input_ids"][0].tolist()
        return torch.tensor([self.placeholders.get(token) == modality for token in token_ids])

    def compute_steering_vector(self, reply, direction, layer, scale=1.0, positions="prompt_end+reply"):
        def add(hidden):
            hidden = hidden.clone()
            (hidden[0] if hidden.ndim == 4 else hidden)[:, index] += scale * direction
            return hidden

        if positions in ("vision", "audio"):
            index = self.find_positions(reply, positions)
        else:
            index = slice(0 if positions == "all" else self.prompt_length - 1, None)
        if layer == 0:
            hook = self.layers[0].register_forward_pre_hook(lambda _, args: (add(args[0]), *args[1:]))
        else:
            hook = self.layers[layer - 1].register_forward_hook(lambda _, __, output: add(output))
        with hook:
            return self._run(self.get_inputs(), reply)

    def compute_boost(self, reply, modality, amount=3.0):
        """The last prompt token and the reply attend more to `modality`, in every layer, except in the first head."""
        is_key = self.find_positions(reply, modality)

        def add_bias(logits):
            logits[:, 1:, self.prompt_length - 1 :, is_key] += amount

        with self.patch_attention(self.layers, add_bias):
            return self._run(self.get_inputs(), reply)

    def compute_fork_merge(self, reply, layer, alpha=None):
        if not {"vision", "audio"} <= self.present:
            return self.compute_plain(reply)
        (turn,) = self.conversation
        parts = [
            part | {"audio": np.zeros_like(part["audio"])} if "audio" in part else part for part in turn["content"]
        ]
        muted = self._encode([turn | {"content": parts}])
        if self.tiny.family == "nemotron_h_omni":  # It standardizes each clip, so silence is 0 plus rounding errors.
            muted["input_features"].zero_()
        zeroed = {name: value * 0 if "pixel_values" in name else value for name, value in self.get_inputs().items()}
        is_vision, is_audio = (self.find_positions(reply, modality) for modality in ("vision", "audio"))
        states, alphas = [], []
        for inputs, is_own in ((muted, is_vision), (zeroed, is_audio)):
            recorded = []
            with (
                self.layers[layer - 1].register_forward_hook(lambda _, __, output: states.append(output)),
                self.patch_attention(self.layers[:layer], recorded.append),
            ):
                self._run(inputs, reply)
            weights = sum(logits[0, :, self.prompt_length - 1].softmax(-1).sum(0) for logits in recorded)
            alphas.append(weights[is_own].sum() / weights[is_vision | is_audio].sum() if alpha is None else alpha)
        merged = (states[0] + states[1]) / 2
        merged[..., is_vision, :] = (alphas[0] * states[0] + (1 - alphas[0]) * states[1])[..., is_vision, :]
        merged[..., is_audio, :] = (alphas[1] * states[1] + (1 - alphas[1]) * states[0])[..., is_audio, :]
        with self.layers[layer - 1].register_forward_hook(lambda *_: merged):
            return self._run(self.get_inputs(), reply)

    @staticmethod
    def patch_attention(layers, edit_logits):
        """Within `layers`, SDPA is its textbook formula, and `edit_logits` may change the masked logits in place."""

        def attend(query, key, value, attn_mask, is_causal, scale, **_):
            key, value = (one.repeat_interleave(query.shape[1] // one.shape[1], 1) for one in (key, value))
            logits = query @ key.mT * (scale or query.shape[-1] ** -0.5)
            mask = torch.ones_like(logits).tril().bool() if is_causal else attn_mask
            logits = logits.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else logits + mask
            edit_logits(logits)
            return logits.softmax(-1) @ value

        stack = ExitStack()
        layer_stack = stack.enter_context(ExitStack())
        patch = mock.patch.object(functional, "scaled_dot_product_attention", attend)
        stack.enter_context(layers[0].register_forward_pre_hook(lambda *_: layer_stack.enter_context(patch) and None))
        stack.enter_context(layers[-1].register_forward_hook(lambda *_: layer_stack.close()))
        return stack

    def compute_scores(self, reply, mode, **options):
        return self.compute_logits(reply, mode, **options)
