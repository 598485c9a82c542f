"""Layer methods against oracles written with torch hooks, and their isolation from the plain model."""

import functools
from dataclasses import dataclass, field
from itertools import groupby

import pytest
import torch

import omnisteer
from omnisteer.engine.modes import resolve_method
from omnisteer.engine.request import Request, SamplingParams
from omnisteer.engine.runner import cpu_kernels
from omnisteer.engine.runner.attention import AttentionCall
from omnisteer.engine.steering import create_engine
from omnisteer.methods import Branch, LayerMethod, Method, Plain, Query
from omnisteer.methods.layers import TOKEN_ROLES
from tests.layer_oracle import LayerOracle
from tests.oracle import ROUTES, OracleModel, append_tokens, assert_exact, assert_same_distribution, generate, get_reply
from tests.tiny import (
    FAMILIES,
    HIDDEN,
    QUESTION,
    build,
    build_uncached,
    make_assistant_turn,
    make_audio,
    make_evidence,
    make_image,
    make_system_turn,
    make_text,
    make_user_turn,
    make_video,
)

DIRECTION = torch.linspace(-2, 2, HIDDEN)
OPTIONS = {
    "steering_vector": {"direction": DIRECTION, "layer": 1, "scale": 1.5},
    "fork_merge": {"layer": 2},
    "boost": {"modality": "audio"},
}
PAIR = ["qwen2_5_omni", "gemma4"]


@dataclass(frozen=True, kw_only=True)
class Boost(LayerMethod):
    modality: str
    amount: float = 3.0

    def attention_bias(self, context):
        head_count = context.compute_weights(torch.zeros(len(context.get_roles()), dtype=torch.long)).shape[1]
        is_boosted = (torch.arange(head_count) > 0)[:, None, None] & context.get_query_mask("prompt_end", "reply")
        return self.amount * (is_boosted & context.get_key_mask(self.modality))


@dataclass(frozen=True, kw_only=True)
class Recorder(LayerMethod):
    calls: list = field(default_factory=list)

    def select_layers(self, layer_count):
        return [-1]

    def edit_layer(self, hidden, context):
        self.calls.append([[TOKEN_ROLES[role] if role >= 0 else None for role in row] for row in context.get_roles()])


def get_mode(name):
    return Boost(modality="audio") if name == "boost" else name


def wrap(tiny, mode, **options):
    return omnisteer.wrap(tiny.model, mode, processor=tiny.processor, **options)


@functools.cache
def build_oracles(family):
    """Rows of different lengths. The second lacks vision, so `fork_merge` leaves it plain."""
    tiny = build(family)
    return [
        LayerOracle(tiny, one)
        for one in (tiny.conversation(), make_user_turn(make_audio(1), QUESTION), tiny.conversation(2))
    ]


def prepare_batch(family):
    return omnisteer.prepare(build(family).processor, [oracle.conversation for oracle in build_oracles(family)])


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_matches_the_oracle(family, name):
    tiny = build(family)
    oracle, options = LayerOracle(tiny, tiny.conversation()), OPTIONS[name]
    if name == "fork_merge" and not {"image", "audio"} <= tiny.kinds:
        with pytest.raises(omnisteer.OmnisteerError, match="cannot take"):
            wrap(tiny, name)
        return
    if name == "boost" and "audio" not in tiny.kinds:
        options = {"modality": "vision"}
    route = ROUTES[(FAMILIES.index(family) + len(name)) % 2]
    inputs = omnisteer.prepare(tiny.processor, oracle.conversation)
    output = generate(tiny, inputs, route, get_mode(name), options, max_new_tokens=3)
    assert_exact(output, oracle, name, options)
    reply = get_reply(output)
    assert (oracle.compute_logits(reply, name, **options) - oracle.compute_plain(reply)).abs().max() > 0.01


