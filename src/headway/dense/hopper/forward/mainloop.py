"""What a warpgroup of the Hopper forward does with a work tile whose values have 16 bits."""

from typing import Any  # noqa: F401

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.anchors import (
    TOO_LARGE,
    add_weights,
    is_too_high,
    join_threads,
    no_peaks,
    no_sums,
    outgrows_float16,
    raise_anchors,
    rounding_of,
    thread_maxima,
    thread_sums,
)
from headway.blocks.chunks import (
    by_row,
    finish,
    in_registers,
    slot_in,
    start_adding,
    start_dots,
    tile_in,
    times_rows,
    zeros_for,
)
from headway.blocks.dropout import drop
from headway.blocks.hopper import fence_async_shared, warpgroup_mma_wait
from headway.blocks.pipeline import (
    accumulator_layout,
    as_operand,
    finish_first,
    opaque,
    opaque_zero,
    release,
    round_in_pairs,
    slot,
    wait_for,
    wait_for_tile,
)
from headway.blocks.rows import scores
from headway.blocks.softmax import decay, level_of_max, softmax_step, weights
from headway.dense.hopper.row_tiles import EXACT, Sums, finish_scores, read_bias


@gluon.jit
def start_scores(q, shared, n, F: gl.constexpr):
    """`q` is the group's rows, or their index in shared memory if they are too wide for registers."""
    if not isinstance(q, gl.tuple):
        q = tile_in(shared.q, q + opaque_zero(n))
    wait_for_tile(shared.k_ring, n, F)
    return start_dots(q, slot_in(shared.k, n))


@gluon.jit
def _wait_for_scores(pending, scale, LEFT: gl.constexpr, F: gl.constexpr):
    """Triton has another name for the same layout if q and k are fp8."""
    products = warpgroup_mma_wait(LEFT, deps=[pending])
    return scores(gl.convert_layout(products, accumulator_layout(products.shape[1]), assert_trivial=True), scale, F)


@gluon.jit
def _values(shared, n, OWN: gl.constexpr):
    if OWN.width > 128 and shared.k[0].dtype.is_fp8():  # a fourth partition leaves one product too few registers
        return slot(shared.v[0], n).slice(0, 128, 1), slot(shared.v[0], n).slice(128, 128, 1)
    elif OWN.width == shared.v[0].shape[2]:
        return slot_in(shared.v, n)
    else:
        return (slot(shared.v[0], n).slice(OWN.column, OWN.width, 1),)


@gluon.jit
def _visit(
    state,
    fixed,
    start,
    end,
    MASKED: gl.constexpr,
    ANCHORED: gl.constexpr,
    OWN: gl.constexpr,
    MODS: gl.constexpr,
    F: gl.constexpr,
):
    """Each step finds the weights of one tile while the tensor cores multiply those of the one before by V."""
    acc, pairs, row_max, row_sum, peaks = state
    q, shared, rows, origin, scale = fixed
    RAISES: gl.constexpr = ANCHORED and shared.v[0].dtype == gl.float16
    for n in range(origin + start, origin + end):
        values = _values(shared, n - 1, OWN)
        previous = as_operand(pairs, values[0])
        s_pending = start_scores(q, shared, n, F)
        wait_for_tile(shared.v_ring, n - 1, F)
        acc_pending = start_adding(acc, previous, values)
        s = _wait_for_scores(s_pending, scale, len(acc), F)
        bias = read_bias(shared, s, n, OWN.strip, F)
        release(shared.k_ring, n)
        s, _, at = finish_scores(s, bias, rows, n - origin, MASKED, False, MODS, F)
        if ANCHORED:
            if F.max_score:
                peaks = peaks[0], peaks[1], opaque(gl.maximum(peaks[2], thread_maxima(s)))
            p = weights(s, level_of_max(row_max, scale, F.scaled)[:, None], scale, F.scaled, F.lift)
        else:
            p, row_max, rescale = softmax_step(s, row_max, scale, F.scaled, MASKED or MODS.may_hide, F.lift)
            row_sum *= by_row(rescale, row_sum)
        if ANCHORED:
            row_sum, found = add_weights(row_sum, peaks, p)
            peaks = (opaque(found[0]), found[1]) + peaks[2:]
            outgrown = outgrows_float16(peaks) if RAISES else False
        else:
            row_sum += thread_sums(p)
        row_sum = finish_first(row_sum, shared.v_ring.full, n - 1)
        acc = finish(acc_pending, (previous,))
        release(shared.v_ring, n - 1)
        if RAISES:
            if outgrown:
                row_max, peaks, acc, p, row_sum = raise_anchors(row_max, peaks, acc, p, row_sum, scale, F.lift, F)
        pairs = round_in_pairs(drop(p, at, rows.score_args, F), shared.v[0].dtype)
        if not ANCHORED:
            acc = times_rows(acc, rescale)
    return acc, pairs, row_max, row_sum, peaks


