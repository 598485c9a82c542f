"""Users' methods: registration, instances as modes, plugin files and entry points."""

import shlex
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import omnisteer
from omnisteer import OmnisteerError
from omnisteer.bench.mode_specs import parse_modes
from omnisteer.bench.report.command import format_bench_command
from omnisteer.bench.results import read_records, read_results
from omnisteer.cli import main
from omnisteer.engine.modes import create_model_context, get_method, setup_method
from omnisteer.methods import MODES, Branch, Method, make_method, registry
from omnisteer.methods.identity import describe_method
from omnisteer.methods.plugins import load_plugin
from tests.bench.planted import write_media
from tests.oracle import ROUTES, generate
from tests.tiny import HIDDEN, QUESTION, build, build_uncached, make_image, make_user_turn

pytestmark = pytest.mark.usefixtures("isolated_modes")
PLUGIN = Path(__file__).with_name("guidance_plugin.py")


def run_command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def tiny():
    return build("gemma4")


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    return write_media(tmp_path_factory.mktemp("media"))


def evaluate_modes(tiny, media, modes, **options):
    options = {"tasks": ["hear"], "limit": 2, "max_new_tokens": 2, "progress": False} | options
    return omnisteer.evaluate(tiny.model, tiny.processor, media, modes=modes, **options)


@torch.no_grad()
def compute_last_logits(tiny, conversation):
    return tiny.model(**tiny.encode(conversation)).logits[:, -1]


@pytest.mark.parametrize("route", ROUTES)
def test_instance_and_name_match_the_formula(tiny, guidance_plugin, route):
    conversation = make_user_turn(make_image(), QUESTION)
    expected = 3 * compute_last_logits(tiny, conversation) - 2 * compute_last_logits(tiny, make_user_turn(QUESTION))
    instance = guidance_plugin.Guidance
    for mode, options in ((instance(scale=2), {}), (instance(scale=5), {"scale": 2}), ("guidance", {"scale": 2})):
        output = generate(tiny, tiny.encode(conversation), route, mode, options, max_new_tokens=1)
        torch.testing.assert_close(output.scores[0].log_softmax(-1), expected.log_softmax(-1), atol=1e-3, rtol=0)


def test_registration_derives_name_and_options():
    @omnisteer.register_method
    class KLScaledAAD2(MODES["aad"]):
        floor: float

    assert MODES["kl_scaled_aad2"] is KLScaledAAD2 and MODES["aad"] is not KLScaledAAD2
    assert make_method("kl_scaled_aad2", floor=1).settings() == {"alpha": 0.5, "floor": 1}
    with pytest.raises(OmnisteerError, match="no default for its option 'floor'"):
        make_method("kl_scaled_aad2")


def test_a_dataclass_assigned_to_modes_is_a_mode():
    @dataclass(frozen=True, kw_only=True)
    class Scaled(Method):
        name = "custom"
        scale: float = 1.0

    MODES[Scaled.name] = Scaled
    assert make_method("custom", scale=2) == Scaled(scale=2)


def test_registration_refuses_conflicting_and_invalid_names(guidance_plugin):
    for name, message in (("mad", "built-in"), ("guidance", "already registered"), ("a:b", "letters")):
        with pytest.raises(OmnisteerError, match=message):
            omnisteer.register_method(type("Custom", (Method,), {"name": name, "__module__": "custom"}))
    with pytest.raises(OmnisteerError, match="built-in"):
        make_method(type("Plain", (Method,), {"__module__": "custom"})())
    with pytest.raises(OmnisteerError, match="subclass"):
        omnisteer.register_method(dict)


def test_entry_point_registers_a_method(tmp_path, monkeypatch):
    (tmp_path / "installed_method.py").write_text("import omnisteer.methods as m\nclass Shift(m.Method):\n by: int = 1")
    (metadata := tmp_path / "installed_method-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: installed-method\nVersion: 1")
    (metadata / "entry_points.txt").write_text("[omnisteer.methods]\nshift = installed_method:Shift")
    monkeypatch.syspath_prepend(tmp_path)
    registry.load_entry_points.cache_clear()
    assert make_method("shift", by=3).by == 3


def test_plugin_does_not_shadow_a_library_and_runs_once(tmp_path, capsys):
    (tmp_path / "json.py").write_text("import json\nprint(json.dumps([1]))")
    load_plugin(tmp_path / "json.py")
    load_plugin(tmp_path / "json.py")
    assert capsys.readouterr().out == "[1]\n"
    with pytest.raises(OmnisteerError, match="not a Python file"):
        load_plugin(tmp_path)


def test_setup_reads_the_model_and_check_model_runs_at_each_call(tiny):
    conversation, calls = make_user_turn(make_image(), QUESTION), []

    @omnisteer.register_method
    class Centering(Method):
        mean: torch.Tensor | None = None

        def setup(self, model):
            calls.append((model.hidden_size, model.layer_count))
            return replace(self, mean=model.collect_head_inputs([conversation]).mean(0))

        def check_model(self, model):
            calls.append("check")

        def steer_hidden(self, hidden, present):
            return hidden - self.mean

    steered = omnisteer.wrap(tiny.model, "centering", processor=tiny.processor)
    assert steered(**tiny.encode(conversation)).logits[0, -1].abs().max() < 1e-3  # The head has no bias.
    assert calls == [(HIDDEN, len(tiny.model.get_decoder().layers)), "check"]


