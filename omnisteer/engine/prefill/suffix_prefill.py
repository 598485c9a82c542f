"""One forward pass that prefills several prompts, each from the end of its own cached prefix."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from transformers import DynamicCache
from transformers.cache_utils import DummyLayer, DynamicLayer, DynamicSlidingWindowLayer

from omnisteer.compat.modules import intercept_module_call
from omnisteer.engine.prefill.decoder_inputs import DecoderInputs, batch_suffixes
from omnisteer.engine.prefill.prefix_cache import Path, PrefixCache, get_path_length
from omnisteer.engine.runner.kv_cache import KVCacheBatch, pad_states
from omnisteer.engine.runner.model_runner import ForwardOutput, ModelRunner


class SuffixPrefiller:
    """Prefills suffixes with `runner`, and adds their keys and values to `prefix_cache`."""

    def __init__(self, runner: ModelRunner, prefix_cache: PrefixCache) -> None:
        self._runner, self._prefix_cache = runner, prefix_cache
        self._config = runner.adapter.generation_model.config.get_text_config()
        self.layer_types: Sequence[str] = getattr(self._config, "layer_types", None) or ()

    @property
    def is_supported(self) -> bool:
        """Whether every layer's state can be cut at any position. A recurrent state cannot."""
        layer_classes = set(map(type, DynamicCache(config=self._config).layers))
        is_sliceable = layer_classes <= {DynamicLayer, DynamicSlidingWindowLayer, DummyLayer}
        return is_sliceable and self._runner.adapter.steps_together

    def prefill(self, prompts: Sequence[DecoderInputs], paths: Sequence[Path]) -> tuple[KVCacheBatch, ForwardOutput]:
        """The left-padded cache and the last position's output for `prompts`, whose cached prefixes are `paths`."""
        runner, starts = self._runner, list(map(get_path_length, paths))
        cache = self._load_prefixes(paths)
        kwargs = batch_suffixes(prompts, starts, cache, self.layer_types)
        suffix_lengths = [len(prompt) - start for prompt, start in zip(prompts, starts, strict=True)]
        right_padding = max(suffix_lengths) - torch.tensor(suffix_lengths, device=runner.device)
        position = torch.stack([prompt.features["position_ids"][-1] for prompt in prompts], -1)[..., None]

        def run_decoder(run: Callable[..., Any], *_: Any, **__: Any) -> Any:
            output = run(**kwargs)
            output.last_hidden_state = _select_last(output.last_hidden_state, right_padding)
            if output.get("hidden_states"):
                output.hidden_states = tuple(_select_last(states, right_padding) for states in output.hidden_states)
            return output

        # The model's forward runs on a dummy token, for whatever it does between its decoder and its head.
        token = torch.zeros(1, 1, dtype=torch.long, device=runner.device)
        with intercept_module_call(runner.generation_model.get_submodule(runner.adapter.decoder_path), run_decoder):
            output = runner.forward(token, None, position[..., :1, :], None)

        all_layers: list[Any] = cache.layers  # Attention layers only: recurrent models share no prefixes.
        lengths, layers = list(map(len, prompts)), [layer for layer in all_layers if layer.keys is not None]
        for layer in layers if min(suffix_lengths) < max(suffix_lengths) else ():
            layer.keys, layer.values = (
                _shift_right(states, right_padding)[:, :, -max(lengths) :] for states in (layer.keys, layer.values)
            )
        for row, prompt in enumerate(prompts):
            self._prefix_cache.insert(prompt.hashes, partial(_get_last_states, layers, row))
        for layer in (layer for layer in layers if layer.is_sliding):
            layer.cumulative_length = max(lengths)
            layer.keys, layer.values = (
                states[:, :, 1 - layer.sliding_window :] for states in (layer.keys, layer.values)
            )
            layer.record_past = False
        columns = torch.arange(max(lengths), 0, -1, device=runner.device)
        mask = (columns <= torch.tensor(lengths, device=runner.device)[:, None]).long()
        return KVCacheBatch(cache, mask, position, min(lengths) < max(lengths)), output

    def _load_prefixes(self, paths: Sequence[Path]) -> DynamicCache:
        """A cache with a left-padded row for each of `paths`. Its sliding-window layers keep every new position."""
        cache, length = DynamicCache(config=self._config), max(map(get_path_length, paths))
        layers: list[Any] = [layer for layer in cache.layers if type(layer) is not DummyLayer]
        for index, layer in enumerate(layers):
            if layer.is_sliding:
                layer.activate_past_recording()
                layer.cumulative_length = length
            if length:
                stored_length = min(length, layer.sliding_window - 1) if layer.is_sliding else length
                keys, values = (_stack_prefixes(paths, 2 * index + part, stored_length) for part in range(2))
                layer.lazy_initialization(keys, values)
                layer.keys, layer.values = keys, values
        return cache


def _stack_prefixes(paths: Sequence[Path], state_index: int, length: int) -> torch.Tensor:
    """The last `length` positions of `Node.states[state_index]` along each of `paths`, [rows, heads, length, dim]."""
    template = next(path[0][0].states[state_index][:, :0] for path in paths if path)
    rows = {}
    for path in dict.fromkeys(paths):
        parts = [node.states[state_index][:, :count] for node, count in path] or [template]
        rows[path] = pad_states((parts[0] if len(parts) == 1 else torch.cat(parts, 1))[:, -length:], length)
    return rows[paths[0]].expand(len(paths), -1, -1, -1) if len(rows) == 1 else torch.stack([rows[p] for p in paths])


def _get_last_states(layers: Sequence[Any], row: int, count: int) -> list[torch.Tensor]:
    return [states[row, :, -count:] for layer in layers for states in (layer.keys, layer.values)]


def _select_last(states: torch.Tensor, right_padding: torch.Tensor) -> torch.Tensor:
    """Each row's last real position, [..., rows, 1, hidden], of `states` [..., rows, positions, hidden]."""
    rows = torch.arange(len(right_padding), device=states.device)
    return states[..., rows, -1 - right_padding.to(states.device), :].unsqueeze(-2)


def _shift_right(states: torch.Tensor, shifts: torch.Tensor) -> torch.Tensor:
    """Rotate each row of `states` [rows, heads, positions, dim], which turns right padding into left padding."""
    columns = (torch.arange(states.shape[2], device=states.device) - shifts.to(states.device)[:, None]) % states.shape[
        2
    ]
    return states.gather(2, columns[:, None, :, None].expand_as(states))
