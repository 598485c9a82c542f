"""Every way that people call generate(), against transformers' own loop over the oracle's logits."""

import pytest
import torch
import transformers as hf
from peft import LoraConfig, get_peft_model

import omnisteer
from tests.oracle import (
    ROUTES,
    SCORED,
    STEPS,
    Oracle,
    OracleModel,
    append_tokens,
    assert_exact,
    assert_same_distribution,
    generate,
    get_mode_options,
    get_reply,
    remove_evidence_marks,
)
from tests.tiny import (
    FAMILIES,
    QUESTION,
    TOP_CLASSES,
    Tiny,
    build,
    build_uncached,
    make_assistant_turn,
    make_audio,
    make_evidence,
    make_image,
    make_text,
    make_user_turn,
)

on_two_families = pytest.mark.parametrize("family", ["qwen2_5_omni", "gemma4"])
on_every_family = pytest.mark.parametrize("family", FAMILIES)
in_both_modes = pytest.mark.parametrize("mode", ["msa", "contrastive"])
in_three_modes = pytest.mark.parametrize("mode", ["msa", "contrastive", "balanced"])
by_both_routes = pytest.mark.parametrize("route", ROUTES)


class Case:
    """A model, a mode and prepared conversations, with an oracle for each."""

    def __init__(self, tiny, mode, conversations=None, **options):
        self.tiny = build(tiny) if isinstance(tiny, str) else tiny
        conversations = conversations or [self.tiny.conversation()]
        self.mode, self.options = mode, get_mode_options(self.tiny, mode, **options)
        self.inputs = omnisteer.prepare(self.tiny.processor, conversations)
        self.length = self.inputs["input_ids"].shape[1]
        self.oracles = [Oracle(self.tiny, conversation) for conversation in conversations]

    def wrap(self, model=None):
        model = self.tiny.model if model is None else model
        return omnisteer.wrap(model, self.mode, processor=self.tiny.processor, **self.options)

    def generate(self, route, **generate_kwargs):
        torch.manual_seed(0)
        return generate(self.tiny, self.inputs, route, self.mode, self.options, **generate_kwargs)

    def generate_expected(self, **generate_kwargs):
        model = OracleModel(self.oracles, self.length, self.mode, **self.options)
        prompt = {name: torch.tensor(self.inputs[name].tolist()) for name in ("input_ids", "attention_mask")}
        torch.manual_seed(0)
        return model.generate(**prompt, **SCORED | generate_kwargs, use_cache=False)

    def assert_exact(self, output, **limits):
        for row, oracle in enumerate(self.oracles):
            assert_exact(output, oracle, self.mode, self.options, row, **limits)

    def assert_as_expected(self, route, **generate_kwargs):
        got, expected = self.generate(route, **generate_kwargs), self.generate_expected(**generate_kwargs)
        assert got.sequences.tolist() == expected.sequences.tolist()
        assert_same_distribution(torch.stack(got.scores), torch.stack(expected.scores))
        return got, expected

    def generate_plain(self, **generate_kwargs):
        return self.tiny.model.generate(**self.inputs, **SCORED | generate_kwargs)


@on_two_families
@in_both_modes
@by_both_routes
def test_greedy_decoding_is_steered_from_the_first_token(family, mode, route):
    case = Case(family, mode, **({"beta": 0} if mode == "contrastive" else {}))
    got, _ = case.assert_as_expected(route)
    assert (got.scores[0].log_softmax(-1) - case.generate_plain().scores[0].log_softmax(-1)).abs().max() > 0.1


@on_two_families
@in_both_modes
@by_both_routes
@pytest.mark.parametrize(
    "generate_kwargs",
    [{"top_k": 0}, {"temperature": 1.7, "top_k": 5}, {"top_p": 0.8, "num_return_sequences": 3}],
    ids=["bare", "temperature", "three sequences"],
)
def test_sampling(family, mode, route, generate_kwargs):
    Case(family, mode).assert_as_expected(route, do_sample=True, **generate_kwargs)


@by_both_routes
@pytest.mark.parametrize(("question", "focus"), [("What do you hear?", "audio"), ("What do you see?", "vision")])
def test_balanced_focus_matches_the_oracle(route, question, focus):
    case = Case(
        "gemma4",
        "balanced",
        [make_user_turn(make_image(), make_audio(), make_evidence(), make_text(question))],
        focus=None,
    )
    output = case.generate(route)
    assert_exact(output, case.oracles[0], "balanced", case.options | {"focus": focus})


