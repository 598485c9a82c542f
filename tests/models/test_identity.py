"""What a model's, a processor's and a method's identity cover, and what is refused when one changes."""

import copy
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from sklearn.linear_model import Ridge

import omnisteer
from omnisteer import OmnisteerError
from omnisteer.bench.backends.local import LocalBackend
from omnisteer.bench.runner import Run
from omnisteer.bench.samples import Part, Sample
from omnisteer.bench.sources import load_samples
from omnisteer.engine.modes import create_model_context, get_method
from omnisteer.engine.tuned import Tuned
from omnisteer.inputs.prompt_options import get_prompt_options
from omnisteer.methods import Method, Plain
from omnisteer.methods.identity import describe_method
from omnisteer.models.identity import compute_fingerprint, describe_processor, get_accepted_fingerprints
from tests.tiny import build, build_subspaces, build_uncached

SAMPLES = [Sample("s", "conflict", (Part("text", "A cow."),), "Which?", "s", {"text": "cow", "image": "dog"})]
METHOD_SOURCE = """
from dataclasses import dataclass
import torch
from omnisteer.methods import Method

SCALE = 2
SETTINGS = {"bias": 3}
CALLS = []

def shift(logits):
    return logits + 4

class Base(Method):
    @torch.no_grad()
    def margin(self, step):
        return step.full - 5

def build_class(offset):
    @dataclass(frozen=True, kw_only=True)
    class Custom(Base):
        name = "custom"
        limit = 6

        def combine(self, step):
            CALLS.append(step)  # A comment.
            return shift(step.full) * SCALE + SETTINGS["bias"] + offset + 7
    return Custom

method = build_class(8)()
"""


@dataclass(frozen=True, kw_only=True)
class WeightedMethod(Method):
    name = "weighted"
    weights: object = None


def build_lora_config(**options):
    return LoraConfig(r=2, target_modules=r".*language_model.*\.up_proj", init_lora_weights=False, **options)


@pytest.fixture(params=["PeftModel", "add_adapter"])
def lora_model(request):
    """A model with the adapters "a" and "b", of which "a" is active."""
    model = build_uncached("gemma4").model
    if request.param == "PeftModel":
        model = get_peft_model(model, build_lora_config(), "a")
        model.add_adapter("b", build_lora_config())
    else:
        for name in "ab":
            model.add_adapter(build_lora_config(), name)
    model.set_adapter("a")
    return model.eval()


def run_evaluation(model, processor, directory, **options):
    return omnisteer.evaluate(model, processor, SAMPLES, out=directory, max_new_tokens=2, progress=False, **options)


def execute_source(source):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return namespace


def test_fingerprint_covers_adapter_state():
    model = get_peft_model(build_uncached("gemma4").model, build_lora_config(), "a")
    assert len(get_accepted_fingerprints(model)) == 2
    with model.disable_adapter():
        assert len(get_accepted_fingerprints(model)) == 1
    model.add_adapter("b", build_lora_config())
    fingerprints = get_accepted_fingerprints(model)
    with model.disable_adapter():
        fingerprints.append(compute_fingerprint(model))
    assert compute_fingerprint(model) == fingerprints[0]
    layer = next(module for module in model.modules() if hasattr(module, "lora_A"))
    for change in (lambda: model.set_adapter("b"), lambda: layer.set_scale("b", 0.5), model.merge_adapter):
        change()
        fingerprints.append(compute_fingerprint(model))
    assert len(fingerprints) == len(set(fingerprints)) == 5


def test_artifacts_of_another_adapter_are_refused(lora_model, tmp_path):
    processor = build("gemma4").processor
    calibration = replace(build_subspaces(), fingerprint=compute_fingerprint(lora_model))
    tuned = Tuned("contrastive", {}, "model", compute_fingerprint(lora_model))
    steered = omnisteer.wrap(lora_model, "msa", processor=processor, subspaces=calibration)
    run_evaluation(lora_model, processor, tmp_path)
    lora_model.set_adapter("b")
    for options in ({"mode": "msa", "subspaces": calibration}, {"tuned": tuned}):
        with pytest.raises(OmnisteerError, match="active PEFT adapters"):
            omnisteer.wrap(lora_model, processor=processor, **options)
    with pytest.raises(OmnisteerError, match="active PEFT adapters"):
        run_evaluation(steered, processor, None)
    with pytest.raises(OmnisteerError, match=r"adapters was \['a'\] and is now \['b'\]"):
        run_evaluation(lora_model, processor, tmp_path)
    lora_model.set_adapter("a")
    get_method(steered).check_model(create_model_context(steered, processor))
    run_evaluation(lora_model, processor, tmp_path)


