"""Renders tables as CSV, Markdown and LaTeX. Text from a run is escaped for each format, and numbers stay numbers."""

import csv
import io
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from omnisteer.bench.report.rows import Row, flatten_metric
from omnisteer.bench.report.tables import Table
from omnisteer.utils.text import escape_control_characters

_MARKERS = {"helped": "▲", "hurt": "▼"}
_MARKER_KEY = "▲ marks a significant improvement and ▼ a significant harm; other changes are not significant."
_FORMULA_START = re.compile(r"[\t\r\n]|\s*[=+\-@＝＋－＠]")
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]|$~]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_HTML_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "\n": "<br>"})
_LATEX_SYMBOLS = {
    **{character: "\\" + character for character in "#$%&_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # After \\, these would start an argument.
    **{character: rf"\texttt{{\char{ord(character)}}}" for character in '"^~'},
    **{"\\": r"\textbackslash{}", "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"},
    **{"`": r"\`{}", "--": "-{}", "''": "'{}", ",,": ",{}", "\n": " ", "\t": " "},  # Ligatures and white space.
    **{"×": r"$\times$", "†": r"$^\dagger$", "▲": r"$^\triangle$", "▼": r"$^\bigtriangledown$"},
}
# What pdfLaTeX can typeset in its default font encoding.
_LATEX_LETTERS = " -~À-ÏÑ-ÖØ-Ýß-ïñ-öø-ýÿĆćČčĎďĚěĞğİıŁłŃńŇňŐőŒœŘřŚśŞşŠšŤťŮůŰűŹźŻżŽž–—‘’“”…"
_LATEX_TOKEN = re.compile(rf"([^{_LATEX_LETTERS}\n\t×†▲▼]+)|([-',])(?=\2)|.", re.DOTALL)
_LATEX_LINE_LENGTH, _LATEX_LINES_PER_FLOAT, _LATEX_MAX_PENDING_FLOATS = 32, 44, 16
_LATEX_MAX_INLINE_INTERVALS = 4
_LATEX_DOCUMENT = r"""% Compile this file, or include it in a document that loads booktabs and graphicx.
\ifx\documentclass\usepackage\def\omnisteerend{}\else
  \documentclass{article}\usepackage[margin=2cm]{geometry}\usepackage{booktabs,graphicx}
  \def\omnisteerend{\end{document}}\begin{document}
\fi
% pdfLaTeX has no font for most scripts, so it prints the code points. XeLaTeX and LuaLaTeX print the text.
\providecommand{\unicodetext}[2]{\ifdefined\Umathcode#1\else#2\fi}
TABLES
\omnisteerend
"""


def sanitize_text(text: str) -> str:
    """Spell out control characters and lone surrogates, which no file format can hold."""
    return escape_control_characters(text).encode(errors="backslashreplace").decode()


def render_csv(tables: Sequence[Table]) -> str:
    """The rows of all `tables` under one header. A metric takes several columns, and shares stay fractions."""
    rows = [dict(_expand_metrics(row)) for table in tables for row in table.rows]
    leading = [name for table in tables[::-1] for name in table.group_columns]
    columns = list(dict.fromkeys([*sorted(leading, key=lambda name: name == "condition"), *_list_columns(rows)]))
    file = io.StringIO()
    writer = csv.writer(file, quoting=csv.QUOTE_STRINGS, lineterminator="\n")
    writer.writerows(map(_escape_formula, cells) for cells in [columns, *(map(row.get, columns) for row in rows)])
    return file.getvalue()


def render_markdown(tables: Sequence[Table]) -> str:
    """GitHub-flavoured pipe tables, each after its caption."""
    blocks = []
    for table in tables:
        columns = _list_printed_columns(table)
        lines = [map(escape_markdown, columns), ("--:" if is_numeric else ":--" for is_numeric in columns.values())]
        for _, cells in _format_rows(table, table.rows, columns):
            lines.append(f"{escape_markdown(text)} {interval}".strip() for text, interval in cells)
        blocks += [escape_markdown(_build_caption(table)), "\n".join(f"| {' | '.join(line)} |" for line in lines)]
    return "\n\n".join(blocks) + "\n"


def render_latex(tables: Sequence[Table]) -> str:
    """booktabs floats. A table that is longer than a page continues in further floats."""
    floats = []
    for table in tables:
        columns = _list_printed_columns(table)
        for index, rows in enumerate(_split_rows(table, columns)):
            floats.append(_render_float(table, rows, columns, "Continued." if index else _build_caption(table)))
            if len(floats) % _LATEX_MAX_PENDING_FLOATS == 0:
                floats[-1] += "\n\\clearpage"
    return _LATEX_DOCUMENT.replace("TABLES", "\n".join(floats))


def escape_markdown(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", sanitize_text(text)).translate(_HTML_ENTITIES)


def escape_latex(text: str) -> str:
    def escape_token(match: re.Match[str]) -> str:
        if match[1]:
            return rf"\unicodetext{{{match[1]}}}{{{' '.join(f'U+{ord(each):04X}' for each in match[1])}}}"
        return _LATEX_SYMBOLS.get(match[0] + (match[2] or ""), match[0])

    return _LATEX_TOKEN.sub(escape_token, sanitize_text(text))


def _escape_formula(value: Any) -> Any:
    """A leading apostrophe makes a spreadsheet read the cell as text."""
    if not isinstance(value, str):
        return value
    return "'" * bool(_FORMULA_START.match(value)) + sanitize_text(value)


def _expand_metrics(row: Row) -> Iterator[tuple[str, Any]]:
    for name, value in row.items():
        if isinstance(value, Mapping):
            fields = flatten_metric(value)
            yield name.replace(" ", "_"), fields.pop("value")
            yield from ((f"{name}_{key}".replace(" ", "_"), field) for key, field in fields.items())
        elif value is not None or not name.startswith("CMS "):
            yield name, value


def _list_columns(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def _list_printed_columns(table: Table) -> dict[str, bool]:
    """Each column that has a value, and whether it is numeric. A group column with one value is in the caption."""
    values = {name: [row.get(name) for row in table.rows] for name in _list_columns(table.rows)}
    return {
        name: not any(isinstance(value, str | bool) for value in column)
        for name, column in values.items()
        if name != "control" and any(value not in (None, "") for value in column)
        if name not in table.group_columns[1:] or len(set(column)) > 1
    }


def _build_caption(table: Table) -> str:
    sentences = [table.caption]
    for name in table.group_columns[1:]:
        if len(values := {row[name] for row in table.rows}) == 1:
            sentences.append(f"{name.capitalize()}: {values.pop()}.")
    if any(isinstance(value, Mapping) and "change" in value for row in table.rows for value in row.values()):
        sentences.append(_MARKER_KEY)
    if any(row.get("control") for row in table.rows):
        sentences.append("† marks a control.")
    return " ".join(sentences)


def _format_rows(
    table: Table, rows: Sequence[Row], columns: Iterable[str]
) -> Iterator[tuple[bool, list[tuple[str, str]]]]:
    """For each row, whether it starts a group, and each cell's text and interval."""
    for previous, row in zip([{}, *rows], rows, strict=False):
        cells = {name: _format_value(row.get(name)) for name in columns}
        if row.get("control"):
            cells["mode"] = (f"{row['mode']}†", "")
        changed = [row[name] != previous.get(name) for name in table.group_columns]
        repeated = table.group_columns[: [*changed, True].index(True)]
        yield any(changed), [("", "") if name in repeated else cell for name, cell in cells.items()]


def _format_value(value: Any) -> tuple[str, str]:
    if isinstance(value, Mapping):
        marker = _MARKERS.get(value.get("change", {}).get("outcome"), "")
        return f"{100 * value['value']:z.1f}{marker}", f"[{100 * value['low']:z.1f}, {100 * value['high']:z.1f}]"
    return "" if value is None else f"{value:z.4g}" if isinstance(value, float) else str(value), ""


def _wrap_lines(text: str, width: int = _LATEX_LINE_LENGTH) -> list[str]:
    """Break at spaces. A name stays whole unless it is longer than two lines."""
    lines = re.sub(rf"\S{{{2 * _LATEX_LINE_LENGTH}}}(?=\S)", "\\g<0>\n", text).split("\n")
    wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
    return [part for line in lines for part in wrapper.wrap(line) or [""]]


def _should_stack_intervals(table: Table) -> bool:
    """Whether the table is too wide for each interval to follow its value on the same line."""
    return sum(isinstance(value, Mapping) for value in table.rows[0].values()) > _LATEX_MAX_INLINE_INTERVALS


def _split_rows(table: Table, columns: Iterable[str]) -> Iterator[Sequence[Row]]:
    """The rows of each float. A float ends where a group does, unless the group is longer than a float."""
    start, group_start, heights = 0, 0, []
    for index, (starts_group, cells) in enumerate(_format_rows(table, table.rows, columns)):
        heights.append(max(len(_wrap_lines(text)) for text, _ in cells) + _should_stack_intervals(table))
        group_start = index if starts_group else group_start
        if index > start and sum(heights[start:]) > _LATEX_LINES_PER_FLOAT:
            end = group_start if group_start > start else index
            yield table.rows[start:end]
            start = end
    yield table.rows[start:]


def _render_float(table: Table, rows: Sequence[Row], columns: Mapping[str, bool], caption: str) -> str:
    def stack_lines(lines: Sequence[str], is_numeric: bool, position: str = "t") -> str:
        begin = rf"\begin{{tabular}}[{position}]{{@{{}}{'lr'[is_numeric]}@{{}}}}"
        return begin + r"\\".join(lines) + r"\end{tabular}" if lines[1:] else lines[0]

    header_width = 13 if _should_stack_intervals(table) else _LATEX_LINE_LENGTH
    header = [
        stack_lines([escape_latex(word) for word in _wrap_lines(name.replace("_", " "), header_width)], is_numeric, "b")
        for name, is_numeric in columns.items()
    ]
    body = []
    for index, (starts_group, cells) in enumerate(_format_rows(table, rows, columns)):
        body += [r"\midrule"] * (starts_group or not index)
        stacks = []
        for (text, interval), is_numeric in zip(cells, columns.values(), strict=True):
            # A marker hangs into the column's margin, which keeps the digits aligned.
            lines = [re.sub(r"(?<=\d)\$\^.*\$$", r"\\rlap{\g<0>}", escape_latex(line)) for line in _wrap_lines(text)]
            if interval and _should_stack_intervals(table):
                lines.append(rf"\raisebox{{2pt}}{{\tiny{interval}}}")
            elif interval:
                lines[0] += rf"\quad{{\scriptsize{interval}}}"
            stacks.append(stack_lines(lines, is_numeric))
        body.append(" & ".join(stacks) + r" \\")
    lines = [
        r"\begin{table*}[tp]\centering\small\setlength{\tabcolsep}{5pt}",
        rf"\caption{{{escape_latex(caption)}}}\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{''.join('lr'[is_numeric] for is_numeric in columns.values())}}}",
        r"\toprule",
        " & ".join(header) + r" \\",
        *body,
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table*}",
    ]
    return "\n".join(lines)