@on_every_family
@by_both_routes
def test_beams(family, route):
    got, expected = Case(family, "contrastive", beta=0).assert_as_expected(route, num_beams=3, num_return_sequences=2)
    torch.testing.assert_close(got.sequences_scores, expected.sequences_scores, atol=1e-3, rtol=0)


@on_two_families
@in_three_modes
@by_both_routes
def test_beams_over_a_mixed_batch(family, mode, route):
    rows = [build(family).conversation(), make_user_turn(make_image(1), QUESTION)]
    case = Case(family, mode, rows, **({} if mode == "msa" else {"beta": 0}))
    got, expected = case.assert_as_expected(route, num_beams=2)
    torch.testing.assert_close(got.sequences_scores, expected.sequences_scores, atol=1e-3, rtol=0)


@by_both_routes
def test_beams_keep_to_plausible_tokens(route):
    case = Case("gemma4", "contrastive", beta=0.3)
    for reply in case.generate(route, num_beams=3, num_return_sequences=2).sequences[:, case.length :].tolist():
        scores = case.oracles[0].compute_scores(reply, "contrastive", beta=0.3)
        assert scores[range(STEPS), reply].isfinite().all()


class Recorder:
    def __init__(self):
        self.tokens, self.ends = [], 0

    def put(self, tokens):
        self.tokens += tokens.flatten().tolist()

    def end(self):
        self.ends += 1


@in_both_modes
@by_both_routes
def test_a_streamer_gets_the_prompt_and_the_steered_reply_once(mode, route):
    case, streamer = Case("qwen2_5_omni", mode), Recorder()
    case.generate(route, streamer=streamer)
    assert (streamer.tokens, streamer.ends) == (case.generate_expected().sequences[0].tolist(), 1)


@in_both_modes
@by_both_routes
def test_stop_strings(mode, route):
    case = Case("qwen2_5_omni", mode)
    tokenizer = case.tiny.tokenizer
    words = [tokenizer.decode(token) for token in get_reply(case.generate_expected(max_new_tokens=8))[1:-1]]
    stop = next(word for word in words if word.isascii() and word.isprintable())
    got, _ = case.assert_as_expected(route, stop_strings=[stop], tokenizer=tokenizer, max_new_tokens=8)
    assert len(got.scores) < 8


@in_both_modes
@by_both_routes
def test_a_row_that_has_ended_leaves_the_others_exact(mode, route):
    tiny = build("gemma4")
    case = Case(tiny, mode, [tiny.conversation(0), tiny.conversation(1)])
    end = get_reply(case.generate_expected())[1]
    got = case.generate(route, eos_token_id=end)
    assert got.sequences.tolist() == case.generate_expected(eos_token_id=end).sequences.tolist()
    assert got.sequences[0, -1] == tiny.tokenizer.pad_token_id
    assert_exact(got, case.oracles[1], mode, case.options, row=1)


@on_two_families
@in_both_modes
@pytest.mark.parametrize(
    "generate_kwargs", [{"repetition_penalty": 1.8}, {"no_repeat_ngram_size": 1}], ids=lambda h: [*h][0]
)
def test_penalties_act_on_the_steered_logits(family, mode, generate_kwargs):
    Case(family, mode, **({"beta": 0} if mode == "contrastive" else {})).assert_as_expected(
        "wrapper", **generate_kwargs
    )


@in_both_modes
def test_the_processor_never_turns_a_penalty_into_a_reward(mode):
    case = Case("gemma4", mode, **({"beta": 0, "alpha": 2.0} if mode == "contrastive" else {}))
    free = case.generate("processor", max_new_tokens=1).scores[0][0]
    penalised = case.generate("processor", max_new_tokens=1, repetition_penalty=2.0).scores[0][0]
    seen = torch.zeros_like(free, dtype=torch.bool)
    seen[case.inputs["input_ids"][0].tolist()] = True
    change = penalised - free
    change -= change[~seen].mean()
    assert change[~seen].abs().max() < 1e-3
    assert change[seen].max() < 1e-3 and change[seen].min() < -0.1


@in_both_modes
@by_both_routes
def test_bans_hold(mode, route):
    case = Case("gemma4", mode, **({"beta": 0} if mode == "contrastive" else {}))
    first, second = case.generate_expected().scores[0][0].topk(2).indices.tolist()
    got, _ = case.assert_as_expected(route, bad_words_ids=[[first]], suppress_tokens=[second])
    assert not {first, second} & set(get_reply(got))


