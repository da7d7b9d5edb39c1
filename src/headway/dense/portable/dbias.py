"""The bias's gradient, for any bias on any back end."""

import triton
import triton.language as tl

from headway.blocks.dropout import score_gradient
from headway.blocks.masking import plan_range, tile_at
from headway.blocks.overlap import follow
from headway.blocks.products import dots
from headway.blocks.rows import backward_statistics, load_row_statistics
from headway.blocks.score_mod import times_gain
from headway.blocks.softmax import weights
from headway.blocks.tiles import Span, clamp, flat_row, key_span, sequence_at, tile_of
from headway.blocks.views import load_keys, load_rows, row_pointers
from headway.dense.portable.scores import scores_by_row


@triton.jit
def summed_over(index, size, whole):
    """What to sum over on one axis: all of it where the bias is broadcast."""
    return tl.where(size == 1, 0, index), tl.where(size == 1, whole, index + 1)


@triton.jit
def range_within(work, key_tiles, score_args, ROWS: tl.constexpr, KEYS: tl.constexpr, F: tl.constexpr):
    """The block range of a tile of rows, cut to a range of key tiles."""
    band = key_span(work, work.first, ROWS, KEYS)
    start = clamp(key_tiles[0], band.start, band.end)
    band = Span(start, band.full_start, band.full_end, clamp(key_tiles[1], start, band.end))
    return plan_range(band, work, work.head, work.first, score_args, KEYS, F)


@triton.jit
def _add_rows(total, fixed, work, key_tiles, W: tl.constexpr, MODS: tl.constexpr, F: tl.constexpr):
    """Add the gradient of a tile of rows, over a range of key tiles."""
    ROWS: tl.constexpr = total.shape[0]
    KEYS: tl.constexpr = total.shape[1]
    Q, K, V, DOUT, LSE, DELTA, batch, scale = fixed
    block_range = range_within(work, key_tiles, batch.score_args, ROWS, KEYS, F)
    for i in range(block_range.steps.end - block_range.steps.start):
        rows, tile = work.first + tl.arange(0, ROWS), tile_at(block_range, block_range.steps.start + i, KEYS, F)
        live, at, keys = rows < work.q.length, work.q.start + rows, tile * KEYS + tl.arange(0, KEYS)
        q = load_rows(row_pointers(Q, work.entry, work.head, at), live, W.dim, W.width, F.fp8)
        dout = load_rows(row_pointers(DOUT, work.entry, work.head, at), live, W.v_dim, W.v_width, F.fp8)
        k, v = load_keys(K, V, work, work.head // batch.group, keys, keys < work.kv.length, W, F)
        lse, delta = load_row_statistics(LSE, DELTA, flat_row(batch, work, work.head, rows), live)
        level, delta = backward_statistics(lse, delta, F)
        s, gain, place = scores_by_row(q, k, work, rows, block_range, tile, scale, batch.score_args, True, MODS, F)
        p = weights(s, level[:, None], scale, F.scaled)
        ds = score_gradient(p, dots(dout, v), delta[:, None], place, batch.score_args, F)
        total += times_gain(ds, gain, F) if F.custom_gain else ds  # only a user's function comes after the bias
    return total


@triton.jit
def bias_gradient(
    Q,
    K,
    V,
    DOUT,
    LSE,
    DELTA,
    DBIAS,
    shape,
    batch,
    scale,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    W: tl.constexpr,
    MODS: tl.constexpr,
    F: tl.constexpr,
):
    """A program owns one tile of the contiguous gradient, whose `shape` has four axes. It finds dS again for every
    sequence, head, row and key over which that tile is broadcast, and so sums in a fixed order and with no temporary.

    With `F.split` the grid is repeated for each share of the sequences, and `DBIAS` has a float32 copy for each.
    """
    follow(F.overlap)
    row_tiles, key_tiles = tl.cdiv(shape[2], ROWS), tl.cdiv(shape[3], KEYS)
    batch_head, tile = tl.program_id(0) // (row_tiles * key_tiles), tl.program_id(0) % (row_tiles * key_tiles)
    sequences = summed_over(batch_head // shape[1], shape[0], batch.count)
    if F.split:
        splits, split = tl.num_programs(0) // (shape[1] * row_tiles * key_tiles), batch_head // shape[1]
        each, spare = batch.count // splits, batch.count % splits
        sequences = split * each + tl.minimum(split, spare), (split + 1) * each + tl.minimum(split + 1, spare)
    heads = summed_over(batch_head % shape[1], shape[1], batch.heads)
    down, across = summed_over(tile // key_tiles, shape[2], 2**30), summed_over(tile % key_tiles, shape[3], 2**30)
    total, fixed = tl.zeros([ROWS, KEYS], tl.float32), (Q, K, V, DOUT, LSE, DELTA, batch, scale)
    for i in range(sequences[0], sequences[1]):
        sequence = sequence_at(batch, i * 0 if F.packed else i, i, F)
        for head in range(heads[0], heads[1]):
            for row_tile in range(down[0], tl.minimum(down[1], tl.cdiv(sequence.q.length, ROWS))):
                total = _add_rows(total, fixed, tile_of(sequence, head, row_tile * ROWS, 0), across, W, MODS, F)
    if shape[2] == 1:
        total = tl.broadcast_to(tl.sum(total, 0, keep_dims=True), ROWS, KEYS)
    if shape[3] == 1:
        total = tl.broadcast_to(tl.sum(total, 1, keep_dims=True), ROWS, KEYS)
    rows, keys = down[0] * ROWS + tl.arange(0, ROWS)[:, None], across[0] * KEYS + tl.arange(0, KEYS)[None, :]
    cells = DBIAS + (batch_head.to(tl.int64) * shape[2] + rows) * shape[3] + keys
    tl.store(cells, total.to(DBIAS.dtype.element_ty), (rows < shape[2]) & (keys < shape[3]))
