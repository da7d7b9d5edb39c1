"""What the scoring warpgroup of the wide kernel does."""

from typing import Any  # noqa: F401

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from headway.blocks.chunks import by_row
from headway.blocks.hopper import (
    barrier,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from headway.blocks.pipeline import (
    accumulator_layout,
    as_e4m3,
    as_operand,
    opaque,
    opaque_zero,
    operand_layout,
    publish,
    round_in_pairs,
    slot,
    times_pairs,
    wait_for,
)
from headway.decode.latent.kernels.gather import (
    GAP,
    copy_queries,
    my_run,
)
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
    locate_tokens,
    store_statistics,
    tokens_of,
)
from headway.decode.latent.kernels.wide_stages import IN_EACH_WARP, PIECES, WIDTH, wait_until_summed

# `row_max` may lag so far behind a row's largest score, in base 2, so that most tiles rescale nothing.
_SLACK = gl.constexpr(4)
# A sum of weights for each row and each of the four lanes that share it, which then need not talk in every tile.
_BY_LANE = gl.constexpr(
    gl.DistributedLinearLayout([[8, 0]], [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [64, 4])
)


@gluon.jit
def _hide(s, stages, n, left, hidden, queries, FORM: gl.constexpr):
    """So many keys are `left` from the tile's first on, of which each row has its last `hidden`."""
    if not FORM.stand_in:
        if gl.min(slot(stages.marks, n).load(IN_EACH_WARP), 0) < 0:
            marks = slot(stages.marks, n).load(gl.SliceLayout(0, s.type.layout))[None, :]
            s = gl.where(marks == 0, s, gl.where(marks == GAP, float("-inf"), float("nan")))
    if left < 64 + queries.count:
        keys = gl.arange(0, 64, gl.SliceLayout(0, s.type.layout)) + opaque_zero(n)  # or they are kept, and spill
        s = gl.where(keys[None, :] < (left - hidden)[:, None], s, float("-inf"))
    return s


@gluon.jit
def _fetch_queries(queries, tokens, first_row, q, FORM: gl.constexpr, CUT: gl.constexpr):
    """Start filling `q`, and give the first pieces, for which it has no room, in registers."""
    OPERAND: gl.constexpr = operand_layout(64)
    HELD: gl.constexpr = PIECES - q[0].shape[0]
    for i in gl.static_range(HELD, PIECES):
        copy_queries(queries, queries.latent, tokens, first_row, q[0].shape[2] * i, q[0].index(i - HELD), CUT)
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
def _add_scores(s, q, keys, ADDS: gl.constexpr, CUT: gl.constexpr):
    if CUT.in_fp8:
        return warpgroup_mma(as_e4m3(q), as_e4m3(keys).permute((1, 0)), s, use_acc=ADDS, is_async=True)
    else:
        return warpgroup_mma(q, keys.permute((1, 0)), s, use_acc=ADDS, is_async=True)


@gluon.jit
def _scores(stages, held, q, n, owed, FORM: gl.constexpr, CUT: gl.constexpr):
    """Each piece is multiplied as it lands, which takes most of a tile's load off its time in the ring.

    The tile before may still be `owed` its signal.
    """
    HELD: gl.constexpr = len(held)
    s = gl.zeros([64, 64], gl.float32, accumulator_layout(64, 8 if CUT.in_fp8 else 16))
    for i in gl.static_range(PIECES):
        wait_for(stages.ring.full, PIECES * n + i)
        fence_async_shared()
        if i < HELD:
            piece = held[i]
        else:
            piece = q[0].index(i - HELD + opaque_zero(n))
        s = _add_scores(s, piece, slot(stages.latents, PIECES * n + i), i > 0, CUT)
    if owed is not None:
        mbarrier.arrive(slot(stages.scored, n - 1), pred=owed)
    if FORM.rope > 0:
        ropes = slot(stages.rope_words if CUT.in_fp8 else stages.ropes, n)
        s = _add_scores(s, q[1].index(opaque_zero(n)), ropes, True, CUT)
    return gl.convert_layout(warpgroup_mma_wait(0, deps=[s]), accumulator_layout(64), assert_trivial=True)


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
def weigh(
    queries, CACHE_SCALE, batch, results, runs, stages, q, FORM: gl.constexpr, CUT: gl.constexpr, ENDING: gl.constexpr
):
    """Where `row_max` lags, the largest weight is not 1, and keys that repeat share its rounding error. So the output
    is divided by the sum of the weights as they were rounded, while the LSE takes them as they are."""
    LAYOUT: gl.constexpr = accumulator_layout(64)
    LATE: gl.constexpr = CUT.late > 0
    LIFT: gl.constexpr = 10 if stages.ropes.dtype == gl.float16 else 0  # more lag: see `headway.blocks.weights`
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
        rate = gl.zeros_like(row_max) + scale_of(queries) * cache_scale
        if queries.latent.data.dtype.element_ty != stages.ropes.dtype and not CUT.in_fp8:
            barrier()
            rate *= _fit_queries(q, n, FORM)
        fence_async_shared()
        barrier()
        totals, divisors = gl.zeros([64, 4], gl.float32, _BY_LANE), gl.zeros([64, 4], gl.float32, _BY_LANE)
        peak = row_max
        for tile in range(segment.first, segment.stop):
            s = _scores(stages, held, q, n, tile > segment.first if LATE else None, FORM, CUT) * rate[:, None]
            s = _hide(flag_overflow(s, queries, FORM), stages, n, segment.length - tile * 64, hidden, queries, FORM)
            largest = gl.max(s, 1)
            level = gl.where(gl.abs(largest) < 2.0**20, largest - LIFT, largest)  # or rounding would add to the lift
            peak, new_max = gl.maximum(peak, largest), gl.where(largest - row_max > _SLACK + LIFT, level, row_max)
            finite = gl.where(new_max == float("-inf"), 0.0, new_max)
            p, rescale = gl.exp2(s - finite[:, None]), gl.exp2(row_max - finite)
            factor = by_row(rescale, totals)
            totals, pairs = opaque(totals * factor + _lane_sums(p)), round_in_pairs(p, stages.ropes.dtype)
            if CUT.in_fp8:  # otherwise the loader has waited for it
                wait_until_summed(stages, n)
            else:  # every warp must be done with the rotary keys before the weights take their place
                barrier()
            slot(stages.rescales, n).store(rescale)
            publish(slot(stages.ropes, n), as_operand(pairs, slot(stages.ropes, n)))
            if CUT.late < 2:
                mbarrier.arrive(slot(stages.weighted, n))
            if LATE:
                mbarrier.arrive(slot(stages.scored, n), pred=tile == segment.stop - 1)
            divisors = divisors * factor + _lane_sums(times_pairs(gl.zeros_like(p) + 1, pairs, stages.ropes.dtype))
            row_max, n = new_max, n + 1
        rows = first_row + opaque_zero(n) + gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))
        row_sum, divisor = [
            gl.convert_layout(gl.sum(x, 1), rows.type.layout, assert_trivial=True) for x in (totals, divisors)
        ]
        norms = reciprocal(divisor) * cache_scale
        if ENDING.by_token:  # which may return the largest score itself
            row_sum *= gl.exp2(gl.where(row_max == peak, 0.0, row_max - peak))
            tokens = tokens_of(queries, batch, sequence + opaque_zero(n), CUT)
            norms *= store_statistics(queries, results, tokens, segment.slot, rows, peak, row_sum, ENDING)
        slot(stages.norms, sequence - run.sequence).store(norms)
        barrier()
        mbarrier.arrive(slot(stages.normed, sequence - run.sequence))
        if not ENDING.by_token:
            store_lse(queries, results, sequence, segment.slot, rows, row_max, log2(row_sum))
        sequence += 1
