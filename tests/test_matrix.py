"""Families x inputs x modes: five greedy steps, with log-probabilities within 1e-3 of the oracle's."""

import functools
from itertools import permutations

import pytest
import torch
import transformers as hf

import omnisteer
from omnisteer import methods
from tests.media_files import write_video
from tests.oracle import (
    ROUTES,
    SCORED,
    TOLERANCE,
    Oracle,
    assert_exact,
    assert_same_distribution,
    generate,
    get_mode_options,
    get_reply,
)
from tests.tiny import (
    FAMILIES,
    QUESTION,
    Tiny,
    build,
    make_assistant_turn,
    make_audio,
    make_evidence,
    make_image,
    make_system_turn,
    make_text,
    make_user_turn,
    make_video,
)

WITHOUT_VIDEO = {"gemma3n", "phi4_multimodal", "inkling", "apertus1p5", "qwen2_audio"}
MISSING = {"qwen2_audio": "vision", "qwen2_5_vl": "audio", "smolvlm": "audio"}
MODES = {  # A name: the mode, its options, and the modality that it needs.
    "balanced": ("balanced", {}, None),
    "msa": ("msa", {"lambda_": 0.3}, None),
    "anchored on audio": ("contrastive", {"anchor": "audio"}, "audio"),
    "anchored on vision": ("contrastive", {"anchor": "vision", "alpha": 1.0, "beta": 0}, "vision"),
    "anchored on text": ("contrastive", {"anchor": "text", "beta": 0.01}, "text"),
    "aad": ("aad", {}, "audio"),
    "vcd": ("vcd", {}, "vision"),
    "mad": ("mad", {}, None),
    "cad": ("cad", {"lambda_": 4.0}, None),
}
CONTROLS = ("plain", "msa_reverse", "msa_equal", "msa_random", "msa_random_subspaces", "follow_random")
INPUTS = {  # A conversation with text evidence goes through `prepare`, and any other through the processor alone.
    "image and audio": make_user_turn(make_image(), make_audio(), QUESTION),
    "text evidence": make_user_turn(make_image(1), make_audio(1), make_evidence(1), QUESTION),
    "video": make_user_turn(make_video(), make_audio(2), QUESTION),
    "soundtrack": make_user_turn(make_video(1) | {"sound": make_audio()["audio"]}, QUESTION),
    "several": make_user_turn(
        make_audio(0),
        make_image(0),
        make_text("and "),
        make_image(1),
        make_audio(3),
        make_text("\nor"),
        make_audio(6),
        QUESTION,
    ),
    "question first": make_user_turn(
        make_text("What animal is this? "), make_evidence(2), make_audio(2), make_evidence(3), make_image(2)
    ),
    "earlier turns": make_system_turn("You are small.")
    + make_user_turn(make_image(3), make_text("What is this?"))
    + make_assistant_turn("a cat")
    + make_user_turn(make_evidence(4), make_audio(4), make_text("And this?"))
    + make_assistant_turn("a pig")
    + make_user_turn(QUESTION),
}


def filter_supported_parts(conversation, family):
    """Without the parts that the family cannot take."""
    refused = {"audio": {"audio"}, "vision": {"image", "video"}}.get(MISSING.get(family), set())
    return [turn | {"content": [p for p in turn["content"] if p["type"] not in refused]} for turn in conversation]


def list_cases():
    """The routes alternate, so that every family meets each mode and each input by both."""
    for f, family in enumerate(FAMILIES):
        for i, name in enumerate(INPUTS):
            if family in {"video": WITHOUT_VIDEO, "soundtrack": {*WITHOUT_VIDEO, *MISSING}}.get(name, ()):
                continue
            has_text = any("evidence" in part for turn in INPUTS[name] for part in turn["content"])
            for m, (label, (_, _, needs)) in enumerate(MODES.items()):
                if needs is None or (needs != MISSING.get(family) and (needs != "text" or has_text)):
                    yield family, name, label, ROUTES[(f + i + m) % 2]


@functools.lru_cache(maxsize=1)
def build_prompt(family, name):
    tiny = build(family)
    oracle = Oracle(tiny, filter_supported_parts(INPUTS[name], family))
    marked = "text" in oracle.present
    return oracle, omnisteer.prepare(tiny.processor, oracle.conversation) if marked else oracle.get_inputs()


@pytest.mark.parametrize(("family", "name", "label", "route"), list(list_cases()))
def test_exact(family, name, label, route):
    tiny, (oracle, inputs), (mode, options, _) = build(family), build_prompt(family, name), MODES[label]
    options = get_mode_options(tiny, mode, **options)
    assert_exact(generate(tiny, inputs, route, mode, options, output_logits=route == "wrapper"), oracle, mode, options)


