"""Tensors as kernels need them: with their values in memory, and allocated in little host time."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from headway.runtime.private_torch import current_gpu, empty_on_current_gpu, is_zero_tensor


def is_lazy(x: Tensor) -> bool:
    """PyTorch may keep a negation as a flag, and zeros with no memory at all."""
    return x.is_neg() or is_zero_tensor(x)


def materialised(x: Tensor) -> Tensor:
    """`x`, or a copy that a kernel can read."""
    return torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x) if is_lazy(x) else x


class Blank(NamedTuple):
    """A tensor with no gaps that is allocated on every call. `gpu` is its device's index, if that is a GPU."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    gpu: int | None

    @classmethod
    def of(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> "Blank":
        strides = tuple(math.prod(max(1, n) for n in shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(tuple(shape), strides, dtype, device, device.index if device.type == "cuda" else None)

    def allocate(self) -> Tensor:
        shape, strides, dtype, device, gpu = self
        if gpu is not None and gpu == current_gpu():
            return empty_on_current_gpu(shape, strides, dtype)
        return torch.empty(shape, dtype=dtype, device=device).as_strided_(shape, strides)
