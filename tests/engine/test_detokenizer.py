"""Streamed text against the text that the tokens encode."""

from functools import cache
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from omnisteer.engine.detokenizer import ReplyStream
from omnisteer.engine.request import RequestOutput
from omnisteer.models.prompting.reply_format import ReplyFormat
from tests.tiny import build

END_TOKEN_ID = 10**6


@cache
def build_byte_fallback_tokenizer():
    """As in Gemma's and Llama's, one incomplete character garbles all the bytes beside it."""
    tokenizer = Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


TOKENIZERS = {"byte level": lambda: build("gemma4").tokenizer, "byte fallback": build_byte_fallback_tokenizer}


def stream_tokens(token_ids, stop=(), max_tokens=1000, tokenizer=None):
    """The deltas of the reasoning trace and of the answer, and the finish reason."""
    reply_format = ReplyFormat(None)
    reply_format.tokenizer = tokenizer or build_byte_fallback_tokenizer()
    request = SimpleNamespace(row=0, prompts=SimpleNamespace(present=[frozenset()], get_token_ids=lambda _: [[]]))
    stream, output = ReplyStream(SimpleNamespace(reply_format=reply_format), request, stop), RequestOutput(request)
    deltas = []
    for count, token_id in enumerate(token_ids, 1):
        output.token_ids.append(token_id)
        output.finish_reason = "stop" if token_id == END_TOKEN_ID else "length" if count == max_tokens else None
        deltas.append(stream.update(output))
        if stream.finish_reason:
            break
    return *map(list, zip(*deltas, strict=True)), stream.finish_reason


@pytest.mark.parametrize("tokenizer_name", TOKENIZERS)
@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    text=st.text("ab <é猫🐈\n", max_size=12),
    stop=st.text("abé猫", min_size=1, max_size=3),
    reasoning=st.none() | st.text("ab </é\n", max_size=8),
    markers=st.sampled_from([("<think>", "</think>"), ("<|channel>thought\n", "<channel|>")]),
)
def test_deltas_join_to_trace_and_answer_before_stop(tokenizer_name, text, stop, reasoning, markers):
    tokenizer = TOKENIZERS[tokenizer_name]()
    trace = "" if reasoning is None else reasoning.join(markers)
    token_ids = [one for part in (trace, text) for one in tokenizer.encode(part, add_special_tokens=False)]
    reasoning_deltas, deltas, reason = stream_tokens([*token_ids, END_TOKEN_ID], [stop], tokenizer=tokenizer)
    assert "".join(reasoning_deltas) == (reasoning or "").strip()
    assert ("".join(deltas), reason) == ((text.lstrip() if trace else text).partition(stop)[0], "stop")


def test_character_is_sent_once_complete():
    assert stream_tokens("é猫a".encode())[1:] == (["", "é", "", "", "猫", "a"], None)


def test_buffered_text_is_sent_at_token_limit():
    assert stream_tokens(b"aEN", ["END"], max_tokens=3)[1:] == (["a", "", "EN"], "length")


def test_truncated_character_does_not_garble_others():
    assert "".join(stream_tokens("é猫".encode(), max_tokens=4)[1]).rstrip("\ufffd") == "é"


def test_unfinished_trace_is_streamed_and_gives_no_answer():
    reasoning_deltas, deltas, reason = stream_tokens(b"<think>ab", max_tokens=9)
    assert (reasoning_deltas[-2:], "".join(deltas), reason) == (["a", "b"], "", "length")
