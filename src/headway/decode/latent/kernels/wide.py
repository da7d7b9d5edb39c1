"""Latent decoding on Hopper, for tiles of 64 rows."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy
from triton.language.extra.cuda import gdc_launch_dependents

from headway.blocks.chunks import by_row
from headway.blocks.hopper import (
    arrive_after_copies,
    barrier,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from headway.blocks.pipeline import (
    accumulator_layout,
    allocate_barriers,
    allocate_ring,
    allocate_tiles,
    allocate_words,
    keep_barriers,
    opaque,
    opaque_zero,
    operand_layout,
    publish,
    release,
    slot,
    wait_for,
    wait_until_free,
)
from headway.decode.latent.kernels.gather import (
    GAP,
    copy_latents,
    copy_queries,
    copy_ropes,
    first_tile,
    marks_of,
    my_run,
    prefetch_batch,
    prefetch_tile,
    prepare_stand_in,
    read_values,
    take_tile,
)
from headway.decode.latent.kernels.instructions import log2, round_pairs
from headway.decode.latent.kernels.schedule import (
    find_segment,
    flag_overflow,
    reciprocal,
    store_lse,
    store_output,
)
from headway.decode.latent.kernels.tokens import (
    keys_hidden_from,
    locate_tokens,
    store_rows,
    store_statistics,
    tokens_of,
)
from headway.decode.latent.kernels.unpack import key_dtype, unpack_rows

PIECES, WIDTH = gl.constexpr(4), gl.constexpr(128)
# `row_max` may lag behind a row's largest score until a thread's weights in a tile sum to this, so that most tiles need
# no maximum and rescale nothing. Above `_HIGH`, one FMA would be too coarse for a score less `row_max`.
_SLACK, _HIGH = gl.constexpr(2**5), gl.constexpr(2.0**10)
# A sum of weights for each row and each of the four lanes that share it, which then need not talk in every tile.
_BY_LANE = gl.constexpr(
    gl.DistributedLinearLayout([[8, 0]], [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [64, 4])
)
_IN_EACH_WARP = gl.constexpr(gl.BlockedLayout([2], [32], [4], [0]))
_ONE = gl.constexpr(0x3F800000)  # a float's bits: a warp finds the least of 32 integers in one instruction


class Stages(NamedTuple):
    """A ring of pieces of latents, and for two tiles the rotary values and each row's factor for its sums.

    A tile is `PIECES` pieces, and its rotary values arrive with the last. Then `weighted` flips. Each piece is free as
    soon as it has been summed, and the rotary values' place, which the weights have taken, when all have: `summed`.
    `norms` are a segment's factors for its output, and come with `normed`. Without a stand-in for missing keys, a
    tile's `marks` arrive with its last piece. `scored` flips when the next tile's scores have been started.
    """

    latents: Any
    ring: Any
    ropes: Any
    rescales: Any
    weighted: Any
    summed: Any
    norms: Any
    normed: Any
    marks: Any
    scored: Any


@gluon.jit
def _wait_until_summed(stages, n):
    wait_for(stages.summed, n + 2)  # the phase of tile `n - 2`, which for the first two counts as past


@gluon.jit
def _mark(cache, tile, stages, n, FORM: gl.constexpr):
    if not FORM.stand_in:
        slot(stages.marks, n).store(marks_of(cache, tile, FORM))
        barrier()


@gluon.jit
def _is_marked(stages, n, FORM: gl.constexpr):
    return False if FORM.stand_in else gl.min(slot(stages.marks, n).load(_IN_EACH_WARP), 0) < 0


@gluon.jit
def _hide(s, stages, n, seen, FORM: gl.constexpr):
    """Each row sees so many of the tile's keys."""
    if not FORM.stand_in:
        marks = slot(stages.marks, n).load(gl.SliceLayout(0, s.type.layout))[None, :]
        s = gl.where(marks == 0, s, gl.where(marks == GAP, float("-inf"), float("nan")))
    keys = gl.arange(0, 64, gl.SliceLayout(0, s.type.layout)) + opaque_zero(n)  # or they are kept, and spill
    return gl.where(keys[None, :] < seen[:, None], s, float("-inf"))