@by_both_routes
@pytest.mark.parametrize("ban", ["bad_words_ids", "min_new_tokens", "prefix_allowed_tokens_fn"])
def test_a_ban_on_every_plausible_token_moves_the_mask_to_the_allowed_ones(route, ban):
    case = Case("gemma4", "contrastive", beta=1.0)
    best, second = case.oracles[0].compute_plain([0])[0].topk(2).indices.tolist()
    generate_kwargs = {
        "bad_words_ids": {"bad_words_ids": [[best]]},
        "min_new_tokens": {"min_new_tokens": 1, "eos_token_id": best},
        "prefix_allowed_tokens_fn": {"prefix_allowed_tokens_fn": lambda *_: [second, case.tiny.tokenizer.eos_token_id]},
    }[ban]
    scores = case.generate(route, max_new_tokens=2, **generate_kwargs).scores[0][0]
    assert scores.isfinite().nonzero().flatten().tolist() == [second]


@in_both_modes
@by_both_routes
def test_the_users_processors_come_after_steering(mode, route):
    def scale_scores(_, scores):
        return scores / 2 + torch.arange(scores.shape[-1]) % 3

    Case("gemma4", mode).assert_as_expected(route, logits_processor=[scale_scores])


def test_output_logits_are_finite_and_masked_scores_are_minus_infinity():
    case = Case("gemma4", "contrastive")
    output = case.generate("wrapper", output_logits=True)
    case.assert_exact(output)
    scores = torch.stack(output.scores)
    assert torch.stack(output.logits).isfinite().all()
    assert (scores == -torch.inf).any() and (scores.isfinite() | (scores == -torch.inf)).all()


@on_two_families
@in_both_modes
def test_hidden_states_and_the_cache_hold_only_the_users_rows(family, mode):
    case = Case(family, mode)
    got = case.generate("wrapper", output_hidden_states=True)
    case.assert_exact(got)
    plain = case.generate_plain(output_hidden_states=True)
    assert [[s.shape for s in step] for step in got.hidden_states] == [
        [s.shape for s in p] for p in plain.hidden_states
    ]
    torch.testing.assert_close(got.hidden_states[0], plain.hidden_states[0], atol=1e-3, rtol=0)
    actual, reference = ([getattr(layer.keys, "shape", None) for layer in out.cache.layers] for out in (got, plain))
    assert actual == reference


def test_settings_in_a_generation_config_are_honoured():
    case = Case("gemma4", "contrastive", beta=0)
    settings = hf.GenerationConfig(num_beams=2, repetition_penalty=1.5, pad_token_id=0, **SCORED)
    got = case.wrap().generate(**case.inputs, generation_config=settings)
    assert got.sequences.tolist() == case.generate_expected(num_beams=2, repetition_penalty=1.5).sequences.tolist()


def test_token_ids_can_be_the_first_argument():
    case = Case("gemma4", "contrastive")
    rest = {name: value for name, value in case.inputs.items() if name != "input_ids"}
    case.assert_exact(case.wrap().generate(case.inputs["input_ids"], **rest, **SCORED))


@on_two_families
@in_both_modes
@by_both_routes
def test_cache_off(family, mode, route):
    case = Case(family, mode)
    case.assert_exact(case.generate(route, use_cache=False))


@on_two_families
@in_both_modes
@by_both_routes
def test_static_cache(family, mode, route):
    case = Case(family, mode)
    case.assert_exact(case.generate(route, cache_implementation="static"))


@on_two_families
@in_three_modes
@pytest.mark.parametrize("follow_up", [(), (make_audio(1), make_evidence(1), make_image(1))], ids=["text", "new media"])
def test_a_cache_carried_into_the_next_turn(family, mode, follow_up):
    """The second prompt holds the first, and the cache holds the first prompt's states."""
    tiny = build(family)
    first = Case(tiny, mode)
    cache = first.generate("wrapper", max_new_tokens=1).cache
    second = Case(
        tiny,
        mode,
        [tiny.conversation() + make_assistant_turn("a dog") + make_user_turn(*follow_up, make_text("And this?"))],
    )
    assert cache.get_seq_length() == first.length
    second.assert_exact(second.generate("wrapper", cache=cache))


