"""A steered model, as lmms-eval runs it."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import batched, groupby
from typing import Any, NoReturn

import torch
from accelerate import Accelerator
from lmms_eval.api.instance import GenerationResult, Instance, TokenCounts
from lmms_eval.api.model import lmms
from tqdm import tqdm

from omnisteer.engine.conflicts import ConflictNoticeProcessor, find_conflicts
from omnisteer.engine.detokenizer import ReplyStream, get_end_token_ids
from omnisteer.engine.modes import build_steering
from omnisteer.engine.request import Request, SamplingParams
from omnisteer.engine.sequence import SequenceGroup
from omnisteer.engine.steering import create_engine
from omnisteer.engine.steering_config import find_steering_config
from omnisteer.errors import OmnisteerError, UnsupportedError
from omnisteer.inputs import chat
from omnisteer.inputs.chat import Conversation
from omnisteer.inputs.conversation import prepare
from omnisteer.inputs.options import MEDIA_OPTION_NAMES, parse_call_options
from omnisteer.integrations.lmms_eval.messages import build_conversation
from omnisteer.methods.plugins import load_plugin
from omnisteer.models.loading import load

MAX_NEW_TOKENS = 1024  # For a task that names no limit.
_DEFAULT_STOP = "\n\n"  # lmms-eval puts it into every task that names no stop. It would cut reasoning short.
_logger = logging.getLogger(__name__)


class SteeredModel(lmms):
    """`--model_args` takes these arguments, chat template variables, `prepare`'s media options and `wrap`'s options."""

    is_simple = False

    def __init__(
        self,
        pretrained: str = "pocket",
        mode: str | None = None,
        *,
        plugin: str | None = None,
        device: str | None = None,
        device_map: str | None = None,
        dtype: str | None = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
        peft_adapter: str | None = None,
        system_prompt: str | None = None,
        soundtrack: bool = True,
        batch_size: int | str = 1,
        **options: Any,
    ) -> None:
        super().__init__()
        if not str(batch_size).isdecimal() or int(batch_size) < 1:
            raise OmnisteerError(f"--batch_size must be an integer of 1 or more, not {batch_size!r}.")
        if "lambda" in options:
            options["lambda_"] = options.pop("lambda")
        if plugin is not None:
            load_plugin(plugin)
        saved_config = find_steering_config(pretrained, revision) if mode is None and "tuned" not in options else None
        self.accelerator = Accelerator(cpu=not torch.accelerator.is_available())
        self.device = self.accelerator.device  # lmms-eval gathers its counts there.
        self._rank, self._world_size = self.accelerator.process_index, self.accelerator.num_processes
        model, processor = load(
            pretrained,
            device_map=device_map or (str(self.device) if self._world_size > 1 else device),
            dtype=dtype,
            revision=revision,
            trust_remote_code=trust_remote_code,
            peft_adapter=peft_adapter,
        )
        self._media_options = {name: options.pop(name) for name in MEDIA_OPTION_NAMES & options.keys()}
        for name in ("use_audio_in_video", "load_audio_from_video"):
            soundtrack = self._media_options.pop(name, soundtrack)
        variables = _pop_template_variables(processor, options)
        self.processor = parse_call_options(
            processor, {**self._media_options, "chat_template_kwargs": variables}
        ).processor
        self._steering = build_steering(model, self.processor, saved_config or mode, **options)
        self._engine = create_engine(model, self.processor)
        self.batch_size = int(batch_size)
        self._system_prompt = self._resolve_system_prompt(system_prompt or "")
        self._soundtrack = soundtrack and "audio" in chat.get_supported_media_types(self.processor)

    def generate_until(self, requests: Sequence[Instance]) -> list[GenerationResult]:
        """A sample that fails is logged, and gets an empty reply."""
        outcomes: list[GenerationResult | str] = []
        with tqdm(total=len(requests), desc="Model Responding", disable=self.rank != 0) as progress:
            for generation_kwargs, group in groupby(requests, key=lambda request: request.args[2]):
                sampling, stop = _convert_generation_kwargs(generation_kwargs, get_end_token_ids(self._engine.adapter))
                for batch in batched(group, self.batch_size, strict=False):
                    outcomes += self._run_batch(batch, sampling, stop)
                    progress.update(len(batch))
        errors = [outcome for outcome in outcomes if isinstance(outcome, str)]
        if 1 < len(errors) == len(requests):
            raise OmnisteerError(f"All {len(errors)} samples failed. The first error: {errors[0]}")
        if errors:
            _logger.error("%d of %d samples failed, and are scored as empty replies.", len(errors), len(requests))
        return [GenerationResult("") if isinstance(outcome, str) else outcome for outcome in outcomes]

    def loglikelihood(self, requests: Sequence[Instance]) -> NoReturn:
        raise UnsupportedError("The plugin does not score continuations. Choose a generate_until task.")

    def generate_until_multi_round(self, requests: Sequence[Instance]) -> NoReturn:
        raise UnsupportedError("The plugin does not run tasks of several rounds. Choose a generate_until task.")

    def _build_conversation(self, request: Instance) -> Conversation:
        context, doc_to_messages, _, doc_id, task, split = request.args
        turns = build_conversation(
            doc_to_messages, self.task_dict[task][split][doc_id], context, soundtrack=self._soundtrack
        )
        return self._apply_system_prompt(turns, self._system_prompt)

    def _run_batch(
        self, instances: Sequence[Instance], sampling: SamplingParams, stop: Sequence[str]
    ) -> list[GenerationResult | str]:
        """Each instance's result or error message."""
        results: dict[int, GenerationResult | str] = {}
        requests: dict[int, Request] = {}
        for index, instance in enumerate(instances):
            try:
                conversation = self._build_conversation(instance)
                request = self._build_request(conversation, sampling)
            except ImportError:  # A missing dependency affects every sample.
                raise
            except Exception as error:  # A task's own code can raise anything.
                results[index] = _describe_error(error)
                continue
            if _has_video(conversation):  # Videos run alone, which bounds memory.
                (results[index],) = self._generate([request], stop)
            else:
                requests[index] = request
        results.update(zip(requests, self._generate(list(requests.values()), stop), strict=True))
        for index, result in results.items():
            if isinstance(result, str):
                _logger.error("Document %s of task %s failed: %s", *instances[index].args[3:5], result)
        return [results[index] for index in range(len(instances))]

    def _build_request(self, conversation: Conversation, sampling: SamplingParams) -> Request:
        engine, steering = self._engine, self._steering
        prompts = engine.prepare_prompt(conversation, prepare(self.processor, conversation, **self._media_options))
        steering.check_call(prompts)
        sampling = replace(sampling, seed=int(torch.randint(2**62, ())))  # lmms-eval's --seed seeds torch.
        if steering.conflicts.report_conflicts:
            conflicts = find_conflicts(engine, prompts, steering.conflicts.conflict_threshold)
            notice = ConflictNoticeProcessor(engine.adapter, prompts, conflicts, prompts.mask.shape[1])
            sampling = replace(sampling, logits_processors=[notice])
        request = Request(prompts, sampling, steering.method, focus=steering.focus)
        return replace(request, focus=SequenceGroup.from_request(request).focus)  # A router's error fails one sample.

    def _generate(self, requests: Sequence[Request], stop: Sequence[str]) -> list[GenerationResult | str]:
        engine = self._engine
        streams = {engine.add_request(request): ReplyStream(engine.adapter, request, stop) for request in requests}
        while engine.has_unfinished_requests:
            for output in engine.step():
                streams[output].update(output)
                if streams[output].finish_reason:
                    engine.abort(output)
        return [
            _describe_error(output.error)
            if output.error
            else GenerationResult(
                stream.text.strip(), TokenCounts(output.request.prompts.mask.shape[1], stream.token_count)
            )
            for output, stream in streams.items()
        ]


