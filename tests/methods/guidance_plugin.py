"""A user's plugin file: one method without state, and one that holds a trained module."""

import torch
from torch import nn

import omnisteer
from omnisteer.methods import Branch, Method


@omnisteer.register_method
class Guidance(Method):
    """Moves away from the logits without evidence."""

    scale: float = 1.0

    def branches(self, present):
        return (Branch(frozenset()),)

    def combine(self, step):
        return step.full + self.scale * (step.full - step.only())


class ResidualBlock(nn.Module):
    def __init__(self, hidden_size):
        super().__init__()
        activation = nn.Tanh()
        self.layers = nn.Sequential(nn.Linear(hidden_size, 4, bias=False), activation, nn.Dropout(0.5))
        self.layers.extend([nn.Linear(4, hidden_size), activation, nn.LayerNorm(hidden_size)])
        self.register_buffer("offset", torch.randn(hidden_size), persistent=False)
        self.output_activation, self.gain = nn.functional.gelu, 0.5

    def forward(self, hidden):
        return hidden + self.gain * self.output_activation(self.layers(hidden)) + self.offset


@omnisteer.register_method
class LearnedEdit(Method):
    uses_branches = False

    block: nn.Module

    def steer_hidden(self, hidden, present):
        return self.block(hidden)
