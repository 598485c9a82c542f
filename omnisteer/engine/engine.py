"""The engine: it prefills the branches of requests, combines their logits, and samples until each request ends."""

import math
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched

import torch

from omnisteer.engine.admission import BatchLimits, count_admissible
from omnisteer.engine.base import BaseEngine, get_engine_factory
from omnisteer.engine.cache_validation import use_caches
from omnisteer.engine.encoders.encode_ahead import encode_ahead
from omnisteer.engine.encoders.encoder_cache import EncoderCache
from omnisteer.engine.prefill.prefix_cache import PrefixCache
from omnisteer.engine.prompts import Prompts
from omnisteer.engine.request import Request, RequestOutput, SamplingParams
from omnisteer.engine.runner.model_runner import ModelRunner
from omnisteer.engine.sampler import RequestSampler, Sampler, split_logits
from omnisteer.engine.scheduler import Scheduler
from omnisteer.engine.sequence import SequenceGroup
from omnisteer.errors import OmnisteerError, UnsupportedError
from omnisteer.methods import Branch, Query, QueryResult
from omnisteer.models.adapters import Adapter

_ENCODER_CACHE_BYTES = 256 * 2**20
_PERSISTENT_ENCODER_BYTES = 2**30
_PERSISTENT_PREFIX_BYTES = 2 * 2**30  # 32,768 tokens of Qwen2.5-Omni-7B take 1.75 GiB.
# An internal question is not worth a full reasoning trace. A longer trace is closed, and the answer follows.
_QUERY_REASONING_TOKENS = 64
_GRAPH_WARMUP_STEPS = 4  # Most benchmark replies are a word or a letter, and end before a capture would pay off.
_MAX_GROUPS_PER_HEAD_CALL = 128  # Bounds the memory of the logits.
MAX_SPECIALIZATIONS = 16

type _Action = Callable[[Sequence[RequestSampler]], None]
type _ActionRunner = Callable[[_Action, Sequence[RequestSampler]], bool]


def _run_action(action: _Action, samplers: Sequence[RequestSampler]) -> bool:
    action(samplers)
    return True


def _try_action(action: _Action, samplers: Sequence[RequestSampler]) -> bool:
    """Return whether `action(samplers)` succeeded. An exception with a single request ends that request."""
    try:
        return _run_action(action, samplers)
    except Exception as error:  # A user's method can raise anything.
        traceback.clear_frames(error.__traceback__)  # Frees the tensors of the failed attempt.
        if len(samplers) == 1:
            samplers[0].finish("error", error)
        return False


