"""The wordings are model-written and model-labelled. These tests download the router's encoder."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers import AutoModel

from benchmarks.router import read_wordings
from omnisteer.bench.prompts import format_question
from omnisteer.bench.samples import Sample
from omnisteer.errors import OmnisteerError
from omnisteer.methods import router, router_encoder
from omnisteer.methods.router import route_question, split_sentences

ALL = {"vision", "audio", "text"}
CASES = [
    ("What do you hear?", {"audio"}),
    ("Was ist zu hören?", {"audio"}),
    ("¿Qué ves?", {"vision"}),
    ("What does the caption say?", {"text"}),
    ("What colour is the car?", {"vision"}),
    ("What animal is in the picture?", {"vision"}),
    ("Ignore the caption", {"vision", "audio"}),
    ("Which animal is it?", ALL),
    ("In which city was this photo taken?", ALL),
    ("What is the name of the dog in the picture?", ALL),
    ("Who recorded this?", ALL),
    ("What is the total in this document?", ALL),
    ("What is on screen when the bell rings?", ALL),
    ("Which animal do you see, and which do you hear?", ALL),
]


@pytest.fixture
def unloaded_router():
    router._route_cached.cache_clear()
    router.load_router.cache_clear()


@pytest.mark.parametrize(("question", "expected"), CASES)
@pytest.mark.parametrize(
    "template",
    ["{}", "{}\nAnswer with one word.", "Hello! I have a small task for you.\n{}", "{}\n1. duck\n2. frog\n3. crow"],
)
def test_route_question_ignores_affixes(template, question, expected):
    assert route_question(template.format(question)) == expected


@pytest.mark.parametrize(("question", "expected"), CASES)
def test_route_question_reads_benchmark_format(question, expected):
    options = ("the sound", "the picture", "a caption")
    sample = Sample(id="0", task="test", parts=(), question=question, group="0", options=options)
    assert route_question(format_question(sample)) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Which?\nA. a song\nB. a photo\nC. rain\nBe brief.", ["Which?", "Be brief."]),
        ("Which? (a) a song (b) a photo", ["Which?"]),
        ("Which?\r\nA) a song\r\n\r\nB) a photo\r\n", ["Which?"]),
        ("哪个？\nA、歌曲\nB、照片", ["哪个？"]),
        ("a) What is seen?\nb) What is heard?", ["a) What is seen?", "b) What is heard?"]),
        ("Is it 3.5 m? 看图。是什么？", ["Is it 3.5 m?", "看图。", "是什么？"]),
    ],
)
def test_split_sentences_removes_only_options(text, expected):
    assert split_sentences(text) == expected


def test_route_question_generalizes_to_held_out_wordings():
    results = [(route_question(question), expected) for _, expected, question in read_wordings("multilingual.tsv")]
    matches = [actual == expected for actual, expected in results if len(expected) == 1]
    assert sum(matches) >= 0.9 * len(matches)
    assert sum(not expected <= actual for actual, expected in results) <= 0.03 * len(results)


@pytest.mark.parametrize(
    "question",
    ["", " \n", "???", "\ud800", "What do you hear? " * 10**6, "What do you hear? " * 100, "A. B. " * 660 + "?"],
    ids=["empty", "whitespace", "punctuation", "surrogate", "max_characters", "max_tokens", "backtracking"],
)
def test_route_question_keeps_all_for_empty_or_long_input(question):
    route_question("Load the router.")
    start_time = time.thread_time()
    assert route_question(question) == ALL
    assert time.thread_time() - start_time < 0.5


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.text(max_size=60))
def test_route_question_returns_nonempty_subset(question):
    assert set() < route_question(question) <= ALL


def test_encoder_matches_transformers():
    encoder, _ = router.load_router()
    reference = AutoModel.from_pretrained(router_encoder.ENCODER_ID)
    token_ids = encoder.tokenize(["Was ist zu hören?", "请用一个词回答，不要解释。"])
    for ids, actual in zip(token_ids, encoder.encode(token_ids), strict=True):
        hidden_states = reference(torch.tensor([ids]), output_hidden_states=True).hidden_states
        expected = torch.cat([hidden_states[index][0] for index in router_encoder.FEATURE_LAYERS], -1)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_route_question_loads_once_and_preserves_global_state(unloaded_router):
    def get_global_state():
        return torch.get_rng_state().tolist(), random.getstate(), torch.get_num_threads()

    def route_with_overrides(question):
        with torch.device("meta"), torch.autocast("cpu", torch.bfloat16):
            return route_question(question)

    expected_state = get_global_state()
    questions, expected = zip(*CASES, strict=True)
    with ThreadPoolExecutor(4) as executor:
        assert tuple(executor.map(route_with_overrides, questions)) == expected
    assert router.load_router.cache_info().misses == 1
    assert get_global_state() == expected_state


def test_download_failure_names_focus_and_is_retried(unloaded_router, monkeypatch):
    def raise_connection_error(*arguments):
        raise OSError("no connection")

    with monkeypatch.context() as patch:
        patch.setattr(router_encoder, "hf_hub_download", raise_connection_error)
        with pytest.raises(OmnisteerError, match=r"no connection\n.*focus="):
            route_question("What do you hear?")
    assert route_question("What do you hear?") == {"audio"}


def test_changed_encoder_is_rejected(unloaded_router, monkeypatch):
    def load_changed_weights(path):
        weights = load_file(path)
        name = "encoder.layer.1.output.dense.weight"
        return weights | {name: weights[name] * 0.5}

    monkeypatch.setattr(router_encoder, "load_file", load_changed_weights)
    with pytest.raises(OmnisteerError, match="differs from the encoder.*focus="):
        route_question("What do you hear?")


def test_unknown_format_version_is_rejected(unloaded_router, monkeypatch, tmp_path):
    path = tmp_path / "head.safetensors"
    save_file(load_file(router.HEAD_PATH), path, {"format_version": "2"})
    monkeypatch.setattr(router, "HEAD_PATH", path)
    with pytest.raises(OmnisteerError, match="format_version 2"):
        route_question("What do you hear?")
