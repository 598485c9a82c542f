"""Shows an explanation in a terminal and in a notebook."""

from __future__ import annotations

import io
import math
from typing import TYPE_CHECKING

from jinja2 import Environment
from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from omnisteer.modalities import MODALITIES
from omnisteer.utils.text import escape_control_characters

if TYPE_CHECKING:
    from omnisteer.diagnostics.explain import Explanation, Token

_LEGEND = "Nats that each adds to a token's log-probability: + is for it, - is against."
_BAR_LENGTH = 5

# The two classes stop a notebook from typesetting a reply's dollar signs. Tints are translucent, to suit any theme.
_HTML = """\
<div class="tex2jax_ignore mathjax_ignore" style="font:14px/1.5 system-ui,sans-serif">
<div style="display:grid;grid-template-columns:max-content 1fr;gap:2px 20px">
{% for name, value in summary %}
<span style="opacity:.65">{{ name }}</span>
<span style="white-space:pre-wrap{% if loop.first %};font-weight:600{% endif %}">{{ value }}</span>
{% endfor %}
</div>
<div style="display:flex;flex-wrap:wrap;gap:14px 2px;margin:14px 0 6px;font-variant-numeric:tabular-nums">
<div style="opacity:.65;padding-right:18px"><div>Token</div><div>p</div>
{% for source in effects_by_source %}<div>{{ source }}</div>{% endfor %}
</div>
{% for text, probability, effects in tokens %}
<div style="text-align:center;min-width:48px">
<div style="white-space:pre;font-weight:600;padding:0 4px">{{ text }}</div>
<div style="opacity:.65">{{ "%.2f"|format(probability) }}</div>
{% for effect in effects %}
<div style="background:rgba({{ "32,150,120" if effect > 0 else "214,80,60" }},\
{{ "%.2f"|format(0.6 * effect|abs / max_effect) }})">{{ "%+.2f"|format(effect) }}</div>
{% endfor %}
</div>
{% endfor %}
</div>
<div style="opacity:.65;font-size:12px">{{ legend }}</div>
</div>"""


def render_rich(explanation: Explanation) -> RenderableType:
    summary = Table.grid(padding=(0, 3))
    summary.add_column(style="dim", no_wrap=True)
    summary.add_column(overflow="fold")
    for row, (name, value) in enumerate(_build_summary(explanation)):
        summary.add_row(Text(name), Text(value, "" if row else "bold"))

    tokens = Table(box=box.SIMPLE, show_edge=False, padding=(0, 1, 0, 0), show_footer=len(explanation.tokens) > 1)
    tokens.add_column("Token", "Whole reply", overflow="fold")
    tokens.add_column("p", justify="right")
    effects_by_source = _collect_effects(explanation)
    for source, effects in effects_by_source.items():
        tokens.add_column(f"{source:>6}", f"{sum(effects):+z6.2f}", no_wrap=True)
    max_effect = _find_max_effect(effects_by_source)
    for token, *effects in zip(explanation.tokens, *effects_by_source.values(), strict=True):
        bars = (_render_bar(effect, max_effect) for effect in effects)
        tokens.add_row(Text(_format_token(token)), f"{math.exp(token.log_probability):.2f}", *bars)
    return Group(summary, "", tokens, "", Text(_LEGEND, "dim"))


def render_text(explanation: Explanation) -> str:
    page = io.StringIO()
    Console(file=page, width=80, color_system=None, force_jupyter=False).print(render_rich(explanation))
    return "\n".join(line.rstrip() for line in page.getvalue().splitlines())


def render_html(explanation: Explanation) -> str:
    effects_by_source = _collect_effects(explanation)
    tokens = [
        (_format_token(token), math.exp(token.log_probability), effects)
        for token, *effects in zip(explanation.tokens, *effects_by_source.values(), strict=True)
    ]
    template = Environment(autoescape=True, trim_blocks=True).from_string(_HTML)
    return template.render(
        summary=_build_summary(explanation),
        effects_by_source=effects_by_source,
        tokens=tokens,
        max_effect=_find_max_effect(effects_by_source),
        legend=_LEGEND,
    )


def _collect_effects(explanation: Explanation) -> dict[str, list[float]]:
    """Each token's change in log-probability, by modality and for the steering."""
    effects_by_source = {
        modality: [token.effects[modality] for token in explanation.tokens] for modality in explanation.alone
    }
    return (
        effects_by_source
        if explanation.mode == "plain"
        else effects_by_source | {"steering": [t.steering for t in explanation.tokens]}
    )


def _build_summary(explanation: Explanation) -> list[tuple[str, str]]:
    rows = [("Reply", explanation.reply)]
    if explanation.mode != "plain":
        rows = [(f"Reply ({explanation.mode})", explanation.reply), ("Reply (plain)", explanation.plain_reply)]
    rows += [(f"{modality.capitalize()} alone", reply) for modality, reply in explanation.alone.items()]
    score = explanation.conflict
    rows.append(("Conflict", "not checked" if score is None else f"{score:.2f} (0: the inputs agree, 1: they do not)"))
    if (trace := explanation.steering) and trace.mode != "plain":
        changes = f"applied; changed tokens: {trace.changed_token_count}" if trace.applied else "not applied"
        rows.append(("Steering", f"{trace.mode}, {changes}"))
        rows.append(("Focus", ", ".join(name for name in MODALITIES if name in trace.focus) or "none"))
    return [(name, escape_control_characters(value.strip()) or "(empty)") for name, value in rows]


def _format_token(token: Token) -> str:
    text = escape_control_characters(token.text).replace("\n", "\\n").replace("\t", "\\t")
    return text.strip() or "␣" * len(text) or "(empty)"


def _find_max_effect(effects_by_source: dict[str, list[float]]) -> float:
    """The effect that fills a bar. At least one nat, so that negligible effects get no bar."""
    return max([1.0, *(abs(effect) for effects in effects_by_source.values() for effect in effects)])


def _render_bar(effect: float, max_effect: float) -> Text:
    length = round(_BAR_LENGTH * abs(effect) / max_effect)
    bar = Text("█" * length, "green") if effect > 0 else Text("░" * length, "red")
    return Text.assemble(f"{effect:+z6.2f} ", bar)
