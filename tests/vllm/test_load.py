"""Groups stay in lockstep under chunked prefill, preemption, the prefix cache, async scheduling and aborts."""

import pytest

from omnisteer.errors import OmnisteerError
from omnisteer.integrations.vllm.options import REQUIRED_OPTIONS
from tests.vllm.harness import read_metric, slow, start_harness
from tests.vllm.workload import SMALL_ENGINE, build_conversation, check_workload, run_workload

QWEN_OPTIONS = SMALL_ENGINE | {"num_gpu_blocks_override": 30}


@pytest.fixture(autouse=True)
def force_preemption(monkeypatch):
    monkeypatch.setitem(REQUIRED_OPTIONS, "scheduler_cls", "tests.vllm.workload.create_preempting_scheduler")


def test_async_scheduling_with_sliding_windows(save_checkpoint):
    options = SMALL_ENGINE | {"num_gpu_blocks_override": 36, "async_scheduling": True}
    options["scheduler_reserve_full_isl"] = False  # Prompts start before they fit, so the cache also runs out.
    with start_harness(save_checkpoint("gemma4"), **options) as harness:
        assert harness.engine.client.config.scheduler_config.async_scheduling
        assert len(harness.engine.client.llm.engine_core._kv_cache_groups) > 1
        check_workload(harness)
        with pytest.raises(OmnisteerError, match="vLLM's KV cache has 35"):
            harness.engine.generate([harness.build_request(build_conversation(0), "mad", 150)])


def test_stock_scheduler_fails_with_errors(save_checkpoint, monkeypatch):
    monkeypatch.setitem(REQUIRED_OPTIONS, "scheduler_cls", None)
    with start_harness(save_checkpoint("qwen2_5_omni_top"), **QWEN_OPTIONS) as harness:
        finished, _ = run_workload(harness, request_count=12)
        errors = [output.error for output, _ in finished if output.error]
        assert len(errors) >= 3 and all("scheduler_cls" in str(error) for error in errors)
        assert all(output.token_ids == expected[: len(output.token_ids)] for output, expected in finished)
        harness.wait_until_idle()


@slow
def test_tensor_parallel(save_checkpoint):
    with start_harness(save_checkpoint("qwen2_5_omni_top"), **QWEN_OPTIONS, tensor_parallel_size=2) as harness:
        check_workload(harness)


@slow
def test_data_parallel(save_checkpoint):
    with start_harness(save_checkpoint("qwen2_5_omni_top"), **QWEN_OPTIONS, data_parallel_size=2) as harness:
        check_workload(harness)
        token_counts = read_metric("vllm:generation_tokens_total")
        assert len(token_counts) == 2 and min(token_counts) > 0
