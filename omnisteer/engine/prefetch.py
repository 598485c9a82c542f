"""Decodes media and runs the processor in threads, one batch ahead of the model."""

import copy
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, pairwise
from typing import Any

from transformers import BatchFeature

from omnisteer.inputs.chat import Conversation
from omnisteer.inputs.conversation import prepare
from omnisteer.inputs.media_cache import MediaCache, attach_media_cache

_THREAD_COUNT = 4


def prefetch_inputs(processor: Any, batches: Iterable[Sequence[Conversation]]) -> Iterator[list[Future[BatchFeature]]]:
    """Yield `prepare`'s output for each conversation of each batch. The next batch is prepared meanwhile."""
    local, processor = threading.local(), attach_media_cache(processor, MediaCache())

    def prepare_in_thread(conversation: Conversation) -> BatchFeature:
        if not hasattr(local, "processor"):
            local.processor = copy.deepcopy(processor)  # A tokenizer keeps each call's padding as its state.
        return prepare(local.processor, conversation)

    pool = ThreadPoolExecutor(_THREAD_COUNT)
    try:
        futures = ([pool.submit(prepare_in_thread, conversation) for conversation in batch] for batch in batches)
        yield from (batch for batch, _ in pairwise(chain(futures, [[]])))
    finally:
        pool.shutdown(cancel_futures=True)