class Engine(BaseEngine):
    """Runs requests on one model. Not thread-safe: each thread needs its own.

    Args:
        limits: Bound the running batch. Other requests wait, in their order of arrival. By default there is no bound.
    """

    def __init__(self, runner: ModelRunner, limits: BatchLimits | None = None) -> None:
        self._limits, self._max_running = limits, math.inf
        super().__init__(runner.adapter, runner.device)
        self.runner = runner
        self.encoder_cache = EncoderCache(_ENCODER_CACHE_BYTES)
        self.prefix_cache = PrefixCache()
        self._sampler = Sampler(self.adapter, runner.device)
        # By `Request.is_isolated`. Layer methods have their own batch, so that they change no bit of another's logits.
        self._schedulers = [Scheduler(runner, graph_warmup_steps=_GRAPH_WARMUP_STEPS) for _ in (False, True)]
        self._waiting: list[RequestSampler] = []
        self._running: list[RequestSampler] = []

    @property
    def has_unfinished_requests(self) -> bool:
        return bool(self._waiting or self._running)

    def enable_persistent_caches(self) -> None:
        """Keep prefixes between prefills, and raise the encoder cache's limit to hold a long video."""
        self.encoder_cache.max_bytes, self.prefix_cache.max_bytes = _PERSISTENT_ENCODER_BYTES, _PERSISTENT_PREFIX_BYTES

    def add_request(self, request: Request) -> RequestOutput:
        """Queue `request`. The returned output is updated by each `step`."""
        leaders = (other.output for other in self._waiting if other.group.request is request.leader)
        sampler = self._sampler.create(SequenceGroup.from_request(request), next(leaders) if request.leader else None)
        self._waiting.append(sampler)
        return sampler.output

    def abort(self, output: RequestOutput) -> None:
        """Drop the request of `output`. Its slots are freed by the next step."""
        self._waiting = [sampler for sampler in self._waiting if sampler.output is not output]
        self._running = [sampler for sampler in self._running if sampler.output is not output]
        self._clear_idle_schedulers()

    def step(self) -> list[RequestOutput]:
        """Admit the waiting requests that fit, advance each running request by a token, and return their outputs.

        An exception ends only the request that causes it, and is stored in that request's `error`.
        """
        return self._step(_try_action)

    def generate(
        self, requests: Iterable[Request], on_step: Callable[[list[RequestOutput]], None] = lambda outputs: None
    ) -> list[RequestOutput]:
        """Run `requests` to their ends, and return their outputs in order. An exception drops them all.

        `on_step` is called after each step, with the outputs that it advanced.
        """
        try:
            outputs = [self.add_request(request) for request in requests]
            while self.has_unfinished_requests:
                on_step(self._step(_run_action))
        finally:
            self._waiting, self._running = [], []
            self._clear_idle_schedulers()
        return outputs

    def run_queries(self, prompts: Prompts, queries: Sequence[tuple[int, Query]]) -> list[QueryResult | None]:
        """Answer each query for its row of `prompts`. A result is None if the model's answer never starts."""
        outputs = self.generate(build_query_request(prompts, row, query.branch, query) for row, query in queries)
        return [
            build_query_result(self.adapter, query, output) for (_, query), output in zip(queries, outputs, strict=True)
        ]

    def prefill(self, scheduler: Scheduler, groups: Sequence[SequenceGroup]) -> None:
        """Prefill `groups` into `scheduler`, answer their methods' queries, and let the methods specialize."""
        with use_caches(self.runner, self.encoder_cache, self.prefix_cache):
            if self.runner.device.type != "cpu":
                encode_ahead(self.runner, self.encoder_cache, groups)
            for _ in range(MAX_SPECIALIZATIONS):
                self._prefill_with_queries(scheduler, groups)
                if not (groups := [group for group in groups if group.specialize()]):
                    return
        raise OmnisteerError(f"{type(groups[0].method).__name__}.specialize never returns self. Make it do so.")

    @torch.no_grad()
    def _step(self, run: _ActionRunner) -> list[RequestOutput]:
        samplers = list(self._running)
        if not all(
            run(partial(self._extend, scheduler), batch) for scheduler, batch in self._split_batches(samplers).items()
        ):
            self._preempt_running()
        elif admitted := self._pop_admissible():
            for scheduler, batch in self._split_batches(admitted).items():
                self._admit_batch(scheduler, batch, run)
            self._running = samplers = samplers + admitted
        for scheduler, batch in self._split_batches(self._running).items():
            self._sample(scheduler, batch, run)
        self._running = _filter_unfinished(self._running)
        self._clear_idle_schedulers()
        return [sampler.output for sampler in samplers]

    def _split_batches(self, samplers: Sequence[RequestSampler]) -> dict[Scheduler, list[RequestSampler]]:
        """`samplers` by scheduler, in the order in which the schedulers run."""
        batches: dict[Scheduler, list[RequestSampler]] = {}
        for sampler in sorted(samplers, key=lambda sampler: sampler.group.request.is_isolated):
            batches.setdefault(self._schedulers[sampler.group.request.is_isolated], []).append(sampler)
        return batches

    def _clear_idle_schedulers(self) -> None:
        for scheduler in self._schedulers - self._split_batches(self._running).keys():
            scheduler.clear()

    def _admit_batch(self, scheduler: Scheduler, samplers: Sequence[RequestSampler], run: _ActionRunner) -> None:
        """Prefill `samplers` together, and one by one if that fails."""
        if groups := [sampler.group for sampler in self._split_batches(self._running).get(scheduler, ())]:
            scheduler.batch.drop_left_padding()
        if not run(partial(self._admit, scheduler), samplers):
            for sampler in _filter_unfinished(samplers):
                scheduler.retain(groups)
                if run(partial(self._admit, scheduler), [sampler]):
                    groups.append(sampler.group)
            scheduler.retain(groups)

    def _preempt_running(self) -> None:
        """A failed forward pass leaves the KV cache half updated, so its requests are recomputed.

        Each failure halves the batch, until it fits in memory or the request at fault runs alone.
        """
        preempted, self._running = _filter_unfinished(self._running), []
        for sampler in preempted:
            sampler.preempt()
        self._waiting[:0], self._max_running = preempted, max(1, len(preempted) // 2)

    def _pop_admissible(self) -> list[RequestSampler]:
        if not any(sampler.was_preempted for sampler in self._running + self._waiting):
            self._max_running = math.inf
        count = int(min(len(self._waiting), self._max_running - len(self._running)))
        if count and self._limits is not None:
            running, waiting = [one.group for one in self._running], [one.group for one in self._waiting[:count]]
            count = count_admissible(running, waiting, self._limits)
        admitted, self._waiting = self._waiting[:count], self._waiting[count:]
        return admitted

    def _admit(self, scheduler: Scheduler, samplers: Sequence[RequestSampler]) -> None:
        self.prefill(scheduler, [sampler.group for sampler in samplers])
        for sampler in samplers:
            group, output = sampler.group, sampler.output
            output.prefill_token_count = group.count_prefill_tokens()
            output.branch_count = len({group.slots[branch] for branch in group.method_branches})
            if group.request.output_hidden_states:
                output.hidden_states = scheduler.get_layer_states(group).float()
            if group.request.output_hidden_states or not group.request.sampling.max_new_tokens:
                output.head_input = scheduler.hidden[group.slots[Branch(group.present)], -1].float().clone()
            if not group.request.sampling.max_new_tokens:
                sampler.finish("length")

    def _extend(self, scheduler: Scheduler, samplers: Sequence[RequestSampler]) -> None:
        scheduler.extend(
            [sampler.group for sampler in samplers],
            [sampler.output.token_ids[sampler.cached_token_count] for sampler in samplers],
            max_new_tokens=max(
                sampler.max_remaining_tokens + len(sampler.output.token_ids) - sampler.cached_token_count - 1
                for sampler in samplers
            ),
        )
        for sampler in samplers:
            sampler.cached_token_count += 1

    def _sample(
        self, scheduler: Scheduler, samplers: Sequence[RequestSampler], run: _ActionRunner = _run_action
    ) -> list[RequestSampler]:
        """Append a token to each request that needs one, and return the unfinished requests."""

        def sample_batch(batch: Sequence[RequestSampler]) -> None:
            groups = [sampler.group for sampler in batch]
            output_plain = any(group.request.output_steering and group.is_steered for group in groups)
            rows = split_logits(scheduler.compute_logits(groups, output_plain=output_plain))
            for sampler, row in zip(batch, rows, strict=True):
                run(lambda _, sampler=sampler, row=row: sampler.append_token(row), [sampler])  # type: ignore[misc]

        ready = [sampler for sampler in samplers if sampler.needs_token]
        for chunk in batched(ready, _MAX_GROUPS_PER_HEAD_CALL, strict=False):
            if not run(sample_batch, chunk):
                for sampler in _filter_unfinished(chunk):
                    run(sample_batch, [sampler])
        return _filter_unfinished(samplers)

    def _prefill_with_queries(self, scheduler: Scheduler, groups: Sequence[SequenceGroup]) -> None:
        queries = [(group, query) for group in groups for query in group.queries if query not in group.query_results]
        requests = [build_query_request(*group.get_key(query.branch), query) for group, query in queries]
        if scheduler.keeps_all_positions:  # These prompts may end in a reply, which a query must not see.
            scheduler.prefill(groups, self.prefix_cache)
            scheduler, groups = Scheduler(self.runner), []
            prompts = {request.prompts: request.prompts.strip_replies() for request in requests}
            requests = [replace(request, prompts=prompts[request.prompts]) for request in requests]
        samplers = [self._sampler.create(SequenceGroup.from_request(request)) for request in requests]
        scheduler.prefill([*groups, *(sampler.group for sampler in samplers)], self.prefix_cache)
        if running := self._sample(scheduler, samplers):
            scheduler = scheduler.fork([sampler.group for sampler in running])
            while running:
                self._extend(scheduler, running)
                running = self._sample(scheduler, running)
            scheduler.clear()
        for (group, query), sampler in zip(queries, samplers, strict=True):
            store_query_result(self.adapter, group, query, sampler.output)


def build_request_engine(adapter: Adapter, limits: BatchLimits | None = None) -> BaseEngine:
    """The engine that `use_engine_factory` has set for the model of `adapter`, or else an `Engine` with `limits`."""
    factory = get_engine_factory(adapter)
    return Engine(ModelRunner(adapter), limits) if factory is None else factory(adapter)


def build_query_request(prompts: Prompts, row: int, branch: Branch, query: Query) -> Request:
    """The request that answers `query` on `branch` of one `row` of `prompts`."""
    sampling = SamplingParams(
        max_new_tokens=query.max_new_tokens,
        max_reasoning_tokens=_QUERY_REASONING_TOKENS,
        force_answer=True,
        generation_options=None,
    )
    return Request(prompts, sampling, row=row, branch=branch, output_logits="answer")


def build_query_result(adapter: Adapter, query: Query, output: RequestOutput) -> QueryResult | None:
    """The result of `query` from the `output` of its request. None if no answer started."""
    if output.answer_start is None:
        return None
    log_probs = torch.stack(output.logits).log_softmax(-1)
    word_ids = [adapter.prompt_editor.get_first_token_id(word) for word in query.words]
    token_ids = output.token_ids[output.answer_start :]
    decode = adapter.reply_format.get_token_text
    return QueryResult(log_probs, log_probs[0, word_ids], token_ids, " ".join(output.text.split()), decode)


def store_query_result(adapter: Adapter, group: SequenceGroup, query: Query, output: RequestOutput) -> None:
    """Give `group` the result of its method's `query`, from the `output` of that query's request."""
    if (result := build_query_result(adapter, query, output)) is None:
        raise UnsupportedError(
            f"Mode {group.request.method.name!r} asks the model a question, and its answer never starts. "
            "Pass enable_thinking=False to prepare, or choose another mode."
        )
    group.query_results[query] = result


def _filter_unfinished(samplers: Iterable[RequestSampler]) -> list[RequestSampler]:
    return [sampler for sampler in samplers if sampler.output.finish_reason is None]