def list_outcomes(oracle, reply, mode, options):
    """The logits that a control may give: one for each result of its draw, if it has one."""
    if mode == "follow_random":
        return [oracle.compute_plain(reply, {modality}) for modality in oracle.present]
    if mode == "msa_random":
        pairs = permutations(range(len(oracle.present | {"text"})), 2)
        return [oracle.compute_msa(reply, boosted=one, suppressed=other, **options) for one, other in pairs]
    if mode == "msa_random_subspaces":
        drawn = methods.make_method(mode, **options).get_basis
        return [oracle.compute_msa(reply, omnisteer.Subspaces(**{name: drawn(name) for name in methods.MODALITIES}))]
    return [oracle.compute_logits(reply, mode, **options)]


@pytest.mark.parametrize("mode", CONTROLS)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_controls_are_exact(family, mode):
    tiny, (oracle, inputs) = build(family), build_prompt(family, "text evidence")
    options = get_mode_options(tiny, mode)
    output = generate(tiny, inputs, ROUTES[(FAMILIES.index(family) + CONTROLS.index(mode)) % 2], mode, options)
    got = torch.cat(output.scores).log_softmax(-1)
    allowed = torch.stack(list_outcomes(oracle, get_reply(output), mode, options)).log_softmax(-1)
    drawn = (allowed - got).nan_to_num().abs().amax(-1).argmin(0)
    assert_same_distribution(got, allowed[drawn, range(len(got))])
    assert mode == "msa_random" or len(drawn.unique()) == 1


def test_the_matrix_holds_every_mode():
    layer_modes = {"fork_merge", "steering_vector"}  # tests/methods/test_layers.py runs these on every family.
    assert {mode for mode, _, _ in MODES.values()} | set(CONTROLS) | layer_modes == set(methods.MODES)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_oracle_feels_every_part(family):
    """Or the matrix could pass with a branch that is wrong."""
    tiny = build(family)
    assert ("video" in tiny.kinds) == (family not in WITHOUT_VIDEO)
    oracle = Oracle(tiny, tiny.conversation())
    assert oracle.present == {"vision", "audio", "text"} - {MISSING.get(family)}
    for index in range(len(oracle.present)):
        other = tiny.conversation()
        other[0]["content"][index] = tiny.conversation(3)[0]["content"][index]
        assert (Oracle(tiny, other).compute_plain([0]) - oracle.compute_plain([0])).abs().max() > 10 * TOLERANCE


class FileOracle(Oracle):
    """The ordinary processor cannot read a video file without torchcodec, so `prepare` encodes each conversation."""

    def _encode(self, conversation):
        (turn,) = conversation
        parts = [
            {"type": "video", "video": p["video"], "soundtrack": True} if "sound" in p else p for p in turn["content"]
        ]
        return omnisteer.prepare(self.tiny.processor, make_user_turn(*parts))


@pytest.mark.parametrize("family", ["qwen2_5_omni", "qwen3_omni_moe", "gemma4", "nemotron_h_omni", "muse_spark"])
@pytest.mark.parametrize(("mode", "route"), [("contrastive", "wrapper"), ("mad", "processor")])
def test_a_video_file_with_its_soundtrack(family, mode, route, tmp_path):
    tiny, path = build(family), str(write_video(tmp_path / "clip.mp4", frames=25))
    oracle = FileOracle(
        tiny, make_user_turn({"type": "video", "video": path, "sound": path}, make_evidence(), QUESTION)
    )
    assert_exact(generate(tiny, oracle.get_inputs(), route, mode, {}), oracle, mode, {})


@pytest.mark.parametrize("route", ROUTES)
def test_qwens_soundtrack_flag_follows_from_the_tokens(route):
    """The processor's output lacks it, and the plain model gives other logits without it."""
    tiny = build("qwen2_5_omni")
    oracle = Oracle(tiny, INPUTS["soundtrack"])
    inputs = {name: value for name, value in oracle.get_inputs().items() if name != "use_audio_in_video"}
    flag = {"use_audio_in_video": True} if route == "processor" else {}
    assert_exact(generate(tiny, inputs, route, "aad", {}, **flag), oracle, "aad", {})


def test_the_pocket_model():
    tiny = Tiny("pocket", *omnisteer.load("pocket"))
    oracle = Oracle(tiny, make_user_turn(make_image(), make_audio(), make_evidence(), QUESTION))
    inputs = omnisteer.prepare(tiny.processor, oracle.conversation)
    for mode in ("msa", "contrastive"):
        options = get_mode_options(tiny, mode)
        for route in ROUTES:
            assert_exact(generate(tiny, inputs, route, mode, options, eos_token_id=None), oracle, mode, options)


def test_smolvlm2_with_its_real_weights_and_its_own_processor_found():
    """Without the image, `User:` becomes `User: ` and the question's first token changes."""
    name = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
    model = hf.AutoModelForMultimodalLM.from_pretrained(name, dtype=torch.float32)
    oracle = Oracle(Tiny(name, model, hf.AutoProcessor.from_pretrained(name)), make_user_turn(make_image(), QUESTION))
    oracle.processor_options = {"do_image_splitting": False}
    model.generation_config.eos_token_id = None
    output = omnisteer.wrap(model, mode="mad").generate(**oracle.get_inputs(), **SCORED)
    assert_exact(output, oracle, "mad", {})
