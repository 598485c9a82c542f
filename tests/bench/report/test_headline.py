"""What the terminal and the HTML report claim, on planted replies."""

import html
import io
from dataclasses import replace

import pytest
from rich.console import Console

from omnisteer.bench.report import build_summary, write_report
from omnisteer.bench.results import Answer, Record, read_results
from omnisteer.bench.sources import load_samples
from tests.bench.report import runs

AMBIGUOUS = "but this run cannot tell a modality from a position"


@pytest.fixture
def render(tmp_path, monkeypatch):
    monkeypatch.setattr("omnisteer.bench.report.browser.MEDIA_BYTES", -1)  # Skips the encoding of thumbnails.

    def render_records(records):
        """The results, and the text of the terminal output and of the HTML page."""
        results = read_results(runs.write_run(tmp_path, records))
        console = Console(file=io.StringIO(), width=1000, color_system=None)
        console.print(build_summary(results))
        page = html.unescape(write_report(tmp_path, tmp_path / "report.html").read_text())
        return results, console.file.getvalue(), page

    return render_records


def build_records(modes, **options):
    """`modes` maps a name to a function from a sample and its index to the modality that the reply follows."""
    samples = load_samples("bundled", tasks=["conflict"], **options).samples
    return [
        Record(
            sample,
            {name: Answer("", verdict=f"BIAS_{follow(sample, index).upper()}") for name, follow in modes.items()},
        )
        for index, sample in enumerate(samples)
    ]


def choose_last_modality(sample, _):
    return sample.parts[-1].kind


def choose_text(*_):
    return "text"


@pytest.mark.parametrize(
    ("follow", "orders", "expected"),
    [
        (choose_text, None, "The plain model leans on the text."),
        (choose_last_modality, None, "The plain model favours the last input."),
        (choose_text, ["image-audio-text"], f"follows the text most, {AMBIGUOUS}"),
        (choose_last_modality, ["image-audio-text", "audio-image-text"], f"follows the text most, {AMBIGUOUS}"),
        (choose_last_modality, ["image-audio-text", "text-audio-image"], "The plain model favours the last input."),
    ],
)
def test_headline_separates_modality_from_position(render, follow, orders, expected):
    _, terminal, page = render(build_records({"plain": follow}, orders=orders))
    assert expected in terminal and expected in page
    assert ("leans on" in terminal) == ("leans on" in expected)
    assert ("which position the replies follow" in terminal) == (orders != ["image-audio-text"])
    if "leans on the text" in expected:
        assert "chat template moves media before text" in terminal


def test_position_shares_and_gap(render):
    results, *_ = render(build_records({"plain": choose_last_modality}))
    task = results["modes"]["plain"]["tasks"]["conflict"]
    shares = {position: share["value"] for position, share in task["followed_position"].items()}
    assert shares == {"first": 0, "middle": 0, "last": 1}
    assert task["position_gap"]["value"] == 1 and task["gap"]["value"] < 0.1


def test_headline_names_every_significant_harm(render):
    modes = {
        "plain": lambda *_: "image",
        "contrastive": lambda _, index: ("image", "text")[index % 2],
        "follow_random": lambda *_: "audio",
    }
    results, terminal, page = render(build_records(modes))
    contrastive = results["modes"]["contrastive"]
    assert contrastive["conclusion"]["outcome"] == "helped"
    assert contrastive["tasks"]["conflict"]["verdicts"]["BIAS_TEXT"]["change"]["outcome"] == "hurt"
    terminal_headline = next(line for line in terminal.splitlines() if "The contrastive mode helped." in line)
    for headline in (terminal_headline, page[page.index("<h1>") : page.index("</h1>")]):
        assert "Significant harm: contrastive on BIAS_TEXT" in headline
        assert "follow_random (control) on BIAS_AUDIO" in headline


def drop_logits(record, modes, views):
    def drop_views(answer):
        fields = {name: getattr(answer, name) for name in ("logits", "lad", "retained")}
        return replace(
            answer, **{name: {k: v for k, v in values.items() if k not in views} for name, values in fields.items()}
        )

    return replace(record, answers=record.answers | {mode: drop_views(record.answers[mode]) for mode in modes})


ALL_VIEWS = ("full", "no_vision", "no_audio", "both_removed")


@pytest.mark.parametrize("views", [ALL_VIEWS, ("no_audio",)])
@pytest.mark.parametrize("missing_count", [10, 32])
@pytest.mark.parametrize("modes", [["plain"], ["msa"], ["msa_random_subspaces"], list(runs.FOLLOW_WEIGHTS)])
def test_sensitivity_uses_the_samples_that_have_logits(render, modes, missing_count, views):
    records = runs.build_records(tasks="both")
    records = [drop_logits(record, modes, views) for record in records[:missing_count]] + records[missing_count:]
    results, terminal, page = render(records)
    note = f"lack option logits, out of 32: {missing_count} of {modes[0]}"
    assert note in terminal and note in page
    task = results["modes"][modes[0]]["tasks"]["both"]
    if missing_count == 32:
        assert "no_audio" not in task.get("sensitivity", {})
        assert task.get("low_sensitivity", {}).get("low") is None
        assert ("both" in results["dependency"]) == ("plain" not in modes)
        return
    lads = [record.answers[modes[0]].lad["no_audio"] for record in records[missing_count:]]
    metrics = task["sensitivity"]["no_audio"]
    assert {metric["n"] for metric in metrics.values()} == {22}
    assert metrics["LAD"]["value"] == pytest.approx(sum(lads) / 22, abs=1e-6)
    assert results["dependency"]["both"]["share"]["n"] == (22 if "plain" in modes else 32)
