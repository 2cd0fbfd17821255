"""Tells whether a tensor has changed, on the device that holds it.

A tensor's own version counter misses writes through `.data`, which is how scripts set rows.
"""

import functools

import torch
import xxhash

from rollout_client.publishing import sharding

_WORDS = 2**21  # in one pass, which takes 8 bytes for each


def checksum(tensors: dict[str, torch.Tensor]) -> str:
    """Of a sharded tensor, this rank's part counts."""
    state = xxhash.xxh3_128()
    for name, tensor in tensors.items():
        local = sharding.local(tensor)
        state.update(repr((name, tuple(tensor.shape), tensor.dtype)).encode())
        if local.numel() and not local.is_meta:
            data = local.reshape(-1).view(torch.uint8)
            state.update((data if data.is_cpu else weighted_sums(data).cpu()).numpy().data)
    return state.hexdigest()


def weighted_sums(data: torch.Tensor) -> torch.Tensor:
    """A few numbers that stand for these bytes, so that the bytes need not leave a GPU."""
    in_words = len(data) % 4 == data.storage_offset() % 4 == 0
    words, weights = data.view(torch.int32) if in_words else data, _weights(data.device)
    return torch.stack([(part * weights[: len(part)]).sum() for part in words.split(_WORDS)])


@functools.cache
def _weights(device: torch.device) -> torch.Tensor:
    """They are odd, so a change to a single word always shows in the sum."""
    generator = torch.Generator().manual_seed(0)
    return (torch.randint(2**62, (_WORDS,), generator=generator, device="cpu") | 1).to(device)
