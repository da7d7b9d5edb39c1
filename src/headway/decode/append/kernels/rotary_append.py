"""Rotate a step's queries and keys, and write its keys and values to the cache, in one launch."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

# A length beyond every cache, for which attention gives NaN.
NO_ROOM = tl.constexpr(2**31 - 1)


class Heads(NamedTuple):
    """`[entries, rows, heads, size]`, through its strides. A cache's entries are its pages."""

    data: Any
    entry_stride: Any
    row_stride: Any
    head_stride: Any
    stride: Any


class Matrix(NamedTuple):
    data: Any
    row_stride: Any
    stride: Any


class Sizes(NamedTuple):
    """No sequence may grow past `limit` keys. `q_step` is 1 if each query has a position of its own, and else 0."""

    queries: Any
    tokens: Any
    heads: Any
    kv_heads: Any
    pages: Any
    page_size: Any
    limit: Any
    angles: Any
    q_step: Any


@triton.jit
def _at(x, entry, row, heads, columns):
    return x.data + entry * x.entry_stride + row * x.row_stride + heads * x.head_stride + columns * x.stride


@triton.jit
def _rotated(x, b, row, heads, columns, there, cos, sin, position, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr):
    """The first `2 * PAIRS` columns turn in pairs: neighbours if `INTERLEAVED`, and else `PAIRS` apart."""
    values = tl.load(_at(x, b, row, heads, columns), there)
    if PAIRS > 0:
        if INTERLEAVED:
            first, pair, partner = columns % 2 == 0, columns // 2, columns ^ 1
        else:
            first, pair, partner = columns < PAIRS, columns % PAIRS, (columns + PAIRS) % (2 * PAIRS)
        turns = columns < 2 * PAIRS
        c = tl.load(cos.data + position * cos.row_stride + pair * cos.stride, turns, 1.0).to(tl.float32)
        s = tl.load(sin.data + position * sin.row_stride + pair * sin.stride, turns, 0.0).to(tl.float32)
        others = tl.load(_at(x, b, row, heads, partner), there & turns, 0.0).to(tl.float32)
        values = (values.to(tl.float32) * c + others * tl.where(first, -s, s)).to(values.dtype)
    return values


@triton.jit
def _has_pages(table, b, start, tokens, sizes):
    """Whether each of the sequence's `tokens` new keys has a page in the cache."""
    start = tl.where(tokens > 0, start, 0).to(tl.int32)
    stop, outside = tl.cdiv(start + tokens, sizes.page_size), 0
    for first in range(start // sizes.page_size, stop, 32):
        entries = first + tl.arange(0, 32)
        pages = tl.load(table.data + b * table.row_stride + entries * table.stride, entries < stop, 0)
        outside |= tl.max(((entries < stop) & ((pages < 0) | (pages >= sizes.pages))).to(tl.int32), 0)
    return outside == 0


@triton.jit
def rotate_and_append(
    q,
    k,
    v,
    k_cache,
    v_cache,
    q_out,
    starts,
    lengths,
    table,
    cos,
    sin,
    sizes,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    TABLE: tl.constexpr,
    HEADS: tl.constexpr,
):
    """A program owns `HEADS` heads of one row of one sequence: of q, k and v, where each has that row.

    A sequence that does not fit writes nothing to the cache, and gets the length `NO_ROOM`.
    """
    rows = tl.maximum(tl.maximum(sizes.queries, sizes.tokens), 1)
    b, row = (tl.program_id(0) // rows).to(tl.int64), (tl.program_id(0) % rows).to(tl.int64)
    heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    WIDTH: tl.constexpr = triton.next_power_of_2(DIM)
    V_WIDTH: tl.constexpr = triton.next_power_of_2(V_DIM)
    columns, v_columns = tl.arange(0, WIDTH)[None, :], tl.arange(0, V_WIDTH)[None, :]

    start = tl.load(starts + b).to(tl.int64)
    fits = (start >= 0) & (start <= sizes.limit - sizes.tokens)
    if PAIRS > 0:
        fits &= start + (sizes.queries - 1) * sizes.q_step < sizes.angles

    if row < sizes.queries:
        there = (heads < sizes.heads) & (columns < DIM)
        position = tl.where(fits, start + row * sizes.q_step, 0)
        x = _rotated(q, b, row, heads, columns, there, cos, sin, position, PAIRS, INTERLEAVED)
        tl.store(_at(q_out, b, row, heads, columns), x, there)

    if TABLE:
        fits &= _has_pages(table, b, start, tl.where(fits, sizes.tokens, 0), sizes)
    if (row == 0) & (tl.program_id(1) == 0):
        tl.store(lengths + b, tl.where(fits, start + sizes.tokens, NO_ROOM).to(tl.int32))

    if fits & (row < sizes.tokens):
        page, slot = b, (start + row) % sizes.page_size
        if TABLE:
            entry = (start + row) // sizes.page_size
            page = tl.load(table.data + b * table.row_stride + entry * table.stride).to(tl.int64)
        stored = heads < sizes.kv_heads
        keys = _rotated(k, b, row, heads, columns, stored & (columns < DIM), cos, sin, start + row, PAIRS, INTERLEAVED)
        tl.store(_at(k_cache, page, slot, heads, columns), keys, stored & (columns < DIM))
        values = tl.load(_at(v, b, row, heads, v_columns), stored & (v_columns < V_DIM))
        tl.store(_at(v_cache, page, slot, heads, v_columns), values, stored & (v_columns < V_DIM))
