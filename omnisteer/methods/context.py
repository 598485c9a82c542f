"""The interface through which a method's `setup` reads the model."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch

from omnisteer.errors import OmnisteerError
from omnisteer.modalities import Evidence

Conversation = Sequence[Mapping[str, Any]]


class CalibrationRequiredError(OmnisteerError):
    """A method needs a calibration that is not stored, and `ModelContext.allows_calibration` is false."""


class ModelContext(Protocol):
    """The model that a method is set up for.

    Attributes:
        allows_calibration: Whether `setup` may run the model on many prompts. A server forbids it by default.
        artifacts: An in-memory cache, shared by the methods that are set up with this context.
    """

    allows_calibration: bool
    artifacts: dict[Any, Any]

    @property
    def model_name(self) -> str: ...

    @property
    def checkpoint_directory(self) -> Path | None:
        """None for a model that was not loaded from a local directory."""

    @property
    def hidden_size(self) -> int:
        """The size of the head's input."""

    @property
    def layer_count(self) -> int:
        """The number of decoder layers."""

    @property
    def device(self) -> torch.device:
        """The device of the head, and so of the logits."""

    @property
    def modalities(self) -> Evidence:
        """The modalities that the model takes."""

    @property
    def accepts_conversations(self) -> bool:
        """False for a language model that is given `inputs_embeds`, on which `collect_head_inputs` cannot run."""

    @property
    def fingerprints(self) -> Sequence[str]:
        """The fingerprints that a stored artifact may carry, the current one first. The first use reads all weights."""

    def describe_mismatch(self, fingerprint: str) -> str | None:
        """How the model differs from the one with `fingerprint`, or None if it does not."""

    def has_same_adapters(self, fingerprint: str) -> bool:
        """Whether the PEFT adapters are now in the state that `fingerprint` records. It reads no weights."""

    def collect_head_inputs(
        self, conversations: Sequence[Conversation], *, modality: str | None = None, use_prompt_options: bool = True
    ) -> torch.Tensor:
        """The head's input at each conversation's last prompt token: float32 [conversations, hidden], on the CPU.

        Under `accelerate launch`, every process must call it. They split the conversations, and all get the result.

        Args:
            modality: Raise unless each conversation holds this modality and no other media.
            use_prompt_options: False ignores the processor's system prompt, template variables and media limits.
        """

    def get_shared_value[Value](self, value: Value | None) -> Value | None:
        """The first `value` that is not None among the workers of a benchmark. Every worker must call it."""
