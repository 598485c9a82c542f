"""A wrapped model's submodules are the plain model's, except that they refuse a user's hooks."""

import copy

import pytest
import torch

import omnisteer
from omnisteer.compat.transformers import get_attention_implementation, set_attention_implementation
from tests.tiny import build, build_uncached


def wrap(tiny):
    return omnisteer.wrap(tiny.model, "contrastive", processor=tiny.processor)


@pytest.mark.parametrize("name", ["register_forward_hook", "register_forward_pre_hook", "register_full_backward_hook"])
@pytest.mark.parametrize("family", ["gemma4", "qwen2_5_omni_top"])
def test_a_hook_on_a_submodule_is_refused_by_every_access_path(family, name):
    steered = wrap(build(family))
    steered = getattr(steered, "thinker", steered)
    layers = steered.model.language_model.layers
    modules = [layers[1], layers[1:][0].mlp, copy.deepcopy(steered).lm_head, *list(steered.modules())[1:]]
    for module in (*modules, steered.get_submodule("model.language_model.norm"), steered.get_input_embeddings()):
        with pytest.raises(omnisteer.UnsupportedError, match="LayerMethod"):
            getattr(module, name)(lambda *_: None)


def test_a_hook_on_the_wrapped_model_stays_there_and_one_on_the_plain_model_applies_to_both():
    tiny, calls = build_uncached("gemma4"), []
    steered, inputs = wrap(tiny), tiny.encode(tiny.conversation())
    steered.register_forward_hook(lambda *_: calls.append("wrapped"))
    tiny.model(**inputs)
    assert not calls
    tiny.model.model.language_model.layers[0].register_forward_hook(lambda *_: calls.append("plain"))
    steered(**inputs)
    assert set(calls) == {"plain", "wrapped"}


def test_submodules_share_their_state_and_accept_the_hooks_of_transformers():
    tiny = build_uncached("gemma4")
    steered, plain_layer = wrap(tiny), tiny.model.model.language_model.layers[0]
    layer = steered.model.language_model.layers[0]
    assert isinstance(layer, type(plain_layer)) and layer is steered.get_submodule("model.language_model.layers.0")
    steered.train()
    layer.extra = torch.nn.Identity()
    assert plain_layer.training and type(plain_layer.extra) is torch.nn.Identity
    assert list(steered.state_dict()) == list(tiny.model.state_dict())
    steered.eval().enable_input_require_grads()
    assert len(steered.model(torch.tensor([[5, 6]]), output_hidden_states=True).hidden_states) == 5


def test_setting_one_configs_attention_leaves_its_shared_sub_configs_unchanged():
    config = copy.copy(build("gemma4").model.config)
    set_attention_implementation(config, "custom")
    assert [get_attention_implementation(one) for one in (config, config.text_config)] == ["custom", "sdpa"]
