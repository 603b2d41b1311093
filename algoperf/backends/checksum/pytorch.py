"""Computes a 64-bit checksum of a tensor's bytes, on the device that holds the tensor."""

import torch
from torch import Tensor

_PIECE_BYTES = 1 << 24  # Hashing piece by piece keeps the temporary tensors small.
# The constants of SplitMix64 (Steele et al., 2014), as signed numbers.
_GAMMA = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = (30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1)


def checksum_on_device(tensor: Tensor) -> int:
    """Returns the sum of a hash of each 8 bytes and their position.

    The hash is one to one, so a change to a single value always changes the sum. Sums of whole
    numbers do not round, so every device gives the same.
    """
    content = tensor.detach().reshape(-1).contiguous().view(torch.uint8)
    total = torch.full((), len(content), dtype=torch.int64, device=content.device)
    for start in range(0, len(content), _PIECE_BYTES):
        piece = content[start : start + _PIECE_BYTES]
        words = torch.cat([piece, piece.new_zeros(-len(piece) % 8)]).view(torch.int64)
        words += torch.arange(start, start + len(words), device=words.device).mul_(_GAMMA)
        for shift, factor in _ROUNDS:
            words ^= (words >> shift) & ((1 << 64 - shift) - 1)  # The mask drops the sign's bits.
            words *= factor
        total += words.sum()
    return int(total)
