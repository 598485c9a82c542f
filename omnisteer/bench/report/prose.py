"""What a run's metrics say, and what a reader must know beside them, in sentences."""

import textwrap
from pathlib import Path

from omnisteer.bench.conclusions import iterate_comparisons
from omnisteer.bench.report.grids import NO_CMS, Json, can_show_cms, find_tasks_with, get_baseline, get_nested
from omnisteer.bench.report.headline import TEMPLATE_CAVEAT, is_template_ambiguous

TEST_BED = "The pocket model is a small test bed. Its results say nothing about larger models."
TASKS = {
    "both": "the answer needs the image and the audio.",
    "agree": "the inputs agree.",
    "hear": "asks about the audio, beside an image of something else.",
    "see": "asks about the image, beside audio of something else.",
    "fact": "a text states a fact that the media cannot show.",
    "caption": "a false caption contradicts the media.",
    "document": "the answer is in an image of a document, beside a caption.",
    "empty": "one input is empty, and another has the answer.",
    "multilingual": "the question is not in English.",
}


def is_pocket(run: Json) -> bool:
    """By its name, or by the manifest of a pocket model that a user built."""
    model = Path(run["model"])
    return model.name == "pocket" or (model / "pocket.json").is_file()


def describe_intervals(modes: Json) -> str:
    """The key to the tables. Results stored without p-values were not corrected for multiple comparisons."""
    baseline = "the plain model" if get_baseline(modes) == "plain" else get_baseline(modes)
    key = f"Brackets hold 95% intervals. Changes are from {baseline}, paired on the same samples."
    change = next((each.change for mode in modes.values() for each in iterate_comparisons(mode["tasks"])), None)
    if change is None:
        return key
    if "p_value" in change:
        return f"{key} Outcomes are corrected for the number of metrics; intervals are not."
    return f"{key} This run's outcomes are not corrected for the number of metrics or for reused files."


def find_builtin_tasks(modes: Json) -> list[str]:
    """The keys of `TASKS` that the run has. Only runs of built-in tasks have a breakdown by "image_form"."""
    tags = {task: get_nested(modes, "plain", "tasks", task, "by") or {} for task in TASKS}
    return [task for task in TASKS if tags[task]] if any("image_form" in each for each in tags.values()) else []


def list_caveats(results: Json) -> list[str]:
    """What the metrics leave out, most important first."""
    modes, failures, lines = results["modes"], results["failures"], []
    if failures:
        lines.append(
            f"Failed samples, which are in no metric: {len(failures):,} of {len(failures) + results['samples']:,}. "
            f"The first is {failures[0]['id']}: {textwrap.shorten(failures[0]['error'], 300)}"
        )
    if choices := find_tasks_with(modes, "unparsed"):
        counts = {
            name: sum(get_nested(mode["tasks"], task, "unparsed", "count") or 0 for task in choices)
            for name, mode in modes.items()
        }
        count_list = ", ".join(f"{name} {count:,}" for name, count in counts.items())
        unparsed = f"Unparsed replies, which count as wrong, out of {sum(choices.values()):,}: {count_list}."
        lines.append(unparsed if any(counts.values()) else "Unparsed replies: none.")
    if not all(can_show_cms(modes, task) for task in find_tasks_with(modes, "sensitivity")):
        lines.append(NO_CMS)
    if is_template_ambiguous(modes):
        lines.append(TEMPLATE_CAVEAT)
    return [*lines, *results["notes"], *(f"Absent ({what}): {why}" for what, why in results["absent"].items())]


def find_first_decodable_layer(probe: Json) -> int | None:
    """The first of three consecutive layers whose intervals lie above chance, which limits false positives."""
    above = [metric["low"] > 0.5 for metric in probe["accuracy"]]
    return next((layer for layer in range(len(above) - 2) if all(above[layer : layer + 3])), None)
