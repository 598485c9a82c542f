"""A tuning run as text, and as a plot of bias against accuracy."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from omnisteer.bench.metrics import Metric
from omnisteer.bench.tuning.search import Trial
from omnisteer.utils.text import escape_control_characters

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def render_tradeoff_svg(searched: Sequence[Trial], held_out: Sequence[Trial], budget: float) -> str:
    from omnisteer.bench.report.plotting import render_figure  # Imports matplotlib.

    return render_figure(lambda figure: draw_tradeoff(figure, searched, held_out, budget), "svg").decode()


def draw_tradeoff(figure: Figure, searched: Sequence[Trial], held_out: Sequence[Trial], budget: float) -> None:
    """A point for each of `searched`, and a line from it to a ring for each of `held_out`."""
    from omnisteer.bench.report.plotting import COLORS, MARKERS, format_label

    def get_points(trials: Sequence[Trial]) -> tuple[list[float], list[float]]:
        return [100 * trial.loss for trial in trials], [100 * trial.objective["value"] for trial in trials]

    figure.set_size_inches(7, 4)
    axes, legend = figure.subplots(), {}
    for index, mode in enumerate(dict.fromkeys(_get_mode_name(trial.name) for trial in searched)):
        points = get_points([trial for trial in searched if _get_mode_name(trial.name) == mode])
        marker, color = MARKERS[index % len(MARKERS)], COLORS[index % len(COLORS)]
        legend[format_label(mode)] = axes.plot(*points, marker, color=color, markersize=5, zorder=2 + (not index))[0]
    for trial in held_out:
        x, y = get_points([next(each for each in searched if each.name == trial.name), trial])
        legend["held-out half"] = axes.plot(x, y, "o-", color="#555555", lw=0.7, ms=9, mfc="none", markevery=[1])[0]
        axes.annotate(format_label(trial.name), (x[1], y[1]), (8, 3), textcoords="offset points", fontsize=7)
    legend["budget"] = axes.axvline(100 * budget, color="#555555", linestyle="--", linewidth=0.7)
    axes.set_title("Each setting on the tuning half: lower and further left is better")
    axes.set_xlabel("Worst loss of accuracy, or rise in hallucination or repetition (points)")
    axes.set_ylabel(f"{'Gap between modalities' if searched[0].gap else 'Error rate'} (points)")
    figure.legend(legend.values(), legend, loc="outside right upper")


def format_summary(searched: Sequence[Trial], held_out: Sequence[Trial]) -> str:
    """The settings that no other beats on both counts, and then the held-out metrics."""
    lines = [
        f"Tuning half: the best trade-offs of {len(searched) - 1} settings, in points",
        f"{'gap' if searched[0].gap else 'errors':>6}  worst loss",
    ]
    min_objective = float("inf")
    for trial in sorted(searched, key=lambda trial: (trial.loss, trial.objective["value"])):
        if trial.objective["value"] < min_objective or trial is searched[0]:
            min_objective = min(min_objective, trial.objective["value"])
            lines.append(f"{format_points(trial.objective['value']):>6}{format_points(trial.loss):>12}  {trial.name}")
    lines += ["", f"Held-out half: {' -> '.join(trial.name for trial in held_out)}"]
    plain, chosen = (_collect_metrics(trial) for trial in (held_out[0], held_out[-1]))
    width = max(map(len, plain))
    for name, metric in chosen.items():
        line = f"  {name:<{width}} {format_points(plain[name]['value']):>6}"
        if change := metric.get("change"):
            interval = f"95% interval of the change {format_points(change['low'])} to {format_points(change['high'])}"
            line += f" -> {format_points(metric['value']):>5}  ({interval})"
        lines.append(line)
    return escape_control_characters("\n".join(lines))


def format_points(share: float) -> str:
    return f"{100 * share:z.1f}"


def _collect_metrics(trial: Trial) -> dict[str, Metric]:
    rates = {
        trial.objective_name: trial.objective,
        "hallucination": trial.hallucination,
        "repetition": trial.repetition,
    }
    return {
        **{name: metric for name, metric in rates.items() if metric},
        **{f"accuracy on {task}": metric for task, metric in trial.accuracy.items()},
    }


def _get_mode_name(name: str) -> str:
    return name.partition(":")[0]
