"""Runs methods in vLLM's workers: it combines each group's logits, and gives every branch the token of branch 0."""

import inspect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from omnisteer.compat.overrides import override_attributes
from omnisteer.engine.combiner import LogitsCombiner, SteeredLogits
from omnisteer.engine.sequence import SequenceGroup
from omnisteer.errors import OmnisteerError
from omnisteer.integrations.vllm.messages import BranchTag, GroupSpec, deserialize_method, encode_error
from omnisteer.methods import Plain, QueryResult
from omnisteer.methods.plausibility import mask_implausible


class WorkerExtension:
    """The value of vLLM's `worker_extension_cls`, which adds these methods to the platform's worker."""

    model_runner: Any

    def install_steering(self) -> None:
        """Hook into the model runner. The front end calls this once, after vLLM's warm-up."""
        SteeringHooks(self.model_runner).install()
        # vLLM's Qwen-Omni models merge embeddings by modality only if a prefill chunk alternates between video and
        # audio at least twice. Otherwise they merge in item order, which is wrong for a chunk of audio, then video.
        module = inspect.getmodule(type(self.model_runner.model_state.model))
        if hasattr(module, "check_interleaved_audio_video"):
            override_attributes(module, check_interleaved_audio_video=lambda _, __, *counts: all(counts))


@dataclass(eq=False)
class _RequestState:
    """A tagged request in the worker. The state of branch 0 stands for its group."""

    tag: BranchTag
    device: torch.device

    @cached_property
    def group(self) -> SequenceGroup:
        spec: Any = self.tag.spec
        group = _build_group(deserialize_method(spec.method, self.device), spec.present, spec.focus)
        for query, values in zip(group.queries, spec.word_log_probs, strict=True):
            group.query_results[query] = QueryResult(
                torch.empty(0), torch.tensor(values, device=self.device), (), "", str
            )
        return group


@dataclass(frozen=True)
class _Member:
    """A group or an ordinary request that samples in this step. `rows` are its branches' rows of the batch."""

    request_id: str
    rows: list[int]
    state: _RequestState | None

    @property
    def spec(self) -> GroupSpec | None:
        return None if self.state is None else self.state.tag.spec

    def bind_group(self) -> SequenceGroup:
        """The member's group, with the rows as its slots."""
        group = self.state.group if self.state and self.spec else _build_group(Plain(), (), ())
        if len(self.rows) != len(group.branches):
            raise OmnisteerError(
                f"vLLM sampled {len(self.rows)} of a request's {len(group.branches)} branches in one step, so the "
                "request cannot be steered. Every node needs omnisteer's scheduler_cls."
            )
        group.slots = dict(zip(group.branches, self.rows, strict=True))
        return group


