import itertools
import json
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner
from matplotlib.figure import Figure

import omnisteer
from omnisteer.bench import tuning as tuning_module
from omnisteer.bench.prompts import build_conversation
from omnisteer.bench.samples import Part, Sample
from omnisteer.bench.sources import load_samples, save_suite
from omnisteer.bench.tuning.search import Trial, list_candidates, select_best_trial
from omnisteer.bench.tuning.view import draw_tradeoff
from omnisteer.cli import main
from omnisteer.engine import scheduler
from omnisteer.engine.modes import get_method
from omnisteer.errors import OmnisteerError
from tests.bench.planted import ANIMALS, build_planted_model, write_animal_audio, write_animal_image
from tests.tiny import build

FOLLOW_IMAGE = "contrastive:anchor=vision,beta=0"


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """Three-way conflicts, and questions about the clip."""
    directory, made = tmp_path_factory.mktemp("media"), []
    for number, (seen, heard) in enumerate(list(itertools.permutations(ANIMALS, 2)) * 8):
        parts = (
            Part("image", str(write_animal_image(directory, seen, number))),
            Part("audio", str(write_animal_audio(directory, heard, number))),
        )
        labels = {"image": seen, "audio": heard, "text": next(name for name in ANIMALS if name not in (seen, heard))}
        parts = Part("text", f"A {labels['text']}."), *parts
        sample = Sample(str(number), "conflict", parts, "Which?", str(number), labels)
        if number >= 36:
            options = tuple(map(str.upper, ANIMALS))  # The planted model reads lower-case labels as text evidence.
            asked = {"question": "What do you hear?", "options": options, "answer": ANIMALS.index(heard)}
            sample = replace(sample, task="hear", **asked)
        made.append(sample)
    return made


@pytest.fixture(scope="module")
def biased():
    """Follows the clip, which comes last."""
    return build_planted_model("image", "audio", "text", last_wins=True)


@pytest.fixture(scope="module")
def tuning(biased, samples):
    return tune(biased, samples, modes=["balanced", "aad", FOLLOW_IMAGE])


def tune(model, data, **options):
    return omnisteer.tune(*model, data, max_new_tokens=2, progress=False, **options)


def make_trial(name, gap, lost=0.0, hallucinated=0.0):
    accuracy = {"see": {"change": {"value": 0.5}}, "hear": {"change": {"value": -lost}}}
    return Trial(name, {"value": gap}, accuracy, {"change": {"value": hallucinated}})


def test_it_finds_the_mode_that_narrows_the_gap(tuning):
    plain, chosen = tuning.held_out
    assert tuning.tuned.mode == "balanced" and chosen.name in tuning.reason
    assert plain.gap["value"] == 1 and chosen.gap["change"]["high"] < 0 and chosen.accuracy["hear"]["value"] == 1
    assert {each.name: each.loss for each in tuning.searched}[FOLLOW_IMAGE] == 1


def test_the_search_and_the_check_see_different_samples(tuning, samples):
    halves = load_samples(samples).split(0)
    counts = [sum(sample.task == "conflict" for sample in half.samples) for half in halves]
    assert [tuning.searched[0].gap["n"], tuning.held_out[0].gap["n"]] == counts and sum(counts) == 36


def test_a_winner_that_fails_on_the_other_half_is_not_recommended(biased, samples):
    held_out = {sample.id for sample in load_samples(samples).split(0)[1].samples}
    # On that half alone, the questions' words point away from the right answer.
    misled = [replace(s, question="What do you see?") if s.id in held_out and s.options else s for s in samples]
    found = tune(biased, misled, modes="balanced")
    assert found.held_out[-1].name.startswith("balanced")
    assert found.tuned.mode == "plain" and "accuracy on hear 100.0 points worse" in found.reason


def test_when_nothing_wins_it_recommends_the_plain_model(biased, samples, tmp_path):
    found = tune(biased, samples, modes=["aad", FOLLOW_IMAGE], out=tmp_path)
    assert "Nothing beats the plain model" in repr(found)
    assert get_method(omnisteer.wrap(biased[0], processor=biased[1], tuned=tmp_path)).name == "plain"


@pytest.mark.parametrize(("budget", "winner"), [(0, "free"), (0.05, "costly"), (0.3, "makes things up")])
def test_the_budget_holds_for_every_task_and_for_hallucination(budget, winner):
    trials = [
        make_trial("plain", 0.6),
        make_trial("makes things up", 0, hallucinated=0.3),
        make_trial("costly", 0.1, lost=0.05),
    ]
    assert select_best_trial([*trials, make_trial("free", 0.4)], budget).name == winner


