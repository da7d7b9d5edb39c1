"""Loads and stores of rows through pointers, for the portable kernels."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from headway.blocks.fp8 import from_e4m3, from_e5m2

# Cards from sm_89 on convert e4m3 themselves.
E5M2, E4M3, NATIVE_E4M3 = tl.constexpr(1), tl.constexpr(2), tl.constexpr(3)


class View(NamedTuple):
    """A tensor `[B, L, H, D]` with 64-bit strides. Rows are contiguous, and start on 16-byte boundaries."""

    base: Any
    entry: Any
    row: Any
    head: Any


class Table(NamedTuple):
    """A tensor with an entry for each sequence, head and row. An axis that is broadcast has stride 0."""

    base: Any
    sequence: Any
    head: Any
    row: Any


@dataclass(frozen=True)
class Widths:
    """The head sizes of q and v, and the powers of two that hold them."""

    dim: int
    width: int
    v_dim: int
    v_width: int


@triton.jit
def row_pointers(view, entry, head, rows):
    return view.base + entry * view.entry + head * view.head + rows * view.row


@triton.jit
def entry_of(table, sequence, head, row):
    return table.base + sequence * table.sequence + head * table.head + row * table.row


@triton.jit
def load_rows(pointers, live, DIM: tl.constexpr, WIDTH: tl.constexpr, FP8: tl.constexpr):
    """A tile `[rows, WIDTH]`, zero in the padding and where not `live`. None means that every row is.

    Bytes of an `FP8` format become float16.
    """
    columns = tl.arange(0, WIDTH)[None, :]
    if live is None:
        if DIM == WIDTH:
            tile = tl.load(pointers[:, None] + columns)
        else:
            tile = tl.load(pointers[:, None] + columns, columns < DIM, 0.0)
    else:
        tile = tl.load(pointers[:, None] + columns, live[:, None] & (columns < DIM), 0.0)
    if FP8 == 0:
        return tile
    elif FP8 == E5M2:
        return from_e5m2(tile)
    else:
        return from_e4m3(tile, FP8 == NATIVE_E4M3)


@triton.jit
def store_rows(pointers, tile, live, DIM: tl.constexpr):
    columns = tl.arange(0, tile.shape[1])[None, :]
    tl.store(pointers[:, None] + columns, tile.to(pointers.dtype.element_ty), live[:, None] & (columns < DIM))


@triton.jit
def load_keys(K, V, work, kv_head, keys, live, W: tl.constexpr, F: tl.constexpr):
    rows = work.kv.start + keys
    k = load_rows(row_pointers(K, work.entry, kv_head, rows), live, W.dim, W.width, F.fp8)
    return k, load_rows(row_pointers(V, work.entry, kv_head, rows), live, W.v_dim, W.v_width, F.fp8)


@triton.jit
def flat_row_pointers(view, flat_rows, heads, size):
    """`row_pointers` for indices into `[B, H, size]`."""
    batch_heads = flat_rows // size
    return row_pointers(view, batch_heads // heads, batch_heads % heads, flat_rows - batch_heads * size)
