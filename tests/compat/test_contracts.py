"""What omnisteer assumes about each private name that `omnisteer.compat` uses."""

import ast
import copy
import re
from pathlib import Path

import pytest
import torch
import transformers as hf
from accelerate.hooks import ModelHook, add_hook_to_module
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from transformers.modeling_outputs import CausalLMOutputWithPast

import omnisteer
from omnisteer.compat import modules, peft
from omnisteer.compat import torch as torch_compat
from omnisteer.compat import transformers as compat
from omnisteer.compat.overrides import override_attributes
from tests.tiny import QUESTION, build, build_uncached, make_audio, make_image, make_user_turn, make_video

PACKAGE = Path(omnisteer.__file__).parent
# Private names of other libraries than the four that compat covers: lmms-eval's base class and openpyxl.
OTHER_LIBRARIES = {"_resolve_system_prompt", "_apply_system_prompt", "_images"}
# vLLM's, which tests/vllm exercises.
OTHER_LIBRARIES |= {"_get_mm_fields_config", "_kv_cache_groups", "_needs_no_more_steps", "_preempt_request"}


def test_no_module_outside_compat_uses_a_foreign_private_name():
    trees = {path: ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py") if path.parent.name != "compat"}
    nodes = [node for tree in trees.values() for node in ast.walk(tree)]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    own |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"}
    own |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    used = {node.attr for node in attributes} | {node.arg or "" for node in nodes if isinstance(node, ast.keyword)}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and not node.module.startswith("omnisteer"):
            used |= {*node.module.split("."), *(alias.name for alias in node.names)}
    assert {name for name in used if re.match("_(?!omnisteer)[a-zA-Z]", name)} - own <= OTHER_LIBRARIES


def test_an_override_raises_if_its_target_is_gone():
    with pytest.raises(omnisteer.UnsupportedError, match="_renamed"):
        override_attributes(nn.Identity(), _renamed=print)


@pytest.mark.parametrize(
    ("mixin", "base"),
    [
        (compat.CapabilitiesMixin, hf.PreTrainedModel),
        (compat.RowExpansionMixin, hf.GenerationMixin),
        (compat.AudioProcessingMixin, hf.ProcessorMixin),
    ],
)
def test_each_mixin_overrides_existing_attributes(mixin, base):
    names = [name for name in vars(mixin) if not name.startswith("__")]
    assert names and all(hasattr(base, name) for name in names)


class Container(nn.Sequential):
    def forward(self, inputs):
        return self[0](inputs)


@pytest.mark.parametrize("patch", ["none", "accelerate", "module.compile", "compiled forward"])
def test_a_shallow_copy_shares_weights_and_runs_its_own_children(patch):
    model, inputs = Container(nn.Linear(2, 2)), torch.ones(2)
    if patch == "accelerate":
        add_hook_to_module(model, ModelHook())
    elif patch == "module.compile":
        model.compile(backend="eager")
    elif patch == "compiled forward":
        model.forward = torch.compile(model.forward, backend="eager")
    copied = modules.shallow_copy_module(model)
    assert copied[0].weight is model[0].weight
    with modules.intercept_module_call(copied[0], lambda run, x: run(x) + 1):
        torch.testing.assert_close(copied(inputs), model[0](inputs) + 1)
    copied[0].register_forward_hook(print)
    copied[0].register_forward_pre_hook(repr)
    assert modules.get_forward_hooks(copied[0]) == [print, repr] and not modules.get_forward_hooks(model[0])


def test_a_compiled_module_is_unwrapped():
    model = nn.Identity()
    assert modules.unwrap_compiled(torch.compile(model, backend="eager")) is model is modules.unwrap_compiled(model)


@torch.no_grad()
def test_torch_operators():
    inputs, layer, operators = torch.randn(3, 8), nn.Linear(8, 4), []
    if torch.backends.mkldnn.is_available():
        torch.testing.assert_close(torch_compat.run_onednn_linear(inputs, layer.weight, layer.bias), layer(inputs))

    class Recorder(torch_compat.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            operators.append(func.overloadpacket)
            return func(*args, **kwargs or {})

    with Recorder():
        inputs.double().copy_(inputs)
    assert tuple(operators) == torch_compat.COPY_OPERATORS
    assert torch_compat.tree_leaves(torch_compat.tree_map_only(int, str, {"a": [1, 2.0]})) == ["1", 2.0]


def test_peft_state_follows_the_active_adapter():
    model = inject_adapter_in_model(LoraConfig(r=2, lora_alpha=6, target_modules=["0"]), nn.Sequential(nn.Linear(4, 4)))
    assert peft.is_adapter_layer(model[0]) and not peft.is_adapter_layer(model)
    assert peft.get_adapter_state(model[0]) == [["default"], [], {"default": 3}]
    model[0].enable_adapters(False)
    assert peft.get_adapter_state(model[0])[0] is None


def test_positions_mask_and_inputs_are_those_of_generate():
    tiny, calls = build_uncached("qwen2_5_omni"), []
    model, inputs = tiny.model, tiny.encode([make_user_turn(make_image(), QUESTION), make_user_turn(QUESTION)])
    model.register_forward_pre_hook(lambda _, args, kwargs: calls.append(kwargs), with_kwargs=True)
    config = compat.resolve_generation_config(model, None, {"max_new_tokens": 1})

    def record_inputs(_, scores):
        calls.append(compat.get_active_generate_inputs())
        return scores

    model.generate(**inputs, generation_config=config, logits_processor=[record_inputs])
    assert compat.compute_position_ids(model, inputs).equal(calls[0]["position_ids"])
    assert compat.compute_attention_mask(model, inputs["input_ids"], config).equal(inputs["attention_mask"])
    assert calls[1]["pixel_values"] is inputs["pixel_values"] and not compat.get_active_generate_inputs()
    with pytest.raises(ValueError, match="misspelled"):
        compat.validate_model_inputs(model, {"misspelled": 1})


def test_logits_processors_are_ordered_as_in_generate():
    model, custom = build("gemma4").model, hf.InfNanRemoveLogitsProcessor()
    config = compat.resolve_generation_config(model, None, {"repetition_penalty": 2.0, "do_sample": True, "top_k": 3})
    processors = compat.build_logits_processors(model, config, torch.tensor([[5, 6]]), 4, custom)
    assert list(map(type, processors)) == [hf.RepetitionPenaltyLogitsProcessor, type(custom), hf.TopKLogitsWarper]


def test_a_cacheless_model_passes_full_sequences_to_its_forward():
    lengths = []

    def forward(input_ids, cache, **_):
        lengths.append(input_ids.shape[1])
        return CausalLMOutputWithPast(logits=torch.eye(9)[None, 7:8].expand(len(input_ids), -1, -1), cache=cache)

    model = compat.build_cacheless_model(build("gemma4").model, forward)
    assert model.generate(torch.tensor([[5, 6]]), max_new_tokens=3).tolist() == [[5, 6, 7, 7, 7]] and lengths == [
        2,
        3,
        4,
    ]


def test_kernel_selection_and_output_hooks():
    tiny = build_uncached("qwen3_omni_moe")
    decoder = tiny.model.get_decoder()
    config = copy.deepcopy(decoder.config)
    compat.set_implementations(config, "eager", "batched_mm")
    rebuilt = compat.build_from_config(type(decoder), config)
    assert compat.get_attention_implementation(rebuilt.config) == "eager"
    assert rebuilt.get_experts_implementation()[""] == "batched_mm"
    assert any(map(compat.is_experts_module, decoder.modules())) and not compat.is_experts_module(decoder)
    tiny.model(**tiny.encode(make_user_turn(QUESTION)), output_hidden_states=True)
    hooks = [hook for module in decoder.modules() for hook in modules.get_forward_hooks(module)]
    assert hooks and all(map(compat.is_output_capturing_hook, hooks))


def test_checkpoint_lookups(tmp_path):
    (tmp_path / "present.json").write_text("{}")
    assert compat.find_checkpoint_file(str(tmp_path), "present.json", None) == str(tmp_path / "present.json")
    assert compat.find_checkpoint_file(str(tmp_path), "missing.json", None) is None
    assert compat.is_multimodal_lm_config(build("gemma4").model.config)
    assert not compat.is_multimodal_lm_config(hf.BertConfig())


def test_processor_settings_and_overrides():
    tiny, calls = build_uncached("qwen2_5_omni"), []
    processor = tiny.processor
    assert compat.get_audio_processor(processor).sampling_rate == 16_000
    assert "add_generation_prompt" in compat.find_template_variables(compat.resolve_chat_template(processor, None))
    settings = compat.resolve_media_settings(processor, processor.image_processor, "images_kwargs", {"merge_size": 1})
    assert (settings["merge_size"], settings["patch_size"]) == (1, processor.image_processor.patch_size)
    compat.wrap_video_preprocessing(processor.video_processor, lambda run, *a, **k: calls.append(1) or run(*a, **k))
    expected = tiny.encode(make_user_turn(make_video(), make_audio(1), QUESTION))["input_features"]
    compat.set_conversation_audio(processor, [make_audio(1)["audio"]], {})
    assert tiny.encode(make_user_turn(make_audio(0), QUESTION))["input_features"].equal(expected) and calls == [1]
