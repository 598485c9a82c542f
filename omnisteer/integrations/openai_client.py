"""A chat model behind an OpenAI-compatible endpoint: vLLM, llama.cpp, Ollama or a hosted API."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

from omnisteer.errors import OmnisteerError
from omnisteer.utils.text import escape_control_characters

# OPENAI_API_KEY is set on many machines for OpenAI's API, and must not reach any other host by default.
_OPENAI_KEY_HOSTS = ("api.openai.com", "localhost", "127.0.0.1", "::1")
_MIN_SECRET_LENGTH = 8  # Placeholders such as "x" or "EMPTY" are ordinary words, which a reply may hold.
_UNREACHABLE = "cannot be reached. Check the address, and that the server is running."


class EndpointError(OmnisteerError):
    """The server could not be reached, refused the request, or sent something other than a chat completion."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class EndpointReply:
    """`reasoning` is a trace that the server sent beside `text`. Some hide it, and only count its tokens."""

    text: str
    is_truncated: bool
    reasoning: str
    reasoning_token_count: int


class Endpoint:
    """One served model. Safe to call from several threads; the limits hold across them, and count retries.

    The key is read from the environment variable `key_variable`. Failing that, OPENAI_API_KEY is sent to OpenAI, to
    this machine and to OPENAI_BASE_URL, but nowhere else.
    """

    def __init__(
        self,
        url: str,
        model: str,
        *,
        concurrency: int = 4,
        requests_per_minute: float | None = None,
        retries: int = 4,
        timeout: float = 300.0,
        key_variable: str = "OMNISTEER_API_KEY",
    ) -> None:
        self.url, self.model, self.concurrency = _validate_url(url, key_variable), model.strip(), concurrency
        if not self.model:
            raise OmnisteerError(f"The endpoint needs a model's name. Write it as {self.url}#MODEL.")
        if concurrency < 1 or retries < 0 or requests_per_minute is not None and not requests_per_minute > 0:
            raise OmnisteerError(
                f"{concurrency=} and {requests_per_minute=} must be above 0, and {retries=} at least 0."
            )
        try:
            import openai
        except ImportError:
            raise OmnisteerError("An endpoint needs the openai package. Run: pip install openai") from None
        self._key_variable, self._key = key_variable, _read_key(self.url, key_variable)
        self._semaphore = threading.BoundedSemaphore(concurrency)
        self._rate_lock = threading.Lock()
        self._interval = 60 / requests_per_minute if requests_per_minute else 0.0
        self._next_start = 0.0
        self._rejected: set[str] = set()
        self._client = openai.OpenAI(
            base_url=self.url,
            api_key=self._key or "none",  # The client requires a key, which local servers ignore.
            max_retries=retries,
            timeout=timeout,
            # A redirect would send the user's data to an address that they did not name.
            http_client=openai.DefaultHttpxClient(
                follow_redirects=False, event_hooks={"request": [self._wait_for_rate_limit]}
            ),
        )

    @classmethod
    def from_spec(cls, spec: str, **options: Any) -> Endpoint:
        """From `URL#model`, such as http://localhost:8000/v1#Qwen/Qwen2.5-Omni-7B."""
        url, _, model = spec.partition("#")
        return cls(url, model, **options)

    @property
    def name(self) -> str:
        return f"{self.url}#{self.model}"

    def __repr__(self) -> str:
        return f"Endpoint({self.name!r})"

    @cached_property
    def is_omnisteer(self) -> bool:
        """Whether the server is `omnisteer serve`, which alone takes the part keys `evidence` and `soundtrack`."""
        import openai

        # Other servers may lack this route, or deny it to the key.
        with suppress(openai.APIStatusError, openai.APIResponseValidationError, AttributeError, TypeError, ValueError):
            with suppress(openai.APIConnectionError):
                models = self._client.with_options(max_retries=0).models.list().data
                return any(model.owned_by == "omnisteer" for model in models)
            raise EndpointError(escape_control_characters(f"{self.name} {_UNREACHABLE}"))
        return False

    def complete(self, messages: Sequence[Mapping[str, Any]], max_tokens: int) -> str:
        """The model's greedy reply to messages in OpenAI's chat format."""
        return self.request_reply(messages, max_tokens).text

    def request_reply(
        self,
        messages: Sequence[Mapping[str, Any]],
        max_tokens: int | None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> EndpointReply:
        """As `complete`, with the reply's details. A `max_tokens` of None leaves the limit to the server.

        `chat_template_kwargs` is sent in the field of that name, which vLLM, SGLang and llama.cpp read.
        """
        import openai

        status = None
        try:
            with self._semaphore:
                completion = self._send_request(messages, max_tokens, chat_template_kwargs)
            choice = completion.choices[0]
            message = choice.message
            reasoning = getattr(message, "reasoning_content", None) or getattr(message, "reasoning", None)
            return EndpointReply(
                self._redact(message.content or message.refusal or ""),
                choice.finish_reason == "length",
                self._redact(reasoning) if isinstance(reasoning, str) else "",
                getattr(getattr(completion.usage, "completion_tokens_details", None), "reasoning_tokens", None) or 0,
            )
        except openai.APIStatusError as error:
            status, detail = error.status_code, self._redact(error.response.text)[:300]
            cause = f"answered {status}: {detail}. {self._get_fix(status)}"
        except openai.APITimeoutError:
            cause = "did not answer in time. Lower the concurrency, or raise the timeout."
        except openai.APIConnectionError:
            cause = _UNREACHABLE
        except openai.APIResponseValidationError, AttributeError, LookupError, TypeError, ValueError:
            cause = "did not send a chat completion. Check the address, which usually ends in /v1."
        # Raised out here so that it does not hold the client's error, whose request holds the key.
        raise EndpointError(escape_control_characters(f"{self.name} {cause}"), status)

    def map[Item, Result](self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Apply `function`, which calls `complete`, to `items` concurrently. A failure cancels the pending calls."""
        with ThreadPoolExecutor(self.concurrency) as pool:
            return list(pool.map(function, items))

    def _send_request(
        self,
        messages: Sequence[Mapping[str, Any]],
        max_tokens: int | None,
        chat_template_kwargs: Mapping[str, Any] | None,
    ) -> Any:
        import openai

        # Every open server takes these two. OpenAI's reasoning models reject them, and say which in `param`.
        rejected = set(self._rejected)
        options: dict[str, Any] = {}
        if max_tokens is not None:
            options["max_completion_tokens" if "max_tokens" in rejected else "max_tokens"] = max_tokens
        if "temperature" not in rejected:
            options["temperature"] = 0
        if chat_template_kwargs:
            options["extra_body"] = {"chat_template_kwargs": dict(chat_template_kwargs)}
        body: dict[str, Any] = {"model": self.model, "messages": list(messages), **options}
        try:
            return self._client.chat.completions.create(**body)
        except openai.BadRequestError as error:
            unsupported = str(error.code).startswith("unsupported")
            if not unsupported or error.param not in {"max_tokens", "temperature"} - rejected:
                raise
            self._rejected.add(str(error.param))
        return self._send_request(messages, max_tokens, chat_template_kwargs)

    def _wait_for_rate_limit(self, _request: object) -> None:
        with self._rate_lock:
            time.sleep(max(0.0, self._next_start - time.monotonic()))
            self._next_start = time.monotonic() + self._interval

    def _redact(self, text: str) -> str:
        if not isinstance(text, str):
            raise TypeError("The message's content is not text.")
        return text.replace(self._key, "[key]") if len(self._key) >= _MIN_SECRET_LENGTH else text

    def _get_fix(self, status: int) -> str:
        if status in (401, 403):
            return f"Put a valid key in the environment variable {self._key_variable}."
        if status == 429:
            return "Lower the requests a minute, or check the account's quota."
        if status == 404 or status < 400:
            return "Check the model's name and the address, which usually ends in /v1."
        return "Check the server's log."


def is_endpoint(spec: str) -> bool:
    """Whether a model's name is an address, rather than a hub id or a directory."""
    return "://" in spec


def _validate_url(url: str, key_variable: str) -> str:
    """The messages never repeat the address, which may hold a secret."""
    try:
        parts = urlsplit(url.strip())
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable()
    except ValueError:
        valid = False
    if not valid:
        raise OmnisteerError("The endpoint is not a web address. Write it as http://localhost:8000/v1#MODEL.")
    if "@" in parts.netloc or parts.query:
        raise OmnisteerError(
            f"The endpoint's address holds a login or a query. Remove it, and put the key in {key_variable}."
        )
    return parts.geturl().rstrip("/").removesuffix("/chat/completions")


def _read_key(url: str, variable: str) -> str:
    accepts_openai_key = urlsplit(url).hostname in _OPENAI_KEY_HOSTS or url == os.getenv("OPENAI_BASE_URL", "").rstrip(
        "/"
    )
    if accepts_openai_key and not os.getenv(variable):
        variable = "OPENAI_API_KEY"
    key = os.getenv(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise OmnisteerError(f"{variable} holds a character that no key has. Set it again.")
    return key
