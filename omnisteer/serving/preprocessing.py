"""From a chat request to the engine's requests. All of it runs outside the engine thread."""

import asyncio
import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from omnisteer.engine.base import BaseEngine
from omnisteer.engine.detokenizer import get_end_token_ids
from omnisteer.engine.request import Request, SamplingParams
from omnisteer.engine.steering import Steering
from omnisteer.inputs.chat import Conversation, get_template_variable_names
from omnisteer.inputs.conversation import prepare
from omnisteer.inputs.frame_sampling import get_context_length
from omnisteer.inputs.media_cache import MediaCache, attach_media_cache
from omnisteer.methods import Method
from omnisteer.methods.focus import parse_focus
from omnisteer.serving.errors import ApiError
from omnisteer.serving.limits import Limits
from omnisteer.serving.messages import decode_media
from omnisteer.serving.request import ChatRequest

_MIN_TEMPERATURE = 1e-5  # Below this temperature the logits would overflow, and sampling is greedy anyway.
_MAX_CHARACTERS_PER_TOKEN = 16  # Far above any real text. Longer text is refused before it is tokenized.
_THREAD_COUNT = 4  # Also bounds the number of requests whose decoded media are in memory.


def check_request_size(chat: ChatRequest, limits: Limits) -> None:
    """Refuse what exceeds `limits` before any media is decoded."""
    if (chat.max_tokens or chat.max_completion_tokens or 0) > limits.max_tokens:
        raise ApiError(
            f"This server generates {limits.max_tokens} tokens at most. Ask for fewer, or raise its --max-tokens.",
            param="max_tokens" if chat.max_tokens else "max_completion_tokens",
        )
    character_count = sum(len(getattr(part, "text", "")) for message in chat.messages for part in message.content)
    character_count += sum(len(str(value)) for value in chat.chat_template_kwargs.values())
    if character_count > _MAX_CHARACTERS_PER_TOKEN * limits.max_prompt_tokens:
        raise _build_length_error(f"{character_count} characters", limits)


class Preprocessor:
    """Decodes media, tokenizes and infers the focus, in a pool of threads."""

    def __init__(self, engine: BaseEngine, limits: Limits) -> None:
        self._engine, self._adapter, self._limits = engine, engine.adapter, limits
        self._processor = attach_media_cache(self._adapter.processor, MediaCache())
        self._pool = ThreadPoolExecutor(_THREAD_COUNT, "omnisteer-preprocess")
        self._thread_state, self._focus_lock = threading.local(), threading.Lock()

    async def build_requests(self, chat: ChatRequest, method: Method, conversation: Conversation) -> list[Request]:
        """One request for each of `chat.n` choices. The media parts of `conversation` hold encoded files."""
        request = await asyncio.wrap_future(self._pool.submit(self._build_request, chat, method, conversation))
        seeds = (None if chat.seed is None else chat.seed + index for index in range(chat.n))
        return [replace(request, sampling=replace(request.sampling, seed=seed)) for seed in seeds]

    def close(self) -> None:
        self._pool.shutdown()

    def _build_request(self, chat: ChatRequest, method: Method, conversation: Conversation) -> Request:
        (focus,) = Steering(self._adapter, method).resolve_focus(parse_focus(chat.focus), 1)
        if not hasattr(self._thread_state, "processor"):  # A tokenizer keeps each call's padding as its state.
            self._thread_state.processor = copy.deepcopy(self._processor)
        processor, max_prompt_tokens = self._thread_state.processor, self._limits.max_prompt_tokens
        if unread := sorted(chat.chat_template_kwargs.keys() - get_template_variable_names(processor)):
            raise ApiError(
                f"The model's chat template has no settable variable {unread[0]!r:.80}. Remove it.",
                param="chat_template_kwargs",
                code="unsupported_parameter",
            )
        conversation = decode_media(conversation, processor)
        inputs = prepare(
            processor,
            conversation,
            chat_template_kwargs=chat.chat_template_kwargs,
            context_length=min(get_context_length(processor) or max_prompt_tokens, max_prompt_tokens),
        )
        sampling = SamplingParams(
            max_new_tokens=self._get_max_new_tokens(chat, inputs["input_ids"].shape[1]),
            generation_options=self._build_generation_options(chat),
            presence_penalty=chat.presence_penalty,
            frequency_penalty=chat.frequency_penalty,
        )
        prompts = self._engine.prepare_prompt(conversation, inputs)
        if focus is None and method.reads_question and method.applies(prompts.present[0]):
            with self._focus_lock:  # A router may have to download its encoder.
                focus = method.focus(prompts.questions[0], prompts.present[0])
        return Request(
            prompts,
            sampling,
            method,
            focus=focus,
            output_log_probs=chat.logprobs,
            top_log_prob_count=chat.top_logprobs,
            output_steering=True,
        )

    def _get_max_new_tokens(self, chat: ChatRequest, prompt_length: int) -> int:
        if prompt_length > self._limits.max_prompt_tokens:
            raise _build_length_error(f"{prompt_length} tokens", self._limits)
        context_length, requested = self._adapter.context_length, chat.max_tokens or chat.max_completion_tokens
        if prompt_length + (requested or 1) > context_length:
            raise ApiError(
                f"The model's context holds {context_length} tokens, too few for {prompt_length} of prompt and "
                f"{requested or 1} of reply. Shorten the messages, or ask for fewer tokens.",
                param="messages",
                code="context_length_exceeded",
            )
        return requested or int(min(self._limits.max_tokens, context_length - prompt_length))

    def _build_generation_options(self, chat: ChatRequest) -> dict[str, Any]:
        """The checkpoint's generation config supplies what `chat` omits."""
        defaults = self._adapter.generation_model.generation_config
        options = chat.model_dump(include={"repetition_penalty"}, exclude_none=True)
        options["eos_token_id"] = get_end_token_ids(self._adapter)
        overrides = chat.model_dump(include={"temperature", "top_p", "top_k", "min_p"}, exclude_none=True)
        if not (overrides or defaults.do_sample) or overrides.get("temperature", 1) < _MIN_TEMPERATURE:
            return options | {"do_sample": False}
        top_k = max(overrides.get("top_k", defaults.top_k or 0), 0)  # transformers would default to top_k=50.
        return options | overrides | {"do_sample": True, "top_k": top_k}


def _build_length_error(size: str, limits: Limits) -> ApiError:
    return ApiError(
        f"The prompt has {size}, and this server reads {limits.max_prompt_tokens} tokens at most. "
        "Shorten it, or raise the server's --max-prompt-tokens.",
        param="messages",
        code="context_length_exceeded",
    )
