"""Remote-code models, which build embeddings themselves and end in `llm.generate(inputs_embeds=...)`."""

import pytest
import torch
import transformers as hf

import omnisteer
from omnisteer.errors import OmnisteerError
from tests.oracle import SCORED, STEPS, Oracle, assert_exact, assert_same_distribution, get_mode_options, get_reply
from tests.tiny import HIDDEN, Tiny

MODES = {
    "msa": ("msa", {}),
    "anchored on audio": ("contrastive", {}),
    "anchored on vision": ("contrastive", {"anchor": "vision"}),
    "anchored on text": ("contrastive", {"anchor": "text"}),
    "aad": ("aad", {}),
}
in_each_mode = pytest.mark.parametrize(("mode", "options"), MODES.values(), ids=MODES)


class RemoteConfig(hf.PreTrainedConfig):
    model_type = "remote_omni"


class RemoteModel(hf.PreTrainedModel):
    """Takes rows of parts. Its `generate` is its own, and its `chat` drops `logits_processor`, as MiniCPM-o's does."""

    config: RemoteConfig

    def __init__(self, config):
        super().__init__(config)
        sizes = {"hidden_size": HIDDEN, "intermediate_size": 64, "num_hidden_layers": 2, "initializer_range": 0.2}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        self.llm = hf.Qwen2ForCausalLM(hf.Qwen2Config(vocab_size=200, pad_token_id=0, **sizes, **heads))
        self.encoders = torch.nn.ModuleDict({kind: torch.nn.Linear(8, HIDDEN) for kind in ("image", "audio")})

    def embed(self, rows):
        def embed_part(part):
            kind = part["type"]
            return (self.llm.get_input_embeddings() if kind == "text" else self.encoders[kind])(part[kind])

        embedded = [torch.cat([embed_part(part) for part in row]) for row in rows]
        masks = [torch.ones(len(row), dtype=torch.long) for row in embedded]
        padded = (torch.nn.utils.rnn.pad_sequence(x, batch_first=True, padding_side="left") for x in (embedded, masks))
        return dict(zip(("inputs_embeds", "attention_mask"), padded, strict=True))

    @torch.no_grad()
    def generate(self, rows, **generate_kwargs):
        return self.llm.generate(**self.embed(rows), **generate_kwargs)

    def chat(self, row, num_beams=3, **_):
        return self.generate([row], num_beams=num_beams, max_new_tokens=STEPS)[0].tolist()


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return RemoteModel(RemoteConfig()).eval()


def make_parts(layout, seed=0):
    """A letter a part: question, image, audio or evidence."""
    random = torch.Generator().manual_seed(seed)

    def make_part(letter, length):
        if letter in "qe":
            return {
                "type": "text",
                "text": torch.randint(1, 200, (length,), generator=random),
                "evidence": letter == "e",
            }
        kind = {"i": "image", "a": "audio"}[letter]
        return {"type": kind, kind: torch.randn(length, 8, generator=random)}

    return [make_part(letter, 3 + index) for index, letter in enumerate(layout)]


def compute_spans(rows):
    lengths = [[len(part[part["type"]]) for part in row] for row in rows]
    batch = []
    for row, sizes in zip(rows, lengths, strict=True):
        start, spans = max(map(sum, lengths)) - sum(sizes), {}
        for part, size in zip(row, sizes, strict=True):
            if part["type"] != "text" or part["evidence"]:
                spans.setdefault(part["type"].replace("image", "vision"), []).append((start, start + size))
            start += size
        batch.append(spans)
    return batch


class RemoteOracle(Oracle):
    def __init__(self, model, row):
        super().__init__(Tiny("remote", model, None), [{"role": "user", "content": row}])

    def _encode(self, conversation):
        return conversation[0]["content"]

    @torch.no_grad()
    def _run(self, row, reply):
        generated = {"type": "text", "text": torch.tensor(reply[:-1], dtype=torch.long)}
        return self.model.llm(**self.model.embed([[*row, generated]])).logits[0, -len(reply) :]


def build_mode_options(model, mode, options):
    return get_mode_options(Tiny("remote", model, None), mode) if mode == "msa" else options


ROWS = [make_parts("qiaeq"), make_parts("qaiqiq", 1), make_parts("q", 2), make_parts("eaq", 3)]


