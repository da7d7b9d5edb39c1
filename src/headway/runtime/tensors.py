"""Tensors as kernels need them: with their values in memory, and allocated in little host time."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headway.runtime.private_torch import current_gpu, empty_on_current_gpu, is_zero_tensor


def is_lazy(x: Tensor) -> bool:
    """PyTorch may keep a negation as a flag, and zeros with no memory at all."""
    return x.is_neg() or is_zero_tensor(x)


def materialised(x: Tensor) -> Tensor:
    """`x`, or a copy that a kernel can read."""
    return torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x) if is_lazy(x) else x


class Meta(NamedTuple):
    """A tensor but for its address. `aligned` says that this is a multiple of 16 bytes."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    strides: tuple[int, ...]
    aligned: bool

    @classmethod
    def traced(cls, x: Tensor) -> "Meta":
        """Enough to check a tensor that may have no memory, but not to launch on it."""
        return cls(x.shape, x.dtype, x.device, (), True)

    @property
    def steps(self) -> tuple[int, ...]:
        """The strides, but 0 for an axis of one element: it then broadcasts, and cannot count against alignment."""
        return tuple(stride * (size > 1) for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def rows_aligned(self) -> bool:
        return self.aligned and all(step * self.dtype.itemsize % 16 == 0 for step in self.steps[:-1])

    @property
    def alignment(self) -> int:
        """Every row's address is a multiple of so many bytes."""
        return 16 if self.rows_aligned else self.dtype.itemsize

    @property
    def in_vectors(self) -> bool:
        """Whether every row can be read 16 bytes at a time."""
        return self.rows_aligned and self.strides[-1] == 1 and self.shape[-1] * self.dtype.itemsize % 16 == 0


def located(tensors: Iterable[Tensor]) -> tuple[list[Tensor], list[int], list[tuple[Any, ...]]]:
    """The tensors `materialised`, their addresses, and the fields of each one's `Meta`, in the least host time."""
    given = [*tensors]
    addresses = [*map(Tensor.data_ptr, given)]
    if not all(addresses) or any(map(Tensor.is_neg, given)):  # quicker than `is_lazy`
        given = [*map(materialised, given)]
        addresses = [*map(Tensor.data_ptr, given)]
    metas = [(x.shape, x.dtype, x.device, x.stride(), not at & 15) for x, at in zip(given, addresses, strict=True)]
    return given, addresses, metas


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

    @property
    def meta(self) -> Meta:
        return Meta(self.shape, self.dtype, self.device, self.strides, True)

    def allocate(self) -> Tensor:
        shape, strides, dtype, device, gpu = self
        if gpu is not None and gpu == current_gpu():
            return empty_on_current_gpu(shape, strides, dtype)
        return torch.empty(shape, dtype=dtype, device=device).as_strided_(shape, strides)