@gluon.jit
def _visit_full(state, fixed, start, end, OWN: gl.constexpr, P: gl.constexpr, MODS: gl.constexpr, F: gl.constexpr):
    """Also gives what rounding has added to the anchored weights. It is NaN where they have overflowed.

    With `F.max_score`, the state ends in each thread's largest score among them.
    """
    if P.anchored:
        dtype: gl.constexpr = fixed[1].v[0].dtype
        acc, pairs, anchors, before, largest = state
        state = (acc, pairs, anchors, no_sums(), no_peaks() + largest)
        acc, pairs, row_max, row_sum, peaks = _visit(state, fixed, start, end, False, True, OWN, MODS, F)
        if dtype == gl.float16:
            before *= by_row(gl.where(row_max == anchors, 1.0, decay(anchors, row_max, fixed[4], F.scaled)), before)
        rounding = gl.where(row_sum < TOO_LARGE, rounding_of(row_sum, peaks, False, dtype), float("nan"))
        return (acc, pairs, row_max, before + row_sum, peaks[2:]), rounding
    else:
        return _visit(state, fixed, start, end, False, False, OWN, MODS, F), no_sums()


@gluon.jit
def attend(
    shared, work_tile, n, rows, origin, scale, OWN: gl.constexpr, P: gl.constexpr, MODS: gl.constexpr, F: gl.constexpr
):
    """The sums of 64 rows, whose step `t` is tile `origin + t` in the rings.

    An `anchored` row keeps its first tile's maximum as `row_max` through all its unmasked tiles.
    """
    KEYS: gl.constexpr = shared.k[0].shape[1]
    span = rows.block_range.steps
    acc = zeros_for(_values(shared, 0, OWN))
    row_max = gl.full([64], float("-inf"), gl.float32, gl.SliceLayout(1, accumulator_layout(KEYS)))
    row_sum, rounding, anchor = no_sums(), no_sums(), row_max
    largest = (no_sums() + float("-inf"),) if F.max_score and P.anchored else ()  # type: tuple[Any, ...]
    wait_for(shared.q_ring.full, n)
    if F.paged and not P.hold_q:  # Q has come by `cp.async`
        fence_async_shared()
    if span.start < span.end:
        q = in_registers(tile_in(shared.q, OWN.strip), KEYS) if P.hold_q else gl.to_tensor(OWN.strip)
        s = _wait_for_scores(start_scores(q, shared, origin + span.start, F), scale, 0, F)
        bias = read_bias(shared, s, origin + span.start, OWN.strip, F)
        release(shared.k_ring, origin + span.start)
        if P.hold_q:
            release(shared.q_ring, n)
        s, _, at = finish_scores(s, bias, rows, span.start, True, True, MODS, F)
        p, row_max, _rescale = softmax_step(s, row_max, scale, F.scaled, True, F.lift)
        pairs = round_in_pairs(drop(p, at, rows.score_args, F), shared.v[0].dtype)
        state, fixed = (acc, pairs, row_max, thread_sums(p), largest), (q, shared, rows, origin, scale)
        tile, exact = span.start + 1, work_tile.mode == EXACT if P.anchored else False
        # The loop for masked tiles has the running maximum, and serves an `exact` work tile's full ones as well.
        if F.listed and not F.chosen:
            state = _visit(state, fixed, tile, span.end, True, False, OWN, MODS, F)
        elif F.ranges or F.left:
            # Masked tiles lie on both sides, and one copy of their code serves both: two overflow the cache.
            # Those before go through the first full tile, so that every row has a score to anchor to.
            first_full = gl.minimum(span.full_start + 1, span.end)
            full_end = gl.where(exact, first_full, gl.maximum(span.full_end, first_full))
            for side in range(2):  # it carries no bound: Triton 3.6 drops a value that only bounds an inner loop
                stop = gl.where(side == 0, first_full, span.end)
                state = _visit(state, fixed, gl.where(side == 0, tile, full_end), stop, True, False, OWN, MODS, F)
                state, added = _visit_full(state, fixed, stop, full_end, OWN, P, MODS, F)
                rounding, anchor = rounding + added, gl.where(side == 0, state[2], anchor)
        else:
            full_end = gl.where(exact, tile, gl.maximum(span.full_end, tile))
            state, rounding = _visit_full(state, fixed, tile, full_end, OWN, P, MODS, F)
            anchor = state[2]
            state = _visit(state, fixed, full_end, span.end, True, False, OWN, MODS, F)
        acc, pairs, row_max, row_sum, largest = state
        if not P.hold_q:
            release(shared.q_ring, n)
        last = origin + span.end - 1
        wait_for_tile(shared.v_ring, last, F)
        values = _values(shared, last, OWN)
        p = as_operand(pairs, values[0])
        acc = finish(start_adding(acc, p, values), (p,))
        release(shared.v_ring, last)
    else:
        release(shared.q_ring, n)
    row_sum = join_threads(row_sum, row_max)
    if P.anchored:
        rounding = join_threads(rounding, row_max)
        too_high = is_too_high(row_max, scale, shared.v[0].dtype, F) & (row_sum != 0)
        divisor = row_sum + rounding * decay(anchor, row_max, scale, F.scaled)
        if F.max_score:
            top = gl.maximum(row_max, gl.convert_layout(gl.max(largest[0], 1), row_max.type.layout))
            row_max, row_sum = top, row_sum * gl.where(top == row_max, 1.0, decay(row_max, top, scale, F.scaled))
        return Sums(acc, row_max, row_sum, divisor, (rounding != rounding) | too_high)
    else:
        return Sums(acc, row_max, row_sum, row_sum, False)
