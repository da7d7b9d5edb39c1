"""Tensors whose memory does not hold their values."""

import torch
from torch import Tensor


def materialised(x: Tensor) -> Tensor:
    """`x`, or a copy that a kernel can read. PyTorch may keep a negation as a flag, and zeros with no memory at all."""
    if x.is_neg() or x._is_zerotensor():
        return torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x)
    return x
