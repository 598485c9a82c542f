"""Teaches the audio projector to put a sound where the decoder keeps its label's word."""

import torch
from rich.progress import track
from torch.nn import functional

from omnisteer.models.pocket.loading import PROJECTOR
from omnisteer.models.pocket.modeling import PocketAudioProjector, PocketConfig, PocketForConditionalGeneration
from omnisteer.models.pocket.processing import PocketProcessor

_STEPS, _BATCH = 1500, 32


def word_embedding(model: PocketForConditionalGeneration, processor: PocketProcessor, label: str) -> torch.Tensor:
    """One vector for a label: the mean of its tokens, as long as they are."""
    tokens = model.get_input_embeddings().weight[processor.tokenizer.encode(f" {label}")].detach().float()
    return functional.normalize(tokens.mean(0), dim=0) * tokens.norm(dim=1).mean()


def train_projector(
    config: PocketConfig, frames: list[torch.Tensor], words: torch.Tensor, dtype: torch.dtype
) -> dict[str, torch.Tensor]:
    """Regress each label's `frames`, [clips, frames, features], onto its row of `words`.

    No gradient comes through the decoder: that would let audio learn to shout down the other inputs.
    """
    torch.manual_seed(0)
    inputs = torch.cat(frames)
    labels = torch.repeat_interleave(torch.tensor([len(clips) for clips in frames]))
    spread, centre = torch.std_mean(inputs[:: 1 + len(inputs) // 400].float(), dim=(0, 1))
    for clips in inputs.split(64):
        clips.sub_(centre).div_(spread)
    mean_word, word_spread = words.mean(0), (words - words.mean(0)).std()
    targets = (words - mean_word) / word_spread

    projector = PocketAudioProjector(config)
    optimizer = torch.optim.AdamW(projector.parameters(), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=_STEPS, pct_start=0.1)
    for _ in track(range(_STEPS), "Training the audio projector"):
        chosen = torch.randint(len(inputs), (_BATCH,))
        kept = torch.rand(_BATCH, 1, inputs.shape[-1]) > 0.25  # Dropping whole features carries over to new voices.
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            outputs = projector(inputs[chosen].to(dtype) * (kept / 0.75).to(dtype)).float()
        nearness = -torch.cdist(outputs, targets).square() / targets.shape[1]
        loss = functional.mse_loss(outputs, targets[labels[chosen]])
        loss = loss + 0.3 * functional.cross_entropy(4 * nearness, labels[chosen])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()

    with torch.no_grad():  # Fold both standardisations into the outer layers.
        projector.frame.weight /= spread
        projector.frame.bias -= projector.frame.weight @ centre
        projector.out.weight *= word_spread
        projector.out.bias.mul_(word_spread).add_(mean_word)
    return projector.state_dict(prefix=PROJECTOR)
