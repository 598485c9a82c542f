"""The members that omnisteer requires of a model, a processor and a tokenizer. transformers' classes have them."""

from collections.abc import Callable
from typing import Any, Protocol


class Model(Protocol):
    """A generative transformers model, or a module that holds one, such as a PEFT model or Qwen-Omni's top class."""

    @property
    def config(self) -> Any: ...

    def get_submodule(self, target: str) -> Any: ...

    def named_modules(self) -> Any: ...


class Tokenizer(Protocol):
    """A transformers tokenizer."""

    @property
    def pad_token_id(self) -> int | None: ...

    @property
    def eos_token_id(self) -> int | None: ...

    @property
    def encode(self) -> Callable[..., list[int]]: ...

    @property
    def decode(self) -> Callable[..., Any]: ...


class Processor(Protocol):
    """A transformers processor, which turns conversations with media into a model's inputs."""

    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def chat_template(self) -> Any: ...

    @property
    def apply_chat_template(self) -> Callable[..., Any]: ...
