"""Run folders of made-up replies with a planted bias, scored by the real summary."""

import json
import random

import numpy as np

from omnisteer.bench.results import REPLIES, RESULTS, VERSION, Answer, Record
from omnisteer.bench.sources import load_samples
from omnisteer.bench.summary import summarize_run
from omnisteer.diagnostics.sensitivity import FULL, OMISSIONS, compute_lad, is_retained

HOSTILE = "</script><script>window.ran=1</script><img src=x onerror=window.ran=1> =1+1 [bold red]x[/] :dog: \x1b[2J"
VISIBLE = HOSTILE.replace("\x1b", "\\x1b")
# How often each mode follows the image, the audio and the text.
FOLLOW_WEIGHTS = {"plain": (8, 1, 1), "msa": (8, 1, 1), "msa_random_subspaces": (8, 1, 1), "contrastive": (1, 1, 1)}


def build_answer(sample, mode, weights):
    draw = random.Random(f"{sample.id}{weights}")
    if not sample.options:
        followed = draw.choices(["image", "audio", "text"], weights)[0]
        return Answer(sample.labels[followed].capitalize(), verdict=f"BIAS_{followed.upper()}")
    choice = sample.answer if draw.random() < 0.7 else draw.randrange(len(sample.options))
    if sample.task != "both":
        return Answer("ABCDEFGH"[choice], choice=choice, correct=choice == sample.answer)
    noise = np.random.default_rng([len(mode), draw.randrange(2**30)]).normal(size=(4, len(sample.options)))
    full = 3 * np.eye(len(sample.options))[choice] + noise[0]
    logits = {FULL: full.tolist()} | {
        name: (full + (2 + n) * noise[n + 1]).tolist() for n, name in enumerate(OMISSIONS)
    }
    return Answer(
        "ABCDEFGH"[choice],
        choice=choice,
        correct=choice == sample.answer,
        logits=logits,
        lad={name: compute_lad(logits[FULL], logits[name]) for name in OMISSIONS},
        retained={name: is_retained(logits[FULL], logits[name]) for name in OMISSIONS},
    )


def build_records(weights=FOLLOW_WEIGHTS, **selection):
    samples = load_samples("bundled", **{"tasks": ["conflict", "both", "agree", "hear", "see"], **selection}).samples
    return [Record(sample, {mode: build_answer(sample, mode, weights[mode]) for mode in weights}) for sample in samples]


def build_results(scored, absent=None, **run):
    names = next(record.answers for record in scored if record.answers)
    modes = {name: {"settings": {}, "control": "random" in name} for name in names}
    about = {"model": "pocket", "data": "bundled", "seed": 7, "weights": "abc", "judge": "default"} | run
    return json.loads(
        json.dumps({"version": VERSION, "run": about, "absent": absent or {}, **summarize_run(scored, modes)})
    )


def write_run(directory, scored, **run):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / RESULTS).write_text(json.dumps(build_results(scored, **run)))
    (directory / REPLIES).write_text("".join(record.to_json() + "\n" for record in scored))
    return directory


def build_probes(weights="abc"):
    def build_curve(values):
        return [{"value": value, "low": value - 0.1, "high": min(value + 0.1, 1), "n": 40} for value in values]

    found = {
        "positives": 70,
        "negatives": 50,
        "skipped": None,
        "control": build_curve([0.5, 0.45, 0.55, 0.5, 0.5, 0.48]),
    }
    targets = {
        "image": found | {"accuracy": build_curve([0.5, 0.55, 0.8, 0.9, 0.95, 0.97])},
        "audio": found | {"accuracy": build_curve([0.5, 0.7, 0.5, 0.52, 0.47, 0.5])},
        "text": found | {"accuracy": [], "control": [], "skipped": "too few of one class (2 yes, 118 no)"},
    }
    geometry = {
        "energy": {"all conditions": dict(zip(("vision", "audio"), build_curve([0.61, 0.32]), strict=True))},
        "chance_energy": {"vision": 0.125, "audio": 0.125},
        "overlap": {"vision_audio": 0.437},
        "chance_overlap": {"vision_audio": 0.125},
    }
    run = {"model": "pocket", "data": "bundled", "seed": 7, "weights": weights}
    modes = {"plain": {"all conditions": targets}}
    return {"version": VERSION, "run": run, "samples": 120, "notes": [], "modes": modes, "geometry": geometry}