@in_each_mode
def test_the_wrapper_is_exact_on_a_padded_batch(model, mode, options):
    options = build_mode_options(model, mode, options)
    steered = omnisteer.wrap(model, mode=mode, **options)
    assert isinstance(steered, RemoteModel)
    with omnisteer.evidence_spans(compute_spans(ROWS)):
        output = steered.generate(ROWS, output_logits=True, **SCORED)
    for index, row in enumerate(ROWS):
        assert_exact(output, RemoteOracle(model, row), mode, options, index)


@pytest.mark.parametrize(("focus", "keep"), [(None, {"vision", "audio", "text"}), ("audio", {"audio"})])
def test_balanced_follows_an_explicit_focus_and_is_otherwise_plain(model, focus, keep):
    with omnisteer.evidence_spans(compute_spans(ROWS[:1])):
        output = omnisteer.wrap(model, "balanced", beta=0, focus=focus).generate(ROWS[:1], **SCORED)
    assert_same_distribution(
        torch.cat(output.scores), RemoteOracle(model, ROWS[0]).compute_plain(get_reply(output), keep)
    )


@in_each_mode
def test_the_processor_is_exact_on_a_padded_batch(model, mode, options):
    options = build_mode_options(model, mode, options)
    with torch.no_grad(), omnisteer.evidence_spans(compute_spans(ROWS)):
        mitigate = omnisteer.BiasMitigationProcessor(model.llm, model.embed(ROWS), mode=mode, **options)
    output = model.generate(ROWS, logits_processor=[mitigate], **SCORED)
    for index, row in enumerate(ROWS):
        assert_exact(output, RemoteOracle(model, row), mode, options, index)


def test_a_chat_method_with_beams_is_steered(model):
    row, oracle = ROWS[0], RemoteOracle(model, ROWS[0])

    def compute_oracle_logits(replies, _):
        return torch.stack(
            [oracle.compute_logits([*reply, 0], "contrastive")[-1] for reply in replies.tolist()]
        ).log_softmax(-1)

    expected = model.generate([row], num_beams=3, max_new_tokens=STEPS, logits_processor=[compute_oracle_logits])[
        0
    ].tolist()
    with omnisteer.evidence_spans(compute_spans([row])):
        assert omnisteer.wrap(model, mode="contrastive", beta=0).chat(row) == expected != model.chat(row)


def test_spans_do_not_steer_the_original(model):
    before = model.generate(ROWS, **SCORED).scores
    steered = omnisteer.wrap(model, mode="contrastive")
    with omnisteer.evidence_spans(compute_spans(ROWS)):
        steered.generate(ROWS, **SCORED)
        assert torch.equal(torch.stack(model.generate(ROWS, **SCORED).scores), torch.stack(before))


def test_a_row_with_empty_spans_is_decoded_plainly(model):
    with omnisteer.evidence_spans([{}]):
        got = omnisteer.wrap(model, mode="contrastive").generate(ROWS[:1], **SCORED)
    assert_same_distribution(torch.stack(got.scores), torch.stack(model.generate(ROWS[:1], **SCORED).scores))


@pytest.mark.parametrize("mode", ["msa", "contrastive"])
def test_embeddings_without_spans_are_refused(model, mode):
    steered = omnisteer.wrap(model, mode=mode, **build_mode_options(model, mode, {}))
    with omnisteer.evidence_spans(compute_spans(ROWS)):
        steered.generate(ROWS, max_new_tokens=1)
    with pytest.raises(OmnisteerError, match="evidence_spans"):
        steered.generate(ROWS, max_new_tokens=1)


@pytest.mark.parametrize(
    ("spans", "cause"),
    [
        ([{"audio": [(3, 99)]}], "99"),
        ([{"audio": [(7, 3)]}], "7"),
        ([{"audio": [(-2, 3)]}], "-2"),
        ([{"smell": [(3, 7)]}], "smell"),
        ([{"audio": [(3, 8)], "vision": [(5, 9)]}], "overlap"),
        ([{"audio": [(3, 7)]}, {}], "row"),
    ],
)
def test_bad_spans_are_refused(model, spans, cause):
    steered = omnisteer.wrap(model, mode="contrastive")
    with pytest.raises(OmnisteerError, match=cause), omnisteer.evidence_spans(spans):
        steered.generate(ROWS[:1], max_new_tokens=1)