@on_two_families
@in_three_modes
def test_a_cache_carried_beside_the_processor(family, mode):
    """The plain model refuses media that its cache has read, so only the processor gets them."""
    tiny = build(family)
    cache = Case(tiny, mode).generate("processor", max_new_tokens=1).cache
    case = Case(
        tiny, mode, [tiny.conversation() + make_assistant_turn("a dog") + make_user_turn(make_text("And this?"))]
    )
    mitigate = omnisteer.BiasMitigationProcessor(
        tiny.model, case.inputs, mode, processor=tiny.processor, **case.options
    )
    tokens = {name: case.inputs[name] for name in ("input_ids", "attention_mask")}
    case.assert_exact(tiny.model.generate(**tokens, cache=cache, logits_processor=[mitigate], **SCORED))


@by_both_routes
def test_padding_is_found_without_an_attention_mask(route):
    tiny = build("gemma4")
    case = Case(tiny, "contrastive", [tiny.conversation(0), make_user_turn(make_audio(), QUESTION)])
    del case.inputs["attention_mask"]
    case.assert_exact(case.generate(route))


@by_both_routes
def test_an_assistant_model_drafts_and_the_reply_stays_steered(route):
    case = Case("gemma4", "contrastive")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    drafter = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=len(case.tiny.tokenizer), **sizes)).eval()
    got = case.generate(route, assistant_model=drafter if route == "wrapper" else build_uncached("gemma4").model)
    assert got.sequences.tolist() == case.generate_expected().sequences.tolist()


@on_two_families
@in_both_modes
def test_a_reply_continued_from_its_tokens_and_cache(family, mode):
    case = Case(family, mode)
    steered = case.wrap()
    start = steered.generate(**case.inputs, **SCORED)
    more = {"input_ids": start.sequences, "attention_mask": torch.ones_like(start.sequences)}
    rest = steered.generate(**more, cache=start.cache, **SCORED)
    expected = case.oracles[0].compute_scores(get_reply(start) + get_reply(rest), mode, **case.options)
    assert_same_distribution(torch.cat(start.scores + rest.scores), expected)


@on_two_families
@in_both_modes
@by_both_routes
def test_prompt_lookup(family, mode, route):
    """The question holds every token that the reply may start with, so that drafts are made and refused."""
    tiny = build(family)
    ordinary = (tiny.tokenizer.decode(token) for token in range(256, tiny.tokenizer.pad_token_id))
    case = Case(tiny, mode, [make_user_turn(make_image(), make_audio(), make_text("<|>".join(ordinary)), QUESTION)])
    got = case.generate(route, prompt_lookup_num_tokens=3, max_new_tokens=8)
    assert got.sequences.tolist() == case.generate_expected(max_new_tokens=8).sequences.tolist()
    case.assert_exact(got)


@in_both_modes
@by_both_routes
def test_a_one_token_prompt_is_not_taken_for_a_decode_step(mode, route):
    case = Case("qwen2_5_omni", mode)
    steered, inputs = case.wrap(), {"input_ids": torch.tensor([[300]]), "attention_mask": torch.tensor([[1]])}
    steered.generate(**case.inputs, max_new_tokens=2)
    if route == "wrapper":
        got = steered.generate(**inputs, **SCORED)
    else:
        got = generate(case.tiny, inputs, route, mode, case.options)
    assert_same_distribution(torch.stack(got.scores), torch.stack(case.tiny.model.generate(**inputs, **SCORED).scores))


def make_mixed_rows(tiny):
    """Every clip is as long as the others, since Phi-4's encoder attends to padding."""
    rows = [
        [make_image(1), make_audio(0), make_evidence(1)],
        [],
        [make_audio(3), make_image(2), make_image(0)],
        [make_evidence(2), make_image(3)],
        [make_audio(6), make_evidence(0)],
    ]
    if tiny.family == "phi4_multimodal":
        del rows[-1]  # An image anywhere in the batch changes how the plain model hears.
    return [make_user_turn(*(part for part in row if part["type"] in {"text", *tiny.kinds}), QUESTION) for row in rows]


@on_every_family
@pytest.mark.parametrize(("mode", "route"), [("msa", "wrapper"), ("contrastive", "wrapper"), ("mad", "processor")])
def test_each_row_of_a_mixed_padded_batch_equals_that_row_alone(family, mode, route):
    tiny = build(family)
    if mode == "mad" and not {"image", "audio"} <= tiny.kinds:
        mode = "contrastive"
    case = Case(tiny, mode, make_mixed_rows(tiny))
    case.assert_exact(case.generate(route))


@on_two_families
@in_both_modes
@by_both_routes
def test_a_mixed_batch_from_the_ordinary_processor(family, mode, route):
    tiny = build(family)
    case = Case(tiny, mode, [remove_evidence_marks(row) for row in make_mixed_rows(tiny)])
    case.inputs = tiny.encode(make_mixed_rows(tiny))
    case.assert_exact(case.generate(route))