def _describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def _has_video(turns: Conversation) -> bool:
    return any(part["type"] == "video" for part in chat.get_parts(turns))


def _pop_template_variables(processor: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Remove the template's variables from `--model_args`. `chat_template_kwargs` arrives there as a JSON string."""
    variables = options.pop("chat_template_kwargs", {})
    try:
        variables = dict(json.loads(variables) if isinstance(variables, str) else variables)
    except (ValueError, TypeError) as error:
        raise OmnisteerError(f"chat_template_kwargs must be a JSON object, not {variables!r:.80}.") from error
    return variables | {
        name: options.pop(name) for name in chat.get_template_variable_names(processor) & options.keys()
    }


def _convert_generation_kwargs(
    generation_kwargs: Mapping[str, Any], end_token_ids: list[int]
) -> tuple[SamplingParams, list[str]]:
    """The sampling and the stop strings of a task's `generation_kwargs`, which also hold other models' settings."""
    options = {name: value for name, value in generation_kwargs.items() if value is not None}
    if options.get("num_beams", 1) != 1:
        raise UnsupportedError("The plugin does no beam search. Add --gen_kwargs num_beams=1.")
    until = options.get("until", [])
    # lmms-eval's own models sample whenever the temperature is above zero, whatever do_sample says.
    do_sample = options["temperature"] > 0 if "temperature" in options else bool(options.get("do_sample"))
    forwarded = ("repetition_penalty", *(("temperature", "top_p", "top_k") if do_sample else ()))
    generation_options = {name: options[name] for name in forwarded if name in options}
    generation_options |= {"do_sample": do_sample, "eos_token_id": end_token_ids}
    sampling = SamplingParams.from_limit(options.get("max_new_tokens"), MAX_NEW_TOKENS)
    stop = [text for text in ([until] if isinstance(until, str) else until) if text not in ("", _DEFAULT_STOP)]
    return replace(sampling, generation_options=generation_options), stop
