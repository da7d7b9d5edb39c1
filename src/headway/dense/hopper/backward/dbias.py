"""The bias's gradient on Hopper, for a bias that comes in `bias_tiles`."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.dropout import score_gradient
from headway.blocks.hopper import barrier, fence_async_shared, mbarrier, tma_store, tma_store_wait, warpgroup_mma_wait
from headway.blocks.masking import crosses_band, hide_by_bits, hide_outside_ranges, slot_of
from headway.blocks.overlap import follow
from headway.blocks.pipeline import (
    accumulator_layout,
    allocate_ring,
    allocate_tiles,
    allocate_words,
    claim,
    keep_barriers,
    post,
    publish,
    read_words,
    release,
    slot,
    start_product,
    wait_for,
    wait_until_free,
)
from headway.blocks.rows import backward_statistics, load_row_statistics, scores
from headway.blocks.score_mod import Place, modify
from headway.blocks.softmax import weights
from headway.blocks.tiles import flat_row, mask_keys, sequence_at, tile_of
from headway.blocks.tma import Bounded, load_rows
from headway.dense.hopper.bias_tiles import allocate_bias, load_bias
from headway.dense.hopper.work_tiles import allocate_work_tiles, post_work_tile, receive_work_tile
from headway.dense.portable.dbias import range_within, summed_over

# The loader's messages: add a sequence and head's share, store the tile, or stop.
_STOP, _ADD, _STORE = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)


class Shared(NamedTuple):
    """Shared memory. `ring` serves all from `q` to `delta`. `q`, `dout` and `bias` have a tile for each group."""

    work_tiles: Any
    bias: Any
    q: Any
    dout: Any
    k: Any
    v: Any
    level: Any
    delta: Any
    work_ring: Any
    bias_ring: Any
    ring: Any


@gluon.jit
def _send_share(sources, shared, batch, work, key, n, F: gl.constexpr):
    Q, K, V, DOUT, LSE, DELTA = sources
    rows = work.first + gl.arange(0, 128, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    lse, delta = load_row_statistics(LSE, DELTA, flat_row(batch, work, work.head, rows), rows < work.q.length)
    BY_ROWS: gl.constexpr = Q.descriptor.block_type.nbytes + DOUT.descriptor.block_type.nbytes
    arrived = claim(shared.ring, n, 2 * BY_ROWS + K.descriptor.block_type.nbytes + V.descriptor.block_type.nbytes)
    load_rows(K, work, work.kv, work.head // batch.group, key, 0, arrived, slot(shared.k, n))
    load_rows(V, work, work.kv, work.head // batch.group, key, 0, arrived, slot(shared.v, n))
    for i in gl.static_range(2):
        load_rows(Q, work, work.q, work.head, work.first + 64 * i, 0, arrived, slot(shared.q, 2 * n + i))
        load_rows(DOUT, work, work.q, work.head, work.first + 64 * i, 0, arrived, slot(shared.dout, 2 * n + i))
    level, delta = backward_statistics(lse, delta, F)
    slot(shared.level, n).store(level)
    slot(shared.delta, n).store(delta)
    barrier()
    mbarrier.arrive(arrived)


@gluon.jit
def _load(sources, BIAS, shape, shared, batch, F: gl.constexpr):
    """`posts` counts messages, `m` tiles of the bias, and `n` shares."""
    KEYS: gl.constexpr = shared.k.shape[1]
    row_tiles, key_tiles = gl.cdiv(shape[2], 128), gl.cdiv(shape[3], KEYS)
    posts, m, n = 0, 0, 0
    for work_tile in range(gl.program_id(0), shape[0] * shape[1] * row_tiles * key_tiles, gl.num_programs(0)):
        batch_head, row = work_tile // key_tiles // row_tiles, work_tile // key_tiles % row_tiles * 128
        tile = work_tile % key_tiles
        sequences = summed_over(batch_head // shape[1], shape[0], batch.count)
        heads, before = summed_over(batch_head % shape[1], shape[1], batch.heads), n
        for i in range(sequences[0], sequences[1]):
            sequence = sequence_at(batch, i * 0 if F.packed else i, i, F)
            for head in range(heads[0], heads[1]):
                work = tile_of(sequence, head, row, 0)
                block_range = range_within(work, (tile, tile + 1), batch.score_args, 128, KEYS, F)
                if block_range.steps.start < block_range.steps.end:
                    if n == before:
                        arrived = claim(shared.bias_ring, m, 2 * BIAS.block_type.nbytes)
                        for j in gl.static_range(2):
                            at = slot(shared.bias, 2 * m + j)
                            load_bias(BIAS, batch.score_args, work, head, row + 64 * j, tile * KEYS, arrived, at)
                    masked = (crosses_band(block_range, tile, F) | (row + 128 > work.q.length)).to(gl.int32)
                    message = (gl.to_tensor(_ADD), tile * KEYS, masked, slot_of(block_range, tile, KEYS, F))
                    post_work_tile(shared.work_ring, shared.work_tiles, posts, work, message)
                    _send_share(sources, shared, batch, work, tile * KEYS, n, F)
                    posts, n = posts + 1, n + 1
        if n == before:  # nothing sees this tile, which only needs room for its zeros
            wait_until_free(shared.bias_ring, m)
            mbarrier.arrive(slot(shared.bias_ring.full, m))
        place = (batch_head // shape[1], batch_head % shape[1], row, tile * KEYS)
        post(shared.work_ring, shared.work_tiles, posts, place + (m,) * 9 + (gl.to_tensor(_STORE),))
        posts, m = posts + 1, m + 1
    post(shared.work_ring, shared.work_tiles, posts, (_STOP,))


@gluon.jit
def _share(shared, work, message, m, n, scale, score_args, ME: gl.constexpr, MODS: gl.constexpr, F: gl.constexpr):
    """One sequence and head's dS, for this group's rows."""
    KEYS: gl.constexpr = shared.k.shape[1]
    LAYOUT: gl.constexpr = accumulator_layout(KEYS)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, LAYOUT)
    key, masked, bits = message[1], message[2], message[3]
    wait_for(shared.ring.full, n)
    s_pending = start_product(slot(shared.q, 2 * n + ME), slot(shared.k, n).permute((1, 0)))
    dp_pending = start_product(slot(shared.dout, 2 * n + ME), slot(shared.v, n).permute((1, 0)))
    level = slot(shared.level, n).slice(64 * ME, 64).load(BY_ROW)
    delta = slot(shared.delta, n).slice(64 * ME, 64).load(BY_ROW)
    s, dp = warpgroup_mma_wait(0, deps=[s_pending, dp_pending])
    release(shared.ring, n)
    rows, columns = work.first + 64 * ME + gl.arange(0, 64, BY_ROW), gl.arange(0, KEYS, gl.SliceLayout(0, LAYOUT))
    at = Place(work, work.head, rows[:, None], key, columns[None, :], slot(shared.bias, 2 * m + ME).load(LAYOUT))
    s, _ = modify(scores(s, scale, F), at, score_args, True, MODS, F)
    if masked != 0:
        s = hide_outside_ranges(mask_keys(s, rows, key, columns, work, F), at, score_args, F)
        s = gl.where(at.rows < work.q.length, s, float("-inf"))
    p = weights(hide_by_bits(s, at, score_args, bits, KEYS, F), level[:, None], scale, F.scaled)
    return score_gradient(p, dp, delta[:, None], at, score_args, F)


@gluon.jit
def _group(DBIAS, shared, scale, score_args, ME: gl.constexpr, MODS: gl.constexpr, F: gl.constexpr):
    KEYS: gl.constexpr = shared.k.shape[1]
    total = gl.zeros([64, KEYS], gl.float32, accumulator_layout(KEYS))
    posts, m, n = 0, 0, 0
    work, message = receive_work_tile(shared.work_ring, shared.work_tiles, posts)
    while message[0] != _STOP:
        wait_for(shared.bias_ring.full, m)
        if message[0] == _ADD:
            total += _share(shared, work, message, m, n, scale, score_args, ME, MODS, F)
            n += 1
        else:
            words, staging = read_words(slot(shared.work_tiles, posts)), slot(shared.bias, 2 * m + ME)
            barrier()
            publish(staging, total)
            tma_store(DBIAS, (words[0], words[1], words[2] + 64 * ME, words[3]), staging)
            tma_store_wait(0)
            release(shared.bias_ring, m)
            total, m = gl.zeros_like(total), m + 1
        release(shared.work_ring, posts)
        posts += 1
        work, message = receive_work_tile(shared.work_ring, shared.work_tiles, posts)


@gluon.jit
def hopper_dbias(
    Q, K, V, DOUT, steps, BIAS, DBIAS, LSE, DELTA, shape, batch, scale, MODS: gl.constexpr, F: gl.constexpr
):
    """A persistent program. A work tile is 128 rows of a tile of keys of the gradient, whose `shape` has four axes.

    Two warpgroups keep its sum, while the loader sends them every sequence and head over which the bias is broadcast.
    The sum leaves through the bias's own place in shared memory.
    """
    shared = Shared(
        allocate_work_tiles(4, batch.score_args),
        allocate_bias(BIAS, 4),
        allocate_tiles(Q.dtype, 4, 64, Q.block_shape[3]),
        allocate_tiles(DOUT.dtype, 4, 64, DOUT.block_shape[3]),
        allocate_tiles(K.dtype, 2, K.block_shape[2], K.block_shape[3]),
        allocate_tiles(V.dtype, 2, V.block_shape[2], V.block_shape[3]),
        allocate_words(gl.float32, 2, 128),
        allocate_words(gl.float32, 2, 128),
        allocate_ring(4, 1, 2),
        allocate_ring(2, 1, 2),
        allocate_ring(2, 2, 2),
    )
    fence_async_shared()
    follow(F.overlap)
    sources = Bounded(Q, steps[0]), Bounded(K, steps[1]), Bounded(V, steps[2]), Bounded(DOUT, steps[3]), LSE, DELTA
    gl.warp_specialize(
        [
            (_load, (sources, BIAS, shape, shared, batch, F)),
            (_group, (DBIAS, shared, scale, batch.score_args, gl.constexpr(0), MODS, F)),
            (_group, (DBIAS, shared, scale, batch.score_args, gl.constexpr(1), MODS, F)),
        ],
        [4, 4],
        [232, 232],
    )
    keep_barriers(shared)