def test_pixel_transform_matches_transformed_inputs(tiny):
    @dataclass(frozen=True)
    class Negated(Method):
        def branches(self, present):
            return (Branch(present, torch.neg),)

        def combine(self, step):
            return step.logits[Branch(step.present, torch.neg)]

    inputs = tiny.encode(make_user_turn(make_image(), QUESTION))
    actual = omnisteer.wrap(tiny.model, Negated(), processor=tiny.processor)(**inputs).logits
    expected = tiny.model(**{**inputs, "pixel_values": -inputs["pixel_values"]}).logits
    torch.testing.assert_close(actual[:, -1], expected[:, -1], atol=1e-3, rtol=0)


def test_gradients_reach_an_owned_module_and_change_its_identity(guidance_plugin):
    tiny, block = build_uncached("gemma4"), guidance_plugin.ResidualBlock(HIDDEN).eval()
    tiny.model.requires_grad_(False)
    inputs = tiny.encode(make_user_turn(make_image(), QUESTION))
    with tiny.model.lm_head.register_forward_pre_hook(lambda _, args: block(args[0])):
        loss = tiny.model(**inputs, labels=inputs["input_ids"]).loss
    expected = torch.autograd.grad(loss, list(block.parameters()))

    steered = omnisteer.wrap(tiny.model, guidance_plugin.LearnedEdit(block=block), processor=tiny.processor)
    identity = describe_method(get_method(steered))
    steered(**inputs, labels=inputs["input_ids"]).loss.backward()
    torch.testing.assert_close([weight.grad for weight in block.parameters()], expected, atol=1e-4, rtol=1e-3)
    torch.optim.SGD(block.parameters(), lr=0.1).step()
    assert describe_method(get_method(steered))["content"] != identity["content"]


def test_setup_moves_modules_and_tensors_to_the_device(tiny, guidance_plugin, monkeypatch):
    @omnisteer.register_method
    class Shifted(guidance_plugin.LearnedEdit):
        shift: torch.Tensor

    context, shift = create_model_context(tiny.model, tiny.processor), torch.ones(2)
    monkeypatch.setattr(type(context), "device", torch.device("meta"))
    method = Shifted(block=torch.nn.Linear(2, 2), shift=shift)
    moved = setup_method(method, context)
    assert moved.block.weight.is_meta and moved.shift.is_meta and method.shift is shift


def test_instances_get_distinct_names_and_their_own_control(guidance_plugin):
    @omnisteer.register_method
    class Controlled(guidance_plugin.Guidance):
        control = "reversed_guidance"

    @omnisteer.register_method
    class ReversedGuidance(guidance_plugin.Guidance):
        is_control = True

    edits = [guidance_plugin.LearnedEdit(block=torch.nn.Identity()) for _ in range(2)]
    specs = parse_modes([*edits, Controlled(scale=2)], with_control=True)
    assert [*specs] == ["plain", "learned_edit", "learned_edit#2", "controlled:scale=2", "reversed_guidance:scale=2"]
    assert specs["reversed_guidance:scale=2"].create_method() == ReversedGuidance(scale=2)


@pytest.mark.parametrize("combine", [lambda step: step.only("audio"), lambda step: step.full[..., :-1]])
def test_evaluate_raises_a_bug_in_a_users_method(tiny, media, combine):
    method = type("Faulty", (Method,), {"combine": staticmethod(combine), "__module__": __name__})()
    with pytest.raises((KeyError, RuntimeError)):
        evaluate_modes(tiny, media, [method])


def test_command_shows_the_traceback_of_a_plugin(tmp_path):
    (plugin := tmp_path / "faulty_plugin.py").write_text(f"open({str(tmp_path / 'missing.txt')!r})")
    with pytest.raises(FileNotFoundError):
        run_command("list", "--plugin", plugin)


def test_report_command_repeats_a_run_with_its_plugin(tiny, guidance_plugin, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    media = write_media(Path("media"))
    model, processor = omnisteer.load(tiny.save(tmp_path / "checkpoint"))
    steered = omnisteer.wrap(model, guidance_plugin.Guidance(scale=3))
    report = evaluate_modes(
        replace(tiny, model=steered, processor=processor), media, [guidance_plugin.Guidance(scale=2)]
    )
    del MODES["guidance"], sys.modules["guidance_plugin"]
    words = shlex.split(format_bench_command(report.results))
    result = run_command(*words[1:])
    assert str(PLUGIN) in words and result.exit_code == 0, result.output
    assert read_results("repeat")["modes"]["guidance:scale=3"]["code"] == report.results["modes"]["guidance"]["code"]
    for actual, expected in zip(read_records("repeat"), report.records, strict=True):
        assert [answer.reply for answer in actual.answers.values()] == [a.reply for a in expected.answers.values()]


def test_list_shows_modes_tasks_and_benchmarks():
    output = " ".join(run_command("list", "--plugin", PLUGIN).stdout.split())
    assert "guidance Moves away from the logits without evidence. [options: scale=1.0]" in output
    assert "learned_edit [options: block (required)]" in output
    assert all(word in output.split() for word in (*MODES, "conflict", "omnibench"))
    assert "Modes" not in run_command("list", "tasks").stdout


def test_every_command_takes_plugin():
    for name, command in main.commands.items():
        for subcommand in getattr(command, "commands", [None]):
            assert "--plugin" in run_command(*filter(None, [name, subcommand]), "--help").stdout
