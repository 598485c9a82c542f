"""`save_pretrained`, `load` and `SteeringConfig`."""

import json
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file

import omnisteer
from omnisteer import OmnisteerError, SteeringConfig
from omnisteer.bench.results import read_records
from omnisteer.cli import main
from omnisteer.engine.modes import get_method
from omnisteer.inputs.prompt_options import get_prompt_options
from omnisteer.methods import MODES, Method
from omnisteer.models.identity import compute_fingerprint
from tests.bench.planted import write_media
from tests.oracle import get_mode_options
from tests.tiny import (
    HIDDEN,
    QUESTION,
    build,
    build_subspaces,
    build_uncached,
    make_audio,
    make_evidence,
    make_image,
    make_user_turn,
)

_LOAD_SCRIPT = """
import sys, pathlib, omnisteer, safetensors.torch
from omnisteer.methods.plugins import load_plugin
from tests.integrations.test_sharing import compute_logits
load_plugin(sys.argv[2])
root = pathlib.Path(sys.argv[1])
logits = {directory.name: compute_logits(*omnisteer.load(directory)) for directory in root.iterdir()}
safetensors.torch.save_file(logits, root / "logits")
"""


@torch.no_grad()
def compute_logits(model, processor):
    inputs = omnisteer.prepare(processor, make_user_turn(make_image(), make_audio(), make_evidence(), QUESTION))
    return model(**inputs).logits[0, -1].clone()


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return build("gemma4").save(tmp_path_factory.mktemp("gemma4"))


def test_new_process_gives_the_same_logits_in_every_mode(checkpoint, guidance_plugin, tmp_path):
    model, processor = omnisteer.load(checkpoint, system_prompt="Be brief.")
    calibration = omnisteer.Subspaces(**build_subspaces().bases, fingerprint=compute_fingerprint(model))
    options = {
        "msa": {"subspaces": calibration, "lambda_": 0.2, "rank": 5},
        "balanced": {"focus": "audio"},
        "contrastive": {"alpha": 2, "anchor": "vision"},
        "steering_vector": {"direction": torch.randn(HIDDEN)},
        "learned_edit": {"block": guidance_plugin.ResidualBlock(HIDDEN).eval()},
    }
    expected = {}
    for mode in MODES:
        steered = omnisteer.wrap(model, mode, **get_mode_options(build("gemma4"), mode, **options.get(mode, {})))
        steered.save_pretrained(tmp_path / mode)
        expected[mode] = compute_logits(steered, processor)
    assert all(not torch.equal(expected[mode], expected["plain"]) for mode in ("msa", "guidance", "learned_edit"))
    assert {path.suffix for path in tmp_path.glob("*/*")} <= {".json", ".safetensors", ".jinja"}
    command = [sys.executable, "-c", _LOAD_SCRIPT, tmp_path, guidance_plugin.__file__]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
    torch.testing.assert_close(load_file(tmp_path / "logits"), expected, atol=1e-5, rtol=0)


def test_load_restores_wrap_options_and_can_skip_the_steering(checkpoint, tmp_path):
    model, processor = omnisteer.load(checkpoint, system_prompt="Be brief.", max_frames=3)
    options = {"focus": {"audio", "vision"}, "report_conflicts": True, "conflict_threshold": 0.25}
    omnisteer.wrap(model, "balanced", **options).save_pretrained(tmp_path)
    loaded, loaded_processor = omnisteer.load(tmp_path, max_frames=5)
    assert SteeringConfig.from_model(loaded).get_common_options() == options | {"focus": "vision+audio"}
    assert "mode='balanced'" in repr(loaded) and "conflict_threshold=0.25" in repr(loaded)
    assert "steering" not in repr(omnisteer.unwrap(loaded))
    prompt_options = get_prompt_options(loaded_processor)
    assert (prompt_options.system_prompt, prompt_options.max_frames) == ("Be brief.", 5)
    plain, _ = omnisteer.load(tmp_path, steered=False)
    torch.testing.assert_close(compute_logits(plain, processor), compute_logits(model, processor))


def test_peft_model_round_trips_with_its_calibration(checkpoint, tmp_path):
    from peft import LoraConfig, get_peft_model

    model, processor = omnisteer.load(checkpoint)
    model = get_peft_model(model, LoraConfig(target_modules=r".*language_model.*\.q_proj", init_lora_weights=False))
    calibration = omnisteer.Subspaces(**build_subspaces().bases, fingerprint=compute_fingerprint(model))
    steered = omnisteer.wrap(model.eval(), "msa", processor=processor, subspaces=calibration)
    steered.save_pretrained(tmp_path)
    torch.testing.assert_close(compute_logits(*omnisteer.load(tmp_path)), compute_logits(steered, processor))


