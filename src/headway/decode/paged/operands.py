"""Describe a tensor to the paged kernels, which read each through its strides."""

from dataclasses import dataclass

import torch

from headway.call.problem import FP8, as_bshd
from headway.decode.paged.kernels.arguments import Table, Values
from headway.runtime.arguments import Long, Pointer
from headway.runtime.sizes import width_of
from headway.runtime.tensors import Meta


@dataclass(frozen=True)
class Format:
    """How q, K or V is stored. `kind` is "plain", "e4m3" or "e5m2". A tile of it has `width` columns.

    `short_strides` fit 32 bits. A `paired` V is fp8 that is loaded two values to an element: the instruction that
    transposes a tile for the tensor cores moves 16 bits at a time, and single bytes would take a load each.
    """

    kind: str
    dim: int
    width: int
    unit_stride: bool
    short_strides: bool
    paired: bool
    descale: bool
    native_fp8: bool


def format_of(x: Meta, descale: bool = False, native_fp8: bool = False, *, may_pair: bool = False) -> Format:
    dim = x.shape[-1]
    return Format(
        kind={torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}.get(x.dtype, "plain"),
        dim=dim,
        width=width_of(dim),
        unit_stride=x.strides[-1] == 1,
        short_strides=max(x.steps) < 2**32,
        paired=may_pair and x.dtype in FP8 and x.in_vectors and dim >= 32,
        descale=descale,
        native_fp8=native_fp8,
    )


def values_of(name: str, x: Meta, layout: str) -> Values:
    *outer, column = as_bshd(x.steps, layout, 0)
    data = Pointer(name, torch.uint8 if x.dtype in FP8 else x.dtype, x.alignment)
    entry, row, head = (Long(stride, x.alignment // x.dtype.itemsize) for stride in outer)
    return Values(data, entry, row, head, Long(column))


def table_of(name: str, x: Meta | None, *, by_sequence: bool = False) -> Table:
    """A tensor of one axis runs along the items, unless it is `by_sequence`."""
    if x is None:
        return Table(Pointer(None, torch.int32), Long(0), Long(0))
    strides = (*x.steps, 0) if by_sequence else (0, 0, *x.steps)[-2:]
    return Table(Pointer(name, x.dtype, x.dtype.itemsize), *map(Long, strides))
