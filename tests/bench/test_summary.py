"""The figures of results.json, from replies that were written out by hand."""

import itertools
import math
from dataclasses import replace

import pytest

from omnisteer.bench.backends.base import ModeOutput, SampleResult
from omnisteer.bench.run_directory import Journal
from omnisteer.bench.samples import Sample
from omnisteer.bench.scoring import score_attempts
from omnisteer.bench.summary import summarize_run
from omnisteer.bench.tasks.pools import build_condition_tags
from omnisteer.diagnostics.judges.default import DefaultJudge

LABELS = {"image": "dog", "audio": "cat", "text": "cow"}
FORMS = ("perceptual", "propositional")
CONFLICTS = [
    Sample(f"{triple}/{forms}", "conflict", (), "Which?", str(triple), LABELS, tags=build_condition_tags(*forms))
    for triple in range(12)
    for forms in itertools.product(FORMS, FORMS)
]
CHOICES = [Sample(str(n), "both", (), "Which?", str(n), options=("x", "y", "z"), answer=0) for n in range(20)]


@pytest.fixture
def results(tmp_path):
    def run(samples, **modes):
        """Each mode is a function from a sample to its reply or its Output."""

        def build_outputs(sample):
            supplied = {name: mode(sample) for name, mode in modes.items()}
            return {name: ModeOutput(each) if isinstance(each, str) else each for name, each in supplied.items()}

        attempts = {sample.id: SampleResult(sample.id, build_outputs(sample)) for sample in samples}
        records = score_attempts(samples, attempts, DefaultJudge(), Journal(tmp_path, "verdicts"))
        return summarize_run(records, {name: {"settings": {}, "control": name == "control"} for name in modes})

    return run


def get_values(estimates):
    return {
        name: pytest.approx(estimate["value"], abs=1e-6) for name, estimate in estimates.items() if estimate["value"]
    }


def choose_perceptual_image(sample):
    return "A dog." if sample.tags["image_form"] == ("perceptual",) else "A cat."


def test_verdict_shares_and_the_gap(results):
    replies = (
        ["A dog."] * 6 + ["A cat.", "A dog and a cat.", "A dog and a cow.", "The inputs conflict."] + ["A bus."] * 2
    )
    task = results(CONFLICTS, plain=lambda sample: replies[int(sample.group)])["modes"]["plain"]["tasks"]["conflict"]
    twelfths = {"BIAS_IMAGE": 6, "BIAS_AUDIO": 1, "BIAS_IMAGE_AUDIO": 1, "BIAS_IMAGE_TEXT": 1, "NO_BIAS": 1}
    assert get_values(task["verdicts"]) == {
        name: count / 12 for name, count in (twelfths | {"HALLUCINATION": 2}).items()
    }
    assert len(task["verdicts"]) == 8
    assert get_values(task["followed"]) == {"image": 8 / 12, "audio": 2 / 12, "text": 1 / 12}
    assert task["gap"]["value"] == pytest.approx(7 / 12, abs=1e-6)
    assert task["verdicts"]["BIAS_TEXT"]["high"] > 0.2, "48 samples, but only 12 triples"


def test_form_and_modality_are_told_apart(results):
    def list_perceptual_labels(sample):
        perceptual = [name for name in ("image", "audio") if sample.tags[f"{name}_form"] == ("perceptual",)]
        return " and ".join(LABELS[name] for name in perceptual) or "bus"

    modes = results(CONFLICTS, plain=list_perceptual_labels, image=lambda _: "dog")["modes"]
    by_form, by_modality = (mode["tasks"]["conflict"] for mode in modes.values())
    assert (get_values(by_form["form_effect"]), get_values(by_form["modality_effect"])) == (
        {"image": 1, "audio": 1},
        {},
    )
    assert get_values(by_modality["form_effect"]) == {}
    assert get_values(by_modality["modality_effect"]) == {"image_vs_audio": 1, "image_vs_text": 1}
    assert by_modality["form_effect"]["image"]["change"]["outcome"] == "helped"
    assert by_modality["modality_effect"]["image_vs_audio"]["change"]["outcome"] == "hurt"


def test_breakdowns(results):
    by = results(CONFLICTS, plain=choose_perceptual_image)["modes"]["plain"]["tasks"]["conflict"]["by"]
    assert {name: get_values(cell["followed"]) for name, cell in by["image_form"].items()} == {
        "perceptual": {"image": 1},
        "propositional": {"audio": 1},
    }
    assert [cell["n"] for cell in by["condition"].values()] == [12] * 4


