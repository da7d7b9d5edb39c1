"""The steps of a program of the float32 kernel, the loader that serves them, and the storing of its results."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.chunks import slot_in
from headway.blocks.hopper import mbarrier
from headway.blocks.masking import key_range, plan_range, tile_at
from headway.blocks.pipeline import accumulator_layout, slot, wait_until_free
from headway.blocks.rows import backward_statistics, load_row_statistics
from headway.blocks.tiles import flat_row, row_span
from headway.blocks.views import row_pointers
from headway.dense.common.splits import heads_of, origin_of, share, store_split
from headway.dense.hopper.float32.pieces import publish_pieces, read_rows


class Shared(NamedTuple):
    """Shared memory. `kept` has two tiles, in pieces. `ring` serves two tiles of `streamed` at a time, and where those
    are rows, their levels and deltas in `statistics`."""

    kept: Any
    streamed: Any
    statistics: Any
    ring: Any
    handover: Any


class Call(NamedTuple):
    work: Any
    batch: Any
    order: Any
    scale: Any
    lse: Any
    delta: Any


@gluon.jit
def range_of(call, head, STEP: gl.constexpr, JOB: gl.constexpr, F: gl.constexpr):
    """The program's block range in a query head, and its count of steps."""
    work, args = call.work, call.batch.score_args
    if JOB == "dkdv":
        block_range = plan_range(row_span(work, work.first, STEP, 64), work, head, work.first, args, STEP, F)
    else:
        block_range = key_range(work, work.first, args, 128 if JOB == "out" else 64, STEP, F)
    block_range = share(block_range, work, call.order, F)
    return block_range, block_range.steps.end - block_range.steps.start


@gluon.jit
def tile_of(block_range, i, STEP: gl.constexpr, JOB: gl.constexpr, F: gl.constexpr):
    """Rows go from the last, as in the 16-bit backward."""
    return tile_at(
        block_range, block_range.steps.end - 1 - i if JOB == "dkdv" else block_range.steps.start + i, STEP, F
    )


@gluon.jit
def indices(STEP: gl.constexpr):
    """Along a group's own 64 rows or keys, and along a step's."""
    LAYOUT: gl.constexpr = accumulator_layout(STEP)
    return gl.arange(0, 64, gl.SliceLayout(1, LAYOUT)), gl.arange(0, STEP, gl.SliceLayout(0, LAYOUT))


@gluon.jit
def keep(tile, view, work, extent, first, DIM: gl.constexpr):
    """Fill a tile of `kept` with the 64 rows or keys from the `first`."""
    origin = row_pointers(view, work.entry, work.head, extent.start + first)
    publish_pieces(tile, read_rows(origin, view.row, extent.length - first, tile, DIM))


@gluon.jit
def _read(sources, shared, call, block_range, i, JOB: gl.constexpr, W: gl.constexpr, F: gl.constexpr):
    """The values of tensor `i % 2` in step `i // 2`, and for a tile of rows their LSEs and deltas."""
    STEP: gl.constexpr = shared.streamed[0].shape[1]
    origins, strides, length, first_row = sources
    first, second = tile_of(block_range, i >> 1, STEP, JOB, F) * STEP, i & 1 == 1
    stride = gl.where(second, strides[1], strides[0])
    origin = gl.where(second, origins[1], origins[0]) + first * stride
    dim = W.dim if W.dim == W.v_dim else gl.where(second, W.v_dim, W.dim)
    values = read_rows(origin, stride, length - first, shared.streamed, dim)
    if JOB == "dkdv":
        rows = first + gl.arange(0, STEP, gl.BlockedLayout([1], [32], [4], [0]))
        return (values,) + load_row_statistics(call.lse, call.delta, first_row + rows, rows < length)
    else:
        return (values,)


@gluon.jit
def load(views, shared, call, JOB: gl.constexpr, W: gl.constexpr, F: gl.constexpr):
    """It takes the two tensors in turn with the same code, and reads each tile while it cuts the one before."""
    STEP: gl.constexpr = shared.streamed[0].shape[1]
    work, n = call.work, gl.to_tensor(0)
    first_head, heads = heads_of(work, call.batch, call.order, F) if JOB == "dkdv" else (work.head, 1)
    for head in range(first_head, first_head + heads):
        block_range, count = range_of(call, head, STEP, JOB, F)
        if count > 0:
            extent, own = (work.q, head) if JOB == "dkdv" else (work.kv, head // call.batch.group)
            origins = [row_pointers(view, work.entry, own, extent.start) for view in views]
            sources = origins, (views[0].row, views[1].row), extent.length, flat_row(call.batch, work, head, 0)
            ahead = _read(sources, shared, call, block_range, gl.to_tensor(0), JOB, W, F)
            for i in range(2 * count):
                values = ahead
                ahead = _read(sources, shared, call, block_range, gl.minimum(i + 1, 2 * count - 1), JOB, W, F)
                wait_until_free(shared.ring, n >> 1)
                if JOB == "dkdv":
                    level, delta = backward_statistics(values[1], values[2], F)
                    slot(shared.statistics, n).store(gl.where(i & 1 == 1, delta, level))
                publish_pieces(slot_in(shared.streamed, n), values[0])
                mbarrier.arrive(slot(shared.ring.full, n >> 1))
                n += 1


@gluon.jit
def store(result, sums, factor, call, first, DIM: gl.constexpr, JOB: gl.constexpr, F: gl.constexpr):
    """64 rows of `sums` times their `factor`, from the `first`. A hidden row is exactly 0."""
    work, extent = call.work, call.work.kv if JOB == "dkdv" else call.work.q
    rows = first + gl.arange(0, 64, gl.SliceLayout(1, sums.type.layout))
    columns = gl.arange(0, sums.shape[1], gl.SliceLayout(0, sums.type.layout))
    sums = gl.where((rows < extent.length)[:, None], sums * factor, 0.0)
    if F.split:
        at = origin_of(call.batch, work, call.order, JOB == "dkdv", F) + rows
        store_split(result, at, columns, sums, rows < extent.size, sums.shape[1])
    else:
        cells = row_pointers(result, work.entry, work.head, extent.start + rows)[:, None] + columns[None, :]
        gl.store(cells, sums, (rows < extent.size)[:, None] & (columns < DIM)[None, :])
