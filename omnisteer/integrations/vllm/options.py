"""vLLM's engine options: those that omnisteer sets, and those that it refuses."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from vllm import AsyncEngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from omnisteer.errors import OmnisteerError, UnsupportedError

REQUIRED_OPTIONS = {
    "scheduler_cls": "omnisteer.integrations.vllm.scheduler.create_scheduler",
    "worker_extension_cls": "omnisteer.integrations.vllm.worker.WorkerExtension",
    "enable_chunked_prefill": True,  # A branch's last token is a chunk of its own.
    "mm_device_do_normalize": False,  # The processor has normalized the pixels.
    "mm_processor_cache_gb": 0,  # It caches vLLM's own preprocessing.
}
# These must keep vLLM's defaults.
_REFUSED_OPTIONS = {
    "it samples several tokens in one step": ("speculative_config", "spec_method", "spec_model", "spec_tokens"),
    "it samples a group's branches in different steps or processes": (
        "pipeline_parallel_size",
        "prefill_context_parallel_size",
        "enable_batch_sharded_sampling",
        "kv_transfer_config",
        "kv_offloading_size",
        "ec_transfer_config",
        "enable_elastic_ep",
    ),
    "it reorders or delays the branches of a group": (
        "scheduling_policy",
        "cache_aware_admission_window",
        "enable_prefill_hold",
        "watermark",
        "max_num_active_seqs",
        "prefill_schedule_interval",
    ),
    "omnisteer's processor builds the prompt": (
        "mm_processor_kwargs",
        "media_io_kwargs",
        "allowed_local_media_path",
        "allowed_media_domains",
        "video_pruning_rate",
        "language_model_only",
        "tokenizer",
        "skip_tokenizer_init",
    ),
    "omnisteer reads the checkpoint's generation config": ("generation_config", "override_generation_config"),
    "omnisteer's server names the model and parses its replies": ("served_model_name", "reasoning_parser"),
    "requests name no LoRA adapter. Merge it into the checkpoint": ("enable_lora",),
    "omnisteer sets it": ("model", "revision", "dtype", *REQUIRED_OPTIONS),
}


def parse_arguments(arguments: Sequence[str]) -> dict[str, Any]:
    """The engine options that these command-line `arguments` of vLLM change."""
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser(allow_abbrev=False))
    parsed, unknown = parser.parse_known_args(list(arguments))
    if unknown:
        raise OmnisteerError(f"Neither omnisteer nor vLLM's engine takes {shlex.join(unknown)}. See --help.")
    defaults = vars(parser.parse_args([]))
    return {name: value for name, value in vars(parsed).items() if value != defaults[name]}


def check_options(options: Mapping[str, Any]) -> None:
    """Refuse each of vLLM's engine `options` that is unknown, or under which steering would not be exact."""
    defaults = {field.name: field.default for field in fields(AsyncEngineArgs)}
    if unknown := options.keys() - defaults.keys():
        raise OmnisteerError(f"vLLM has no engine option {', '.join(sorted(unknown))}. See vllm.EngineArgs.")
    for reason, names in _REFUSED_OPTIONS.items():
        for name in names:
            if name in options and options[name] not in (defaults[name], REQUIRED_OPTIONS.get(name, defaults[name])):
                raise UnsupportedError(
                    f"vLLM's option {name}={options[name]!r} is not supported: {reason}. Leave it out."
                )


def build_engine_args(checkpoint: Mapping[str, Any], options: Mapping[str, Any]) -> Any:
    """vLLM's `AsyncEngineArgs`, from the arguments that name the `checkpoint` and from the user's `options`."""
    check_options(options)
    return AsyncEngineArgs(**{**checkpoint, **options, **REQUIRED_OPTIONS})
