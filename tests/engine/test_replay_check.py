"""The check behind `python -m benchmarks.gpu` passes on a working replay, and fails on a broken or unused one."""

from benchmarks.replay_check import check_family
from omnisteer.engine.cuda_graphs import graph_runner


def test_check_detects_broken_beam_reordering(monkeypatch, capsys):
    monkeypatch.setattr(graph_runner.CUDAGraphRunner, "reorder", lambda *_: None)
    assert not check_family("qwen2_5_omni")
    output = capsys.readouterr().out
    assert "beams FAILED" in output and "greedy FAILED" not in output and "(0 replays)" not in output


def test_check_fails_if_no_step_is_replayed(monkeypatch, capsys):
    monkeypatch.setattr(graph_runner, "_SUPPORTED_LAYERS", ())
    assert not check_family("qwen2_5_omni")
    assert "the cache has a DynamicLayer" in capsys.readouterr().out
