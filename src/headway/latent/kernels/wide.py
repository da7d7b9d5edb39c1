"""Latent decoding on Hopper, for tiles of 64 rows."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.device.hopper import barrier, fence_async_shared, mbarrier, warpgroup_mma
from headway.device.pipeline import (
    accumulator_layout,
    allocate_barriers,
    allocate_words,
    publish,
    release,
    slot,
    wait_for,
)
from headway.latent.kernels.loader import allocate_keys, key_dtype, load_keys, my_run, prefetch_places
from headway.latent.kernels.queries import allocate_queries, load_queries, prefetch_queries
from headway.latent.kernels.schedule import find_segment, keys_hidden, reciprocal, store_lse, store_output


class Handover(NamedTuple):
    """What goes with a tile's weights: each row's factor for the sums so far, and its factor for the output."""

    ready: Any
    shrinks: Any
    norms: Any


@gluon.jit
def _score(queries, cache, batch, results, runs, tiles, q, handover, FORM: gl.constexpr, CUT: gl.constexpr):
    LAYOUT: gl.constexpr = accumulator_layout(64)
    cache_scale = gl.load(cache.scales.data) if FORM.format == "fp8" else 1.0
    run, first_row = my_run(queries, batch, runs, CUT)
    rows = first_row + gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))
    lanes = gl.arange(0, 64, gl.SliceLayout(0, LAYOUT))
    hidden = keys_hidden(queries, rows)
    blank = gl.zeros([64, 64], gl.float32, LAYOUT)
    sequence, n = run.sequence, 0
    while n < run.count:
        segment = find_segment(batch, results, run, sequence, n, CUT)
        scales = load_queries(queries, q, sequence, first_row, rows) * cache_scale
        prefetch_queries(queries, sequence + 1, first_row, n + segment.stop - segment.first < run.count, 64)
        top = gl.full([64], float("-inf"), gl.float32, gl.SliceLayout(1, LAYOUT))
        total = gl.zeros_like(top)
        for tile in range(segment.first, segment.stop):
            latent, rope = slot(tiles.latents, n), slot(tiles.ropes, n)
            wait_for(tiles.ring.full, n)
            fence_async_shared()
            # An index that the compiler cannot see through, or it keeps all 36 descriptors of q in registers.
            s = warpgroup_mma(q.rope, rope.permute((1, 0)), blank, use_acc=False, is_async=True)
            s = warpgroup_mma(q.latent, latent.permute((1, 0)), s) * scales[:, None]
            left = segment.length - tile * 64
            if left < 64 + queries.count:
                s = gl.where(lanes[None, :] < (left - hidden)[:, None], s, float("-inf"))
            new_top = gl.maximum(top, gl.max(s, 1))
            finite = gl.where(new_top == float("-inf"), 0.0, new_top)
            p, shrink = gl.exp2(s - finite[:, None]), gl.exp2(top - finite)
            top, total = new_top, total * shrink + gl.sum(p, 1)
            # Every warp must be done with the rotary keys before the weights take their place.
            barrier()
            slot(handover.shrinks, n).store(shrink)
            if tile == segment.stop - 1:
                slot(handover.norms, n).store(reciprocal(total) * cache_scale)
            publish(rope, p)
            mbarrier.arrive(slot(handover.ready, n))
            n += 1
        store_lse(queries, results, sequence, segment.slot, rows, top + gl.log2(total))
        sequence += 1


@gluon.jit
def _accumulate(queries, batch, results, runs, tiles, handover, CUT: gl.constexpr, START: gl.constexpr):
    LAYOUT: gl.constexpr = accumulator_layout(128)
    ROWS: gl.constexpr = gl.SliceLayout(1, LAYOUT)
    run, first_row = my_run(queries, batch, runs, CUT)
    sequence, n = run.sequence, 0
    while n < run.count:
        segment = find_segment(batch, results, run, sequence, n, CUT)
        acc = gl.zeros([64, 256], gl.float32, LAYOUT)
        norms = gl.zeros([64], gl.float32, ROWS)
        for _ in range(segment.first, segment.stop):
            wait_for(handover.ready, n)
            acc *= slot(handover.shrinks, n).load(ROWS)[:, None]
            acc = warpgroup_mma(slot(tiles.ropes, n), slot(tiles.latents, n).slice(START, 256, dim=1), acc)
            norms = slot(handover.norms, n).load(ROWS)
            barrier()
            release(tiles.ring, n)
            n += 1
        rows = first_row + gl.arange(0, 64, ROWS)[:, None]
        columns = START + gl.arange(0, 256, gl.SliceLayout(0, LAYOUT))[None, :]
        store_output(queries, results, sequence, segment.slot, rows, columns, acc * norms[:, None], 512)
        sequence += 1


@gluon.jit
def decode_wide(queries, cache, batch, results, runs, FORM: gl.constexpr, CUT: gl.constexpr, X: gl.constexpr):
    """A program owns 64 rows and a run of key tiles, and each tile passes through three kinds of warpgroup.

    The first loads it. The second scores it, and writes the weights over its rotary keys. Two more each add the
    weighted values to half of the output's columns, while the second is already on the next tile.
    """
    prefetch_places(batch, FORM, X)
    dtype: gl.constexpr = key_dtype(FORM.format, queries.latent.data.dtype.element_ty)
    tiles, q = allocate_keys(dtype, 2, FORM), allocate_queries(dtype, 64)
    handover = Handover(allocate_barriers(2, 1), allocate_words(gl.float32, 2, 64), allocate_words(gl.float32, 2, 64))
    gl.warp_specialize(
        [
            (load_keys, (queries, cache, batch, runs, tiles, FORM, CUT, X)),
            (_score, (queries, cache, batch, results, runs, tiles, q, handover, FORM, CUT)),
            (_accumulate, (queries, batch, results, runs, tiles, handover, CUT, gl.constexpr(0))),
            (_accumulate, (queries, batch, results, runs, tiles, handover, CUT, gl.constexpr(256))),
        ],
        [4, 4, 4],
        [X.regs, 160, 160],
    )
