"""Latent decoding on Hopper, for tiles of 64 rows."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy
from triton.language.extra.cuda import gdc_launch_dependents

from headway.device.hopper import barrier, fence_async_shared, mbarrier, warpgroup_mma
from headway.device.pipeline import (
    accumulator_layout,
    allocate_barriers,
    allocate_tiles,
    allocate_words,
    opaque_zero,
    publish,
    slot,
    wait_for,
)
from headway.latent.kernels.gather import (
    copy_queries,
    copy_words,
    first_tile,
    my_run,
    prefetch_batch,
    prefetch_tile,
    read_values,
    take_tile,
)
from headway.latent.kernels.instructions import log2
from headway.latent.kernels.schedule import find_segment, keys_hidden, reciprocal, store_lse, store_output
from headway.latent.kernels.unpack import unpack_rows

PIECES = gl.constexpr(4)
# A row's top may lag this far behind its largest score, in base 2, so that most tiles rescale nothing.
_SLACK = gl.constexpr(4.0)
_ONE = gl.constexpr(0x3F800000)  # a float's bits: a warp finds the least of 32 integers in one instruction


class Stages(NamedTuple):
    """Two tiles of keys, and what goes with their weights: each row's factors for its sums and its output.

    A tile's latents arrive in pieces, the rotary values with the last, and each piece has a barrier in `filled`. Then
    `weighted` flips, and `empty` when both halves of the output have taken the tile in.
    """

    latents: Any
    ropes: Any
    shrinks: Any
    norms: Any
    filled: Any
    weighted: Any
    empty: Any


@gluon.jit
def _piece(tile, INDEX: gl.constexpr, COUNT: gl.constexpr):
    return tile.slice(512 // COUNT * INDEX, 512 // COUNT, 1)


@gluon.jit
def _wait_until_empty(stages, n):
    wait_for(stages.empty, n + 2)  # the phase of tile `n - 2`, which for the first two counts as past


@gluon.jit
def _copy_tile(cache, tile, stages, n, FORM: gl.constexpr):
    _wait_until_empty(stages, n)
    for i in gl.static_range(PIECES):
        copy_words(cache, cache.latent, tile, 512 // PIECES * i, _piece(slot(stages.latents, n), i, PIECES), FORM)
        if i == PIECES - 1:
            copy_words(cache, cache.rope, tile, 0, slot(stages.ropes, n), FORM)
        async_copy.mbarrier_arrive(slot(stages.filled[i], n), increment_count=False)


@gluon.jit
def _unpack_tile(cache, tile, stages, n, FORM: gl.constexpr):
    """Each piece is unpacked while the next is on its way from L2."""
    WIDTH: gl.constexpr = 512 // PIECES
    ahead = read_values(cache, tile, 0, WIDTH, FORM)
    _wait_until_empty(stages, n)
    for i in gl.static_range(PIECES):
        read, ahead = ahead, read_values(cache, tile, WIDTH * (i + 1), WIDTH if i < PIECES - 1 else 64, FORM)
        _piece(slot(stages.latents, n), i, PIECES).store(unpack_rows(read, stages.latents.dtype))
        if i == PIECES - 1:
            slot(stages.ropes, n).store(unpack_rows(ahead, stages.latents.dtype))
        barrier()
        mbarrier.arrive(slot(stages.filled[i], n))


@gluon.jit
def _load(queries, cache, batch, runs, stages, FORM: gl.constexpr, CUT: gl.constexpr):
    run, _ = my_run(queries, batch, runs, CUT)
    tile, at = take_tile(batch, first_tile(batch, run, FORM, CUT), FORM, CUT)
    later, at = take_tile(batch, at, FORM, CUT)
    gdc_launch_dependents()
    for n in range(run.count):
        last, at = take_tile(batch, at, FORM, CUT)
        if FORM.format == "plain":
            _copy_tile(cache, tile, stages, n, FORM)
        else:
            prefetch_tile(cache, later, FORM)
            _unpack_tile(cache, tile, stages, n, FORM)
        tile, later = later, last


@gluon.jit
def _scores(stages, q, n):
    """Each piece is multiplied as it lands, which takes most of a tile's load off its time in a slot."""
    s = gl.zeros([64, 64], gl.float32, accumulator_layout(64))
    for i in gl.static_range(PIECES):
        wait_for(stages.filled[i], n)
        fence_async_shared()
        keys = _piece(slot(stages.latents, n), i, PIECES).permute((1, 0))
        s = warpgroup_mma(_piece(q[0].index(opaque_zero(n)), i, PIECES), keys, s, use_acc=i > 0, is_async=True)
    return warpgroup_mma(q[1].index(opaque_zero(n)), slot(stages.ropes, n).permute((1, 0)), s)


