"""Paged attention on Hopper, for calls with prompts among their sequences.

It is the dense Hopper forward's main loop behind another `loader`. A work tile is 64 rows of one KV head for each
warpgroup, over some of their keys. The rows are its query heads at each query. A decode fills only a few rows of the
first warpgroup, which is still quicker than its keys arrive.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.chunks import by_row, side_by_side
from headway.blocks.code import prefetch_code
from headway.blocks.hopper import barrier, fence_async_shared
from headway.blocks.masking import BlockRange
from headway.blocks.overlap import follow
from headway.blocks.pipeline import (
    allocate_ring,
    allocate_tiles,
    allocate_words,
    keep_barriers,
    opaque_zero,
    publish,
    read_words,
    release,
    slot,
    wait_for,
)
from headway.blocks.softmax import join_sink, log_sum_exp, reciprocal
from headway.blocks.tiles import span_between
from headway.blocks.tma import Bounded
from headway.decode.paged.kernels.convert import Bytes, convert_tiles
from headway.decode.paged.kernels.gather import layout_of
from headway.decode.paged.kernels.loader import Sources, next_piece, send_piece
from headway.decode.paged.kernels.pieces import first_work_tiles
from headway.decode.paged.kernels.results import locate_split
from headway.decode.paged.kernels.schedule import read
from headway.decode.paged.kernels.tiles import locate_rows
from headway.dense.common.splits import between
from headway.dense.hopper.forward.group import Shared, owned_by, sum_rows
from headway.dense.hopper.forward.repeats import send_work_tiles
from headway.dense.hopper.row_tiles import STOP, Rows, receive_rows
from headway.dense.hopper.work_tiles import allocate_work_tiles


class Outputs(NamedTuple):
    """`heads` and `queries` are the LSE's last two sizes."""

    results: Any
    heads: Any
    queries: Any
    verdicts: Any
    verdict_ring: Any


