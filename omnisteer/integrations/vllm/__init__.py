"""Steering on stock vLLM. This module imports vLLM only when it starts an engine."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any

from omnisteer.engine.base import use_engine_factory
from omnisteer.engine.steering import find_adapter
from omnisteer.errors import OmnisteerError, UnsupportedError
from omnisteer.models.identity import compute_fingerprint, hash_adapter_state
from omnisteer.models.loading import get_revision, load

__all__ = ["parse_vllm_arguments", "use_vllm"]


@contextmanager
def use_vllm(
    model: Any, processor: Any = None, options: Mapping[str, Any] | None = None, *, verify_weights: bool = True
) -> Iterator[Any]:
    """Start vLLM on the checkpoint of `model`, and yield a `VLLMEngine`.

    Until the block ends, benchmarks, the server and calibration run the requests of `model` on vLLM. `model` itself
    supplies only its config and its fingerprint, so load it with `device_map="cpu"` and `dtype="auto"`.

    Args:
        options: Arguments of `vllm.EngineArgs`, such as `{"tensor_parallel_size": 2}`.
        verify_weights: Load the checkpoint again, and refuse a `model` whose weights differ from it.
    """
    _prepare_import()
    from omnisteer.integrations.vllm.client import VLLMClient
    from omnisteer.integrations.vllm.engine import VLLMEngine
    from omnisteer.integrations.vllm.inputs import CONVERTERS
    from omnisteer.integrations.vllm.options import build_engine_args

    adapter = find_adapter(model, processor)
    if (model_type := adapter.generation_model.config.model_type) not in CONVERTERS:
        raise UnsupportedError(
            f"On vLLM, model_type must be {', '.join(CONVERTERS)}, not {model_type}. Use the transformers engine."
        )
    name, revision, dtype = adapter.model.config.name_or_path, get_revision(adapter.model), adapter.model.dtype
    engine_args = build_engine_args({"model": name, "revision": revision, "dtype": dtype}, options or {})
    if not name or hash_adapter_state(adapter.model):
        raise UnsupportedError(
            "vLLM reads the weights from a checkpoint. Merge any PEFT adapter, save the model and load that."
        )
    if verify_weights:
        stored_fingerprint = compute_fingerprint(load(name, device_map="cpu", dtype=dtype, revision=revision)[0])
        if stored_fingerprint != compute_fingerprint(adapter.model):
            raise OmnisteerError(
                f"vLLM would read {name}, whose weights differ from this model's. Save the model and load that."
            )
    with closing(VLLMClient(engine_args)) as client, use_engine_factory(adapter, partial(VLLMEngine, client=client)):
        yield VLLMEngine(adapter, client)


def parse_vllm_arguments(arguments: Sequence[str]) -> dict[str, Any]:
    """The `options` of `use_vllm`, from vLLM's command-line `arguments`. Unsupported ones are refused."""
    _prepare_import()
    from omnisteer.integrations.vllm.options import check_options, parse_arguments

    check_options(options := parse_arguments(arguments))
    return options


def _prepare_import() -> None:
    if find_spec("vllm") is None:
        raise OmnisteerError("vLLM is not installed. On Python 3.14, run: pip install 'omnisteer[vllm]'")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    # A forked process cannot use a GPU that `load` has probed.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
