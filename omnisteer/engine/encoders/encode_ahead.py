"""Encodes the assets of several prompts in shared encoder calls. On a GPU, a call is bound by its kernel launches."""

from collections.abc import Sequence

import torch

from omnisteer.engine.encoders.encoder_cache import EncoderCache, EncodingDeferred
from omnisteer.engine.prompts import Prompts
from omnisteer.engine.runner.model_runner import ModelRunner
from omnisteer.engine.sequence import SequenceGroup
from omnisteer.methods import Branch


def encode_ahead(runner: ModelRunner, encoder_cache: EncoderCache, groups: Sequence[SequenceGroup]) -> None:
    """Fill `encoder_cache`, which `runner` must be using, for the one-row prompts of `groups`.

    Each round runs every prompt up to its first batchable asset that is not cached, and then encodes those assets.
    """
    branches: dict[Prompts, Branch] = {}
    for prompts, _, branch in (group.get_key(Branch(group.present)) for group in groups):
        if len(prompts.present) == 1 and branch.keep - {"text"}:
            branches.setdefault(prompts, branch)
    pending = [prompts.get_inputs(branch) for prompts, branch in branches.items()]
    while len(pending) > 1:
        deferred = []
        with encoder_cache.defer_encoding():
            for inputs in pending:
                try:  # The positions are not used, so the model need not compute them.
                    runner.embed(inputs | {"position_ids": torch.zeros_like(inputs["attention_mask"])})
                except EncodingDeferred:
                    deferred.append(inputs)
        pending = deferred
