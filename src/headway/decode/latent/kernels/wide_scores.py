"""What the scoring warpgroup of the wide kernel does."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.anchors import no_sums, thread_sums
from headway.blocks.chunks import by_row
from headway.blocks.hopper import (
    barrier,
    fence_async_shared,
    mbarrier,
    wait_for_copies,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from headway.blocks.pipeline import (
    accumulator_layout,
    as_e4m3,
    as_operand,
    opaque,
    opaque_zero,
    round_in_pairs,
    slot,
    times_pairs,
    wait_for,
)
from headway.decode.latent.kernels.gather import GAP, my_run
from headway.decode.latent.kernels.instructions import log2
from headway.decode.latent.kernels.schedule import (
    find_segment,
    flag_overflow,
    reciprocal,
    scale_of,
    store_lse,
)
from headway.decode.latent.kernels.tokens import (
    keys_hidden_from,
    store_statistics,
    tokens_of,
)
from headway.decode.latent.kernels.wide_queries import fetch_queries, fit_queries
from headway.decode.latent.kernels.wide_stages import IN_EACH_WARP, PIECES, wait_until_summed

# `row_max` may lag so far behind a row's largest score, in base 2, so that most tiles rescale nothing.
_SLACK = gl.constexpr(4)


@gluon.jit
def _is_marked(stages, n, FORM: gl.constexpr):
    return False if FORM.stand_in else gl.max(slot(stages.marks, n).load(IN_EACH_WARP).to(gl.int32), 0) > 0


@gluon.jit
def _hide(s, stages, n, marked, left, hidden, queries, FORM: gl.constexpr):
    """So many keys are `left` from the tile's first on, of which each row has its last `hidden`."""
    if not FORM.stand_in:
        if marked:
            marks = slot(stages.marks, n).load(gl.SliceLayout(0, s.type.layout))[None, :]
            s = gl.where(marks == 0, s, gl.where(marks == GAP, float("-inf"), float("nan")))
    if FORM.addressing != "list" and left < 63 + queries.count:  # a list ends in gaps
        keys = gl.arange(0, 64, gl.SliceLayout(0, s.type.layout)) + opaque_zero(n)  # or they are kept, and spill
        s = gl.where(keys[None, :] < (left - hidden)[:, None], s, float("-inf"))
    return s


@gluon.jit
def _add_scores(s, q, keys, ADDS: gl.constexpr, CUT: gl.constexpr):
    if CUT.in_fp8:
        return warpgroup_mma(as_e4m3(q), as_e4m3(keys).permute((1, 0)), s, use_acc=ADDS, is_async=True)
    else:
        return warpgroup_mma(q, keys.permute((1, 0)), s, use_acc=ADDS, is_async=True)


@gluon.jit
def _start_scores(stages, held, q, n, FORM: gl.constexpr, CUT: gl.constexpr):
    """Each piece is multiplied as it lands, which takes most of a tile's load off its time in the ring.

    In fp8 the ring is deep enough to wait for the whole tile, and a fence takes as long as a piece's product.
    """
    HELD: gl.constexpr = len(held)
    AT_ONCE: gl.constexpr = PIECES if CUT.in_fp8 else 1
    s = gl.zeros([64, 64], gl.float32, accumulator_layout(64, 8 if CUT.in_fp8 else 16))
    for i in gl.static_range(PIECES):
        if i % AT_ONCE == 0:
            for landed in gl.static_range(i, i + AT_ONCE):
                wait_for(stages.ring.full, PIECES * n + landed)
            fence_async_shared()
        if i < HELD:
            piece = held[i]
        else:
            piece = q[0].index(i - HELD + opaque_zero(n))
        s = _add_scores(s, piece, slot(stages.latents, PIECES * n + i), i > 0, CUT)
    if FORM.rope > 0:
        ropes = slot(stages.rope_words if CUT.in_fp8 else stages.ropes, n)
        s = _add_scores(s, q[1].index(opaque_zero(n)), ropes, True, CUT)
    return s


