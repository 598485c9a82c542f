"""The request interface of `omnisteer.engine`, on vLLM.

A request's queries run first, each as a request of its own, and its method specializes here. Its branches then go to
vLLM as one group. vLLM samples the tokens, and `RequestSampler` records them and decides where the reply ends.
"""

import itertools
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from queue import Empty, SimpleQueue
from types import SimpleNamespace
from typing import Any
from uuid import uuid4
from weakref import WeakKeyDictionary

import torch
import vllm
from prometheus_client import REGISTRY, generate_latest
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine import FinishReason

from omnisteer.engine.base import BaseEngine
from omnisteer.engine.engine import MAX_SPECIALIZATIONS, build_query_request, store_query_result
from omnisteer.engine.prompts import TokenPrompts
from omnisteer.engine.request import Request, RequestOutput
from omnisteer.engine.sampler import RequestSampler, Sampler, TokenLogits
from omnisteer.engine.sequence import SequenceGroup
from omnisteer.errors import OmnisteerError, UnsupportedError
from omnisteer.inputs.prompt_options import attach_prompt_options, get_prompt_options
from omnisteer.integrations.vllm.client import VLLMClient
from omnisteer.integrations.vllm.inputs import BranchPrompt, build_branch_prompt
from omnisteer.integrations.vllm.messages import BranchTag, GroupSpec, decode_report, serialize_method
from omnisteer.integrations.vllm.sampling import build_sampling_options
from omnisteer.methods import Branch, Method, Plain, Query
from omnisteer.models.adapters import Adapter

_POLL_SECONDS = 0.01  # The longest that `step` waits, so that its caller can add and abort requests.


@dataclass
class _PromptState:
    """Requests on one prompt share its converted branches, and the caches of one data-parallel rank."""

    rank: int
    branches: dict[Branch, BranchPrompt] = field(default_factory=dict)


@dataclass(eq=False)
class _Task:
    """A caller's request, or the `query` of its `parent`. `group_id` is set while vLLM runs it."""

    sampler: RequestSampler
    parent: _Task | None = None
    query: Query | None = None
    children: set[_Task] = field(default_factory=set)
    specialization_count: int = 0
    group_id: str | None = None


