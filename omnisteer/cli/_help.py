"""The examples that end each command's `--help`, and its summary in the list of commands."""

import inspect

import click

EXAMPLES = {
    "bench": (
        "--out runs/first",
        "--model Qwen/Qwen2.5-Omni-3B --data quiz.csv --out runs/quiz",
        "--mode 'contrastive:alpha=0.5|1' --baseline mad --out runs/grid",
    ),
    "calibrate": ("--out subspaces.safetensors", "--model ./my-model --rank 32 --out my.safetensors"),
    "check": ("pocket", "Qwen/Qwen2.5-Omni-3B --dtype bfloat16"),
    "data": ("media --out my-set", "media --task conflict=400 --task both --out my-set"),
    "explain": (
        "--image a.png --audio b.wav 'Which animal is it?'",
        "--video a.mp4 --mode balanced --focus audio 'Who is it?'",
    ),
    "filter": ("--task both --limit 8 --delta 0.1 --out needs-both",),
    "label": ("runs/first --out sheet.csv", "runs/first --labels sheet.csv"),
    "list": ("", "modes --plugin my_method.py"),
    "probe": ("--out runs/first", "--mode contrastive --limit 96 --out runs/probes"),
    "report": (
        "runs/first",
        "runs/first runs/quiz --out table.tex",
        "runs/first --content verdicts --out figure.pdf",
        "runs/first --content samples --out samples.csv",
    ),
    "serve": ("--mode balanced --port 8000", "--model Qwen/Qwen2.5-Omni-3B --mode plain --fixed-mode"),
    "tune": ("--out runs/tuned", "--mode balanced --budget 0.05 --out runs/tuned"),
}


def format_examples(commands: list[str]) -> str:
    """An epilog. The backspace character stops click from rewrapping the lines."""
    return "\n".join(["\b", "Examples:", *(f"  omnisteer {command}".rstrip() for command in commands)])


def add_help_text(command: click.Command, name: str) -> None:
    """Give `command` its examples, and its docstring's whole first paragraph as the summary, which click truncates."""
    command.short_help = " ".join(inspect.cleandoc(command.help or "").partition("\n\n")[0].split())
    command.epilog = format_examples([f"{name} {arguments}" for arguments in EXAMPLES[name]])