@on_every_family
@in_both_modes
def test_forward_with_labels_scores_a_reply_under_steering(family, mode):
    tiny = build(family)
    oracle, options, reply = (
        Oracle(tiny, remove_evidence_marks(tiny.conversation())),
        get_mode_options(tiny, mode),
        [300, 17, 410, 99],
    )
    inputs = append_tokens(oracle.get_inputs(), reply)
    labels = torch.full_like(inputs["input_ids"], -100)
    labels[0, -len(reply) :] = torch.tensor(reply)
    output = omnisteer.wrap(tiny.model, mode, processor=tiny.processor, **options)(**inputs, labels=labels)
    expected = oracle.compute_logits(reply, mode, **options)
    assert output.logits.shape[:2] == labels.shape
    assert_same_distribution(output.logits[0, -len(reply) - 1 : -1], expected)
    loss = torch.nn.functional.cross_entropy(expected, torch.tensor(reply))
    torch.testing.assert_close(output.loss, loss, atol=1e-3, rtol=0)


@on_two_families
@in_both_modes
def test_forward_on_a_right_padded_batch(family, mode):
    tiny = build(family)
    rows, options = [remove_evidence_marks(row) for row in make_mixed_rows(tiny)], get_mode_options(tiny, mode)
    inputs = tiny.encode(rows, padding_side="right")
    logits = omnisteer.wrap(tiny.model, mode, processor=tiny.processor, **options)(**inputs).logits
    for row, length in enumerate(inputs["attention_mask"].sum(1)):
        assert_same_distribution(
            logits[row, length - 1], Oracle(tiny, rows[row]).compute_logits([0], mode, **options)[0]
        )


@in_both_modes
def test_a_decoding_loop_written_by_hand(mode):
    case = Case("gemma4", mode)
    steered, reply, steps = case.wrap(), [], []
    with torch.no_grad():
        output = steered(**case.inputs, use_cache=True)
        for _ in range(STEPS):
            steps.append(output.logits[0, -1])
            reply.append(int(steps[-1].argmax()))
            output = steered(input_ids=torch.tensor([reply[-1:]]), cache=output.cache, use_cache=True)
    assert_same_distribution(torch.stack(steps), case.oracles[0].compute_logits(reply, mode, **case.options))


@in_both_modes
@pytest.mark.parametrize("task", ["any-to-any", "image-text-to-text"])
def test_pipeline(mode, task):
    tiny = build("gemma4")
    conversation = make_user_turn(make_image(), *([make_audio()] if task == "any-to-any" else []), QUESTION)
    options = {"anchor": "audio" if task == "any-to-any" else "vision", "beta": 0}  # `record` runs before any mask.
    case = Case(tiny, mode, [conversation], **(options if mode == "contrastive" else {}))
    steps = []

    def record(_, scores):
        steps.append(scores[0])
        return scores

    pipe = hf.pipeline(task, model=case.wrap(), processor=tiny.processor)
    generate_kwargs = {"max_new_tokens": STEPS, "do_sample": False, "logits_processor": [record]}
    (result,) = pipe(text=conversation, return_full_text=False, generate_kwargs=generate_kwargs)
    expected = case.generate_expected()
    assert_same_distribution(torch.stack(steps), torch.cat(expected.scores))
    assert result["generated_text"].strip() == tiny.tokenizer.decode(get_reply(expected)).strip()


@pytest.mark.parametrize("family", TOP_CLASSES)
@in_both_modes
@by_both_routes
def test_qwens_thinker_is_steered_and_its_talker_still_speaks(family, mode, route):
    """The waveform is the one that the plain model speaks when it is made to say the steered reply."""
    tiny = build(family)
    # In transformers 5.27.1 Qwen2.5's talker refuses pixel_values, and Qwen3's fails on a prompt with audio.
    conversation = make_user_turn(make_image(), make_evidence(), QUESTION)
    case = Case(tiny, mode, [conversation], **({"anchor": "vision"} if mode == "contrastive" else {}))
    expected = case.generate_expected().sequences

    def generate_speech(model, **generate_kwargs):
        torch.manual_seed(0)
        lengths = {"thinker_max_new_tokens": STEPS, "talker_max_new_tokens": 6}
        return model.generate(**case.inputs, **lengths, talker_pixel_values=None, **generate_kwargs)

    if route == "wrapper":
        tokens, waveform = generate_speech(case.wrap())
    else:
        mitigate = omnisteer.BiasMitigationProcessor(
            tiny.model, case.inputs, mode, processor=tiny.processor, **case.options
        )
        tokens, waveform = generate_speech(tiny.model, logits_processor=[mitigate])
    assert tokens.tolist() == expected.tolist()
    _, dictated = generate_speech(
        tiny.model, thinker_prefix_allowed_tokens_fn=lambda _, generated: [int(expected[0, len(generated)])]
    )
    assert waveform.numel() > 10 and waveform.std() > 0
    torch.testing.assert_close(waveform, dictated, atol=1e-2 * float(dictated.abs().max()), rtol=0)


