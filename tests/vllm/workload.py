"""Mixed requests that arrive over time, some of which are aborted."""

import random
import time
from collections import deque

from omnisteer.integrations.vllm.scheduler import create_scheduler
from omnisteer.methods import make_method
from tests.tiny import QUESTION, make_audio, make_evidence, make_image, make_system_turn, make_text, make_user_turn
from tests.vllm.harness import Guidance, read_metric

MODES = ("plain", "msa", "contrastive", "aad", "mad", "cad", Guidance(), make_method("balanced", threshold=0))
MAX_TOKEN_COUNT = 6
# A prompt takes several chunks, and the cache holds little more than the largest group.
SMALL_ENGINE = {"max_num_batched_tokens": 96, "max_num_seqs": 12, "max_model_len": 384, "enable_prefix_caching": True}


def create_preempting_scheduler(**kwargs):
    """omnisteer's scheduler, which also loses one random running branch after every fifth forward pass."""
    scheduler, rng, step_count = create_scheduler(**kwargs), random.Random(0), 0
    schedule = scheduler.schedule

    def preempt_and_schedule(*args):
        nonlocal step_count
        if step_count >= 5 and scheduler.running:
            step_count = 0
            scheduler._preempt_request(scheduler.running.pop(rng.randrange(len(scheduler.running))), time.monotonic())
        output = schedule(*args)
        step_count += output.total_num_scheduled_tokens > 0
        return output

    scheduler.schedule = preempt_and_schedule
    return scheduler


def build_conversation(index):
    """Three conversations share a system prompt, and each pair of them an asset."""
    parts = (
        make_image(index % 2),
        make_audio(index // 2),
        make_evidence(index),
        make_text("What do you see? "),
        QUESTION,
    )
    return make_system_turn("You answer questions about images and audio, briefly.") + make_user_turn(*parts)


def run_workload(harness, request_count=50):
    """Returns the finished and the aborted requests, each as (output, expected tokens)."""
    rng, engine, expected_tokens, waiting = random.Random(0), harness.engine, {}, deque()
    for _ in range(request_count):
        case = index, mode = rng.randrange(3), rng.choice(MODES)
        if case not in expected_tokens:
            expected_tokens[case] = harness.generate_expected(build_conversation(index), mode, MAX_TOKEN_COUNT)
        token_count = rng.randint(3, MAX_TOKEN_COUNT)
        abort_length = rng.randrange(token_count - 1) if rng.random() < 0.2 else None
        request = harness.build_request(build_conversation(index), mode, token_count)
        waiting.append((request, expected_tokens[case][:token_count], abort_length))
    active, finished, aborted = {}, [], []
    while waiting or active:
        while waiting and len(active) < 12:
            request, *expectation = waiting.popleft()
            active[engine.add_request(request)] = expectation
        has_progress = bool(engine.step())
        for output, (expected, abort_length) in list(active.items()):
            if output.finish_reason:
                finished.append((output, expected))
            elif has_progress and abort_length is not None and len(output.token_ids) >= abort_length:
                engine.abort(output)
                aborted.append((output, expected[: len(output.token_ids)]))
            else:
                continue
            del active[output]
    return finished, aborted


def check_workload(harness):
    """Run the workload, and check its tokens, its aborts and preemptions, and that every block is free afterwards."""
    finished, aborted = run_workload(harness)
    assert [output.error for output, _ in finished if output.error] == []
    assert [output.token_ids for output, _ in finished + aborted] == [expected for _, expected in finished + aborted]
    assert len(aborted) >= 3 and not harness.engine.has_unfinished_requests
    harness.wait_until_idle()
    assert sum(read_metric("vllm:num_preemptions_total")) >= 5
    assert sum(read_metric("vllm:prefix_cache_hits_total")) > 0
