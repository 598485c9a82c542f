"""Add a method of your own, and measure whether it helps."""

import torch

import omnisteer
from omnisteer.methods import Branch, Evidence, Method, Step


@omnisteer.register_method
class Guidance(Method):
    """z = z_full + scale * (z_full - z_none): push away from what the model says without any evidence."""

    scale: float = 1.0

    def branches(self, present: Evidence) -> tuple[Branch, ...]:
        return (Branch(frozenset()),)

    def combine(self, step: Step) -> torch.Tensor:
        return step.full + self.scale * (step.full - step.only())


model, processor = omnisteer.load("pocket")
print(omnisteer.evaluate(omnisteer.wrap(model, Guidance(scale=0.5)), processor, tasks=["hear"], limit=8))