class VLLMEngine(BaseEngine):
    """Runs requests on vLLM. Not thread-safe. Several engines can share one `client`, but no cache entries."""

    def __init__(self, adapter: Adapter, client: VLLMClient) -> None:
        super().__init__(adapter, torch.device("cpu"))
        if (max_length := client.config.model_config.max_model_len) < adapter.context_length:
            options = get_prompt_options(adapter.processor)  # Videos are downsampled to their context_length.
            options = replace(options, context_length=min(options.context_length or max_length, max_length))
            adapter.context_length = max_length
            adapter.explicit_processor = attach_prompt_options(adapter.processor, options)
        self.client, self._salt = client, uuid4().hex
        self._sampler = Sampler(adapter, self.device)
        self._prompt_states: WeakKeyDictionary[Any, _PromptState] = WeakKeyDictionary()
        self._tasks: dict[RequestOutput, _Task] = {}
        self._groups: dict[str, _Task] = {}
        self._events: SimpleQueue[tuple[str, int, Any]] = SimpleQueue()
        self._updated: dict[RequestOutput, None] = {}

    @property
    def has_unfinished_requests(self) -> bool:
        return bool(self._tasks or self._updated)

    @property
    def is_healthy(self) -> bool:
        return self.client.is_healthy

    def check_method(self, method: Method) -> None:
        if method.edits_layers:
            raise UnsupportedError(
                f"Mode {method.name!r} acts inside the decoder, so it needs the transformers engine."
            )

    def export_metrics(self) -> bytes:
        metrics = [metric for metric in REGISTRY.collect() if metric.name.startswith("vllm:")]
        return generate_latest(SimpleNamespace(collect=lambda: metrics))

    def describe(self) -> dict[str, Any]:
        config = self.client.config
        numerics = {
            "quantization": config.model_config.quantization,
            "kv_cache_dtype": None if config.cache_config.cache_dtype == "auto" else config.cache_config.cache_dtype,
            "hf_overrides": config.model_config.hf_overrides and str(config.model_config.hf_overrides),
        }
        description = {"engine": "vllm", "device": config.device_config.device_type}
        return description | {"engine_options": {name: value for name, value in numerics.items() if value}}

    def add_request(self, request: Request) -> RequestOutput:
        """Start `request`. The returned output is updated by each `step`, which also reports a refusal."""
        task = _Task(self._sampler.create(SequenceGroup.from_request(request)))
        self._tasks[task.sampler.output] = task
        try:
            _check_request(request)
            self.check_method(request.method)
            self._advance_task(task)
        except Exception as error:  # A user's method can raise anything.
            self._fail_task(task, error)
        return task.sampler.output

    def abort(self, output: RequestOutput) -> None:
        """Drop the request of `output` with its queries, and free their blocks."""
        self._updated.pop(output, None)
        if task := self._tasks.pop(output, None):
            self._release_task(task)

    def step(self) -> list[RequestOutput]:
        """Record the tokens that vLLM has produced, and return the outputs that changed, which may be none.

        An exception ends only the request that causes it, and is stored in that request's `error`. If vLLM
        itself has stopped, this raises.
        """
        if not self.is_healthy:
            raise RuntimeError("The vLLM engine has stopped. Its log gives the cause.")
        events = []
        with suppress(Empty):
            events.append(self._events.get(block=not self._updated, timeout=_POLL_SECONDS))
            events += [self._events.get() for _ in range(self._events.qsize())]
        for group_id, branch_index, output in events:
            if task := self._groups.get(group_id):
                try:
                    self._record_output(task, branch_index, output)
                except Exception as error:
                    self._fail_task(task, error)
        updated, self._updated = list(self._updated), {}
        return updated

    def generate(
        self, requests: Iterable[Request], on_step: Callable[[list[RequestOutput]], None] = lambda outputs: None
    ) -> list[RequestOutput]:
        try:
            outputs = [self.add_request(request) for request in requests]
            while self.has_unfinished_requests:
                for output in (updated := self.step()):
                    if output.error is not None:
                        raise output.error
                on_step(updated)
        finally:
            for output in [*self._tasks, *self._updated]:
                self.abort(output)
        return outputs

    def _advance_task(self, task: _Task) -> None:
        """Start the queries that the method still needs. Without any, let it specialize, and start the reply."""
        group = task.sampler.group
        while not (queries := [query for query in dict.fromkeys(group.queries) if query not in group.query_results]):
            if not group.specialize():
                return self._submit_task(task)
            task.specialization_count += 1
            if task.specialization_count >= MAX_SPECIALIZATIONS:
                raise OmnisteerError(f"{type(group.method).__name__}.specialize never returns self. Make it do so.")
        for query in queries:
            request = build_query_request(*group.get_key(query.branch), query)
            child = _Task(self._sampler.create(SequenceGroup.from_request(request)), task, query)
            task.children.add(child)
            self._submit_task(child)
        return None

    def _submit_task(self, task: _Task) -> None:
        """Send the branches of `task` to vLLM, each followed by the reply so far."""
        sampler, group, reply_ids = task.sampler, task.sampler.group, task.sampler.output.token_ids
        request, params = group.request, group.request.sampling
        self.check_method(group.method)
        if request.prompts not in self._prompt_states:
            self._prompt_states[request.prompts] = _PromptState(self.client.select_rank())
        prompts = [self._get_branch_prompt(group, branch) for branch in group.branches]
        sampler.output.prefill_token_count, sampler.output.branch_count = group.count_prefill_tokens(), len(prompts)
        lengths = [len(prompt.token_ids) + len(reply_ids) for prompt in prompts]
        max_tokens = max(sampler.max_remaining_tokens, 1)
        if params.presence_penalty or params.frequency_penalty:  # A second submission would restart their counts.
            max_tokens += params.max_reasoning_tokens
        max_tokens = int(min(max_tokens, self.adapter.context_length - max(lengths)))
        if max_tokens < 1:
            raise OmnisteerError(
                f"A branch has {max(lengths)} tokens, and the context holds {self.adapter.context_length}. Shorten the "
                "prompt or the reply, or raise max_model_len."
            )
        self.client.check_capacity([length + max_tokens for length in lengths])
        shared_options = {
            "max_tokens": max_tokens,
            "ignore_eos": True,
            "stop_token_ids": sorted(sampler.end_ids - {None}),
            "detokenize": False,
            "output_kind": RequestOutputKind.FINAL_ONLY,
        }
        options = build_sampling_options(params, sampler.processors, do_sample=sampler.does_sample)
        group_id, spec, requests = self.client.create_group_id(), _build_spec(group), []
        for index, prompt in enumerate(prompts):
            tag = BranchTag(group_id, index, len(prompts), None if index else spec, prompt.positions)
            extra_args = tag.to_extra_args() if spec or prompt.positions else None
            try:
                vllm_params = vllm.SamplingParams(
                    **shared_options, **({"temperature": 0} if index else options), extra_args=extra_args
                )
            except vllm.exceptions.VLLMClientError as error:
                raise OmnisteerError(f"vLLM refuses the request: {error}") from error
            requests.append((prompt.to_engine_input(reply_ids), vllm_params))
        task.group_id, self._groups[group_id] = group_id, task
        rank = self._prompt_states[request.prompts].rank
        self.client.submit(group_id, requests, rank, lambda *event: self._events.put(event))

    def _get_branch_prompt(self, group: SequenceGroup, branch: Branch) -> BranchPrompt:
        prompts, _, branch = group.get_key(branch)
        branches = self._prompt_states[prompts].branches
        if branch not in branches:
            mm_processor = self.client.llm.renderer.get_mm_processor()
            branches[branch] = build_branch_prompt(self.adapter, mm_processor, prompts.get_inputs(branch), self._salt)
        return branches[branch]

    def _record_output(self, task: _Task, branch_index: int, core_output: Any) -> None:
        if isinstance(core_output, Exception):
            is_client_error = isinstance(core_output, vllm.exceptions.VLLMClientError)
            raise OmnisteerError(f"vLLM refuses the request: {core_output}") if is_client_error else core_output
        if core_output.finish_reason not in (None, FinishReason.STOP, FinishReason.LENGTH):
            raise RuntimeError(
                f"vLLM ended a branch with finish_reason={core_output.finish_reason}: {core_output.error}"
            )
        is_changed, vector = decode_report(core_output.prompt_token_id_logprobs)
        if branch_index:
            return
        sampler, output, (token_id,) = task.sampler, task.sampler.output, core_output.new_token_ids
        if output.request.sampling.max_new_tokens:
            sampler.record_token(token_id, self._build_token_logits(output.request, vector, token_id, is_changed))
        else:
            output.head_input = vector.clone()
            sampler.finish("length")
        if task.parent is None:
            self._updated[output] = None
        if output.finish_reason is not None:
            self._finish_task(task)
        elif core_output.finished or output.token_ids[-1] != token_id:  # A trace has opened, or a token was forced.
            self._release_task(task)
            self._submit_task(task)

    def _build_token_logits(
        self, request: Request, vector: torch.Tensor, token_id: int, is_changed: bool
    ) -> TokenLogits:
        vocab_size = self.client.config.model_config.get_vocab_size()
        if (columns := _get_reported_columns(request)) is not None:
            vector = torch.empty(vocab_size).index_put_((torch.tensor(columns, dtype=torch.long),), vector)
        logits, margin = vector[:vocab_size], vector[vocab_size:]
        return TokenLogits(logits, margin if len(margin) else None, token_id, is_changed)

    def _finish_task(self, task: _Task) -> None:
        self._release_task(task)
        if task.parent is None or task.query is None:
            del self._tasks[task.sampler.output]
            return
        task.parent.children.remove(task)
        store_query_result(self.adapter, task.parent.sampler.group, task.query, task.sampler.output)
        if not task.parent.children:
            self._advance_task(task.parent)

    def _fail_task(self, task: _Task, error: Exception) -> None:
        task = task.parent or task
        self.abort(task.sampler.output)
        task.sampler.finish("error", error)
        self._updated[task.sampler.output] = None

    def _release_task(self, task: _Task) -> None:
        for member in itertools.chain([task], task.children):
            if member.group_id is not None:
                self.client.release(member.group_id)
                del self._groups[member.group_id]
                member.group_id = None


