"""Exported tables and figures, read back with independent parsers and compared with counts over the records."""

import csv
import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner
from markdown_it import MarkdownIt

from omnisteer.bench.report import Report, export, to_dataframe
from omnisteer.bench.report.table_formats import escape_latex
from omnisteer.bench.results import Record
from omnisteer.cli import main
from omnisteer.errors import OmnisteerError
from tests.bench.report import runs

CONDITION = "perceptual image, propositional audio"
SPECIAL_TEXTS = [
    r"\input{x}",
    "=1+1",
    "<script>alert(1)</script>",
    "$x$",
    r"$\bad{$ a\|b",
    "a|b",
    "one\ntwo",
    "猫 Привет",
    "_x_ *y* `z` &amp;",
    "[a](b) 5% #1 ^^M~",
    "-2+3",
]
GOLDEN = Path(__file__).parents[2] / "golden" / "a08bc64" / "finished"
requires_latex = pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="no pdflatex")


@pytest.fixture(scope="module")
def records():
    return runs.build_records(size=0.5)


@pytest.fixture(scope="module")
def directories(tmp_path_factory, records):
    root = tmp_path_factory.mktemp("runs")
    first = runs.write_run(root / "a", records, model="acme/small")
    (first / "probes.json").write_text(json.dumps(runs.build_probes()))
    other = runs.build_records({"plain": (0, 1, 0), "msa": (1, 1, 0)}, size=0.5)
    return [first, runs.write_run(root / "b", other, model="acme/large")]


@pytest.fixture(scope="module")
def special_report(records):
    """Each of `SPECIAL_TEXTS` is a mode's name, a reply, a label and a condition."""
    injected = []
    for index, record in enumerate([each for each in records if each.sample.task == "conflict"][: len(SPECIAL_TEXTS)]):
        text, plain = SPECIAL_TEXTS[index], record.answers["plain"]
        sample = replace(record.sample, labels=dict.fromkeys(record.sample.labels, text), tags={"condition": (text,)})
        injected.append(
            Record(sample, {"plain": plain, **{name: replace(plain, reply=name) for name in SPECIAL_TEXTS}})
        )
    return Report(runs.build_results(injected, model="\\input{x}\x1b\ud800"), injected)


def compute_share(records, mode, verdict, condition=None):
    selected = [each for each in records if each.sample.task == "conflict"]
    selected = [each for each in selected if condition in (None, *each.sample.tags["condition"])]
    return sum(each.answers[mode].verdict == verdict for each in selected) / len(selected)


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_markdown_rows(path):
    html = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(path.read_text(encoding="utf-8"))
    root = ElementTree.fromstring(f"<body>{html.replace('<br>', '&#10;')}</body>")
    assert {element.tag for element in root.iter()} == {"body", "p", "table", "thead", "tbody", "tr", "th", "td"}
    return [[cell.text or "" for cell in row] for row in root.iter("tr")]


def read_svg_texts(path):
    return [element.text for element in ElementTree.parse(path).iterfind(".//{*}text")]


def extract_pdf_text(path):
    return subprocess.run(["pdftotext", "-layout", path, "-"], capture_output=True, text=True, check=True).stdout