@gluon.jit
def _copy_tile(cache, tile, stages, n, paced, FORM: gl.constexpr):
    """If it is `paced`, no more than one tile is in flight."""
    for i in gl.static_range(PIECES):
        wait_until_free(stages.ring, PIECES * n + i)
        if paced:
            wait_for(stages.ring.full, PIECES * (n - 1) + i)
        copy_latents(cache, tile, WIDTH * i, slot(stages.latents, PIECES * n + i), FORM)
        if i == PIECES - 1:
            _wait_until_summed(stages, n)
            _mark(cache, tile, stages, n, FORM)
            if FORM.rope > 0:
                copy_ropes(cache, tile, slot(stages.ropes, n), FORM)
        arrive_after_copies(slot(stages.ring.full, PIECES * n + i))


@gluon.jit
def _unpack_tile(cache, tile, stages, n, FORM: gl.constexpr):
    """Each piece is unpacked while the next is on its way from L2."""
    ahead = read_values(cache, tile, 0, WIDTH, FORM)
    for i in gl.static_range(PIECES):
        read = ahead
        if i < PIECES - 1 or FORM.rope > 0:
            ahead = read_values(cache, tile, WIDTH * (i + 1), WIDTH if i < PIECES - 1 else 64, FORM)
        wait_until_free(stages.ring, PIECES * n + i)
        slot(stages.latents, PIECES * n + i).store(unpack_rows(read, stages.latents.dtype, FORM))
        if i == PIECES - 1:
            _wait_until_summed(stages, n)
            _mark(cache, tile, stages, n, FORM)
            if FORM.rope > 0:
                slot(stages.ropes, n).store(unpack_rows(ahead, stages.latents.dtype, FORM))
        barrier()
        mbarrier.arrive(slot(stages.ring.full, PIECES * n + i))


@gluon.jit
def _load(queries, cache, batch, runs, stages, FORM: gl.constexpr, CUT: gl.constexpr):
    run, _ = my_run(queries, batch, runs, CUT)
    tile, at = take_tile(batch, first_tile(batch, run, FORM, CUT), FORM, CUT)
    later, at = take_tile(batch, at, FORM, CUT)
    gdc_launch_dependents()
    for n in range(run.count):
        last, at = take_tile(batch, at, FORM, CUT)
        if FORM.format == "plain":
            # With one tile of rows, memory is the limit, and it is quicker with fewer requests.
            _copy_tile(cache, tile, stages, n, (n > 0) & (queries.count * queries.heads <= CUT.rows), FORM)
        else:
            prefetch_tile(cache, later, FORM)
            _unpack_tile(cache, tile, stages, n, FORM)
        tile, later = later, last


@gluon.jit
def _fetch_queries(queries, tokens, first_row, q, FORM: gl.constexpr, CUT: gl.constexpr):
    """Start filling `q`, and give the first pieces, for which it has no room, in registers."""
    OPERAND: gl.constexpr = operand_layout(64)
    HELD: gl.constexpr = PIECES - q[0].shape[0]
    for i in gl.static_range(HELD, PIECES):
        copy_queries(queries, queries.latent, tokens, first_row, WIDTH * i, q[0].index(i - HELD), CUT)
    if FORM.rope > 0:
        copy_queries(queries, queries.rope, tokens, first_row, 0, q[1].index(0), CUT)
    async_copy.commit_group()
    rows = first_row + gl.arange(0, 64, gl.SliceLayout(1, OPERAND))
    lines, live = locate_tokens(queries, queries.latent, tokens, rows, CUT)
    lines = gl.multiple_of(lines, 16)[:, None]
    held = ()  # type: tuple[Any, ...]
    for i in gl.static_range(HELD):
        columns = WIDTH * i + gl.arange(0, WIDTH, gl.SliceLayout(0, OPERAND))
        held += (gl.load(lines + columns[None, :], live[:, None], 0.0),)
    return held


