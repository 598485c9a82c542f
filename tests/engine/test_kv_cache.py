import copy

import torch
from transformers import DynamicCache

from omnisteer.engine.runner.kv_cache import KVCacheBatch


def build_batch(cache):
    return KVCacheBatch(cache, torch.ones(2, 1), torch.zeros(2, 1), False)


@torch.no_grad()
def extend(cache, states):
    with build_batch(cache).enable_preallocation():
        return cache.update(states, -states, 0)


def test_a_cache_that_is_preallocated_holds_what_the_librarys_holds():
    actual, reference = DynamicCache(), DynamicCache()
    for count in (3, 1, 1, 40, *[1] * 20):
        states = torch.randn(2, 2, count, 4)
        assert all(map(torch.equal, extend(actual, states), reference.update(states, -states, 0), strict=True))
    assert "update" not in vars(actual.layers[0])


def test_two_copies_do_not_overwrite_each_other():
    one = DynamicCache()
    for _ in range(2):
        extend(one, torch.zeros(2, 2, 1, 4))
    other = copy.copy(one)
    other.layers = [copy.copy(one.layers[0])]
    extend(one, torch.ones(2, 2, 1, 4))
    extend(other, torch.full((2, 2, 1, 4), 2.0))
    assert [cache.layers[0].keys[0, 0, :, 0].tolist() for cache in (one, other)] == [[0, 0, 1], [0, 0, 2]]
