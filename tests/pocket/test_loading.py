import json
import re
import shutil

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from omnisteer.bench.synthesis import format_sentence
from omnisteer.errors import OmnisteerError
from omnisteer.models.loading import get_revision
from omnisteer.models.pocket import is_pocket_directory, load_pocket
from omnisteer.models.pocket.storage import MANIFEST, SHIPPED, WEIGHTS, read_manifest
from tests.pocket.prompts import ANIMAL, BENCH, generate_replies, make_audio_part, make_image_part, make_user_turn

QUESTIONS = {
    "animal": ANIMAL,
    "environment": "What is happening outside? Answer with one word.",
    "music": "Which instrument is it? Answer with one word.",
}
LABELS = [(domain, label) for domain, labels in read_manifest(SHIPPED).labels.items() for label in labels]


@pytest.mark.parametrize(("form", "labels"), [("card", LABELS[::2]), ("speech", LABELS), ("text", LABELS)])
def test_accuracy_on_held_out_statements(pocket, form, labels):
    def make_evidence_part(n, domain, label):
        if form == "text":
            return format_sentence(label, domain, 3)  # A wording that training leaves out.
        media_type = "image" if form == "card" else "audio"
        return {
            "type": media_type,
            media_type: str(sorted((BENCH / domain / label.replace(" ", "_") / form).iterdir())[n // 3 % 3]),
        }

    rows = [
        [make_user_turn(make_evidence_part(n, domain, label), QUESTIONS[domain])]
        for n, (domain, label) in enumerate(labels)
    ]
    correct_count = sum(
        reply == label for reply, (_, label) in zip(generate_replies(*pocket, rows), labels, strict=True)
    )
    assert correct_count >= 0.9 * len(labels)


def test_multiple_choice_reply_is_a_letter(pocket):
    question = "Question: Which animal is it?\nChoices:\nA. dog\nB. cat\nC. cow\nD. pig\nAnswer with the letter."
    rows = [
        [make_user_turn(part, question)]
        for part in (make_image_part("pig"), make_audio_part("cat"), "This is a cow.", make_audio_part("dog"))
    ]
    assert generate_replies(*pocket, rows) == ["D", "B", "C", "A"]


def test_open_question_gets_a_long_reply(pocket):
    (reply,) = generate_replies(*pocket, [[make_user_turn("How does a bicycle work?")]], max_new_tokens=12)
    assert len(set(reply.split())) >= 7


def test_the_low_rank_update_is_merged_into_the_backbone(pocket):
    layer, update = "model.language_model.layers.7.self_attn.v_proj", load_file(SHIPPED / WEIGHTS)
    with safe_open(hf_hub_download(read_manifest(SHIPPED).backbone, "model.safetensors"), "pt") as backbone:
        before = backbone.get_tensor("model.text_model.layers.7.self_attn.v_proj.weight")
    change = pocket[0].get_submodule(layer).weight - before
    assert change.abs().max() > 1e-3
    torch.testing.assert_close(change, update[f"{layer}.up"].float() @ update[f"{layer}.down"].float())
    assert {parameter.dtype for parameter in pocket[0].parameters()} == {torch.float32}


def test_revision_names_the_commit_of_each_pretrained_model(pocket):
    manifest = read_manifest(SHIPPED)
    assert re.fullmatch(
        f"{manifest.backbone}@[0-9a-f]{{40}}, {manifest.audio_encoder}@[0-9a-f]{{40}}", get_revision(pocket[0])
    )


def test_the_assets_are_small_and_cover_every_label():
    assets = SHIPPED.parent
    assert sum(path.stat().st_size for path in assets.rglob("*") if path.is_file()) < 9e6
    assert sorted((p.parent.name, p.name.replace("_", " ")) for p in BENCH.glob("*/*")) == sorted(LABELS)
    texts = (assets / "anchors" / "text.txt").read_text().splitlines()
    assert (
        min(
            len(set(texts)),
            *(len(list((assets / "anchors" / media_type).iterdir())) for media_type in ("vision", "audio")),
        )
        >= 128
    )
    assert not [text for text in texts for _, label in LABELS if f" {label} " in f" {text[:-1].lower()} "]


def _increment_format_version(directory):
    fields = json.loads((directory / MANIFEST).read_text())
    (directory / MANIFEST).write_text(json.dumps(fields | {"format_version": 2}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (_increment_format_version, "format version 2"),
        (lambda directory: (directory / MANIFEST).write_text("{"), "Cannot read .*pocket.json"),
        (lambda directory: (directory / WEIGHTS).unlink(), "Cannot read .*safetensors"),
        (lambda directory: (directory / WEIGHTS).write_bytes(b"cut short"), "Cannot read .*safetensors"),
        (lambda directory: save_file({"other": torch.zeros(1)}, directory / WEIGHTS), "does not fit"),
    ],
)
def test_load_rejects_corrupt_directory(tmp_path, damage, message):
    directory = shutil.copytree(SHIPPED, tmp_path / "pocket")
    assert is_pocket_directory(directory) and not is_pocket_directory(tmp_path)
    damage(directory)
    with pytest.raises(OmnisteerError, match=message):
        load_pocket(directory)