@gluon.jit
def weigh(
    queries, CACHE_SCALE, batch, results, runs, stages, q, FORM: gl.constexpr, CUT: gl.constexpr, ENDING: gl.constexpr
):
    """Where `row_max` lags, the largest weight is not 1, and keys that repeat share its rounding error. So the output
    is divided by the sum of the weights as they were rounded, while the LSE takes them as they are.

    That is left out where float16 weights give a bfloat16 output, whose own rounding is eight times as coarse.
    """
    LAYOUT: gl.constexpr = accumulator_layout(64)
    LIFT: gl.constexpr = 10 if stages.ropes.dtype == gl.float16 else 0  # more lag: see `headway.blocks.weights`
    cache_scale = gl.load(CACHE_SCALE) if FORM.format == "fp8" else 1.0
    run, first_row = my_run(queries, batch, runs, CUT)
    sequence, n = run.sequence, 0
    while n < run.count:
        late = first_row + opaque_zero(n)  # or the rows' addresses are found early, and spill
        tokens = tokens_of(queries, batch, sequence, CUT)
        held = fetch_queries(queries, tokens, late, q, FORM, CUT)
        rows = late + gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))
        segment = find_segment(batch, results, run, sequence, n, CUT)
        hidden = keys_hidden_from(queries, tokens, rows, CUT)
        wait_for_copies(0)
        row_max = gl.full([64], float("-inf"), gl.float32, gl.SliceLayout(1, LAYOUT))
        rate = gl.zeros_like(row_max) + scale_of(queries) * cache_scale
        if queries.latent.data.dtype.element_ty != stages.ropes.dtype and not CUT.in_fp8:
            barrier()
            held, inverse = fit_queries(held, q, n, FORM)
            rate *= inverse
        fence_async_shared()
        barrier()
        peak, totals, divisors = row_max, no_sums(), no_sums()
        for tile in range(segment.first, segment.stop):
            pending = _start_scores(stages, held, q, n, FORM, CUT)
            if not CUT.in_fp8:
                mbarrier.arrive(slot(stages.scored, n - 1), pred=tile > segment.first)
            marked, left = _is_marked(stages, n, FORM), segment.length - tile * 64
            s = gl.convert_layout(warpgroup_mma_wait(0, deps=[pending]), LAYOUT, assert_trivial=True) * rate[:, None]
            s = _hide(flag_overflow(s, queries, FORM), stages, n, marked, left, hidden, queries, FORM)
            largest = gl.max(s, 1)
            level = gl.where(gl.abs(largest) < 2.0**20, largest - LIFT, largest)  # or rounding would add to the lift
            peak, new_max = gl.maximum(peak, largest), gl.where(largest - row_max > _SLACK + LIFT, level, row_max)
            finite = gl.where(new_max == float("-inf"), 0.0, new_max)
            p, rescale = gl.exp2(s - finite[:, None]), gl.exp2(row_max - finite)
            factor = by_row(rescale, totals)
            totals, pairs = opaque(totals * factor + thread_sums(p)), round_in_pairs(p, stages.ropes.dtype)
            if CUT.in_fp8:  # otherwise the keys could not have arrived before it
                wait_until_summed(stages, n)
            else:  # every warp must be done with the rotary keys before the weights take their place
                barrier()
            slot(stages.rescales, n).store(rescale)
            slot(stages.ropes, n).store(as_operand(pairs, slot(stages.ropes, n)))
            if not CUT.in_fp8:  # in fp8 the summing groups do it, since they have more time
                fence_async_shared()
            barrier()
            mbarrier.arrive(slot(stages.weighted, n))
            divisors = divisors * factor + thread_sums(times_pairs(gl.zeros_like(p) + 1, pairs, stages.ropes.dtype))
            row_max, n = new_max, n + 1
        if not CUT.in_fp8:
            mbarrier.arrive(slot(stages.scored, n - 1))
        if stages.ropes.dtype != results.out.dtype.element_ty:
            divisors = totals
        rows = first_row + opaque_zero(n) + gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))
        row_sum, divisor = [
            gl.convert_layout(gl.sum(x, 1), rows.type.layout, assert_trivial=True) for x in (totals, divisors)
        ]
        norms = reciprocal(divisor) * cache_scale
        if ENDING.by_token:  # which may return the largest score itself
            row_sum *= gl.exp2(gl.where(row_max == peak, 0.0, row_max - peak))
            tokens = tokens_of(queries, batch, sequence + opaque_zero(n), CUT)
            norms *= store_statistics(queries, results, tokens, segment.slot, rows, peak, row_sum, ENDING)
        # Once the tile before the last is summed, the factors of the segment before last have been used.
        wait_for(stages.summed, n - 2 + 2 * stages.summed.shape[0])
        slot(stages.norms, sequence - run.sequence).store(norms)
        barrier()
        mbarrier.arrive(slot(stages.normed, sequence - run.sequence))
        if not ENDING.by_token:
            store_lse(queries, results, sequence, segment.slot, rows, row_max, log2(row_sum))
        sequence += 1
