"""The request interface that the transformers engine and the vLLM engine share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import BatchFeature

from omnisteer.engine.prompts import TokenPrompts
from omnisteer.engine.request import Request, RequestOutput
from omnisteer.errors import OmnisteerError
from omnisteer.inputs.chat import Conversation
from omnisteer.inputs.conversation import prepare
from omnisteer.inputs.media_cache import MediaCache, attach_media_cache, move_inputs
from omnisteer.methods import Method
from omnisteer.modalities import MODALITY_OF
from omnisteer.models.adapters import Adapter

type EngineFactory = Callable[[Adapter], BaseEngine]

_engine_factories: dict[nn.Module, EngineFactory] = {}  # By the model's head.


class BaseEngine(ABC):
    """Runs requests on the model of `adapter`. `device` is where it takes their inputs."""

    def __init__(self, adapter: Adapter, device: torch.device) -> None:
        self.adapter, self.device = adapter, device
        self._media_cache = MediaCache()

    @property
    @abstractmethod
    def has_unfinished_requests(self) -> bool:
        """Whether `step` has outputs left to return."""

    @abstractmethod
    def add_request(self, request: Request) -> RequestOutput:
        """Queue `request`. The returned output is updated by `step`."""

    @abstractmethod
    def abort(self, output: RequestOutput) -> None:
        """Drop the request of `output`."""

    @abstractmethod
    def step(self) -> list[RequestOutput]:
        """Advance the requests, and return the outputs that may have changed, each by any number of tokens."""

    @abstractmethod
    def generate(
        self, requests: Iterable[Request], on_step: Callable[[list[RequestOutput]], None] = lambda outputs: None
    ) -> list[RequestOutput]:
        """Run `requests` to their ends, and return their outputs in order. An exception drops them all.

        `on_step` is called after each step, with the outputs that it advanced.
        """

    @property
    def is_healthy(self) -> bool:
        """False once a process that the engine depends on has ended. Any thread may read it."""
        return True

    def check_method(self, method: Method) -> None:  # noqa: B027 (most engines run every method)
        """Raise if this engine cannot run `method` exactly."""

    def export_metrics(self) -> bytes:
        """The engine's own metrics, in Prometheus's text format. Any thread may call it."""
        return b""

    def describe(self) -> dict[str, Any]:
        """The "device" that runs the model. "engine_options", if any, are settings that change the replies."""
        return {"device": self.device.type}

    def prepare_prompt(self, conversation: Conversation, inputs: BatchFeature | None = None) -> TokenPrompts:
        """The prompt of one `conversation`, on `device`. `inputs` is `prepare`'s output, if it has run."""
        if inputs is None:
            inputs = prepare(attach_media_cache(self.adapter.processor, self._media_cache), conversation)
        prompts = TokenPrompts(self.adapter, move_inputs(inputs, self.device, self.adapter.generation_model.dtype))
        parts = [part for turn in conversation if not isinstance(turn["content"], str) for part in turn["content"]]
        for media_type in {part["type"] for part in parts if part.get("evidence") is not False} & MODALITY_OF.keys():
            if MODALITY_OF[media_type] not in prompts.present[0]:
                raise OmnisteerError(f"This model cannot take {media_type}. Leave it out, or choose a model that can.")
        if (length := prompts.mask.shape[1]) >= self.adapter.context_length:
            raise OmnisteerError(
                f"The prompt has {length} tokens, and the model's context holds {self.adapter.context_length}. "
                "Shorten it, or lower max_frames or max_pixels."
            )
        return prompts


@contextmanager
def use_engine_factory(adapter: Adapter, factory: EngineFactory) -> Iterator[None]:
    """Until the block ends, `build_request_engine` calls `factory` for the model of `adapter`."""
    _engine_factories[adapter.head] = factory
    try:
        yield
    finally:
        del _engine_factories[adapter.head]


def get_engine_factory(adapter: Adapter) -> EngineFactory | None:
    """The factory that `use_engine_factory` has set for the model of `adapter`, if any."""
    return _engine_factories.get(adapter.head)
