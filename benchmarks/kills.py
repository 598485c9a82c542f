"""Kills a run again and again, with a changing number of workers, and compares it with an undisturbed one.

python -m benchmarks.kills [--kills 20] [--seed 0]
"""

import argparse
import filecmp
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

from omnisteer.bench.results import REPLIES, RESULTS, read_results
from tests.bench.launching import count_stored_lines, get_process_tree, start, terminate_process_tree, wait_for_lines
from tests.tiny import build

WAYS = ("kill -9", "kill -9, then a torn line", "kill -9 of one worker", "Ctrl-C", "kill -9 at a random time")
MODES = ("msa_random_subspaces", "contrastive")


def soak(scratch: Path, kills: int, chance: random.Random) -> bool:
    arguments = ["bench", "--model", build("gemma4").save(scratch / "model"), *(f"--mode={mode}" for mode in MODES)]
    arguments += [f"--size={kills / 5}", "--batch-size=4", "--max-new-tokens=4", "--out"]
    calm, rough, log = scratch / "calm", scratch / "rough", scratch / "log"

    def finish(directory: Path, workers: int) -> None:
        if start([*arguments, directory], log, workers).wait():
            sys.exit(log.read_text())

    finish(calm, 1)
    samples, workers = read_results(calm)["samples"], 1
    for number in range(1, kills + 1):
        workers, way = chance.choice([count for count in (1, 2, 3) if count != workers]), chance.choice(WAYS)
        before = count_stored_lines(rough)
        process = start([*arguments, rough], log, workers)
        try:
            if way == "kill -9 at a random time":  # Most of these land in the start-up.
                time.sleep(chance.uniform(0, 15))
            elif wait_for_lines(process, rough, before + chance.randint(1, 12)):
                time.sleep(chance.uniform(0, 0.2))
            if not (members := get_process_tree(process)):
                sys.exit(f"The run ended before kill {number}:\n{log.read_text()}")
            if way == "Ctrl-C":
                process.send_signal(signal.SIGINT)
                process.wait()
            elif way == "kill -9 of one worker":
                chance.choice(members[1:] or members).kill()
                process.wait()
        finally:
            terminate_process_tree(process)
        if way.endswith("torn line"):
            newest = max(rough.glob("outputs/replies-*.jsonl"), key=lambda path: path.stat().st_mtime)
            newest.write_bytes(newest.read_bytes()[: -chance.randint(2, 100)])
        print(
            f"{number:2}. {workers} worker(s), {way}: {count_stored_lines(rough)} lines for {samples} samples",
            flush=True,
        )
    finish(rough, 2)
    same = {name: filecmp.cmp(calm / name, rough / name, shallow=False) for name in (RESULTS, REPLIES)}
    for name, equal in same.items():
        print(f"{name}: {'the same bytes as' if equal else 'DIFFERS from'} the undisturbed run's")
    return all(same.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        sys.exit(not soak(Path(directory), options.kills, random.Random(options.seed)))