class SteeringHooks:
    """Wraps the sampling of vLLM's `GPUModelRunner`. It is also the last of vLLM's logits processors.

    It has the `device` and the `compute_logits` that `LogitsCombiner` reads from a model runner.
    """

    def __init__(self, runner: Any) -> None:
        self._runner, self.device = runner, runner.device
        self._base_add_request, self._base_sample = runner.model_state.add_request, runner.sample
        self._base_logits = runner.model_state.compute_sample_logits
        self._base_reports = runner.prompt_logprobs_worker.compute_prompt_token_id_logprobs
        self._states: dict[int, _RequestState | None] = {}  # By vLLM's request index.
        self._members: list[_Member] = []
        self._reports: dict[str, torch.Tensor] = {}
        self._margins: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._plan: tuple[list[tuple[str, list[int]]], LogitsCombiner, torch.Tensor] | None = None
        self._leader_rows: tuple[list[int], torch.Tensor] | None = None

    def install(self) -> None:
        """Replace the runner's methods, on the instances only."""
        runner = self._runner
        override_attributes(runner, sample=self._sample)
        override_attributes(runner.model_state, add_request=self._add_state, compute_sample_logits=self._steer_logits)
        # This output is a tensor for each request, which vLLM copies to the front end together with the token.
        override_attributes(runner.prompt_logprobs_worker, compute_prompt_token_id_logprobs=self._pop_reports)
        runner.sampler.logits_processors.append(self)

    def compute_logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """Float32 logits [rows, 1, vocabulary] from the head's input, [rows, 1, hidden]."""
        return self._base_logits(hidden[:, 0]).float()[:, None]

    def add_request(self, index: int, params: Any) -> bool:
        """Whether `apply` may change the logits of the request at `index`."""
        return bool((state := self._states[index]) and state.tag.spec)

    def apply_staged_writes(self) -> None:
        """Part of vLLM's logits processor interface. Nothing is staged."""

    def apply(self, logits: torch.Tensor, context: Any) -> torch.Tensor:
        """Apply the plausibility masks to `logits` [rows, vocabulary], after vLLM's bans and penalties."""
        for rows, margin in self._margins:
            logits[rows] = mask_implausible(logits[rows], margin)
        return logits

    def _add_state(self, index: int, request: Any) -> None:
        tag = BranchTag.from_params(request.sampling_params)
        self._states[index] = None if tag is None else _RequestState(tag, self.device)
        if tag is None or tag.positions is None:
            return self._base_add_request(index, request)
        model = self._runner.model_state.model
        override_attributes(model, get_mrope_input_positions=lambda ids, _: _extend_positions(tag.positions, len(ids)))
        try:
            return self._base_add_request(index, request)
        finally:
            del model.get_mrope_input_positions

    def _sample(self, hidden_states: torch.Tensor, batch: Any, grammar_output: Any) -> Any:
        self._members, self._margins = self._find_members(batch), []
        output = self._base_sample(hidden_states, batch, grammar_output)
        if any(len(member.rows) > 1 for member in self._members):
            leaders = {row: member.rows[0] for member in self._members for row in member.rows}
            rows = [leaders.get(row, row) for row in range(batch.num_reqs)]
            if self._leader_rows is None or self._leader_rows[0] != rows:
                self._leader_rows = rows, torch.tensor(rows, device=self.device)
            output[0].sampled_token_ids = output[0].sampled_token_ids[self._leader_rows[1]]
        return output

    def _find_members(self, batch: Any) -> list[_Member]:
        """The requests that sample. The other rows of `batch` are in the middle of their prompts."""
        is_sampled = batch.seq_lens_cpu_upper_bound.numpy()[: batch.num_reqs] >= batch.prefill_len_np
        members: list[_Member] = []
        group_rows: dict[str, dict[int, int]] = defaultdict(dict)  # By group id and branch index.
        states = [self._states.get(index) for index in batch.idx_mapping_np.tolist()]
        for row in is_sampled.nonzero()[0].tolist():
            if (state := states[row]) is None:
                members.append(_Member(batch.req_ids[row], [row], None))
            else:
                group_rows[state.tag.group_id][state.tag.index] = row
        for rows in group_rows.values():
            if 0 in rows:
                members.append(
                    _Member(batch.req_ids[rows[0]], [rows[index] for index in sorted(rows)], states[rows[0]])
                )
            else:
                error = OmnisteerError("vLLM sampled a branch without its group. It needs omnisteer's scheduler_cls.")
                self._reports |= {batch.req_ids[row]: encode_error(error) for row in rows.values()}
        return members

    def _steer_logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """The logits to sample from, [rows, vocabulary]. A method that raises ends only its own requests."""
        if not any(member.spec for member in self._members):
            return self._base_logits(hidden)
        logits = hidden.new_zeros(len(hidden), self._runner.vocab_size, dtype=torch.float32)
        try:
            self._combine(self._members, hidden, logits)
        except Exception:  # A user's method can raise anything, and an exception here would end the engine.
            self._margins = []
            for member in self._members:
                try:
                    self._combine([member], hidden, logits)
                except Exception as error:
                    self._reports[member.request_id] = encode_error(error)
        return logits

    def _combine(self, members: Sequence[_Member], hidden: torch.Tensor, logits: torch.Tensor) -> None:
        """Write the steered logits of `members` to their first rows of `logits`, and record their reports."""
        key = [(member.request_id, member.rows) for member in members]
        if self._plan is None or self._plan[0] != key:
            output_plain = any(member.spec and member.spec.reports_change for member in members)
            groups = [member.bind_group() for member in members]
            combiner = LogitsCombiner(self, groups, output_plain=output_plain)  # type: ignore[arg-type]
            self._plan = key, combiner, torch.tensor([member.rows[0] for member in members], device=self.device)
        _, combiner, rows = self._plan
        steered = combiner(hidden[:, None])
        logits[rows] = steered.logits[:, 0]
        if steered.margin is not None:
            self._margins.append((rows, steered.margin.expand_as(steered.logits)[:, 0]))
        is_changed = _find_changes(steered)
        for index, member in enumerate(members):
            if (spec := member.spec) and (spec.report or spec.reports_change):
                parts = [is_changed[index]]
                if spec.report == "hidden":
                    parts.append(hidden[member.rows[0]].float())
                elif spec.report:
                    parts.append(steered.logits[index, 0, slice(None) if spec.columns is None else spec.columns])
                if spec.report == "margin" and steered.margin is not None:
                    parts.append(steered.margin[index, 0])
                self._reports[member.request_id] = torch.cat(parts)

    def _pop_reports(self, *args: Any) -> dict[str, torch.Tensor]:
        reports, self._reports = self._reports, {}
        return self._base_reports(*args) | reports


def _build_group(method: Any, present: Sequence[str], focus: Sequence[str]) -> SequenceGroup:
    """A group without its request, which holds the prompt and stays in the front end."""
    return SequenceGroup(None, method, frozenset(present), frozenset(focus))  # type: ignore[arg-type]


def _find_changes(steered: SteeredLogits) -> torch.Tensor:
    """[groups, 1]: 1 where the steered top token differs from the plain one, and 0 without the plain logits."""
    if steered.plain is None:
        return torch.zeros_like(steered.logits[..., 0])
    scores = steered.logits if steered.margin is None else mask_implausible(steered.logits, steered.margin)
    return (scores.argmax(-1) != steered.plain.argmax(-1)).float()


def _extend_positions(prompt_positions: Any, token_count: int) -> tuple[torch.Tensor, int]:
    """The position ids [3, token_count] of a prompt and its reply so far, and the offset of later tokens' ids."""
    positions = torch.tensor(prompt_positions)
    delta = int(positions[0, -1]) + 1 - positions.shape[1]
    return torch.cat([positions, torch.arange(positions.shape[1], token_count).expand(3, -1) + delta], 1), delta
