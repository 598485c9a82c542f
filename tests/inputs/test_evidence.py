"""Text evidence survives the handling of inputs or is passed as data, and stale inputs are rejected."""

import io
import warnings

import pytest
import torch
import transformers as hf
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate

import omnisteer
from tests.oracle import (
    ROUTES,
    SCORED,
    STEPS,
    Oracle,
    assert_exact,
    assert_same_distribution,
    generate,
    remove_evidence_marks,
)
from tests.tiny import (
    FAMILIES,
    QUESTION,
    build,
    make_assistant_turn,
    make_audio,
    make_evidence,
    make_image,
    make_text,
    make_user_turn,
)

OPTIONS = {"anchor": "text", "beta": 0}
CONVERSATION = make_user_turn(make_evidence(), QUESTION)


def save_and_load(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


OPERATIONS = {
    "row and column slices": lambda x: x[0:1, :],
    "ellipsis": lambda x: x[..., :],
    "index and unsqueeze": lambda x: x[0].unsqueeze(0),
    "squeeze and None": lambda x: x.squeeze(0)[None],
    "list index": lambda x: x[[0]],
    "boolean index": lambda x: x[torch.tensor([True])],
    "collate": lambda x: default_collate([x[0]]),
    "DataLoader": lambda x: next(iter(DataLoader(list(x)))),
    "stack": lambda x: torch.stack(x.unbind()),
    "vstack": lambda x: torch.vstack([x]),
    "pad_sequence": lambda x: pad_sequence([x[0]], batch_first=True),
    "left padding": lambda x: pad(x, (3, 0)),
    "split": lambda x: x.split(1)[0],
    "chunk": lambda x: x.chunk(1)[0],
    "reshape": lambda x: x.flatten().reshape(1, -1),
    "expand": lambda x: x.expand(1, -1),
    "index_select": lambda x: x.index_select(0, torch.tensor([0])),
    "transpose": lambda x: x.T.T,
    "data": lambda x: x.data,
    "int32": lambda x: x.int().long(),
    "arithmetic": lambda x: x + 0,
    "as_tensor": lambda x: torch.as_tensor(x, device="cpu"),
    "where": lambda x: torch.where(x >= 0, x, 0),
    "save and load": save_and_load,
}


@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_evidence_survives_tensor_operations(operation):
    tiny = build("qwen2_5_omni")
    inputs = {name: operation(value) for name, value in omnisteer.prepare(tiny.processor, CONVERSATION).items()}
    steered = omnisteer.wrap(tiny.model, "contrastive", processor=tiny.processor, **OPTIONS)
    assert steered.generate(**inputs, max_new_tokens=1, output_steering=True).steering[0].modalities == {"text"}


def test_a_saved_batch_feature_loads_with_its_evidence():
    tiny = build("gemma4")
    inputs = save_and_load(omnisteer.prepare(tiny.processor, tiny.conversation()))
    output = generate(tiny, inputs, "wrapper", "contrastive", {})
    assert_exact(output, Oracle(tiny, tiny.conversation()), "contrastive", {})


@pytest.mark.parametrize("order", [[0, 1, 2], [2, 0, 1]])
def test_rows_with_and_without_evidence_can_be_concatenated_and_reordered(order):
    tiny, conversations = (
        build("qwen2_5_omni"),
        [CONVERSATION, remove_evidence_marks(CONVERSATION), make_user_turn(QUESTION)],
    )
    rows = [omnisteer.prepare(tiny.processor, conversation) for conversation in conversations]
    length, fillers = rows[0]["input_ids"].shape[1], {"input_ids": tiny.tokenizer.pad_token_id, "attention_mask": 0}
    inputs = {
        name: torch.cat([pad(row[name], (length - row[name].shape[1], 0), value=filler) for row in rows])[order]
        for name, filler in fillers.items()
    }
    steered = omnisteer.wrap(tiny.model, "contrastive", processor=tiny.processor, **OPTIONS)
    traces = steered.generate(**inputs, max_new_tokens=1, output_steering=True).steering
    assert [trace.applied for trace in traces] == [index == 0 for index in order]
    with pytest.raises(omnisteer.OmnisteerError, match="several rows"):
        steered.generate(**{name: value.flip(0) for name, value in inputs.items()}, max_new_tokens=1)


def test_truncated_ids_are_rejected():
    tiny = build("qwen2_5_omni")
    inputs = {name: value[:, 2:] for name, value in omnisteer.prepare(tiny.processor, CONVERSATION).items()}
    with pytest.raises(omnisteer.OmnisteerError, match="evidence="):
        generate(tiny, inputs, "wrapper", "contrastive", OPTIONS)


@pytest.mark.parametrize("family", FAMILIES)
def test_evidence_as_data_removes_what_prepare_removes(family):
    tiny = build(family)
    part = make_image() if "image" in tiny.kinds else make_audio()
    steered = omnisteer.wrap(
        tiny.model, "contrastive", processor=tiny.processor, anchor=("vision", "audio")[part["type"] == "audio"]
    )
    for conversation in (
        make_user_turn(make_evidence(1), part, QUESTION),
        make_user_turn(part, make_evidence(0), make_text("Well?"))
        + make_assistant_turn("No.")
        + make_user_turn(QUESTION, make_evidence(2)),
    ):
        texts = [part["text"] for turn in conversation for part in turn["content"] if "evidence" in part]
        expected = steered.generate(**omnisteer.prepare(tiny.processor, conversation), **SCORED)
        actual = steered.generate(**tiny.encode(conversation), evidence=[texts], **SCORED)
        assert_same_distribution(torch.cat(actual.scores), torch.cat(expected.scores))


@pytest.mark.parametrize("route", ROUTES)
def test_a_list_gives_each_row_its_evidence(route):
    tiny = build("gemma4")
    conversations = [tiny.conversation(0), remove_evidence_marks(tiny.conversation(1))]
    inputs, option = tiny.encode(conversations), {"evidence": [make_evidence(0)["text"], None]}
    output = generate(
        tiny,
        inputs,
        route,
        "contrastive",
        option if route == "processor" else {},
        **option if route == "wrapper" else {},
    )
    for row, conversation in enumerate(conversations):
        assert_exact(output, Oracle(tiny, conversation), "contrastive", {}, row)


def test_evidence_passes_through_pipeline():
    tiny = build("gemma4")
    steered = omnisteer.wrap(tiny.model, "contrastive", processor=tiny.processor)
    settings = {"max_new_tokens": STEPS, "do_sample": False}
    expected = steered.generate(**omnisteer.prepare(tiny.processor, tiny.conversation()), **settings)[0, -STEPS:]
    pipe = hf.pipeline("any-to-any", model=steered, processor=tiny.processor)
    settings["evidence"] = make_evidence()["text"]
    (result,) = pipe(text=tiny.conversation(), return_full_text=False, generate_kwargs=settings)
    assert result["generated_text"].strip() == tiny.tokenizer.decode(expected).strip()


@pytest.mark.parametrize(
    ("value", "message"), [("a zebra", "0 times"), ("is", "[2-9] times"), (["a", "b"], "1 rows"), ([3], "not 3")]
)
def test_bad_evidence_is_rejected(value, message):
    tiny = build("gemma4")
    with pytest.raises(omnisteer.OmnisteerError, match=message):
        generate(tiny, tiny.encode(tiny.conversation()), "wrapper", "contrastive", {}, evidence=value)


def test_a_call_that_steers_no_row_warns_once():
    tiny = build("gemma4")
    steered = omnisteer.wrap(tiny.model, "contrastive", processor=tiny.processor, **OPTIONS)
    with warnings.catch_warnings(record=True, action="always") as caught:
        steered.generate(**tiny.encode(CONVERSATION), evidence=make_evidence()["text"], max_new_tokens=1)
        assert not caught
        for _ in range(2):
            steered.generate(**tiny.encode(CONVERSATION), max_new_tokens=1)
    assert ["evidence=" in str(warning.message) for warning in caught] == [True]


@pytest.mark.parametrize(
    "other", [(make_image(6), make_audio(0)), (make_image(0), make_audio(6))], ids=["image", "audio"]
)
@pytest.mark.parametrize("family", ["qwen2_5_omni", "gemma4"])
def test_a_logits_processor_rejects_other_media_with_the_same_token_ids(family, other):
    tiny = build(family)
    inputs, other_inputs = (
        tiny.encode(make_user_turn(make_image(0), make_audio(0), QUESTION)),
        tiny.encode(make_user_turn(*other, QUESTION)),
    )
    assert inputs["input_ids"].equal(other_inputs["input_ids"])
    mitigate = omnisteer.BiasMitigationProcessor(tiny.model, inputs, "contrastive", processor=tiny.processor)
    tiny.model.generate(
        **{name: value.clone() for name, value in inputs.items()}, logits_processor=[mitigate], **SCORED
    )
    with pytest.raises(omnisteer.OmnisteerError, match="other inputs"):
        tiny.model.generate(**other_inputs, logits_processor=[mitigate], **SCORED)
