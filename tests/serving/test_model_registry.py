import threading

import openai
import pytest

import omnisteer
from omnisteer.methods import MODES
from tests.serving.chat_helpers import create_completion, fetch_reply, generate_expected_text
from tests.tiny import build, build_subspaces


def test_options_come_from_the_name_the_mode_or_the_body(start_server, tiny):
    client = start_server(mode="contrastive:anchor=vision")
    expected = generate_expected_text(tiny, "contrastive", alpha=3, anchor="vision")
    assert expected not in (fetch_reply(client), generate_expected_text(tiny, "contrastive", alpha=3))
    assert fetch_reply(client, model="tiny:contrastive:alpha=3,anchor=vision") == expected
    assert fetch_reply(client, extra_body={"mode": "contrastive", "alpha": 3, "anchor": "vision"}) == expected
    assert fetch_reply(client, extra_body={"mode": "contrastive:alpha=3", "anchor": "vision"}) == expected
    assert fetch_reply(client, extra_body={"alpha": 3}) == expected
    assert fetch_reply(client, model="tiny:contrastive") == generate_expected_text(tiny, "contrastive")


def test_invalid_mode_or_option_is_refused(start_server):
    client = start_server()
    with pytest.raises(openai.NotFoundError, match="Ask for tiny") as error:
        create_completion(client, model="gpt-4o")
    assert error.value.code == "model_not_found"
    for request, cause in [
        ({"model": "tiny:louder"}, "Unknown mode"),
        ({"model": "tiny:vcd", "extra_body": {"mode": "aad"}}, "different modes"),
        ({"extra_body": {"alpha": 1}}, "has no option"),
        ({"extra_body": {"mode": "contrastive", "beta": 2}}, "from 0 to 1"),
        ({"extra_body": {"mode": "contrastive", "anchor": ["audio"]}}, "anchor must be"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            create_completion(client, **request)


def test_listed_models_are_those_that_work(start_server, empty_cache):
    client = start_server()
    names = [model.id for model in client.models.list()]
    assert {"tiny", "tiny:plain", "tiny:contrastive"} <= set(names) and "tiny:msa" not in names
    for name in names:
        assert client.models.retrieve(name).id == name
        assert create_completion(client, model=name, max_tokens=1).usage.completion_tokens == 1
    assert "tiny:aad" not in [model.id for model in start_server(build("smolvlm")).models.list()]


def test_request_calibrates_only_if_that_is_allowed(start_server, tiny, empty_cache):
    with pytest.raises(openai.PermissionDeniedError, match="--allow-calibration"):
        create_completion(start_server(), model="tiny:msa")
    assert not list(empty_cache.rglob("*.safetensors"))

    reply = fetch_reply(start_server(allow_calibration=True), model="tiny:msa")
    (stored,) = empty_cache.rglob("*.safetensors")
    assert reply == generate_expected_text(tiny, "msa", subspaces=stored) != generate_expected_text(tiny, "plain")

    client, rank = start_server(), omnisteer.Subspaces.load(stored).rank
    assert fetch_reply(client, model="tiny:msa") == reply
    assert fetch_reply(client, extra_body={"mode": "msa", "rank": 2, "lambda": 1}) == generate_expected_text(
        tiny, "msa", rank=2, lambda_=1
    )
    with pytest.raises(openai.PermissionDeniedError, match=f"rank {rank + 1}"):
        create_completion(client, model=f"tiny:msa:rank={rank + 1}")
    assert list(empty_cache.rglob("*.safetensors")) == [stored]


def test_default_subspaces_serve_every_msa_mode(start_server, tiny, tmp_path):
    build_subspaces().save(path := tmp_path / "own.safetensors")
    client = start_server(mode=f"msa:subspaces={path}")
    assert fetch_reply(client) == generate_expected_text(tiny, "msa", subspaces=path)
    assert fetch_reply(client, model="tiny:msa_reverse") == generate_expected_text(tiny, "msa_reverse", subspaces=path)


def test_request_names_subspaces_only_in_allowed_directory(start_server, tiny, tmp_path):
    inside, outside = tmp_path / "open" / "a.safetensors", tmp_path / "b.safetensors"
    for path in (inside, outside):
        build_subspaces().save(path)
    closed, opened = start_server(), start_server(directory=inside.parent)
    reply = fetch_reply(opened, extra_body={"mode": "msa", "subspaces": inside.name})
    assert reply == generate_expected_text(tiny, "msa", subspaces=inside)
    for client, path in ((closed, inside), (opened, outside)):
        with pytest.raises(openai.PermissionDeniedError, match="--allow-folder"):
            create_completion(client, extra_body={"mode": "msa", "subspaces": str(path)})
        with pytest.raises(openai.BadRequestError, match="parameter of its own"):
            create_completion(client, model=f"tiny:msa:subspaces={path}")


def test_fixed_mode_refuses_other_modes_and_options(start_server, tiny):
    client = start_server(mode="contrastive:alpha=3", fixed_mode=True)
    assert [model.id for model in client.models.list()] == ["tiny", "tiny:contrastive"]
    assert fetch_reply(client, model="tiny:contrastive") == generate_expected_text(tiny, "contrastive", alpha=3)
    for request in ({"model": "tiny:plain"}, {"model": "tiny:contrastive:alpha=0"}, {"extra_body": {"alpha": 0}}):
        with pytest.raises(openai.PermissionDeniedError, match="fixed to contrastive"):
            create_completion(client, **request)


def test_router_loads_outside_engine_thread_and_may_fail_at_start(start_server, monkeypatch):
    thread_names = []

    def infer_focus(_method, _question, _present):
        thread_names.append(threading.current_thread().name)
        if len(thread_names) == 1:
            raise omnisteer.OmnisteerError("The encoder cannot be downloaded.")
        return frozenset({"audio"})

    monkeypatch.setattr(MODES["balanced"], "focus", infer_focus)
    client = start_server(mode="balanced")
    assert len(thread_names) == 1
    assert create_completion(client, max_tokens=1).choices[0].steering["focus"] == ["audio"]
    assert "omnisteer-engine" not in thread_names