def compile_latex(path):
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", path.name]
    result = subprocess.run(command, cwd=path.parent, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0 and not re.search("Float too large|Overfull", result.stdout), result.stdout[-1500:]
    return extract_pdf_text(path.with_suffix(".pdf"))


def test_metrics_dataframe_has_one_row_per_metric(directories, records):
    frame = Report.load(directories[0]).to_dataframe().set_index(["mode", "task", "metric"])
    assert frame.index.is_unique and set(frame["run"]) == {"acme/small"}
    row = frame.loc["contrastive", "conflict", "verdicts.BIAS_IMAGE"]
    plain, steered = (compute_share(records, mode, "BIAS_IMAGE") for mode in ("plain", "contrastive"))
    assert (row["value"], row["change"]) == pytest.approx((steered, steered - plain), abs=1e-6)
    assert row["low"] < row["value"] < row["high"] and row["change_low"] < row["change"] < row["change_high"]
    assert frame.loc["msa", "conflict", "gap"]["outcome"] == "not significant"
    assert all(frame[name].dtype.kind in "fi" for name in ("value", "low", "high", "n", "change", "p_value"))


def test_samples_and_breakdowns_dataframes_agree(directories, records):
    samples, cells = (to_dataframe(directories, content) for content in ("samples", "breakdowns"))
    assert len(samples) == len(records) * (4 + 2)
    shares = (samples["verdict"] == "BIAS_AUDIO")[samples["task"] == "conflict"]
    expected = shares.groupby([samples["run"], samples["mode"], samples["tag_condition"]]).mean()
    actual = cells.query("metric == 'verdicts.BIAS_AUDIO' and tag == 'condition'").set_index(
        ["run", "mode", "tag_value"]
    )
    assert actual["value"].to_dict() == pytest.approx(expected.to_dict(), abs=1e-6)


def test_csv_has_both_main_tables_across_runs(directories, records, tmp_path):
    result = CliRunner().invoke(main, ["report", *map(str, directories), "--out", str(tmp_path / "table.csv")])
    assert result.exit_code == 0, result.output
    rows = {(r["run"], r["task"], r["condition"], r["mode"]): r for r in read_csv(tmp_path / "table.csv")}
    row = rows["acme/small", "conflict", CONDITION, "contrastive"]
    plain, steered = (compute_share(records, mode, "BIAS_IMAGE", CONDITION) for mode in ("plain", "contrastive"))
    assert float(row["BIAS_IMAGE"]) == pytest.approx(steered, abs=1e-6)
    assert float(row["BIAS_IMAGE_change"]) == pytest.approx(steered - plain, abs=1e-6) and steered < plain
    answers = [record.answers["msa"] for record in records if record.sample.task == "both"]
    cms = sum(1 - answer.retained["no_audio"] + answer.lad["no_audio"] for answer in answers) / len(answers) / 2
    assert float(rows["acme/small", "both", "", "msa"]["CMS_no_audio"]) == pytest.approx(cms, abs=1e-6)
    assert rows["acme/large", "both", "", "msa"]["CMS_no_audio"] == ""  # That run has no control.


def test_markdown_table_has_a_column_per_task(directories, tmp_path):
    header, _, msa_row = read_markdown_rows(export(directories[1], tmp_path / "table.md", "accuracy"))
    other = Report.load(directories[1]).records
    correct = [record.answers["msa"].correct for record in other if record.sample.task == "see"]
    assert msa_row[header.index(f"see (n={len(correct)})")].startswith(f"{100 * sum(correct) / len(correct):.1f}")


def test_markdown_table_has_the_eight_verdicts(directories, records, tmp_path):
    header, *rows = read_markdown_rows(export(directories, tmp_path / "table.md", "verdicts"))
    assert header[:4] == ["run", "condition", "mode", "n"] and len(header) == 4 + 8
    assert [row[0] for row in rows if row[0]] == ["acme/small", "acme/large"] and len(rows) == 5 * (4 + 2)
    plain_row = next(row for row in rows if row[1] == CONDITION)
    assert plain_row[4].startswith(f"{100 * compute_share(records, 'plain', 'BIAS_IMAGE', CONDITION):.1f} [")


@requires_latex
def test_latex_compiles_alone_and_inside_a_paper(directories, records, tmp_path):
    export(directories, tmp_path / "table.tex")
    preamble = r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}"
    (tmp_path / "paper.tex").write_text(preamble + r"\begin{document}\input{table}Afterwards.\end{document}")
    for name in ("table.tex", "paper.tex"):
        text = compile_latex(tmp_path / name)
        assert f"{100 * compute_share(records, 'contrastive', 'BIAS_TEXT'):.1f}" in text and "acme/large" in text
    assert "Afterwards." in text


@requires_latex
def test_special_text_stays_text_in_latex(special_report, tmp_path):
    (tmp_path / "x.tex").write_text("INJECTED")
    for content in ("verdicts", "samples"):
        text = compile_latex(special_report.export(tmp_path / "table.tex", content))
        assert "INJECTED" not in text
        assert all(each in text for each in (r"\input{x}", "=1+1", "<script>", "$x$", "a|b", "[a](b)", "U+732B"))


