"""The accuracy rule for one sequence of latent decoding."""

import torch
from torch import Tensor

from headway.testing.accuracy import Standard, decoding_standards


def sequence_standards(q: Tensor, keys: Tensor, scale: float, v_dim: int, causal: bool = True) -> dict[str, Standard]:
    """From q `[Lq, H, D]` and dequantised keys `[Lk, D]`, which all heads share."""
    return decoding_standards(q, keys[None], keys[None, :, :v_dim], scale, causal)


def all_fp8_standard(q: Tensor, keys: Tensor, scale: float, v_dim: int) -> Standard:
    """For the output of a kernel that takes q in e4m3, rounds the weights to it, and sums on the fp8 tensor cores.

    The truth is that of the rounded q, and the baseline's error is one rounding of its largest value to e4m3.
    """
    truth = sequence_standards(q.to(torch.float8_e4m3fn).float(), keys.float(), scale, v_dim)["out"].truth
    return Standard(truth, [truth], torch.float8_e4m3fn, gradient=False)