@pytest.mark.parametrize(
    ("family", "name", "options"),
    [
        ("gemma3n", "steering_vector", {"direction": DIRECTION, "layer": 0, "positions": "all"}),
        ("qwen3_omni_moe", "steering_vector", {"direction": DIRECTION, "layer": 1, "positions": "vision"}),
        ("nemotron_h_omni", "steering_vector", {"direction": DIRECTION, "layer": 4}),
        ("qwen3_omni_moe", "fork_merge", {"layer": 1, "alpha": 0.8}),
        ("gemma4", "fork_merge", {"layer": 3}),
    ],
)
def test_options_match_the_oracle(family, name, options):
    oracle = build_oracles(family)[0]
    assert_exact(generate(build(family), oracle.get_inputs(), "wrapper", name, options), oracle, name, options)


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize(("family", "route"), list(zip(PAIR, ROUTES, strict=True)))
def test_a_padded_batch_with_beams_matches_the_oracle(family, route, name):
    inputs, settings = prepare_batch(family), {"num_beams": 2, "max_new_tokens": 3, "num_return_sequences": 2}
    settings |= {"return_dict_in_generate": True, "output_scores": True}
    actual = generate(build(family), inputs, route, get_mode(name), OPTIONS[name], **settings)
    reference = OracleModel(build_oracles(family), inputs["input_ids"].shape[1], name, **OPTIONS[name])
    expected = reference.generate(inputs["input_ids"], attention_mask=inputs["attention_mask"], **settings)
    assert actual.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(actual.sequences_scores, expected.sequences_scores, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ["qwen2_5_omni", "gemma4", "nemotron_h_omni"])
def test_layer_methods_in_one_engine_batch_match_the_oracle(family):
    tiny, oracles = build(family), build_oracles(family)
    engine = create_engine(tiny.model, tiny.processor)
    prompts = [engine.prepare_prompt(oracle.conversation) for oracle in oracles]
    methods = {name: resolve_method(tiny.model, tiny.processor, get_mode(name), **OPTIONS[name]) for name in OPTIONS}
    outputs = []
    for row, one in enumerate(prompts):  # Requests join and leave a running batch.
        for name, method in methods.items():
            request = Request(
                one, SamplingParams(max_new_tokens=4 - row), method, output_logits="all", output_steering=row != 2
            )
            outputs.append((name, oracles[row], engine.add_request(request)))
        engine.step()
    engine.generate([])
    for name, oracle, output in outputs:
        expected = oracle.compute_logits(output.token_ids, name, **OPTIONS[name])
        assert_same_distribution(torch.stack(output.logits), expected)
        assert output.branch_count == (3 if name == "fork_merge" and "vision" in oracle.present else 1)
        if output.request.output_steering:
            is_changed = expected.argmax(1) != oracle.compute_plain(output.token_ids).argmax(1)
            assert output.steering.changed_token_count == is_changed.sum()


@pytest.mark.parametrize("family", PAIR)
def test_the_other_modes_logits_are_bit_identical_beside_layer_methods(family, monkeypatch):
    tiny = build(family)
    monkeypatch.setattr(cpu_kernels, "_MIN_WEIGHT_COUNT", 0)  # As in a real model, the row count selects the kernel.
    monkeypatch.setattr(cpu_kernels, "_MAX_BLOCKED_ROWS", 4)
    layer_methods = [resolve_method(tiny.model, tiny.processor, "steering_vector", direction=DIRECTION)]
    layer_methods.append(resolve_method(tiny.model, tiny.processor, "fork_merge"))
    methods = [Plain(), resolve_method(tiny.model, tiny.processor, "aad")]

    def run(methods):
        engine = create_engine(tiny.model, tiny.processor)
        prompts = [
            engine.prepare_prompt(make_user_turn(make_image(seed), make_audio(seed), QUESTION)) for seed in range(2)
        ]
        sampling = SamplingParams(max_new_tokens=3, generation_options={"eos_token_id": None})
        outputs = engine.generate(
            Request(one, sampling, method, output_logits="all") for method in methods for one in prompts
        )
        return torch.stack([torch.stack(output.logits) for output in outputs])

    expected, actual = run(methods), run(layer_methods + methods)
    assert torch.equal(actual[4:], expected) and not torch.allclose(actual[:2], expected[:2], atol=0.01)


@pytest.mark.parametrize("name", OPTIONS)
def test_forward_scores_a_reply_as_generate_does(name):
    oracle, reply = build_oracles("gemma4")[0], [5, 6, 7]
    steered = wrap(oracle.tiny, get_mode(name), **OPTIONS[name])
    with torch.no_grad():
        full = steered(**append_tokens(oracle.get_inputs(), reply[:-1]), use_cache=False).logits[0, -3:]
        cache = steered(**oracle.get_inputs(), use_cache=True).cache
        resumed = steered(input_ids=torch.tensor([reply[:-1]]), cache=cache).logits[0]
    assert_same_distribution(full, oracle.compute_logits(reply, name, **OPTIONS[name]))
    assert_same_distribution(resumed, full[1:])


