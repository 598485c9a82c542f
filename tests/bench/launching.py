"""Starts omnisteer's commands as real processes on this machine, and stops them."""

import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(arguments, log, workers=1, machines=1, machine=0, port=None):
    """`workers` counts those of all the machines. Each machine is a launcher of its own."""
    command = [sys.executable]
    if workers > 1:
        # Accelerate's name for its launcher of several processes, which needs no GPU.
        command += ["-m", "accelerate.commands.launch", "--multi_gpu", f"--num_processes={workers}"]
        command += [f"--num_machines={machines}", f"--machine_rank={machine}", "--main_process_ip=127.0.0.1"]
        command += [f"--main_process_port={port or free_port()}"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    settings = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": loopback}
    with Path(log).open("w") as output:
        return subprocess.Popen(
            [*command, "-m", "omnisteer", *map(str, arguments)],
            cwd=ROOT,
            env=os.environ | settings,
            stdout=output,
            stderr=subprocess.STDOUT,
        )


def get_process_tree(process):
    """The launcher, and then its workers."""
    with suppress(psutil.NoSuchProcess):
        if process.poll() is None:
            parent = psutil.Process(process.pid)
            return [parent, *parent.children(recursive=True)]
    return []


def terminate_process_tree(process):
    members = get_process_tree(process)
    for member in members:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()
    psutil.wait_procs(members, timeout=3)


def count_stored_lines(directory):
    return sum(path.read_bytes().count(b"\n") for path in directory.glob("outputs/replies-*.jsonl"))


def wait_for_lines(process, directory, count):
    """False if the run ended first."""
    while count_stored_lines(directory) < count:
        if process.poll() is not None:
            return False
        time.sleep(0.02)
    return True
