"""Starts vLLM on a tiny checkpoint, and compares its replies with those of `wrap`."""

import os
import time
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pytest
from prometheus_client import REGISTRY

import omnisteer
from omnisteer.engine.modes import resolve_method
from omnisteer.engine.request import Request, SamplingParams
from omnisteer.integrations.vllm import use_vllm
from omnisteer.methods import Branch, Method
from tests import tiny
from tests.vllm import cpu_kernels

slow = pytest.mark.skipif(not os.getenv("OMNISTEER_SLOW_TESTS"), reason="Run `.ci/vllm --slow`.")
FOCUS = frozenset({"vision"})  # In place of the router, which has to download its encoder.
CPU_OPTIONS = {
    "worker_cls": f"{cpu_kernels.__name__}.CountingWorker",
    "enforce_eager": True,
    "skip_mm_profiling": True,
    "kernel_config": {"enable_jit_warmup": False},
    "compilation_config": {"custom_ops": ["none"]},
    "kv_cache_memory_bytes": 32 << 20,
    "block_size": 32,
    "max_model_len": 512,
    "max_num_seqs": 16,
    "max_num_batched_tokens": 512,
    "async_scheduling": False,
}


@dataclass(frozen=True, kw_only=True)
class Guidance(Method):
    """A user's method, which the workers get by value."""

    scale: float = 2.0

    def branches(self, present):
        return (Branch(frozenset()),)

    def combine(self, step):
        return step.only() + self.scale * (step.full - step.only())


@dataclass
class Harness:
    model: Any
    processor: Any
    engine: Any

    def resolve_method(self, mode):
        options = {}
        if mode == "msa":
            options["subspaces"] = tiny.build_subspaces(self.model.config.get_text_config().hidden_size)
        elif mode == "contrastive" and "audio" not in self.engine.adapter.modalities:
            options["anchor"] = "vision"
        return resolve_method(self.model, self.processor, mode, **options)

    def build_request(self, conversation, mode, max_new_tokens, **fields):
        sampling = SamplingParams(max_new_tokens=max_new_tokens, **fields.pop("sampling", {}))
        prompts = self.engine.prepare_prompt(conversation)
        return Request(prompts, sampling, self.resolve_method(mode), focus=FOCUS, **fields)

    def generate_expected(self, conversation, mode, max_new_tokens):
        """The greedy tokens of `wrap`, on transformers."""
        inputs = omnisteer.prepare(self.processor, conversation)
        method = self.resolve_method(mode)
        focus = FOCUS if method.reads_question else None
        steered = omnisteer.wrap(self.model, method, processor=self.processor, focus=focus)
        tokens = steered.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False)
        return tokens[0, inputs["input_ids"].shape[1] :].tolist()

    def pop_counts(self):
        """The forward passes and the encoded items since the last call."""
        return self.engine.client.run(self.engine.client.llm.collective_rpc("pop_counts"))[0]

    def wait_until_idle(self):
        """Fail unless vLLM comes to hold no request and no block."""
        names = ("vllm:kv_cache_usage_perc", "vllm:num_requests_running", "vllm:num_requests_waiting")
        wait_until(lambda: not any(value for name in names for value in read_metric(name)))
        assert self.engine.client.run(self.engine.client.llm.reset_prefix_cache())  # It fails if any block is in use.


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def read_metric(name):
    """The value of one of vLLM's metrics for each data-parallel rank."""
    values = [sample.value for metric in REGISTRY.collect() for sample in metric.samples if sample.name == name]
    assert values, name
    return values


@contextmanager
def start_harness(checkpoint, **options):
    model, processor = omnisteer.load(checkpoint)
    with use_vllm(model, processor, CPU_OPTIONS | options, verify_weights=False) as engine:
        yield Harness(model, processor, engine)
