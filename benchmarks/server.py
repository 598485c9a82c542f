"""Times 8 concurrent requests to the built-in server against one: `python -m benchmarks.server [--model NAME]`.

Each request has its own image and audio, or with --shared-media only its own question. Each timed run gets a new
server, so that no cache holds its media.
"""

import argparse
import base64
import io
import statistics
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import openai
import soundfile

from benchmarks import subjects
from benchmarks.speed import HAS_GPU, add_arguments, describe_device
from benchmarks.timing import measure_time
from omnisteer.engine.detokenizer import get_end_token_ids
from omnisteer.engine.steering import find_adapter
from tests.serving.loopback import run_server

REQUEST_COUNT = 8


def build_messages(processor: Any, seed: int, index: int) -> list[dict[str, Any]]:
    """The conversation of `subjects.build_conversation`, in OpenAI's format, as question number `index`."""
    image, audio, question = subjects.build_conversation(processor, seed)[0]["content"]
    image["image"].save(image_file := io.BytesIO(), "PNG")
    soundfile.write(audio_file := io.BytesIO(), audio["audio"], 16_000, format="WAV")
    image_data, audio_data = (base64.b64encode(file.getvalue()).decode() for file in (image_file, audio_file))
    parts = [
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{image_data}"}},
        {"type": "input_audio", "input_audio": {"data": audio_data, "format": "wav"}},
    ]
    return [{"role": "user", "content": [*parts, question | {"text": f"{index + 1}. {question['text']}"}]}]


def request_replies(client: Any, conversations: list[Any], token_count: int) -> list[str]:
    """Send all `conversations` at once, and return their greedy replies of `token_count` tokens."""

    def request_reply(messages: Any) -> str:
        completion = client.chat.completions.create(model="m", messages=messages, max_tokens=token_count, temperature=0)
        assert completion.usage.completion_tokens == token_count
        return completion.choices[0].message.content

    with ThreadPoolExecutor(len(conversations)) as pool:
        return list(pool.map(request_reply, conversations))


def measure_server(model_name: str, mode: str, token_count: int, repeats: int, shares_media: bool) -> str:
    """The line that compares REQUEST_COUNT concurrent requests with one of them."""
    model, processor = subjects.build_model(model_name)
    adapter = find_adapter(model, processor)
    adapter.generation_model.generation_config.suppress_tokens = get_end_token_ids(adapter)
    conversations = [build_messages(processor, 0 if shares_media else index, index) for index in range(REQUEST_COUNT)]
    warmup_conversations = [[{"role": "user", "content": "Hello"}]] * REQUEST_COUNT

    def measure_groups(groups: list[list[Any]]) -> tuple[list[float], list[str]]:
        with (
            run_server(model, processor, name="m", mode=mode) as url,
            openai.OpenAI(base_url=url, api_key="-") as client,
        ):
            request_replies(client, warmup_conversations, 1)
            results = [measure_time(partial(request_replies, client, group, token_count)) for group in groups]
        return [seconds for seconds, _ in results], [text for _, texts in results for text in texts]

    single_times, expected = measure_groups([[messages] for messages in conversations])
    single_seconds = single_times[0] if shares_media else statistics.median(single_times)  # Without cache hits.
    runs = [measure_groups([conversations]) for _ in range(repeats)]
    seconds = statistics.median(times[0] for times, _ in runs)
    equal_count = min(sum(map(str.__eq__, replies, expected, strict=True)) for _, replies in runs)
    return (
        f"server, {mode}, {REQUEST_COUNT} concurrent requests: {seconds:.3f} s, {seconds / single_seconds:.2f}x the "
        f"time of one ({single_seconds:.3f} s); {equal_count} of {REQUEST_COUNT} replies equal those sent singly"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--mode", default="contrastive", help="as for omnisteer serve")
    parser.add_argument("--shared-media", action="store_true", help="ask all questions about the same media")
    parser.set_defaults(tokens=48)
    arguments = parser.parse_args()
    for model_name in arguments.model or [subjects.SHAPES[0] if HAS_GPU else "pocket"]:
        print(f"{model_name} on {describe_device()}, {arguments.tokens} new tokens")
        print(
            " ", measure_server(model_name, arguments.mode, arguments.tokens, arguments.repeats, arguments.shared_media)
        )


if __name__ == "__main__":
    main()
