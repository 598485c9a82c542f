"""The oracle is the model's own `generate`, on conversations that really lack the part."""

import io
import json

import pytest
import torch
from rich.console import Console

import omnisteer
from omnisteer.diagnostics.explain import Explanation, Token, _split_token_texts, explain
from omnisteer.errors import OmnisteerError
from tests.tiny import QUESTION, build, build_subspaces, make_audio, make_evidence, make_image, make_user_turn

PARTS = {"vision": make_image(), "audio": make_audio(), "text": make_evidence()}
STEPS = 4


def generate(tiny, model, modalities, forced=None):
    """The reply's tokens, and the log-probabilities at each step."""
    inputs = omnisteer.prepare(tiny.processor, make_user_turn(*(PARTS[name] for name in modalities), QUESTION))
    start = inputs["input_ids"].shape[1]

    def override_scores(ids, scores):
        return torch.full_like(scores, -1e9).index_fill(1, torch.tensor([forced[ids.shape[1] - start]]), 0)

    output = model.generate(
        **inputs,
        max_new_tokens=STEPS,
        do_sample=False,
        output_logits=True,
        output_scores=True,
        return_dict_in_generate=True,
        logits_processor=[override_scores] if forced else None,
    )
    return output.sequences[0, start:].tolist(), torch.cat(output.logits if forced else output.scores).log_softmax(-1)


@pytest.mark.parametrize("mode", ["plain", "contrastive", "msa", "mad"])
@pytest.mark.parametrize("family", ["qwen2_5_omni", "gemma4"])
def test_explanation_matches_generate(family, mode):
    tiny = build(family)
    options = {"msa": {"subspaces": build_subspaces()}, "contrastive": {"alpha": 2}}.get(mode, {})
    model = tiny.model if mode == "plain" else omnisteer.wrap(tiny.model, mode, processor=tiny.processor, **options)
    explanation = explain(model, tiny.processor, make_user_turn(*PARTS.values(), QUESTION), max_new_tokens=STEPS)

    def decode_reply(ids):
        return tiny.tokenizer.decode(ids, skip_special_tokens=True).strip()

    reply, steered = generate(tiny, model, PARTS)
    assert (explanation.mode, explanation.reply) == (mode, decode_reply(reply))
    assert explanation.plain_reply == decode_reply(generate(tiny, tiny.model, PARTS)[0])
    assert [each for token in explanation.tokens for each in token.ids] == reply

    def aggregate_by_token(steps):
        return [
            span.sum().item() for span in steps[range(STEPS), reply].split([len(t.ids) for t in explanation.tokens])
        ]

    full = generate(tiny, tiny.model, PARTS, forced=reply)[1]
    changed_count = (full.argmax(-1) != torch.tensor(reply)).sum().item()
    assert (explanation.steering.applied, explanation.steering.changed_token_count) == (mode != "plain", changed_count)
    for rendered in (str(explanation), explanation._repr_html_()):
        assert (f"{mode}, applied; changed tokens: {changed_count}" in rendered) == (mode != "plain")
    assert [token.log_probability for token in explanation.tokens] == pytest.approx(
        aggregate_by_token(steered), abs=1e-3
    )
    assert [token.steering for token in explanation.tokens] == pytest.approx(
        aggregate_by_token(steered - full), abs=1e-3
    )
    for modality in PARTS:
        expected = aggregate_by_token(
            full - generate(tiny, tiny.model, [m for m in PARTS if m != modality], forced=reply)[1]
        )
        assert [token.effects[modality] for token in explanation.tokens] == pytest.approx(expected, abs=1e-3)
        assert max(map(abs, expected)) > 0.01

    alone = {modality: generate(tiny, tiny.model, [modality]) for modality in PARTS}
    assert explanation.alone == {modality: decode_reply(ids) for modality, (ids, _) in alone.items()}
    inputs = omnisteer.prepare(tiny.processor, make_user_turn(*PARTS.values(), QUESTION))
    (conflict,) = omnisteer.BiasMitigationProcessor(tiny.model, inputs, "plain", processor=tiny.processor).conflicts
    assert explanation.conflict == pytest.approx(conflict.score, abs=1e-4)


def test_one_input_cannot_conflict():
    tiny = build("gemma4")
    explanation = explain(tiny.model, tiny.processor, make_user_turn(make_audio(), QUESTION), max_new_tokens=2)
    assert explanation.alone == {"audio": explanation.reply} and explanation.conflict is None
    assert "not checked" in str(explanation) and "not checked" in explanation._repr_html_()
    assert json.loads(json.dumps(explanation.to_dict()))["effects"].keys() == {"audio"}


@pytest.mark.parametrize(
    ("conversation", "options", "message"),
    [
        (make_user_turn(QUESTION), {}, "no evidence"),
        ([make_user_turn(make_image(), QUESTION)] * 2, {}, "one conversation"),
        ("What is it?", {}, "one conversation"),
        (make_user_turn(make_image(), QUESTION), {"max_new_tokens": 0}, "1 or more"),
    ],
)
def test_bad_input_is_refused(conversation, options, message):
    tiny = build("gemma4")
    with pytest.raises(OmnisteerError, match=message):
        explain(tiny.model, tiny.processor, conversation, **options)


def test_tokens_that_share_a_character_are_shown_together():
    class Bytes:
        def decode(self, ids, **_):
            return bytes(ids).decode(errors="replace").removeprefix(" ")

    spans = list(_split_token_texts(Bytes(), list("a 猫🐶".encode())))
    assert [(text, span.stop) for text, span in spans] == [("a", 1), (" ", 2), ("猫", 5), ("🐶", 9)]


def test_hostile_text_stays_text():
    bad = "<script>x</script> [red]y[/] :dog: \x1b[2J"
    explanation = Explanation("msa", bad, bad, {"audio": bad}, (Token(bad, (1,), -0.5, {"audio": -1.25}, 0.75),), None)
    console = Console(file=io.StringIO(), width=120)
    console.print(explanation)
    for rendered in (str(explanation), console.file.getvalue()):
        assert (
            rendered.count("<script>x</script> [red]y[/] :dog: \\x1b[2J") == 4
            and "-1.25" in rendered
            and "+0.75" in rendered
        )
    page = explanation._repr_html_()
    assert page.count("&lt;script&gt;x&lt;/script&gt; [red]y[/] :dog: \\x1b[2J") == 4 and "-1.25" in page
