import io
import re
from dataclasses import replace

import pytest
from rich.console import Console

from omnisteer.bench.report import build_summary, probe_table
from omnisteer.bench.results import Answer, Record
from tests.bench.report import runs


def render_text(renderable, width=80):
    console = Console(file=io.StringIO(), width=width, color_system=None)
    console.print(renderable)
    return console.file.getvalue()


def render_line(renderable):
    return " ".join(render_text(renderable, 400).split())


@pytest.fixture(scope="module")
def scored():
    return runs.build_records()


@pytest.fixture(scope="module")
def results(scored):
    return runs.build_results(scored, absent={"emotion": "It has no files."})


@pytest.mark.parametrize("width", [80, 100, 120])
def test_every_metric_keeps_its_interval_on_its_modes_line(results, scored, width):
    lines = render_text(build_summary(results), width).splitlines()
    assert max(map(len, lines)) <= width and not any("…" in line for line in lines)
    for name, mode in results["modes"].items():
        own = " ".join(line for line in lines if re.match(rf"{name}†? ", line))
        conflict, both = mode["tasks"]["conflict"], mode["tasks"]["both"]
        omissions = [omission["CMS"] for omission in both["sensitivity"].values()]
        for metric in (*conflict["followed"].values(), conflict["gap"], both["accuracy"], *omissions):
            assert "{:.0f} [{:.0f}, {:.0f}]".format(*(100 * metric[key] for key in ("value", "low", "high"))) in own


def test_it_ends_in_plain_words(results):
    text = render_line(build_summary(results))
    gaps = [
        f"{100 * results['modes'][mode]['tasks']['conflict']['gap']['value']:.0f}" for mode in ("plain", "contrastive")
    ]
    assert "The plain model leans on the image. The contrastive mode helped." in text
    assert "contrastive helped Better: gap {} → {} (conflict).".format(*gaps) in text
    assert "msa not significant" in text
    assert "Absent (emotion): It has no files." in text


@pytest.mark.parametrize(
    ("weights", "headline"),
    [
        (
            {"plain": (1, 1, 1), "msa": (1, 0, 0)},
            "No input leads significantly. No mode helped significantly; msa hurt.",
        ),
        ({"plain": (1, 0, 1)}, "The plain model weighs its inputs unevenly. No fix was tried."),
        ({"plain": (0, 1, 0), "msa_random": (1, 1, 1)}, "The plain model leans on the audio. No fix was tried."),
    ],
)
def test_the_headline_claims_no_more_than_was_planted(scored, weights, headline):
    def build_answer(mode_weights, index):
        followed = [name for name, weight in zip(("IMAGE", "AUDIO", "TEXT"), mode_weights, strict=True) if weight]
        return Answer("", verdict=f"BIAS_{followed[index % len(followed)]}")

    samples = [record.sample for record in scored if record.sample.task == "conflict"]
    planted = [
        Record(s, {mode: build_answer(mode_weights, n) for mode, mode_weights in weights.items()})
        for n, s in enumerate(samples)
    ]
    assert headline in render_line(build_summary(runs.build_results(planted)))


def test_cms_has_accuracy_and_a_control_beside_it_even_when_the_table_is_split(results):
    text = render_text(build_summary(results), 66)
    parts = text[text.index("CMS") : text.index("Brackets")].strip().split("\n\n")
    assert len(parts) > 1
    assert all(re.search(r"^ +accuracy ", part, re.MULTILINE) and "subspaces†" in part for part in parts)


def test_cms_is_withheld_without_a_control():
    text = render_line(
        build_summary(runs.build_results(runs.build_records({"plain": (1, 1, 1), "msa": (1, 1, 1)}, tasks="both")))
    )
    assert text.count("CMS") == 1 and "CMS is left out" in text and "ARR" in text


def test_only_the_pocket_model_is_called_a_test_bed(results, tmp_path):
    (tmp_path / "pocket.json").touch()
    for model, is_pocket in (("pocket", True), (str(tmp_path), True), ("Qwen/Qwen2.5-Omni-7B", False)):
        text = render_line(build_summary(results | {"run": results["run"] | {"model": model}}))
        assert ("test bed. Its results say nothing about larger models" in text) == is_pocket


def test_failures_and_unparsed_replies_are_counted(scored):
    choices = [record for record in scored if record.sample.task == "see"]
    unparsed = [replace(r, answers=r.answers | {"msa": Answer("Hm", correct=False)}) for r in choices[1:4]]
    text = render_line(
        build_summary(runs.build_results([Record(choices[0].sample, {}, "No memory."), *unparsed, *choices[4:]]))
    )
    assert f"in no metric: 1 of 12. The first is {choices[0].sample.id}: No memory." in text
    assert "out of 11: plain 0, msa 3, " in text


def test_hostile_text_stays_text(scored):
    hostile = "[red]x[/] :dog: \x1b[2J"
    renamed = [
        Record(replace(r.sample, task=hostile), {"plain": r.answers["plain"], hostile: r.answers["msa"]})
        for r in scored[:12]
    ]
    results = runs.build_results([*renamed, Record(scored[12].sample, {}, hostile)], {hostile: hostile}, model=hostile)
    text = render_text(build_summary(results), 200)
    assert "\x1b" not in text and "🐶" not in text
    assert text.count("[red]x[/] :dog: \\x1b[2J") == text.count("[2J") >= 7


def test_probes_name_the_first_readable_layer_and_what_was_skipped():
    text = render_line(probe_table(runs.build_probes()))
    assert "image 97 [87, 100] 48 [38, 58] 2 " in text
    assert "audio 50 [40, 60] 48 [38, 58] none " in text  # Its one lucky layer does not count.
    assert "text: too few of one class" in text and "calibrated 43.7" in text
