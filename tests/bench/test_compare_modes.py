import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from omnisteer.bench.conclusions import iterate_comparisons
from omnisteer.bench.results import Answer, Record, compare_modes
from omnisteer.bench.samples import Part, Sample
from omnisteer.bench.sources import load_samples
from omnisteer.bench.summary import BUILTIN_CONTROLS, summarize_run
from omnisteer.errors import OmnisteerError
from tests.bench.report import runs
from tests.bench.simulation import drop_tags, generate_records

MODES = {name: {"settings": {}, "control": False} for name in ("plain", "steered")}


@pytest.fixture(scope="module")
def samples():
    return drop_tags(load_samples("bundled", size=4).samples)


def generate_outcomes(samples, run_count, **options):
    random = np.random.default_rng(0)
    summaries = (compare_modes(generate_records(samples, random, **options), "steered") for _ in range(run_count))
    return [summary["conclusion"]["outcome"] for summary in summaries]


def build_choice_records(correct_pairs, task="task", get_parts=lambda _: ()):
    """One record for each pair of (plain, steered) correctness."""
    return [
        Record(
            Sample(f"{task}{index}", task, get_parts(index), "Q?", f"{task}{index}", options=("x", "y"), answer=0),
            {
                mode: Answer("", choice=int(not correct), correct=correct)
                for mode, correct in zip(MODES, pair, strict=True)
            },
        )
        for index, pair in enumerate(correct_pairs)
    ]


@pytest.mark.parametrize("factor", ["image", "audio"])
def test_false_positive_rate_is_at_most_5_percent(samples, factor):
    assert generate_outcomes(samples, 100, factors=[factor]).count("not shown") >= 95


def test_gain_of_30_points_is_found(samples):
    assert generate_outcomes(samples, 40, gains={"both": 0.3}).count("helped") >= 32


def test_marginal_change_is_significant_alone_but_not_among_many_metrics():
    marginal = build_choice_records([(False, True)] * 7 + [(True, True)] * 33)
    unchanged = [record for task in "abcdef" for record in build_choice_records([(True, True)] * 40, task)]
    for records, expected in ((marginal, "helped"), (marginal + unchanged, "not shown")):
        summary = compare_modes(records, "steered")
        change = summary["tasks"]["task"]["accuracy"]["change"]
        assert summary["conclusion"]["outcome"] == change["outcome"] == expected
        assert change["low"] > 0


@pytest.mark.parametrize("media_type", ["image", "video", "audio", "text"])
def test_reused_evidence_counts_once(media_type):
    pairs = [(False, index % 10 < 2) for index in range(400)]
    for file_count, expected in ((400, "helped"), (10, "not shown")):
        parts = [(Part(media_type, str(index % file_count)),) for index in range(400)]
        summary = compare_modes(build_choice_records(pairs, get_parts=parts.__getitem__), "steered")
        assert summary["conclusion"]["outcome"] == expected


@pytest.mark.parametrize(("media_type", "expected"), [("audio", "not shown"), ("text", "helped")])
def test_few_distinct_files_show_nothing_but_few_texts_are_fixed(media_type, expected):
    records = build_choice_records([(False, True)] * 90, get_parts=lambda index: (Part(media_type, str(index % 3)),))
    results = summarize_run(records, MODES)
    assert results["modes"]["steered"]["conclusion"]["outcome"] == expected
    assert any("No change can be shown" in note for note in results["notes"]) == (expected == "not shown")


def test_output_equals_the_entry_in_results_json():
    records = runs.build_records()
    results = runs.build_results(records)
    for mode, expected in results["modes"].items():
        assert json.loads(json.dumps(compare_modes(iter(records), mode))) == expected


def test_any_mode_can_be_the_baseline():
    records = [
        Record(record.sample, {"a": record.answers["plain"], "b": record.answers["contrastive"]})
        for record in runs.build_records()
    ]
    records.append(Record(records[0].sample, {}, "Out of memory."))
    forward, backward = compare_modes(records, "b", "a"), compare_modes(records, "a", baseline="b")
    assert forward["conclusion"]["helped"] == backward["conclusion"]["hurt"] == ["gap (conflict)"]
    forward_changes, backward_changes = (
        [comparison.change["value"] for comparison in iterate_comparisons(summary["tasks"])]
        for summary in (forward, backward)
    )
    assert forward_changes == pytest.approx([-value for value in backward_changes], abs=2e-6)


def test_bad_arguments_are_refused():
    records = build_choice_records([(True, True)] * 2)
    with pytest.raises(OmnisteerError, match=r"mode 'msa'\. Choose from: plain, steered"):
        compare_modes(records, "msa")
    with pytest.raises(OmnisteerError, match="mode 'plain'"):
        compare_modes([records[0], replace(records[1], answers={"steered": Answer("")})], "steered")
    with pytest.raises(OmnisteerError, match="no scored sample"):
        compare_modes([], "steered")


def test_builtin_controls_match_the_method_registry():
    from omnisteer.methods import MODES as REGISTRY

    builtin = {name: method for name, method in REGISTRY.items() if method.__module__.startswith("omnisteer.")}
    assert {name for name, method in builtin.items() if method.is_control} == BUILTIN_CONTROLS


def test_statistics_do_not_import_torch():
    code = (
        "import sys, omnisteer.bench.results; assert 'scipy' not in sys.modules;"
        "import omnisteer.bench.summary; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
