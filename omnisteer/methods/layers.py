"""The base class of methods that act inside the decoder, and the contexts that their hooks receive."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from omnisteer.errors import OmnisteerError
from omnisteer.methods.base import Branch, Method
from omnisteer.modalities import MODALITIES, Evidence

# Each token has one role. "template" is the rest of the prompt, and "prompt_end" is the prompt's last token.
TOKEN_ROLES = (*MODALITIES, "question", "template", "prompt_end", "reply")
PADDING_ROLE = -1


@dataclass(frozen=True, eq=False)
class LayerContext:
    """Describes one call of a hook, on rows that hold the same evidence.

    Attributes:
        layer: The index of the layer, as in `output_hidden_states`: 0 is the embeddings, 1 the first decoder layer.
        layer_count: The number of decoder layers.
        branch: The branch that these rows hold.
        present: The evidence in their full prompts.
        focus: The result of `Method.focus` for them.
        is_prefill: Whether this forward pass runs the prompt. Later ones run only new reply tokens.
        state: Shared by all hooks and branches of these rows, and emptied after each step. At each layer, the hooks
            of the other branches run before that of the full prompt.
        stream: The index of the residual stream. Always 0 unless `LayerMethod.edits_all_streams` is set.
        get_roles: Returns indices into `TOKEN_ROLES` for all tokens so far, [rows, tokens]. Padding is -1.
        position_count: The number of tokens in this forward pass, which are the last of those.
    """

    layer: int
    layer_count: int
    branch: Branch
    present: Evidence
    focus: Evidence
    is_prefill: bool
    state: dict[Any, Any]
    stream: int
    get_roles: Callable[[], torch.Tensor]
    position_count: int

    @property
    def is_full(self) -> bool:
        """Whether `branch` is the full prompt."""
        return self.branch == Branch(self.present)

    def get_mask(self, *roles: str) -> torch.Tensor:
        """Whether each position of this forward pass has one of `roles`: bool [rows, positions, 1]."""
        return self._match_roles(roles, self.position_count)[..., None]

    def _match_roles(self, roles: Iterable[str], token_count: int) -> torch.Tensor:
        actual = self.get_roles()[:, -token_count:]
        mask = torch.zeros_like(actual, dtype=torch.bool)
        for role in roles:
            mask |= actual == get_role_index(role)
        return mask


@dataclass(frozen=True, eq=False)
class AttentionContext(LayerContext):
    """A `LayerContext` for one attention module.

    Attributes:
        key_count: The number of keys, which belong to the last tokens so far. A sliding window holds fewer than all.
        compute_weights: Maps the index of one position of each row, [rows], to that position's attention weights
            before any bias: float32 [rows, heads, keys].
    """

    key_count: int
    compute_weights: Callable[[torch.Tensor], torch.Tensor]

    def get_query_mask(self, *roles: str) -> torch.Tensor:
        """Whether each attending position has one of `roles`: bool [rows, 1, positions, 1]."""
        return self.get_mask(*roles)[:, None]

    def get_key_mask(self, *roles: str) -> torch.Tensor:
        """Whether each attended position has one of `roles`: bool [rows, 1, 1, keys]."""
        return self._match_roles(roles, self.key_count)[:, None, None]


@dataclass(frozen=True, kw_only=True)
class LayerMethod(Method):
    """A method that reads or edits the decoder's layers. Override `edit_layer`, `attention_bias` or both.

    The hooks run on every branch of a steered row, in the prefill and in each decoding step. Queries run without them.

    Attributes:
        edits_all_streams: Gemma 3n has several parallel residual streams. `edit_layer` is called on the first, which
            attention reads, or with this flag on each in turn.
    """

    edits_layers = True
    edits_all_streams: ClassVar[bool] = False

    def select_layers(self, layer_count: int) -> Iterable[int]:
        """The layers at which the hooks run, from 0 (the embeddings) to `layer_count`. -1 is the last."""
        return range(1, layer_count + 1)

    def edit_layer(self, hidden: torch.Tensor, context: LayerContext) -> torch.Tensor | None:
        """The replacement for a layer's output `hidden`, [rows, positions, hidden]. None leaves it unchanged."""
        return None

    def attention_bias(self, context: AttentionContext) -> torch.Tensor | None:
        """A term added to a layer's attention logits, broadcastable to [rows, heads, positions, keys], or None."""
        return None

    def resolve_layers(self, layer_count: int) -> frozenset[int]:
        """The result of `select_layers`, validated and with negative indices resolved."""
        layers = list(self.select_layers(layer_count))
        if not layers or not all(layer in range(-layer_count, layer_count + 1) for layer in layers):
            raise OmnisteerError(
                f"Mode {self.name!r} selects the layers {layers}. Select one or more integers from 0 (the embeddings) "
                f"to {layer_count} (this model's last layer)."
            )
        return frozenset(int(layer) % (layer_count + 1) for layer in layers)


def get_role_index(role: str) -> int:
    """The index of `role` in `TOKEN_ROLES`."""
    if role not in TOKEN_ROLES:
        raise OmnisteerError(f"A token's role is one of {', '.join(TOKEN_ROLES)}, not {role!r:.80}.")
    return TOKEN_ROLES.index(role)
