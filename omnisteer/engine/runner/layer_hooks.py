"""Runs the hooks of layer methods on their own rows of a forward pass, on the weight-sharing copy of the model."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, cast

import torch
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from omnisteer.engine.runner.attention import AttentionCall, intercept_attention
from omnisteer.engine.runner.model_runner import ModelRunner
from omnisteer.engine.sequence import SequenceGroup
from omnisteer.engine.token_roles import assign_roles, prune_roles
from omnisteer.errors import OmnisteerError, UnsupportedError
from omnisteer.methods import Branch
from omnisteer.methods.layers import PADDING_ROLE, AttentionContext, LayerContext, LayerMethod, get_role_index
from omnisteer.models.adapters.structure import find_attention_modules


@dataclass(eq=False)
class _Bucket:
    """The rows of a forward pass that one call of a hook serves. `mask` is their attention mask, [rows, tokens]."""

    runner: ModelRunner
    groups: tuple[SequenceGroup, ...]
    branch: Branch
    rows: torch.Tensor
    mask: torch.Tensor
    layers: frozenset[int]
    context_fields: dict[str, Any]

    @property
    def method(self) -> LayerMethod:
        return cast(LayerMethod, self.groups[0].method)

    @cached_property
    def roles(self) -> torch.Tensor:
        """Follows `mask`, so padding may be anywhere in a row. Every token after the prompt is a reply token."""
        reply = get_role_index("reply")
        prompt_roles = pad_sequence([self._get_prompt_roles(group) for group in self.groups], True, reply)
        indices = (self.mask.cumsum(1) - 1).clamp(0, prompt_roles.shape[1])
        return pad(prompt_roles, (0, 1), value=reply).gather(1, indices).masked_fill(self.mask == 0, PADDING_ROLE)

    def prune(self, embeds: torch.Tensor) -> None:
        """Follow a model that drops video tokens before its first layer, whose input is `embeds`."""
        if len(embeds) > 1 or not self.mask.all():
            raise UnsupportedError("This model prunes video tokens, so a layer method needs a batch of one prompt.")
        (group,) = self.groups
        prompts, row, branch = group.get_key(self.branch)
        roles, embedding = self._get_prompt_roles(group), self.runner.generation_model.get_input_embeddings()
        pruned = prune_roles(roles.cpu(), prompts.get_token_ids(branch)[row], embeds[0], embedding)
        group.token_roles[self.branch], self.mask = pruned.to(roles.device), self.mask[:, : len(pruned)]

    def describe(self, layer: int, position_count: int, device: torch.device, stream: int = 0) -> dict[str, Any]:
        """The fields of a `LayerContext`."""
        fields = {"layer": layer, "position_count": position_count, "stream": stream}
        return self.context_fields | fields | {"get_roles": lambda: self.roles.to(device)}

    def _get_prompt_roles(self, group: SequenceGroup) -> torch.Tensor:
        if self.branch not in group.token_roles:
            roles = assign_roles(self.runner.adapter, *group.get_key(self.branch))
            group.token_roles[self.branch] = roles.to(self.mask.device)
        return group.token_roles[self.branch]


@dataclass
class LayerHooks:
    """The hooks of `groups`, whose `has_hooks` is true, for one step, which may take several forward passes.

    A group's full prompt must run in the same pass as its other branches, or in a later one.
    """

    runner: ModelRunner
    groups: Sequence[SequenceGroup]
    is_prefill: bool
    _states: dict[tuple[SequenceGroup, ...], dict[Any, Any]] = field(default_factory=dict)

    @contextmanager
    def install(self, rows: Mapping[tuple[SequenceGroup, Branch], int], mask: torch.Tensor) -> Iterator[None]:
        """Hook one forward pass, which holds these `rows`. Its `mask`, [rows, tokens], includes the cached tokens."""
        layers = self.runner.generation_model.get_submodule(self.runner.adapter.layers_path)
        buckets = self._build_buckets(rows, mask, len(layers))
        if buckets and any(layer.training and getattr(layer, "gradient_checkpointing", False) for layer in layers):
            raise UnsupportedError(
                "Gradient checkpointing would recompute the layers without this mode's hooks. Call model.eval() or "
                "model.gradient_checkpointing_disable()."
            )
        with ExitStack() as stack:
            if buckets:
                stack.enter_context(layers[0].register_forward_pre_hook(partial(_edit_embeddings, buckets)))
            pending: set[tuple[int, torch.nn.Module]] = set()  # The attention modules that have not called their hook.
            for index, layer in enumerate(layers, 1):
                if editors := _select_buckets(buckets, index, "edit_layer"):
                    # Before the hook behind `output_hidden_states`, so that it records the edited states.
                    stack.enter_context(
                        layer.register_forward_hook(partial(_edit_output, editors, index), prepend=True)
                    )
                if readers := _select_buckets(buckets, index, "attention_bias"):
                    for module in find_attention_modules(layer):
                        pending.add(key := (index, module))
                        stack.enter_context(intercept_attention(module, partial(_collect_bias, readers, key, pending)))
            _require_attention(buckets, {index for index, _ in pending})
            yield
        if pending:
            raise UnsupportedError(
                f"{type(pending.pop()[1]).__name__} does not use transformers' AttentionInterface, so attention_bias "
                "cannot run on this model."
            )

    def _build_buckets(
        self, rows: Mapping[tuple[SequenceGroup, Branch], int], mask: torch.Tensor, layer_count: int
    ) -> list[_Bucket]:
        members: dict[Any, list[SequenceGroup]] = defaultdict(list)
        for group in self.groups:
            for branch in group.method_branches:
                if (group, branch) in rows:
                    members[id(group.method), group.present, group.focus, branch].append(group)
        buckets = []
        for (_, present, focus, branch), groups in sorted(members.items(), key=lambda item: _is_full(*item[0][1:])):
            index = torch.tensor([rows[group, branch] for group in groups], device=mask.device)
            fields = {"layer_count": layer_count, "branch": branch, "present": present, "focus": focus}
            fields |= {"is_prefill": self.is_prefill, "state": self._states.setdefault(tuple(groups), {})}
            layers = cast(LayerMethod, groups[0].method).resolve_layers(layer_count)
            buckets.append(_Bucket(self.runner, tuple(groups), branch, index, mask[index].long(), layers, fields))
        return buckets


def _is_full(present: frozenset[str], _: frozenset[str], branch: Branch) -> bool:
    return branch == Branch(present)


def _overrides(bucket: _Bucket, hook: str) -> bool:
    return getattr(type(bucket.method), hook) is not getattr(LayerMethod, hook)


def _select_buckets(buckets: list[_Bucket], layer: int, hook: str) -> list[_Bucket]:
    return [bucket for bucket in buckets if layer in bucket.layers and _overrides(bucket, hook)]


def _require_attention(buckets: list[_Bucket], attention_layers: set[int]) -> None:
    for bucket in buckets:
        is_attention_only = _overrides(bucket, "attention_bias") and not _overrides(bucket, "edit_layer")
        if is_attention_only and bucket.layers.isdisjoint(attention_layers):
            raise UnsupportedError(
                f"Mode {bucket.method.name!r} biases attention at the layers {sorted(bucket.layers)}, and none of them "
                "has any in this model. Select other layers."
            )


def _edit_embeddings(buckets: list[_Bucket], _: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    for bucket in buckets:
        if bucket.context_fields["is_prefill"] and args[0].shape[-2] < bucket.mask.shape[1]:
            bucket.prune(args[0])
    return _edit_output(_select_buckets(buckets, 0, "edit_layer"), 0, None, None, args)


def _edit_output(buckets: list[_Bucket], layer: int, _: Any, __: Any, output: Any) -> Any:
    hidden = output[0] if isinstance(output, tuple) else output
    streams = list(hidden) if hidden.ndim == 4 else [hidden]  # Gemma 3n stacks its streams on a leading axis.
    for bucket in buckets:
        rows, is_token = bucket.rows.to(hidden.device), bucket.mask[:, -hidden.shape[-2] :, None].to(hidden.device) > 0
        for stream in range(len(streams) if bucket.method.edits_all_streams else 1):
            context = LayerContext(**bucket.describe(layer, hidden.shape[-2], hidden.device, stream))
            states = streams[stream][rows]
            if (edited := bucket.method.edit_layer(states.clone(), context)) is not None:
                _check_shape(bucket, "edit_layer", edited, states.shape, can_broadcast=False)
                streams[stream] = streams[stream].index_copy(0, rows, torch.where(is_token, edited.to(states), states))
    hidden = torch.stack(streams) if hidden.ndim == 4 else streams[0]
    return (hidden, *output[1:]) if isinstance(output, tuple) else hidden


def _collect_bias(
    buckets: list[_Bucket], key: tuple[int, Any], pending: set[tuple[int, Any]], call: AttentionCall
) -> torch.Tensor | None:
    """The buckets' biases in one tensor, with zeros for the other rows."""
    pending.discard(key)
    (row_count, head_count, position_count, _), key_count = call.query.shape, call.key.shape[2]
    total = None
    for bucket in buckets:
        fields, rows = bucket.describe(key[0], position_count, call.key.device), bucket.rows.to(call.key.device)
        context = AttentionContext(**fields, key_count=key_count, compute_weights=partial(call.compute_weights, rows))
        if (bias := bucket.method.attention_bias(context)) is not None:
            _check_shape(bucket, "attention_bias", bias, (len(rows), head_count, position_count, key_count))
            bias = bias.to(rows.device, torch.float32)[(None,) * (4 - bias.ndim)].expand(len(rows), -1, -1, -1)
            bias = bias.new_zeros(row_count, *bias.shape[1:]).index_copy(0, rows, bias)
            total = bias if total is None else total + bias
    return total


def _check_shape(bucket: _Bucket, hook: str, result: Any, shape: Sequence[int], *, can_broadcast: bool = True) -> None:
    actual = list(result.shape) if isinstance(result, torch.Tensor) else type(result).__name__
    is_broadcastable = (
        isinstance(actual, list)
        and len(actual) <= len(shape)
        and all(size in (1, expected) for size, expected in zip(actual[::-1], shape[::-1], strict=False))
    )
    if not (is_broadcastable if can_broadcast else actual == list(shape)):
        raise OmnisteerError(
            f"{type(bucket.method).__name__}.{hook} returned {actual}. Return None, or a tensor "
            f"{'broadcastable to' if can_broadcast else 'of shape'} {list(shape)}."
        )
