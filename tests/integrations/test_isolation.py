"""Wrapping leaves the model alone, and nothing passes from one call to the next."""

import copy
import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as hf

import omnisteer
from tests.oracle import ROUTES, SCORED, Oracle, assert_exact, generate, get_mode_options, remove_evidence_marks
from tests.tiny import FAMILIES, QUESTION, build, build_uncached, make_audio, make_image, make_user_turn
from tests.tiny.models import get_head

PAIR = ["qwen2_5_omni", "gemma4"]
MODES = ["msa", "contrastive", "balanced"]


class Interrupted(Exception):
    pass


def make_failing_hook(count):
    """Serves as a logits processor or as a hook."""
    calls = iter(range(1, 1_000))

    def raise_on_nth_call(*arguments):
        if next(calls) == count:
            raise Interrupted
        return None if isinstance(arguments[0], torch.nn.Module) else arguments[1]

    return raise_on_nth_call


def make_up(model):
    """Each module's class, attribute names, children and hooks, and the model's configuration."""
    modules = {
        name: (
            id(module),
            type(module),
            set(vars(module)),
            {kind: list(hooks) for kind, hooks in vars(module).items() if kind.endswith("_hooks")},
        )
        for name, module in model.named_modules()
    }
    return modules, model.config.to_dict(), model.generation_config.to_dict()


class Baseline:
    """How a model looked and behaved before anything steered it."""

    def __init__(self, tiny):
        self.model, self.inputs = tiny.model, tiny.encode(tiny.conversation(1))
        self.logits = self._compute_logits()
        self.make_up = make_up(self.model)

    def _compute_logits(self):
        steps = self.model.generate(**self.inputs, **SCORED).scores
        with torch.no_grad():
            return torch.cat([self.model(**self.inputs).logits[0], *steps])

    def assert_unchanged(self):
        assert make_up(self.model) == self.make_up
        assert torch.equal(self._compute_logits(), self.logits)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_original_is_bit_identical_after_steered_calls(family):
    tiny = build_uncached(family)
    baseline, inputs = Baseline(tiny), omnisteer.prepare(tiny.processor, tiny.conversation())
    for mode in MODES:
        steered = omnisteer.wrap(tiny.model, mode, processor=tiny.processor, **get_mode_options(tiny, mode))
        steered(**inputs)
        steered.generate(**inputs, max_new_tokens=2)
        generate(tiny, inputs, "processor", mode, get_mode_options(tiny, mode), max_new_tokens=2)
    baseline.assert_unchanged()


@pytest.mark.parametrize("family", PAIR)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("where", ["prefill", "decoding", "user's processor"])
def test_nothing_stays_behind_after_an_exception(family, mode, route, where):
    tiny = build(family)
    baseline, options = Baseline(tiny), get_mode_options(tiny, mode)
    steered = omnisteer.wrap(tiny.model, mode, processor=tiny.processor, **options)
    inputs = tiny.encode(tiny.conversation())

    def run(inputs, **generate_kwargs):
        if route == "wrapper":
            return steered.generate(**inputs, **SCORED, **generate_kwargs)
        return generate(tiny, inputs, route, mode, options, **generate_kwargs)

    run(inputs)
    if where == "user's processor":
        with pytest.raises(Interrupted):
            run(inputs, logits_processor=[make_failing_hook(3)])
    else:
        layer = tiny.model.get_decoder().layers[-1]
        with layer.register_forward_hook(make_failing_hook(1 if where == "prefill" else 4)), pytest.raises(Interrupted):
            run(inputs)
    baseline.assert_unchanged()
    oracle = Oracle(tiny, remove_evidence_marks(tiny.conversation(2)))
    assert_exact(run(oracle.get_inputs()), oracle, mode, options)


@pytest.mark.parametrize("family", PAIR)
@pytest.mark.parametrize("mode", MODES)
def test_a_call_does_not_depend_on_the_one_before(family, mode):
    tiny = build(family)
    steered = omnisteer.wrap(tiny.model, mode, processor=tiny.processor, **get_mode_options(tiny, mode))
    # Seeds 0 and 6 have the same sizes, and so the same token ids.
    for conversation in (
        make_user_turn(make_image(0), make_audio(0), QUESTION),
        make_user_turn(make_image(6), make_audio(6), QUESTION),
        make_user_turn(QUESTION),
    ):
        oracle = Oracle(tiny, conversation)
        assert_exact(steered.generate(**oracle.get_inputs(), **SCORED), oracle, mode, get_mode_options(tiny, mode))


