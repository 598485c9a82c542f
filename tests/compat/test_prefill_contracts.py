"""The private names on which the cache validation depends. tests/inputs/test_media_cache.py covers the processor's."""

import torch

from omnisteer.compat.torch import get_tensor_version


def test_the_tensor_version_counts_in_place_operations():
    tensor = torch.zeros(2)
    assert (get_tensor_version(tensor), get_tensor_version(tensor.add_(1))) == (0, 1)
    with torch.inference_mode():
        assert get_tensor_version(torch.zeros(2)) == 0
