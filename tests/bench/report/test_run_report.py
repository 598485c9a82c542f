"""A real run's records and report: prompts, steering traces, free-text answers, long replies, costs and a baseline."""

import shlex

import pytest

import omnisteer
from omnisteer.bench.prompts import build_conversation
from omnisteer.bench.report import Report
from omnisteer.bench.report.command import format_bench_command
from omnisteer.cli import bench
from tests.tiny import build

MODE = "contrastive:alpha=2,beta=0"


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    tiny, directory = build("gemma4"), tmp_path_factory.mktemp("run")
    options = {"modes": [MODE], "baseline": MODE, "timed_samples": 1, "max_new_tokens": 3, "progress": False}
    omnisteer.evaluate(tiny.model, tiny.processor, tasks={"hear": 2, "fact": 2, "long": 2}, out=directory, **options)
    return Report.load(directory), directory


def test_records_hold_the_prompt_and_the_steering_trace(stored):
    tiny = build("gemma4")
    record = next(record for record in stored[0].records if record.sample.task == "hear")
    inputs = omnisteer.prepare(tiny.processor, build_conversation(record.sample))
    expected = tiny.tokenizer.decode(inputs["input_ids"][0])
    for modality, token in (("vision", tiny.processor.image_token), ("audio", tiny.processor.audio_token)):
        expected = expected.replace(token * (count := expected.count(token)), f"[{count} {modality} tokens]")
    assert record.prompt == expected

    steered = omnisteer.wrap(tiny.model, "contrastive", processor=tiny.processor, alpha=2, beta=0)
    trace = omnisteer.explain(steered, tiny.processor, build_conversation(record.sample), max_new_tokens=3).steering
    assert record.answers[MODE].steering == trace.to_dict() and trace.applied
    assert not record.answers["plain"].steering["applied"]


def test_report_shows_the_baseline_costs_and_every_scorer(stored):
    report, directory = stored
    samples, cost = report.to_dataframe("samples"), report.to_dataframe("cost").set_index("mode")
    assert cost["forward_tokens"].to_dict() == samples.groupby("mode")["forward_tokens"].sum().to_dict()
    assert cost.loc[MODE, "relative_seconds"] == 1 > cost.loc["plain", "relative_forward_tokens"]
    assert set(samples.query("task == 'fact'")["result"]) <= {"right", "wrong"}
    assert samples.query("task == 'long'")["result"].isna().all()
    for text in (repr(report), (directory / "report.html").read_text(encoding="utf-8")):
        assert f"Changes are from {MODE}" in text and "repeated trigrams" in text and "not shown" not in text
        assert f"{cost.loc['plain', 'forward_tokens']:,}" in text
    params = bench.command.make_context("bench", shlex.split(format_bench_command(report.results))[2:]).params
    assert (params["baseline"], params["timed_samples"]) == (MODE, 1)
