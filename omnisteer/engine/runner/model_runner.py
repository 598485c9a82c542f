"""Runs a weight-sharing copy of the model up to its head's input, and from there to the logits.

Every branch goes through the model's own `forward`, on the inputs of a conversation that really lacks the part. So
positions, masks and side inputs are the model's own work, and only the encoders' outputs are reused.
"""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from omnisteer.compat.modules import intercept_module_call, shallow_copy_module
from omnisteer.compat.transformers import compute_position_ids
from omnisteer.engine.encoders.encoder_cache import EncoderCache
from omnisteer.engine.runner.cpu_kernels import patch_cpu_linear_layers
from omnisteer.engine.runner.kv_cache import KVCacheBatch
from omnisteer.errors import UnsupportedError
from omnisteer.models.adapters import Adapter


@dataclass(frozen=True)
class ForwardOutput:
    """One forward pass, short of the head."""

    hidden: torch.Tensor  # The head's input, [rows, positions, hidden].
    outputs: Any  # The model's own output, whose logits mean nothing.


@dataclass(frozen=True)
class EmbeddedPrompt:
    """One prompt, with its media encoded."""

    arguments: dict[str, Any]  # The model's keyword arguments.
    mask: torch.Tensor
    position: torch.Tensor  # The last token's.
    decoder_kwargs: dict[str, Any]  # The arguments that the model passes to its decoder.


