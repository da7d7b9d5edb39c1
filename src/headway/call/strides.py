"""Which tensors the kernels can address in place."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from headway.call.problem import MAX_ROWS, Problem, as_bshd
from headway.call.stacking import always_stacks, stacked, stacked_strides
from headway.runtime.sizes import cdiv


def outer_strides(problem: Problem, name: str, strides: tuple[int, ...]) -> tuple[int, ...]:
    """The strides of the named tensor's entries, rows and heads. That of an axis of size 1 means nothing, and is 0."""
    layout = problem.options.layout
    sizes = as_bshd(problem.shape_of(name), layout, 1)[:3]
    return tuple(stride * (size > 1) for size, stride in zip(sizes, as_bshd(strides, layout, 0), strict=False))


def within_reach(sizes: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether so many entries, rows and heads have distinct rows, and suit the descriptors of `blocks.tma`."""
    (entries, size, heads), (entry, row, head), unit = sizes, strides, math.gcd(*strides)
    reach = (entries - 1) * entry + size * row + (heads - 1) * head
    return (size <= 1 or row > 0) and max(row, unit) < 2**33 and reach <= (MAX_ROWS + 2**19) * unit


def addressable(problem: Problem, name: str, strides: tuple[int, ...]) -> bool:
    """Whether rows are contiguous, distinct, a multiple of 16 bytes apart, and within reach of a 32-bit coordinate."""
    if always_stacks(problem):
        problem, strides = stacked(problem), stacked_strides(problem, name, strides)
    *sizes, dim = as_bshd(problem.shape_of(name), problem.options.layout, 1)
    outer = outer_strides(problem, name, strides)
    in_vectors = (dim <= 1 or strides[-1] == 1) and math.gcd(*outer) * problem.dtype_of(name).itemsize % 16 == 0
    return in_vectors and within_reach(sizes, outer)


def padded_row(dim: int, dtype: torch.dtype) -> int:
    """The values in a row of an addressable copy: a multiple of 8, and of 16 bytes."""
    unit = max(8, 16 // dtype.itemsize)
    return cdiv(dim, unit) * unit


def padded_strides(problem: Problem, name: str) -> tuple[int, ...]:
    """Those of an addressable copy of the named tensor."""
    *outer, dim = problem.shape_of(name)
    row = padded_row(dim, problem.dtype_of(name))
    return *(math.prod(outer[axis + 1 :]) * row for axis in range(len(outer))), 1


def padded_like(x: Tensor) -> Tensor:
    """An addressable tensor of the same shape."""
    dim = x.shape[-1]
    return torch.empty((*x.shape[:-1], padded_row(dim, x.dtype)), dtype=x.dtype, device=x.device)[..., :dim]
