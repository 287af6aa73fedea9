"""``cache_compact`` of layers that share their memory."""

import pytest
import torch

import mtp_ops


def compact(*caches):
    zero = torch.zeros(1, dtype=torch.int64, device=caches[0].device)
    mtp_ops.cache_compact(caches, zero, zero, zero.new_tensor([[0, 2, 3]]))


def entries(device):
    return torch.arange(4.0, device=device)[None, :, None].repeat(1, 1, 8)


def test_a_cache_that_is_listed_twice_is_compacted_once(device):
    cache = entries(device)
    compact(cache, cache, cache[:])
    assert cache[0, :3, 0].tolist() == [0, 2, 3]


def test_values_that_lie_within_the_keys_are_refused(device):
    keys = entries(device)
    with pytest.raises(ValueError, match=r"cache\[0\] and cache\[1\] overlap"):
        compact(keys, keys[..., :4])
    assert torch.equal(keys, entries(device))
