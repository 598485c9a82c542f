import shlex
from pathlib import Path

import pytest

from omnisteer.bench.mode_specs import parse_modes
from omnisteer.bench.report.command import format_bench_command
from omnisteer.bench.results import read_records
from omnisteer.cli import bench
from omnisteer.diagnostics.judges.default import DefaultJudge
from omnisteer.methods import Contrastive
from tests.bench.report import runs

GOLDEN = Path(__file__).parents[2] / "golden" / "a08bc64" / "finished"


@pytest.mark.parametrize(
    ("selection", "is_stored_set", "expected_count"),
    [({"orders": "image-audio-text"}, False, 1), ({"orders": "image-audio-text"}, True, 0), ({}, False, 0)],
)
def test_command_names_the_order_that_an_earlier_release_left_implicit(selection, is_stored_set, expected_count):
    records = runs.build_records({"plain": (1, 1, 1)}, tasks="conflict", limit=24, **selection)
    results = runs.build_results(records, judge=DefaultJudge.name)
    command = format_bench_command(results, list(read_records(GOLDEN)) if is_stored_set else records)
    assert command.count("--order image-audio-text") == expected_count and "--judge" not in command
    assert command.count("--task see") == expected_count


def test_bench_reads_the_command_back_as_the_runs_options():
    run = {"model": "my model; ls", "data": "quiz.csv", "seed": 0, "limit": 40, "judge": "acme/judge"}
    run |= {"max_new_tokens": 5, "batch_size": 4, "tasks": ["both", "see"], "columns": {"question": "The prompt"}}
    modes = {
        "plain": {"settings": {}, "tasks": {"both": {"low_sensitivity": {"gamma": 0.33}}}},
        "contrastive": {"settings": Contrastive(alpha=2, anchor="vision").settings()},
        "msa:rank=8": {"settings": {"rank": 8}},
    }
    results = {"run": run | {"dtype": "torch.bfloat16"}, "modes": modes, "dependency": {"both": {"delta": 0.44}}}
    params = bench.command.make_context("bench", shlex.split(format_bench_command(results))[2:]).params
    expected = run | {"tasks": ("both", "see"), "dtype": "bfloat16", "gamma": 0.33, "delta": 0.44}
    assert {name: params[name] for name in expected} == expected
    options = [spec.options for spec in parse_modes(params["modes"]).values()]
    assert options == [{}, {"alpha": 2, "anchor": "vision"}, {"rank": 8}]