class ModelRunner:
    """Not thread-safe: each call of a steered model creates its own."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.generation_model: Any = shallow_copy_module(adapter.generation_model)
        self.device = (
            adapter.generation_model.device if adapter.generation_model.device.type != "meta" else torch.device("cpu")
        )
        self._parameters = set(inspect.signature(type(self.generation_model).forward).parameters)
        self._decoder = self.generation_model.get_submodule(adapter.decoder_path)
        self._head = self.generation_model.get_submodule(adapter.head_path)
        patch_cpu_linear_layers(self.generation_model)
        weight = self._head.weight
        dtype = weight.dtype if weight.is_floating_point() else self.generation_model.dtype
        vocab_size = getattr(self._head, "out_features", len(weight))
        self._dummy_logits = torch.linspace(-99, 99, vocab_size, device=self.device).to(dtype).view(1, 1, -1)
        self.should_compile = False  # Whether the user has asked for a compiled decoding step.
        self.graph_pool: Any = None  # This model's CUDA graphs.
        self._head_is_last: bool | None = None
        self._decoder_output: Any = None

    def fork(self) -> ModelRunner:
        """A runner on another copy of the model, for another call."""
        forked = ModelRunner(self.adapter)
        forked._head_is_last, forked._decoder_output = self._head_is_last, self._decoder_output
        return forked

    @contextmanager
    def use_encoder_cache(self, encoder_cache: EncoderCache) -> Iterator[None]:
        """Within this context, the encoders' outputs are read from and stored in `encoder_cache`."""
        with ExitStack() as stack:
            for path in self.adapter.encoder_paths:
                stack.enter_context(
                    intercept_module_call(self.generation_model.get_submodule(path), partial(encoder_cache.call, path))
                )
            yield

    def prefill(
        self, inputs: Mapping[str, Any], *, keep_all_positions: bool = False
    ) -> tuple[KVCacheBatch, ForwardOutput]:
        arguments, mask, positions = self._prepare_prefill_arguments(inputs, keep_all_positions)
        output = self._run(arguments)
        if not keep_all_positions:
            output = ForwardOutput(output.hidden[:, -1:].clone(), output.outputs)
        return _build_cache_batch(output.outputs, mask, positions), output

    def embed(self, inputs: Mapping[str, Any]) -> EmbeddedPrompt:
        """Run one prompt as far as its decoder."""

        def stop(_: Any, *args: Any, **kwargs: Any) -> None:
            raise _DecoderReached(inspect.signature(self._decoder.forward).bind_partial(*args).arguments | kwargs)

        arguments, mask, positions = self._prepare_prefill_arguments(inputs, False)
        with intercept_module_call(self._decoder, stop):
            try:
                self.generation_model(**arguments, use_cache=True, return_dict=True)
            except _DecoderReached as decoder_kwargs:
                return EmbeddedPrompt(arguments, mask, positions[..., -1:], decoder_kwargs.args[0])
        raise self._build_missing_call_error("decoder")

    def prefill_from_embeds(
        self, prompts: Sequence[EmbeddedPrompt], decoder_kwargs: Mapping[str, Any], mask: torch.Tensor
    ) -> tuple[KVCacheBatch, ForwardOutput]:
        """Continue from `embed`, with the decoder's arguments and the mask for all these prompts together."""
        with intercept_module_call(self._decoder, lambda run, *_, **__: run(**decoder_kwargs)):
            output = self._run(prompts[0].arguments)
        batch = _build_cache_batch(output.outputs, mask, torch.cat([prompt.position for prompt in prompts], -2))
        return batch, ForwardOutput(output.hidden[:, -1:].clone(), output.outputs)

    def decode_step(self, batch: KVCacheBatch, tokens: torch.Tensor, **options: Any) -> ForwardOutput:
        """Extend the rows by tokens [rows, count]."""
        mask = torch.ones_like(tokens)
        positions = batch.position + mask.cumsum(1)
        batch.mask, batch.position = torch.cat([batch.mask, mask], 1), positions[..., -1:]
        # Inference mode saves a tenth of a CPU step, but its tensors must not be modified or returned to the user.
        is_internal = batch.can_crop and not options and not torch.is_grad_enabled()
        with batch.enable_preallocation(), torch.inference_mode() if is_internal else nullcontext():
            return self.forward(tokens, batch.mask if batch.padded else None, positions, batch.cache, **options)

    def forward(
        self, tokens: torch.Tensor, mask: torch.Tensor | None, positions: torch.Tensor, cache: Any, **options: Any
    ) -> ForwardOutput:
        position_kwargs = {"position_ids": positions} if "position_ids" in self._parameters else {}
        return self._run({"input_ids": tokens, "attention_mask": mask, "cache": cache, **position_kwargs, **options})

    def compute_logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """Float32 logits from the head's input, with whatever the model does after its head, such as a soft cap."""
        if self._head_is_last:
            return self._head(hidden).float()
        with (
            intercept_module_call(self._decoder, lambda *_, **__: self._decoder_output),
            intercept_module_call(self._head, lambda run, *_, **__: run(hidden)),
        ):
            token = torch.zeros(1, 1, dtype=torch.long, device=self.device)
            return self.generation_model(input_ids=token, use_cache=False, return_dict=True).logits.float()

    def _prepare_prefill_arguments(
        self, inputs: Mapping[str, Any], keep_all_positions: bool
    ) -> tuple[dict[str, Any], torch.Tensor, torch.Tensor]:
        arguments = dict(inputs)
        mask = arguments["attention_mask"]
        positions = arguments.pop("position_ids", None)
        if positions is None:
            positions = compute_position_ids(self.generation_model, arguments)
        positions = positions.expand(*positions.shape[:-2], len(mask), -1)
        if "position_ids" in self._parameters:
            arguments["position_ids"] = positions
        if "logits_to_keep" in self._parameters and not keep_all_positions:
            arguments["logits_to_keep"] = 1
        if "mm_encoder_outputs" in arguments:
            arguments["mm_encoder_outputs"] = dict(arguments["mm_encoder_outputs"])
        if mask.all():
            arguments["attention_mask"] = None
        return arguments, mask, positions

    def _run(self, arguments: Mapping[str, Any]) -> ForwardOutput:
        head_inputs: list[torch.Tensor] = []

        def capture_head_input(_: Any, hidden: torch.Tensor) -> torch.Tensor:
            head_inputs.append(hidden)
            return self._dummy_logits.clone()

        with (
            intercept_module_call(self._head, capture_head_input),
            self._decoder.register_forward_hook(self._store_decoder_output),
        ):
            outputs = self.generation_model(**arguments, use_cache=True, return_dict=True)
        if len(head_inputs) != 1 or self._decoder_output is None:
            raise self._build_missing_call_error("head" if len(head_inputs) != 1 else "decoder")
        if self._head_is_last is None:
            after_head = outputs.logits.to(self.device).float()
            self._head_is_last = torch.equal(after_head, self._dummy_logits.float())
        return ForwardOutput(head_inputs[0], outputs)

    def _store_decoder_output(self, _: Any, __: Any, output: Any) -> None:
        if self._decoder_output is None:
            self._decoder_output = type(output)(last_hidden_state=output.last_hidden_state[:1, -1:].detach().clone())

    def _build_missing_call_error(self, part: str) -> UnsupportedError:
        return UnsupportedError(
            f"{type(self.generation_model).__name__}.forward does not call its {part} once. Register an "
            "adapter that sets "
            f"{part}_path, and do not replace the model's forward before wrapping it."
        )


class _DecoderReached(Exception):
    """Carries the decoder's arguments out of a forward pass."""


def _build_cache_batch(outputs: Any, mask: torch.Tensor, positions: torch.Tensor) -> KVCacheBatch:
    cache, padded = outputs.cache, not bool(mask.all())
    if not padded:  # Some models prune video tokens on the way in.
        mask = mask[:, : int(cache.get_seq_length()) or None]
    return KVCacheBatch(cache, mask.long(), positions[..., -1:], padded)
