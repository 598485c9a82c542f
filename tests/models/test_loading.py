"""`load` on checkpoints that are laid out like the published ones."""

import copy
import logging
import pickle

import pytest
import torch
import transformers as hf

import omnisteer
from omnisteer import OmnisteerError
from omnisteer.inputs.prompt_options import PromptOptions, get_prompt_options
from omnisteer.models.adapters import create_adapter
from omnisteer.models.checkpoint.thinker import remove_thinker_prefix
from omnisteer.models.identity import compute_fingerprint
from omnisteer.models.loading import get_revision
from tests.tiny import (
    LISTED,
    QUESTION,
    TOP_CLASSES,
    Tiny,
    build,
    build_uncached,
    make_audio,
    make_image,
    make_user_turn,
)
from tests.tiny.published import CONTEXT_LENGTH, PUBLISHED, save_lora, save_published

CONVERSATION = make_user_turn(make_image(), make_audio(), QUESTION)


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return {family: save_published(family, tmp_path_factory.mktemp(family)) for family in PUBLISHED}


@torch.no_grad()
def compute_logits(model, processor):
    return getattr(model, "thinker", model)(**Tiny("", model, processor).encode(CONVERSATION)).logits[0, -1]


def count_new_tokens(model, processor, forced_ids, **options):
    """Generate, with step i forced to `forced_ids[i]` and later steps to the last of them."""
    inputs = omnisteer.prepare(processor, make_user_turn(QUESTION))
    prompt_length = inputs["input_ids"].shape[1]

    def get_allowed_tokens(_, ids):
        return [forced_ids[min(len(ids) - prompt_length, len(forced_ids) - 1)]]

    tokens = model.generate(**inputs, prefix_allowed_tokens_fn=get_allowed_tokens, **options)
    assert isinstance(tokens, torch.Tensor)
    return tokens.shape[1] - prompt_length


@pytest.mark.parametrize("family", PUBLISHED)
def test_generate_stops_at_max_new_tokens_or_end_of_turn(family, checkpoints):
    model, processor = omnisteer.load(checkpoints[family])
    assert not any("talker" in name for name, _ in model.named_parameters())
    assert model.generation_config.repetition_penalty == 1.05 and model.generation_config.do_sample
    assert model.generation_config.pad_token_id == processor.tokenizer.pad_token_id
    for generator in (model, omnisteer.wrap(model, "contrastive")):
        assert count_new_tokens(generator, processor, [70], max_new_tokens=8) == 8
        assert count_new_tokens(generator, processor, [70, 70, processor.tokenizer.eos_token_id], max_new_tokens=8) == 3


@pytest.mark.parametrize("family", LISTED)
def test_end_of_turn_token_is_taken_from_template_if_config_names_another(family, tmp_path):
    tiny = build_uncached(family)
    end_of_turn_id = tiny.tokenizer.eos_token_id
    tiny.model.generation_config.eos_token_id = tiny.tokenizer.pad_token_id
    tiny.tokenizer.eos_token = tiny.tokenizer.pad_token
    model, processor = omnisteer.load(tiny.save(tmp_path))
    assert count_new_tokens(model, processor, [70, end_of_turn_id], max_new_tokens=8) == 2


@pytest.mark.parametrize("family", TOP_CLASSES)
def test_thinker_equals_top_class_and_round_trips(family, checkpoints, tmp_path, caplog):
    top_model = hf.AutoModelForMultimodalLM.from_pretrained(checkpoints[family])
    logger = logging.getLogger("transformers")
    logger.addHandler(caplog.handler)
    try:
        model, processor = omnisteer.load(checkpoints[family], system_prompt="Be brief.")
    finally:
        logger.removeHandler(caplog.handler)
    assert "UNEXPECTED" not in caplog.text
    assert type(hf.AutoProcessor.from_pretrained(model.config.name_or_path)) is type(processor)
    assert model.generation_config.max_new_tokens == 1024
    model.save_pretrained(tmp_path)
    with pytest.raises(OmnisteerError, match="processor.save_pretrained"):
        omnisteer.load(tmp_path)
    processor.save_pretrained(tmp_path)
    reloaded, reloaded_processor = omnisteer.load(tmp_path)
    assert compute_fingerprint(reloaded) == compute_fingerprint(model) == compute_fingerprint(top_model)
    assert reloaded.generation_config.to_diff_dict() == model.generation_config.to_diff_dict()
    assert torch.equal(compute_logits(reloaded, reloaded_processor), compute_logits(top_model, processor))


def test_speech_keeps_talker(checkpoints):
    model, processor = omnisteer.load(checkpoints["qwen2_5_omni_top"], speech=True)
    inputs = omnisteer.prepare(processor, make_user_turn(QUESTION))
    tokens, waveform = model.generate(
        **inputs, thinker_max_new_tokens=3, talker_max_new_tokens=3, token2wav_num_steps=2
    )
    assert tokens.shape[1] == inputs["input_ids"].shape[1] + 3 and waveform.is_floating_point()
    assert hasattr(omnisteer.load(checkpoints["qwen3_omni_moe_top"], speech=True)[0], "talker")
    with pytest.raises(OmnisteerError, match="talker"):
        omnisteer.load(checkpoints["gemma4"], speech=True)


def test_checkpoint_without_speaker_file_loads_for_text_only(tmp_path):
    save_published("qwen2_5_omni_top", tmp_path, speakers=False)
    assert compute_fingerprint(omnisteer.load(tmp_path)[0]) == compute_fingerprint(build("qwen2_5_omni_top").model)
    with pytest.raises(OmnisteerError, match="spk_dict.pt"):
        omnisteer.load(tmp_path, speech=True)


