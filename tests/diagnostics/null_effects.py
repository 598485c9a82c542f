"""Simulated runs in which a mode has no true effect.

Each side has its own leaning in each group, which an interval that ignored the groups would miss.
"""

import numpy as np

from omnisteer.diagnostics.intervals import Outcome


def draw_accuracies(random, groups):
    return random.random(len(groups)) < random.beta(1, 1, groups.max() + 1)[groups]


def draw_distances(random, groups):
    return (random.beta(1, 3, groups.max() + 1)[groups] + random.beta(1, 3, len(groups))) / 2


def draw_followed_inputs(random, groups, leaning=(1.3, 0.3, 0.4)):
    return random.multinomial(1, random.dirichlet(leaning, groups.max() + 1)[groups])


def measure_coverage(draw, comparison, count, size, runs):
    """The share of runs, each of `count` groups of `size` samples, in which the change's interval holds zero."""
    random, groups = np.random.default_rng(0), np.repeat(np.arange(count), size)
    outcomes = [comparison(draw(random, groups), draw(random, groups), groups).outcome for _ in range(runs)]
    return outcomes.count(Outcome.NOT_SHOWN) / runs