def test_config_is_saved_alone_and_accepted_by_wrap(tmp_path):
    tiny = build("gemma4")
    build_subspaces().save(path := tmp_path / "subspaces.safetensors")
    SteeringConfig("msa", subspaces=path, lambda_=0.2, rank=3).save_pretrained(tmp_path / "config")
    path.unlink()
    config = SteeringConfig.from_pretrained(tmp_path / "config")
    method = get_method(omnisteer.wrap(tiny.model, config, processor=tiny.processor, rank=4))
    assert method.settings() == {"subspaces": build_subspaces().digest, "lambda_": 0.2, "rank": 4}
    SteeringConfig("aad").save_pretrained(tmp_path / "config")
    assert [path.name for path in (tmp_path / "config").iterdir()] == ["steering_config.json"]


def test_config_is_read_from_the_hub_cache(tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--someone--steering", "a" * 40
    SteeringConfig("msa", subspaces=build_subspaces()).save_pretrained(repository / "snapshots" / commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    config = SteeringConfig.from_pretrained("someone/steering", revision=commit)
    assert config.method.subspaces.digest == build_subspaces().digest


def test_option_types_and_instance_attributes_round_trip(isolated_modes, tmp_path):
    @omnisteer.register_method
    class Custom(Method):
        def __init__(self, values):
            self.values, self._array = values, np.arange(3.0)

    values = {1: (float("inf"), None), "tensor": [frozenset({"audio"}), Path("/data"), True]}
    SteeringConfig(Custom(values)).save_pretrained(tmp_path)
    method = SteeringConfig.from_pretrained(tmp_path).method
    assert method.values == values and method._array.tolist() == [0, 1, 2]


def test_unsupported_option_is_refused_before_any_write(guidance_plugin, tmp_path):
    tiny = build("gemma4")
    steered = omnisteer.wrap(tiny.model, guidance_plugin.LearnedEdit(block=lambda x: x), processor=tiny.processor)
    with pytest.raises(OmnisteerError, match="block is a function.*unwrap"):
        steered.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 1', '"format_version": 2', "format version 2"),
        ('"learned_edit"', '"unregistered"', "register_method.*--plugin.*steered=False"),
        ('"ResidualBlock"', '"torch.fx.graph_module.GraphModule"', "not defined"),
        ('"gain"', '"forward"', "not a data attribute"),
        ('"tensors_sha256": "', '"tensors_sha256": "0', "belongs to another config"),
        ('"options": {', '"options": 1, "unused": {', "damaged"),
        ("{", "", "Cannot read"),
    ],
)
def test_load_refuses_an_invalid_config(guidance_plugin, tmp_path, old, new, message):
    SteeringConfig("learned_edit", block=guidance_plugin.ResidualBlock(4)).save_pretrained(tmp_path)
    path = tmp_path / "steering_config.json"
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(OmnisteerError, match=message):
        omnisteer.load(tmp_path)


def test_push_to_hub_option_uploads_through_push_to_hub(tmp_path):
    tiny = build_uncached("gemma4")
    steered = omnisteer.wrap(tiny.model, "aad", processor=tiny.processor)
    steered.push_to_hub = Mock()
    steered.save_pretrained(tmp_path / "name", push_to_hub=True, private=True)
    steered.push_to_hub.assert_called_once_with(repo_id="name", private=True)
    assert json.loads((tmp_path / "name" / "steering_config.json").read_text())["mode"] == "aad"


def test_bench_compares_the_saved_mode_with_the_plain_model(checkpoint, tmp_path):
    omnisteer.wrap(omnisteer.load(checkpoint)[0], "aad", alpha=8).save_pretrained(tmp_path / "steered")
    common = ["bench", "--data", write_media(tmp_path / "media"), "--task=hear", "--limit=2", "--max-new-tokens=3"]
    replies = []
    for index, arguments in enumerate([[tmp_path / "steered"], [checkpoint, "--mode=aad:alpha=8"]]):
        arguments = [*common, "--out", tmp_path / str(index), "--model", *arguments]
        assert CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False).exit_code == 0
        records = read_records(tmp_path / str(index))
        replies.append([[answer.reply for answer in record.answers.values()] for record in records])
    assert replies[0] == replies[1] and any(plain != steered for plain, steered in replies[0])
    assert "saved" not in MODES
