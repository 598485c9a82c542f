"""A model behind an OpenAI-compatible endpoint. It gives replies, but no logits."""

import base64
import io
import json
import mimetypes
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path
from typing import Any

import soundfile

from omnisteer.bench.backends.base import Job, ModeOutput, SampleResult
from omnisteer.bench.prompts import format_question
from omnisteer.bench.samples import Part
from omnisteer.engine.request import DEFAULT_REASONING_TOKENS
from omnisteer.errors import OmnisteerError
from omnisteer.inputs.media import load_audio, load_image
from omnisteer.inputs.prompt_options import PromptOptions
from omnisteer.integrations.openai_client import Endpoint, EndpointError, EndpointReply
from omnisteer.models.prompting.reply_format import TRACE_MARKERS

SAMPLING_RATE = 16_000
# So many new failures in a row mean that the server is at fault, not the samples.
MAX_CONSECUTIVE_FAILURES = 12


class ServedBackend:
    batch_size = 1
    description: Mapping[str, Any] = {}
    modes: Mapping[str, Mapping[str, Any]] = {"plain": {"settings": {"mode": "plain"}, "control": False}}
    notes: Sequence[str] = (
        "A served model gives no logits. Steering, LAD, ARR, CMS, the dependency check and probes need a local model.",
    )

    def __init__(self, endpoint: Endpoint, prompt_options: PromptOptions | None = None) -> None:
        """Of `prompt_options`, the system prompt and the template variables are sent with each request."""
        self._endpoint = endpoint
        options = prompt_options or PromptOptions()
        self._template_variables = options.template_variables
        has_system_prompt = options.system_prompt is not None
        self._system_messages = [{"role": "system", "content": options.system_prompt}] if has_system_prompt else []
        # The address is omitted, because a cluster may restart the same server on another node. The options share
        # the "weights" key, which every stored run has, so that adding one is detected too.
        suffix = f" with {json.dumps(options.to_dict(), sort_keys=True)}" if options.to_dict() else ""
        self.identity: Mapping[str, Any] = {"weights": f"served as {endpoint.model}{suffix}"}

    def run_jobs(self, jobs: Sequence[Job]) -> Iterator[list[SampleResult]]:
        pool = ThreadPoolExecutor(self._endpoint.concurrency)
        try:
            ordered_jobs = sorted(jobs, key=lambda job: job.failed_before)
            requests = {pool.submit(self._run_job, job): job for job in ordered_jobs}
            failure_count = 0
            for request in as_completed(requests):
                result = request.result()
                yield [result]
                failure_count = failure_count + (not requests[request].failed_before) if result.error else 0
                if failure_count == MAX_CONSECUTIVE_FAILURES:
                    raise EndpointError(
                        f"{failure_count} requests in a row failed. {result.error} Then repeat the command."
                    )
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _run_job(self, job: Job) -> SampleResult:
        (sample,) = job.samples
        try:
            content = [encoded for part in sample.parts for encoded in self._encode_part(part)]
            content.append({"type": "text", "text": format_question(sample)})
            messages: list[Any] = [*self._system_messages, {"role": "user", "content": content}]
            return SampleResult(sample.id, {"plain": self._request_output(messages, job)})
        except OmnisteerError as error:
            return SampleResult(sample.id, error=str(error))

    def _request_output(self, messages: Sequence[Any], job: Job) -> ModeOutput:
        """The API has one limit for a trace and its answer, so a reply that is cut off after a trace is repeated."""
        request_reply = partial(self._endpoint.request_reply, messages, chat_template_kwargs=self._template_variables)
        reply = request_reply(job.max_new_tokens)
        output = _split_reasoning(reply)
        has_trace = output.reasoning or reply.reasoning_token_count or not output.has_answer
        if not (job.lets_traces_finish and reply.is_truncated and has_trace):
            return output
        try:
            return _split_reasoning(request_reply(job.max_new_tokens + DEFAULT_REASONING_TOKENS))
        except EndpointError as error:
            if error.status not in (400, 422):
                raise
        return _split_reasoning(request_reply(None))  # The server's own limit is lower.

    def _encode_part(self, part: Part) -> list[dict[str, Any]]:
        """Images and audio are decoded as for a local model, and sent as PNG and WAV. A video is sent as its file."""
        if part.kind == "text":
            return [{"type": "text", "text": part.value} | ({"evidence": True} if self._endpoint.is_omnisteer else {})]
        if part.kind == "audio":
            return [_encode_audio(part.value)]
        if part.kind == "image":
            load_image(part.value).save(file := io.BytesIO(), "PNG")
            return [_encode_url_part("image_url", "image/png", file.getvalue())]
        try:
            content = Path(part.value).read_bytes()
        except OSError as error:
            raise OmnisteerError(f"Cannot read the video {part.value!r}: {error.strerror}.") from error
        video = _encode_url_part("video_url", mimetypes.guess_file_type(part.value)[0] or "video/mp4", content)
        if not part.soundtrack:
            return [video]
        return [video | {"soundtrack": True}] if self._endpoint.is_omnisteer else [video, _encode_audio(part.value)]


def _split_reasoning(reply: EndpointReply) -> ModeOutput:
    """A server without a reasoning parser leaves the trace in the text, perhaps without its opening marker."""
    text, reasoning = reply.text, reply.reasoning
    for opener, closer in () if reasoning else TRACE_MARKERS.items():
        if text.lstrip().startswith(opener) or (closer in text and opener not in text):
            trace, closer, answer = text.partition(closer)
            text, reasoning = answer.strip(), trace + closer
            break
    has_answer = bool(text.strip()) or not (reasoning or reply.reasoning_token_count or reply.is_truncated)
    return ModeOutput(text, reply.is_truncated, reasoning=reasoning, has_answer=has_answer)


def _encode_audio(path: str) -> dict[str, Any]:
    soundfile.write(file := io.BytesIO(), load_audio(path, SAMPLING_RATE), SAMPLING_RATE, "PCM_16", format="WAV")
    return {"type": "input_audio", "input_audio": {"data": base64.b64encode(file.getvalue()).decode(), "format": "wav"}}


def _encode_url_part(part_type: str, mime_type: str, content: bytes) -> dict[str, Any]:
    return {"type": part_type, part_type: {"url": f"data:{mime_type};base64,{base64.b64encode(content).decode()}"}}