@requires_latex
def test_every_latin_character_and_symbol_compiles(special_report, tmp_path):
    characters = "".join(map(chr, [*range(0x250), *range(0x2000, 0x2070), 0x1F600, 0xD800]))
    record = special_report.records[0]
    answers = {"plain": replace(record.answers["plain"], reply=characters[:400])}
    answers["msa"] = replace(record.answers["plain"], reply=characters[400:])
    report = replace(special_report, records=[replace(record, answers=answers)])
    assert "U+1F600" in compile_latex(report.export(tmp_path / "table.tex", "samples"))
    assert escape_latex("a---b") == "a-{}-{}-b"


def test_special_text_stays_text_in_csv_and_markdown(special_report, tmp_path):
    quoted = [f"'{text}" if text[0] in "=-" else text for text in SPECIAL_TEXTS]
    for content, column in (("samples", "reply"), ("samples", "image_label"), (None, "mode"), (None, "condition")):
        rows = read_csv(special_report.export(tmp_path / "table.csv", content))
        assert set(quoted) <= {row[column] for row in rows}
        assert not any(cell.startswith(("=", "-2+")) for row in rows for cell in row.values())
        cells = {cell for row in read_markdown_rows(special_report.export(tmp_path / "t.md", content)) for cell in row}
        assert set(SPECIAL_TEXTS) <= cells
    assert set(SPECIAL_TEXTS) <= set(special_report.to_dataframe("samples")["reply"])


@pytest.mark.filterwarnings("error:Glyph .* missing")
def test_special_text_stays_text_in_figures(special_report, tmp_path):
    report = Report(runs.build_results(special_report.records[:1], model="\x1b\ud800\uffff"), [])
    path = report.export(tmp_path / "figure.svg")
    assert {text.replace("\n", " ") for text in SPECIAL_TEXTS} <= set(read_svg_texts(path))
    assert "<script" not in path.read_text(encoding="utf-8")
    path = report.export(tmp_path / "figure.pdf")
    if shutil.which("pdftotext"):
        assert all(text in extract_pdf_text(path) for text in ("$x$", r"\input{x}", "Привет"))


def test_figures_show_the_runs_values(directories, records, tmp_path):
    texts = read_svg_texts(export(directories, tmp_path / "all.svg"))
    assert {"acme/large: msa", "both: no audio", "follows image", "CMS (×100)"} <= set(texts)
    assert f"{100 * compute_share(records, 'contrastive', 'BIAS_IMAGE', CONDITION):.0f}" in texts
    texts = read_svg_texts(export(directories[1], tmp_path / "accuracy.svg", "accuracy"))
    assert {"both", "see", "Accuracy (%)"} <= set(texts) and "CMS (×100)" not in texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("table.xlsx", None, "ends in one of"),
        ("table.csv", "cms", "Choose from: accuracy"),
        ("figure.pdf", "samples", "Choose from: verdicts"),
        ("figure.pdf", "cms", "needs a control"),
        ("figure.svg", "probes", "omnisteer probe"),
        ("report.html", "verdicts", "has every section"),
    ],
)
def test_invalid_export_is_refused(directories, tmp_path, name, content, message):
    with pytest.raises(OmnisteerError, match=message):
        export(directories[1], tmp_path / name, content)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([{"seed": 1}, {"seed": 2}], ["seed=1", "seed=2"]),
        ([{"model": "a", "limit": 8}, {"model": "b"}], ["a, limit=8", "b, limit=default"]),
        ([{"judge": "default"}, {"judge": "default-v2"}], ["0", "1"]),
        ([{"model": "a"}, {"model": "a"}, {"model": "b"}], ["a (0)", "a (1)", "b"]),
    ],
)
def test_runs_are_labelled_by_what_differs(records, tmp_path, options, expected):
    paths = [runs.write_run(tmp_path / str(index), records[:2], **each) for index, each in enumerate(options)]
    assert list(to_dataframe(paths)["run"].unique()) == expected


def test_released_run_exports_without_heavy_imports(tmp_path):
    program = f"""
import sys
from omnisteer.cli import main
main(["report", {str(GOLDEN)!r}, "--out", {str(tmp_path / "table.csv")!r}], standalone_mode=False)
assert not {{"torch", "matplotlib", "pandas"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    modes = json.loads((GOLDEN / "results.json").read_text())["modes"]
    assert {row["mode"] for row in read_csv(tmp_path / "table.csv")} == modes.keys()
