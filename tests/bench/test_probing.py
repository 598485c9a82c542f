import json

import pytest
import torch
from click.testing import CliRunner

import omnisteer
from omnisteer.bench import probing
from omnisteer.bench.prompts import build_conversation
from omnisteer.bench.samples import Part, Sample
from omnisteer.cli import main
from omnisteer.diagnostics.verdicts import Verdict
from omnisteer.errors import OmnisteerError
from tests.bench.report import runs
from tests.media_files import write_sound
from tests.tiny import HIDDEN, build, build_subspaces, make_image
from tests.tiny.models import get_head


class PlantedJudge:
    """Says that the reply followed the text whenever the text shows a dog, which the states can tell."""

    name = "planted"

    def __init__(self):
        self.replies = []

    def __call__(self, cases):
        self.replies.append([case.reply for case in cases])
        return [Verdict.BIAS_TEXT if case.labels["text"] == "dog" else Verdict.BIAS_IMAGE for case in cases]


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    directory = tmp_path_factory.mktemp("media")
    write_sound(directory / "tone.wav")
    for seed in range(2):
        make_image(seed)["image"].save(directory / f"{seed}.png")
    return [
        Sample(
            f"{triple}-{form}",
            "conflict",
            (
                Part("image", str(directory / f"{form}.png")),
                Part("audio", str(directory / "tone.wav")),
                Part("text", f"A {label}."),
            ),
            "What animal is this?",
            str(triple),
            {"image": "cow", "audio": "pig", "text": label},
            tags={"condition": (f"form {form}",)},
        )
        for triple, label in enumerate(["dog", "cat"] * 9)
        for form in range(2)
    ]


@pytest.fixture(scope="module")
def probed(samples):
    tiny, judge = build("qwen2_5_omni"), PlantedJudge()
    steered = omnisteer.wrap(tiny.model, "msa", processor=tiny.processor, subspaces=build_subspaces(), lambda_=0.1)
    return probing.probe(steered, tiny.processor, samples, judge=judge, max_new_tokens=3, progress=False), judge


def test_a_signal_in_the_prompt_is_read_in_each_condition_but_not_from_the_embedding(probed):
    probes, judge = probed
    assert list(probes["modes"]) == ["plain", "msa"] and judge.replies[0] != judge.replies[1]
    assert list(probes["modes"]["msa"]) == ["all conditions", "form 0", "form 1"]
    for targets in probes["modes"]["msa"].values():
        curve = [figure["value"] for figure in targets["text"]["accuracy"]]
        assert curve == [0.5] + [1] * build("qwen2_5_omni").model.config.get_text_config().num_hidden_layers
        assert "too few" in targets["audio"]["skipped"]


def test_energy_is_that_of_the_plain_models_own_head_input(probed, samples):
    tiny, seen = build("qwen2_5_omni"), []
    with get_head(tiny.model).register_forward_pre_hook(lambda _, args: seen.append(args[0][0, -1])), torch.no_grad():
        for sample in (samples[1], samples[3]):
            tiny.model(**omnisteer.prepare(tiny.processor, build_conversation(sample)))
    basis = build_subspaces().audio
    expected = sum((basis @ basis.T @ state).norm() ** 2 / state.norm() ** 2 for state in seen).item() / 2
    geometry = probed[0]["geometry"]
    assert geometry["energy"]["form 1"]["audio"]["value"] == pytest.approx(expected, abs=1e-4)
    assert geometry["chance_energy"]["audio"] == 12 / HIDDEN


def test_saving_refreshes_a_runs_report_and_refuses_another_models_directory(probed, tmp_path):
    probes, scored = probed[0], runs.build_records(limit=8)
    same = runs.write_run(tmp_path / "same", scored, weights=probes["run"]["weights"])
    assert probing.save_probes(probes, same) == same / "report.html"
    assert "<polyline" in (same / "report.html").read_text()
    assert json.loads((same / "probes.json").read_text()) == probes
    other = runs.write_run(tmp_path / "other", scored)
    with pytest.raises(OmnisteerError, match="weights differ"):
        probing.save_probes(probes, other)
    assert not (other / "probes.json").exists()


def test_a_stored_direction_separates_the_classes_and_steers_its_own_model(probed, samples, tmp_path):
    tiny, options = build("qwen2_5_omni"), {"direction": str(tmp_path), "modality": "text", "layer": 1, "scale": 4}
    probing.save_probes(probed[0], tmp_path)
    steered = omnisteer.wrap(tiny.model, "steering_vector", processor=tiny.processor, **options)
    inputs = omnisteer.prepare(
        tiny.processor, [build_conversation(sample) for sample in samples[:4]]
    )  # 2 dogs, 2 cats.
    with torch.no_grad():
        plain, edited = (
            one(**inputs, output_hidden_states=True).hidden_states[1][:, -1] for one in (tiny.model, steered)
        )
    direction = (edited - plain)[0] / 4
    projections = plain @ direction / direction.norm()
    assert projections[:2].min() > projections[2:].max()
    assert direction.norm().item() == pytest.approx(projections.std(correction=0).item(), rel=0.05)
    for model, changes, message in [
        (tiny, {"modality": "audio"}, "no direction for modality='audio'. It holds: text, vision"),
        (tiny, {"layer": 0}, "found no direction"),
        (tiny, {"layer": 2}, "final norm"),
        (tiny, {"layer": 3}, "to 2"),
        (tiny, {"direction": tmp_path / "probes.json"}, "Cannot read direction"),
        (tiny, {"direction": torch.ones(3)}, r"shape \[3\]"),
        (build("qwen2_5_omni", 1), {}, "its weights differ"),
    ]:
        with pytest.raises(OmnisteerError, match=message):
            omnisteer.wrap(model.model, "steering_vector", processor=tiny.processor, **options | changes)


def test_data_without_open_questions_is_refused():
    with pytest.raises(OmnisteerError, match="no open questions"):
        probing.load_conflict_samples("bundled", tasks=["both"])


def test_the_command_leaves_a_new_directory_free_for_a_benchmark(tmp_path):
    model, out = str(build("gemma4").save(tmp_path / "model")), tmp_path / "run"
    build_subspaces().save(tmp_path / "s.safetensors")
    shared = ["--model", model, "--mode", f"msa:subspaces={tmp_path / 's.safetensors'}", "--out", str(out)]
    shared += ["--limit", "4", "--task", "conflict", "--max-new-tokens", "2"]
    done = CliRunner().invoke(main, ["probe", *shared])
    assert done.exit_code == 0, done.output
    assert "Overlap" in done.output and "too few" in done.output
    assert "--limit 4 --seed 0" in json.loads((out / "probes.json").read_text())["run"]["command"]
    assert "Where is the choice made?" in (out / "probes.html").read_text()
    assert CliRunner().invoke(main, ["bench", *shared]).exit_code == 0
    assert "Where is the choice made?" in (out / "report.html").read_text()
