"""Move tiles of q, K and V, and bring them to the dtype of the products. `FORMAT` is an `operands.Format`."""

import triton
import triton.language as tl

from headway.blocks.fp8 import from_e4m3, from_e5m2
from headway.blocks.split_kv import offset_of


@triton.jit
def locate_rows(values, entries, rows, heads):
    cells = values.data + tl.cast(entries, tl.int64) * values.entry_stride
    return cells + tl.cast(heads, tl.int64) * values.head_stride + tl.cast(rows, tl.int64) * values.row_stride


@triton.jit
def _cells(values, rows, live, FORMAT: tl.constexpr):
    STEP: tl.constexpr = 2 if FORMAT.paired else 1
    columns, mask = tl.arange(0, FORMAT.width // STEP)[None, :], live[:, None]
    if FORMAT.dim < FORMAT.width:
        mask &= columns < FORMAT.dim // STEP
    if not FORMAT.unit_stride:
        columns = columns.to(tl.int64) * values.column_stride
    if FORMAT.paired:
        rows = rows.to(tl.pointer_type(tl.uint16))
    return rows[:, None] + columns, mask


@triton.jit
def load_rows(values, rows, live, FORMAT: tl.constexpr):
    """A tile as it is stored, from the pointers `rows`, with zeros as padding and in rows that are not `live`."""
    cells, mask = _cells(values, rows, live, FORMAT)
    return tl.load(cells, mask, 0)


@triton.jit
def store_rows(values, rows, tile, live, FORMAT: tl.constexpr):
    cells, mask = _cells(values, rows, live, FORMAT)
    tl.store(cells, tile, mask)


@triton.jit
def locate_keys(cache, pages, places, kv_head, FORMAT: tl.constexpr):
    SHORT: tl.constexpr = FORMAT.short_strides
    offsets = offset_of(pages, cache.entry_stride, SHORT) + offset_of(places, cache.row_stride, SHORT)
    return cache.data + kv_head.to(tl.int64) * cache.head_stride + offsets


@triton.jit
def load_keys(cache, pages, places, kv_head, present, FORMAT: tl.constexpr):
    return load_rows(cache, locate_keys(cache, pages, places, kv_head, FORMAT), present, FORMAT)


@triton.jit
def widen(tile, FORMAT: tl.constexpr):
    """fp8 becomes float16, exactly."""
    if FORMAT.kind == "e4m3":
        return from_e4m3(tile, FORMAT.native_fp8)
    elif FORMAT.kind == "e5m2":
        return from_e5m2(tile)
    else:
        return tile


@triton.jit
def fit_queries(q, K, FORMAT: tl.constexpr):
    """The queries in the dtype of the products with K, and what each row's products must be multiplied by.

    An fp8 cache widens cheaply only to float16. So bfloat16 queries go there too, each row scaled by the power of two
    that brings its largest value to float16's highest binade but one. That rounds nothing within 2 ** 31 of it.
    """
    if FORMAT.kind == "plain":
        return q.to(K.data.dtype.element_ty), 1.0
    elif q.dtype == tl.bfloat16:
        wide = q.to(tl.float32)
        exponent = tl.maximum(tl.max(wide.to(tl.int32, bitcast=True) >> 23 & 255, 1), 15)
        up, down = (268 - exponent) << 23, (exponent - 14) << 23
        return (wide * up.to(tl.float32, bitcast=True)[:, None]).to(tl.float16), down.to(tl.float32, bitcast=True)
    else:
        return q, 1.0