@gluon.jit
def _weigh(queries, CACHE_SCALE, batch, results, runs, stages, q, FORM: gl.constexpr, CUT: gl.constexpr):
    LAYOUT: gl.constexpr = accumulator_layout(64)
    cache_scale = gl.load(CACHE_SCALE) if FORM.format == "fp8" else 1.0
    run, first_row = my_run(queries, batch, runs, CUT)
    rows = first_row + gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))
    lanes = gl.arange(0, 64, gl.SliceLayout(0, LAYOUT))
    sequence, n = run.sequence, 0
    while n < run.count:
        copy_queries(queries, sequence, first_row, q[0].index(0), q[1].index(0))
        async_copy.commit_group()
        segment = find_segment(batch, results, run, sequence, n, CUT)
        hidden = keys_hidden(queries, rows)
        async_copy.wait_group(0)
        fence_async_shared()
        barrier()
        top = gl.full([64], float("-inf"), gl.float32, gl.SliceLayout(1, LAYOUT))
        total = gl.zeros_like(top)
        for tile in range(segment.first, segment.stop):
            s = _scores(stages, q, n) * (queries.scale * cache_scale)
            left = segment.length - tile * 64
            if left < 64 + queries.count:
                s = gl.where(lanes[None, :] < (left - hidden)[:, None], s, float("-inf"))
            largest = gl.max(s, 1)
            new_top = gl.where(largest > top + _SLACK, largest, top)
            finite = gl.where(new_top == float("-inf"), 0.0, new_top)
            p, shrink = gl.exp2(s - finite[:, None]), gl.exp2(top - finite)
            # Every warp must be done with the rotary keys before the weights take their place.
            barrier()
            slot(stages.shrinks, n).store(shrink)
            if tile == segment.stop - 1:
                slot(stages.norms, n).store(reciprocal(total * shrink + gl.sum(p, 1)) * cache_scale)
            publish(slot(stages.ropes, n), p)
            mbarrier.arrive(slot(stages.weighted, n))
            top, total = new_top, total * shrink + gl.sum(p, 1)
            n += 1
        store_lse(queries, results, sequence, segment.slot, rows, top + log2(total))
        sequence += 1


@gluon.constexpr_function
def _sector_layout():
    """An accumulator `[64, 256]` after neighbouring lanes trade values, so that four lanes store a whole sector."""
    registers = [[0, 1], [0, 2], [8, 0], [0, 16], [0, 32], [0, 64], [0, 128]]
    return gl.DistributedLinearLayout(
        registers, [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [64, 256]
    )


@gluon.jit
def _accumulate(queries, batch, results, runs, stages, CUT: gl.constexpr, HALF: gl.constexpr):
    # An instruction of 256 columns would need more registers than the kernel starts with.
    LAYOUT: gl.constexpr = accumulator_layout(128)
    ROWS: gl.constexpr = gl.SliceLayout(1, LAYOUT)
    SECTORS: gl.constexpr = _sector_layout()
    IN_EACH_WARP: gl.constexpr = gl.BlockedLayout([2], [32], [4], [0])
    run, first_row = my_run(queries, batch, runs, CUT)
    sequence, n = run.sequence, 0
    while n < run.count:
        segment = find_segment(batch, results, run, sequence, n, CUT)
        acc = gl.zeros([64, 256], gl.float32, LAYOUT)
        norms = gl.zeros([64], gl.float32, ROWS)
        for _ in range(segment.first, segment.stop):
            wait_for(stages.weighted, n)
            if gl.min(slot(stages.shrinks, n).load(IN_EACH_WARP).to(gl.int32, bitcast=True), 0) < _ONE:
                acc *= slot(stages.shrinks, n).load(ROWS)[:, None]
            norms = slot(stages.norms, n).load(ROWS)
            acc = warpgroup_mma(slot(stages.ropes, n), _piece(slot(stages.latents, n), HALF, 2), acc)
            barrier()
            mbarrier.arrive(slot(stages.empty, n))
            n += 1
        out = gl.convert_layout((acc * norms[:, None]).to(results.out.dtype.element_ty), SECTORS)
        rows = first_row + gl.arange(0, 64, gl.SliceLayout(1, SECTORS))[:, None]
        columns = 256 * HALF + gl.arange(0, 256, gl.SliceLayout(0, SECTORS))[None, :]
        store_output(queries, results, sequence, segment.slot, rows, columns, out, 512)
        sequence += 1


@gluon.jit
def decode_wide(queries, cache, batch, results, runs, FORM: gl.constexpr, CUT: gl.constexpr):
    """A program owns 64 rows and a run of key tiles, and each tile passes through three kinds of warpgroup.

    The first loads or unpacks it. The second scores it, and writes the weights over its rotary keys. Two more each add
    the weighted values to half of the output's columns, while the second is already on the next tile.
    """
    dtype: gl.constexpr = results.out.dtype.element_ty
    prefetch_batch(batch, FORM)
    filled = ()  # type: tuple[Any, ...]
    for _ in gl.static_range(PIECES):
        filled += (allocate_barriers(2, 128 if FORM.format == "plain" else 1),)  # each thread's `cp.async` arrives
    stages = Stages(
        allocate_tiles(dtype, 2, 64, 512),
        allocate_tiles(dtype, 2, 64, 64),
        allocate_words(gl.float32, 2, 64),
        allocate_words(gl.float32, 2, 64),
        filled,
        allocate_barriers(2, 1),
        allocate_barriers(2, 2),
    )
    q = allocate_tiles(dtype, 1, 64, 512), allocate_tiles(dtype, 1, 64, 64)
    gl.warp_specialize(
        [
            (_weigh, (queries, cache.scales.data, batch, results, runs, stages, q, FORM, CUT)),
            (_load, (queries, cache, batch, runs, stages, FORM, CUT)),
            (_accumulate, (queries, batch, results, runs, stages, CUT, gl.constexpr(0))),
            (_accumulate, (queries, batch, results, runs, stages, CUT, gl.constexpr(1))),
        ],
        [4, 4, 4],
        [64 if FORM.format == "plain" else 96, 160, 160],
    )
