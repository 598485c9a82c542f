"""Bad input gets one message that names its cause, and steering is never skipped in silence."""

import numpy as np
import pytest
import torch
import transformers as hf
from click.testing import CliRunner
from peft import PromptTuningConfig, get_peft_model

import omnisteer
from omnisteer.cli import main
from omnisteer.errors import OmnisteerError
from tests.oracle import ROUTES, generate
from tests.tiny import (
    HIDDEN,
    QUESTION,
    build,
    build_subspaces,
    build_uncached,
    make_audio,
    make_image,
    make_user_turn,
    make_video,
)


def steer(route, model, processor, mode, **options):
    if route == "wrapper":
        return omnisteer.wrap(model, mode, processor=processor, **options)
    inputs = {"input_ids": torch.tensor([[1, 2, 3]])}
    return omnisteer.BiasMitigationProcessor(model, inputs, mode, processor=processor, **options)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("mode", "options", "cause"),
    [
        ("contrastiv", {}, "contrastiv.*contrastive"),
        (3, {}, "mode 3"),
        ("contrastive", {"alpha": -0.1}, "alpha"),
        ("contrastive", {"alpha": float("nan")}, "alpha"),
        ("contrastive", {"alpha": "0.5"}, "alpha"),
        ("contrastive", {"beta": 1.5}, "beta"),
        ("contrastive", {"anchor": "smell"}, "smell"),
        ("contrastive", {"lambda_": 0.5}, "lambda_"),
        ("msa", {"lambda_": 2}, "lambda_"),
        ("msa", {"rank": 0}, "rank"),
        ("msa", {"rank": HIDDEN}, "rank"),
        ("msa", {"subspaces": "nowhere.safetensors"}, "nowhere.safetensors"),
    ],
)
def test_bad_options(route, mode, options, cause):
    tiny = build("gemma4")
    with pytest.raises(OmnisteerError, match=cause):
        steer(route, tiny.model, tiny.processor, mode, **options)


def test_subspaces_that_do_not_fit(tmp_path):
    tiny = build("gemma4")
    (tmp_path / "broken.safetensors").write_bytes(b"not tensors")
    for options, cause in [
        ({"subspaces": build_subspaces(hidden=48)}, "48"),
        ({"subspaces": build_subspaces(rank=8), "rank": 16}, "rank"),
        ({"subspaces": tmp_path / "broken.safetensors"}, "broken.safetensors"),
    ]:
        with pytest.raises(OmnisteerError, match=cause):
            omnisteer.wrap(tiny.model, "msa", processor=tiny.processor, **options)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("mode", ["msa", "contrastive"])
def test_a_text_only_model(route, mode):
    config = hf.LlamaConfig(
        vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    with pytest.raises(OmnisteerError, match="text"):
        steer(route, hf.LlamaForCausalLM(config), None, mode)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("family", "mode", "options", "missing"),
    [
        ("smolvlm", "contrastive", {}, "audio"),
        ("qwen2_5_vl", "aad", {}, "audio"),
        ("qwen2_audio", "contrastive", {"anchor": "vision"}, "vision"),
        ("qwen2_audio", "vcd", {}, "vision"),
    ],
)
def test_a_modality_that_the_model_cannot_take(route, family, mode, options, missing):
    tiny = build(family)
    with pytest.raises(OmnisteerError, match=missing):
        steer(route, tiny.model, tiny.processor, mode, **options)


@pytest.mark.parametrize("thing", ["google/gemma", None, torch.nn.Linear(2, 2)], ids=["name", "None", "module"])
def test_something_that_is_no_generative_model(thing):
    with pytest.raises(OmnisteerError, match=type(thing).__name__):
        omnisteer.wrap(thing, "contrastive")


def test_a_model_whose_processor_cannot_be_found():
    tiny = build("inkling")
    with pytest.raises(OmnisteerError, match="processor="):
        omnisteer.wrap(tiny.model, "contrastive").generate(**tiny.encode(tiny.conversation()), max_new_tokens=1)


@pytest.mark.parametrize(
    ("family", "part", "cause"),
    [
        ("smolvlm", make_audio(), "audio"),
        ("qwen2_audio", make_image(), "image"),
        ("inkling", make_video(), "video"),
        ("gemma4", {"type": "smell", "smell": 1}, "smell"),
        ("gemma4", {"type": "audio"}, "audio"),
        ("gemma4", {"type": "audio", "audio": np.zeros(0, np.float32)}, "audio|clip"),
        ("gemma4", {"type": "audio", "audio": np.full(16_000, np.nan, np.float32)}, "NaN|finite"),
        ("gemma4", {"type": "image", "image": "nowhere.png"}, "nowhere.png"),
        ("gemma4", {"type": "text"}, "text"),
    ],
)
def test_a_part_that_would_not_reach_the_model(family, part, cause):
    with pytest.raises(OmnisteerError, match=cause):
        omnisteer.prepare(build(family).processor, make_user_turn(part, QUESTION))


