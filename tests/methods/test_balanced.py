"""The decisions of `balanced` on scripted answers, and its replies on a model whose bias is known."""

import itertools

import pytest

import omnisteer
from omnisteer.methods import MODALITIES, Branch, Plain, RequestContext, make_method
from tests.bench.planted import ANIMALS, build_planted_model, write_animal_audio, write_animal_image
from tests.methods.scripted import PRIOR, build_result
from tests.oracle import ROUTES, assert_same_distribution
from tests.tiny import build, make_audio, make_image, make_text, make_user_turn

DOG, CAT, COW = {"dog": 0.9}, {"cat": 0.9}, {"cow": 0.9}
DIFFUSE_DOG = {"dog": 0.3, "filler0": 0.29, "filler1": 0.29}


def run_decision(focus=None, reply=("cat",), full=CAT, prior=PRIOR, options=None, **answers):
    """Returns the followed modalities, which are empty for a plain reply, and the queries that ran."""
    method, present, results = make_method("balanced", **options or {}), frozenset(answers), {}
    context = RequestContext(present, frozenset(focus or present), results)
    steps = {frozenset(): prior, present: full} | {frozenset({name}): step for name, step in answers.items()}
    while (specialized := method.specialize(context)) is not method:
        method = specialized
        for query in method.queries(present):
            scripted = [steps[query.branch.keep]] if query.branch.ask else [{word: 0.9} for word in reply]
            results[query] = build_result(*scripted)
    followed = {name for branch in method.branches(present) for name in branch.keep}
    assert isinstance(method, Plain) == (not followed)
    return followed, list(results)


@pytest.mark.parametrize(
    ("changes", "is_overridden"),
    [
        ({}, True),
        ({"full": DOG}, True),
        ({"text": {"filler0": 0.2}}, True),
        ({"vision": DIFFUSE_DOG}, True),
        ({"vision": {"dog": 0.3, "cow": 0.1, "cat": 0.05}}, False),
        ({"text": {"Oslo": 0.9}, "full": {"Oslo": 0.9}, "reply": ["Oslo"]}, False),
        ({"vision": {"dog": 0.15}}, False),
        ({"vision": {"dog": 0.9, "cow": 0.05, "cat": 0.03}, "options": {"threshold": 0.95}}, False),
        ({"reply": ["dog"]}, False),
        ({"reply": ["cat", "dog"]}, False),
        ({"reply": ["filler0"]}, False),
    ],
    ids=[
        "false caption",
        "only the open reply follows the caption",
        "only the full prompt gives the wrong answer",
        "diffuse answer that rules the caption out",
        "diffuse answer that allows the caption",
        "caption adds a fact",
        "guess",
        "high threshold",
        "correct reply",
        "reply reports both",
        "reply reports neither",
    ],
)
def test_focus_override(changes, is_overridden):
    followed, _ = run_decision({"vision"}, **{"vision": DOG, "text": CAT} | changes)
    assert followed == ({"vision"} if is_overridden else set())


@pytest.mark.parametrize("probability", [0.7, 0.999, 1.0])
@pytest.mark.parametrize(("correct", "false"), [("A", "B"), ("B", "A"), ("dog", "cat")])
def test_words_and_option_letters_are_overridden_at_any_confidence(correct, false, probability):
    answers = {"vision": {correct: probability}, "text": {false: probability}, "full": {false: probability}}
    options = {"prior": PRIOR | {"A": 0.2, "B": 0.05}, **answers}
    assert run_decision({"vision"}, reply=[false], **options)[0] == {"vision"}
    assert not run_decision({"vision"}, reply=[correct], **options)[0]


def test_queries_stop_at_the_first_stage_that_rules_out_an_override():
    assert run_decision(vision=DOG, text=CAT) == (set(), [])
    _, queries = run_decision({"vision"}, vision={"dog": 0.15}, text=CAT)
    assert [query.branch.keep for query in queries] == [set(), {"vision"}]
    _, queries = run_decision(vision=DOG, audio=COW, text={"cat": 0.15})
    assert [query.branch.keep for query in queries] == [set(), {"text"}]
    _, queries = run_decision({"vision"}, vision=DOG, text=DOG, full=DOG)
    assert all(query.branch.ask for query in queries)


