import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from sklearn.decomposition import PCA

import omnisteer
from omnisteer import OmnisteerError, Subspaces
from omnisteer.engine.modes import get_method
from omnisteer.methods.msa import calibration
from omnisteer.methods.msa.anchors import load_anchor_conversations
from omnisteer.models.identity import compute_fingerprint
from tests.tiny import build, build_uncached, make_audio, make_image

DATA = {
    "vision": [make_image(seed)["image"] for seed in range(7)],
    "audio": [make_audio(seed)["audio"] for seed in range(7)],
    "text": [f"It is number {number * 37}." for number in range(7)],
}


@pytest.fixture(scope="module")
def calibrated():
    tiny = build("gemma4")
    return tiny, omnisteer.calibrate(tiny.model, tiny.processor, DATA, rank=3)


def test_the_bases_are_the_principal_components_of_the_heads_input(calibrated):
    tiny, subspaces = calibrated
    for modality, conversations in load_anchor_conversations(DATA).items():
        head_inputs = []
        with (
            torch.no_grad(),
            tiny.model.lm_head.register_forward_pre_hook(lambda _, args, to=head_inputs: to.append(args[0])),
        ):
            for conversation in conversations:
                tiny.model(**omnisteer.prepare(tiny.processor, conversation))
        components = torch.from_numpy(PCA(3).fit([state[0, -1].tolist() for state in head_inputs]).components_).float()
        torch.testing.assert_close((components @ subspaces.bases[modality]).abs(), torch.eye(3), atol=1e-2, rtol=0)


def test_file_round_trips_with_version_and_fingerprint(calibrated, tmp_path):
    tiny, subspaces = calibrated
    subspaces.save(tmp_path / "s.safetensors")
    with safe_open(tmp_path / "s.safetensors", "pt") as file:
        assert file.metadata()["format_version"] == "1"
    loaded = Subspaces.load(tmp_path / "s.safetensors")
    assert loaded.fingerprint == compute_fingerprint(tiny.model)
    assert all(torch.equal(loaded.bases[name], basis) for name, basis in subspaces.bases.items())
    assert (
        get_method(omnisteer.wrap(tiny.model, "msa", subspaces=tmp_path / "s.safetensors")).subspaces.digest
        == loaded.digest
    )


def test_one_changed_weight_invalidates_the_calibration(calibrated):
    _, subspaces = calibrated
    other = build_uncached("gemma4").model
    omnisteer.wrap(other, "msa", subspaces=subspaces)
    other.get_decoder().layers[1].mlp.up_proj.weight.data[5, 7] += 0.1
    with pytest.raises(OmnisteerError, match="another model"):
        omnisteer.wrap(other, "msa", subspaces=subspaces)


def test_newer_format_version_is_refused(tmp_path):
    save_file({"text": torch.eye(4)}, tmp_path / "s", {"format": "omnisteer.subspaces", "format_version": "2"})
    with pytest.raises(OmnisteerError, match="format version 2"):
        Subspaces.load(tmp_path / "s")


@pytest.mark.parametrize(
    ("data", "rank", "message"),
    [
        (DATA, 7, "at least 8"),
        (DATA | {"vision": DATA["vision"][:1] * 10}, 6, "span only 4 directions"),  # Five questions on one image.
        (DATA | {"smell": []}, 3, "smell"),
        (DATA | {"vision": ["missing.png"]}, 3, "missing.png"),
        ("no such directory", 3, "no such directory"),
    ],
)
def test_invalid_anchors_raise_with_the_cause(data, rank, message):
    tiny = build("gemma4")
    with pytest.raises(OmnisteerError, match=message):
        omnisteer.calibrate(tiny.model, tiny.processor, data, rank=rank)


def test_wrap_calibrates_once_and_recomputes_a_corrupt_cache_entry(empty_cache, tmp_path, monkeypatch):
    build("gemma4").save(tmp_path / "checkpoint")
    model, _ = omnisteer.load(tmp_path / "checkpoint")
    runs = []

    def load_first_anchors(data):
        runs.append(data)
        return {name: prompts[:20] for name, prompts in load_anchor_conversations(data).items()}

    monkeypatch.setattr(calibration, "load_anchor_conversations", load_first_anchors)
    digest = get_method(omnisteer.wrap(model, mode="msa")).subspaces.digest
    assert get_method(omnisteer.wrap(model, mode="msa", rank=4)).get_basis("audio").shape == (64, 4)
    assert runs == [None]
    (cached,) = (empty_cache / "subspaces").iterdir()
    cached.write_bytes(b"torn")
    assert get_method(omnisteer.wrap(model, mode="msa")).subspaces.digest == digest


def test_an_option_of_msa_under_the_default_mode_names_msa():
    with pytest.raises(omnisteer.OmnisteerError, match=r"no option 'subspaces'.*set the mode to msa\.$"):
        omnisteer.SteeringConfig(subspaces="subspaces.safetensors")