def _check_request(request: Request) -> None:
    if not isinstance(request.prompts, TokenPrompts) or len(request.prompts.present) > 1:
        raise UnsupportedError("vLLM takes one prompt of tokens for each request. Build it with prepare_prompt.")
    for name in ("leader", "output_hidden_states"):
        if getattr(request, name):
            raise UnsupportedError(f"A request with {name} needs the transformers engine.")


def _get_reported_columns(request: Request) -> list[int] | None:
    needs_all = request.output_log_probs or request.top_log_prob_count or request.logit_token_ids is None
    return None if needs_all or not request.output_logits else list(request.logit_token_ids or ())


def _build_spec(group: SequenceGroup) -> GroupSpec | None:
    """None if the workers have nothing to do, so that the request is an ordinary one of vLLM."""
    request, report = group.request, None
    if not request.sampling.max_new_tokens:
        report = "hidden"
    elif request.output_log_probs or request.top_log_prob_count:
        report = "margin"
    elif request.output_logits:
        report = "logits"
    if not (report or group.is_steered):
        return None
    return GroupSpec(
        method=serialize_method(group.method if group.is_steered else Plain()),
        present=sorted(group.present),
        focus=sorted(group.focus),
        word_log_probs=[group.query_results[query].word_log_probs.tolist() for query in group.queries],
        report=report,  # type: ignore[arg-type]
        columns=_get_reported_columns(request),
        reports_change=request.output_steering and group.is_steered,
    )
