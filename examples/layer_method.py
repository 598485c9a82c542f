"""Define a method that acts at a middle layer, sweep it against MAD, and export a table and a figure."""

import tempfile
from pathlib import Path

import omnisteer
from omnisteer.methods import LayerMethod


@omnisteer.register_method
class AudioInjection(LayerMethod):
    """Adds the audio tokens' mean state to the last prompt token's, at one layer."""

    layer: int = 15
    scale: float = 0.5

    def applies(self, present):
        return "audio" in present

    def select_layers(self, layer_count):
        return [self.layer]

    def edit_layer(self, hidden, context):
        if not context.is_prefill:
            return None
        is_audio = context.get_mask("audio")  # [rows, positions, 1]
        mean = (hidden * is_audio).sum(1, keepdim=True) / is_audio.sum(1, keepdim=True)
        return hidden + self.scale * context.get_mask("prompt_end") * mean


model, processor = omnisteer.load("pocket")
modes = ["audio_injection:scale=0.25|1", "mad"]
report = omnisteer.evaluate(model, processor, modes=modes, baseline="mad", tasks=["hear"], limit=4)
print(report)

directory = Path(tempfile.mkdtemp(prefix="layer-method-"))
print(report.export(directory / "table.tex"), report.export(directory / "figure.pdf"), sep="\n")