@gluon.jit
def _scores(stages, held, q, n, owed, FORM: gl.constexpr):
    """Each piece is multiplied as it lands, which takes most of a tile's load off its time in the ring.

    The tile before may still be `owed` its signal.
    """
    HELD: gl.constexpr = len(held)
    s = gl.zeros([64, 64], gl.float32, accumulator_layout(64))
    for i in gl.static_range(PIECES):
        wait_for(stages.ring.full, PIECES * n + i)
        fence_async_shared()
        if i < HELD:
            piece = held[i]
        else:
            piece = q[0].index(i - HELD + opaque_zero(n))
        s = warpgroup_mma(piece, slot(stages.latents, PIECES * n + i).permute((1, 0)), s, use_acc=i > 0, is_async=True)
    if owed is not None:
        mbarrier.arrive(slot(stages.scored, n - 1), pred=owed)
    if FORM.rope > 0:
        s = warpgroup_mma(q[1].index(opaque_zero(n)), slot(stages.ropes, n).permute((1, 0)), s, is_async=True)
    return warpgroup_mma_wait(0, deps=[s])


@gluon.jit
def _lane_sums(p):
    return gl.convert_layout(gl.sum(gl.sum(p.reshape(64, 8, 4, 2), 3), 1), _BY_LANE, assert_trivial=True)


@gluon.jit
def _fit_queries(q, n, FORM: gl.constexpr):
    """From bfloat16 to float16, in place. Each row is scaled by a power of two, as `narrow_scores` does it."""
    ROWS: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    largest = gl.zeros([64], gl.int32, gl.SliceLayout(1, ROWS))
    for part in gl.static_range(2 if FORM.rope > 0 else 1):
        for i in range(q[part].shape[0] + opaque_zero(n)):
            largest = gl.maximum(largest, gl.max(q[part].index(i).load(ROWS).to(gl.int16, bitcast=True) & 0x7FFF, 1))
    exponent = gl.maximum((largest >> 7) - 14, 1)
    growth = (254 - exponent << 23).to(gl.float32, bitcast=True)[:, None]
    for part in gl.static_range(2 if FORM.rope > 0 else 1):
        for i in range(q[part].shape[0] + opaque_zero(n)):
            values = q[part].index(i).load(ROWS).to(gl.bfloat16, bitcast=True).to(gl.float32)
            q[part].index(i).store((values * growth).to(gl.float16))
    return gl.convert_layout((exponent << 23).to(gl.float32, bitcast=True), gl.SliceLayout(1, accumulator_layout(64)))


@gluon.jit
def _from_maximum(s, row_max, LIFT: gl.constexpr):
    new_max = gl.maximum(row_max, gl.max(s, 1))
    finite = gl.where(new_max == float("-inf"), 0.0, new_max)
    return gl.exp2(s - finite[:, None] + LIFT), new_max, gl.exp2(row_max - finite)