@pytest.mark.parametrize("modalities", list(itertools.permutations(MODALITIES)))
def test_three_way_conflict_follows_the_least_likely_answer_in_any_modality(modalities):
    answers = dict(zip(modalities, [{"pug": 0.9}, CAT, COW], strict=True))
    assert run_decision(**answers)[0] == {modalities[0]}


@pytest.mark.parametrize(
    "changes",
    [{"audio": CAT}, {"audio": {"cow": 0.3}}, {"audio": {"Oslo": 0.9}}, {"reply": ["cat"] * 48}],
    ids=["two agree", "indecisive input", "off-topic input", "truncated preview"],
)
def test_unclear_three_way_conflict_is_plain(changes):
    assert not run_decision(**{"vision": {"pug": 0.9}, "audio": COW, "text": CAT} | changes)[0]


def test_single_input_and_zero_alpha_are_plain():
    assert [make_method("balanced").applies(frozenset(MODALITIES[:count])) for count in (1, 2)] == [False, True]
    assert not make_method("balanced", alpha=0).applies(frozenset(MODALITIES))


def test_focus_of_two_inputs_is_followed_as_one_branch():
    context = RequestContext(frozenset(MODALITIES), frozenset({"vision", "audio"}), {})
    method = make_method("balanced", threshold=0).specialize(context)
    assert method.branches(context.present) == (Branch(context.focus),)


@pytest.fixture(scope="module")
def biased_model():
    """Follows the audio, which comes after the image."""
    return build_planted_model("image", "audio", last_wins=True)


def build_media(directory, seen, heard):
    return {"type": "image", "image": write_animal_image(directory, seen)}, {
        "type": "audio",
        "audio": write_animal_audio(directory, heard),
    }


@pytest.mark.parametrize("route", ROUTES)
def test_batch_overrides_only_the_row_whose_focus_is_contradicted(biased_model, tmp_path, route):
    model, processor = biased_model
    image, audio = build_media(tmp_path, "dog", "cat")
    conversation, focus = make_user_turn(image, audio, make_text("Which?")), ["audio", "vision", "all"]
    inputs = omnisteer.prepare(processor, [conversation] * 3)
    options = {"processor": processor, "beta": 0}
    scored = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_scores": True}
    if route == "wrapper":
        output = omnisteer.wrap(model, "balanced", **options).generate(**inputs, focus=focus, **scored)
    else:
        mitigate = omnisteer.BiasMitigationProcessor(model, inputs, "balanced", focus=focus, **options)
        output = model.generate(**inputs, logits_processor=[mitigate], **scored)
    assert processor.batch_decode(output.sequences[:, -1:]) == ["cat", "dog", "cat"]
    expected_inputs = omnisteer.prepare(
        processor, [conversation, make_user_turn(image, make_text("Which?")), conversation]
    )
    assert_same_distribution(output.scores[0], model.generate(**expected_inputs, **scored).scores[0])


def test_three_way_conflict_is_decided_by_the_answers_and_not_by_their_modalities(tmp_path):
    model, processor = build_planted_model("image", "audio", "text", last_wins=True)
    steered = omnisteer.wrap(model, "balanced", processor=processor, focus="all")
    for seen, heard, read in itertools.permutations(ANIMALS):
        conversation = make_user_turn(
            *build_media(tmp_path, seen, heard), make_text(f"A {read}.") | {"evidence": True}, make_text("Which?")
        )
        inputs = omnisteer.prepare(processor, conversation)
        replies = [processor.decode(one.generate(**inputs, max_new_tokens=1)[0, -1:]) for one in (model, steered)]
        assert replies == [read, "cow"]  # "cow" is the least likely label without evidence.


def test_balanced_is_the_default_and_infer_focus_shows_its_focus():
    tiny = build("gemma4")
    steered = omnisteer.wrap(tiny.model, processor=tiny.processor)
    inputs = omnisteer.prepare(
        tiny.processor, make_user_turn(make_image(), make_audio(), make_text("Was ist zu hören?"))
    )
    (trace,) = steered.generate(**inputs, max_new_tokens=1, output_steering=True).steering
    assert trace.mode == "balanced" and trace.focus == omnisteer.infer_focus(steered, "Was ist zu hören?") == {"audio"}
    assert omnisteer.infer_focus(steered, "Which animal is it?") == {"vision", "audio", "text"}
    assert omnisteer.infer_focus(omnisteer.wrap(steered, focus="image"), "Was ist zu hören?") == {"vision"}
