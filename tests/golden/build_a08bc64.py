"""Wrote tests/golden/a08bc64. Its output is never regenerated: a later release adds a directory of its own.

Usage, with a checkout of a08bc64: PYTHONPATH=CHECKOUT python build_a08bc64.py OUTPUT_DIRECTORY
"""

import os
import shutil
import sys
from contextlib import suppress
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import torch
from click.testing import CliRunner
from omnisteer.bench.local import LocalModel
from omnisteer.pocket.folder import SHIPPED, read_manifest, write_folder
from peft import LoraConfig, get_peft_model

import omnisteer
from omnisteer.bench.probing import probe, save_probes
from omnisteer.bench.sources import load_samples, save_suite
from omnisteer.cli import main
from tests import labelled_media
from tests.tiny import audio, families, fresh, image

root = Path(sys.argv[1]).resolve()
root.mkdir(parents=True)
os.chdir(root)
os.environ["OMNISTEER_CACHE"] = "cache"

families.HIDDEN = 32
tiny = fresh("gemma4")
tiny.model.bfloat16()
tiny.save(Path("checkpoint"))
model, processor = omnisteer.load("checkpoint")
steered = omnisteer.wrap(model, "msa")  # Writes cache/subspaces.

anchors = {
    "vision": [image(seed)["image"] for seed in range(7)],
    "audio": [audio(seed)["audio"] for seed in range(7)],
    "text": [f"It is number {number * 37}." for number in range(7)],
}
omnisteer.calibrate(model, processor, anchors, rank=3).save("subspaces.safetensors")
torch.manual_seed(0)
lora_config = LoraConfig(r=2, target_modules=r".*language_model.*\.up_proj", init_lora_weights=False)
peft_model = get_peft_model(omnisteer.load("checkpoint")[0], lora_config).eval()
peft_model.save_pretrained("lora")
omnisteer.calibrate(peft_model, processor, anchors, rank=3).save("lora/subspaces.safetensors")

media = labelled_media.write_folder(Path("media"), files=1)
save_suite(load_samples(media, tasks={"conflict": 8, "both": 4, "hear": 2}), "samples")
labelled_media.write_folder(media, files=2)
options = {"max_new_tokens": 12, "batch_size": 4, "progress": False}
omnisteer.evaluate(steered, processor, "samples", modes=["contrastive", "balanced"], out="finished", **options)
answer = LocalModel.answer


def interrupt_after_two_batches(self, jobs):
    yield from islice(answer(self, jobs), 2)
    raise KeyboardInterrupt


with patch.object(LocalModel, "answer", interrupt_after_two_batches), suppress(KeyboardInterrupt):
    omnisteer.evaluate(steered, processor, "samples", modes=["contrastive"], out="interrupted", **options)

options["max_new_tokens"] = 3
save_probes(probe(model, processor, media, tasks={"conflict": 40}, **options), "finished")
omnisteer.tune(model, processor, media, modes=["contrastive:alpha=1"], out="tuned", limit=48, **options)
assert CliRunner().invoke(main, ["label", "finished", "--out", "sheet.csv", "--size", "12"]).exit_code == 0

layer = "model.language_model.layers.0.mlp.up_proj"
weights = {f"{layer}.up": torch.arange(6.0).view(3, 2), f"{layer}.down": torch.arange(8.0).view(2, 4) / 4}
write_folder(Path("pocket"), read_manifest(SHIPPED), weights)

shutil.rmtree(media)
for path in [*root.rglob("*.html"), *root.rglob("run.lock"), *root.rglob("README.md")]:
    path.unlink()
for path in root.rglob("*.json*"):  # Media paths become relative to `root`.
    path.write_bytes(path.read_bytes().replace(f"{root}/".encode(), b""))