@gluon.jit
def _weigh(
    queries, CACHE_SCALE, batch, results, runs, stages, q, FORM: gl.constexpr, CUT: gl.constexpr, ENDING: gl.constexpr
):
    """Where `row_max` lags, the largest weight is not 1, and keys that repeat share its rounding error. So the output
    is divided by the sum of the weights as they were rounded, while the LSE takes them as they are."""
    LAYOUT: gl.constexpr = accumulator_layout(64)
    LATE: gl.constexpr = CUT.late > 0
    LIFT: gl.constexpr = 10 if stages.ropes.dtype == gl.float16 else 0  # see `headway.blocks.weights`
    cache_scale = gl.load(CACHE_SCALE) if FORM.format == "fp8" else 1.0
    run, first_row = my_run(queries, batch, runs, CUT)
    sequence, n = run.sequence, 0
    while n < run.count:
        late = first_row + opaque_zero(n)  # or the rows' addresses are found early, and spill
        tokens = tokens_of(queries, batch, sequence, CUT)
        held = _fetch_queries(queries, tokens, late, q, FORM, CUT)
        rows = late + gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))
        segment = find_segment(batch, results, run, sequence, n, CUT)
        hidden = keys_hidden_from(queries, tokens, rows, CUT)
        async_copy.wait_group(0)
        row_max = gl.full([64], float("-inf"), gl.float32, gl.SliceLayout(1, LAYOUT))
        rate = gl.zeros_like(row_max) + queries.scale * cache_scale
        if queries.latent.data.dtype.element_ty != stages.ropes.dtype:
            barrier()
            rate *= _fit_queries(q, n, FORM)
        fence_async_shared()
        barrier()
        totals, divisors = gl.zeros([64, 4], gl.float32, _BY_LANE), gl.zeros([64, 4], gl.float32, _BY_LANE)
        tile, again = segment.first, gl.to_tensor(False)
        while tile < segment.stop:
            s = _scores(stages, held, q, n, (tile > segment.first) & ~again if LATE else None, FORM)
            s, left, rescale = flag_overflow(s, queries, FORM), segment.length - tile * 64, gl.zeros_like(row_max) + 1
            hides = (left < 64 + queries.count) | _is_marked(stages, n, FORM)
            if again | hides | (tile == segment.first) | ENDING.keys_only:
                s = opaque(s * rate[:, None])  # or a fused product would not leave exactly 0 of the largest
                if hides:
                    s = _hide(s, stages, n, left - hidden, FORM)
                p, row_max, rescale = _from_maximum(s, row_max, LIFT)
                sums, again = _lane_sums(p), gl.to_tensor(False)
                barrier()  # every warp must be done with the rotary keys before the weights take their place
            else:  # there are no registers to keep the scores, so a tile that outgrows `row_max` is scored again
                level = gl.where(gl.abs(row_max) < _HIGH, row_max - LIFT, float("nan"))
                p = gl.exp2(s * rate[:, None] - level[:, None])
                sums = _lane_sums(p)
                again = gl.max(gl.max(gl.where(sums < _SLACK * 2.0**LIFT, 0, 1), 1), 0) > 0
            if not again:
                weights, rounded = round_pairs(p, stages.ropes)
                slot(stages.rescales, n).store(rescale)
                publish(slot(stages.ropes, n), weights)
                if CUT.late < 2:
                    mbarrier.arrive(slot(stages.weighted, n))
                if LATE:
                    mbarrier.arrive(slot(stages.scored, n), pred=tile == segment.stop - 1)
                factor = by_row(rescale, totals)
                totals, divisors = totals * factor + sums, divisors * factor + _lane_sums(rounded)
                tile, n = tile + 1, n + 1
        rows = first_row + opaque_zero(n) + gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))
        row_sum, divisor = [
            gl.convert_layout(gl.sum(x, 1), rows.type.layout, assert_trivial=True) for x in (totals * 2.0**-LIFT, divisors)
        ]
        norms = reciprocal(divisor) * cache_scale
        if ENDING.by_token:
            tokens = tokens_of(queries, batch, sequence + opaque_zero(n), CUT)
            norms *= store_statistics(queries, results, tokens, segment.slot, rows, row_max, row_sum, ENDING)
        slot(stages.norms, sequence - run.sequence).store(norms)
        barrier()
        mbarrier.arrive(slot(stages.normed, sequence - run.sequence))
        if not ENDING.by_token:
            store_lse(queries, results, sequence, segment.slot, rows, row_max, log2(row_sum))
        sequence += 1


