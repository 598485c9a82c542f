"""A model in this process. A batch's modes and omissions are requests that share their prefills."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from typing import Any

import torch

from omnisteer.bench.backends.base import Job, ModeOutput, SampleResult
from omnisteer.bench.batches import get_media_modalities, get_omissions
from omnisteer.bench.prompts import build_conversation
from omnisteer.bench.resuming import GENERATION_VERSION
from omnisteer.bench.samples import Sample
from omnisteer.diagnostics.sensitivity import FULL, OMISSIONS, find_letter_token_ids, pool_option_logits
from omnisteer.engine.base import BaseEngine
from omnisteer.engine.engine import Engine
from omnisteer.engine.model_context import AdapterContext
from omnisteer.engine.prefetch import prefetch_inputs
from omnisteer.engine.request import Request, RequestOutput, SamplingParams
from omnisteer.engine.steering import create_request_engine
from omnisteer.errors import OmnisteerError
from omnisteer.methods import Branch, Method, Plain
from omnisteer.methods.focus import format_focus
from omnisteer.methods.identity import describe_method
from omnisteer.methods.plugins import get_plugin_paths
from omnisteer.methods.registry import is_builtin
from omnisteer.modalities import Evidence
from omnisteer.models.identity import describe_model, describe_processor
from omnisteer.models.loading import get_revision

_GREEDY_NOTE = (
    "The checkpoint's generation config asks for sampling or beams. These replies are those of "
    "generate(do_sample=False, num_beams=1), under its other settings."
)


class LocalBackend:
    def __init__(self, model: Any, processor: Any, samples: Sequence[Sample], batch_size: int) -> None:
        """`model` is the plain one. Give it the run's methods with `use`."""
        if not isinstance(batch_size, int) or batch_size < 1:
            raise OmnisteerError(f"batch_size must be a whole number of 1 or more, not {batch_size!r}.")
        self._create_engine = partial(create_request_engine, model, processor)
        self._engine = self._create_engine()
        if missing := set().union(*map(get_media_modalities, samples)) - self._engine.adapter.modalities:
            raise OmnisteerError(
                f"The data has {' and '.join(sorted(missing))}, which {type(model).__name__} does not take. "
                "Use an omni model, or data without it."
            )
        max_option_count = max((len(sample.options) for sample in samples if get_omissions(sample)), default=0)
        self._letters = find_letter_token_ids(self._engine.adapter.processor.tokenizer, max_option_count)
        self._methods: Mapping[str, Method] = {}
        self._focus: Mapping[str, Evidence] = {}
        self.batch_size = batch_size
        config = self._engine.adapter.generation_model.generation_config
        is_greedy = not config.do_sample and (config.num_beams or 1) == 1
        self.notes: Sequence[str] = () if is_greedy else (_GREEDY_NOTE,)
        engine_description = self._engine.describe()
        engine_options = engine_description.pop("engine_options", {})
        self.identity: Mapping[str, Any] = {
            **engine_options,
            **describe_model(model),
            **describe_processor(self._engine.adapter.processor),
            "generation_version": GENERATION_VERSION,
        }
        self.description: Mapping[str, Any] = {
            "revision": get_revision(model),
            **engine_description,
            "batch_size": batch_size,
            "modalities": sorted(self._engine.adapter.modalities),
        }
        self.modes: Mapping[str, Mapping[str, Any]] = {}

    def use(self, methods: Mapping[str, Method], focus: Mapping[str, Evidence | None] | None = None) -> None:
        """Set each mode's method. A mode's entry in `focus` replaces its router."""
        for method in methods.values():
            self._engine.check_method(method)
            method.check_model(AdapterContext(self._engine.adapter))
        if plugin_paths := get_plugin_paths(methods.values()):
            self.description = {**self.description, "plugin": plugin_paths}
        self._methods, self._focus = methods, {name: value for name, value in (focus or {}).items() if value}
        modes = self.modes = {name: describe_method(method) for name, method in methods.items()}
        for name, value in self._focus.items():
            modes[name]["settings"] = {**modes[name]["settings"], "focus": format_focus(value)}

    @property
    def engine(self) -> BaseEngine:
        return self._engine

    def clear_caches(self) -> None:
        """Drop the encoder outputs and prefixes of earlier jobs."""
        self._engine = self._create_engine()

    def run_jobs(self, jobs: Sequence[Job]) -> Iterator[list[SampleResult]]:
        batches: Iterator[Sequence[Future | None]] = ([None] * len(job.samples) for job in jobs)
        if self.description["device"] != "cpu":  # On a CPU, the model already occupies the cores.
            conversations = (list(map(build_conversation, job.samples)) for job in jobs)
            batches = prefetch_inputs(self._engine.adapter.processor, conversations)
        for job, inputs in zip(jobs, batches, strict=True):
            yield self._run_or_split(job, list(zip(job.samples, inputs, strict=True)))

    def _run_or_split(self, job: Job, batch: Sequence[tuple[Sample, Future | None]]) -> list[SampleResult]:
        """Halve a batch that fails, until it fits in memory or the failing sample is alone."""
        try:
            return self._run_batch(job, batch, self._methods)
        except Exception as error:
            if not isinstance(error, OmnisteerError | torch.OutOfMemoryError) and self._has_faulty_method(job, batch):
                raise
            cause = str(error) if isinstance(error, OmnisteerError) else f"{type(error).__name__}: {error}"
        # Outside the handler the traceback is gone, and with it the tensors of the failed attempt.
        if len(batch) == 1:
            return [SampleResult(batch[0][0].id, error=cause)]
        middle = len(batch) // 2
        return self._run_or_split(job, batch[:middle]) + self._run_or_split(job, batch[middle:])

    def _has_faulty_method(self, job: Job, batch: Sequence[tuple[Sample, Future | None]]) -> bool:
        """Whether a batch that failed succeeds without the user's methods. Their bugs stop the run."""
        user_modes = [mode for mode in job.modes if not is_builtin(type(self._methods[mode]))]
        with suppress(Exception):
            return bool(
                user_modes and self._run_batch(job, batch, {**self._methods, **dict.fromkeys(user_modes, Plain())})
            )
        return False

    @torch.inference_mode()
    def _run_batch(
        self, job: Job, batch: Sequence[tuple[Sample, Future | None]], methods: Mapping[str, Method]
    ) -> list[SampleResult]:
        sampling = SamplingParams.from_limit(None if job.lets_traces_finish else job.max_new_tokens, job.max_new_tokens)
        reasoning_tokens = sampling.max_reasoning_tokens or sampling.max_new_tokens - 1
        until_answer = SamplingParams(max_new_tokens=1, max_reasoning_tokens=reasoning_tokens)
        if isinstance(self._engine, Engine):
            self._engine.encoder_cache.drop_batchable()  # A resumed run must round as an undisturbed one does.
        requests = {}
        for sample, inputs in batch:
            prompts = self._engine.prepare_prompt(build_conversation(sample), inputs.result() if inputs else None)
            for mode in job.modes:
                request = Request(prompts, sampling, methods[mode], focus=self._focus.get(mode))
                if get_omissions(sample):
                    request = replace(request, output_logits="answer", logit_token_ids=list(chain(*self._letters)))
                requests[sample.id, mode, FULL] = replace(request, output_steering=True)
                for omission in get_omissions(sample):
                    branch = Branch(prompts.present[0].difference(OMISSIONS[omission]))
                    requests[sample.id, mode, omission] = replace(request, sampling=until_answer, branch=branch)
        sample_ids = {request: key[0] for key, request in requests.items()}
        pending_counts = Counter(sample_ids.values())

        def report_finished(advanced: Sequence[RequestOutput]) -> None:
            for sample_id in (sample_ids[output.request] for output in advanced if output.finish_reason):
                pending_counts[sample_id] -= 1
                if not pending_counts[sample_id]:
                    job.on_sample_finished(sample_id)

        outputs = dict(zip(requests, self._engine.generate(requests.values(), report_finished), strict=True))

        def build_output(sample: Sample, mode: str) -> ModeOutput:
            reply = outputs[sample.id, mode, FULL]
            views = {view: outputs[sample.id, mode, view] for view in (FULL, *get_omissions(sample)) if reply.logits}
            logits = {
                view: self._pool_letters(output, len(sample.options)) for view, output in views.items() if output.logits
            }
            token_count = reply.prefill_token_count + reply.branch_count * (len(reply.token_ids) - 1)
            truncated = reply.finish_reason == "length"
            output = ModeOutput(reply.text, truncated, logits, reply.reasoning, reply.has_answer, token_count)
            prompt = self._render_prompt(reply.request) if mode == job.modes[0] else ""
            return replace(output, steering=reply.steering.to_dict() if reply.steering else None, prompt=prompt)

        return [
            SampleResult(sample.id, {mode: build_output(sample, mode) for mode in job.modes}) for sample, _ in batch
        ]

    def _render_prompt(self, request: Request) -> str:
        """The decoded prompt. A run of media placeholders becomes a count, such as "[256 vision tokens]"."""
        adapter, (token_ids,) = self._engine.adapter, request.prompts.get_token_ids(Branch(request.prompts.present[0]))
        return "".join(
            f"[{len(list(span))} {modality} tokens]" if modality else adapter.processor.tokenizer.decode(list(span))
            for modality, span in groupby(token_ids, adapter.placeholders.get)
        )

    def _pool_letters(self, output: RequestOutput, option_count: int) -> list[float]:
        """Each option letter's logit where the answer starts, pooled over its spellings."""
        logits = pool_option_logits(output.logits[0], self._letters)[:option_count]
        if not all(map(math.isfinite, logits)):
            name = output.request.method.name
            raise OmnisteerError(f"Mode {name!r} gave logits that are not finite. Try --dtype bfloat16 or float32.")
        return logits