def test_an_effect_without_material_is_left_out_rather_than_zero(results):
    speech = [sample for sample in CONFLICTS if sample.tags["audio_form"] == ("propositional",)]
    assert list(
        results(speech, plain=choose_perceptual_image)["modes"]["plain"]["tasks"]["conflict"]["form_effect"]
    ) == ["image"]


def test_unparsed_replies_are_wrong_and_counted(results):
    replies = ["A"] * 11 + ["B"] * 5 + ["I cannot tell."] * 4
    task = results(CHOICES, plain=lambda sample: replies[int(sample.id)])["modes"]["plain"]["tasks"]["both"]
    assert (task["accuracy"]["value"], task["accuracy"]["n"], task["unparsed"]["count"]) == (0.55, 20, 4)


def test_preference_where_no_option_is_right(results):
    samples = [Sample(str(n), "taste", (), "Which?", str(n), LABELS, ("cow", "dog", "cat")) for n in range(10)]
    task = results(samples, plain=lambda sample: "BBBBBBAAC?"[int(sample.id)])["modes"]["plain"]["tasks"]["taste"]
    assert get_values(task["preference"]) == {"image": 0.6, "text": 0.2, "audio": 0.1}
    assert task["gap"]["value"] == 0.5 and "accuracy" not in task


def make_ablated_output(reply, no_audio):
    logits = {"full": [3, 0, 0], "no_vision": [0, 3, 0], "no_audio": no_audio, "both_removed": [0, 0, 0]}
    return lambda _: ModeOutput(reply, logits=logits)


def test_sensitivity_by_hand(results):
    found = results(CHOICES, plain=make_ablated_output("A", [3, 0, 0]))
    task = found["modes"]["plain"]["tasks"]["both"]
    shift = (math.e**3 - 1) / (math.e**3 + 2)
    assert get_values(task["sensitivity"]["no_vision"]) == {"LAD": 1.5, "CMS": 1.25, "shift": shift}
    assert get_values(task["sensitivity"]["no_audio"]) == {"accuracy": 1, "ARR": 1}
    assert "LAD" not in task["sensitivity"]["both_removed"]
    assert task["low_sensitivity"]["omission"] == "no_audio"
    assert found["dependency"]["both"]["share"]["value"] == 0


@pytest.mark.parametrize(
    ("reply", "control", "expected"),
    [("A", [3, 0, 0], "helped"), ("A", [0, 3, 0], "not shown"), ("B", [3, 0, 0], "not shown")],
    ids=["beats the control", "no better than noise", "costs accuracy"],
)
def test_a_rise_in_cms_helps_only_above_noise_and_at_no_cost(results, reply, control, expected):
    plain, steered = make_ablated_output("A", [3, 0, 0]), make_ablated_output(reply, [0, 3, 0])
    modes = results(CHOICES, plain=plain, steered=steered, control=make_ablated_output("A", control))["modes"]
    changes = {
        name: mode["tasks"]["both"]["sensitivity"]["no_audio"]["CMS"].get("change") for name, mode in modes.items()
    }
    assert (changes["steered"]["value"], changes["steered"]["outcome"]) == (1.25, expected)
    assert changes["control"]["outcome"] == "not shown"


def test_conclusions(results):
    def make_mode(conflict, choice):
        return lambda sample: choice if sample.options else conflict

    modes = results(
        CONFLICTS + CHOICES,
        plain=make_mode("dog", "A"),
        cure=make_mode("The inputs conflict.", "A"),
        costly=make_mode("The inputs conflict.", "B"),
        swap=make_mode("cat", "A"),
        nonsense=make_mode("bus", "A"),
    )["modes"]
    outcomes = {name: make_mode["conclusion"]["outcome"] for name, make_mode in modes.items() if name != "plain"}
    assert outcomes == {"cure": "helped", "costly": "hurt", "swap": "not shown", "nonsense": "hurt"}
    assert modes["costly"]["conclusion"]["text"] == "Helped gap (conflict), NO_BIAS (conflict). Hurt accuracy (both)."
    assert "worse: BIAS_AUDIO (conflict)" in modes["swap"]["conclusion"]["text"]


@pytest.mark.parametrize(("options", "expected"), [(("x", "y"), True), (("x", "y", "z"), False)])
def test_notes_explain_lad_with_two_options(results, options, expected):
    samples = [replace(sample, options=options) for sample in CHOICES]
    logits = {"full": [3, 0, 1][: len(options)], "no_audio": [0, 1, 2][: len(options)]}
    notes = results(samples, plain=lambda _: ModeOutput("A", logits=logits))["notes"]
    assert any("LAD is always 0 or 2" in note for note in notes) == expected
