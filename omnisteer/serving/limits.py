"""A server's limits. The command line shows these defaults, so this file imports nothing heavy."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    """Each field is the option of `omnisteer serve` with the same name."""

    max_body_mb: int = 32
    max_prompt_tokens: int = 16_384
    max_tokens: int = 2048
    max_sequences: int = 64
    max_batch_tokens: int = 131_072
    max_queue: int = 16

    @property
    def max_body_bytes(self) -> int:
        return self.max_body_mb * 2**20

    @property
    def max_requests(self) -> int:
        """The requests that are accepted at a time: a full batch of single sequences, and the queue."""
        return self.max_sequences + self.max_queue
