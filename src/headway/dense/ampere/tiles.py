"""Tiles that come by `cp.async`, and their products by `mma.sync`. A head is in chunks: see `blocks.chunks`.

A `LAYOUT` says how a product's result is divided among the warps. Triton would choose
that by the tile's shape, and send the softmax through shared memory wherever a head is wider than its tile is tall.
"""

from typing import Any  # noqa: F401

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from headway.blocks.hopper import start_copy
from headway.blocks.pipeline import allocate_tiles, row_layout
from headway.blocks.views import row_pointers
from headway.dense.common.splits import store_split


@gluon.constexpr_function
def result_layout(down, warps):
    """So many of the warps lie `down` the result, and the rest across it."""
    return gl.NVMMADistributedLayout([2, 0], [down, warps // down], [16, 8])


@gluon.constexpr_function
def operand_layout(side, result):
    return gl.DotOperandLayout(side, result, 2)


@gluon.constexpr_function
def _first_chunk(width):
    """In halves, a head of 256 needs fewer registers at a time for its dQ."""
    return min(128, 1 << width.bit_length() - 1)


@gluon.jit
def allocate_heads(dtype: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, WIDTH: gl.constexpr):
    FIRST: gl.constexpr = _first_chunk(WIDTH)
    ring = (allocate_tiles(dtype, COUNT, ROWS, FIRST),)  # type: tuple[Any, ...]
    if FIRST < WIDTH:
        ring += (allocate_tiles(dtype, COUNT, ROWS, WIDTH - FIRST),)
    return ring


@gluon.jit
def zeros(ROWS: gl.constexpr, WIDTH: gl.constexpr, LAYOUT: gl.constexpr):
    FIRST: gl.constexpr = _first_chunk(WIDTH)
    sums = (gl.zeros([ROWS, FIRST], gl.float32, LAYOUT),)  # type: tuple[Any, ...]
    if FIRST < WIDTH:
        sums += (gl.zeros([ROWS, WIDTH - FIRST], gl.float32, LAYOUT),)
    return sums


@gluon.jit
def fetch_rows(view, work, extent, head, first, tile, DIM: gl.constexpr):
    """Start to fill `tile`, with zeros past the sequence's length and the head's size."""
    origin = row_pointers(view, work.entry, head, extent.start + first)
    for i in gl.static_range(gl.constexpr(len(tile))):
        _fetch_chunk(origin, view.row, extent.length - first, tile[i], i * tile[0].shape[1], DIM)


@gluon.jit
def _fetch_chunk(origin, stride, live_rows, chunk, COLUMN: gl.constexpr, DIM: gl.constexpr):
    """A row is a constant `step`, which all threads share, from the thread's `own`. Whole offsets would spill."""
    LAYOUT: gl.constexpr = row_layout(chunk.shape[1], gl.num_warps())
    AT_ONCE: gl.constexpr = 256 // min(64, chunk.shape[1]) * gl.num_warps()
    rows = gl.arange(0, chunk.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    columns = COLUMN + gl.arange(0, chunk.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    own, step = rows & (AT_ONCE - 1), rows & -AT_ONCE
    start_copy(chunk, origin + (own * stride + columns) + step * stride, (step < live_rows - own) & (columns < DIM))


@gluon.jit
def dots(a, b, LAYOUT: gl.constexpr):
    """`a @ b.T`. `a` may be in registers already."""
    ROWS: gl.constexpr = a[0].shape[0]
    COLUMNS: gl.constexpr = b[0].shape[0]
    sums = gl.zeros([ROWS, COLUMNS], gl.float32, LAYOUT)
    for i in gl.static_range(gl.constexpr(len(b))):
        left = a[i] if isinstance(a[i], gl.tensor) else a[i].load(operand_layout(0, LAYOUT))
        sums = mma_v2(left, b[i].permute((1, 0)).load(operand_layout(1, LAYOUT)), sums)
    return sums


@gluon.jit
def add_product(sums, weights, tile, LAYOUT: gl.constexpr):
    """`sums + weights @ tile`, for weights in registers."""
    added = ()  # type: tuple[Any, ...]
    for i in gl.static_range(gl.constexpr(len(tile))):
        added += (mma_v2(weights, tile[i].load(operand_layout(1, LAYOUT)), sums[i]),)
    return added


@gluon.jit
def _store_chunk(result, chunk, work, extent, first, COLUMN: gl.constexpr, DIM: gl.constexpr):
    LAYOUT: gl.constexpr = row_layout(chunk.shape[1], gl.num_warps())
    rows = first + gl.arange(0, chunk.shape[0], gl.SliceLayout(1, LAYOUT))
    columns = COLUMN + gl.arange(0, chunk.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    cells = row_pointers(result, work.entry, work.head, extent.start + rows)[:, None] + columns
    values = gl.convert_layout(chunk.to(result.base.dtype.element_ty), LAYOUT)
    gl.store(cells, values, (rows < extent.size)[:, None] & (columns < DIM))


@gluon.jit
def store_sums(result, sums, factor, work, extent, origin, DIM: gl.constexpr, WIDTH: gl.constexpr, F: gl.constexpr):
    """The program's own rows times their `factor`, or a split's to its scratch, from `origin`. A hidden row is 0."""
    rows = work.first + gl.arange(0, sums[0].shape[0], gl.SliceLayout(1, sums[0].type.layout))
    for i in gl.static_range(gl.constexpr(len(sums))):
        chunk = gl.where((rows < extent.length)[:, None], sums[i] * factor, 0.0)
        if F.split:
            columns = i * sums[0].shape[1] + gl.arange(0, chunk.shape[1], gl.SliceLayout(0, chunk.type.layout))
            store_split(result, origin + rows, columns, chunk, rows < extent.size, WIDTH)
        else:
            _store_chunk(result, chunk, work, extent, work.first, i * sums[0].shape[1], DIM)
