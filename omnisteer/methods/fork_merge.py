"""Fork-Merge Decoding (Jung et al., arXiv 2505.20873)."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from omnisteer.errors import UnsupportedError
from omnisteer.methods.base import Branch, Method
from omnisteer.methods.context import ModelContext
from omnisteer.methods.layers import AttentionContext, LayerContext, LayerMethod
from omnisteer.modalities import Evidence

_MEDIA = ("vision", "audio")


@dataclass(frozen=True, kw_only=True)
class ForkMerge(LayerMethod):
    """Runs a copy of the prompt with muted audio and one with zeroed pixels up to `layer`, and merges their states.

    At a vision or audio position, the copy that has that modality gets the weight alpha and the other 1 - alpha.
    Elsewhere they are averaged. The merged states replace the full prompt's, which runs the remaining layers.

    Attributes:
        layer: The number of layers before the merge. By default a quarter of the decoder, rounded up.
        alpha: By default, for each copy and prompt, the share of the last prompt token's attention to media that
            goes to the copy's own modality, summed over the heads of the layers before the merge.
    """

    name = "fork_merge"
    edits_all_streams = True

    layer: int | None = None
    alpha: float | None = None

    def __post_init__(self) -> None:
        if self.layer is not None:
            self._check_range("layer", 1, integer=True)
        if self.alpha is not None:
            self._check_range("alpha", 0, 1)

    def setup(self, model: ModelContext) -> Method:
        self.resolve_layers(model.layer_count)
        return self

    def needs(self) -> Evidence:
        return frozenset(_MEDIA)

    def applies(self, present: Evidence) -> bool:
        return self.needs() <= present

    def branches(self, present: Evidence) -> tuple[Branch, ...]:
        return Branch(present, mute_audio=True), Branch(present, pixel_transform=torch.zeros_like)

    def select_layers(self, layer_count: int) -> Iterable[int]:
        return range(1, self._get_merge_layer(layer_count) + 1)

    def attention_bias(self, context: AttentionContext) -> None:
        """Accumulates each copy's attention to vision and to audio, [2, rows], and adds no bias."""
        if self.alpha is None and context.is_prefill and not context.is_full:
            weights = context.compute_weights(context.get_mask("prompt_end")[..., 0].long().argmax(1))
            totals = torch.stack([(weights * context.get_key_mask(name)[:, 0]).sum((1, 2)) for name in _MEDIA])
            previous = context.state.get(context.branch, torch.zeros_like(totals))
            context.state[context.branch] = totals + previous.to(totals.device)

    def edit_layer(self, hidden: torch.Tensor, context: LayerContext) -> torch.Tensor | None:
        if context.layer != self._get_merge_layer(context.layer_count):
            return None
        is_vision, is_audio = map(context.get_mask, _MEDIA)
        if not context.is_full:
            context.state[context.branch, context.stream] = hidden, is_vision
            return None
        copies = [context.state[branch, context.stream] for branch in self.branches(context.present)]
        if context.is_prefill and not all(mask.equal(is_vision) for _, mask in copies):
            raise UnsupportedError(
                "Mode 'fork_merge' merges by position, and this model prunes other video tokens once the pixels are "
                "zeroed. Set model.video_pruning_rate = 0."
            )
        vision_alpha, audio_alpha = (self._compute_alpha(index, context, hidden.device) for index in range(2))
        weight = torch.where(is_vision, vision_alpha, torch.where(is_audio, 1 - audio_alpha, 0.5))
        return weight * copies[0][0] + (1 - weight) * copies[1][0]

    def _get_merge_layer(self, layer_count: int) -> int:
        return self.layer or -(-layer_count // 4)

    def _compute_alpha(self, index: int, context: LayerContext, device: torch.device) -> torch.Tensor | float:
        """The weight of the copy that has the modality `_MEDIA[index]`, [rows, 1, 1]. 0.5 if it attends to no media."""
        totals = context.state.get(self.branches(context.present)[index])
        if totals is None:
            return 0.5 if self.alpha is None else self.alpha
        totals = totals.to(device) + (totals.to(device).sum(0) == 0)
        return (totals[index] / totals.sum(0))[:, None, None]
