"""What a chat request may hold. Anything else is refused, so that no parameter is ignored by accident."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json

from omnisteer.methods import MODES
from omnisteer.serving.errors import ApiError

MAX_CHOICES = 8
MAX_MEDIA = 32
MAX_MESSAGES = 1000

# Many clients send these parameters by default, with values that have no effect. The second group is vLLM's.
_NO_OP_VALUES = {
    "function_call": "none",
    "functions": [],
    "logit_bias": {},
    "modalities": ["text"],
    "response_format": {"type": "text"},
    "store": False,
    "tool_choice": "none",
    "tools": [],
    "verbosity": "medium",
} | {
    "add_generation_prompt": True,
    "continue_final_message": False,
    "echo": False,
    "ignore_eos": False,
    "include_stop_str_in_output": False,
    "length_penalty": 1,
    "min_tokens": 0,
    "priority": 0,
    "skip_special_tokens": True,
    "stop_token_ids": [],
    "use_beam_search": False,
}
# Identifiers, and hints for caching and scheduling. No value of theirs would change a reply.
_IGNORED_PARAMETERS = {"metadata", "parallel_tool_calls", "prediction", "request_id", "safety_identifier", "user"}
_IGNORED_PARAMETERS |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "service_tier"}
IGNORED_PART_KEYS = {"prompt_cache_breakpoint", "uuid"}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        return (
            {name: value for name, value in fields.items() if value is not None} if isinstance(fields, dict) else fields
        )


class _Part(_Strict):
    prompt_cache_breakpoint: dict[str, Any] | None = None
    uuid: str | None = None


class TextPart(_Part):
    type: Literal["text"]
    text: str
    evidence: bool = False


class MediaUrl(_Strict):
    url: str


class ImageUrl(MediaUrl):
    detail: Literal["auto", "low", "high", "original"] = "auto"  # As on vLLM, the processor gets the whole image.


class ImagePart(_Part):
    type: Literal["image_url"]
    image_url: ImageUrl
    max_pixels: int | None = None


class InputAudio(_Strict):
    data: str
    format: str = ""  # The decoder detects it from the bytes.


class InputAudioPart(_Part):
    type: Literal["input_audio"]
    input_audio: InputAudio
    evidence: bool | None = None  # False for a spoken question.


class AudioPart(_Part):
    """`audio_url` is vLLM's extension."""

    type: Literal["audio_url"]
    audio_url: MediaUrl
    evidence: bool | None = None


class VideoPart(_Part):
    """`video_url` is vLLM's extension. The other keys are those of `prepare`, which validates their values."""

    type: Literal["video_url"]
    video_url: MediaUrl
    soundtrack: bool | None = None
    use_audio_in_video: bool | None = None
    fps: float | None = None
    num_frames: int | None = None
    max_frames: int | None = None
    max_pixels: int | None = None
    video_start: float | None = None
    video_end: float | None = None


ContentPart = TextPart | ImagePart | InputAudioPart | AudioPart | VideoPart


class Message(_Strict):
    """Only `role` and `content` reach the prompt. The others let a client send an earlier reply back unchanged."""

    role: Literal["system", "developer", "user", "assistant"]
    content: list[Annotated[ContentPart, Field(discriminator="type")]] = Field(min_length=1, max_length=MAX_MESSAGES)

    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    annotations: list[Any] = []
    tool_calls: list[Any] = Field([], max_length=0)

    @field_validator("content", mode="before")
    @classmethod
    def _convert_to_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content


class StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: bool = False  # Chunks are never padded.


class ChatRequest(_Strict):
    model: str = Field(max_length=1000)
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)  # 0 and -1 keep every token.
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    stop: list[Annotated[str, Field(min_length=1, max_length=200)]] = Field([], max_length=16)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    chat_template_kwargs: dict[str, Any] = {}
    focus: str | list[str] | None = None
    output_conflicts: bool = False
    conflict_threshold: float | None = Field(None, ge=0, le=1)
    mode: str | None = Field(None, max_length=200)
    mode_options: dict[str, Any]  # Written beside `mode`, as they are for `wrap`.

    @field_validator("stop", mode="before")
    @classmethod
    def _convert_to_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


def parse_request(body: bytes) -> ChatRequest:
    """Validate the JSON `body`. An `ApiError` names the parameter at fault."""
    try:
        fields = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise ApiError('The body must be a JSON object, with "model" and "messages".')
    if "mode_options" in fields:
        raise _build_unsupported_error("mode_options")
    fields = {
        name: value
        for name, value in fields.items()
        if value not in (None, _NO_OP_VALUES.get(name)) and name not in _IGNORED_PARAMETERS
    }
    if "lambda" in fields and "lambda_" not in fields:
        fields["lambda_"] = fields.pop("lambda")
    option_names = {name for method in MODES.values() for name in method.get_option_names()} - {
        *ChatRequest.model_fields
    }
    options = {name: fields.pop(name) for name in option_names & fields.keys()}
    try:
        request = ChatRequest.model_validate(fields | {"mode_options": options})
    except ValidationError as error:
        raise _convert_validation_error(error) from None
    if len({request.max_tokens, request.max_completion_tokens} - {None}) > 1:
        raise ApiError("max_tokens and max_completion_tokens differ. Send one of them.", param="max_tokens")
    for name, required in (("top_logprobs", "logprobs"), ("conflict_threshold", "output_conflicts")):
        if getattr(request, name) and not getattr(request, required):
            raise ApiError(f"{name} needs {required}=true. Send both, or neither.", param=name)
    if sum(part.type != "text" for message in request.messages for part in message.content) > MAX_MEDIA:
        raise ApiError(
            f"A request may hold {MAX_MEDIA} images, audio files and videos at most. Send fewer.", param="messages"
        )
    return request


def _convert_validation_error(error: ValidationError) -> ApiError:
    detail = error.errors(include_input=False)[0]
    location = list(detail["loc"])
    if location[2:3] == ["content"]:
        del location[4:5]  # The part's type, which is no key of the request.
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step:.80}" for step in location).removeprefix(".")
    if detail["type"] == "extra_forbidden":
        return _build_unsupported_error(param)
    return ApiError(f"{param}: {detail['msg']:.300}.", param=param, code="invalid_value")


def _build_unsupported_error(param: str) -> ApiError:
    return ApiError(f"This server does not support {param}. Leave it out.", param=param, code="unsupported_parameter")
