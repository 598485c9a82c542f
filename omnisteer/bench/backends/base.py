"""What the runner needs of a model, local or served."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from omnisteer.bench.samples import Sample


@dataclass(frozen=True)
class Job:
    """A batch, and the modes that have yet to answer it."""

    samples: Sequence[Sample]
    modes: Sequence[str]
    max_new_tokens: int
    failed_before: bool = False
    lets_traces_finish: bool = False  # Whether reasoning traces get their own budget, beside max_new_tokens.
    on_sample_finished: Callable[[str], None] = lambda sample_id: None  # A backend may call it within a batch.


@dataclass(frozen=True)
class ModeOutput:
    """One mode's output for one sample, before any scoring."""

    reply: str
    truncated: bool = False
    logits: Mapping[str, list[float]] = field(default_factory=dict)
    reasoning: str = ""  # The trace and the header that came before the reply.
    has_answer: bool = True  # False if the output ended inside its trace.
    forward_tokens: int | None = None  # What the reply would need in a run of this mode alone.
    steering: Mapping[str, Any] | None = None  # The fields of the reply's `SteeringTrace`.
    prompt: str = ""  # The rendered prompt. Only one output of a job needs to hold it.


@dataclass(frozen=True)
class SampleResult:
    """A sample's outputs by mode, or the reason why there are none."""

    id: str
    outputs: Mapping[str, ModeOutput] = field(default_factory=dict)
    error: str | None = None


class EvaluationBackend(Protocol):
    identity: Mapping[str, Any]  # A run resumes only with the same.
    description: Mapping[str, Any]
    modes: Mapping[str, Mapping[str, Any]]  # Each one's "settings", and whether it is a "control".
    notes: Sequence[str]
    batch_size: int

    def run_jobs(self, jobs: Sequence[Job]) -> Iterator[list[SampleResult]]:
        """Yield each job's attempts as soon as they are made."""