@pytest.mark.parametrize("family", PAIR)
@pytest.mark.parametrize("mode", MODES)
def test_a_processor_can_be_used_again_on_its_inputs(family, mode):
    tiny = build(family)
    oracle, options = Oracle(tiny, remove_evidence_marks(tiny.conversation())), get_mode_options(tiny, mode)
    inputs = oracle.get_inputs()
    mitigate = omnisteer.BiasMitigationProcessor(tiny.model, inputs, mode=mode, processor=tiny.processor, **options)
    with pytest.raises(Interrupted):
        tiny.model.generate(**inputs, logits_processor=[mitigate, make_failing_hook(3)], **SCORED)
    for _ in range(2):
        assert_exact(tiny.model.generate(**inputs, logits_processor=[mitigate], **SCORED), oracle, mode, options)


@pytest.mark.parametrize("mode", MODES)
def test_a_processor_that_is_not_passed_steers_nothing(mode):
    tiny = build("qwen2_5_omni")
    baseline = Baseline(tiny)
    options = get_mode_options(tiny, mode)
    idle = omnisteer.BiasMitigationProcessor(tiny.model, baseline.inputs, mode, processor=tiny.processor, **options)
    baseline.assert_unchanged()
    del idle


@pytest.mark.parametrize("family", PAIR)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("route", ROUTES)
def test_the_inputs_are_not_changed(family, mode, route):
    tiny = build(family)
    inputs = omnisteer.prepare(tiny.processor, [tiny.conversation(0), tiny.conversation(1)])
    before = {name: value.clone() for name, value in inputs.items()}
    generate(tiny, inputs, route, mode, get_mode_options(tiny, mode))
    assert inputs.keys() == before.keys()
    assert all(torch.equal(inputs[name], value) for name, value in before.items())


@pytest.mark.parametrize("family", FAMILIES)
def test_the_wrapped_model_is_of_the_same_class_and_shares_the_weights(family):
    tiny = build(family)
    model = tiny.model
    steered = omnisteer.wrap(model, "contrastive", processor=tiny.processor, **get_mode_options(tiny, "contrastive"))
    assert isinstance(steered, type(model)) and steered is not model
    assert {name: id(p) for name, p in steered.named_parameters()} == {n: id(p) for n, p in model.named_parameters()}
    assert steered.config is model.config and (steered.device, steered.dtype) == (model.device, model.dtype)
    assert get_head(steered).weight is get_head(model).weight
    assert omnisteer.unwrap(steered) is model and omnisteer.unwrap(model) is model


def test_wrapping_again_replaces_the_mode():
    tiny = build("gemma4")
    oracle, options = Oracle(tiny, remove_evidence_marks(tiny.conversation())), get_mode_options(tiny, "msa")
    first = omnisteer.wrap(tiny.model, "msa", processor=tiny.processor, **options)
    second = omnisteer.wrap(first, "contrastive", processor=tiny.processor)
    assert_exact(second.generate(**oracle.get_inputs(), **SCORED), oracle, "contrastive", {})
    assert_exact(first.generate(**oracle.get_inputs(), **SCORED), oracle, "msa", options)
    assert omnisteer.unwrap(second) is tiny.model


def test_a_wrapped_model_saves_as_the_plain_one(tmp_path):
    tiny = build_uncached("gemma4")
    omnisteer.wrap(tiny.model, "contrastive", processor=tiny.processor).save_pretrained(tmp_path)
    again, inputs = type(tiny.model).from_pretrained(tmp_path), tiny.encode(tiny.conversation())
    assert again.config.architectures == [type(tiny.model).__name__]
    torch.testing.assert_close(again(**inputs).logits, tiny.model(**inputs).logits)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))], ids=["deepcopy", "pickle"])
def test_a_copy_steers_its_own_weights(copied):
    tiny = build_uncached("gemma4")
    duplicate = copied(omnisteer.wrap(tiny.model, "contrastive", processor=tiny.processor))
    with torch.no_grad():
        for weight in tiny.model.parameters():
            weight.zero_()
    oracle = Oracle(build("gemma4"), remove_evidence_marks(tiny.conversation()))
    assert_exact(duplicate.generate(**oracle.get_inputs(), **SCORED), oracle, "contrastive", {})