def test_gradients_reach_a_direction_and_a_bias():
    oracle = build_oracles("gemma3n")[0]
    direction, amount = torch.nn.Parameter(DIRECTION.clone()), torch.nn.Parameter(torch.tensor(3.0))
    cases = [("steering_vector", direction, {"direction": direction, "layer": 2})]
    cases.append(("boost", amount, {"modality": "audio", "amount": amount}))
    for name, parameter, options in cases:
        logits = wrap(oracle.tiny, get_mode(name), **options)(**oracle.get_inputs()).logits[0, -1]
        (actual,) = torch.autograd.grad(logits[5], parameter)
        oracle._run = lambda inputs, _: oracle.model(**inputs, use_cache=False).logits[0, -1]  # With gradients.
        (expected,) = torch.autograd.grad(getattr(oracle, f"compute_{name}")([0], **options)[5], parameter)
        del oracle._run
        assert expected.abs().max() > 1e-3
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_token_has_its_role(family):
    tiny, method = build(family), Recorder()
    media = tiny.conversation()[0]["content"][:-2]
    conversation = (
        make_system_turn("You are small.")
        + make_user_turn(make_evidence(2), make_text("What is this?"))
        + make_assistant_turn("a cat")
    )
    inputs = omnisteer.prepare(tiny.processor, conversation + make_user_turn(*media, make_evidence(1), QUESTION))
    wrap(tiny, method).generate(**inputs, max_new_tokens=2)
    ((prompt_roles,), (decoding_roles,)), token_ids = method.calls, inputs["input_ids"][0].tolist()

    def select_ids(role):
        return [token for token, actual in zip(token_ids, prompt_roles, strict=True) if actual == role]

    assert tiny.tokenizer.decode(select_ids("question")).strip() == QUESTION["text"]
    actual_text = tiny.tokenizer.decode(select_ids("text"))
    assert "".join(actual_text.split()) == "".join((make_evidence(2)["text"] + make_evidence(1)["text"]).split())
    for token, modality in LayerOracle(tiny, conversation).placeholders.items():
        assert select_ids(modality).count(token) == token_ids.count(token)
    assert prompt_roles[-1] == "prompt_end" and decoding_roles == [*prompt_roles, "reply"]


def test_a_spoken_question_has_the_role_of_a_question_and_is_never_muted():
    tiny, method = build("qwen2_5_omni"), Recorder()
    inputs = omnisteer.prepare(
        tiny.processor, make_user_turn(make_image(), make_audio(0) | {"evidence": False}, make_audio(1))
    )
    wrap(tiny, method).generate(**inputs, max_new_tokens=1)
    roles = [role for role, _ in groupby(method.calls[0][0]) if role != "template"]
    assert roles == ["vision", "question", "audio", "prompt_end"]
    with pytest.raises(omnisteer.UnsupportedError, match="spoken question"):
        wrap(tiny, "fork_merge").generate(**inputs, max_new_tokens=1)


def test_roles_follow_the_spans_of_embeddings():
    tiny, method = build("qwen2_audio"), Recorder()
    embeds = tiny.model.get_input_embeddings()(torch.arange(5, 12)[None])
    with omnisteer.evidence_spans({"audio": [(2, 4)], "text": [(4, 5)]}):
        wrap(tiny, method).generate(
            inputs_embeds=embeds, attention_mask=torch.arange(7).bool()[None].long(), max_new_tokens=1
        )
    assert method.calls == [[[None, "question", "audio", "audio", "text", "question", "prompt_end"]]]


def test_roles_follow_pruned_video_tokens():
    tiny, method = build_uncached("nemotron_h_omni"), Recorder()
    inputs = tiny.encode(make_user_turn(make_video(), make_audio(), QUESTION))
    for rate in (0.0, 0.4):
        next(one for one in tiny.model.modules() if "video_pruning_rate" in vars(one)).video_pruning_rate = rate
        wrap(tiny, method).generate(**inputs, max_new_tokens=2)
    full, pruned = method.calls[1][0], method.calls[3][0]
    assert 0 < pruned.count("vision") < full.count("vision")
    assert [role for role in pruned if role != "vision"] == [role for role in full if role != "vision"]


