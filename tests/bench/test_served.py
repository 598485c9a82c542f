"""`omnisteer bench --model URL#MODEL`, against `omnisteer serve` and against a scripted server, both on loopback."""

import base64
import logging

import pytest
from click.testing import CliRunner

from omnisteer.bench.backends.base import Job
from omnisteer.bench.backends.served import MAX_CONSECUTIVE_FAILURES, ServedBackend
from omnisteer.bench.prompts import build_conversation
from omnisteer.bench.results import read_records, read_results
from omnisteer.bench.samples import Part, Sample
from omnisteer.cli import main
from omnisteer.integrations.openai_client import Endpoint
from tests.bench.planted import build_planted_model, write_media
from tests.chat_server import build_completion, start_chat_server
from tests.media_files import write_video
from tests.serving.chat_helpers import build_model_without_partial_characters, generate_expected_text
from tests.serving.loopback import run_server

KEY = "made-up-key-0123456789"


@pytest.fixture(autouse=True)
def set_key(monkeypatch):
    monkeypatch.setenv("OMNISTEER_API_KEY", KEY)


@pytest.fixture
def real_server(monkeypatch):
    """Serves a model that follows the last input, to those who have the key."""
    monkeypatch.setenv("OMNISTEER_SERVER_KEY", KEY)
    model = build_planted_model("image", "audio", "text", last_wins=True)
    with run_server(*model, name="planted") as url:
        yield f"{url}#planted"


@pytest.fixture
def run_bench(tmp_path):
    media = write_media(tmp_path / "media")

    def run_bench(model, *options):
        arguments = ["bench", "--model", model, "--data", media, "--out", tmp_path / "run", *options]
        return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)

    return run_bench


def read_stored_text(directory):
    return "".join(path.read_text() for path in directory.rglob("*") if path.is_file())


def test_real_server_is_evaluated_and_key_is_not_stored(real_server, run_bench, tmp_path, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG)
    options = "--task=conflict", "--order=all", "--limit=24"
    monkeypatch.setenv("OMNISTEER_API_KEY", f"wrong-{KEY}")
    refused = run_bench(real_server, *options)
    assert refused.exit_code == 1 and "401" in refused.stderr and "OMNISTEER_API_KEY" in refused.stderr
    monkeypatch.setenv("OMNISTEER_API_KEY", KEY)
    result = run_bench(real_server, *options)
    assert result.exit_code == 0 and "need a local model" in " ".join(result.stdout.split())
    orders = read_results(tmp_path / "run")["modes"]["plain"]["tasks"]["conflict"]["by"]["order"]
    assert [cell["followed"][order.split("-")[-1]]["value"] for order, cell in orders.items()] == [1] * 6
    assert KEY not in refused.output + result.output + caplog.text + read_stored_text(tmp_path / "run")


def test_only_failed_request_is_repeated_on_resume(run_bench, tmp_path):
    answers = iter([(400, {"error": {"message": f"No, {KEY}."}})])
    with start_chat_server(lambda _: next(answers, build_completion("A"))) as server:
        first = run_bench(f"{server.url}#m", "--task=both", "--limit=5")
        assert first.exit_code == 1 and "1 of 5 samples failed" in first.stderr
        assert "400" in read_results(tmp_path / "run")["failures"][0]["error"]
        assert KEY not in first.output + read_stored_text(tmp_path / "run")
    with start_chat_server(lambda _: build_completion("A")) as moved:
        assert run_bench(f"{moved.url}#m", "--task=both", "--limit=5").exit_code == 0
        assert "different run" in run_bench(f"{moved.url}#other", "--task=both", "--limit=5").stderr
    assert (len(server.requests), len(moved.requests)) == (5, 1)
    task = read_results(tmp_path / "run")["modes"]["plain"]["tasks"]["both"]
    assert task["accuracy"]["n"] == 5 and "sensitivity" not in task