def test_a_wrapped_model_can_be_cast_and_moved():
    tiny = build_uncached("gemma4")
    options = get_mode_options(tiny, "msa")
    steered = omnisteer.wrap(tiny.model, "msa", processor=tiny.processor, **options)
    oracle = Oracle(tiny, remove_evidence_marks(tiny.conversation()))
    assert steered.to(torch.bfloat16) is steered
    steered.generate(**tiny.encode(tiny.conversation()).to(torch.bfloat16), max_new_tokens=2)
    assert_exact(steered.to("cpu", torch.float32).generate(**oracle.get_inputs(), **SCORED), oracle, "msa", options)


@pytest.mark.parametrize("family", [*(family for family in FAMILIES if "_omni" not in family), "qwen2_5_omni_top"])
def test_the_processor_is_found_from_the_checkpoint(family, tmp_path):
    tiny = build(family)
    model = hf.AutoModelForMultimodalLM.from_pretrained(tiny.save(tmp_path))
    oracle, options = Oracle(tiny, remove_evidence_marks(tiny.conversation())), get_mode_options(tiny, "contrastive")
    steered = omnisteer.wrap(model, mode="contrastive", **options)
    output = getattr(steered, "thinker", steered).generate(**oracle.get_inputs(), **SCORED)
    assert_exact(output, oracle, "contrastive", options)


def test_a_model_is_freed_once_it_is_dropped():
    tiny = build_uncached("gemma4")
    for route in ROUTES:
        generate(tiny, tiny.encode(tiny.conversation()), route, "contrastive", {})
    weight = weakref.ref(get_head(tiny.model).weight)
    del tiny
    gc.collect()
    assert weight() is None


ENCODERS = {
    "qwen2_5_omni": ["visual", "audio_tower"],
    "qwen3_omni_moe": ["visual", "audio_tower"],
    "gemma3n": ["vision_tower", "audio_tower"],
    "gemma4": ["vision_tower", "audio_tower"],
    "phi4_multimodal": ["img_processor", "encoder"],
    "muse_spark": ["vision_tower", "audio_tower"],
}


@pytest.mark.parametrize("family", ENCODERS)
@pytest.mark.parametrize("mode", ["msa", "contrastive", "mad", "balanced"])
@pytest.mark.parametrize("route", ROUTES)
def test_each_encoder_runs_once(family, mode, route):
    """Beside a processor, the plain generate() runs them too."""
    tiny = build_uncached(family)
    options = get_mode_options(tiny, mode)
    generate(tiny, tiny.encode(tiny.conversation(1)), route, mode, options, max_new_tokens=1)  # Any one-off probing.
    runs = []
    for encoder_name in ENCODERS[family]:
        encoder = next(module for name, module in tiny.model.named_modules() if name.rpartition(".")[2] == encoder_name)
        encoder.register_forward_hook(lambda *_, encoder_name=encoder_name: runs.append(encoder_name))
    inputs = tiny.encode(tiny.conversation())
    generate(tiny, inputs, route, mode, options)
    assert sorted(runs) == sorted(ENCODERS[family] * (1 if route == "wrapper" else 2))


@pytest.mark.parametrize("family", PAIR)
@pytest.mark.parametrize("route", ROUTES)
def test_threads_share_one_model(family, route):
    """The threads meet after every step, so that their calls really interleave."""
    tiny = build(family)
    jobs = [("contrastive", 0), ("msa", 1), ("balanced", 2), ("plain", 4)]
    oracles = [Oracle(tiny, remove_evidence_marks(tiny.conversation(seed))) for _, seed in jobs]
    inputs = [oracle.get_inputs() for oracle in oracles]
    options = {mode: get_mode_options(tiny, mode) for mode, _ in jobs}
    models = {mode: omnisteer.wrap(tiny.model, mode, processor=tiny.processor, **options[mode]) for mode in MODES}
    barrier = threading.Barrier(len(jobs), timeout=60)

    def synchronize(_, scores):
        barrier.wait()
        return scores

    def run(job, inputs):
        mode = job[0]
        if route == "processor" and mode != "plain":
            return generate(tiny, inputs, route, mode, options[mode], logits_processor=[synchronize])
        return models.get(mode, tiny.model).generate(**inputs, logits_processor=[synchronize], **SCORED)

    with ThreadPoolExecutor(len(jobs)) as pool:
        outputs = list(pool.map(run, jobs, inputs))
    for (mode, _), oracle, output in zip(jobs, oracles, outputs, strict=True):
        assert_exact(output, oracle, mode, options[mode])