def test_more_settings_cost_no_more_prefills(biased, samples, monkeypatch):
    prefills, prefill = [], scheduler.prefill_with_shared_prefixes
    monkeypatch.setattr(
        scheduler, prefill.__name__, lambda runner, rows, cache: prefills.extend(rows) or prefill(runner, rows, cache)
    )
    tune(biased, samples, modes="aad:alpha=1")
    for_one = len(prefills)
    assert len(tune(biased, samples, modes="aad").searched) > 3 and len(prefills) == 2 * for_one


def test_wrap_takes_the_saved_file_and_replies_as_the_chosen_mode(tuning, biased, samples, tmp_path):
    model, processor = biased
    steered = omnisteer.wrap(model, processor=processor, tuned=tuning.save(tmp_path))
    assert tuning.tuned.options.items() <= get_method(steered).settings().items()
    asked = replace(samples[0], question="What do you see?")
    inputs = omnisteer.prepare(processor, build_conversation(asked))
    replies = [processor.decode(each.generate(**inputs, max_new_tokens=1)[0, -1:]) for each in (model, steered)]
    assert replies == [asked.labels["audio"], asked.labels["image"]]
    with pytest.raises(OmnisteerError, match="already holds"):
        tuning.save(tmp_path)


def test_the_plot_has_a_point_for_each_setting(tuning, tmp_path):
    plot = ElementTree.parse(tuning.save(tmp_path).with_name("tradeoff.svg"))
    assert "held-out half" in [element.text for element in plot.iterfind(".//{*}text")]
    draw_tradeoff(figure := Figure(), tuning.searched, tuning.held_out, tuning.budget)
    points = [tuple(point) for line in figure.axes[0].lines if line.get_ls() == "None" for point in line.get_xydata()]
    assert sorted(points) == sorted((100 * trial.loss, 100 * trial.gap["value"]) for trial in tuning.searched)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "format version 2"),
        ({"format": "other"}, "does not hold tuned settings"),
        ({"options": []}, "no valid 'options'"),
        ({"options": {"alpha": "high"}}, "alpha must be"),
        ({"mode": "best"}, "Unknown mode"),
        ({"fingerprint": "0"}, "another model"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(tuning, biased, tmp_path, change, message):
    (path := tmp_path / "tuned.json").write_text(json.dumps(tuning.tuned.to_dict() | change))
    with pytest.raises(OmnisteerError, match=message):
        omnisteer.wrap(biased[0], processor=biased[1], tuned=path)


def test_tuned_settings_do_not_mix_with_a_mode(tuning, biased):
    with pytest.raises(OmnisteerError, match="Leave those out"):
        omnisteer.wrap(biased[0], "aad", processor=biased[1], tuned=tuning.tuned)


def test_the_grid_passes_over_settings_that_the_model_cannot_run():
    tiny = build("smolvlm")
    methods = tuning_module._resolve_methods(
        tiny.model, tiny.processor, list_candidates(["contrastive"]), {"contrastive"}
    )
    assert {getattr(method, "anchor", None) for method in methods.values()} == {None, "vision", "text"}


def test_the_command(biased, samples, tmp_path, monkeypatch):
    save_suite(load_samples(samples), tmp_path / "set")
    monkeypatch.setattr("omnisteer.models.loading.load", lambda *_, **__: biased)
    arguments = ["tune", f"--data={tmp_path / 'set'}", "--mode=balanced", "--max-new-tokens=2", f"--out={tmp_path}"]
    done = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert done.exit_code == 0 and "Use balanced" in done.stdout
    assert json.loads((tmp_path / "tuned.json").read_text())["mode"] == "balanced"


@pytest.mark.parametrize(
    ("argument", "message"),
    [("--mode=follow_random", "no control"), ("--mode=best", "Unknown mode"), ("--task=conflict", "a right answer")],
)
def test_bad_arguments_are_refused_before_a_model_loads(samples, tmp_path, monkeypatch, argument, message):
    save_suite(load_samples(samples), tmp_path / "set")
    monkeypatch.setattr("omnisteer.models.loading.load", lambda *_, **__: pytest.fail("The model was loaded."))
    done = CliRunner().invoke(main, ["tune", f"--data={tmp_path / 'set'}", f"--out={tmp_path / 'out'}", argument])
    assert done.exit_code == 1 and message in done.output and not (tmp_path / "out").exists()
