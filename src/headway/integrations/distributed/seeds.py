"""Dropout for the parts of one call, each of which counts its sequences, heads, rows and keys from 0."""

from torch import Tensor

_ODD = 0x1E3779B97F4A7C15


def seed_for(seed: Tensor, part: int) -> Tensor:
    """Parts differ in their seeds' high bits too, so that a caller's next seed, one higher, repeats none of them."""
    return seed ^ (part * _ODD % 2**63)