def test_module_paths_of_top_class_are_rewritten_for_thinker():
    actual = remove_thinker_prefix({"thinker": 0, "skip": ["thinker.visual", r"re:thinker\.lm_head", ".*thinker.*"]})
    assert actual == {"": 0, "skip": ["visual", "re:lm_head", ".*thinker.*"]}


def test_phi4_requires_and_activates_a_bundled_lora(tmp_path):
    tiny = build("phi4_multimodal")
    checkpoint = tiny.save(tmp_path / "phi4")
    expected = {"none": compute_logits(tiny.model, tiny.processor)}
    for seed, name in enumerate(("vision-lora", "speech-lora")):
        peft_model = save_lora(copy.deepcopy(tiny.model), checkpoint / name, ["qkv_proj"], base="unset", seed=seed)
        expected[name] = compute_logits(peft_model, tiny.processor)
    with pytest.raises(OmnisteerError, match="--peft-adapter.*vision-lora.*speech-lora"):
        omnisteer.load(checkpoint)
    for name in expected:
        model, processor = omnisteer.load(checkpoint, peft_adapter=name)
        actual = compute_logits(model, tiny.processor)
        assert [key for key, logits in expected.items() if torch.allclose(actual, logits, atol=1e-4)] == [name]
    assert omnisteer.check(model, processor).exact
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(compute_logits(omnisteer.load(tmp_path / "saved")[0], tiny.processor), actual)


@pytest.mark.parametrize(
    ("family", "submodule", "target_modules"),
    [
        ("gemma4", "", r".*language_model.*\.q_proj"),
        ("qwen2_5_omni_top", "thinker", ["q_proj"]),
        ("qwen2_5_omni_top", "", ["q_proj"]),
        ("qwen3_omni_moe_top", "", r"^thinker\.model\..*\.v_proj$"),
    ],
)
def test_adapter_directory_loads_on_its_base_model(family, submodule, target_modules, checkpoints, tmp_path):
    base_model = hf.AutoModelForMultimodalLM.from_pretrained(checkpoints[family])
    processor = build(family).processor
    base_logits = compute_logits(base_model, processor)
    save_lora(base_model.get_submodule(submodule), tmp_path, target_modules, base=checkpoints[family])
    expected = compute_logits(base_model, processor)
    assert not torch.allclose(expected, base_logits, atol=1e-2)
    for model, _ in (omnisteer.load(tmp_path), omnisteer.load(checkpoints[family], peft_adapter=tmp_path)):
        torch.testing.assert_close(compute_logits(model, processor), expected, atol=1e-4, rtol=0)


def test_adapter_of_another_model_is_rejected(checkpoints, tmp_path):
    save_lora(build_uncached("qwen2_5_omni").model, tmp_path, ["q_proj"], base=checkpoints["qwen3_omni_moe_top"])
    with pytest.raises(OmnisteerError, match="does not fit"):
        omnisteer.load(tmp_path)


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """The directory of acme/omni in an offline hub cache."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (tmp_path / "models--acme--omni" / "refs").mkdir(parents=True)
    return tmp_path / "models--acme--omni"


def test_phi4_is_rejected_offline_if_its_loras_are_not_cached(repository):
    build("phi4_multimodal").save(repository / "snapshots" / ("a" * 40))
    (repository / "refs" / "main").write_text("a" * 40)
    with pytest.raises(OmnisteerError, match="--peft-adapter"):
        omnisteer.load("acme/omni")
    with pytest.raises(OmnisteerError, match="vision-lora/adapter_config.json"):
        omnisteer.load("acme/omni", peft_adapter="vision-lora")


def test_revision_is_recorded_and_selects_processor(repository):
    commits = {"main": "a" * 40, "v2": "b" * 40}
    for branch, commit in commits.items():
        tiny = build_uncached("qwen2_5_omni")
        tiny.processor.chat_template += f"{{# {branch} #}}"
        tiny.save(repository / "snapshots" / commit)
        (repository / "refs" / branch).write_text(commit)
    for revision, branch in ((None, "main"), ("v2", "v2"), (commits["v2"], "v2")):
        model, _ = omnisteer.load("acme/omni", revision=revision)
        assert get_revision(model) == get_revision(omnisteer.wrap(model, "contrastive")) == commits[branch]
        assert create_adapter(model).processor.chat_template.endswith(f"{{# {branch} #}}")
    assert get_revision(omnisteer.load(repository / "snapshots" / commit)[0]) is None


def test_processor_carries_prompt_options_and_is_found_from_model(checkpoints):
    limits = {"system_prompt": "Be brief.", "fps": 0.5, "max_frames": 6, "max_pixels": 9000}
    model, processor = omnisteer.load(
        checkpoints["gemma4"], chat_template_kwargs={"style": 1}, enable_thinking=False, **limits
    )
    variables = {"style": 1, "enable_thinking": False}
    expected = PromptOptions(template_variables=variables, context_length=CONTEXT_LENGTH, **limits)
    assert get_prompt_options(processor) == expected
    assert create_adapter(model).processor is processor
    assert get_prompt_options(create_adapter(pickle.loads(pickle.dumps(model))).processor) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"revision": "v2"}, "only to a hub id"),
        ({"fps": 0}, "fps"),
        ({"enable_thinking": True, "chat_template_kwargs": {"enable_thinking": False}}, "contradicts"),
        ({"peft_adapter": "/missing/lora"}, "/missing/lora"),
    ],
)
def test_invalid_options_are_rejected(options, message, checkpoints):
    with pytest.raises(OmnisteerError, match=message):
        omnisteer.load(checkpoints["gemma4"], **options)