@pytest.mark.parametrize("family", TOP_CLASSES)
@in_both_modes
def test_qwens_top_class_in_text_mode(family, mode):
    case = Case(family, mode)
    generate_kwargs = {f"thinker_{name}": value for name, value in SCORED.items()}
    case.assert_exact(case.wrap().generate(**case.inputs, generation_mode="text", **generate_kwargs))


@on_two_families
@in_both_modes
@by_both_routes
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_errs_no_more_than_the_plain_models_rounding(family, mode, route, dtype):
    tiny = build_uncached(family)
    tiny.model.to(dtype)
    case = Case(tiny, mode, **({"beta": 0} if mode == "contrastive" else {}))
    case.inputs = case.inputs.to(dtype)
    got = case.generate(route, max_new_tokens=2)
    reply, single = get_reply(got), Oracle(build(family), tiny.conversation())
    expected = single.compute_logits(reply, mode, **case.options).log_softmax(-1)
    rounding = (case.oracles[0].compute_logits(reply, mode, **case.options).log_softmax(-1) - expected).abs().mean()
    steering = (single.compute_plain(reply).log_softmax(-1) - expected).abs().mean()
    assert (torch.cat(got.scores).log_softmax(-1) - expected).abs().mean() < 2 * rounding < steering / 2


@on_two_families
@in_both_modes
@by_both_routes
def test_device_map_with_offloading(family, mode, route, tmp_path):
    tiny = build(family)
    in_memory = {name: "cpu" for name, _ in tiny.model.named_children()}
    device_map = dict.fromkeys(in_memory, "disk")
    model = type(tiny.model).from_pretrained(
        tiny.save(tmp_path / "model"), device_map=device_map, offload_folder=tmp_path / "offload"
    )
    assert any(weight.is_meta for weight in model.parameters())
    case = Case(tiny, mode)
    case.assert_exact(generate(Tiny(family, model, tiny.processor), case.inputs, route, mode, case.options))


@on_two_families
@in_both_modes
@by_both_routes
def test_a_peft_adapter(family, mode, route):
    def build_peft_model():
        torch.manual_seed(0)
        layers = r".*language_model.*\.(q_proj|down_proj)"
        config = LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=layers, init_lora_weights=False)
        return get_peft_model(build_uncached(family).model, config).eval()

    processor = build(family).processor
    case = Case(Tiny(family, build_peft_model().merge_and_unload(), processor), mode)
    assert (case.generate_plain().scores[0] - Case(family, mode).generate_plain().scores[0]).abs().max() > 0.1
    case.assert_exact(generate(Tiny(family, build_peft_model(), processor), case.inputs, route, mode, case.options))


@in_both_modes
@pytest.mark.parametrize("compiled", ["wrapped model", "wrapped forward", "before wrapping"])
def test_torch_compile_still_steers(mode, compiled):
    case = Case(build_uncached("qwen2_audio"), mode)
    model, expected = case.tiny.model, case.oracles[0].compute_logits([0], mode, **case.options)[0]
    torch.compiler.reset()
    with torch.no_grad():
        if compiled == "before wrapping":
            model.forward = torch.compile(model.forward, backend="eager")
            model(**case.inputs)
        steered = case.wrap()
        if compiled == "wrapped model":
            steered = torch.compile(steered, backend="eager")
        elif compiled == "wrapped forward":
            steered.forward = torch.compile(steered.forward, backend="eager")
        assert_same_distribution(steered(**case.inputs).logits[0, -1], expected)
    case.oracles = [Oracle(build("qwen2_audio"), case.tiny.conversation())]
    case.assert_exact(steered.generate(**case.inputs, **SCORED | {"max_new_tokens": 2}))


@in_both_modes
@by_both_routes
def test_inference_mode(mode, route):
    with torch.inference_mode():
        case = Case(build_uncached("gemma4"), mode)
        case.assert_exact(case.generate(route))
