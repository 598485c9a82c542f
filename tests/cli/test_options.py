"""The options that all model-loading commands share, and the early check of output paths."""

import shlex

import pytest
from click.testing import CliRunner

from omnisteer.bench.report.command import format_bench_command
from omnisteer.bench.results import read_results
from omnisteer.cli import bench, main
from omnisteer.errors import OmnisteerError
from tests.bench.planted import write_media
from tests.chat_server import build_completion, start_chat_server

FLAGS = shlex.split(
    "--revision v2 --peft-adapter lora --system-prompt 'Be brief.' --no-thinking --fps 0.5 --max-frames 6 "
    """--max-pixels 9000 --template-variable 'tags=["a", 1]' --template-variable style=a=b """
    "--template-variable x=False"
)
VARIABLES = {"enable_thinking": False, "tags": ["a", 1], "style": "a=b", "x": False}
LIMITS = {"system_prompt": "Be brief.", "fps": 0.5, "max_frames": 6, "max_pixels": 9000}


def run_cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    return write_media(tmp_path_factory.mktemp("media"))


@pytest.fixture
def load_calls(monkeypatch):
    """The keyword arguments of each call to `load`, which then fails."""
    calls = []

    def load(_name, **options):
        calls.append({name: value for name, value in options.items() if name != "device_map"})
        raise OmnisteerError("Stopped by the test.")

    monkeypatch.setattr("omnisteer.models.loading.load", load)
    return calls


@pytest.mark.parametrize(
    "command",
    [
        *(f"{name} --out OUT" for name in ("bench", "tune", "probe", "filter", "calibrate")),
        "explain Why? --text Because.",
        "check pocket",
        "serve --port 0",
    ],
)
def test_command_passes_loading_options_to_load(command, load_calls, tmp_path):
    result = run_cli(*(tmp_path / "out" if word == "OUT" else word for word in command.split()), *FLAGS)
    assert load_calls == [{"revision": "v2", "peft_adapter": "lora", "chat_template_kwargs": VARIABLES, **LIMITS}], (
        result.output
    )


@pytest.mark.parametrize("flags", ["--template-variable x", "--thinking --template-variable enable_thinking=false"])
def test_invalid_template_variable_is_rejected(flags, load_calls):
    assert "NAME=VALUE" in run_cli("check", "pocket", *flags.split()).stderr and not load_calls


@pytest.mark.parametrize("command", ["bench", "tune", "probe", "filter", "calibrate", "data bundled", "report run"])
def test_unwritable_output_is_rejected_before_load(command, load_calls, tmp_path):
    (tmp_path / "file").touch()
    result = run_cli(*command.split(), "--out", tmp_path / "file" / "out")
    assert result.exit_code == 1 and "Could not write" in result.stderr and not load_calls


def test_served_model_receives_prompt_options_and_rejects_others(media, tmp_path):
    with start_chat_server(lambda _: build_completion("A dog.")) as server:
        arguments = "bench", "--model", f"{server.url}#m", "--data", media, "--limit=4", "--out", tmp_path
        assert "--revision, --fps cannot apply" in run_cli(*arguments, "--fps=1", "--revision=v2").stderr
        assert run_cli(*arguments).exit_code == 0
        assert server.requests and not any("chat_template_kwargs" in request.body for request in server.requests)
        server.requests.clear()
        arguments += "--system-prompt", "Be brief.", "--no-thinking"
        assert run_cli(*arguments).exit_code == 1 and not server.requests
        assert run_cli(*arguments, "--overwrite").exit_code == 0
    assert server.requests
    for request in server.requests:
        assert request.body["messages"][0] == {"role": "system", "content": "Be brief."}
        assert request.body["chat_template_kwargs"] == {"enable_thinking": False}
    assert "--system-prompt 'Be brief.'" in format_bench_command(read_results(tmp_path))


@pytest.mark.parametrize(("revision", "expected"), [("c" * 40, {"revision": "c" * 40}), ("a/b@c, d/e@f", {})])
def test_repeat_command_passes_same_options_to_load(revision, expected, load_calls, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = VARIABLES | {"quoted": "false"}
    run = {"revision": revision, "peft_adapter": "lora", "prompt_options": LIMITS | {"template_variables": variables}}
    words = shlex.split(format_bench_command({"run": run, "modes": {"plain": {"settings": {}, "tasks": {}}}}))
    with pytest.raises(OmnisteerError, match="Stopped by the test"):
        bench.command.main(words[2:], standalone_mode=False)
    assert load_calls == [expected | {"peft_adapter": "lora", "chat_template_kwargs": variables, **LIMITS}]
