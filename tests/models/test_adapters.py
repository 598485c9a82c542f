"""The generic adapter alone, `omnisteer.check`, and adapters that users register."""

import re

import pytest
from click.testing import CliRunner

import omnisteer
from omnisteer.cli import main
from omnisteer.errors import UnsupportedError
from omnisteer.models import adapters
from tests.oracle import TOLERANCE, Oracle, assert_exact, generate, get_mode_options
from tests.tiny import FAMILIES, LISTED, QUESTION, build, build_uncached, make_audio, make_user_turn, make_video


@pytest.fixture(autouse=True)
def own_registry():
    registered = dict(adapters.ADAPTERS)
    yield
    adapters.ADAPTERS.clear()
    adapters.ADAPTERS.update(registered)


@pytest.mark.parametrize("family", LISTED)
@pytest.mark.parametrize("mode", ["msa", "contrastive", "mad"])
def test_the_generic_adapter_alone_is_exact(family, mode):
    adapters.ADAPTERS.clear()
    tiny = build(family)
    conversation = tiny.conversation()
    if "video" in tiny.kinds:
        conversation[0]["content"].insert(2, make_video())
    if family == "nemotron_h_omni":  # The plain model takes an image or a video, and not both.
        del conversation[0]["content"][0]
    inputs, options = omnisteer.prepare(tiny.processor, conversation), get_mode_options(tiny, mode)
    assert_exact(generate(tiny, inputs, "wrapper", mode, options), Oracle(tiny, conversation), mode, options)


@pytest.mark.parametrize("family", ["qwen2_5_omni", "qwen3_omni_moe"])
def test_the_generic_adapter_refuses_an_interleaved_soundtrack(family):
    adapters.ADAPTERS.clear()
    tiny = build(family)
    inputs = Oracle(tiny, make_user_turn(make_video() | {"sound": make_audio()["audio"]}, QUESTION)).get_inputs()
    with pytest.raises(UnsupportedError, match="adapter"):
        generate(tiny, inputs, "wrapper", "contrastive", {})


@pytest.mark.parametrize("family", FAMILIES)
def test_check_reports_each_modality_as_exact(family):
    tiny = build(family)
    report = omnisteer.check(tiny.model, tiny.processor)
    assert report.exact
    assert set(report.errors) >= Oracle(tiny, tiny.conversation()).present
    assert max(report.errors.values()) < TOLERANCE


def test_check_exposes_an_adapter_that_is_wrong():
    tiny = build("gemma4")

    @omnisteer.register_adapter("gemma4")
    class LosesATokenWithTheAudio(omnisteer.Adapter):
        def without(self, ids, modalities):
            retained = super().without(ids, modalities)
            return retained[:-2] + retained[-1:] if "audio" in modalities else retained

    report = omnisteer.check(tiny.model, tiny.processor)
    assert not report.exact
    assert report.errors["audio"] > 0.01 > report.errors["vision"]


def test_an_adapter_that_is_wrong_is_refused():
    tiny = build("gemma4")

    @omnisteer.register_adapter("gemma4")
    class LeavesTheMarkers(omnisteer.Adapter):
        def without(self, ids, modalities):
            return [token for token in ids if self.placeholders.get(token) not in modalities]

    with pytest.raises(UnsupportedError, match="cannot be steered exactly: the branch without"):
        omnisteer.wrap(tiny.model, "contrastive", processor=tiny.processor)


def test_a_model_that_padding_disturbs_falls_back_to_a_step_for_each_branch():
    tiny = build_uncached("qwen2_audio")

    def drop_attention_mask(_, args, kwargs):
        return args, kwargs | {"attention_mask": None}

    tiny.model.get_decoder().register_forward_pre_hook(drop_attention_mask, with_kwargs=True)
    report, oracle = omnisteer.check(tiny.model, tiny.processor), Oracle(tiny, make_user_turn(make_audio(), QUESTION))
    assert report.exact and not report.steps_together
    assert_exact(generate(tiny, oracle.get_inputs(), "wrapper", "aad", {}), oracle, "aad", {})


def test_the_check_command_prints_each_modalitys_error(tmp_path):
    result = CliRunner().invoke(main, ["check", str(build("qwen2_5_omni").save(tmp_path))])
    errors = dict(re.findall(r"without (\w+) +error (\S+)", result.stdout))
    assert result.exit_code == 0 and "Exact" in result.stdout
    assert errors.keys() == {"vision", "audio", "text", "video"} and max(map(float, errors.values())) < TOLERANCE


def test_a_registered_adapter_is_used():
    tiny = build("muse_spark")
    sound = {tiny.tokenizer.audio_token_id, *tiny.tokenizer.encode("<|soft_audio_start|><|soft_audio_end|>")}
    oracle = Oracle(tiny, make_user_turn(make_audio(), QUESTION))
    asked = []

    @omnisteer.register_adapter("muse_spark")
    class ByTokens(omnisteer.Adapter):
        def without(self, ids, modalities):
            asked.append(set(modalities))
            retained = [token for token in ids if token not in sound or "audio" not in modalities]
            return super().without(retained, ["vision"]) if "vision" in modalities else retained

    assert_exact(generate(tiny, oracle.get_inputs(), "wrapper", "aad", {}), oracle, "aad", {})
    assert {"audio"} in asked
