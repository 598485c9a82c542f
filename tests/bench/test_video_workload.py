"""The work of a benchmark with five questions on each video, against a loop of plain calls."""

import pytest

import omnisteer
from benchmarks.baselines import build_jobs, run_sequential_loop
from benchmarks.subjects import write_video_questions
from omnisteer.bench.sources import load_samples
from omnisteer.engine.modes import resolve_method
from tests import oracle
from tests.engine.counters import MAIN_FAMILIES, count_work
from tests.tiny import build_uncached


@pytest.mark.parametrize("family", MAIN_FAMILIES)
def test_a_benchmark_prefills_and_encodes_a_tenth_of_what_a_loop_does(family, tmp_path):
    tiny, table = build_uncached(family), write_video_questions(tmp_path, video_count=1, seconds=8)
    counts = count_work(tiny)
    methods = {
        mode: resolve_method(tiny.model, tiny.processor, mode, **oracle.get_mode_options(tiny, mode))
        for mode in ("plain", "contrastive", "msa")
    }
    steered = omnisteer.wrap(tiny.model, "msa", processor=tiny.processor, **oracle.get_mode_options(tiny, "msa"))
    omnisteer.wrap(tiny.model, "contrastive", processor=tiny.processor)
    counts.clear()
    report = omnisteer.evaluate(steered, tiny.processor, table, modes=["contrastive"], max_new_tokens=2, progress=False)
    actual = counts.copy()
    counts.clear()
    # The loop shares nothing between questions, so five times its work on the shortest one is a lower bound.
    replies = run_sequential_loop(tiny.model, tiny.processor, methods, build_jobs(load_samples(table).samples[-1:], 2))
    assert (actual["vision"], actual["audio"]) == (1, 1)
    assert 5 * counts["tokens"] >= 10 * actual["tokens"] and 5 * (counts["vision"] + counts["audio"]) >= 10 * 2
    assert {mode: [report.records[-1].answers[mode].reply] for mode in methods} == replies
