"""The headline of a run: the plain model's bias, and what each mode did. It claims only what the run can identify."""

from collections import Counter
from collections.abc import Mapping, Sequence

from omnisteer.bench.conclusions import find_harms
from omnisteer.bench.report.grids import Json, format_cell, get_baseline, get_nested

HARM_PREFIX = "Significant harm: "
TEMPLATE_CAVEAT = (
    "Positions are those in the conversation. If the model's chat template moves media before text, the text is last "
    "in every order, and a bias towards it cannot be separated from a bias towards the last input."
)


def describe_bias(modes: Json) -> tuple[str, str]:
    """A headline on the plain model's bias, and a sentence with the shares behind it."""
    task = _find_bias_task(modes)
    if task is None:
        return "", ""
    shares = _get_modality_shares(task)
    listed = _join_words([f"the {name} in {shares[name]['value']:.0%}" for name in _rank_shares(shares)])
    detail = f"When its inputs disagree, it follows {listed} of {task['n']:,} samples."
    return _describe_task_bias(task), detail


def is_template_ambiguous(modes: Json) -> bool:
    """Whether the text leads under varied orders, which a template that reorders the inputs would also explain."""
    task = _find_bias_task(modes)
    return (
        task is not None and bool(_compute_position_rates(task)) and _find_leader(_get_modality_shares(task)) == "text"
    )


def describe_outcomes(modes: Json) -> str:
    """Which modes helped or hurt, and every significant harm. Controls count only for the harms."""
    outcomes = {name: get_nested(mode, "conclusion", "outcome") for name, mode in modes.items() if not mode["control"]}
    helped, hurt = ([name for name in outcomes if outcomes[name] == outcome] for outcome in ("helped", "hurt"))
    summary = "No mode helped significantly" if any(outcomes.values()) else "No fix was tried"
    if helped:
        summary = f"The {_join_words(helped)} mode{'s' * (len(helped) > 1)} helped"
    if any(outcomes.values()) and (baseline := get_baseline(modes)) != "plain":
        summary += f", compared with {baseline}"
    summary += f"; {_join_words(hurt)} hurt." if hurt else "."
    harms = [
        f"{name}{' (control)' * mode['control']} on {_join_words(metrics)}"
        for name, mode in modes.items()
        if (metrics := _list_harmed_metrics(mode["tasks"]))
    ]
    return f"{summary} {HARM_PREFIX}{'; '.join(harms)}." if harms else summary


def describe_changes(modes: Json, name: str) -> str:
    """The conclusion of the mode `name`, with the baseline's value and its own for each primary metric."""

    def format_change(metric_name: str) -> str:
        metric, _, task = metric_name.removesuffix(")").partition(" (")
        path = (task, "verdicts", metric) if metric.isupper() else (task, metric)
        before, after = (format_cell(get_nested(modes[mode]["tasks"], *path)) for mode in (get_baseline(modes), name))
        return f"{metric} {before.value} → {after.value} ({task})" if before and after else metric_name

    conclusion = modes[name]["conclusion"]
    secondary_harms = [harm.name for harm in find_harms(modes[name]["tasks"]) if harm.family != "primary"]
    changes = {
        "Better": list(map(format_change, conclusion["helped"])),
        "Worse": [*map(format_change, conclusion["hurt"]), *secondary_harms],
    }
    sentences = [f"{label}: {', '.join(names)}." for label, names in changes.items() if names]
    return " ".join(sentences) or "No significant change in bias or accuracy."


def _describe_task_bias(task: Json) -> str:
    """A lead is attributed to a modality only if no preference among positions could produce it, and vice versa."""
    shares, position_shares = _get_modality_shares(task), task.get("followed_position", {})
    rates = _compute_position_rates(task)
    leader, position, min_gap = _find_leader(shares), _find_leader(position_shares), get_nested(task, "gap", "low") or 0
    # The largest share and gap that a preference among positions could produce, and the converse for a position.
    max_leader_share = max((rate for (name, _), rate in rates.items() if name == leader), default=1)
    max_gap = max(
        (rate - rates.get((name, slot), 0) for (_, slot), rate in rates.items() for name in shares), default=1
    )
    max_position_share = max((rate for (_, slot), rate in rates.items() if slot == position), default=1)
    claims = []
    if leader and shares[leader]["low"] > max_leader_share:
        claims.append(f"leans on the {leader}")
    elif min_gap > max_gap:
        claims.append("weighs its inputs unevenly")
    if position and position_shares[position]["low"] > max_position_share:
        claims.append(f"favours the {position} input")
    if claims:
        return f"The plain model {_join_words(claims)}."
    if not leader and not min_gap:
        return "No input leads significantly."
    observation = f"follows the {leader} most" if leader else "follows its inputs unevenly"
    return f"The plain model {observation}, but this run cannot tell a modality from a position."


def _compute_position_rates(task: Json) -> dict[tuple[str, str], float]:
    """By modality and position, the share of samples with that modality there. Empty without varied "order" tags."""
    cells = {order: metrics for order, metrics in (get_nested(task, "by", "order") or {}).items() if "-" in order}
    if len(cells) < 2 or sum(metrics["n"] for metrics in cells.values()) != task["n"]:
        return {}
    counts: Counter[tuple[str, str]] = Counter()
    for order, metrics in cells.items():
        first, *middle, last = order.split("-")
        keys = (first, "first"), *((name, "middle") for name in middle), (last, "last")
        counts.update(dict.fromkeys(keys, metrics["n"]))
    return {key: count / task["n"] for key, count in counts.items()}


def _find_bias_task(modes: Json) -> Json | None:
    tasks = get_nested(modes, "plain", "tasks") or {}
    names = sorted(tasks, key=lambda name: name != "conflict")
    return next((tasks[name] for name in names if len(_get_modality_shares(tasks[name])) > 1), None)


def _get_modality_shares(task: Json) -> Json:
    return task.get("followed") or task.get("preference") or {}


def _rank_shares(shares: Json) -> list[str]:
    return sorted(shares, key=lambda name: -shares[name]["value"])


def _find_leader(shares: Json) -> str | None:
    """The key whose interval lies above that of the second largest share."""
    ranking = _rank_shares(shares)
    return ranking[0] if ranking[1:] and shares[ranking[0]]["low"] > shares[ranking[1]]["high"] else None


def _list_harmed_metrics(tasks: Mapping[str, Json]) -> list[str]:
    """Each metric once, primary ones first."""
    harms = sorted(find_harms(tasks), key=lambda harm: (harm.family != "primary", harm.family == "breakdown"))
    names: dict[str, str] = {}
    for harm in harms:
        names.setdefault(harm.metric, f"{harm.metric} by {harm.breakdown[0]}" if harm.breakdown else harm.metric)
    return list(names.values())


def _join_words(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