def test_a_tag_gives_the_unedited_prompt_as_a_branch():
    class Contrast(LayerMethod):
        def select_layers(self, layer_count):
            return [1]

        def branches(self, present):
            return (Branch(present, tag="unedited"),)

        def edit_layer(self, hidden, context):
            return hidden + DIRECTION if context.is_full else None

        def combine(self, step):
            return 2 * step.full - step.logits[Branch(step.present, tag="unedited")]

    oracles, inputs = build_oracles("qwen2_5_omni"), prepare_batch("qwen2_5_omni")
    output = generate(build("qwen2_5_omni"), inputs, "wrapper", Contrast(), {}, output_steering=True)
    for row, oracle in enumerate(oracles):
        reply = get_reply(output, row)
        expected = 2 * oracle.compute_steering_vector(reply, DIRECTION, 1, positions="all") - oracle.compute_plain(
            reply
        )
        assert_same_distribution(torch.stack(output.scores)[:, row], expected)
        assert (
            output.steering[row].changed_token_count
            == (expected.argmax(1) != oracle.compute_plain(reply).argmax(1)).sum()
        )
    assert any(trace.changed_token_count for trace in output.steering)


def test_a_method_can_specialize_into_a_layer_method_for_some_rows():
    tiny, oracles, options = build("qwen2_5_omni"), build_oracles("qwen2_5_omni"), OPTIONS["steering_vector"]
    layer_method = resolve_method(tiny.model, tiny.processor, "steering_vector", **options)

    class Router(Method):
        def queries(self, present):
            return (Query(Branch(present, ask="Be brief."), ("dog",)),)

        def specialize(self, context):
            return layer_method if "vision" in context.present else Plain()

    output = generate(tiny, prepare_batch("qwen2_5_omni"), "wrapper", Router(), {})
    for row, oracle in enumerate(oracles):
        assert_exact(output, oracle, *(("plain", {}) if row == 1 else ("steering_vector", options)), row)


def test_eager_attention_returns_the_biased_weights_and_the_edited_states():
    tiny, oracle = build_uncached("gemma4"), build_oracles("gemma4")[0]
    tiny.model.set_attn_implementation("eager")
    for name in ("boost", "fork_merge"):
        settings = {"output_attentions": True, "output_hidden_states": True}
        assert_exact(
            generate(tiny, oracle.get_inputs(), "wrapper", get_mode(name), OPTIONS[name], **settings),
            oracle,
            name,
            OPTIONS[name],
        )
    plain = tiny.model(**oracle.get_inputs(), **settings)
    edited = wrap(tiny, "steering_vector", direction=DIRECTION, layer=1)(**oracle.get_inputs(), **settings)
    torch.testing.assert_close(edited.hidden_states[1][0, -1], plain.hidden_states[1][0, -1] + DIRECTION)
    biased, is_audio = (
        wrap(tiny, get_mode("boost"))(**oracle.get_inputs(), **settings),
        oracle.find_positions([0], "audio"),
    )
    assert biased.attentions[1][0, 1, -1, is_audio].sum() > plain.attentions[1][0, 1, -1, is_audio].sum()


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"edit_layer": lambda _, hidden, __: hidden[:, -1]}, r"edit_layer returned \[1, 64\]"),
        ({"attention_bias": lambda *_: torch.zeros(3, 3)}, "broadcastable to"),
        ({"attention_bias": lambda _, context: context.get_key_mask("image")}, "role is one of vision"),
        ({"select_layers": lambda *_: [5]}, r"selects the layers \[5\].* to 4"),
        ({"select_layers": lambda *_: [1], "attention_bias": lambda *_: None}, "none of them has any"),
    ],
)
def test_an_invalid_hook_is_reported(members, message):
    oracle = build_oracles("nemotron_h_omni")[0]
    with pytest.raises(omnisteer.OmnisteerError, match=message):
        wrap(oracle.tiny, type("Invalid", (LayerMethod,), members)()).generate(**oracle.get_inputs(), max_new_tokens=1)


def test_a_hook_outside_a_layer_method_is_rejected():
    with pytest.raises(omnisteer.OmnisteerError, match="Subclass omnisteer.methods.LayerMethod"):
        type("Invalid", (Method,), {"edit_layer": lambda *_: None})


def test_flash_attentions_padding_mask_and_window_become_a_dense_mask():
    """Two new tokens after two cached ones, of which the first is padding in row 0."""
    query, key, padding = torch.zeros(2, 2, 2, 8), torch.zeros(2, 1, 4, 8), torch.tensor([[0, 1, 1, 1], [1, 1, 1, 1]])
    call = AttentionCall(query, key, padding, {"sliding_window": 3})
    expected = torch.tensor([[[0, 1, 1, 0], [0, 1, 1, 1]], [[1, 1, 1, 0], [0, 1, 1, 1]]]).bool()
    assert torch.equal(call.build_biased_mask(torch.ones(1))[:, 0] == 1, expected)
    assert torch.equal(call.compute_weights(torch.tensor([0, 1]), torch.tensor([0, 0]))[:, 1] > 0, expected[:, 0])
