"""`omnisteer serve --engine vllm`, `omnisteer bench --engine vllm` and `evaluate(engine="vllm")`."""

import json
import multiprocessing
import re
import socket
from contextlib import suppress
from types import SimpleNamespace

import httpx
import openai
import pytest
import torch
from click.testing import CliRunner

import omnisteer
from benchmarks import vllm_throughput
from omnisteer.bench.results import read_results
from omnisteer.cli import main
from tests.bench.planted import write_media
from tests.serving.chat_helpers import create_completion, fetch_reply, generate_expected_text
from tests.tiny import Tiny
from tests.vllm.harness import CPU_OPTIONS, slow, wait_until


def build_arguments(options):
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        else:
            yield from (f"--{flag}", json.dumps(value) if isinstance(value, dict) else str(value))


VLLM_ARGUMENTS = ["--engine", "vllm", *build_arguments(CPU_OPTIONS)]


@pytest.fixture(scope="module")
def server(save_checkpoint):
    checkpoint = str(save_checkpoint("qwen2_5_omni_top"))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = ["serve", "--model", checkpoint, "--mode", "contrastive", "--port", str(port), *VLLM_ARGUMENTS]
    arguments += ["--num-gpu-blocks-override", "40"]
    process = multiprocessing.get_context("fork").Process(target=main, args=(arguments,))
    process.start()
    try:
        http = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=300)

        def is_ready():
            assert process.is_alive()
            with suppress(httpx.TransportError):
                return http.get("/health").is_success

        wait_until(is_ready, timeout=300)
        model, processor = omnisteer.load(checkpoint)
        client = openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="none", max_retries=0)
        tiny = Tiny("qwen2_5_omni", model, processor)
        yield SimpleNamespace(client=client, http=http, tiny=tiny, name=checkpoint)
        process.terminate()
        process.join(60)
        assert process.exitcode == 0
    finally:
        process.kill()


def read_served_metric(server, name):
    return float(re.search(rf"^vllm:{name}{{.*}} (\S+)$", server.http.get("/metrics").text, re.MULTILINE)[1])


def test_served_replies_match_wrap(server):
    expected = generate_expected_text(server.tiny, "contrastive").strip()
    completion = create_completion(server.client, model=server.name, logprobs=True, top_logprobs=2)
    assert completion.choices[0].message.content.strip() == expected
    assert len(completion.choices[0].logprobs.content) == completion.usage.completion_tokens
    chunks = create_completion(server.client, model=f"{server.name}:mad", stream=True)
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert streamed.strip() == generate_expected_text(server.tiny, "mad").strip()
    stop = expected[len(expected) // 2 :][:2]
    assert fetch_reply(server.client, model=server.name, stop=stop).strip() == expected.partition(stop)[0].strip()


def test_served_choices_are_sampled_and_seeded(server):
    options = {"model": f"{server.name}:aad", "n": 2, "temperature": 1.5, "seed": 3, "max_tokens": 3}
    first, second = ([one.message.content for one in create_completion(server.client, **options).choices] for _ in "12")
    assert first == second and first[0] != first[1]


def test_disconnect_frees_blocks(server):
    token_count = read_served_metric(server, "generation_tokens_total")
    with create_completion(server.client, model=server.name, stream=True, max_tokens=300) as stream:
        next(chunk for chunk in stream if chunk.choices[0].delta.content)
    wait_until(
        lambda: not any(read_served_metric(server, name) for name in ("kv_cache_usage_perc", "num_requests_running"))
    )
    assert 0 < read_served_metric(server, "generation_tokens_total") - token_count < 300


@pytest.mark.parametrize("stream", [False, True])
def test_group_larger_than_cache_is_refused(server, stream):
    with pytest.raises(openai.BadRequestError, match="vLLM's KV cache has 39"):
        create_completion(server.client, model=f"{server.name}:mad", max_tokens=300, stream=stream)


def test_client_cannot_set_group_tag_or_read_files(server):
    tag = {"omnisteer": {"group_id": "0", "index": 1, "branch_count": 2}}
    for name in ("vllm_xargs", "extra_args"):
        with pytest.raises(openai.BadRequestError, match=name):
            create_completion(server.client, model=server.name, extra_body={name: tag})
    part = {"type": "image_url", "image_url": {"url": f"file://{server.name}/config.json"}}
    with pytest.raises(openai.APIStatusError, match="--allow-folder"):
        create_completion(server.client, model=server.name, messages=[{"role": "user", "content": [part]}])


def test_bench_and_evaluate_match_transformers_and_resume(save_checkpoint, tmp_path):
    checkpoint, data, directory = save_checkpoint("qwen2_5_omni_top"), write_media(tmp_path / "media"), tmp_path / "run"
    arguments = ["bench", "--model", checkpoint, "--data", data, "--task", "both", "--limit", 4, "--max-new-tokens", 2]
    result = CliRunner().invoke(
        main, list(map(str, [*arguments, "--mode", "aad", "--out", directory, *VLLM_ARGUMENTS]))
    )
    assert result.exit_code == 0, result.output
    assert read_results(directory)["run"]["engine"] == "vllm" and (directory / "report.html").is_file()

    model, processor = omnisteer.load(checkpoint)
    options = {"tasks": ["both"], "limit": 4, "max_new_tokens": 2, "modes": ["aad", "contrastive"], "progress": False}
    resumed = omnisteer.evaluate(
        model, processor, data, out=directory, engine="vllm", engine_options=CPU_OPTIONS, **options
    )
    expected = omnisteer.evaluate(model, processor, data, **options)
    assert len(resumed.records) == len(expected.records) > 0
    for record, expected_record in zip(resumed.records, expected.records, strict=True):
        assert record.answers.keys() == expected_record.answers.keys() >= {"plain", "aad", "contrastive"}
        for mode, expected_answer in expected_record.answers.items():
            answer = record.answers[mode]
            assert (answer.reply, answer.forward_tokens) == (expected_answer.reply, expected_answer.forward_tokens)
            assert len(answer.logits) > 1 and answer.lad == pytest.approx(expected_answer.lad, abs=1e-2)
            torch.testing.assert_close(answer.logits, expected_answer.logits, atol=2e-3, rtol=0)


@slow
def test_throughput_benchmark_prints_each_mode(save_checkpoint, capsys):
    arguments = [
        "--model",
        str(save_checkpoint("qwen2_5_omni_top")),
        "--mode",
        "aad",
        "--requests",
        "2",
        "--tokens",
        "2",
    ]
    vllm_throughput.main([*arguments, *build_arguments(CPU_OPTIONS)])
    assert re.search(r"^plain .* 1\.00x plain's time\naad .* tokens/s", capsys.readouterr().out, re.MULTILINE)