@pytest.mark.parametrize(
    ("key", "change"),
    [
        ("chat_template", lambda tiny: setattr(tiny.processor, "chat_template", f"A{tiny.processor.chat_template}")),
        ("processor", lambda tiny: setattr(tiny.processor.image_processor, "rescale_factor", 0.01)),
        ("tokenizer", lambda tiny: tiny.tokenizer.add_tokens(["Which"], special_tokens=True)),
        ("repetition_penalty", lambda tiny: setattr(tiny.model.generation_config, "repetition_penalty", 1.3)),
    ],
)
def test_resume_names_the_changed_component(key, change, tmp_path):
    tiny = build_uncached("gemma4")
    run_evaluation(tiny.model, tiny.processor, tmp_path)
    change(tiny)
    with pytest.raises(OmnisteerError, match=f"{key} was"):
        run_evaluation(tiny.model, tiny.processor, tmp_path)


def test_prompt_arguments_enter_the_identity_and_leave_the_processor_unchanged(tmp_path):
    tiny = build("gemma4")
    before = get_prompt_options(tiny.processor)
    run_evaluation(tiny.model, tiny.processor, tmp_path)
    options = {"system_prompt": "Be brief.", "fps": 1, "max_frames": 4, "max_pixels": 9999}
    with pytest.raises(OmnisteerError, match="system_prompt was None and is now 'Be brief.'"):
        run_evaluation(tiny.model, tiny.processor, tmp_path, **options)
    report = run_evaluation(tiny.model, tiny.processor, tmp_path, overwrite=True, **options)
    assert report.results["run"]["prompt_options"].items() >= options.items()
    assert get_prompt_options(tiny.processor) == before
    with pytest.raises(OmnisteerError, match="contradicts"):
        omnisteer.evaluate(
            tiny.model, tiny.processor, SAMPLES, enable_thinking=True, chat_template_kwargs={"enable_thinking": False}
        )


def test_processor_identity_ignores_path_and_earlier_calls(tmp_path):
    tiny = build("gemma4")
    shutil.copytree(tiny.save(tmp_path / "first"), tmp_path / "second")
    first, second = (omnisteer.load(tmp_path / name)[1] for name in ("first", "second"))
    second.tokenizer(["a", "b c d"], padding=True, truncation=True, max_length=2)
    assert describe_processor(first) == describe_processor(second)


@pytest.mark.parametrize("constant", "2345678")
def test_method_identity_covers_code_without_a_source_file(constant):
    original, edited = (execute_source(METHOD_SOURCE.replace(constant, value)) for value in (constant, "9"))
    assert describe_method(original["method"])["code"] != describe_method(edited["method"])["code"]


def test_method_identity_ignores_comments_and_runtime_state():
    original = execute_source(METHOD_SOURCE)
    expected = describe_method(original["method"])
    original["CALLS"].append("called")
    edited = execute_source("\n\n" + METHOD_SOURCE.replace("A comment", "Another comment"))
    assert describe_method(original["method"]) == describe_method(edited["method"]) == expected


def test_method_identity_covers_tensors_and_modules():
    layer = torch.nn.Linear(2, 2)
    values = [torch.ones(2), torch.zeros(2), {"layer": torch.ones(2).bfloat16()}, layer, torch.nn.Linear(2, 2)]
    values += [torch.nn.Dropout(0.1), torch.nn.Dropout(0.2), re.compile("a"), re.compile("b")]
    values += [Ridge().fit([[0], [1]], [0, target]) for target in (1, 2)]
    digests = [describe_method(WeightedMethod(weights=value))["content"]["weights"] for value in values]
    assert len(set(digests)) == len(values)
    assert describe_method(WeightedMethod(weights=copy.deepcopy(layer)))["content"]["weights"] == digests[3]


def test_method_identity_covers_attributes_set_by_a_custom_init():
    class Scaled(Method):
        def __init__(self, scale):
            self.scale = scale

    assert describe_method(Scaled(1)) == describe_method(Scaled(1)) != describe_method(Scaled(2))


def test_method_identity_is_equal_in_another_process():
    """Set order, object addresses and the hash seed differ between processes."""
    source = METHOD_SOURCE.replace("limit = 6", "limit = frozenset('abcdef'), object()")
    script = f"{source}\nfrom omnisteer.methods.identity import describe_method\nprint(describe_method(method)['code'])"
    output = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=Path(__file__).parents[2])
    assert output.strip() == describe_method(execute_source(source)["method"])["code"]


@pytest.mark.parametrize("path_type", [str, Path])
def test_weights_file_is_compared_by_content(path_type, tmp_path):
    tiny, suite = build("gemma4"), load_samples(SAMPLES)

    def run_with_weights(path):
        backend = LocalBackend(tiny.model, tiny.processor, suite.samples, 1)
        backend.use({"plain": Plain(), "weighted": WeightedMethod(weights=path_type(path))})
        Run(suite, {"model": "tiny"}, max_new_tokens=2, progress=False).execute(tmp_path / "run", lambda: backend)

    (path := tmp_path / "weights.bin").write_bytes(b"first")
    run_with_weights(path)
    run_with_weights(path := path.rename(tmp_path / "moved.bin"))
    path.write_bytes(b"second")
    with pytest.raises(OmnisteerError, match="weighted's content.weights was"):
        run_with_weights(path)
