"""`omnisteer.evaluate`: the benchmark for a model that is already loaded."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from omnisteer.bench.backends.local import LocalBackend
from omnisteer.bench.batches import BATCH_SIZE, VLLM_BATCH_SIZE, get_omissions
from omnisteer.bench.metrics import PLAIN
from omnisteer.bench.mode_specs import ModeSpec, build_methods, collect_focus, create_controls, parse_modes
from omnisteer.bench.prompt_arguments import configure_processor
from omnisteer.bench.report import Report
from omnisteer.bench.runner import Run
from omnisteer.bench.sources import load_samples
from omnisteer.diagnostics.llm_judge import load_judge
from omnisteer.diagnostics.sensitivity import DELTA, GAMMA
from omnisteer.diagnostics.verdicts import Judge
from omnisteer.engine.modes import get_focus, get_method
from omnisteer.engine.steering import find_adapter
from omnisteer.errors import OmnisteerError
from omnisteer.integrations.vllm import use_vllm
from omnisteer.methods import Method, Plain
from omnisteer.models.adapters.structure import unwrap


def evaluate(
    steered: Any,
    processor: Any,
    data: Any = "bundled",
    *,
    modes: Sequence[str | Method] = (),
    baseline: str | Method = PLAIN,
    timed_samples: int = 0,
    judge: Judge | str | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    seed: int = 0,
    max_new_tokens: int | None = None,
    batch_size: int | None = None,
    engine: str = "transformers",
    engine_options: Mapping[str, Any] | None = None,
    delta: float = DELTA,
    gamma: float = GAMMA,
    system_prompt: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    enable_thinking: bool | None = None,
    fps: float | None = None,
    max_frames: int | None = None,
    max_pixels: int | None = None,
    progress: bool = True,
    **data_options: Any,
) -> Report:
    """Compare a wrapped model with its plain self. A model that is not wrapped is measured as it is.

    `data` and `data_options` (limit, tasks, size, orders, instructions, columns) are those of `load_samples`.
    `modes` adds others: method instances, or text as for `--mode`. With `out`, the run is stored as it goes, and the
    same call resumes it; `overwrite` deletes the stored run and starts again. `system_prompt`, `chat_template_kwargs`,
    `enable_thinking`, `fps`, `max_frames` and `max_pixels` override the processor's `PromptOptions`.
    `baseline` is the mode that the others are compared with. `timed_samples` times each mode alone on that many.
    `engine="vllm"` runs the model's checkpoint on vLLM, with `engine_options` as arguments of `vllm.EngineArgs`.
    """
    if engine not in ("transformers", "vllm"):
        raise OmnisteerError(f"engine must be 'transformers' or 'vllm', not {engine!r}.")
    if engine_options and engine != "vllm":
        raise OmnisteerError("engine_options are vLLM's. Pass engine='vllm', or leave them out.")
    if batch_size is None:
        batch_size = VLLM_BATCH_SIZE if engine == "vllm" else BATCH_SIZE
    suite = load_samples(data, seed=seed, **data_options)
    processor = configure_processor(
        steered,
        processor,
        system_prompt=system_prompt,
        chat_template_kwargs=chat_template_kwargs,
        enable_thinking=enable_thinking,
        fps=fps,
        max_frames=max_frames,
        max_pixels=max_pixels,
    )
    model, method = unwrap(steered), get_method(steered)
    suite = suite.adapt_to(find_adapter(model, processor).modalities)
    judge = load_judge(judge) if judge is None or isinstance(judge, str) else judge
    description = {"model": getattr(model, "name_or_path", "") or type(model).__name__, **data_options}
    modes = [PLAIN, *([modes] if isinstance(modes, str | Method) else modes)]
    if isinstance(baseline, Method) and all(mode is not baseline for mode in modes):
        modes.append(baseline)
    # A wrapped model's mode is added by its name below.
    specs = parse_modes(
        modes, seed=seed, baseline=baseline.strip() if isinstance(baseline, str) and baseline != method.name else PLAIN
    )
    if isinstance(baseline, Method):
        baseline = next((name for name, spec in specs.items() if spec.instance is baseline), PLAIN)
    run = Run(
        suite,
        description,
        judge,
        seed,
        max_new_tokens,
        delta,
        gamma,
        progress=progress,
        overwrite=overwrite,
        baseline=baseline.strip(),
        timed_samples=timed_samples,
    )
    if method.name != PLAIN and method.name in specs:
        raise OmnisteerError(f"The model is already wrapped as {method.name}. Leave that out of `modes`.")
    if any(map(get_omissions, suite.samples)):
        specs |= create_controls({method.name: ModeSpec.from_instance(method)} | specs, seed)

    def load() -> LocalBackend:
        if engine == "vllm":
            stack.enter_context(use_vllm(model, processor, engine_options))
        backend = LocalBackend(model, processor, suite.samples, batch_size)
        methods = {PLAIN: Plain(), method.name: method}
        focus = collect_focus(specs) | {method.name: get_focus(steered)}
        backend.use(methods | build_methods(specs, model, processor), focus)
        return backend

    with ExitStack() as stack:
        directory = Path(stack.enter_context(TemporaryDirectory()) if out is None else out).expanduser()
        finished = run.execute(directory, load)
    assert finished is not None  # One process is its own main worker.
    return Report(*finished)
