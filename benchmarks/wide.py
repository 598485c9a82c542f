"""Times every mode through every interface, on small and large inputs: `python -m benchmarks.wide [--only PART]`."""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

import omnisteer
from benchmarks import subjects
from benchmarks.timing import measure_interleaved, measure_peak_bytes, measure_time
from omnisteer.bench.probing import probe
from omnisteer.bench.sources import BUNDLED
from omnisteer.inputs.chat import get_supported_media_types
from tests.media_files import write_video

MODES = ("msa", "contrastive", "balanced", "vcd", "aad", "mad", "cad", "fork_merge")
# Prompts, new tokens, beams, and whether the prompt is a minute of video with sound.
SHAPES = {
    "1 token": (1, 1, 1, False),
    "16 tokens": (1, 16, 1, False),
    "256 tokens": (1, 256, 1, False),
    "8 prompts": (8, 16, 1, False),
    "32 prompts": (32, 16, 1, False),
    "3 beams": (1, 16, 3, False),
    "a minute": (1, 16, 1, True),
}


def measure_generation(name: str, modes: list[str], shapes: list[str], repeats: int) -> Iterator[str]:
    """Each cell is the wrapper's time over plain generate()'s, and then the processor's."""
    model, processor = subjects.build_model(name)
    options = {mode: {"subspaces": subjects.build_subspaces(model)} if mode == "msa" else {} for mode in modes}
    steered = {mode: omnisteer.wrap(model, mode, processor=processor, **options[mode]) for mode in modes}

    def generate_with_processor(mode: str, inputs: Any, generate_options: dict[str, Any]) -> Any:
        logits_processor = omnisteer.BiasMitigationProcessor(model, inputs, mode, processor=processor, **options[mode])
        return model.generate(**inputs, **generate_options, logits_processor=[logits_processor])

    yield f"| Work | Plain | {' | '.join(modes)} |"
    for shape in shapes:
        prompts, tokens, beams, long = SHAPES[shape]
        conversations = [subjects.build_conversation(processor, seed, long=long) for seed in range(prompts)]
        inputs = omnisteer.prepare(processor, conversations).to(model.device, dtype=model.dtype)
        generate_options = subjects.build_greedy_options(tokens) | {"num_beams": beams}
        functions: dict[str, Callable[[], Any]] = {"plain": partial(model.generate, **inputs, **generate_options)}
        for mode in modes:
            functions[mode] = partial(steered[mode].generate, **inputs, **generate_options)
            functions[f"{mode} processor"] = partial(generate_with_processor, mode, inputs, generate_options)
        if shape == shapes[0]:
            measure_interleaved(functions, 1)
        times, _ = measure_interleaved(functions, repeats)
        cells = [f"{times[m] / times['plain']:.2f} / {times[f'{m} processor'] / times['plain']:.2f}" for m in modes]
        yield f"| {shape} | {times['plain']:.1f} s | {' | '.join(cells)} |"


def measure_diagnostics(name: str, modes: list[str], *_: Any) -> Iterator[str]:
    model, processor = subjects.build_model(name)
    steered = omnisteer.wrap(model, "balanced", processor=processor)
    workloads = {
        "wrap, with stored subspaces": partial(
            omnisteer.wrap, model, "msa", processor=processor, subspaces=subjects.build_subspaces(model)
        ),
        "explain, 32 tokens": partial(omnisteer.explain, steered, processor, subjects.build_conversation(processor, 0)),
        "explain, a minute": partial(
            omnisteer.explain, steered, processor, subjects.build_conversation(processor, 0, long=True)
        ),
        "calibrate, the bundled anchors": partial(omnisteer.calibrate, model, processor),
        "probe, 96 samples": partial(probe, model, processor, limit=96, progress=False),
    }
    for label, run in workloads.items():
        yield f"| {label} | {measure_time(run)[0]:.1f} s |"


def measure_videos(name: str, modes: list[str], *_: Any) -> Iterator[str]:
    """From a video file with sound to 16 tokens, at one minute and at ten. Memory is the process's peak."""
    model, processor = subjects.build_model(name)
    if "video" not in get_supported_media_types(processor):
        yield f"{name} takes no video. Try --model tiny:qwen2_5_omni."
        return

    def generate(steered: Any, path: Path, lengths: list[int]) -> None:
        parts = [{"type": "video", "video": path, "soundtrack": True}, {"type": "text", "text": "What happens?"}]
        inputs = omnisteer.prepare(processor, [{"role": "user", "content": parts}]).to(model.device, dtype=model.dtype)
        lengths.append(inputs["input_ids"].shape[1])
        steered.generate(**inputs, **subjects.build_greedy_options(16))

    yield "| Mode | 1 minute | 10 minutes | Time ratio |"
    with tempfile.TemporaryDirectory() as directory:
        for mode in modes:
            options = {"subspaces": subjects.build_subspaces(model)} if mode == "msa" else {}
            steered, cells, times = omnisteer.wrap(model, mode, processor=processor, **options), [], []
            lengths: list[int] = []
            for seconds in (2, 60, 600):  # The first is a warm-up. Each mode has new files, so no decoding is reused.
                path = write_video(Path(directory, f"{mode}-{seconds}.mp4"), frames=2 * seconds, fps=2, size=(224, 224))
                duration, peak_bytes = measure_time(
                    partial(measure_peak_bytes, partial(generate, steered, path, lengths))
                )
                cells.append(f"{duration:.1f} s, {peak_bytes / 2**20:.0f} MiB, {lengths[-1]} tokens")
                times.append(duration)
            yield f"| {mode} | {cells[1]} | {cells[2]} | {times[2] / times[1]:.1f} |"


def measure_commands(name: str, modes: list[str], *_: Any) -> Iterator[str]:
    """Whole processes, so each includes importing torch and loading the model."""
    animals = BUNDLED / "animal"
    evidence = ["--image", animals / "dog/card/000.png", "--audio", animals / "cat/speech/000.ogg"]
    with tempfile.TemporaryDirectory() as output_directory:
        cli, model = ["-m", "omnisteer"], ["--model", name]
        workloads = {"import omnisteer": ["-c", "import omnisteer"]}
        for mode in modes:
            options = ["--mode", mode, "--limit", "16", "--out", f"{output_directory}/{mode}"]
            workloads[f"omnisteer bench --mode {mode} --limit 16"] = [*cli, "bench", *model, *options]
        workloads["omnisteer explain"] = [*cli, "explain", *model, *evidence, "Which animal is it?"]
        workloads["omnisteer report"] = [*cli, "report", f"{output_directory}/{modes[0]}"]
        for label, arguments in workloads.items():
            run = partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True)
            yield f"| {label} | {measure_time(run)[0]:.2f} s |"


def main() -> None:
    parts = {
        "generation": measure_generation,
        "diagnostics": measure_diagnostics,
        "videos": measure_videos,
        "commands": measure_commands,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=subjects.SHAPES[0] if torch.cuda.is_available() else "pocket")
    parser.add_argument("--only", action="append", choices=parts)
    parser.add_argument("--mode", action="append", choices=MODES)
    parser.add_argument("--shape", action="append", choices=SHAPES)
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()
    for part in arguments.only or parts:
        name = "pocket" if part == "commands" and arguments.model in subjects.SHAPES else arguments.model
        for line in parts[part](
            name, arguments.mode or list(MODES), arguments.shape or list(SHAPES), arguments.repeats
        ):
            print(line, flush=True)


if __name__ == "__main__":
    main()