@gluon.constexpr_function
def _sector_layout():
    """An accumulator `[64, 128]` after neighbouring lanes trade values, so that four lanes store a whole sector."""
    registers = [[0, 1], [0, 2], [8, 0], [0, 16], [0, 32], [0, 64]]
    return gl.DistributedLinearLayout(
        registers, [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [64, 128]
    )


@gluon.jit
def _accumulate(queries, batch, results, runs, stages, CUT: gl.constexpr, ENDING: gl.constexpr, HALF: gl.constexpr):
    """Sum pieces `HALF` and `HALF + 2`, so that the first two of a tile are the first to be free."""
    LAYOUT: gl.constexpr = accumulator_layout(128)
    ROWS: gl.constexpr = gl.SliceLayout(1, LAYOUT)
    SECTORS: gl.constexpr = _sector_layout()
    run, first_row = my_run(queries, batch, runs, CUT)
    sequence, n = run.sequence, 0
    while n < run.count:
        segment = find_segment(batch, results, run, sequence, n, CUT)
        early, late = gl.zeros([64, WIDTH], gl.float32, LAYOUT), gl.zeros([64, WIDTH], gl.float32, LAYOUT)
        for _ in range(segment.first, segment.stop):
            wait_for(stages.weighted if CUT.late < 2 else stages.scored, n)
            if gl.min(slot(stages.rescales, n).load(_IN_EACH_WARP).to(gl.int32, bitcast=True), 0) < _ONE:
                rescales = slot(stages.rescales, n).load(ROWS)[:, None]
                early, late = early * rescales, late * rescales
            piece, weights = PIECES * n + HALF, slot(stages.ropes, n)
            early_pending = warpgroup_mma(weights, slot(stages.latents, piece), early, is_async=True)
            if CUT.late != 1:
                late_pending = warpgroup_mma(weights, slot(stages.latents, piece + 2), late, is_async=True)
            early = warpgroup_mma_wait(0 if CUT.late == 1 else 1, deps=[early_pending])
            barrier()
            release(stages.ring, piece)
            if CUT.late == 1:
                wait_for(stages.scored, n)
                late_pending = warpgroup_mma(weights, slot(stages.latents, piece + 2), late, is_async=True)
            late = warpgroup_mma_wait(0, deps=[late_pending])
            barrier()
            release(stages.ring, piece + 2)
            mbarrier.arrive(slot(stages.summed, n))
            n += 1
        wait_for(stages.normed, sequence - run.sequence)
        norms = slot(stages.norms, sequence - run.sequence).load(ROWS)
        rows = first_row + gl.arange(0, 64, gl.SliceLayout(1, SECTORS))[:, None]
        for i in gl.static_range(2):
            out = gl.convert_layout(((late if i else early) * norms[:, None]).to(results.out.dtype.element_ty), SECTORS)
            columns = WIDTH * (HALF + 2 * i) + gl.arange(0, WIDTH, gl.SliceLayout(0, SECTORS))[None, :]
            if ENDING.by_token:
                store_rows(
                    queries, results, tokens_of(queries, batch, sequence, CUT), segment.slot, rows, columns, out, 512
                )
            else:
                store_output(queries, results, sequence, segment.slot, rows, columns, out, 512)
        sequence += 1


@gluon.jit
def decode_wide(queries, cache, batch, results, runs, FORM: gl.constexpr, CUT: gl.constexpr, ENDING: gl.constexpr):
    """A program owns 64 rows and a run of key tiles, and each tile passes through three kinds of warpgroup.

    The first loads or unpacks it. The second scores it, and writes the weights over its rotary keys. Two more each add
    the weighted values to half of the output's columns, while the second is already on the next tile.
    """
    dtype: gl.constexpr = key_dtype(FORM.format, results.out.dtype.element_ty)
    if CUT.unit == "sequence":
        prefetch_batch(batch, FORM)
    if FORM.stand_in:
        prepare_stand_in(cache)
    HELD: gl.constexpr = 2 if FORM.format == "plain" else 0  # pieces of q in registers, whose room goes to the ring
    stages = Stages(
        allocate_tiles(dtype, 2 * PIECES + HELD, 64, WIDTH),
        allocate_ring(2 * PIECES + HELD, 128 if FORM.format == "plain" else 1, 1),  # each thread's `cp.async` arrives
        allocate_tiles(dtype, 2, 64, 64),
        allocate_words(gl.float32, 2, 64),
        allocate_barriers(2, 1),
        allocate_barriers(2, 2),
        allocate_words(gl.float32, 4, 64),  # the scorer is at most three segments ahead
        allocate_barriers(4, 1),
        allocate_words(gl.int32, 2, 64),
        allocate_barriers(2, 1),
    )
    q = allocate_tiles(dtype, PIECES - HELD, 64, WIDTH), allocate_tiles(dtype, 1, 64, 64)
    gl.warp_specialize(
        [
            (_weigh, (queries, cache.scales.data, batch, results, runs, stages, q, FORM, CUT, ENDING)),
            (_load, (queries, cache, batch, runs, stages, FORM, CUT)),
            (_accumulate, (queries, batch, results, runs, stages, CUT, ENDING, gl.constexpr(0))),
            (_accumulate, (queries, batch, results, runs, stages, CUT, ENDING, gl.constexpr(1))),
        ],
        [4, 4, 4],
        [56 if FORM.format == "plain" else 96, 160, 160],
    )
    keep_barriers(stages)