@gluon.jit
def _own_rows(work_tile, first, scoring, KEYS: gl.constexpr, F: gl.constexpr):
    work = work_tile.work
    last = gl.minimum((first + 63) // F.group, work.q.length - 1)
    band = span_between(first // F.group, last, work.low, work.high, work.kv.length, KEYS)
    return Rows(work, first, between(BlockRange(band, band, first), work_tile.start, work_tile.end), scoring, ())


@gluon.jit
def _places(own, rows, F: gl.constexpr):
    """Each row's query and head."""
    rows = (own.first + rows).to(gl.uint32)
    return (rows // F.group).to(gl.int32), own.work.head + (rows % F.group).to(gl.int32)


@gluon.jit
def _store_split(results, number, acc, level, row_sum, own, FORM: gl.constexpr, F: gl.constexpr):
    rows = own.first - own.work.first + gl.arange(0, 64, row_sum.type.layout)
    held = rows < own.work.q.size * F.group - own.work.first
    values, levels = locate_split(results, number, rows, FORM)
    columns = gl.arange(0, acc.shape[1], gl.SliceLayout(0, acc.type.layout))[None, :]
    gl.store(by_row(values, acc) + columns, acc, by_row(held, acc))
    gl.store(levels, level, held)
    gl.store(levels + 1, row_sum, held)


@gluon.jit
def _store_rows(out, staging, value, own, FORM: gl.constexpr, F: gl.constexpr):
    """Through `staging`, so that each thread stores 16 bytes at a time. It may take half of the columns at a time."""
    STAGED: gl.constexpr = staging.shape[1]
    LAYOUT: gl.constexpr = layout_of(staging, 4)
    work, value = own.work, value.to(staging.dtype)
    pieces = (value,) if value.shape[1] == STAGED else gl.split(value.reshape(64, 2, STAGED).permute(0, 2, 1))
    queries, heads = _places(own, gl.arange(0, 64, gl.SliceLayout(1, LAYOUT)), F)
    lines = locate_rows(out, work.entry, work.q.start + queries, heads)[:, None]
    for i in gl.static_range(gl.constexpr(len(pieces))):
        barrier()
        staging.store(pieces[i])
        barrier()
        columns = i * STAGED + gl.arange(0, STAGED, gl.SliceLayout(0, LAYOUT))[None, :]
        gl.store(lines + columns, staging.load(LAYOUT), (queries < work.q.size)[:, None] & (columns < FORM.v_dim))


@gluon.jit
def _finish(outputs, staging, sums, verdict, work_tile, own, scale, FORM: gl.constexpr, F: gl.constexpr):
    """Store 64 rows' outputs and LSEs, or a piece's sums."""
    results, work, acc, spoilt = outputs.results, own.work, side_by_side(sums.acc), verdict[0] != 0
    queries, heads = _places(own, gl.arange(0, 64, sums.row_sum.type.layout), F)
    seen = (queries < work.q.length) & ((sums.row_sum != 0) | spoilt)
    level = gl.where(seen, sums.row_max if F.scaled else sums.row_max * scale, float("-inf"))
    row_sum = gl.where(seen, gl.where(spoilt, float("nan"), sums.row_sum * 2.0**-F.lift), 1.0)
    factor = gl.where(spoilt, float("nan"), reciprocal(sums.divisor, True) * verdict[1].to(gl.float32, bitcast=True))
    if work_tile.flat_row >= 0:
        acc = gl.where(by_row(seen, acc), acc * by_row(factor * row_sum, acc), 0.0)
        _store_split(results, work_tile.flat_row, acc, level, gl.where(seen, row_sum, 0.0), own, FORM, F)
    else:
        lse = log_sum_exp(level, row_sum, 1.0, True, True)
        if FORM.sinks:
            kept, lse = join_sink(level, row_sum, read(results.sinks, 0, heads).to(gl.float32))
            factor *= kept
        out = gl.where(by_row(seen, acc), acc * by_row(factor, acc), 0.0)
        _store_rows(results.out, staging, out, own, FORM, F)
        lines = results.lse + (work.entry.to(gl.int64) * outputs.heads + heads) * outputs.queries
        gl.store(lines + (work.q.start + queries), lse, queries < work.q.size)


@gluon.jit
def _negate_queries(shared, n, ME: gl.constexpr):
    q = shared.q[0].index(ME + opaque_zero(n))
    BITS: gl.constexpr = gl.int8 if q.dtype.is_fp8() else gl.int16
    wait_for(shared.q_ring.full, n)
    bits = q.load(layout_of(q, 4)).to(BITS, bitcast=True)
    publish(q, (bits ^ (-0x80 if q.dtype.is_fp8() else -0x8000)).to(q.dtype, bitcast=True))


@gluon.jit
def _group(outputs, shared, scoring, ME: gl.constexpr, HOW: gl.constexpr, MODS: gl.constexpr, F: gl.constexpr):
    P: gl.constexpr = HOW.pipeline
    FORM: gl.constexpr = HOW.form
    OWN: gl.constexpr = owned_by(ME, P, FORM.v_width)
    n, tiles = 0, gl.to_tensor(0)
    work_tile = receive_rows(shared, n)
    while work_tile.mode != STOP:
        own = _own_rows(work_tile, work_tile.work.first + 64 * ME, scoring, shared.k[0].shape[1], F)
        scale = work_tile.more[0].to(gl.float32, bitcast=True)
        if FORM.k.kind != "plain" and not F.scaled:  # a descale may be negative, and raw products' scale may not
            if scale < 0:
                _negate_queries(shared, n, ME)
            scale = gl.where(gl.abs(scale) < 1e-30, 1e-30, gl.abs(scale))
        sums, scale, tiles = sum_rows(shared, work_tile, n, own, tiles, scale, ME, OWN, P, MODS, F)
        wait_for(outputs.verdict_ring.full, n)
        verdict = read_words(slot(outputs.verdicts, n))
        barrier()
        release(outputs.verdict_ring, n)
        if own.first < own.work.q.size * F.group:
            _finish(outputs, shared.out[0].index(ME), sums, verdict, work_tile, own, scale, FORM, F)
        n += 1
        work_tile = receive_rows(shared, n)


@gluon.jit
def _load(sources, shared, HOW: gl.constexpr, F: gl.constexpr):
    # By an atomic, like the later ones. After a plain load, ptxas spills in this loop.
    first = gl.atomic_add(first_work_tiles(sources.queues) + gl.program_id(0), 0, sem="relaxed")
    count = 2 * sources.queues.room * sources.batch.kv_heads
    send_work_tiles(sources, shared, first, count, send_piece, next_piece, HOW, HOW.pipeline.anchored, F)


@gluon.jit
def hopper_paged(
    K, V, steps, Q, batch, queues, scoring, results, HOW: gl.constexpr, MODS: gl.constexpr, F: gl.constexpr
):
    """A persistent program. `HOW` is a `prompts.How`."""
    P: gl.constexpr = HOW.pipeline
    WIDTH: gl.constexpr = HOW.width
    V_WIDTH: gl.constexpr = HOW.form.v_width
    KEYS: gl.constexpr = HOW.cut.keys
    KIND: gl.constexpr = HOW.form.k.kind
    FP8: gl.constexpr = KIND != "plain"
    FP8_Q: gl.constexpr = HOW.form.q.kind != "plain"
    dtype: gl.constexpr = (gl.float8e4nv if KIND == "e4m3" else gl.float8e5) if FP8_Q else Q.data.dtype.element_ty
    SENDERS: gl.constexpr = 1 if HOW.boxed else 128  # each of the loader's threads arrives when its copies have
    options = scoring if len(MODS.functions) > 0 else ()
    prefetch_code("hopper_paged")
    shared = Shared(
        allocate_work_tiles(2, options),
        (allocate_tiles(dtype, P.strips, 64, WIDTH),),
        (allocate_tiles(dtype, P.stages, KEYS, WIDTH),),
        (allocate_tiles(gl.float16 if FP8 else dtype, P.stages, KEYS, V_WIDTH),),
        (),
        (allocate_tiles(results.out.data.dtype.element_ty, P.groups, 64, min(V_WIDTH, 128)),),
        allocate_words(gl.int32, 2 * P.groups, 64),
        allocate_ring(2, 1, P.groups + (1 if FP8 else 0)),
        allocate_ring(1, 32 * HOW.loaders, P.groups),
        allocate_ring(P.stages, 1 if FP8 and not FP8_Q else SENDERS, P.groups),
        allocate_ring(P.stages, 1 if FP8 else SENDERS, P.groups),
    )
    verdicts, verdict_ring = allocate_words(gl.int32, 2, 4), allocate_ring(2, 1, P.groups)
    k, k_ring, v, v_ring = shared.k[0], shared.k_ring, shared.v[0], shared.v_ring
    if FP8:
        v, v_ring = allocate_tiles(gl.uint8, HOW.raw_stages, KEYS, V_WIDTH), allocate_ring(HOW.raw_stages, SENDERS, 1)
    if FP8 and not FP8_Q:
        k, k_ring = allocate_tiles(gl.uint8, HOW.raw_stages, KEYS, WIDTH), allocate_ring(HOW.raw_stages, SENDERS, 1)
    tiles = Bytes(k, v, k_ring, v_ring)
    fence_async_shared()
    follow(F.overlap)
    caches = (Bounded(K, steps[0]), Bounded(V, steps[1])) if HOW.boxed else (K, V)
    sources = Sources(Q, caches[0], caches[1], batch, queues, scoring, tiles, verdicts, verdict_ring)
    outputs = Outputs(results, batch.kv_heads * F.group, batch.queries, verdicts, verdict_ring)
    FIRST: gl.constexpr = 0 if HOW.loaders == 4 or P.groups == 3 else 1
    STOP_AT: gl.constexpr = FIRST + P.groups + (2 if FP8 else 1)
    gl.warp_specialize(
        [
            (_group, (outputs, shared, options, gl.constexpr(2), HOW, MODS, F))
            if P.groups == 3
            else (_load, (sources, shared, HOW, F)),
            (_group, (outputs, shared, options, gl.constexpr(0), HOW, MODS, F)),
            (_group, (outputs, shared, options, gl.constexpr(1), HOW, MODS, F)),
            (convert_tiles, (tiles, shared, KIND)) if FP8 else (_load, (sources, shared, HOW, F)),
            (_load, (sources, shared, HOW, F)),
        ][FIRST:STOP_AT],
        HOW.warps,
        HOW.registers,
    )
    keep_barriers((shared, verdict_ring, tiles if FP8 else ()))
