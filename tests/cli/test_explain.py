import json

import pytest
from click.testing import CliRunner

import omnisteer
from omnisteer.cli import main
from tests.media_files import write_sound, write_video
from tests.tiny import build, make_evidence, make_image, make_text, make_user_turn


def run_explain(*arguments):
    return CliRunner().invoke(main, ["explain", *map(str, arguments)])


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("explain")
    build("gemma4").save(directory / "model")
    make_image()["image"].save(directory / "a.png")
    write_sound(directory / "a.wav")
    write_video(directory / "a.mp4")
    return directory


def test_command_matches_explain(directory):
    options = "--model", directory / "model", "--mode", "contrastive:alpha=2,beta=0", "--max-new-tokens", 3
    inputs = (
        "--image",
        directory / "a.png",
        "--audio",
        directory / "a.wav",
        "--text",
        make_evidence()["text"],
        "What is it?",
    )
    tiny = build("gemma4")
    steered = omnisteer.wrap(tiny.model, "contrastive", processor=tiny.processor, alpha=2, beta=0)
    conversation = make_user_turn(
        make_image(), {"type": "audio", "audio": str(directory / "a.wav")}, make_evidence(), make_text("What is it?")
    )
    expected = omnisteer.explain(steered, tiny.processor, conversation, max_new_tokens=3)
    actual = json.loads(run_explain(*options, *inputs, "--json").stdout)
    assert (actual["format_version"], actual["reply"], actual["alone"]) == (1, expected.reply, expected.alone)
    assert actual["effects"] == pytest.approx(expected.effects, abs=1e-3)
    assert "Reply (contrastive)" in run_explain(*options, *inputs).stdout


def test_focus_reaches_the_steering_trace(directory):
    inputs = "--model", directory / "model", "--image", directory / "a.png", "--audio", directory / "a.wav"
    inputs += "--focus", "vision", "--max-new-tokens", 1, "--json", "What do you hear?"
    trace = json.loads(run_explain(*inputs, "--mode", "balanced").stdout)["steering"]
    assert (trace["mode"], trace["focus"], trace["modalities"]) == ("balanced", ["vision"], ["audio", "vision"])
    assert "does not use focus" in run_explain(*inputs, "--mode", "contrastive").output


@pytest.mark.parametrize(("flags", "modalities"), [((), ["vision", "audio"]), (("--mute",), ["vision"])])
def test_soundtrack_is_included_unless_muted(directory, flags, modalities):
    result = run_explain(
        "--model", directory / "model", "--video", directory / "a.mp4", *flags, "--max-new-tokens", 1, "--json", "What?"
    )
    assert list(json.loads(result.stdout)["alone"]) == modalities


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["What?"], "no evidence"),
        (["--image", "missing.png", "What?"], "missing.png"),
        (["--text", "A dog.", " "], "question is empty"),
        (["--text", "A dog.", "--mode", "nope", "What?"], "Unknown mode"),
    ],
)
def test_bad_input_is_refused_before_a_model_is_loaded(arguments, message):
    result = run_explain("--model", "./no-such-model", *arguments)
    assert isinstance(result.exception, SystemExit) and message in result.output