def test_server_that_fails_every_request_stops_the_run(run_bench):
    with start_chat_server(lambda _: (404, {})) as server:
        result = run_bench(f"{server.url}#m", "--concurrency=1")
    assert result.exit_code == 1 and f"{MAX_CONSECUTIVE_FAILURES} requests in a row failed" in result.stderr


def test_truncated_reply_is_marked(run_bench, tmp_path):
    status, body = build_completion("It is a")
    body["choices"][0]["finish_reason"] = "length"
    with start_chat_server(lambda _: (status, body)) as server:
        run_bench(f"{server.url}#m", "--task=conflict", "--limit=4", "--max-new-tokens=3")
    assert [record.answers["plain"].truncated for record in read_records(tmp_path / "run")] == [True] * 4
    assert {request.body["max_tokens"] for request in server.requests} == {3}


def test_steering_is_refused_before_any_request(run_bench):
    with start_chat_server(lambda _: build_completion("A")) as server:
        assert "steering needs its logits" in run_bench(f"{server.url}#m", "--mode=msa").stderr
    assert not server.requests


def run_sample(url, *parts, lets_traces_finish=True):
    job = Job(
        [Sample("id", "task", parts, "What is it?", "group")], ["plain"], 8, lets_traces_finish=lets_traces_finish
    )
    ((result,),) = ServedBackend(Endpoint(url, "tiny")).run_jobs([job])
    assert result.error is None
    return result.outputs["plain"]


def test_video_and_evidence_reach_own_server_as_they_reach_local_model(tmp_path):
    tiny = build_model_without_partial_characters()
    parts = Part("video", str(write_video(tmp_path / "a.mp4")), soundtrack=True), Part("text", "This is a cow. ")
    conversation = build_conversation(Sample("id", "task", parts, "What is it?", "group"))
    expected = generate_expected_text(tiny, "contrastive", conversation, anchor="text")
    assert expected != generate_expected_text(tiny, "plain", conversation)
    with run_server(tiny.model, tiny.processor, mode="contrastive:anchor=text") as url:
        assert run_sample(url, *parts).reply == expected


def test_other_servers_get_only_standard_parts(tmp_path):
    path = write_video(tmp_path / "a.mp4")
    with start_chat_server(lambda _: build_completion("A")) as server:
        run_sample(server.url, Part("video", str(path), soundtrack=True), Part("text", "A cow."))
    video, audio, text, _ = server.requests[0].body["messages"][0]["content"]
    url = f"data:video/mp4;base64,{base64.b64encode(path.read_bytes()).decode()}"
    assert (video, text) == ({"type": "video_url", "video_url": {"url": url}}, {"type": "text", "text": "A cow."})
    assert audio["type"] == "input_audio"


@pytest.mark.parametrize("trace_field", ["reasoning_content", "reasoning", "content", None])
@pytest.mark.parametrize("server_limit", [2048, 10**5])
def test_default_budget_lets_trace_finish(trace_field, server_limit):
    def handle_request(request):
        if (limit := request.body.get("max_tokens", server_limit)) > server_limit:
            return 400, {"error": {"message": "Too many tokens."}}
        is_finished = limit > 100
        status, body = build_completion("B" if is_finished else None)
        choice = body["choices"][0]
        choice["finish_reason"] = "stop" if is_finished else "length"
        if trace_field:
            inline_trace = "<think>Not A." + "</think>\nB" * is_finished
            choice["message"][trace_field] = inline_trace if trace_field == "content" else "Not A."
        return status, body

    with start_chat_server(handle_request) as server:
        finished, truncated = run_sample(server.url), run_sample(server.url, lets_traces_finish=False)
    assert (finished.reply, finished.has_answer, finished.truncated) == ("B", True, False)
    assert (truncated.reply, truncated.has_answer, truncated.truncated) == ("", False, True)
    assert ("Not A." in finished.reasoning) == bool(trace_field)


def test_truncated_answer_without_trace_is_not_repeated():
    status, body = build_completion("It is a")
    body["choices"][0]["finish_reason"] = "length"
    with start_chat_server(lambda _: (status, body)) as server:
        assert run_sample(server.url).has_answer
    assert len(server.requests) == 1
