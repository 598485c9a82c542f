"""Real processes under `accelerate launch`. Each launcher stands for a machine, and they meet over loopback."""

import shutil
import signal

import pytest
import soundfile
import torch
from click.testing import CliRunner

from omnisteer import Subspaces, calibrate, load
from omnisteer.bench.results import REPLIES, RESULTS
from omnisteer.cli import main
from omnisteer.methods.msa.calibration import SHIPPED_NAME
from tests.bench.launching import count_stored_lines, free_port, start, terminate_process_tree, wait_for_lines
from tests.bench.planted import write_media
from tests.tiny import build, make_audio, make_image

RANK = 16  # The tiny model's default.
TIMEOUT = 600  # In seconds.


@pytest.fixture(autouse=True)
def one_thread():
    """As in the launched processes, so that the rounding is theirs."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def checkpoint(tmp_path):
    return build("gemma4").save(tmp_path / "gemma4")


@pytest.fixture
def launch(tmp_path, request):
    """Starts one machine for each command."""

    def launch(*commands):
        count, port, machines = len(commands), free_port(), []
        for rank, command in enumerate(commands):
            log = tmp_path / f"{port}-{rank}.log"
            machines.append(machine := start(command, log, workers=count, machines=count, machine=rank, port=port))
            machine.output = log.read_text
            request.addfinalizer(lambda machine=machine: terminate_process_tree(machine))
        return machines

    return launch


def write_anchors(directory, seeds):
    for modality in ("vision", "audio"):
        (directory / modality).mkdir(parents=True)
    for index, seed in enumerate(seeds):
        make_image(seed)["image"].save(directory / "vision" / f"{index:02}.png")
        soundfile.write(directory / "audio" / f"{index:02}.wav", make_audio(seed)["audio"], 16_000)
    (directory / "text.txt").write_text("".join(f"It is number {seed * 37}.\n" for seed in seeds))
    return directory


def test_calibration_is_sharded_across_two_nodes(checkpoint, launch, tmp_path):
    """Each machine has the true anchors in its own batch alone, so reading any other would show."""
    first, second = [*range(16), *range(100, 104)], [*range(100, 116), *range(16, 20)]
    out = tmp_path / "subspaces.safetensors"
    common = "calibrate", "--model", checkpoint, "--rank", RANK, "--out", out, "--data"
    machines = launch(*([*common, write_anchors(tmp_path / str(seeds[0]), seeds)] for seeds in (first, second)))
    alone = calibrate(*load(checkpoint), write_anchors(tmp_path / "true", range(20)), rank=RANK)
    assert [machine.wait(TIMEOUT) for machine in machines] == [0, 0], machines[0].output()
    assert Subspaces.load(out).digest == alone.digest


def test_killed_workers_do_not_change_the_results(checkpoint, launch, tmp_path, empty_cache):
    # Only the first machine has a calibration. Were the second to start one, each would wait for the other.
    uncalibrated = shutil.copytree(checkpoint, tmp_path / "copy")
    calibrate(*load(checkpoint), write_anchors(tmp_path / "anchors", range(20)), RANK).save(checkpoint / SHIPPED_NAME)
    media, uninterrupted, interrupted = (
        write_media(tmp_path / "media"),
        tmp_path / "uninterrupted",
        tmp_path / "interrupted",
    )

    def build_bench_arguments(model=checkpoint, out=interrupted):
        options = "--mode=msa", "--mode=contrastive", "--size=0.5", "--batch-size=3", "--max-new-tokens=3"
        return ["bench", f"--model={model}", f"--data={media}", f"--out={out}", *options]

    (alone,) = launch(build_bench_arguments())
    assert wait_for_lines(alone, interrupted, 3), alone.output()
    alone.send_signal(signal.SIGSTOP)
    assert "Another run is writing" in CliRunner().invoke(main, build_bench_arguments()).stderr
    terminate_process_tree(alone)

    first, second = launch(build_bench_arguments(), build_bench_arguments(uncalibrated))
    assert wait_for_lines(first, interrupted, count_stored_lines(interrupted) + 3), first.output()
    terminate_process_tree(second)
    assert first.wait(TIMEOUT) != 0 and "Another worker stopped" in first.output()
    assert not (interrupted / RESULTS).exists()

    machines = launch(build_bench_arguments(), build_bench_arguments(uncalibrated))
    assert CliRunner().invoke(main, build_bench_arguments(out=uninterrupted)).exit_code == 0
    assert [machine.wait(TIMEOUT) for machine in machines] == [0, 0], machines[0].output()
    for name in (RESULTS, REPLIES):
        assert (interrupted / name).read_bytes() == (uninterrupted / name).read_bytes()
    assert count_stored_lines(interrupted) == count_stored_lines(uninterrupted), "no sample was run twice"
    assert list(interrupted.glob("outputs/replies-*-1.jsonl")), "the second machine did some of the work"