@pytest.mark.parametrize("kind", ["image", "audio", "video"])
def test_a_broken_file(kind, tmp_path):
    (tmp_path / "broken.bin").write_bytes(b"not media" * 20)
    with pytest.raises(OmnisteerError, match="broken.bin"):
        omnisteer.prepare(
            build("gemma4").processor, make_user_turn({"type": kind, kind: tmp_path / "broken.bin"}, QUESTION)
        )


@pytest.mark.parametrize("conversation", [[], "Hello", [{"content": "Hello"}], [[]]], ids=repr)
def test_something_that_is_no_conversation(conversation):
    with pytest.raises(OmnisteerError, match="conversation|role"):
        omnisteer.prepare(build("gemma4").processor, conversation)


@pytest.mark.parametrize("route", ROUTES)
def test_audio_tokens_without_their_audio_stop_the_run(route):
    tiny = build("gemma4")
    inputs = {name: x for name, x in tiny.encode(tiny.conversation()).items() if "input_features" not in name}
    with pytest.raises(OmnisteerError, match="audio"):
        generate(tiny, inputs, route, "contrastive", {})


@pytest.mark.parametrize("mode", ["msa", "contrastive"])
def test_a_processor_passed_to_another_prompt(mode):
    tiny = build("gemma4")
    options = {"subspaces": build_subspaces()} if mode == "msa" else {}
    mine, other = (tiny.encode(tiny.conversation(seed)) for seed in (0, 1))
    mitigate = omnisteer.BiasMitigationProcessor(tiny.model, mine, mode, processor=tiny.processor, **options)
    with pytest.raises(OmnisteerError, match="inputs"):
        tiny.model.generate(**other, logits_processor=[mitigate], max_new_tokens=1)


@pytest.mark.parametrize(
    ("generate_kwargs", "name"),
    [
        ({"token_healing": True}, "token_healing"),
        ({"prefill_chunk_size": 8}, "prefill_chunk_size"),
        ({"assistant_early_exit": 1}, "assistant_early_exit"),
        ({"use_mtp": True}, "use_mtp"),
        ({"custom_generate": print}, "custom_generate"),
        ({"guidance_scale": 2.0}, "guidance_scale"),
        ({"penalty_alpha": 0.5, "top_k": 4}, "contrastive_search"),
        ({"num_beams": 2, "num_beam_groups": 2, "diversity_penalty": 1.0}, "group_beam_search"),
        ({"cache_implementation": "offloaded"}, "offloaded"),
        ({"cache_implementation": "quantized"}, "quantized"),
        ({"cache_implementation": "paged"}, "paged"),
        ({"prompt_lookup_num_tokens": 2, "output_hidden_states": True}, "output_hidden_states"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_option_that_cannot_be_steered_is_refused_by_name(generate_kwargs, name):
    tiny = build("gemma4")
    with pytest.raises(omnisteer.UnsupportedError, match=name):
        generate(tiny, tiny.encode(make_user_turn(QUESTION)), "wrapper", "contrastive", {}, **generate_kwargs)


@pytest.mark.parametrize("route", ROUTES)
def test_generating_from_a_batch_padded_on_the_right(route):
    tiny = build("gemma4")
    inputs = tiny.encode([make_user_turn(make_image(), QUESTION), make_user_turn(QUESTION)], padding_side="right")
    with pytest.raises(OmnisteerError, match="padded on the right"):
        generate(tiny, inputs, route, "contrastive", {})


def test_pefts_prompt_learning():
    tiny = build_uncached("phi4_multimodal")
    tuned = get_peft_model(tiny.model, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(OmnisteerError, match="prompt learning"):
        omnisteer.wrap(tuned, "contrastive", processor=tiny.processor)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ("model.safetensors", "Cannot load"),
        ("config.json", "Cannot load"),
        ("text-only", "text-only"),
        ("gone", "gone"),
    ],
)
def test_the_command_line_names_a_bad_checkpoint_without_a_traceback(damage, cause, tmp_path):
    directory = tmp_path / damage
    if damage == "text-only":
        hf.LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(directory)
    elif damage != "gone":
        (build("qwen2_audio").save(directory) / damage).write_bytes(b"torn")
    result = CliRunner().invoke(main, ["check", str(directory)])
    assert isinstance(result.exception, SystemExit) and result.exit_code == 1
    assert cause in result.stderr


def test_generate_batch_is_refused_by_name():
    tiny = build("gemma4")
    with pytest.raises(OmnisteerError, match="generate_batch"):
        omnisteer.wrap(tiny.model, "contrastive", processor=tiny.processor).generate_batch([[1, 2, 3]])
